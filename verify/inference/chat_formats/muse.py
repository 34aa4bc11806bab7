"""The Muse chat format. `muse.jinja` renders the same text, which the tests check."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from samebits._verify.inference.chat_formats.conversation import (
    ChatFormat,
    Conversation,
    ParsedReply,
    RenderedTurn,
    Turn,
)

_START, _MESSAGE, _END_OF_MESSAGE, _END_OF_TURN = _SPECIAL_TOKENS = ("<|start|>", "<|message|>", "<|eom|>", "<|eot|>")
_SPECIAL_TOKEN_PATTERN = re.compile("(" + "|".join(map(re.escape, _SPECIAL_TOKENS)) + ")")
_NAME = r"[\w.-]+"
_VALUE_END = "</atem:parameter>"
_ARGUMENT = re.compile(rf'<atem:parameter name="({_NAME})">(.*?){_VALUE_END}\n', re.DOTALL)
_TOOLS, _TOOLS_END = "<tools>\n", "\n</tools>"


class MuseFormat(ChatFormat):
    """Turns framed by special tokens, with a recipient in each assistant header and XML-like tool calls."""

    special_tokens = _SPECIAL_TOKENS
    generation_prompt = _START + "assistant"
    end_of_message = _END_OF_MESSAGE
    end_of_turn = _END_OF_TURN
    chat_template = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")

    def render_turn(self, turn: Turn, continues: bool = False) -> RenderedTurn:
        if turn.kind == "user":
            return RenderedTurn(_START + "user", _MESSAGE, _reject_special_tokens(turn.text), _END_OF_TURN)
        if turn.kind == "result":
            body = f'<tool_output name="{_validate_name(turn.tool)}">\n{turn.text}\n</tool_output>'
            return RenderedTurn(f"{_START}tool {turn.tool}", _MESSAGE, _reject_special_tokens(body), _END_OF_TURN)
        if turn.kind == "call":
            if turn.tool in ("self", "user"):
                raise ValueError(f"a tool cannot be named {turn.tool!r}")
            recipient, body = turn.tool, self._render_call(turn)
        else:
            recipient, body = "self" if turn.kind == "reasoning" else "user", turn.text
        terminator = _END_OF_MESSAGE if continues or turn.kind == "reasoning" else _END_OF_TURN
        header = f" to={recipient}{_MESSAGE}"
        return RenderedTurn(self.generation_prompt, header, _reject_special_tokens(body), terminator)

    def render_argument_prefix(self, key: str) -> str:
        return f'<atem:parameter name="{_validate_name(key)}">'

    def _render_call(self, turn: Turn) -> str:
        if any(_VALUE_END in value for value in turn.arguments.values()):
            raise ValueError(f"an argument of {turn.tool} contains the closing tag {_VALUE_END}")
        lines = (f"{self.render_argument_prefix(key)}{value}{_VALUE_END}\n" for key, value in turn.arguments.items())
        invoke = f'<atem:invoke name="{_validate_name(turn.tool)}">\n{"".join(lines)}</atem:invoke>'
        return f"<atem:function_calls>\n{invoke}\n</atem:function_calls>"

    def render_preamble(self, conversation: Conversation) -> str:
        parts = [turn.text for turn in conversation.turns[:1] if turn.kind == "system"]
        if parts and parts[0].endswith(_TOOLS_END):
            raise ValueError("the system message ends with a </tools> tag; pass tool definitions in `tools`")
        if conversation.tools:
            lines = (json.dumps(tool.to_json(), ensure_ascii=False) for tool in conversation.tools)
            parts.append(_TOOLS + "\n".join(lines) + _TOOLS_END)
        body = _reject_special_tokens("\n\n".join(parts))
        return f"{_START}system{_MESSAGE}{body}{_END_OF_TURN}" if parts else ""

    def parse_reply(self, generated: str) -> ParsedReply:
        turns: list[Turn] = []
        last_terminator = None
        try:
            for header, body, terminator in _split_turns(self.generation_prompt + generated):
                if last_terminator == _END_OF_TURN:
                    raise ValueError(f"text after {_END_OF_TURN}")
                turn = self._parse_turn(header, body)
                if turn.kind == "reasoning" and terminator == _END_OF_TURN:
                    raise ValueError(f"wrong terminator: reasoning is closed with {_END_OF_TURN}")
                turns.append(turn)
                last_terminator = terminator
            if last_terminator != _END_OF_TURN:
                raise ValueError(f"wrong terminator: nothing follows {_END_OF_MESSAGE}")
        except ValueError as error:
            return ParsedReply(tuple(turns), str(error))
        return ParsedReply(tuple(turns), None)

    def _parse_turn(self, header: str, body: str) -> Turn:
        if not (match := re.fullmatch(f"assistant to=({_NAME})", header)):
            raise ValueError(f"{header[:40]!r} is not an assistant header")
        if (recipient := match[1]) in ("self", "user"):
            return Turn("reasoning" if recipient == "self" else "answer", body)
        # Ending the search at the last complete value keeps the time linear.
        complete_values = body[: body.rfind(_VALUE_END + "\n") + len(_VALUE_END) + 1]
        call = Turn("call", tool=recipient, arguments=dict(_ARGUMENT.findall(complete_values)))
        if self._render_call(call) != body:
            raise ValueError(f"malformed call of {recipient}")
        return call


def _split_turns(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield the header, body and terminator of each turn."""
    parts = _SPECIAL_TOKEN_PATTERN.split(text)
    for offset in range(0, len(parts), 6):
        match parts[offset : offset + 6]:
            case [""]:
                return
            case ["", "<|start|>", header, "<|message|>", body, "<|eom|>" | "<|eot|>" as terminator]:
                yield header, body, terminator
            case ["", "<|start|>", _, "<|message|>", *_]:
                raise ValueError("unclosed turn")
            case ["", "<|start|>", *_]:
                raise ValueError(f"a header is not followed by {_MESSAGE}")
            case _:
                raise ValueError("text outside any turn")


def _validate_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"the name {name!r} may contain only letters, digits, '_', '.' and '-'")
    return name


def _reject_special_tokens(text: str) -> str:
    if match := _SPECIAL_TOKEN_PATTERN.search(text):
        raise ValueError(f"the text contains the special token {match[0]}")
    return text
