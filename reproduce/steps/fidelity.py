"""The `logits` and `fidelity` steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from pydantic import Field, PositiveInt

from samebits._pinned.fetch.inputs import Input
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    Reference,
    Step,
    StepContext,
    find_upstream_steps,
    require_kind,
    select_files,
)
from samebits._verify.evaluation.fidelity import evaluator
from samebits._verify.gates.evidence import EVIDENCE_NAME
from samebits._verify.inference import llama_cpp
from samebits._verify.records.fidelity import MAX_TOLERANCE, compute_fidelity_drift
from samebits._verify.records.manifest import Tolerance, get_reference_origin

# With fewer positions, a gate could pass by sampling noise.
_MIN_POSITIONS = 500


class LogitsStep(Step):
    """Record a reference GGUF's logits on held-out text, for any number of `fidelity` steps."""

    model: Reference
    """The reference GGUF."""
    text: Reference
    """The held-out text."""
    num_positions: int = Field(
        evaluator.DEFAULT_POSITIONS, ge=_MIN_POSITIONS, le=evaluator.MAX_POSITIONS, serialization_alias="positions"
    )
    """The number of scored token positions."""
    context_length: int = Field(evaluator.DEFAULT_CONTEXT_LENGTH, ge=2, serialization_alias="context")
    """The number of tokens per sequence."""
    batch_size: PositiveInt = Field(evaluator.DEFAULT_BATCH_SIZE, serialization_alias="batch")
    """The number of tokens per llama.cpp batch."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = {}

    def get_requirements(self) -> ToolRequirements:
        return llama_cpp.TOOL_REQUIREMENTS

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        if self.publish:
            raise ValueError("`publish` is not allowed on a `logits` step; publish the `fidelity` steps instead")

    def run(self, context: StepContext) -> Facts:
        scorer = evaluator.FidelityEvaluator(context.tools, context.threads)
        model, text = context.get_input_path("model"), context.get_input_path("text")
        tokens = scorer.tokenize(model, text, self.num_positions, self.context_length)
        scorer.record_reference(model, tokens, self.context_length, self.batch_size, OUTPUT_DIRECTORY)
        return {}


class FidelityStep(Step):
    """Score a GGUF against a reference model's logits, and write the metrics of each position as evidence."""

    model: Reference
    """The GGUF to score."""
    reference: Reference
    """The `logits` step to compare with."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = MAX_TOLERANCE

    def get_requirements(self) -> ToolRequirements:
        return llama_cpp.TOOL_REQUIREMENTS

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        held_out = require_kind("logits", "reference", self.reference, steps).text
        for name in find_upstream_steps(get_reference_origin(self.model), steps):
            upstream_text = steps[name].get_references().get("text")
            if upstream_text and _can_overlap(upstream_text, held_out, steps, inputs):
                raise ValueError(f"{held_out} is not held out: it overlaps with the text of the upstream step {name}")

    def run(self, context: StepContext) -> Facts:
        scorer = evaluator.FidelityEvaluator(context.tools, context.threads)
        evidence = scorer.measure(context.get_input_path("model"), INPUT_DIRECTORY / "reference")
        (OUTPUT_DIRECTORY / EVIDENCE_NAME).write_bytes(evidence.to_bytes())
        return {}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        return compute_fidelity_drift(published[EVIDENCE_NAME], rebuilt[EVIDENCE_NAME])


def _can_overlap(first: str, second: str, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> bool:
    """Return whether two texts are, or derive from, the same input file. Two different outputs of one step
    never overlap.
    """
    if (shared_origin := get_reference_origin(first)) == get_reference_origin(second) and shared_origin in steps:
        return first == second or shared_origin in (first, second)

    def collect_source_digests(text: str) -> set[str]:
        references = [text]
        for name in find_upstream_steps(get_reference_origin(text), steps):
            references += steps[name].get_references().values()
        return {
            sha256
            for reference in references
            if (origin := get_reference_origin(reference)) in inputs
            for sha256 in select_files(reference, inputs[origin].files).values()
        }

    return bool(collect_source_digests(first) & collect_source_digests(second))
