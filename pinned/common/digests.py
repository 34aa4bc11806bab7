"""Digests of files, bytes and JSON values."""

import hashlib
import json
from pathlib import Path

from blake3 import blake3

from samebits._pinned.common.errors import DigestMismatchError


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal sha256 of the file."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_file_blake3(path: Path) -> str:
    """Return the hexadecimal BLAKE3 of the file. It is fast enough to check a cached file on every use."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, blake3).hexdigest()  # type: ignore[type-var]


def compute_bytes_sha256(content: bytes | bytearray | memoryview) -> str:
    """Return the hexadecimal sha256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def has_sha256(path: Path, sha256: str | None) -> bool:
    """Return whether `path` is a file with the digest `sha256`."""
    return sha256 is not None and path.is_file() and compute_file_sha256(path) == sha256


def compute_json_sha256(data: object) -> str:
    """Return the sha256 of `data` serialized as JSON with sorted keys."""
    return compute_bytes_sha256(json.dumps(data, sort_keys=True).encode())


def require_sha256(path: Path, expected: str, name: object) -> None:
    """Raise DigestMismatchError about `name` unless the sha256 of `path` is `expected`."""
    if (actual := compute_file_sha256(path)) != expected:
        raise DigestMismatchError(name, f"sha256 {expected}", f"sha256 {actual}")
