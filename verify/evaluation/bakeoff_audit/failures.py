"""Audit the `failures` list, which has one entry for each failed check or context row."""

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings
from samebits._verify.evaluation.bakeoff_audit.context import ROWS_PATH
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.records.bakeoff import FAILED, NOT_RUN, PASSED, BakeoffRecord, ContextRow, Failure, SuiteCheck

_NON_FAILURE_STATUSES = (PASSED, NOT_RUN, "skipped")
"""These statuses have no entry, and `failed` has one. For any other status an entry is optional."""
_Entries = dict[str, Failure]
"""Entries of `failures`, by path."""
_FailedChecks = dict[str, SuiteCheck]


def audit_failures(record: BakeoffRecord, findings: Findings) -> None:
    """Compare the `failures` list of `record` with its failed checks and context rows."""
    if record.failures is None or any(entry.suite is None for entry in record.failures):
        return
    entries_by_suite: dict[str | None, _Entries] = {}
    for index, entry in enumerate(record.failures):
        entries_by_suite.setdefault(entry.suite, {})[f"failures.{index}"] = entry
    # A custom suite may have the name of a built-in suite.
    failed: dict[str, _FailedChecks] = {}
    dependencies: dict[str, list[str]] = {}
    for name, path, suite in record.list_suites():
        if not suite.is_graded() or (not suite.checks and suite.status not in (PASSED, NOT_RUN)):
            continue
        failed_checks = failed.setdefault(name, {})
        for index, check in enumerate(suite.checks):
            if check.status not in _NON_FAILURE_STATUSES:
                failed_checks[f"{path}.checks.{index}"] = check
        dependencies.setdefault(name, ["failures"]).extend([path, f"{path}.checks"])
    for name in failed:
        _audit_suite_failures(name, entries_by_suite.pop(name, {}), failed[name], dependencies[name], findings)
    if record.context and record.context.is_graded() and "context" not in failed:
        entries = entries_by_suite.pop("context", {}) | entries_by_suite.pop("chat", {})
        if findings.truncated_paths:
            # Some records list context rows under `chat`. Others have a `chat` suite after the truncation point.
            entries = {entry_path: entry for entry_path, entry in entries.items() if not entry.prompt_id}
        _audit_context_failures(entries, record.context.targets, findings)
    if entries_by_suite and not findings.truncated_paths:
        message = f"there are entries for {', '.join(map(str, entries_by_suite))}, but no recorded checks"
        findings.add_note(AuditCode.UNMATCHED_FAILURES, "failures", message)


def _audit_context_failures(entries: _Entries, rows: list[ContextRow], findings: Findings) -> None:
    recorded_targets = sorted(entry.target_tokens or 0 for entry in entries.values())
    failed = [row for row in rows if row.status not in _NON_FAILURE_STATUSES]
    if len(failed) > len(entries):
        recorded_keys = set(recorded_targets)
        failed = [row for row in failed if row.status == FAILED or row.target_tokens in recorded_keys]
    expected_targets = sorted(row.target_tokens or 0 for row in failed)
    rule, dependencies = "has one entry for each failed context row", ["context", ROWS_PATH]
    if (
        0 in (*recorded_targets, *expected_targets)
        or recorded_targets == sorted(row.clamped_tokens or 0 for row in failed) != expected_targets
    ):
        findings.check_equal("failures", len(entries), len(failed), rule, dependencies=dependencies)
    else:
        operands = [f"{path}.target_tokens" for path in entries]
        findings.check_equal("failures", recorded_targets, expected_targets, rule, operands, dependencies)


def _audit_suite_failures(
    name: str, entries: _Entries, failed: _FailedChecks, dependencies: list[str], findings: Findings
) -> None:
    entry_ids = [entry.prompt_id or entry.eval_id for entry in entries.values()]
    if len(failed) > len(entries):
        recorded_keys = set(entry_ids) - {None}
        failed = {
            check_path: check
            for check_path, check in failed.items()
            if check.status == FAILED or (check.id or check.name) in recorded_keys
        }
    failed_ids = [check.id or check.name for check in failed.values()]
    recorded, expected = (
        len(ids) if None in (*entry_ids, *failed_ids) else sorted(map(str, ids)) for ids in (entry_ids, failed_ids)
    )
    rule = f"has one entry for each failed check of {name}"
    findings.check_equal("failures", recorded, expected, rule, dependencies=dependencies)
    path_by_id = dict(zip(failed_ids, failed, strict=True))
    for (path, entry), entry_id in zip(entries.items(), entry_ids, strict=True):
        check_path = next(iter(failed)) if len(failed) == len(entries) == 1 else path_by_id.get(entry_id)
        if check_path and len(path_by_id) == len(failed):
            _compare_entry(entry, path, failed[check_path], check_path, findings)


def _compare_entry(entry: Failure, path: str, check: SuiteCheck, check_path: str, findings: Findings) -> None:
    rate, operands = entry.pass_rate, [f"{check_path}.pass_rate"]
    tolerance = get_rounding_error(rate or 0, 3)
    findings.check_equal(f"{path}.pass_rate", rate, check.pass_rate, "is its check's", operands, tolerance=tolerance)
    if entry.failure_classes is not None and check.attempts:
        recorded = sorted(set(filter(None, entry.failure_classes)))
        expected = sorted({attempt.failure_class for attempt in check.attempts if attempt.failure_class})
        rule = "are those of its check's attempts"
        findings.check_convention(f"{path}.failure_classes", recorded, expected, rule, [f"{check_path}.attempts"])
