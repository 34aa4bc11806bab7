"""Audit a Kvist manifest. This module has the entry point and the gate rules: verdicts, counts and thresholds."""

import math
import re

from samebits._verify.audit.kvist.prose import extract_number
from samebits._verify.audit.kvist.sizes import audit_files, audit_parameters
from samebits._verify.audit.kvist.training import audit_training
from samebits._verify.audit.manifest import audit_rates, audit_verdict, report_marginal_passes
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, join_paths
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.gates.checks import evaluate_gate_rule
from samebits._verify.importers.kvist.gates import BY_CONSTRUCTION, ENVELOPE_GATE_PATH, Measurement, iter_measurements
from samebits._verify.importers.kvist.importer import import_manifest
from samebits._verify.importers.kvist.schema import ARMS, ClosedLoop, KvistManifest, Turns
from samebits._verify.records.manifest import Manifest

_KLD_CAP = re.compile(r"mean_kld ?<=? ?(\d{1,9}(?:\.\d{1,18})?)(?: \(half of (\w+)\))?")
_RETENTION_KLD_FACTOR = 1.1
_ENVELOPE_GATES = ("E1", "E2", "E3", "E4", "E5")


def audit_kvist(data: object, findings: Findings) -> Manifest:
    """Apply all Kvist rules to the JSON `data`, and return it as a samebits manifest."""
    record = KvistManifest.model_validate(data)
    manifest = import_manifest(_drop_truncated_files(record) if findings.truncated_paths else record)
    audit_parameters(record, findings)
    audit_files(record, findings)
    audit_training(record, findings)
    _audit_gates(record, manifest, findings)
    return manifest


def _drop_truncated_files(record: KvistManifest) -> KvistManifest:
    complete_files = {name: gguf for name, gguf in record.artifact_files.gguf.items() if gguf.sha256}
    artifact_files = record.artifact_files.model_copy(update={"gguf": complete_files})
    return record.model_copy(update={"artifact_files": artifact_files})


def _audit_gates(record: KvistManifest, manifest: Manifest, findings: Findings) -> None:
    """Audit the `measured` section of `record`. `manifest` is its imported form."""
    all_measurements, envelope = list(iter_measurements(record)), record.measured.envelope_gate
    for measurement in all_measurements:
        audit_rates(measurement.metrics, measurement.metric_paths, findings)
        _audit_kld_threshold(measurement, all_measurements, findings)
        # In a truncated record, the rule may be incomplete or absent.
        is_truncated = measurement.rule_text is None or measurement.path in findings.truncated_paths
        if measurement.verdict and not (findings.truncated_paths and is_truncated):
            audit_verdict(measurement.name, manifest, measurement.verdict_path, measurement.metric_paths, findings)
        for clause in BY_CONSTRUCTION.findall(measurement.rule_text or ""):
            message = f"{clause!r} has no measurement; the record declares it true by construction"
            findings.add_note(AuditCode.UNMEASURED_CLAUSE, f"rule of {measurement.name}", message, measurement.name)
    report_marginal_passes(manifest, findings)
    if envelope.E1_E2_E5:
        _audit_turn_counts(envelope.E1_E2_E5, f"{ENVELOPE_GATE_PATH}.E1_E2_E5", findings)
    if envelope.E3_closed_loop:
        _audit_closed_loop(envelope.E3_closed_loop, f"{ENVELOPE_GATE_PATH}.E3_closed_loop", manifest, findings)
    recorded, rule = extract_number("all # (?:arms|gates) pass", envelope.outcome), "counts the gates that pass"
    pass_count = sum(gate.verdict == "PASS" for name, gate in manifest.gates.items() if name in _ENVELOPE_GATES)
    findings.check_equal(f"{ENVELOPE_GATE_PATH}.outcome", recorded, pass_count, rule, (), [ENVELOPE_GATE_PATH])


def _audit_kld_threshold(gate: Measurement, all_measurements: list[Measurement], findings: Findings) -> None:
    """Check a KLD threshold that derives from another gate: half of its KLD, or 1.1 times K3's for E4."""
    if not (cap := _KLD_CAP.search(gate.rule)) or not (cap[2] or gate.name == "E4"):
        return
    factor, name = (0.5, cap[2]) if cap[2] else (_RETENTION_KLD_FACTOR, "K3")
    for other in all_measurements:
        if other.name.partition("_")[0].lower() == name.lower() and "mean_kld" in other.metrics:
            expected, rule = factor * other.metrics["mean_kld"], f"caps KLD at {factor} times {name}'s"
            dependencies, tolerance = [other.metric_paths["mean_kld"]], get_rounding_error(cap[1])
            findings.check_equal(f"{gate.path}.rule", float(cap[1]), expected, rule, (), dependencies, tolerance)


def _audit_turn_counts(turns: Turns, path: str, findings: Findings) -> None:
    arms = {arm: counts for arm in ARMS if (counts := getattr(turns, arm))}
    for arm, counts in arms.items():
        for name in ("E1", "E2", "E5"):
            if pair := getattr(counts, name):
                count_path, total_path = join_paths(f"{path}.{arm}.{name}", "0", "1")
                _audit_count_range(count_path, pair[0], pair[1], total_path, findings)
                # The denominator of E2 is the number of tool calls, not of prompts.
                if name != "E2":
                    operands = [f"{path}.{arm}.scored"]
                    findings.check_equal(total_path, pair[1], counts.scored, "is the prompts scored", operands)
    treated_count = turns.treated and turns.treated.scored
    for arm, counts in arms.items():
        if treated_count and counts.scored not in (None, treated_count):
            names = " and ".join(name for name in ("E1", "E5") if getattr(counts, name))
            message = f"{names} scored the {arm} on {counts.scored} prompts and the student on {treated_count}"
            findings.add_note(AuditCode.SAMPLE_SIZES, "unlike samples", message, arm)


def _audit_count_range(path: str, count: int | None, total: int | None, total_path: str, findings: Findings) -> None:
    if count is not None and total is not None:
        is_valid = 0 <= count <= total
        findings.check_condition(path, count, is_valid, f"0 to {total}", "is a part of its whole", [total_path])


def _audit_closed_loop(gate: ClosedLoop, path: str, manifest: Manifest, findings: Findings) -> None:
    task_count_path, success_paths = f"{path}.n_tasks", [f"{path}.{arm}.success_n" for arm in ARMS]
    findings.check_equal(task_count_path, gate.n_tasks, extract_number("# tasks", gate.task_set), "is as in task_set")
    for arm, success_path in zip(ARMS, success_paths, strict=True):
        if successes := getattr(gate, arm):
            _audit_count_range(success_path, successes.success_n, gate.n_tasks, task_count_path, findings)
    try:
        comparisons = evaluate_gate_rule("E3", manifest)
    except KeyError, ValueError:
        return
    min_counts = []
    for comparison in comparisons:
        if comparison.metric == "treated" and ">" in comparison.operator and gate.n_tasks:
            count = round(comparison.threshold * gate.n_tasks, 6)
            min_counts.append(math.ceil(count) if comparison.operator == ">=" else math.floor(count) + 1)
    expected, rule = max(min_counts, default=None), "is the fewest solved tasks that pass"
    dependencies = [task_count_path, *success_paths[1:]]
    findings.check_equal(f"{path}.min_required_n", gate.min_required_n, expected, rule, dependencies=dependencies)
