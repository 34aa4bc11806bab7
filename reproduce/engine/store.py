"""Caches step results by key and their files by sha256. An entry is written last, and verified at every use."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from samebits._pinned.common.atomic import open_atomic_file, write_atomically
from samebits._pinned.common.digests import compute_file_blake3, compute_file_sha256, compute_json_sha256, has_sha256
from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.runtime.cache import Cache, mark_used
from samebits._reproduce.engine.dependencies import Dependencies
from samebits._verify.storage.base import ByteSource

_RESULT_KEYS = ("key", "outputs", "facts", "hermetic", "platform", "confined", "dependencies")
"""The stored spelling of each field of StepResult."""


@dataclass(frozen=True)
class StepResult:
    """What one run of a step produced, and under which conditions."""

    key: str
    """The published key."""
    outputs: dict[str, str]
    facts: dict[str, Any]
    hermetic: bool
    platform: str | None
    confined: bool = False
    """Whether it ran in any sandbox, hermetic or not."""
    dependencies: Dependencies = field(default_factory=dict)
    """The code that its process loaded."""


class CorruptEntryError(Exception):
    """A store entry, or one of its files, has changed since it was written."""


class Store:
    """Content-addressed output files, and the entries that map cache keys to them."""

    def __init__(self, cache: Cache) -> None:
        self.root = cache.root / "store"
        self._verified_digests: set[str] = set()

    def get_path(self, sha256: str) -> Path:
        """Return the path of the file with this digest, which may not exist."""
        return self.root / "files" / sha256

    def get_paths(self, digests: Mapping[str, str]) -> dict[str, Path]:
        """Return the path for each name in `digests`."""
        return {name: self.get_path(sha256) for name, sha256 in digests.items()}

    def lookup(self, cache_key: str) -> StepResult | None:
        """Return the result under `cache_key`, or None. Raise CorruptEntryError if it fails verification."""
        if not (path := self._get_entry_path(cache_key)).exists():
            return None
        try:
            entry = json.loads(path.read_bytes())
            if entry.pop("checksum") != compute_json_sha256([cache_key, entry]):
                raise CorruptEntryError(cache_key)
            for sha256, blake3 in entry["blake3"].items():
                if sha256 not in self._verified_digests and compute_file_blake3(self.get_path(sha256)) != blake3:
                    raise CorruptEntryError(cache_key)
                self._verified_digests.add(sha256)
            result = StepResult(*(entry["result"][key] for key in _RESULT_KEYS))
        except ValueError, KeyError, TypeError, AttributeError, FileNotFoundError:
            raise CorruptEntryError(cache_key) from None
        mark_used(path)
        return result

    def read_entry_outputs(self, entry: Path) -> dict[str, str]:
        """Return the outputs that the file `entry` lists, unverified. A corrupt entry has none."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            outputs = dict(json.loads(entry.read_bytes())["result"]["outputs"])
            return {name: str(sha256) for name, sha256 in outputs.items()}
        return {}

    def move_outputs(self, directory: Path) -> dict[str, str]:
        """Move the files under `directory` into the store, and return their digests by name."""
        paths = sorted(path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
        if not paths or directory.is_symlink() or any(path.is_symlink() or not path.is_file() for path in paths):
            raise SamebitsError("the outputs must be one or more regular files, and no symbolic link")
        return {path.relative_to(directory).as_posix(): self._move_file(path) for path in paths}

    def _move_file(self, path: Path) -> str:
        with path.open("rb") as stream:
            os.fsync(stream)
        path.chmod(0o444)
        stored = self.get_path(compute_file_sha256(path))
        stored.parent.mkdir(parents=True, exist_ok=True)
        return path.replace(stored).name

    def copy_file(self, source: ByteSource, sha256: str) -> None:
        """Copy `source` into the store. Raise DigestMismatchError unless its digest is `sha256`."""
        digest = hashlib.sha256()
        with open_atomic_file(self.get_path(sha256)) as stream:
            for chunk in source.iter_chunks(0, source.size):
                digest.update(chunk)
                stream.write(chunk)
            if digest.hexdigest() != sha256:
                raise DigestMismatchError(source.name, f"sha256 {sha256}", f"sha256 {digest.hexdigest()}")

    def has_file(self, sha256: str) -> bool:
        """Return whether the store has an intact file with this digest."""
        return sha256 in self._verified_digests or has_sha256(self.get_path(sha256), sha256)

    def save(self, cache_key: str, result: StepResult) -> None:
        """Write the entry for `result`, whose output files must already be in the store."""
        entry = {
            "result": dict(zip(_RESULT_KEYS, astuple(result), strict=True)),
            "blake3": {sha256: compute_file_blake3(self.get_path(sha256)) for sha256 in result.outputs.values()},
        }
        checksum = compute_json_sha256([cache_key, entry])
        write_atomically(self._get_entry_path(cache_key), json.dumps(entry | {"checksum": checksum}).encode())

    def _get_entry_path(self, cache_key: str) -> Path:
        return self.root / "steps" / f"{cache_key}.json"
