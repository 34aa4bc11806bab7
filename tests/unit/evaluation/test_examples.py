import json
import os
from pathlib import Path

import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tasks.examples import (
    Example,
    read_examples,
    require_uncontaminated,
    serialize_examples,
)
from samebits._verify.inference.chat_formats import get_chat_format

TASKS = Environment(seed=3).generate_training_tasks(20)
EXAMPLES = [Example(task.id, task.build_demonstration(), task.kind, 2.0) for task in TASKS]
CHAT = [{"role": "user", "content": "Größe?"}, {"role": "assistant", "content": "12"}]
LINE = json.dumps({"messages": CHAT, "weight": 2}, ensure_ascii=False)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_examples(content):
    Path("examples.jsonl").write_bytes(content)
    return read_examples(Path("examples.jsonl"), get_chat_format("muse"))


def parse_examples(content):
    return [example[1:] for example in load_examples(content)]


def test_rejects_oversized_file_and_line():
    with pytest.raises(SamebitsError, match=r"examples\.jsonl, line 2: .* 16,000,000"):
        parse_examples(f"{LINE}\n{LINE.replace('12', '1' * 16_000_000)}".encode())
    os.truncate("examples.jsonl", (1 << 30) + 1)
    with pytest.raises(SamebitsError, match=r"examples\.jsonl: .*1,073,741,825 "):
        next(read_examples(Path("examples.jsonl"), get_chat_format("muse")))


def test_serialization_round_trips():
    assert parse_examples(serialize_examples(EXAMPLES)) == [example[1:] for example in EXAMPLES]


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{LINE}\r\n\r\n".encode(),
        LINE.replace('"content"', '"Content"').replace('"weight"', '"kind": null, "Weight"').encode(),
        f"# My examples\n{LINE}".encode("utf-16"),
        LINE.replace('"user"', '"User"').replace(": 2}", ': "2"}').replace('"12"', "12").encode(),
        LINE.replace('"12"', '[{"type": "text", "text": "12"}]').encode(),
    ],
)
def test_accepts_encoding_and_spelling_variants(content):
    assert parse_examples(content) == parse_examples(LINE.encode())


@pytest.mark.parametrize(
    ("line", "identifier"),
    [
        (LINE[:-5].encode(), "JSON"),
        (f"[{LINE}]".encode(), "JSON Lines"),
        (LINE.replace('"content": "12"', '"text": "12"').encode(), "`content`"),
        (LINE.replace('"content": "12"', '"thinking": "Hm"').encode(), "`reasoning_content`"),
        (LINE.replace('"12"', '"12", "weight": 0').encode(), "`weight`"),
        (LINE.replace('"12"', '"12", "weight": 0.5').encode(), "`weight`"),
        (json.dumps({"messages": [*CHAT, CHAT[1] | {"weight": 0}]}).encode(), "`weight`"),
        (LINE.replace("12", "<|eot|>").encode(), "<|eot|>"),
        (LINE.replace("assistant", "user").encode(), "`messages`"),
        (LINE.replace('"weight": 2', '"tools": [{"name": "a b"}]').encode(), "'a b'"),
        (LINE.replace('"user"', '"tool"').encode(), "`tool_calls`"),
        (LINE.replace(": 2}", ": 0}").encode(), "weight"),
        (LINE.replace('"content": "12"', '"tool_calls": [{"name": "f", "arguments": "{}"}]').encode(), "'f'"),
    ],
)
def test_reports_invalid_line(line, identifier):
    with pytest.raises(SamebitsError, match=r"examples\.jsonl, line 2: ") as error:
        parse_examples(LINE.encode() + b"\n" + line)
    assert identifier in str(error.value)


def test_accepts_alternative_call_formats():
    def make_line(properties, **assistant):
        tools = [{"name": "f", "parameters": {"properties": properties}}]
        return {"tools": tools, "messages": [CHAT[0], {"role": "assistant", **assistant}]}

    properties = {"a": {"type": ["integer", "null"]}, "b": {"type": "string"}}
    clean = make_line(properties, reasoning_content="Hm", tool_calls=[{"name": "f", "arguments": {"a": None}}])
    other = make_line(
        properties | {"c": None}, reasoning="Hm", function_call={"name": "f", "arguments": '{"a": null, "b": null}'}
    )
    actual = parse_examples(json.dumps(other | {"tools": json.dumps(other["tools"])}).encode())
    assert actual == parse_examples(json.dumps(clean).encode())
    assert [(turn.text, turn.arguments) for turn in actual[0][0].turns[1:]] == [("Hm", {}), ("", {"a": "null"})]


def test_rejects_latin_1():
    with pytest.raises(SamebitsError, match="UTF-8"):
        parse_examples(LINE.encode("latin-1"))


def test_rejects_empty_file():
    with pytest.raises(SamebitsError, match=r"examples\.jsonl: "):
        parse_examples(b"\n")


def test_detects_contamination_ignoring_case_and_spacing():
    held_out = Environment(seed=3).generate_held_out_tasks(60)
    require_uncontaminated(held_out, EXAMPLES)
    leak = LINE.replace("Größe?", "Please: " + held_out[41].question.upper().replace(" ", "  "))
    with pytest.raises(SamebitsError, match=f"line 1: .*{held_out[41].id},"):
        require_uncontaminated(held_out, load_examples(leak.encode()))
