"""Resolves the files that a manifest lists."""

from contextlib import suppress
from itertools import chain

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.limits import LIMITS
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.base import ByteSource, Directory, MemorySource
from samebits._verify.storage.locations import get_local_path


class ReleaseFiles(Directory):
    """A directory of only the files in `manifest`. Every check reads the same copy of a file."""

    def __init__(self, manifest: Manifest, files_directory: Directory, manifest_directory: Directory) -> None:
        self.manifest, self.remote = manifest, files_directory.remote
        self.files_directory, self.manifest_directory = files_directory, manifest_directory
        self._evidence_names = {gate.evidence for gate in manifest.gates.values()}
        self._manifest_side_names = self._evidence_names | {
            name for step in manifest.steps.values() for name in step.get_recipe_side_outputs().values()
        }
        self._sources: dict[str, ByteSource] = {}

    def open(self, name: str) -> ByteSource | None:
        """Open a listed file. Evidence, ledgers and platform outputs may be in the manifest's directory."""
        if name not in self.manifest.files or name in self._sources:
            return self._sources.get(name)
        if (source := self.files_directory.open(name)) is None and name in self._manifest_side_names:
            source = self.manifest_directory.open(name)
        if source is None or name not in self._evidence_names or source.size > LIMITS.evidence_bytes:
            # A remote file caches its header and its CDN URL, and stays readable after `close`.
            return self._sources.setdefault(name, source) if source and source.remote else source
        # Read once, so that the gate is checked against the same bytes that were hashed.
        with source:
            buffered = MemorySource(source.name, source.read(0, source.size))
        buffered.is_cached_copy, buffered.hub_sha256 = source.is_cached_copy, source.hub_sha256
        return self._sources.setdefault(name, buffered)

    def open_evidence(self, name: str) -> ByteSource | None:
        """Open an evidence file, or return None if it is unavailable. The file's own check reports the cause."""
        with suppress(Unavailable):
            return self.open(name)
        return None

    def read_step_input(self, name: str, sha256: str) -> bytes | None:
        """Return the small input with this `sha256`: any published file, or `name` in the manifest's directory."""
        published = (self.open(file_name) for file_name, file in self.manifest.files.items() if file.sha256 == sha256)
        with suppress(SamebitsError):
            for source in filter(None, chain(published, map(self.manifest_directory.open, [name]))):
                with source:
                    if compute_bytes_sha256(content := source.read_all(LIMITS.recipe_bytes)) == sha256:
                        return content
        return None

    def list_all_names(self) -> list[str]:
        return list(self.manifest.files)

    def download_all(self) -> None:
        """Download every remote file, so that one copy serves the digests, the quantizer and llama.cpp."""
        for name in self.manifest.files:
            if source := self.open(name):
                with source:
                    if source.remote:
                        get_local_path(source.name)
                        del self._sources[name]

    def __str__(self) -> str:
        return str(self.files_directory)
