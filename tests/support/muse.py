"""Parse a complete rendered conversation. samebits itself parses only a model's reply."""

import json

from samebits._verify.inference.chat_formats.conversation import Conversation, Tool, Turn
from samebits._verify.inference.chat_formats.muse import MuseFormat, _split_turns

FORMAT = MuseFormat()


def parse_turn(header, body):
    match header.split(" "):
        case ["system" | "user" as role]:
            return Turn(role, body)
        case ["tool", name]:
            text = body.removeprefix(f'<tool_output name="{name}">\n').removesuffix("\n</tool_output>")
            return Turn("result", text, name)
    return FORMAT._parse_turn(header, body)


def parse_conversation(text):
    tools, turns = (), [parse_turn(header, body) for header, body, _ in _split_turns(text)]
    if turns and turns[0].kind == "system" and turns[0].text.endswith("\n</tools>"):
        system_text, _, tool_lines = turns[0].text.removesuffix("\n</tools>").rpartition("<tools>\n")
        tools = tuple(Tool(**json.loads(line)) for line in tool_lines.split("\n"))
        turns[:1] = [Turn("system", system_text.removesuffix("\n\n"))] if system_text else []
    conversation = Conversation(tools, tuple(turns))
    assert FORMAT.render(conversation) == text
    return conversation
