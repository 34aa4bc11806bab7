"""Tool-use evidence: the transcripts of three arms. A gate selects one measure; its metrics are the arms."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.limits import LIMITS
from samebits._verify.evaluation.tool_use import metrics as grading
from samebits._verify.evaluation.tool_use.metrics import MEASURES, Counts, compute_count_drift, grade_arm
from samebits._verify.evaluation.tool_use.transcripts import ARMS, Transcripts
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.gates.evidence import GateContext, GateEvidence, GateMeasurer, InputFinder, Measurement
from samebits._verify.storage.base import ByteSource

MAX_TOLERANCE = {f"{arm} {name}": tolerance for arm in ARMS for name, tolerance in grading.MAX_TOLERANCE.items()}


@lru_cache(maxsize=1)
def _grade_transcripts(content: bytes) -> tuple[Transcripts, dict[str, Counts], dict[str, float]]:
    """Parse and grade `content`. The result is cached because several gates read one file."""
    arms, counts = Transcripts.model_validate(parse_json(content)), {}
    for name, arm in arms.get_arms().items():
        try:
            arms.treated.trial.require_comparable(arm.trial)
            counts[name] = grade_arm(arm)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return arms, counts, grading.summarize_reasoning_length(arms)


def compute_arm_drift(arm: str, published: Counts, remeasured: Counts) -> dict[str, tuple[float, float]]:
    """Return the published and remeasured value of each rate, keyed by `arm` and the rate's name."""
    return {f"{arm} {name}": pair for name, pair in compute_count_drift(published, remeasured).items()}


class ArmsEvidence(GateEvidence):
    """The graded transcripts of an `arms` step."""

    metrics = rates = ARMS
    measures = MEASURES
    is_preregistered = True
    model_roles = indirect_roles = ("treated", "reference")

    def __init__(self, source: ByteSource) -> None:
        with convert_validation_errors(source.name):
            self.arms, self.counts, self._reasoning = _grade_transcripts(bytes(source.read_all(LIMITS.evidence_bytes)))
        self.model_sha256, self.reference_sha256 = self.arms.treated.model_sha256, self.arms.reference.model_sha256

    def get_facts(self) -> dict[str, Any]:
        """Return the facts that the step records in the manifest."""
        counts = {arm: {name: list(count) for name, count in self.counts[arm].items()} for arm in ARMS}
        return {"counts": counts, "reasoning_length": self._reasoning}

    def compute_measurement(self, measure: str | None) -> Measurement:
        counts = {arm: self.counts[arm][str(measure)] for arm in ARMS}
        samples = {arm: count.cases for arm, count in counts.items() if count.cases}
        return Measurement({arm: count.rate for arm, count in counts.items()}, samples)

    def check_step(self, gate: GateContext, find_input: InputFinder | None) -> Iterator[Check]:
        for name, arm in self.arms.get_arms().items():
            files = gate.manifest.get_referenced_files(gate.get_upstream_model(name))
            claim = f"model of the {name} arm"
            yield gate.check_equal(GateCode.STEP_INPUT, claim, list(files.values()), [arm.model_sha256], name)
            if step := gate.get_input_step(name):
                claim, config = f"trial of the {name} arm", arm.trial.model_dump(mode="json")
                yield gate.check_equal(GateCode.STEP_PARAMETERS, claim, step.parameters, config, name)
        for name, fact in self.get_facts().items():
            yield gate.check_equal(GateCode.STEP_FACT, name.replace("_", " "), gate.step.facts.get(name), fact, name)

    def remeasure(self, gate: GateContext, measurer: GateMeasurer) -> Iterator[Check]:
        from samebits._verify.evaluation.tool_use.generation import run_arm
        from samebits._verify.inference.llama_cpp import TOOL_REQUIREMENTS

        if (measure := gate.record.measure) not in MEASURES:
            raise Unavailable(f"the evidence has no measure {measure!r}")
        metrics, exact_checks = dict(gate.record.metrics), []
        drift: dict[str, tuple[float, float]] = {}
        section = "tasks" if measure == "solved" else "prompts"
        for name, published in self.arms.get_arms().items():
            model = gate.get_upstream_model(name)
            if (key := (model, published.trial)) not in measurer.cache:
                try:
                    path, tools = measurer.get_model_path(model), measurer.toolchain.provide(TOOL_REQUIREMENTS)
                    with progress.track_task(f"generate the {name} arm"):
                        remeasured = run_arm(path, published.trial, tools, measurer.threads)
                except Unavailable as error:
                    claim = f"{name} arm, generated again"
                    yield gate.build_check(GateCode.REMEASUREMENT, claim, "unchecked", "generated", str(error), name)
                    continue
                measurer.cache[key] = remeasured, grade_arm(remeasured)
            remeasured, counts = measurer.cache[key]
            metrics[name] = counts[measure].rate
            drift |= compute_arm_drift(name, self.counts[name], counts)
            pairs = zip(getattr(published, section), getattr(remeasured, section), strict=True)
            differing_ids = [expected.id for expected, actual in pairs if expected != actual]
            claim = f"{section} whose replies differ from the {name} arm's transcripts"
            exact_checks.append(gate.check_equal(GateCode.REMEASURED_OUTPUT, claim, [], differing_ids, name))
        # `valid_calls` also covers the rate of `calls`.
        drift = {label: values for label, values in drift.items() if measure.endswith(label.split()[1])}
        tolerance_checks = gate.check_drift(MAX_TOLERANCE, drift)
        yield from measurer.select_checks(gate, TOOL_REQUIREMENTS, metrics, exact_checks, tolerance_checks)
