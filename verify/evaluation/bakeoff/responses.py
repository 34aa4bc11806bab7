"""Grade a server's response to one question. The result contains all the data that the grade depends on."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from samebits._verify.evaluation.bakeoff import grading
from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
from samebits._verify.evaluation.bakeoff.suites import ExpectedCall, Question
from samebits._verify.formats.strict_json import format_json
from samebits._verify.records import bakeoff
from samebits._verify.records.bakeoff import EXCERPT_LENGTH, FAILED, PASSED, ChatResponse, ToolCallResponse

# Each match is wrapped in NUL delimiters, in both the answer and the expected text. Only Latin, Greek and
# Cyrillic letters count, since many other scripts have no spaces between words.
_WORD_OR_NUMBER = re.compile(
    r"([A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u02af\u0300-\u052f\u1e00-\u1fff]+"
    r"|(?:(?<!\w)-)?[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]*[1-9])?)(?:(?<=[0-9])\.?0+)?"
)


def grade_response(response: ChatResponse, question: Question, settings: BakeoffSettings) -> dict[str, Any]:
    """Grade `response` and return it as an answer of the record."""
    if response.error:
        return {"status": FAILED, "failure_class": grading.REQUEST_ERROR} | response.to_json()
    text, call = response.content or "", question.call
    fields = response.to_json() | {"fault": None, "content": text, "finish_reason": response.finish_reason}
    fields |= {"content_excerpt": text[:EXCERPT_LENGTH], "text_checks": _run_text_checks(text, question, settings)}
    if call or response.tool_calls:
        fields |= _grade_tool_calls(response.tool_calls, call)
    answer = bakeoff.Answer.model_validate(fields)
    if grading.grade_answer(answer, bakeoff.SuiteCheck(), tools_allowed=call is not None):
        return {"status": PASSED, "failure_class": None} | fields
    failure_classes = grading.classify_failure(answer, tools_allowed=call is not None)
    if response.tool_calls and len(failure_classes) > 1:
        failure_classes.discard(grading.NO_ANSWER)
    return {"status": FAILED, "failure_class": min(failure_classes, key=grading.FAILURE_CLASSES.index)} | fields


def _run_text_checks(text: str, question: Question, settings: BakeoffSettings) -> list[dict[str, Any]]:
    def normalize_text(value: str) -> str:
        return unicodedata.normalize("NFC", value if question.match_case else value.lower())

    def delimit_words(value: str) -> str:
        return _WORD_OR_NUMBER.sub("\0\\1\0", normalize_text(value)) if settings.whole_words else normalize_text(value)

    def matches_text(criterion: str, expected: list[str], transform: Callable[[str], str] = delimit_words) -> bool:
        check = bakeoff.TextCheck.model_validate({criterion: list(map(transform, expected))})
        return grading.grade_text_check(check, transform(text)) is True

    grades = {
        "contains": matches_text("contains_all", question.contains),
        "contains_any": matches_text("contains_any", question.contains_any),
        # Matches inside words too, so an ambiguous answer fails.
        "contains_none": not matches_text("contains_any", question.contains_none, normalize_text),
        "equals": normalize_text(text).strip() == normalize_text(question.equals or "").strip(),
    }
    return [{"name": name, "passed": grade} for name, grade in grades.items() if getattr(question, name)]


def _grade_tool_calls(calls: list[ToolCallResponse], expected: ExpectedCall | None) -> dict[str, Any]:
    arguments = [_parse_arguments(call.arguments) for call in calls]
    errors = [_find_call_error(call.name, actual, expected) for call, actual in zip(calls, arguments, strict=True)]
    valid_count = errors.count(None)
    if expected and len(calls) != 1:
        errors.append(f"{len(calls)} calls were made, and one was expected")
    return {
        "tool_call_count": len(calls),
        "valid_tool_call_count": valid_count,
        "arguments": arguments[0] if calls else None,
        "validation_errors": list(filter(None, errors)),
        "fault": "malformed_tool_arguments" if None in arguments else None,
    }


def _parse_arguments(arguments: str) -> dict[str, Any] | None:
    try:
        format_json(value := from_json(arguments, allow_inf_nan=False))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


# These messages are stored in the record and compared when it is regraded, so they cannot change.
def _find_call_error(name: str, actual: dict[str, Any] | None, expected: ExpectedCall | None) -> str | None:
    if expected is None or name != expected.name:
        return f"{name} was called, and {expected.name if expected else 'no tool'} was expected"
    if actual is None:
        return "the arguments are no JSON object"
    if expected.arguments is not None and not _is_json_equal(actual, expected.arguments):
        return "the arguments are not the expected ones"
    return None


def _is_json_equal(first: Any, second: Any) -> bool:
    """Compare two JSON values. Unlike `==`, this distinguishes true from 1."""
    if first != second:
        return False
    if isinstance(first, dict):
        return all(_is_json_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list):
        return all(map(_is_json_equal, first, second, strict=False))
    return isinstance(first, bool) == isinstance(second, bool)
