"""Rollout configs, and the truncation of rollouts at repetition loops and wrong numbers. Imports no torch."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveInt

from samebits._pinned.common.validation import StrictModel, build_choice_validator
from samebits._verify.evaluation.tasks.environment import Environment, Prompt
from samebits._verify.evaluation.tasks.task import Task
from samebits._verify.evaluation.tasks.templates import TASK_KINDS
from samebits._verify.inference.chat_formats import FormatName
from samebits._verify.inference.chat_formats.conversation import ChatFormat, Turn

_SENTENCE_END = re.compile(r"[.!?]+(?=\s|$)|\n")
_NGRAM_WORDS = 5


def find_loop_offset(text: str) -> int | None:
    """Return the character offset of the first repeated five-word n-gram, or None."""
    words = list(re.finditer(r"\S+", text))
    seen = set()
    for index in range(len(words) - _NGRAM_WORDS + 1):
        ngram = tuple(word[0] for word in words[index : index + _NGRAM_WORDS])
        if ngram in seen:
            return words[index].start()
        seen.add(ngram)
    return None


class _Rollout:
    """The decoded tokens that a student generated after a prompt. Offsets are into `body`, the last turn's text."""

    def __init__(self, chat_format: ChatFormat, tokens: Sequence[str]) -> None:
        self._end_offsets = list(accumulate(map(len, tokens)))
        marker_indices = [index for index, token in enumerate(tokens[:-1]) if token in chat_format.special_tokens]
        body_index = marker_indices[-1] + 1 if marker_indices else 0
        self.prefix, self.body = "".join(tokens[:body_index]), "".join(tokens[body_index:])

    def count_tokens_through(self, offset: int) -> int:
        """Return the number of tokens up to and including the one at `offset`."""
        return bisect_right(self._end_offsets, len(self.prefix) + offset) + 1


class StateSelector(StrictModel):
    """Select  states of the training tasks, which are prompts for an assistant reply."""

    count: PositiveInt
    """The number of states to sample."""
    position: Annotated[str, build_choice_validator(["first", "after_result", "any"])] = Field(
        "any", serialization_alias="at"
    )
    """Whether the state is the `first` reply of a task, one `after_result` of a tool call, or `any`."""
    next_turn: Annotated[str, build_choice_validator(["answer", "call", "any"])] = Field(
        "any", serialization_alias="then"
    )
    """Whether the task's demonstration continues with an `answer`, a `call`, or `any`."""
    task_kinds: list[Annotated[str, build_choice_validator(TASK_KINDS)]] = Field(
        default_factory=list, serialization_alias="kinds"
    )
    """The task kinds to sample from. Empty means all."""
    span: Annotated[str, build_choice_validator(["reasoning", "reply"])] = "reply"
    """Generate the whole `reply`, or only `reasoning`, which ends at the first terminator."""
    max_tokens: int = Field(512, ge=1, le=1_000_000, serialization_alias="cap")
    """The maximum number of generated tokens."""

    def matches_prompt(self, prompt: Prompt) -> bool:
        position = "after_result" if prompt.conversation.turns[-1].kind == "result" else "first"
        next_turn = "call" if prompt.expects_call else "answer"
        return (
            self.position in (position, "any")
            and self.next_turn in (next_turn, "any")
            and prompt.task.kind in (self.task_kinds or TASK_KINDS)
        )


class RolloutExample(NamedTuple):
    name: Literal["whole", "capped", "loop_cut", "wrong_number_cut", "antirepeat", "antirepeat_skipped"]
    token_count: int
    """The length of the rollout prefix. An antirepeat example has loss only on its last token."""
    terminator: str | None = None


class RolloutProcessingConfig(StrictModel):
    """How truncated, repeating and incorrect rollouts become training examples."""

    on_truncation: Annotated[str, build_choice_validator(["keep", "cut"])] = Field("cut", serialization_alias="capped")
    """For a rollout that reaches `max_tokens`: `cut` ends it at the last sentence before a repetition loop,
    and `keep` leaves it unchanged."""
    antirepeat: Annotated[str, build_choice_validator(["off", "all", "skip_numbers"])] = "skip_numbers"
    """Add an example that removes the first token of a repetition loop from the target: `all`, `off`, or
    `skip_numbers` to exempt numbers."""
    wrong_number_cut: bool = True
    """End the answer to a calculator task at its first unsupported number."""

    def process_rollout(
        self, chat_format: ChatFormat, task: Task, texts: Sequence[str], selector: StateSelector
    ) -> Iterator[RolloutExample]:
        """Yield the examples for the rollout whose decoded tokens are `texts`."""
        rollout = _Rollout(chat_format, texts)
        is_reasoning = rollout.prefix.endswith(chat_format.render_turn(Turn("reasoning")).header)
        is_answer = rollout.prefix.endswith(chat_format.render_turn(Turn("answer")).header)
        checks_numbers = self.wrong_number_cut and is_answer and any(call.tool == "calculator" for call in task.calls)
        end_of_message, end_of_turn = chat_format.end_of_message, chat_format.end_of_turn
        if checks_numbers and (offset := task.find_unsupported_number(rollout.body)) is not None:
            yield RolloutExample("wrong_number_cut", rollout.count_tokens_through(offset))
        elif texts[-1] == end_of_turn or (texts[-1] == end_of_message and selector.span == "reasoning"):
            yield RolloutExample("whole", len(texts) - 1, end_of_message if is_reasoning else texts[-1])
        elif (offset := find_loop_offset(rollout.body)) is None:
            yield RolloutExample("capped", len(texts))
        else:
            if self.on_truncation == "cut" and (ends := list(_SENTENCE_END.finditer(rollout.body, 0, offset))):
                token_count = rollout.count_tokens_through(ends[-1].end() - 1)
                yield RolloutExample("loop_cut", token_count, end_of_message if is_reasoning else end_of_turn)
            else:
                yield RolloutExample("capped", len(texts))
            if self.antirepeat != "off":
                # Penalizing a restated number would train the student to write a different one.
                is_number = any(map(str.isdigit, rollout.body[offset:].split()[0]))
                is_skipped = self.antirepeat == "skip_numbers" and is_number
                yield RolloutExample(
                    "antirepeat_skipped" if is_skipped else "antirepeat", rollout.count_tokens_through(offset)
                )


class RolloutConfig(RolloutProcessingConfig):
    """Which rollouts are generated, and how they are sampled."""

    environment: Environment
    """The tool environment that generates the tasks."""
    format: FormatName = "muse"
    """The chat format."""
    num_tasks: int = Field(2000, ge=1, le=10_000_000, serialization_alias="tasks")
    """The number of training tasks from which states are sampled."""
    states: Annotated[list[StateSelector], Field(min_length=1)]
    """The groups of states to generate rollouts from."""
    seed: int
    """The seed for selecting states and sampling tokens."""
    temperature: NonNegativeFloat = 1
    """The sampling temperature. 0 means greedy decoding."""
    top_k: PositiveInt = Field(64, serialization_alias="top")
    """The number of target tokens per position."""
