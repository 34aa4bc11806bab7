"""Grade replies and tasks, and compute the metrics of an arm from its transcripts. None of this needs a model."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from samebits._pinned.common.digests import compute_json_sha256
from samebits._verify.evaluation.tasks.environment import Prompt
from samebits._verify.evaluation.tasks.task import Task
from samebits._verify.evaluation.tool_use.transcripts import Arm, TaskTranscript, ToolUseConfig, Transcripts
from samebits._verify.inference.chat_formats.conversation import ChatFormat, Conversation, Turn
from samebits._verify.records.manifest import Tolerance

MEASURES = ("well_formed", "valid_calls", "solved", "loops")
MAX_TOLERANCE = {"well_formed": Tolerance(absolute=0.05)}
"""The largest tolerance for each count, as a fraction of the arm's prompts or tasks."""
MAX_TOLERANCE |= dict.fromkeys(("calls", "valid_calls", "solved", "loops"), Tolerance(absolute=0.10))
_MAX_REASONING_TURNS = 3
_NGRAM_WORDS, _MIN_REPEATS = 5, 3
_MAX_PERIOD_CHARACTERS, _MIN_LOOP_CHARACTERS = 200, 48


def is_well_formed(chat_format: ChatFormat, text: str) -> bool:
    """Return whether `text` parses as a complete reply in `chat_format`."""
    return chat_format.parse_reply(text).error is None


def measure_leading_reasoning(chat_format: ChatFormat, text: str) -> tuple[int, int]:
    """Return the number of complete reasoning turns at the start of `text`, and their end offset."""
    turns = list(takewhile(lambda turn: turn.kind == "reasoning", chat_format.parse_reply(text).turns))
    rendered = "".join("".join(chat_format.render_turn(turn)) for turn in turns)
    return len(turns), len(rendered.removeprefix(chat_format.generation_prompt))


def grade_first_call(chat_format: ChatFormat, conversation: Conversation, text: str) -> bool | None:
    """Return whether the first turn after the reasoning is a valid tool call.

    The result is None if that turn is not a call, and False for a call that cannot be parsed.
    """
    reasoning_turn_count, end = measure_leading_reasoning(chat_format, text)
    if reasoning_turn_count > _MAX_REASONING_TURNS:
        return None
    if remaining_turns := chat_format.parse_reply(text).turns[reasoning_turn_count:]:
        return conversation.find_call_error(remaining_turns[0]) is None if remaining_turns[0].kind == "call" else None
    prompt = chat_format.generation_prompt
    remainder = text[end:] if reasoning_turn_count else prompt + text
    headers = [prompt + chat_format.render_turn(turn).header for turn in (Turn("reasoning"), Turn("answer"))]
    if any(remainder.startswith(header) or header.startswith(remainder) for header in headers):
        return None
    # The two headers differ only in the recipient, so any other recipient is a tool.
    prefix_length = sum(takewhile(bool, map(str.__eq__, *headers, strict=False)))
    return False if remainder.startswith(headers[0][:prefix_length]) else None


def has_repetition_loop(text: str) -> bool:
    """Return whether a 5-gram of words occurs three times, or `text` ends in a repeating substring."""
    words = text.split()
    ngram_counts = Counter(zip(*(words[start:] for start in range(_NGRAM_WORDS)), strict=False))
    if max(ngram_counts.values(), default=0) >= _MIN_REPEATS:
        return True
    for period in range(1, _MAX_PERIOD_CHARACTERS + 1):
        length = max(_MIN_REPEATS * period, _MIN_LOOP_CHARACTERS)
        if length <= len(text) and text[-length:-period] == text[period - length :]:
            return True
    return False


class Episode:
    """The state of one task in a closed loop. Generation and grading share it, so they cannot disagree."""

    def __init__(self, task: Task, chat_format: ChatFormat, max_calls: int) -> None:
        self.task, self.chat_format, self.max_calls = task, chat_format, max_calls
        self.conversation = task.build_initial_conversation()
        self.results: list[str] = []
        self.solved: bool | None = None
        """None until the episode has ended."""

    def add_reply(self, text: str) -> None:
        """Execute the tool calls in the reply `text`, or end the episode if it has none or is invalid."""
        turns, error = self.chat_format.parse_reply(text)
        calls = [turn for turn in turns if turn.kind == "call"]
        if error or len(self.results) + len(calls) > self.max_calls:
            self.solved = False
        elif calls:
            results = [self.task.execute_call(call) for call in calls]
            self.results += [result.text for result in results]
            self.conversation = self.conversation.with_turns(*turns, *results)
        else:
            answer = "\n".join(turn.text for turn in turns if turn.kind == "answer")
            self.solved = self._has_required_calls() and self.task.is_correct_answer(answer)

    def _has_required_calls(self) -> bool:
        """Return whether the model made every expected call, other than those to the calculator.

        The range of numbers is small, so a guess or a call for the wrong city is sometimes correct.
        """
        actual_calls = [_normalize_call(turn) for turn in self.conversation.turns if turn.kind == "call"]
        return all(_normalize_call(call) in actual_calls for call in self.task.calls if call.tool != "calculator")


