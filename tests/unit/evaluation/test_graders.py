import pytest

from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tool_use.metrics import Episode, grade_first_call, has_repetition_loop, is_well_formed
from samebits._verify.inference.chat_formats import get_chat_format
from tests.support.scripted_models import AFTER_QUESTION, EOM, EOT, render_call

MUSE = get_chat_format("muse")
TASK = next(task for task in Environment(seed=1).generate_held_out_tasks(60) if task.kind == "weather")
CORRECT_CALL = render_call("weather", **TASK.calls[0].arguments)
REASONING = f" to=self<|message|>Let me see.{EOM}{AFTER_QUESTION}"


def render_answer(text):
    return f" to=user<|message|>{text}{EOT}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (render_answer("Yes."), True),
        (REASONING + CORRECT_CALL + EOT, True),
        (" to=user<|message|>An unclosed turn", False),
        (f" to=self<|message|>Reasoning with the wrong terminator.{EOT}", False),
        (f" to=user<|message|>An answer with the wrong terminator.{EOM}", False),
        (f" to=user A header that never ends{EOT}", False),
        ("", False),
    ],
)
def test_well_formed_requires_correct_terminators(text, expected):
    assert is_well_formed(MUSE, text) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CORRECT_CALL + EOT, True),
        (3 * REASONING + CORRECT_CALL + EOT, True),
        (render_call("horoscope", city="Oslo") + EOT, False),
        (render_call("weather") + EOT, False),
        (render_call("weather", city="Oslo", mood="fine") + EOT, False),
        (CORRECT_CALL, False),
        (REASONING + CORRECT_CALL[:60], False),
        (REASONING + f" to=weather<|message|>Oslo, please{EOT}", False),
        (render_call("weather") + EOM + AFTER_QUESTION + CORRECT_CALL + EOT, False),
        (4 * REASONING + CORRECT_CALL + EOT, None),
        (render_answer("No call."), None),
        (REASONING + " to=user<|message|>Unclosed, and no call", None),
        (REASONING + " to=us", None),
        ("plain text", None),
    ],
)
def test_grades_first_call(text, expected):
    assert grade_first_call(MUSE, TASK.build_initial_conversation(), text) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (3 * "I should look it up. " + "Done.", True),
        (2 * "I should look it up. " + "Done.", False),
        ("So " + 60 * "1", True),
        ("So " + 6 * "<|start|>", True),
        (render_answer("That is 1000000."), False),
        (
            REASONING
            + render_call("weather", city="Oslo")
            + EOM
            + AFTER_QUESTION
            + render_call("weather", city="Lima")
            + EOT,
            False,
        ),
        ("", False),
    ],
)
def test_detects_repetition_loop(text, expected):
    assert has_repetition_loop(text) is expected


def run_episode(*replies):
    episode = Episode(TASK, MUSE, max_calls=6)
    for reply in replies:
        assert episode.solved is None
        episode.add_reply(reply)
    return episode.solved


def test_solved_requires_correct_answer_within_call_limit():
    correct_answer = render_answer(f"It is {TASK.expected[0]} degrees.")
    assert run_episode(REASONING + CORRECT_CALL + EOT, correct_answer) is True
    assert run_episode(render_call("horoscope") + EOT, *5 * [CORRECT_CALL + EOT], correct_answer) is True
    assert run_episode(*7 * [CORRECT_CALL + EOT]) is False
    assert run_episode(CORRECT_CALL + EOT, render_answer(f"It is {int(TASK.expected[0]) + 1} degrees.")) is False
    assert run_episode(CORRECT_CALL + EOT, correct_answer.removesuffix(EOT)) is False
    assert (
        run_episode(
            CORRECT_CALL + EOT, f" to=self<|message|>{TASK.expected[0]}{EOM}{AFTER_QUESTION}{render_answer('Warm.')}"
        )
        is False
    )


def test_solved_requires_expected_calls():
    correct_answer, city = (render_answer(f"It is {TASK.expected[0]} degrees."), TASK.calls[0].arguments["city"])
    assert run_episode(correct_answer) is False
    assert run_episode(render_call("weather", city="Lima" if city == "Oslo" else "Oslo") + EOT, correct_answer) is False
    assert run_episode(render_call("weather", city=f" {city.upper()}") + EOT, correct_answer) is True


def test_calculator_call_is_optional():
    task = next(task for task in Environment(seed=1).generate_held_out_tasks(60) if task.kind == "calc")
    episode = Episode(task, MUSE, max_calls=6)
    episode.add_reply(render_answer(task.answer))
    assert episode.solved is True
