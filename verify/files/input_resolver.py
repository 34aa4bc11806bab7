"""Resolves the inputs of a manifest's steps to files."""

from collections.abc import Sequence
from dataclasses import dataclass

from samebits._pinned.common.errors import Unavailable
from samebits._verify.files.scanner import get_source_sha256
from samebits._verify.formats.reader import get_file_format
from samebits._verify.formats.split import GgufModel, open_model_in_directory
from samebits._verify.records.manifest import Manifest, StepRecord, get_reference_origin
from samebits._verify.storage.base import ByteSource, Directory


@dataclass(frozen=True)
class InputResolver:
    """Finds a release's files. Small files may be in `manifest_directory` when the models are elsewhere."""

    manifest: Manifest
    directory: Directory
    manifest_directory: Directory
    search_directories: Sequence[Directory] = ()
    """Also searched for a source or imatrix that the manifest records only by digest."""

    def open_file(self, name: str) -> ByteSource:
        """Open the published file `name`, or raise Unavailable."""
        if source := self.directory.open(name) or self.manifest_directory.open(name):
            return source
        raise Unavailable(f"{name} is missing from {self.directory}")

    def open_model(self, reference: str) -> GgufModel:
        """Open the GGUF of the step or input `reference`, or raise Unavailable."""
        files = self.manifest.get_referenced_files(reference)
        digests = {name: sha256 for name, sha256 in files.items() if get_file_format(name) == "gguf"}
        if name := self._find_listed_name(reference, digests):
            return open_model_in_directory(self.directory, name)
        for directory in self._directories if digests else ():
            if all(directory.read_file(get_source_sha256, name) == sha256 for name, sha256 in digests.items()):
                return open_model_in_directory(directory, min(digests))
        raise Unavailable(f"the release does not publish its source, {reference}, as a GGUF")

    def open_imatrix(self, reference: str) -> ByteSource:
        """Open the imatrix of the step or input `reference`, or raise Unavailable."""
        digests = self.manifest.get_referenced_files(reference)
        if name := self._find_listed_name(reference, digests):
            return self.open_file(name)
        for directory in self._directories if digests else ():
            for name in [*digests, *(name for name in directory.list_visible_names() if "imatrix" in name.lower())]:
                sha256 = directory.read_file(get_source_sha256, name)
                if sha256 in digests.values() and (source := directory.open(name)):
                    return source
        raise Unavailable(f"the release does not publish its imatrix, {reference}")

    def is_own_ancestor(self, step: StepRecord) -> bool:
        """Return whether an output of `step` is among its transitive sources, which would prove nothing."""
        output_digests, ancestor = set(step.outputs.values()), step
        for _ in self.manifest.steps:
            reference = ancestor.inputs.get("model", "")
            if output_digests & set(self.manifest.get_referenced_files(reference).values()):
                return True
            if (parent := self.manifest.steps.get(get_reference_origin(reference))) is None:
                break
            ancestor = parent
        return False

    @property
    def _directories(self) -> list[Directory]:
        """The search path for an unlisted file. No other check covers it, so it must have the recorded digest."""
        return list(dict.fromkeys([self.directory, self.manifest_directory, *self.search_directories]))

    def _find_listed_name(self, reference: str, digests: dict[str, str]) -> str | None:
        step = self.manifest.steps.get(get_reference_origin(reference))
        published = [name for output, name in step.published.items() if output in digests] if step else []
        same_digest = [name for name, record in self.manifest.files.items() if record.sha256 in digests.values()]
        return next(iter(published + same_digest), None)
