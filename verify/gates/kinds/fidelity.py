"""Fidelity evidence: of a GGUF from a `fidelity` step, or of a safetensors model from a `score` step."""

import operator
from collections.abc import Iterator
from functools import partial

from samebits._pinned.common import progress
from samebits._pinned.common.digests import has_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.files.comparison import check_saved_value
from samebits._verify.gates.evidence import GateContext, GateEvidence, GateMeasurer, InputFinder, Measurement
from samebits._verify.records.fidelity import MAX_TOLERANCE, METRICS, RATES, hash_weights, read_fidelity_record
from samebits._verify.storage.base import ByteSource


class _PositionEvidence(GateEvidence):
    metrics = METRICS
    rates = RATES

    def __init__(self, source: ByteSource) -> None:
        self.published = read_fidelity_record(source)

    def compute_measurement(self, measure: str | None) -> Measurement:
        return Measurement(self.published.compute_metrics(), {})


class FidelityEvidence(_PositionEvidence):
    """A GGUF scored against another. `--deep` measures it again on the tokens in the evidence."""

    indirect_roles = ("reference",)

    def __init__(self, source: ByteSource) -> None:
        super().__init__(source)
        self.model_sha256, self.reference_sha256 = self.published.model_sha256, self.published.reference_sha256

    def check_step(self, gate: GateContext, find_input: InputFinder | None) -> Iterator[Check]:
        published = self.published
        recorded = logits_step.parameters if (logits_step := gate.get_input_step("reference")) else {}
        settings = {"positions": len(published.positions), "context": published.context, "batch": published.batch}
        for key, value in settings.items():
            claim = f"{key}, as in step {gate.get_input('reference')}"
            yield check_saved_value(GateCode.STEP_PARAMETERS, gate.subject, claim, recorded.get(key), value, target=key)

    def remeasure(self, gate: GateContext, measurer: GateMeasurer) -> Iterator[Check]:
        from samebits._verify.evaluation.fidelity.evaluator import LOGITS_NAME, MAX_POSITIONS, FidelityEvaluator
        from samebits._verify.inference.llama_cpp import TOOL_REQUIREMENTS

        record, published, directory = gate.record, self.published, measurer.scratch_directory
        if record.file is None or record.reference is None:
            raise Unavailable("the release does not publish both the measured model and its reference")
        if max(published.context, published.batch) > MAX_POSITIONS:
            raise SamebitsError(f"{record.evidence}: `context` or `batch` exceeds {MAX_POSITIONS:,} tokens")
        model, reference = map(measurer.get_published_path, (record.file, record.reference))
        evaluator = FidelityEvaluator(measurer.toolchain.provide(TOOL_REQUIREMENTS), measurer.threads)
        settings = reference, published.tokens, published.context, published.batch
        # Most gates share one reference, whose logits are then already in the scratch directory.
        if measurer.cache.get("logits") != settings:
            measurer.cache["logits"] = None
            with progress.track_task(f"evaluate {record.reference}"):
                evaluator.record_reference(*settings, directory)
            measurer.cache["logits"] = settings
        with progress.track_task(f"score {record.file}"):
            remeasured = evaluator.measure(model, directory)

        metrics = remeasured.compute_metrics()
        drift = {key: (recorded, metrics[key]) for key, recorded in record.metrics.items() if key in metrics}
        exact_checks = [
            gate.check_equal(GateCode.REMEASURED_METRIC, f"metric {key}, measured again", *values, key)
            for key, values in drift.items()
        ]
        equal_count = sum(map(operator.eq, remeasured.positions, published.positions, strict=True))
        claim = "positions that measure as in the evidence"
        exact_checks.append(gate.check_equal(GateCode.REMEASURED_OUTPUT, claim, len(published.positions), equal_count))
        tolerance_checks = gate.check_drift(MAX_TOLERANCE, drift)
        logits_sha256 = gate.get_input_files("reference").get(LOGITS_NAME)
        has_same_logits = partial(has_sha256, directory / LOGITS_NAME, logits_sha256)
        return measurer.select_checks(gate, TOOL_REQUIREMENTS, metrics, exact_checks, tolerance_checks, has_same_logits)


class ScoreEvidence(_PositionEvidence):
    """A safetensors model scored against another. Its digests are those of `hash_weights`."""

    is_preregistered = True

    def check_step(self, gate: GateContext, find_input: InputFinder | None) -> Iterator[Check]:
        published = self.published
        digests = published.model_sha256, published.reference_sha256
        for role, label, actual in zip(self.model_roles, ("measured", "reference"), digests, strict=True):
            files, claim = gate.get_input_files(role), f"{label} weights {gate.get_input(role)}"
            expected = hash_weights(files) if files else "the weights of an input or a step"
            yield gate.check_equal(GateCode.STEP_INPUT, claim, expected, actual, role)
        if corpus_step := gate.get_input_step("corpus"):
            settings = {"window": published.context, "held_out_windows": len(published.positions) / published.context}
            for key, value in settings.items():
                claim = f"{key}, as in step {gate.get_input('corpus')}"
                yield gate.check_equal(GateCode.STEP_PARAMETERS, claim, corpus_step.parameters.get(key), value, key)

    def remeasure(self, gate: GateContext, measurer: GateMeasurer) -> Iterator[Check]:
        raise Unavailable("scoring safetensors requires torch and the step's inputs; `reproduce` measures it again")
