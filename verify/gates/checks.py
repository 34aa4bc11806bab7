"""Check a gate's metrics against its evidence, and its verdict against its rule."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.checks import Check, GateResult, RuleComparison
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.evaluation.intervals import compute_wilson_interval
from samebits._verify.files.comparison import ABSENT
from samebits._verify.gates.evidence import GateContext, GateEvidence, GateMeasurer, InputFinder
from samebits._verify.gates.kinds import get_evidence_class
from samebits._verify.gates.platform_tolerance import check_flipped_verdict
from samebits._verify.gates.rules import Metrics, Rule, aggregate_verdict
from samebits._verify.records.fidelity import RATES
from samebits._verify.records.manifest import GateRecord, Manifest, find_published_name
from samebits._verify.storage.base import ByteSource


def build_gate_results(manifest: Manifest) -> list[GateResult]:
    """Return each gate of `manifest` with its evaluated rule and its confidence intervals."""
    return [_build_gate_result(name, gate, manifest) for name, gate in manifest.gates.items()]


def _build_gate_result(name: str, gate: GateRecord, manifest: Manifest) -> GateResult:
    comparisons = []
    with suppress(ValueError):
        comparisons = evaluate_gate_rule(name, manifest)
    positions = int(gate.metrics.get("positions", 0))
    sample_sizes = dict.fromkeys(RATES if positions > 0 else (), positions) | gate.samples
    intervals = {
        metric: compute_wilson_interval(gate.metrics[metric], size)
        for metric, size in sample_sizes.items()
        if 0 <= gate.metrics.get(metric, -1) <= 1
    }
    subject = gate.file or gate.step
    return GateResult(name, subject, gate.rule, gate.metrics, gate.verdict, gate.required, comparisons, intervals)


def evaluate_gate_rule(name: str, manifest: Manifest, metrics: Metrics | None = None) -> list[RuleComparison]:
    """Evaluate the rule of gate `name` on `metrics`, by default the recorded ones.

    Raises ValueError if the rule cannot be parsed.
    """
    gate = manifest.gates[name]
    metrics = gate.metrics if metrics is None else metrics
    others = {key: other.metrics for key, other in manifest.gates.items() if key != name}
    return Rule.parse(gate.rule, metrics, {*RATES, *gate.samples}, others).evaluate(metrics, others)


def check_gate(
    name: str, manifest: Manifest, evidence_file: ByteSource | None, find_input: InputFinder | None = None
) -> Iterator[Check]:
    """Check gate `name` against `evidence_file`, which is None if the file is absent.

    `find_input` provides the inputs of the gate's step, for evidence that can be checked against them.
    """
    gate, audited_gate = GateContext(name, manifest), GateContext(name, manifest, "audit")
    record = gate.record
    if not record.evidence:
        message = "not recomputed, because the manifest lists no evidence"
        yield audited_gate.build_check(GateCode.METRIC, "metrics", "note", None, message)
    elif record.evidence not in manifest.files:
        yield gate.build_check(GateCode.EVIDENCE, "evidence", "mismatch", "one of the listed files", record.evidence)
    elif evidence_file is None:
        yield gate.build_check(GateCode.METRIC, "metrics", "unchecked", record.metrics, f"{record.evidence} is absent")
    else:
        try:
            # The gates of an imported manifest have no step.
            step = manifest.steps.get(record.step)
            evidence = get_evidence_class(step.kind if step else "fidelity")(evidence_file)
        except Unavailable as error:
            yield gate.build_check(GateCode.METRIC, "metrics", "unchecked", record.metrics, str(error))
        except SamebitsError as error:
            yield gate.build_check(GateCode.EVIDENCE, "evidence", "mismatch", "readable evidence", str(error))
        else:
            if record.measure in (evidence.measures or [None]):
                yield from _check_evidence(gate, evidence, find_input)
                return
            measures = list(evidence.measures) or None
            yield gate.build_check(GateCode.MEASURE, "measure", "mismatch", measures, record.measure)
    yield _check_verdict(audited_gate, record.metrics)


def _check_verdict(gate: GateContext, metrics: Metrics) -> Check:
    try:
        verdict = aggregate_verdict(evaluate_gate_rule(gate.name, gate.manifest, metrics))
    except ValueError as error:
        message = f"the rule cannot be parsed: {error}"
        return gate.build_check(GateCode.VERDICT, "verdict", "unchecked", gate.record.verdict, message)
    return gate.check_equal(GateCode.VERDICT, "verdict", gate.record.verdict, verdict)


def _check_evidence(gate: GateContext, evidence: GateEvidence, find_input: InputFinder | None) -> Iterator[Check]:
    record, files = gate.record, gate.manifest.files
    metrics, samples = evidence.compute_measurement(record.measure)
    for name in record.metrics | metrics:
        recorded = record.metrics.get(name, ABSENT)
        yield gate.check_equal(GateCode.METRIC, f"metric {name}", recorded, metrics.get(name, "no such metric"), name)
    if record.samples or samples:
        yield gate.check_equal(GateCode.SAMPLES, "samples", record.samples, samples)
    # Valid evidence for another file proves nothing about this one.
    for role, file_name, sha256 in (
        ("measured file", record.file, evidence.model_sha256),
        ("reference", record.reference, evidence.reference_sha256),
    ):
        if file_name is not None:
            expected = files[file_name].sha256 if file_name in files else "a listed file"
            yield gate.check_equal(GateCode.MODEL_DIGEST, f"{role} {file_name}", expected, sha256, file_name)
    if record.step in gate.manifest.steps:
        yield from _check_step_inputs(gate, evidence)
        yield from evidence.check_step(gate, find_input)
    yield _check_verdict(gate, metrics)


def _check_step_inputs(gate: GateContext, evidence: GateEvidence) -> Iterator[Check]:
    """Check that the evidence, and the gate's `file` and `reference`, are of the inputs of its step."""
    record, steps = gate.record, gate.manifest.steps
    model_origin, reference_origin = evidence.get_model_references(gate.step, steps)
    for role, name, origin, sha256 in (
        ("file", record.file, model_origin, evidence.model_sha256),
        ("reference", record.reference, reference_origin, evidence.reference_sha256),
    ):
        if sha256 is None:
            continue
        claim = f"{role}, as read by step {record.step}"
        if sha256 in (digests := list(gate.manifest.get_referenced_files(origin).values())):
            yield gate.check_equal(GateCode.STEP_INPUT, claim, name, find_published_name(steps, origin, sha256), role)
        else:
            yield gate.build_check(GateCode.STEP_INPUT, claim, "mismatch", digests, sha256, role)
    if evidence.model_sha256 and evidence.model_sha256 == evidence.reference_sha256:
        message = "it is the measured file itself, so the gate cannot fail"
        yield gate.build_check(GateCode.SELF_REFERENCE, "reference", "note", None, message)


