import hashlib

import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tasks.rng import Sha256Rng
from samebits._verify.evaluation.tasks.task import NUMBER
from samebits._verify.evaluation.tasks.templates import TASK_KINDS
from samebits._verify.inference.chat_formats.conversation import Turn

ENVIRONMENT = Environment(seed=7, cities=12, largest_number=24)
HELD_OUT = ENVIRONMENT.generate_held_out_tasks(120)


def find_task(kind):
    return next(task for task in HELD_OUT if task.kind == kind)


def test_rng_hashes_key_and_counter():
    assert Sha256Rng(7, "x").draw_below(1000) == int(hashlib.sha256(b'[7, "x"] 1').hexdigest(), 16) % 1000


def test_seed_determines_tasks():
    assert Environment(seed=7, cities=12, largest_number=24).generate_held_out_tasks(60) == HELD_OUT[:60]
    assert Environment(seed=8, cities=12, largest_number=24).generate_held_out_tasks(60) != HELD_OUT[:60]


def test_held_out_tasks_are_distinct_and_disjoint_from_training():
    questions = {task.question for task in HELD_OUT}
    assert len(questions) == 120
    assert {task.kind for task in HELD_OUT} == set(TASK_KINDS)
    assert questions.isdisjoint(task.question for task in ENVIRONMENT.generate_training_tasks(3000))


def test_rejects_too_small_environment():
    with pytest.raises(SamebitsError, match="`cities`"):
        Environment(seed=1, cities=4, largest_number=10).generate_held_out_tasks(5000)


def test_demonstrations_solve_their_tasks():
    for task in HELD_OUT:
        assert task.is_correct_answer(task.answer)
        assert not any(task.build_initial_conversation().find_call_error(call) for call in task.calls)
        assert all(1 <= int(number) <= 24 for number in NUMBER.findall(task.answer))


def test_prompts_end_before_each_reply():
    prompts = ENVIRONMENT.generate_prompts(200)
    assert len({prompt.id for prompt in prompts}) == 200
    chain = [prompt for prompt in prompts if prompt.task == find_task("fare")]
    assert [(prompt.conversation.turns[-1].kind, prompt.expects_call) for prompt in chain] == [
        ("user", True),
        ("result", True),
        ("result", False),
    ]


@pytest.mark.parametrize(
    ("expression", "output"),
    [("840 * 32", '{"result": 26880}'), ("1/8", '{"result": 0.125}'), ("3 - -4.5", '{"result": 7.5}')],
)
def test_calculator_evaluates_expression(expression, output):
    assert find_task("calc").execute_call(Turn("call", "", "calculator", {"expression": expression})).text == output


@pytest.mark.parametrize(
    ("kind", "tool", "arguments"),
    [
        ("calc", "calculator", {"expression": "1 / 0"}),
        ("calc", "calculator", {"expression": "two and two"}),
        ("weather", "weather", {"city": "Atlantis"}),
        ("weather", "weather", {}),
        ("weather", "tides", {}),
    ],
)
def test_invalid_call_returns_error(kind, tool, arguments):
    assert find_task(kind).execute_call(Turn("call", "", tool, arguments)).text.startswith('{"error": ')


def test_rejects_incorrect_answers():
    expected = int(find_task("weather").expected[0])
    for answer in (
        "",
        f"{expected + 1}",
        f"{expected}0",
        f"-{expected}",
        f"{expected}.5",
        f"99 or {expected}",
        "I cannot.",
    ):
        assert not find_task("weather").is_correct_answer(answer)
    assert find_task("weather").is_correct_answer(f"**{expected}.0** degrees")
    two_number_task = next(task for task in HELD_OUT if len(set(task.expected)) == 2)
    assert not two_number_task.is_correct_answer(" and ".join(reversed(two_number_task.expected)))
    assert not find_task("no_tool").is_correct_answer(find_task("no_tool").question)
    assert not find_task("missing_tool").is_correct_answer("It is warm.")
