"""Writes files into a user's directory. It never deletes or overwrites a file that samebits did not write."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import copy_atomically, write_atomically
from samebits._pinned.common.digests import compute_bytes_sha256, compute_file_sha256, has_sha256
from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.common.paths import join_safe_path
from samebits._pinned.common.validation import RelativeName, convert_validation_errors
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.files.scanner import build_file_record, scan_file
from samebits._verify.formats.reader import get_file_format
from samebits._verify.records.file_record import FileRecord
from samebits._verify.storage.local import LocalFile

WRITE_LOG_NAME = ".samebits-wrote.json"


@dataclass
class OutputDirectory:
    """A directory with a write log: `written` has the digests that samebits may have written under each name."""

    path: Path
    written: dict[str, list[str]]
    log_path: Path | None = None

    @classmethod
    def open(cls, path: Path, extra_digests: Mapping[str, str] | None = None) -> Self:
        """Open `path` with its write log. `extra_digests` has further files that samebits wrote."""
        log_path = path / WRITE_LOG_NAME
        with convert_validation_errors(log_path):
            content = log_path.read_bytes() if log_path.exists() else b"{}"
            written = TypeAdapter(dict[RelativeName, list[str]]).validate_json(content)
        for name, sha256 in (extra_digests or {}).items():
            written[name] = [sha256, *written.get(name, [])]
        return cls(path, written, log_path)

    def exclude(self, names: Collection[str]) -> Self:
        """Remove `names` from the write log, so that they count as the user's files."""
        self._save_log({name: digests for name, digests in self.written.items() if name not in names})
        return self

    def require_writable(self, name: str, sha256: str | None = None) -> None:
        """Raise SamebitsError if `name` is a file of the user's, unless it has the digest `sha256`."""
        path = self.path / name
        exists = path.is_symlink() or path.exists()
        if exists and name not in self.written and not has_sha256(path, sha256):
            raise SamebitsError(f"{path} already exists, and samebits did not write it; move or delete it")

    def copy_files(self, files: Mapping[str, Path]) -> dict[str, FileRecord]:
        """Copy store files, whose names in the store are their digests. Return the records of the copies."""
        existing = zip(files, map_in_threads(self._scan_file, list(files)), strict=True)
        records = {name: record for name, record in existing if record and record.sha256 == files[name].name}
        missing = [name for name in files if name not in records]
        self._prepare_overwrite({name: files[name].name for name in missing})

        def copy_file(name: str) -> FileRecord:
            copy_atomically(files[name], path := join_safe_path(self.path, name))
            with LocalFile(path) as source:
                record = build_file_record(source, name)
            if record.sha256 != files[name].name:
                raise DigestMismatchError(path, files[name].name, record.sha256)
            return record

        records |= zip(missing, map_in_threads(copy_file, missing), strict=True)
        return {name: records[name] for name in files}

    def write_file(self, name: str, content: bytes) -> None:
        """Write `content` to `name`, unless the file already has that content."""
        if not has_sha256(path := join_safe_path(self.path, name), sha256 := compute_bytes_sha256(content)):
            self._prepare_overwrite({name: sha256})
            write_atomically(path, content)

    def remove_stale_files(self, names: Collection[str]) -> None:
        """Delete each unmodified file that samebits wrote and that is not in `names`."""
        for name in self.written.keys() - set(names):
            if (path := join_safe_path(self.path, name)).is_file() and compute_file_sha256(path) in self.written[name]:
                path.unlink()
        self._save_log({name: digests[-1:] for name, digests in self.written.items() if name in names})

    def _scan_file(self, name: str) -> FileRecord | None:
        if not (path := join_safe_path(self.path, name)).is_file():
            return None
        with LocalFile(path) as source:
            scan = scan_file(source, get_file_format(name))
        return None if scan.error else scan.record

    def _prepare_overwrite(self, new_digests: Mapping[str, str]) -> None:
        for name in new_digests:
            self.require_writable(name)
        for name in new_digests:
            path = join_safe_path(self.path, name)
            if path.is_file() and (sha256 := compute_file_sha256(path)) not in self.written[name]:
                backup_path = path.rename(path.with_name(f"{path.name}.changed-{sha256[:12]}"))
                progress.log_info(f"{path} has changed since samebits wrote it; renamed it to {backup_path.name}.")
        # Log the new digests first, so that either version left by a killed run is known to be from samebits.
        updated = {name: [*self.written.get(name, []), sha256] for name, sha256 in new_digests.items()}
        self._save_log(self.written | updated)

    def _save_log(self, written: dict[str, list[str]]) -> None:
        if self.log_path and written != self.written:
            write_atomically(self.log_path, json.dumps(written, indent=1, sort_keys=True).encode())
        self.written = written
