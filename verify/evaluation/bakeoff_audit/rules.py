"""Audit a bakeoff record."""

from samebits._verify.core.findings import Findings
from samebits._verify.evaluation.bakeoff_audit.comparison import RunSummary, summarize_run
from samebits._verify.evaluation.bakeoff_audit.context import audit_context
from samebits._verify.evaluation.bakeoff_audit.failures import audit_failures
from samebits._verify.evaluation.bakeoff_audit.suites import audit_suites
from samebits._verify.evaluation.bakeoff_audit.timing import audit_timing
from samebits._verify.records.bakeoff import BakeoffRecord, format_run_timestamp


def audit_bakeoff(record: BakeoffRecord, findings: Findings) -> RunSummary:
    """Apply all bakeoff rules to `record`, and return its summary for the comparison table."""
    if record.run_id is not None and record.identity and record.identity.started_at:
        timestamp = format_run_timestamp(record.identity.started_at)
        is_valid, rule = timestamp in record.run_id.upper(), "is made from identity.started_at"
        findings.check_condition("run_id", record.run_id, is_valid, f"fast-bakeoff-{timestamp}", rule)
    audit_context(record, findings)
    audit_timing(record, findings)
    audit_suites(record, findings)
    audit_failures(record, findings)
    if scores := record.score_inputs:
        mode = record.thinking and record.thinking.mode
        findings.check_convention("score_inputs.thinking_mode", scores.thinking_mode, mode, "is thinking.mode")
        path, latency = "voice.total_turn_latency_ms", record.voice and record.voice.total_turn_latency_ms
        findings.check_convention(
            "score_inputs.voice_latency_ms", scores.voice_latency_ms, latency, f"is {path}", [path]
        )
    is_complete = True
    if record.samebits_section is not None:
        from samebits._verify.evaluation.bakeoff_audit.regrading import regrade_record

        is_complete = regrade_record(record, findings)
    return summarize_run(record, findings, is_complete)
