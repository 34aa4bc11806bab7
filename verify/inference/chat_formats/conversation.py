"""A conversation independent of any chat format, and the `ChatFormat` interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from samebits._verify.formats.strict_json import parse_json

TurnKind = Literal["system", "user", "reasoning", "answer", "call", "result"]

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
}


@dataclass(frozen=True)
class Turn:
    """One message, or one part of an assistant's reply."""

    kind: TurnKind
    text: str = ""
    tool: str = ""
    """The tool's name, for a call or a result."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """Strings verbatim and other values as JSON. Only the tool's schema distinguishes the two."""
    masked: bool = False
    """Whether training takes no loss on this assistant turn, because its message has `weight` 0."""

    @property
    def is_assistant(self) -> bool:
        return self.kind in ("reasoning", "answer", "call")


@dataclass(frozen=True)
class Tool:
    """The definition of a function that the assistant may call."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema. Only `properties`, `required` and each property's `type` and `enum` are enforced."""

    @property
    def parameter_names(self) -> list[str]:
        return list(self.parameters.get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list(self.parameters.get("required", []))

    def to_json(self) -> dict[str, Any]:
        """Return the function definition. Its keys, in this order, are part of each rendered prompt."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def find_call_error(self, call: Turn) -> str | None:
        """Return why the arguments of `call` violate this tool's schema, or None.

        The text becomes a tool result in transcripts, so changing it changes output bytes.
        """
        if missing := [key for key in self.required if key not in call.arguments]:
            return f"missing argument {missing[0]!r} of {self.name}"
        for key, text in call.arguments.items():
            if key not in self.parameter_names:
                return f"unknown argument {key!r} of {self.name}"
            if not _matches_schema(text, self.parameters["properties"][key]):
                return f"argument {key!r} of {self.name} does not fit its schema"
        return None


def _matches_schema(text: str, schema: Mapping[str, Any]) -> bool:
    declared_type = schema.get("type", ["string", *_JSON_TYPES])
    types = [declared_type] if isinstance(declared_type, str) else declared_type
    candidates: list[object] = [text] if "string" in types else []
    with suppress(ValueError):
        value = parse_json(text.encode())
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        candidates += [value for name in types if type(value) in _JSON_TYPES.get(name, ())]
    return any(candidate in schema.get("enum", candidates) for candidate in candidates)


@dataclass(frozen=True)
class Conversation:
    """An immutable sequence of turns, with the tools that are available in it."""

    tools: tuple[Tool, ...]
    turns: tuple[Turn, ...]

    def with_turns(self, *turns: Turn) -> Conversation:
        """Return the conversation with `turns` appended."""
        return Conversation(self.tools, self.turns + turns)

    def truncate(self, index: int) -> Conversation:
        """Return the conversation before the turn at `index`."""
        return Conversation(self.tools, self.turns[:index])

    def find_reply_starts(self) -> list[int]:
        """Return the index of the first turn of each assistant reply."""
        is_assistant = [False, *(turn.is_assistant for turn in self.turns)]
        return [index for index in range(len(self.turns)) if is_assistant[index + 1] and not is_assistant[index]]

    def find_call_error(self, call: Turn) -> str | None:
        """Return why `call` is invalid for the conversation's tools, or None."""
        tool = next((tool for tool in self.tools if tool.name == call.tool), None)
        return tool.find_call_error(call) if tool else f"unknown tool {call.tool!r}"


class ParsedReply(NamedTuple):
    """The result of parsing generated text. `error` is None if the reply is well formed."""

    turns: tuple[Turn, ...]
    """The complete turns before the first error."""
    error: str | None


class RenderedTurn(NamedTuple):
    """A rendered turn. The prompt supplies the first `prefix` of a reply, and the model generates the rest."""

    prefix: str
    header: str
    body: str
    terminator: str


class ChatFormat(ABC):
    """Renders conversations as a model's input, and parses the model's output."""

    special_tokens: tuple[str, ...]
    """The special tokens that delimit turns."""
    generation_prompt: str
    """The suffix of each prompt, which is also the prefix of each assistant turn."""
    end_of_message: str
    end_of_turn: str
    """The terminators: `end_of_message` if the speaker continues, otherwise `end_of_turn`."""
    chat_template: str

    @abstractmethod
    def render_turn(self, turn: Turn, continues: bool = False) -> RenderedTurn:
        """Render `turn`. Raises ValueError if the result could not be parsed back."""

    @abstractmethod
    def render_preamble(self, conversation: Conversation) -> str:
        """Render the system turn and the tool definitions."""

    @abstractmethod
    def render_argument_prefix(self, key: str) -> str:
        """Render the text that precedes the value of argument `key` in a call."""

    @abstractmethod
    def parse_reply(self, generated: str) -> ParsedReply:
        """Parse the text that a model generated after a prompt, including its special tokens."""

    def render_turns(self, conversation: Conversation) -> list[RenderedTurn]:
        """Render each turn. The system turn renders as empty, since the preamble contains it."""
        turns = conversation.turns
        if any(turn.kind == "system" for turn in turns[1:]):
            raise ValueError("only the first message may be a system message")
        is_next_assistant = [*(turn.is_assistant for turn in turns[1:]), False]
        empty = RenderedTurn("", "", "", "")
        return [
            empty if turn.kind == "system" else self.render_turn(turn, turn.is_assistant and continues)
            for turn, continues in zip(turns, is_next_assistant, strict=False)
        ]

    def render(self, conversation: Conversation) -> str:
        """Render the preamble and all turns of `conversation`."""
        return self.render_preamble(conversation) + "".join(map("".join, self.render_turns(conversation)))

    def render_prompt(self, conversation: Conversation) -> str:
        """Render `conversation`, followed by the generation prompt."""
        return self.render(conversation) + self.generation_prompt
