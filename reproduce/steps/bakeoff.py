"""The `bakeoff` step."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import (
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
)
from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
from samebits._verify.formats.strict_json import format_json
from samebits._verify.gates.evidence import EVIDENCE_NAME
from samebits._verify.gates.kinds.bakeoff import MAX_TOLERANCE, BakeoffEvidence
from samebits._verify.inference.server import TOOL_REQUIREMENTS
from samebits._verify.records.bakeoff import TIMING_FIELDS
from samebits._verify.records.manifest import TIMINGS, Tolerance
from samebits._verify.storage.local import LocalFile, read_local_file


class BakeoffStep(Step, BakeoffSettings):
    """Run a bakeoff on a GGUF served by llama-server.

    Timings are recorded as facts, outside the evidence file, so that one platform always writes the same
    bytes.
    """

    model: Reference
    """The GGUF to serve."""
    suite_files: OptionalReference = None
    """TOML or JSON suite files, such as the output of a `questions` step."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = MAX_TOLERANCE

    @model_validator(mode="after")
    def _require_suites(self) -> Self:
        if not self.suites and not self.suite_files:
            raise ValueError("`suite_files` is required when `suites` is empty")
        return self

    def validate_for_release(self, names: Collection[str]) -> None:
        if self.whole_words is None:
            raise ValueError("`whole_words` is required: set it to true, or to false to accept an answer of 142 for 42")

    def get_requirements(self) -> ToolRequirements:
        return TOOL_REQUIREMENTS

    def run(self, context: StepContext) -> Facts:
        from samebits._verify.evaluation.bakeoff.local import run_for_evidence
        from samebits._verify.evaluation.bakeoff.record_builder import build_record
        from samebits._verify.evaluation.bakeoff.run import BakeoffRun
        from samebits._verify.evaluation.bakeoff.suites import read_suites

        files = context.get_input_paths("suite_files") if self.suite_files else []
        run = BakeoffRun(BakeoffSettings(**self.to_json()), read_suites(map(LocalFile, files)))
        run_for_evidence(run, context.get_input_path("model"), context.tools, context.threads)
        (OUTPUT_DIRECTORY / EVIDENCE_NAME).write_bytes(format_json(build_record(run.strip_timings())))
        rows = [{key: getattr(row, key) for key in ("prompt_tokens", *TIMING_FIELDS)} for row in run.context_responses]
        return {TIMINGS: {"wall_ms": run.wall_ms, "context": rows}}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        published_record = read_local_file(BakeoffEvidence, published[EVIDENCE_NAME]).published
        return published_record.compute_drift(read_local_file(BakeoffEvidence, rebuilt[EVIDENCE_NAME]).published)
