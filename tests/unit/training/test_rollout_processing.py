import re

import pytest

from samebits._reproduce.training.post_training.rollout_processing import (
    RolloutProcessingConfig,
    StateSelector,
    find_loop_offset,
)
from samebits._verify.evaluation.tasks.environment import Environment, list_task_prompts
from samebits._verify.inference.chat_formats import get_chat_format

MUSE = get_chat_format("muse")
TASKS = Environment(seed=1, largest_number=24).generate_training_tasks(40)
CALC = next(task for task in TASKS if task.kind == "calc")
LOOP = " to=self<|message|>Let me see. Well, I must think about it. Oh, I must think about it. Oh, I must"
NUMBERS = " to=self<|message|>It is 12 plus 3 and so on. Then 12 plus 3 and so on"


def process_text(text, span="reply", **options):
    texts = re.findall(r"<\|\w+\|>| ?[\w=]+|.", text)
    examples = RolloutProcessingConfig(**options).process_rollout(MUSE, CALC, texts, StateSelector(count=1, span=span))
    return {example.name: "".join(texts[: example.token_count]) + (example.terminator or "") for example in examples}


def test_valid_reply_is_unchanged():
    reply = f" to=user<|message|>{CALC.answer}<|eot|>"
    assert process_text(reply) == {"whole": reply}


@pytest.mark.parametrize("terminator", ["<|eom|>", "<|eot|>"])
def test_reasoning_terminator_is_normalized(terminator):
    assert process_text(f" to=self<|message|>Hm.{terminator}", "reasoning") == {
        "whole": " to=self<|message|>Hm.<|eom|>"
    }


def test_truncated_rollout_is_cut_before_loop_and_terminated():
    prefix = " to=self<|message|>Let me see. Well, I must think about it."
    assert process_text(LOOP) == {"loop_cut": prefix + "<|eom|>", "antirepeat": prefix + " Oh, I"}
    assert process_text(LOOP.replace("self", "user"))["loop_cut"].endswith("about it.<|eot|>")
    assert process_text(LOOP, on_truncation="keep", antirepeat="off") == {"capped": LOOP}


def test_antirepeat_skips_numbers_by_default():
    assert "antirepeat" not in process_text(NUMBERS)
    assert process_text(NUMBERS, antirepeat="all")["antirepeat"].endswith("Then 12")


def test_calculator_answer_is_cut_at_first_wrong_number():
    start = f" to=user<|message|>It is {CALC.expected[0]} or 999"
    assert process_text(f"{start} or 998.<|eot|>") == {"wrong_number_cut": start}
    assert process_text(f"{start}.<|eot|>", wrong_number_cut=False).keys() == {"whole"}


def test_selects_states_by_position_next_turn_and_kind():
    prompts = list_task_prompts(next(task for task in TASKS if task.kind == "fare"))
    assert [
        StateSelector(count=1, position="after_result", next_turn="call").matches_prompt(prompt) for prompt in prompts
    ] == [False, True, False]
    assert not any(map(StateSelector(count=1, task_kinds=["calc"]).matches_prompt, prompts))


def test_finds_first_repeated_five_word_ngram():
    assert find_loop_offset("a b c d e. f a b c d e. f") == 13
    assert find_loop_offset("a b c d x a b c d y") is None
