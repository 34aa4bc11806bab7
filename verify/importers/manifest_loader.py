"""Locates and reads a manifest: a samebits manifest, a Kvist manifest or a SHA256SUMS file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.file_kinds import FileKind, explain_wrong_kind
from samebits._verify.formats.lenient_json import parse_lenient_json
from samebits._verify.records.checksums import SUMS_NAME, is_checksum_list, read_checksums
from samebits._verify.records.manifest import FORMAT, MANIFEST_NAME, Manifest
from samebits._verify.storage.base import ByteSource, Directory, MemorySource
from samebits._verify.storage.locations import open_location, split_location


@dataclass(frozen=True)
class LoadedManifest:
    """A parsed manifest, with its directory, file name and raw content."""

    manifest: Manifest
    directory: Directory
    name: str
    content: bytes
    """Read once, so that a signature is verified against the same bytes that were parsed."""

    @cached_property
    def sha256(self) -> str:
        return compute_bytes_sha256(self.content)

    def list_search_directories(self, files_directory: Directory) -> list[Directory]:
        """Return the manifest's directory and `files_directory`, or one of them if they are the same."""
        return list({str(directory): directory for directory in (self.directory, files_directory)}.values())


def load_manifest(location: str | Path) -> LoadedManifest:
    """Load the manifest or checksum list at `location`, which is the file or its directory."""
    resolved = open_location(location)
    directory, name, source = (
        (*split_location(location), resolved) if isinstance(resolved, ByteSource) else _find_manifest_file(resolved)
    )
    with source, explain_wrong_kind(source, FileKind.MANIFEST):
        buffered = MemorySource(source.name, source.read_all(LIMITS.manifest_bytes))
        is_checksums = is_checksum_list(name, buffered.content)
        manifest = read_checksums(buffered, name) if is_checksums else read_manifest(buffered)
    return LoadedManifest(manifest, directory, name, buffered.content)


def _find_manifest_file(directory: Directory) -> tuple[Directory, str, ByteSource]:
    for name in (MANIFEST_NAME, SUMS_NAME):
        if source := directory.open(name):
            return directory, name, source
    raise SamebitsError(
        f"{directory}: no {MANIFEST_NAME} or {SUMS_NAME} in this directory; `samebits manifest` writes a manifest"
    )


def read_manifest(source: ByteSource) -> Manifest:
    """Read a manifest in the samebits or the Kvist format."""
    with convert_validation_errors(source.name):
        document = parse_lenient_json(decode_text(source.read_all(LIMITS.manifest_bytes), "replace"))
        if document.unclosed_paths:
            raise ValueError(f"invalid JSON: truncated {document.describe_truncation()}")
        return parse_manifest(document.data)


def parse_manifest(data: Any) -> Manifest:
    """Validate parsed JSON as a samebits or Kvist manifest. Raise ValueError if it is neither."""
    format_name = data.get("format") if isinstance(data, dict) else None
    if format_name == FORMAT:
        return Manifest.model_validate(data)
    if isinstance(format_name, str) and format_name.startswith("samebits-manifest/"):
        raise ValueError(f"format {format_name} is newer than this samebits supports; upgrade samebits")
    if isinstance(data, dict) and "artifact_files" in data:
        # Imported only when needed, because it adds 17 ms to start-up.
        from samebits._verify.importers.kvist.importer import import_manifest
        from samebits._verify.importers.kvist.schema import KvistManifest

        return import_manifest(KvistManifest.model_validate(data))
    raise ValueError(f'not a manifest: expected "format": "{FORMAT}", or the "artifact_files" of a Kvist manifest')
