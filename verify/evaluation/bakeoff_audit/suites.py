"""Audit the suites of a bakeoff record: each answer, and its aggregation into checks, suites and scores."""

from functools import partial

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, divide_optional, join_paths, sum_optional
from samebits._verify.evaluation.bakeoff.grading import (
    FAILURE_CLASSES,
    classify_failure,
    get_complete_text,
    grade_answer,
    grade_content,
    grade_text_check,
    is_request_error,
)
from samebits._verify.evaluation.bakeoff_audit.context import audit_usage
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.records.bakeoff import (
    CURRENT_PROTOCOL,
    FAILED,
    NOT_RUN,
    PASSED,
    Answer,
    BakeoffRecord,
    Protocol,
    Suite,
    SuiteCheck,
)

_RATE_DECIMALS = 3
_STATUS_RULE = "is passed just when the checks pass and the answer finished"


def audit_suites(record: BakeoffRecord, findings: Findings) -> None:
    """Audit every suite of `record`, and the scores that derive from them."""
    protocol = record.evaluation_protocol or Protocol()
    for _, path, suite in record.list_suites():
        for index, check in enumerate(suite.checks):
            _audit_check(check, f"{path}.checks.{index}", protocol, findings)
        _audit_suite_status(suite, path, findings)
    _audit_scores(record, findings)
    repetitions, min_repetitions = protocol.repetitions, protocol.minimum_comparable_repetitions
    if repetitions is not None and min_repetitions is not None and repetitions < min_repetitions:
        message = f"repetitions is {repetitions}, below minimum_comparable_repetitions ({min_repetitions})"
        findings.add_note(AuditCode.REPETITIONS, "repetitions", message)


def _audit_check(check: SuiteCheck, path: str, protocol: Protocol, findings: Findings) -> None:
    is_current_protocol = (protocol.version or 0) >= CURRENT_PROTOCOL
    attempt_count, pass_count = check.attempt_count, check.pass_count
    pass_count_path, attempt_count_path = count_paths = join_paths(path, "pass_count", "attempt_count")
    for index, attempt in enumerate(check.attempts):
        attempt_path = f"{path}.attempts.{index}"
        findings.check_convention(f"{attempt_path}.attempt", attempt.attempt, index + 1, "is its place in the list")
        _audit_answer(attempt, check, attempt_path, is_current_protocol, findings)
    if check.attempts and all(attempt.status for attempt in check.attempts):
        actual_pass_count = sum(attempt.status == PASSED for attempt in check.attempts)
        check_count = partial(findings.check_equal, dependencies=[f"{path}.attempts"])
        check_count(attempt_count_path, attempt_count, len(check.attempts), "counts the attempts")
        check_count(pass_count_path, pass_count, actual_pass_count, "counts the attempts that passed")
        if attempt_count is None or pass_count is None:
            attempt_count, pass_count = len(check.attempts), actual_pass_count
    elif attempt_count is None and not check.attempts:
        _audit_answer(check, check, path, is_current_protocol, findings)

    rule, dependencies = "is the repetitions", ["evaluation_protocol.repetitions"]
    findings.check_convention(attempt_count_path, check.attempt_count, protocol.repetitions, rule, dependencies)
    if (rate := divide_optional(pass_count, attempt_count)) is None or path in findings.truncated_paths:
        return
    tolerance, rule = get_rounding_error(check.pass_rate or 0, _RATE_DECIMALS), "is pass_count over attempt_count"
    findings.check_equal(f"{path}.pass_rate", check.pass_rate, rate, rule, (), count_paths, tolerance)
    required_path, minimum_path = f"{path}.required_pass_rate", "evaluation_protocol.minimum_pass_rate"
    required, minimum = check.required_pass_rate, protocol.minimum_pass_rate
    findings.check_convention(required_path, required, minimum, f"is {minimum_path}", [minimum_path])
    threshold = minimum if required is None else required
    if threshold is not None and check.status in (PASSED, FAILED):
        rule = "is passed just when the pass rate reaches required_pass_rate"
        expected = PASSED if rate >= threshold else FAILED
        findings.check_equal(f"{path}.status", check.status, expected, rule, (), [*count_paths, required_path])


def _audit_suite_status(suite: Suite, path: str, findings: Findings) -> None:
    statuses, status_path, dependencies = {check.status for check in suite.checks}, f"{path}.status", [f"{path}.checks"]
    if not statuses and suite.status == PASSED and "checks" in suite.model_fields_set:
        findings.check_convention(status_path, suite.status, NOT_RUN, "is not_run if it has no checks", dependencies)
    elif statuses and statuses <= {PASSED, FAILED} and suite.status in (PASSED, FAILED, NOT_RUN):
        expected, rule = FAILED if FAILED in statuses else PASSED, "is passed just when all checks are"
        findings.check_equal(status_path, suite.status, expected, rule, dependencies=dependencies)


