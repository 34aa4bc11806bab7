"""Prevents path traversal through file names in an untrusted recipe or manifest."""

import os
import re
from pathlib import Path

from samebits._pinned.common.errors import UnsafePathError

_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\\:\ud800-\udfff]")
_CACHED_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")


def validate_relative_name(name: str) -> str:
    """Return `name` if it is a normalized relative POSIX path, or raise ValueError."""
    if _UNSAFE_CHARACTERS.search(name) or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} must be a relative path with / separators and no . or .. components")
    return name


def join_safe_path(directory: Path, name: str) -> Path:
    """Return `directory / name`. A symlink may leave `directory` only for a blob in huggingface_hub's cache."""
    path = directory / name
    # Unlike `Path.resolve`, `realpath` does not raise on a symlink loop, which then counts as a missing file.
    root, target = (Path(os.path.realpath(unresolved)) for unresolved in (directory, path))
    if not any(target.is_relative_to(allowed) for allowed in (root, *_list_blob_directories(root))):
        raise UnsafePathError(f"{path} is a symlink to a path outside {directory}; replace it with the file")
    return path


def _list_blob_directories(root: Path) -> list[Path]:
    """Return huggingface_hub's blob directories for a snapshot: the repository's, and the shared one of Xet."""
    for parent in root.parents:
        if parent.name == "snapshots" and _CACHED_REPOSITORY.fullmatch(parent.parent.name):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
