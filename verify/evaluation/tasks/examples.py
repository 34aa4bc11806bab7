"""SFT examples as JSON Lines: `messages` and `tools`, with a `kind` and a sampling `weight`."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import LIMITS
from samebits._verify.evaluation.tasks.environment import normalize_question
from samebits._verify.evaluation.tasks.task import Task
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.inference.chat_formats.conversation import ChatFormat, Conversation, Turn
from samebits._verify.inference.chat_formats.messages import Chat, to_openai_chat
from samebits._verify.storage.local import read_limited_bytes


class Example(NamedTuple):
    """One training conversation, with the `kind` and `weight` by which it is sampled."""

    location: str
    """The file name and line number, for error messages."""
    conversation: Conversation
    kind: str = "own"
    weight: float = 1.0


class _ExampleLine(Chat):
    kind: str = "own"
    weight: Annotated[float, Field(gt=0, le=1e6)] = 1.0


def read_examples(path: Path, chat_format: ChatFormat) -> Iterator[Example]:
    """Yield the examples in `path`, skipping blank lines and comments.

    Raises SamebitsError for an example that is invalid or unsuitable for training.
    """
    name, content, has_example = path.name, read_limited_bytes(path, LIMITS.examples_bytes), False
    with convert_validation_errors(name):
        text = decode_text(content)
    for line_number, line in enumerate(re.split("\r\n|\r|\n", text), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        with convert_validation_errors(location := f"{name}, line {line_number}"):
            if line.lstrip().startswith("["):
                raise ValueError("expected JSON Lines with one conversation per line, not a JSON array")
            if len(line) > (limit := LIMITS.example_characters):
                raise ValueError(f"the example has {len(line):,} characters, which exceeds the limit of {limit:,}")
            parsed = _ExampleLine.model_validate(parse_json(line.encode()))
            if invalid_weights := {message.weight for message in parsed.messages} - {0, 1}:
                raise ValueError(f"a message's `weight` must be 0 or 1, not {min(invalid_weights)}")
            conversation = parsed.to_conversation()
            _validate_training_example(conversation, chat_format)
        has_example = True
        yield Example(location, conversation, parsed.kind.strip().lower(), parsed.weight)
    if not has_example:
        raise SamebitsError(f"{name}: the file contains no examples")


def _validate_training_example(conversation: Conversation, chat_format: ChatFormat) -> None:
    # Rendering rejects special tokens and invalid names, and encoding rejects lone surrogates.
    chat_format.render(conversation).encode()
    for tool in conversation.tools:
        chat_format.render_turn(Turn("call", tool=tool.name, arguments=dict.fromkeys(tool.parameter_names, "")))
    if not conversation.find_reply_starts():
        raise ValueError("`messages` has no assistant message, so no token has a loss")
    if all(turn.masked for turn in conversation.turns if turn.is_assistant):
        raise ValueError("every assistant message has `weight` 0, so no token has a loss")
    for turn, next_turn in zip_longest(conversation.turns, conversation.turns[1:]):
        if next_turn and turn.is_assistant and next_turn.is_assistant and turn.masked != next_turn.masked:
            raise ValueError("consecutive assistant messages form one reply, and must have the same `weight`")
        if turn.kind == "answer" and not turn.text.strip():
            raise ValueError("an assistant message has neither `content` nor `tool_calls`")
        if turn.kind == "reasoning" and not (next_turn and next_turn.is_assistant):
            raise ValueError("a reply has only `reasoning_content`; add `content` or `tool_calls`")
        if turn.kind == "call" and (error := conversation.find_call_error(turn)):
            raise ValueError(f"a call does not match the example's `tools`: {error}")


def serialize_examples(examples: Iterable[Example]) -> bytes:
    """Return `examples` as JSON Lines."""
    lines = (
        {"kind": example.kind, "weight": example.weight, **to_openai_chat(example.conversation)} for example in examples
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def require_uncontaminated(held_out: Iterable[Task], examples: Iterable[Example]) -> None:
    """Raise SamebitsError if any turn of `examples` contains a held-out question, ignoring case and spacing."""
    tasks = {normalize_question(task.question): task for task in held_out}
    if not tasks:
        return
    question_pattern = re.compile("|".join(map(re.escape, tasks)))
    for example in examples:
        for turn in example.conversation.turns:
            if match := question_pattern.search(normalize_question(turn.text)):
                task = tasks[match[0]]
                raise SamebitsError(
                    f"{example.location}: the example contains held-out task {task.id}, {task.question!r}; remove it"
                )
