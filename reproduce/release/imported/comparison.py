"""Compares rebuilt files with an imported record, which has only their digests.

Tensors and header are compared separately, with the published copy of each file.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.engine.step import find_required_steps
from samebits._reproduce.release.check_factories import compare_values, create_note, create_unchecked
from samebits._reproduce.release.imported.selection import StepSelection
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._reproduce.steps.quantize import QuantizeStep
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.core.codes.rebuild import ImportedCode, RebuildCode
from samebits._verify.core.text import format_name_list
from samebits._verify.files.comparison import compare_fields, compare_file
from samebits._verify.files.scanner import FileScan, scan_file
from samebits._verify.formats.reader import get_file_format
from samebits._verify.quantization.derivation import verify_derivation
from samebits._verify.records.file_record import Contents, FileRecord
from samebits._verify.records.manifest import Manifest, get_reference_origin

_SAMPLED_ROW_COUNT = 300
_PLATFORM_DEPENDENT_CODES = (FileCode.SIZE, FileCode.SHA256, ImportedCode.TENSORS)


@dataclass(frozen=True)
class RecordComparison:
    """Compares the manifest `rebuilt`, of the steps that `selection` ran, with the imported record."""

    selection: StepSelection
    builder: RecipeBuilder
    rebuilt: Manifest
    output_directory: Path

    def iter_checks(self) -> Iterator[Check]:
        """Yield the checks of each published file, and of each intermediate file with a recorded digest."""
        selection, intermediates = self.selection, dict(self.selection.imported.digests)
        for step, record in selection.manifest.steps.items():
            for output, name in record.published.items():
                if step in selection.running:
                    yield from self._check_file(step, output, name)
                elif step not in selection.earlier and step not in selection.reused:
                    reason = f"it needs {', '.join(selection.missing.get(step, [f'a step {step}']))}"
                    yield create_unchecked(RebuildCode.FILE, name, "file", "rebuilt", reason)
            for output, sha256 in record.outputs.items():
                if output not in record.published:
                    intermediates[f"{step}/{output}"] = sha256
        for reference, expected in intermediates.items():
            if get_reference_origin(reference) in selection.running:
                actual = next(iter(self.rebuilt.get_referenced_files(reference).values()), None)
                check = compare_values(ImportedCode.INTERMEDIATE, f"step {reference}", "sha256", expected, actual)
                yield check if check.status == "ok" else replace(check, status="note")
        if selection.manifest.gates:
            message = "other programs measured the record's gates, so they are not compared"
            yield create_note(ImportedCode.GATES, self.rebuilt.name, "gates", message)

    def _check_file(self, step: str, output: str, name: str) -> Iterator[Check]:
        expected = self.selection.manifest.files[name]
        if actual := self.rebuilt.files.get(self.rebuilt.steps[step].published.get(output, "")):
            checks = compare_file(name, expected, FileScan(actual), "reproduce")
            checks += self._check_contents(name, expected.sha256, actual)
        else:
            checks = [compare_values(FileCode.SHA256, name, "sha256", expected.sha256, "no such file was built")]
        platform_step = self._find_divergent_platform_step(step)
        for check in checks:
            if platform_step and check.status == "mismatch" and check.code in _PLATFORM_DEPENDENT_CODES:
                reason = f"different, since the platform step {platform_step} did not reproduce its recorded outputs"
                check = replace(check, status="unchecked", actual=reason)
            yield check
        tensors_differ = any(check.code is ImportedCode.TENSORS and check.status == "mismatch" for check in checks)
        if tensors_differ and not platform_step and isinstance(self.builder.steps[step], QuantizeStep):
            for message in self._identify_quantizer(step, name):
                yield create_note(ImportedCode.QUANTIZER, name, "quantizer", message)

    def _check_contents(self, name: str, sha256: str, record: FileRecord) -> Iterator[Check]:
        if (actual := record.contents) is None:
            return
        if (expected := actual if record.sha256 == sha256 else self._read_published_contents(name, sha256)) is None:
            reason = f"{self.selection.directory} has no copy with the recorded sha256 to compare with"
            yield create_unchecked(ImportedCode.TENSORS, name, "tensors", "as published", reason)
            yield create_unchecked(FileCode.HEADER_BYTES, name, "header", "as published", reason)
            return
        published, rebuilt = (
            {tensor.name: (tensor.type, tensor.shape, tensor.blake3) for tensor in contents.tensors}
            for contents in (expected, actual)
        )
        changed = [tensor for tensor in published | rebuilt if published.get(tensor) != rebuilt.get(tensor)]
        summary = f"{len(changed):,} of {len(published):,} differ: {format_name_list(changed)}"
        yield compare_values(
            ImportedCode.TENSORS, name, "tensors", "as published", summary if changed else "as published"
        )
        yield compare_values(FileCode.HEADER_BYTES, name, "header", expected.header_blake3, actual.header_blake3)
        for check in compare_fields(name, expected.fields, actual.fields):
            if check.status != "ok":
                yield replace(check, depth="reproduce")

    def _read_published_contents(self, name: str, sha256: str) -> Contents | None:
        if (source := self.selection.directory.open(name)) is None:
            return None
        with source:
            record = scan_file(source, get_file_format(name)).record
        return record.contents if record.sha256 == sha256 else None

    def _find_divergent_platform_step(self, step: str) -> str | None:
        """Return the first platform step that `step` depends on and whose outputs are not the recorded ones."""
        for name in find_required_steps([step], self.builder.steps):
            expected, actual = self.selection.manifest.steps.get(name), self.rebuilt.steps[name]
            is_as_recorded = expected and sorted(expected.outputs.values()) == sorted(actual.outputs.values())
            if actual.platform and not is_as_recorded:
                return name
        return None

    def _identify_quantizer(self, step: str, name: str) -> list[str]:
        """Infer the quantizer's compiler flags, which no header shows, from a sample of the published rows."""
        directory, reused = self.selection.directory, self.selection.reused

        def locate_input(role: str) -> str | Path | None:
            if (origin := self.rebuilt.steps[step].inputs.get(role)) in reused:
                return f"{directory}/{min(reused[origin])}"
            published = self.rebuilt.steps[origin].published if origin in self.rebuilt.steps else {}
            return self.output_directory / min(published.values()) if published else None

        if (source := locate_input("model")) is None:
            return []
        quant, imatrix, toolchain = f"{directory}/{name}", locate_input("imatrix"), self.builder.toolchain
        try:
            report = verify_derivation(quant, source, toolchain, imatrix=imatrix, sample=_SAMPLED_ROW_COUNT, seed=0)
        except SamebitsError as error:
            return [str(error)]
        quantizers = [check.actual for check in report.checks if check.code is QuantizationCode.QUANTIZER]
        return [f"on a sample of the published rows, {quantizer}; see `fp_contract`" for quantizer in quantizers]
