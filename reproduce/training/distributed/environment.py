"""Compares a worker's source code and package versions with the coordinator's."""

import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from samebits._pinned.common.digests import compute_file_sha256, compute_json_sha256
from samebits._pinned.toolchain.environments import read_lock_entries
from samebits._reproduce.training.config import ENVIRONMENTS

IMPORT_ROOT = Path(__file__).parents[4]
"""The directory that contains the `samebits` package."""
_SOURCE_PACKAGES = ("_pinned/common", "_verify", "_reproduce")
_SOURCE_KEY = "samebits source"
_NUMERIC_PACKAGES = ("llvmlite", "numpy", "torch", "transformers")


def get_installed_versions() -> dict[str, str]:
    """Return the versions of the locked packages, without local suffixes such as +cpu, and the source digest."""
    distributions = {}
    for name in _read_locked_versions():
        with suppress(metadata.PackageNotFoundError):
            distributions[name] = metadata.distribution(name)
    # A lock also lists packages that this platform does not use. Those installed elsewhere are never imported.
    site_directories = {str(distributions[name].locate_file("")) for name in _NUMERIC_PACKAGES if name in distributions}
    versions = {
        name: distribution.version.partition("+")[0]
        for name, distribution in distributions.items()
        if str(distribution.locate_file("")) in site_directories
    }
    return versions | {_SOURCE_KEY: _hash_source()}


def find_version_mismatch(worker_versions: dict[str, str]) -> str | None:
    """Return the reason to refuse a worker, or None. A missing package is reported when it is imported.

    Where the coordinator's toolchain replaces a locked package, as the ROCm shell does with torch,
    the worker must have the same replacement.
    """
    coordinator_versions = get_installed_versions()
    if worker_versions.get(_SOURCE_KEY) != coordinator_versions[_SOURCE_KEY]:
        return "its samebits has other code than the coordinator's"
    for name, locked_versions in _read_locked_versions().items():
        source, expected = "the lock", locked_versions
        if (coordinator_version := coordinator_versions.get(name)) and coordinator_version not in expected:
            source, expected = "the coordinator", {coordinator_version}
        if (actual := worker_versions.get(name)) is not None and actual not in expected:
            return f"it has {name} {actual}, and {source} has {' or '.join(sorted(expected))}"
    return None


@cache
def _hash_source() -> str:
    paths = (path for package in _SOURCE_PACKAGES for path in (IMPORT_ROOT / "samebits" / package).rglob("*.py"))
    return compute_json_sha256(sorted(map(compute_file_sha256, paths)))


def _read_locked_versions() -> dict[str, set[str]]:
    versions: dict[str, set[str]] = {}
    for entry in (entry for name in ENVIRONMENTS for entry in read_lock_entries(name)):
        if match := re.match(r"([\w.-]+)==([^\s;+]+)", entry):
            versions.setdefault(match[1], set()).add(match[2])
    return versions
