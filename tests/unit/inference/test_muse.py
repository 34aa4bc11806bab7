import json
from functools import cache

import jinja2.sandbox
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from samebits._verify.evaluation.tasks.tools import TOOLS
from samebits._verify.inference.chat_formats import get_chat_format
from samebits._verify.inference.chat_formats.conversation import Conversation, Tool, Turn
from samebits._verify.inference.chat_formats.messages import Chat, to_openai_chat
from tests.support.muse import parse_conversation

MUSE = get_chat_format("muse")
CALL = (
    ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
    '<atem:parameter name="city">Oslo</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eot|>'
)

NEAR_MISSES = ["<|", "eot|>", "<tools>\n", "</tools>", "\n", '">', "</atem:invoke>\n", "\n</tool_output>", " to="]
texts = st.lists(st.text(max_size=5) | st.sampled_from(NEAR_MISSES), max_size=4).map("".join)
names = st.sampled_from(["weather", "a.b", "x-1", "größe"])
turns = (
    st.builds(Turn, st.sampled_from(["user", "answer"]), texts)
    | st.builds(Turn, st.just("reasoning"), texts.filter(bool))
    | st.builds(Turn, st.just("result"), texts, names)
    | st.builds(Turn, st.just("call"), st.just(""), names, st.dictionaries(names, texts, max_size=3))
)
tools = st.builds(Tool, names, texts, st.sampled_from([{}, TOOLS[2].parameters]))


@st.composite
def draw_conversation(draw):
    system = draw(st.lists(st.builds(Turn, st.just("system"), texts), max_size=1))
    conversation = Conversation(tuple(draw(st.lists(tools, max_size=2))), (*system, *draw(st.lists(turns, max_size=6))))
    try:
        MUSE.render(conversation)
    except ValueError:
        assume(False)
    return conversation


@cache
def compile_template():
    """Compile the chat template with the Jinja settings that transformers uses."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(MUSE.chat_template)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(draw_conversation())
def test_parse_inverts_render(conversation):
    assert parse_conversation(MUSE.render(conversation)) == conversation


@settings(derandomize=True, max_examples=60, deadline=None)
@given(draw_conversation())
def test_chat_template_matches_renderer(conversation):
    assume(conversation.turns)
    chat = to_openai_chat(conversation)
    assume(Chat.model_validate(chat).to_conversation() == conversation)
    assert compile_template().render(chat, add_generation_prompt=True) == MUSE.render_prompt(conversation)


def test_parallel_calls_match_chat_template():
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": {"n": 3, "all": [True, None]}}}
        for name in ("first", "second")
    ]
    results = [{"role": "tool", "tool_call_id": name, "content": "done"} for name in ("second", "first")]
    chat = {"messages": [{"role": "assistant", "content": "Wait.", "tool_calls": calls}, *results]}
    rendered = MUSE.render(Chat.model_validate(chat).to_conversation())
    assert rendered == compile_template().render(chat)
    assert '<atem:parameter name="all">[true, null]<' in rendered
    assert rendered.index("tool second") < rendered.index("tool first")
    assert rendered.count("<|eom|>") == 2


def test_parses_reasoning_and_call():
    reply = MUSE.parse_reply(" to=self<|message|>Hm.<|eom|><|start|>assistant" + CALL)
    assert reply == ((Turn("reasoning", "Hm."), Turn("call", tool="weather", arguments={"city": "Oslo"})), None)


@pytest.mark.parametrize(
    ("generated", "complete_turn_count"),
    [
        ("", 0),
        (" to=user<|message|>It is", 0),
        (" to=user<|message|>It<|start|>assistant to=user<|message|>is<|eot|>", 0),
        (" to=self<|message|>Hm.<|eot|>", 0),
        (" to=user<|message|>Yes.<|eom|>", 1),
        (" to=user<|message|>Yes.<|eot|>More", 1),
        (" to=user<|message|>Yes.<|eot|><|start|>assistant to=user<|message|>No.<|eot|>", 1),
        (" to=self<|message|>Hm.<|eom|><|start|>user<|message|>Hi<|eot|>", 1),
        (" from=user<|message|>Yes.<|eot|>", 0),
        (CALL.replace("</atem:invoke>\n", ""), 0),
        (CALL.replace("to=weather", "to=forecast"), 0),
        (CALL.replace("</atem:inv", '<atem:parameter name="city">Rome</atem:parameter>\n</atem:inv'), 0),
    ],
)
def test_reports_malformed_reply(generated, complete_turn_count):
    turns, error = MUSE.parse_reply(generated)
    assert error and len(turns) == complete_turn_count


@pytest.mark.parametrize(
    "turn",
    [
        Turn("user", "a<|eot|>b"),
        Turn("result", "<|start|>", "weather"),
        Turn("call", tool="user"),
        Turn("call", tool='we"ather'),
        Turn("call", tool="weather", arguments={"city": "</atem:parameter>"}),
        Turn("system", "<tools>\n{}\n</tools>"),
    ],
)
def test_rejects_text_with_structural_tokens(turn):
    with pytest.raises(ValueError):
        MUSE.render(Conversation((), (turn,)))


@pytest.mark.parametrize(
    ("tool", "arguments", "error"),
    [
        ("book", {"seats": "2", "class": "first"}, None),
        ("book", {"seats": "2.0"}, None),
        ("cancel", {}, "unknown tool 'cancel'"),
        ("book", {}, "missing argument 'seats' of book"),
        ("book", {"seats": "2", "meal": "x"}, "unknown argument 'meal' of book"),
        ("book", {"seats": "true"}, "argument 'seats' of book does not fit its schema"),
        ("book", {"seats": "2", "class": "third"}, "argument 'class' of book does not fit its schema"),
    ],
)
def test_validates_call_against_schema(tool, arguments, error):
    """The exact texts matter: they are stored as tool results in transcripts."""
    properties = {"seats": {"type": "integer"}, "class": {"type": "string", "enum": ["first", "second"]}}
    conversation = Conversation((Tool("book", "", {"properties": properties, "required": ["seats"]}),), ())
    assert conversation.find_call_error(Turn("call", tool=tool, arguments=arguments)) == error
