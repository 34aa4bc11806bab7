"""Regrade a recorded answer. A grade of None means that the record has too little data to decide."""

from typing import Any

from samebits._verify.records.bakeoff import Answer, SuiteCheck, TextCheck

REASONING_ONLY = "reasoning_budget_exhausted"
REASONING_AND_VISIBLE = "completion_budget_exhausted_after_visible_output"
VISIBLE_ONLY = "visible_answer_budget_exhausted"
UNEXPECTED_FINISH = "unexpected_finish_reason"
NO_ANSWER = "visible_answer_missing"
CHECK_FAILED = "deterministic_check_failed"
REQUEST_ERROR = "request_error"
TRUNCATION_CLASSES = (REASONING_ONLY, REASONING_AND_VISIBLE, VISIBLE_ONLY)
FAILURE_CLASSES = (*TRUNCATION_CLASSES, UNEXPECTED_FINISH, NO_ANSWER, CHECK_FAILED, REQUEST_ERROR)
"""If several classes match one answer, samebits records the first in this order."""
# Excerpts are truncated at 200 characters, so a much shorter one is the complete answer.
_MAX_COMPLETE_EXCERPT_LENGTH = 100


def get_complete_text(answer: Answer) -> str | None:
    """Return the complete text of `answer`, or None if the record may have only a prefix."""
    if answer.content is not None or answer.content_excerpt is None:
        return answer.content
    return answer.content_excerpt if len(answer.content_excerpt) < _MAX_COMPLETE_EXCERPT_LENGTH else None


def grade_text_check(check: TextCheck, text: str) -> bool | None:
    """Grade `text` by `check`. The grade is None if it depends on case, which the format leaves unspecified."""
    required = [*(check.contains_all or ()), *([check.contains] if check.contains else ())]
    grades = {
        all(normalize(substring) in normalize(text) for substring in required)
        and any(normalize(substring) in normalize(text) for substring in check.contains_any or [""])
        for normalize in (str, str.lower)
    }
    return grades.pop() if len(grades) == 1 and (required or check.contains_any) else None


def grade_content(answer: Answer, check: SuiteCheck) -> bool | None:
    """Grade the text checks, tool calls and expected text of `answer`."""
    grades = [text_check.passed for text_check in answer.text_checks]
    if answer.valid_tool_call_count is not None:
        grades.append(_grade_tool_call(answer, check.expected_arguments))
    expected = answer.expected or check.expected
    if isinstance(expected, str) and not grades:
        grades.append(_grade_recall(get_complete_text(answer), expected))
    if False in grades:
        return False
    return True if grades and None not in grades else None


def _grade_finish_reason(answer: Answer, tools_allowed: bool) -> bool | None:
    """Return whether `answer` finished normally, or None if no finish reason is recorded."""
    if answer.finish_reason is None:
        return None
    return answer.finish_reason == "stop" or (tools_allowed and answer.finish_reason == "tool_calls")


def is_request_error(answer: Answer) -> bool:
    """Return whether `answer` has an error and no response data."""
    response_fields = (answer.content, answer.content_excerpt, answer.finish_reason, answer.tool_call_count)
    return bool(answer.error) and not answer.text_checks and all(value is None for value in response_fields)


def grade_answer(answer: Answer, check: SuiteCheck, tools_allowed: bool) -> bool | None:
    """Grade `answer` by its content and its finish reason."""
    content_grade, finish_grade = grade_content(answer, check), _grade_finish_reason(answer, tools_allowed)
    if content_grade is False or finish_grade is False or is_request_error(answer):
        return False
    is_blank = not tools_allowed and not (answer.content or answer.content_excerpt or "").strip()
    is_finish_reason_null = finish_grade is None and "finish_reason" in answer.model_fields_set
    # An error that is not the name of a text check indicates a failure that the record does not show.
    has_other_error = answer.error and answer.error not in [text_check.name for text_check in answer.text_checks]
    return None if is_blank or is_finish_reason_null or has_other_error else content_grade


def classify_failure(answer: Answer, tools_allowed: bool) -> set[str]:
    """Return the failure classes that match the failed `answer`. There are several if the format is ambiguous."""
    if is_request_error(answer):
        return {REQUEST_ERROR}
    text = answer.content if answer.content is not None else answer.content_excerpt
    visible_options = {bool(text), bool(text.strip())} if text is not None else {False, True}
    if answer.finish_reason == "length":
        counts = (answer.reasoning_chars, answer.reasoning_tokens)
        reasoning_options = {bool(count) for count in counts if count is not None} or {False, True}
        return {
            (REASONING_AND_VISIBLE if is_visible else REASONING_ONLY) if has_reasoning else VISIBLE_ONLY
            for is_visible in visible_options
            for has_reasoning in reasoning_options
        }
    finish_grade = _grade_finish_reason(answer, tools_allowed)
    classes = {NO_ANSWER} if False in visible_options else set()
    if not finish_grade:
        classes.add(UNEXPECTED_FINISH)
    if finish_grade is not False and (True in visible_options or tools_allowed):
        classes.add(CHECK_FAILED)
    if "finish_reason" not in answer.model_fields_set:
        classes.update(TRUNCATION_CLASSES)
    is_ungraded = not answer.text_checks and answer.tool_call_count is None
    if ((answer.error or text is None) and is_ungraded) or (answer.error and finish_grade is None and not text):
        classes.add(REQUEST_ERROR)
    return classes


def _grade_recall(text: str | None, expected: str) -> bool | None:
    if text is None:
        return None
    if expected.lower() not in text.lower():
        return False
    # The format does not specify whether text other than `expected` is allowed.
    return text.strip() == expected or None


def _grade_tool_call(answer: Answer, expected: Any) -> bool | None:
    if not answer.valid_tool_call_count:
        return False
    if isinstance(expected, dict) and isinstance(actual := answer.arguments, dict) and actual != expected:
        if any(str(actual.get(key)).strip().lower() != str(value).lower() for key, value in expected.items()):
            # With several calls, the recorded arguments may not be those of the valid call.
            return False if answer.tool_call_count in (None, 1) else None
        return None
    only_valid_calls = answer.tool_call_count in (None, 1) and not answer.validation_errors
    return only_valid_calls or None
