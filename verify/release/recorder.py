"""The `manifest` command: records files that were built elsewhere."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samebits._pinned import __version__
from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.common.paths import validate_relative_name
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.fetch.hub_address import HubAddress, is_hub_address
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.core.limits import LIMITS
from samebits._verify.core.text import format_name_list
from samebits._verify.files.scanner import build_file_record
from samebits._verify.formats.file_kinds import require_directory
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.file_record import FileRecord
from samebits._verify.records.manifest import FORMAT, Manifest
from samebits._verify.storage.base import Directory, MemorySource, is_hidden
from samebits._verify.storage.local import read_limited_bytes

_BACKUP_DIGEST_LENGTH = 12


def write_record(location: str | Path, target: Path) -> Manifest:
    """Record the directory or Hub address `location`, and write the manifest to `target`."""
    directory = require_directory(location)
    file_names = sorted(directory.list_all_names())
    if is_hub_address(location):
        address = HubAddress.parse(str(location))
        name = f"{address.repo}/{address.path}".rstrip("/").rpartition("/")[2]
        origin = str(replace(address, revision=None))
    else:
        root, target_path = Path(location).resolve(), os.path.realpath(target)
        name, origin = root.name, str(root)
        file_names = [entry for entry in file_names if os.path.realpath(root / entry) != target_path]
    output = _OutputFile(target, name, origin)
    manifest = _record_files(directory, name, [entry for entry in file_names if not is_hidden(entry)])
    if len(content := manifest.to_bytes()) > LIMITS.manifest_bytes:
        raise SamebitsError(
            f"{target}: the manifest of {directory} has {len(content):,} bytes, which exceeds the limit of "
            f"{LIMITS.manifest_bytes:,} that `verify` reads; record its subdirectories separately"
        )
    output.write_content(content)
    if hidden_names := [entry for entry in file_names if is_hidden(entry)]:
        progress.log_info(f"Hidden files are not recorded: {format_name_list(hidden_names)}")
    return manifest


def _record_files(directory: Directory, name: str, names: list[str]) -> Manifest:
    with convert_validation_errors(directory):
        for file_name in names:
            if file_name.endswith("/"):
                # Raises the cause before any file is hashed.
                directory.open(file_name)
            validate_relative_name(file_name)
    if not names:
        raise SamebitsError(f"{directory}: the directory has no file to record")

    def record_file(file_name: str) -> FileRecord:
        if (source := directory.open(file_name)) is None:
            raise SamebitsError(
                f"{file_name} in {directory} cannot be opened: it is a dangling symlink, "
                "its directory lacks search permission, or it was removed"
            )
        with source:
            record = build_file_record(source, file_name)
        if source.hub_sha256 not in (None, record.sha256):
            description = f"the cached copy of {source.name}" if source.is_cached_copy else source.name
            expected = f"sha256 {source.hub_sha256} (reported by the Hub)"
            raise DigestMismatchError(description, expected, f"sha256 {record.sha256}")
        return record

    files = dict(zip(names, map_in_threads(record_file, names), strict=True))
    return Manifest(format=FORMAT, name=name, samebits=__version__, files=files)


class _OutputFile:
    """The file at `path` that receives the record of `origin`, an absolute path or a Hub address.

    An earlier record is never lost. A manifest is published, so it contains only the base name of its directory.
    The full origin, which distinguishes run1/model from run2/model, is stored in the cache.
    """

    def __init__(self, path: Path, name: str, origin: str) -> None:
        """Raise SamebitsError if `path` contains anything but an earlier record of `origin`, named `name`."""
        self._path, self._origin = path, origin
        path_digest = compute_bytes_sha256(os.fsencode(path.resolve()))
        self._origin_path = Cache.from_environment().root / "record-origins" / path_digest
        self._previous_content = self._read_content()
        self._needs_backup = False
        if not self._previous_content:
            return
        previous_name, previous_origin = self._parse_previous_name(), self._read_previous_origin()
        if previous_name != name or previous_origin not in (None, origin):
            raise SamebitsError(
                f"{path} is the record of {previous_origin or repr(previous_name)}, not of {origin}; "
                "choose another --output, or delete the file"
            )
        # A record at the top level of a directory with its own name needs no further evidence of its origin.
        self._needs_backup = previous_origin is None and path.resolve().parent != Path(origin)

    def write_content(self, content: bytes) -> None:
        """Replace the file. A different record of unknown origin is first copied to a backup file."""
        if self._read_content() not in (self._previous_content, content):
            raise SamebitsError(f"{self._path} changed while {self._origin} was read, so it is not replaced")
        if self._needs_backup and content != self._previous_content:
            digest = compute_bytes_sha256(self._previous_content)[:_BACKUP_DIGEST_LENGTH]
            backup_path = self._path.with_name(f"{self._path.name}.{digest}.bak")
            write_atomically(backup_path, self._previous_content)
            progress.log_info(f"{self._path} may have recorded another directory; its backup is {backup_path}")
        write_atomically(self._path, content)
        # With a read-only cache the origin stays unknown, and the next run makes a backup.
        with suppress(OSError):
            entry = os.fsencode(f"{compute_bytes_sha256(content)} {self._origin}")
            write_atomically(self._origin_path, entry)

    def _read_content(self) -> bytes:
        if not self._path.exists():
            return b""
        if self._path.stat().st_size > LIMITS.manifest_bytes:
            raise self._build_overwrite_error()
        return read_limited_bytes(self._path, LIMITS.manifest_bytes)

    def _parse_previous_name(self) -> str:
        """Return the existing record's name. Any field beyond `files` could not be generated again."""
        with suppress(SamebitsError):
            previous = read_manifest(MemorySource(str(self._path), self._previous_content))
            files_only = Manifest(format=FORMAT, name=previous.name, samebits=previous.samebits)
            if previous.model_copy(update={"files": {}}).to_bytes() == files_only.to_bytes():
                return previous.name
        raise self._build_overwrite_error()

    def _read_previous_origin(self) -> str | None:
        with suppress(OSError):
            digest, _, origin = os.fsdecode(self._origin_path.read_bytes()).partition(" ")
            if digest == compute_bytes_sha256(self._previous_content):
                return origin
        return None

    def _build_overwrite_error(self) -> SamebitsError:
        return SamebitsError(
            f"{self._path} exists and is not an output of `manifest`, so it is not overwritten; choose another --output"
        )