def _normalize_call(call: Turn) -> tuple[str, dict[str, str]]:
    return call.tool, {key: value.strip().title() for key, value in call.arguments.items()}


class Count(NamedTuple):
    """The numerator and denominator of a rate, stored as an array in this order."""

    hits: int
    cases: int

    @property
    def rate(self) -> float:
        """`hits / cases`, or 0 if there are no cases: a model that makes no call has made no valid call."""
        return self.hits / self.cases if self.cases else 0.0


Counts = dict[str, Count]


def hash_prompts(chat_format: ChatFormat, prompts: list[Prompt], tasks: list[Task]) -> str:
    """Return the sha256 of the rendered `prompts` and of the first prompt of each of `tasks`."""
    conversations = [prompt.conversation for prompt in prompts] + [task.build_initial_conversation() for task in tasks]
    return compute_json_sha256(list(map(chat_format.render_prompt, conversations)))


def grade_arm(arm: Arm) -> Counts:
    """Return the counts of each measure. Raises ValueError if the transcripts do not match the arm's config."""
    chat_format, (prompts, tasks) = arm.trial.chat_format, arm.trial.generate_cases()
    expected = [(prompt.id, prompt.task.question) for prompt in prompts] + [(task.id, task.question) for task in tasks]
    recorded = [(record.id, record.question) for section in (arm.prompts, arm.tasks) for record in section]
    if expected != recorded or arm.prompts_sha256 != hash_prompts(chat_format, prompts, tasks):
        raise ValueError("the recorded prompts differ from those that `environment` generates")
    conversations, texts = [prompt.conversation for prompt in prompts], [record.reply.text for record in arm.prompts]
    outcomes: dict[str, Iterable[bool | None]] = {
        "well_formed": (is_well_formed(chat_format, text) for text in texts),
        "valid_calls": map(partial(grade_first_call, chat_format), conversations, texts, strict=True),
        "solved": map(partial(_replay_task, arm.trial), tasks, arm.tasks, strict=True),
        "loops": map(has_repetition_loop, texts),
    }
    return {measure: _count_outcomes(outcomes[measure]) for measure in MEASURES}


def _count_outcomes(outcomes: Iterable[bool | None]) -> Count:
    """Count the true outcomes among those that are not None."""
    cases = [outcome for outcome in outcomes if outcome is not None]
    return Count(sum(cases), len(cases))


def _replay_task(config: ToolUseConfig, task: Task, transcript: TaskTranscript) -> bool:
    episode = Episode(task, config.chat_format, config.calls)
    for reply in transcript.replies:
        if episode.solved is not None:
            raise ValueError(f"task {task.id} has a reply after its final one")
        episode.add_reply(reply.text)
    if episode.solved is None:
        raise ValueError(f"task {task.id} lacks its final reply")
    if episode.results != transcript.results:
        raise ValueError(f"task {task.id} has `results` that differ from the tools' output")
    return episode.solved


def compute_count_drift(published: Counts, remeasured: Counts) -> dict[str, tuple[float, float]]:
    """Return the published and remeasured value of each rate.

    `valid_calls` is divided by the number of prompts, since a rate over few calls has a high variance.
    """

    def compute_rates(counts: Counts) -> dict[str, float]:
        prompts, (valid, calls) = counts["well_formed"].cases, counts["valid_calls"]
        rates = {name: count.rate for name, count in counts.items()}
        return rates | {"valid_calls": valid / prompts, "calls": calls / prompts}

    remeasured_rates = compute_rates(remeasured)
    return {name: (rate, remeasured_rates[name]) for name, rate in compute_rates(published).items()}


def summarize_reasoning_length(transcripts: Transcripts) -> dict[str, float]:
    """Return statistics of the reasoning length of the treated and reference arms. No rule uses them.

    They cover the prompts that need no call and for which both replies are well formed.
    """
    config = transcripts.treated.trial
    prompts = config.environment.generate_prompts(config.prompts)
    rows = zip(prompts, transcripts.treated.prompts, transcripts.reference.prompts, strict=False)
    pairs = [
        [record.reply.reasoning_tokens for record in records]
        for prompt, *records in rows
        if not prompt.expects_call and all(is_well_formed(config.chat_format, record.reply.text) for record in records)
    ]
    summary: dict[str, float] = {"paired": len(pairs)}
    for arm, lengths in zip(("treated", "reference"), zip(*pairs, strict=True), strict=False):
        summary[f"{arm}_median"] = statistics.median(lengths)
        summary[f"{arm}_p90"] = sorted(lengths)[math.ceil(len(lengths) * 9 / 10) - 1]
    return summary | {"treated_longer": sum(treated > reference for treated, reference in pairs)}
