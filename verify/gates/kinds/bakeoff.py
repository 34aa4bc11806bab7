"""Bakeoff evidence for a GGUF. Its responses are regraded, and `--deep` repeats its requests."""

from collections.abc import Iterator
from dataclasses import replace

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Mismatch, SamebitsError, Unavailable
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.findings import Findings
from samebits._verify.core.limits import LIMITS
from samebits._verify.evaluation.bakeoff.record_builder import build_record
from samebits._verify.evaluation.bakeoff.report import collect_outcomes
from samebits._verify.evaluation.bakeoff.run import BakeoffRun, restore_run
from samebits._verify.evaluation.bakeoff.suites import read_suite
from samebits._verify.evaluation.bakeoff.thinking import IGNORED
from samebits._verify.evaluation.bakeoff_audit.rules import audit_bakeoff
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.gates.evidence import GateContext, GateEvidence, GateMeasurer, InputFinder, Measurement
from samebits._verify.records.bakeoff import PASSED, RULES_VERSIONS, BakeoffRecord, get_rules_version
from samebits._verify.records.manifest import Tolerance
from samebits._verify.storage.base import ByteSource, MemorySource

_FLIPPED_FRACTION = "flipped_share"
MAX_TOLERANCE = {_FLIPPED_FRACTION: Tolerance(absolute=0.1)}


class GradedRun:
    """A run with recomputed grades, independent of the grades in its record."""

    def __init__(self, run: BakeoffRun) -> None:
        self.run, record = run, build_record(run)
        self.outcomes = collect_outcomes(record)
        self.passed = {key: result["status"] == PASSED for key, (result, *_) in self.outcomes.items()}
        if record["thinking"]["probe"]:
            self.passed["thinking", "control"] = record["thinking"]["control_status"] != IGNORED
        self.model_sha256 = str((run.served or {}).get("model_sha256"))
        self._inputs = run.settings.to_json(), [suite.sha256 for suite in run.suites], self.model_sha256
        check_count, pass_count = len(self.passed), sum(self.passed.values())
        self.metrics: dict[str, float] = {
            # A run without checks is rejected by `BakeoffEvidence`.
            "pass_rate": pass_count / (check_count or 1),
            "checks": check_count,
            "failures": check_count - pass_count,
            "longest_prompt": record["score_inputs"]["longest_passed_prompt_tokens"] or 0,
        }

    def compute_drift(self, other: GradedRun) -> dict[str, tuple[float, float]]:
        """Return the fraction of checks whose result differs in `other`.

        One near tie between logits can change a whole answer, so the first flipped check is not counted.
        """
        if self._inputs != other._inputs or self.passed.keys() != other.passed.keys():
            raise Mismatch("its model, questions or settings differ from the requested ones")
        flipped = sum(other.passed[key] != passed for key, passed in self.passed.items())
        return {_FLIPPED_FRACTION: (0.0, max(0, flipped - 1) / len(self.passed))}


class BakeoffEvidence(GateEvidence):
    """The regraded record of a `bakeoff` step."""

    metrics = ("pass_rate", "checks", "failures", "longest_prompt")
    rates = ("pass_rate",)

    def __init__(self, source: ByteSource) -> None:
        self._findings = Findings(source.name)
        with convert_validation_errors(source.name):
            record = BakeoffRecord.model_validate(parse_json(source.read_all(LIMITS.evidence_bytes)))
            if (version := get_rules_version(record)) not in (*RULES_VERSIONS, None):
                raise Unavailable(f"{source.name}: its rules are newer than this samebits; upgrade to read it")
            self.published = GradedRun(restore_run(record))
            if version is None or not self.published.run.is_complete or not self.published.outcomes:
                raise ValueError("it is not the record of a complete bakeoff")
            audit_bakeoff(record, self._findings)
        self.model_sha256 = self.published.model_sha256

    def compute_measurement(self, measure: str | None) -> Measurement:
        return Measurement(self.published.metrics, {"pass_rate": len(self.published.passed)})

    def check_step(self, gate: GateContext, find_input: InputFinder | None) -> Iterator[Check]:
        yield from [
            replace(check, subject=gate.subject, depth=gate.depth)
            for check in self._findings.build_checks()
            if check.status == "mismatch"
        ] or [gate.build_check(GateCode.REGRADED_ANSWERS, "answers, graded again", "ok", None, None)]
        run, parameters = self.published.run, gate.step.parameters | {"seed": gate.step.seed}
        yield gate.check_equal(GateCode.STEP_PARAMETERS, "settings", parameters, run.settings.to_json())
        suite_digests = sorted(suite.file_sha256 or "" for suite in run.custom_suites)
        for role, digests in ("model", [self.model_sha256]), ("suite_files", suite_digests):
            input_digests = sorted(gate.get_input_files(role).values())
            yield gate.check_equal(GateCode.STEP_INPUT, f"{role} of the step", input_digests, digests, role)
        if find_input:
            yield from self._check_suite_files(gate, find_input)

    def _check_suite_files(self, gate: GateContext, find_input: InputFinder) -> Iterator[Check]:
        suite_digests = {suite.file_sha256: suite.sha256 for suite in self.published.run.custom_suites}
        for name, sha256 in gate.get_input_files("suite_files").items():
            claim = f"questions are those of {name}"
            if (content := find_input(name, sha256)) is None:
                message = "not compared, because the file is neither published nor beside the manifest"
                yield gate.build_check(GateCode.SUITE_FILE, claim, "note", None, message, name)
                continue
            try:
                expected = read_suite(MemorySource(name, content)).sha256
                yield gate.check_equal(GateCode.SUITE_FILE, claim, expected, suite_digests.get(sha256), name)
            except SamebitsError as error:
                yield gate.build_check(GateCode.SUITE_FILE, claim, "mismatch", "a suite", str(error), name)

    def remeasure(self, gate: GateContext, measurer: GateMeasurer) -> Iterator[Check]:
        from samebits._verify.evaluation.bakeoff.local import run_for_evidence
        from samebits._verify.inference.server import TOOL_REQUIREMENTS

        record, published = gate.record, self.published
        if record.file is None:
            raise Unavailable("the release does not publish the model that was served")
        if (key := ("bakeoff", record.evidence, record.file)) not in measurer.cache:
            run = BakeoffRun(published.run.settings, published.run.custom_suites)
            model, tools = measurer.get_published_path(record.file), measurer.toolchain.provide(TOOL_REQUIREMENTS)
            with progress.track_task(f"bakeoff of {record.file}"):
                run_for_evidence(run, model, tools, measurer.threads)
            measurer.cache[key] = GradedRun(run.strip_timings())
        remeasured = measurer.cache[key]
        expected, actual = published.outcomes, remeasured.outcomes
        differing_checks = [" ".join(key) for key in expected | actual if expected.get(key) != actual.get(key)]
        claim = "checks whose answers differ from the evidence"
        exact_checks = [
            gate.check_equal(GateCode.REMEASURED_OUTPUT, claim, [], differing_checks),
            gate.check_equal(GateCode.REMEASURED_METRIC, "metrics, measured again", record.metrics, remeasured.metrics),
        ]
        try:
            tolerance_checks = list(gate.check_drift(MAX_TOLERANCE, published.compute_drift(remeasured)))
        except Mismatch as error:
            tolerance_checks = [
                gate.build_check(GateCode.REMEASUREMENT, "repeated run", "mismatch", "as in the evidence", str(error))
            ]
        return measurer.select_checks(gate, TOOL_REQUIREMENTS, remeasured.metrics, exact_checks, tolerance_checks)
