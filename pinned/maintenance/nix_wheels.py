"""Writes the tables that tell Nix which digest in a lock is the wheel for each system.

A lock lists the digests of all of a version's files without their names, and Nix needs the right one before
it downloads. A table stores digest prefixes, so versions and full digests are only in the lock.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import tomlkit
from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.common.validation import parse_toml
from samebits._pinned.fetch.pypi import create_package_finder
from samebits._pinned.toolchain.environments import LOCKS_DIRECTORY, compute_lock_sha256, read_lock_entries
from samebits._pinned.toolchain.pins import load_pins

WHEEL_TABLES_DIRECTORY = Path(__file__).parents[1] / "nix" / "wheels"
# The shells include the cluster lock, and Ray has no wheel for a later Python.
_PYTHON_VERSION = (3, 14)
# torch and its CUDA dependencies, which the ROCm shell replaces with nixpkgs' torch.
_TORCH_PACKAGES = re.compile(r"torch|triton|(nvidia|cuda)-.*")
_LOCKS_UNUSED_BY_NIX = ("compiler", "fuzz")
_NEWEST_GLIBC, _OLDEST_MACOS = 34, (14, 0)
_DIGEST_PREFIX_LENGTH = 12


@dataclass(frozen=True)
class Target:
    system: str

    @cached_property
    def markers(self) -> dict[str, str]:
        machine, kernel = self.system.split("-")
        return {
            "implementation_name": "cpython",
            "os_name": "posix",
            "platform_machine": "arm64" if kernel == "darwin" else machine,
            "platform_python_implementation": "CPython",
            "platform_system": kernel.title(),
            "python_full_version": "{}.{}.0".format(*_PYTHON_VERSION),
            "python_version": "{}.{}".format(*_PYTHON_VERSION),
            "sys_platform": kernel,
        }

    @cached_property
    def tags(self) -> list[tags.Tag]:
        """The supported wheel tags, in order of preference."""
        machine = self.markers["platform_machine"]
        if self.system.endswith("darwin"):
            platforms = list(tags.mac_platforms(_OLDEST_MACOS, machine))
        else:
            versions = [*(f"_2_{glibc}" for glibc in range(_NEWEST_GLIBC, 4, -1)), "2014", "2010", "1"]
            platforms = [f"manylinux{version}_{machine}" for version in versions]
        interpreter = "cp{}{}".format(*_PYTHON_VERSION)
        return [
            *tags.cpython_tags(_PYTHON_VERSION, [interpreter], platforms),
            *tags.compatible_tags(_PYTHON_VERSION, interpreter, platforms),
        ]


@dataclass(frozen=True)
class Wheel:
    sha256: str
    tags: frozenset[tags.Tag]


def list_targets() -> list[Target]:
    """Return a target for each system in pins.toml."""
    return [Target(system) for system in load_pins().systems]


def select_wheels(entries: list[str]) -> dict[str, dict[str, dict[str, str]]]:
    """Return the digest prefix of the best locked wheel, by group, package and system."""
    groups: dict[str, dict[str, dict[str, str]]] = {"common": {}, "torch": {}}
    for entry in entries:
        requirement = Requirement(entry.partition("--hash")[0])
        group = "torch" if _TORCH_PACKAGES.fullmatch(requirement.name) else "common"
        locked_digests = re.findall(r"--hash=sha256:(\w+)", entry)
        for target in list_targets():
            if requirement.marker and not requirement.marker.evaluate(target.markers):
                continue
            wheels = [wheel for wheel in _list_index_wheels(requirement.name) if wheel.sha256 in locked_digests]
            if not (prefix := _select_best_wheel(wheels, target)):
                raise Unavailable(
                    f"the package index has no locked wheel of {requirement} for {target.system} "
                    f"and Python {target.markers['python_version']}"
                )
            groups[group].setdefault(requirement.name, {})[target.system] = prefix
    return groups


def list_stale_locks() -> list[str]:
    """Return the locks whose wheel table was written for other lock contents or another Python version."""

    def is_current(name: str) -> bool:
        path = WHEEL_TABLES_DIRECTORY / f"{name}.toml"
        return path.exists() and _build_header(name).items() <= parse_toml(path.read_bytes()).items()

    names = sorted(path.stem for path in LOCKS_DIRECTORY.glob("*.txt") if path.stem not in _LOCKS_UNUSED_BY_NIX)
    return [name for name in names if not is_current(name)]


def update_wheel_tables() -> None:
    """Rewrite the wheel table of each stale lock."""
    for name in list_stale_locks():
        document = tomlkit.document()
        document.add(tomlkit.comment(f"Written by ../choose_wheels.py from ../../locks/{name}.txt."))
        document.update(_build_header(name))
        for group, packages in select_wheels(read_lock_entries(name)).items():
            document[group] = {
                package: _format_prefixes(prefixes_by_system) for package, prefixes_by_system in packages.items()
            }
        write_atomically(WHEEL_TABLES_DIRECTORY / f"{name}.toml", tomlkit.dumps(document).encode())


def _build_header(lock_name: str) -> dict[str, str]:
    return {"lock": compute_lock_sha256(lock_name)[:_DIGEST_PREFIX_LENGTH], "python": "{}.{}".format(*_PYTHON_VERSION)}


def _format_prefixes(prefixes_by_system: dict[str, str]) -> object:
    """Return one string if all systems use the same wheel, and otherwise an inline table."""
    if len(prefixes_by_system) == len(list_targets()) and len(digests := set(prefixes_by_system.values())) == 1:
        return digests.pop()
    table = tomlkit.inline_table()
    table.update(prefixes_by_system)
    return table


def _select_best_wheel(wheels: list[Wheel], target: Target) -> str | None:
    return next(
        (wheel.sha256[:_DIGEST_PREFIX_LENGTH] for tag in target.tags for wheel in wheels if tag in wheel.tags), None
    )


@cache
def _list_index_wheels(package: str) -> list[Wheel]:
    def iter_wheels() -> Iterator[Wheel]:
        for candidate in create_package_finder().find_all_packages(package, allow_yanked=True):
            if (link := candidate.link).is_wheel:
                listed_sha256 = (link.hash_option or {}).get("sha256", [""])[0]
                sha256 = listed_sha256 or (compute_file_sha256(link.file_path) if link.is_file else "")
                *_, wheel_tags = parse_wheel_filename(link.filename)
                yield Wheel(sha256, wheel_tags)

    return sorted(iter_wheels(), key=lambda wheel: wheel.sha256)


if __name__ == "__main__":
    update_wheel_tables()