def _audit_scores(record: BakeoffRecord, findings: Findings) -> None:
    if not (scores := record.score_inputs):
        return
    for key, name in (("tool_call_passed", "tool"), ("session_recall_passed", "session")):
        if (suite := getattr(record, name)) and suite.status:
            # The format does not define whether one passed check suffices, or all must pass.
            has_mixed_statuses = len({check.status for check in suite.checks}) > 1
            check_value = findings.check_convention if has_mixed_statuses else findings.check_equal
            check_value(f"score_inputs.{key}", getattr(scores, key), suite.status == PASSED, f"says if {name} passed")
    suite, recorded = record.intelligence, scores.intelligence_pass_rate
    if suite and suite.is_graded() and "intelligence_pass_rate" in scores.model_fields_set:
        rate = divide_optional(sum(check.status == PASSED for check in suite.checks), len(suite.checks))
        findings.check_equal(
            "score_inputs.intelligence_pass_rate",
            "none" if recorded is None or (rate is None and not recorded) else recorded,
            "none" if rate is None else rate,
            "is passed checks over checks",
            dependencies=["intelligence.checks"],
            tolerance=get_rounding_error(recorded or 0, _RATE_DECIMALS),
        )


def _audit_answer(answer: Answer, check: SuiteCheck, path: str, is_current_protocol: bool, findings: Findings) -> None:
    """Audit the answer at `path`. Protocols before the current one ignore the finish reason when grading."""
    audit_usage(answer.usage, path, findings)
    if budget := answer.budget:
        total_path = f"{path}.budget.max_completion_tokens"
        part_paths = join_paths(f"{path}.budget", "visible_answer_tokens", "reasoning_headroom_tokens")
        total = sum_optional(budget.visible_answer_tokens, budget.reasoning_headroom_tokens)
        rule = "is the visible budget plus the reasoning headroom"
        findings.check_convention(total_path, budget.max_completion_tokens, total, rule, part_paths)
    _audit_text_checks(answer, path, findings)
    if answer.status in (PASSED, FAILED) and path not in findings.truncated_paths:
        _audit_status(answer, check, path, is_current_protocol, findings)
        if "failure_class" in answer.model_fields_set:
            _audit_failure_class(answer, path, is_current_protocol, findings)


def _get_allow_tools_values(path: str) -> tuple[bool, ...]:
    """Return the possible values of `allow_tools`. A custom suite does not record whether it expects a call."""
    return (False, True) if path.startswith("suites.") else (path.startswith("tool."),)


def _audit_status(answer: Answer, check: SuiteCheck, path: str, is_current_protocol: bool, findings: Findings) -> None:
    grades = {grade_answer(answer, check, allow_tools) for allow_tools in _get_allow_tools_values(path)}
    if len(grades) > 1 or (is_passing := grades.pop()) is None:
        return
    expected = PASSED if is_passing else FAILED
    if is_current_protocol or is_passing or grade_content(answer, check) is False or is_request_error(answer):
        dependencies = [f"{path}.valid_tool_call_count"] if answer.valid_tool_call_count is not None else []
        findings.check_equal(f"{path}.status", answer.status, expected, _STATUS_RULE, dependencies=dependencies)
    else:
        findings.check_convention(f"{path}.status", answer.status, expected, _STATUS_RULE)


def _audit_failure_class(answer: Answer, path: str, is_current_protocol: bool, findings: Findings) -> None:
    recorded, valid_classes = answer.failure_class or "none", {"none"}
    if answer.status == FAILED:
        classes = (classify_failure(answer, allow_tools) for allow_tools in _get_allow_tools_values(path))
        valid_classes = set().union(*classes)
    expected = recorded if recorded in valid_classes else " or ".join(sorted(valid_classes))
    is_defined = is_current_protocol and (recorded == "none" or recorded in FAILURE_CLASSES)
    dependencies = [f"{path}.reasoning_chars"] if answer.finish_reason == "length" else []
    check_value = findings.check_equal if is_defined else findings.check_convention
    rule = "follows from how the answer ended"
    check_value(f"{path}.failure_class", recorded, expected, rule, dependencies=dependencies)


def _audit_text_checks(answer: Answer, path: str, findings: Findings) -> None:
    for index, text_check in enumerate(answer.text_checks):
        substrings = text_check.contains or text_check.contains_all or text_check.contains_any
        if substrings and (text := get_complete_text(answer)) is not None:
            grade, check_path = grade_text_check(text_check, text), f"{path}.text_checks.{index}"
            rule = "is the answer's grade"
            findings.check_equal(f"{check_path}.passed", text_check.passed, grade, rule, dependencies=[check_path])
    if answer.content is not None and (excerpt := answer.content_excerpt) is not None:
        content_prefix = answer.content[: len(excerpt)]
        findings.check_convention(f"{path}.content_excerpt", excerpt, content_prefix, "is the start of the answer")