def remeasure_gates(measurer: GateMeasurer) -> Iterator[Check]:
    """Measure each gate of the measurer's manifest again, for `--deep`."""
    manifest = measurer.resolver.manifest
    for name, record in manifest.gates.items():
        gate = GateContext(name, manifest, "deep")
        try:
            if not record.evidence:
                raise Unavailable("the manifest has no evidence with the tokens that were scored")
            if record.step not in manifest.steps:
                raise Unavailable("the manifest does not record the step that measured it")
            with measurer.resolver.open_file(record.evidence) as evidence_file:
                evidence = get_evidence_class(gate.step.kind)(evidence_file)
            yield from evidence.remeasure(gate, measurer)
        except SamebitsError as error:
            yield gate.build_check(GateCode.REMEASUREMENT, "measured again", "unchecked", "measured", str(error))
    # Verdicts come last, since a rule may refer to the metrics of another gate.
    if measurer.inexact_metrics:
        yield from _check_flipped_verdicts(manifest, measurer.inexact_metrics)


def _check_flipped_verdicts(manifest: Manifest, metrics: Mapping[str, Metrics]) -> Iterator[Check]:
    gates = {name: manifest.gates[name].model_copy(update={"metrics": values}) for name, values in metrics.items()}
    measured = manifest.model_copy(update={"gates": manifest.gates | gates})
    for name, gate in manifest.gates.items():
        # `check_gate` reports a rule that cannot be parsed.
        with suppress(ValueError):
            if (verdict := aggregate_verdict(evaluate_gate_rule(name, measured))) != gate.verdict:
                yield check_flipped_verdict(name, gate.verdict, verdict, "deep")
