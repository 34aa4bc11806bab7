"""Regenerates the hash locks with uv. A lock contains names, versions and sha256 digests, but no URLs."""

import sys

from samebits._pinned.runtime import process
from samebits._pinned.toolchain.environments import LOCKS_DIRECTORY

_PYPROJECT_PATH = LOCKS_DIRECTORY.resolve().parents[1] / "pyproject.toml"


def list_lock_sources() -> dict[str, list[str]]:
    """Return uv's input arguments for each lock, by name."""
    project = [str(_PYPROJECT_PATH), "--all-extras"]
    project_sources = {"samebits": project, "dev": [*project, "--group", f"{_PYPROJECT_PATH}:dev"]}
    return project_sources | {path.stem: [str(path)] for path in sorted(LOCKS_DIRECTORY.glob("*.in"))}


def update_lock(name: str, *, upgrade: bool = False) -> None:
    """Resolve the lock `name` for all systems and Python versions. Locked versions are kept unless `upgrade`."""
    lock_path = LOCKS_DIRECTORY / f"{name}.txt"
    format_options = ["--universal", "--python-version=3.14", "--generate-hashes", "--no-header", "--no-annotate"]
    options: process.Command = [*format_options, "--quiet", "--output-file", lock_path, *["--upgrade"] * upgrade]
    process.run_command([sys.executable, "-m", "uv", "pip", "compile", *list_lock_sources()[name], *options])
