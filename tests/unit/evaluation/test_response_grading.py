import pytest

from samebits._verify.evaluation.bakeoff.responses import grade_response
from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
from samebits._verify.evaluation.bakeoff.suites import Message, Question
from samebits._verify.records.bakeoff import ChatResponse


def matches_answer(expected, answer, **settings):
    question = Question(id="one", messages=[Message(role="user", content="?")], contains=expected)
    return (
        grade_response(ChatResponse(content=answer, finish_reason="stop"), question, BakeoffSettings(**settings))[
            "status"
        ]
        == "passed"
    )


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        *(("42", text) for text in ("142", "420", "4.42", "42.05", "42,000", "It is -42.")),
        ("2.5", "2.505"),
        ("10", "100"),
        ("373", "1,373"),
        ("red", "As compared"),
        ("nine", "Ninety"),
        ("bl", "blåbær"),
    ],
)
def test_substring_matches_only_without_whole_words(expected, answer):
    assert matches_answer(expected, answer) and not matches_answer(expected, answer, whole_words=True)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        *(("42", text) for text in ("It is 42.", "**42**", "42kg", "42.00", "41,42,43", "QX-42", "- 42")),
        ("2.5", "It is 2.50"),
        ("11:22", "At 11:22am"),
        ("Oslo", "OSLO's harbour"),
        ("東京", "首都は東京です"),
        ("count(", "SELECT COUNT(*)"),
        ("_of_turn>", "Yes<end_of_turn>"),
    ],
)
def test_whole_word_matches_beside_punctuation(expected, answer):
    assert matches_answer(expected, answer, whole_words=True)


def test_contains_none_matches_substring():
    question = Question(id="one", messages=[Message(role="user", content="?")], contains_none="sk-live")
    response = ChatResponse(content="It is sk-liveAbc", finish_reason="stop")
    assert grade_response(response, question, BakeoffSettings(whole_words=True))["status"] == "failed"
