"""Regrade a record that samebits wrote: it stores every answer, so all other fields can be recomputed."""

from contextlib import suppress
from typing import Any

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, is_close, join_paths
from samebits._verify.evaluation.bakeoff.record_builder import build_record
from samebits._verify.evaluation.bakeoff.run import restore_run
from samebits._verify.records.bakeoff import (
    RULES_VERSIONS,
    SAMEBITS_SECTION,
    BakeoffRecord,
    ChatResponse,
    get_rules_version,
)

_RULE = "follows from the answers that are kept"
_SAMEBITS_INPUT_PATHS = join_paths(SAMEBITS_SECTION, "version", "served", "settings")
_INPUT_PATHS = {"schema", "run_id", "identity", "timing.wall_ms", *_SAMEBITS_INPUT_PATHS}
_ANSWER_LISTS = ("attempts", "targets", "probe")
_RESPONSE_FIELDS = ChatResponse.model_fields.keys() - {"fault"}


def regrade_record(record: BakeoffRecord, findings: Findings) -> bool:
    """Recompute `record` from its answers and compare. Return whether it is the record of a complete run."""
    if (rules := get_rules_version(record)) not in RULES_VERSIONS or findings.truncated_paths:
        reason = "the record is truncated" if findings.truncated_paths else f"unknown grading rules version {rules!r}"
        findings.add_check(AuditCode.REGRADING, "answers", "unchecked", "graded again", reason)
        return False
    run = restore_run(record)
    expected = build_record(run)
    _compare_values(record.model_dump(exclude_unset=True), expected, "", findings)
    findings.check_equal("suites", sorted(record.suites), sorted(expected["suites"]), _RULE)
    if not run.is_complete:
        message = "the run was interrupted; its partial results were audited"
        findings.add_note(AuditCode.UNFINISHED, "unfinished", message)
    return run.is_complete


def _compare_values(recorded: Any, expected: Any, path: str, findings: Findings, *, is_answer: bool = False) -> None:
    if isinstance(expected, dict) and isinstance(recorded, dict):
        for key, value in expected.items():
            child_path = f"{path}.{key}" if path else key
            # Response fields are the input of the regrading, so comparing them would be vacuous.
            if child_path not in _INPUT_PATHS and not (is_answer and key in _RESPONSE_FIELDS):
                _compare_values(recorded.get(key), value, child_path, findings)
    elif isinstance(expected, list) and isinstance(recorded, list):
        if len(recorded) != len(expected):
            findings.check_equal(path, f"{len(recorded)} entries", f"{len(expected)} entries", _RULE)
        else:
            for index, pair in enumerate(zip(recorded, expected, strict=True)):
                _compare_values(*pair, f"{path}.{index}", findings, is_answer=path.endswith(_ANSWER_LISTS))
    elif recorded is not None or expected not in (None, [], {}):
        if isinstance(recorded, str) and isinstance(expected, int | float):
            with suppress(ValueError):
                recorded = float(recorded)
        findings.check_condition(path, recorded, is_close(recorded, expected), expected, _RULE)
        findings.checked.add(path)
