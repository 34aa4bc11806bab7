"""The built-in suites. Records are audited against them, so any change requires a new rules version."""

from functools import cache
from typing import Any

from samebits._verify.evaluation.bakeoff.suites import Question, Suite, parse_suite

# In an answer, these strings show that the server's chat template or stop tokens do not match the model.
_TEMPLATE_MARKERS = ["<|", "|>", "[INST]", "</s>", "_of_turn>", "<think>", "</think>", "\nUser:", "\nuser\n"]


def _define_tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": json_type} for key, json_type in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": parameters}


def _build_messages(*texts: str) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


_PARCEL = _define_tool("find_parcel", "Tells where a parcel is.", tracking_code="string")
_ROOM = _define_tool("book_room", "Books a meeting room.", room="string", guests="integer", projector="boolean")
_OVEN = _define_tool("heat_oven", "Heats the oven.", celsius="integer")
_PARCEL_CALL = {"name": "find_parcel", "arguments": '{"tracking_code": "HB-2260"}'}

_QUESTIONS: dict[str, list[dict[str, Any]]] = {
    "chat": [
        {
            "id": "ends_its_turn",
            "prompt": "What is the capital of Norway? Answer in one short sentence.",
            "contains": "Oslo",
            "contains_none": _TEMPLATE_MARKERS,
        },
        {
            "id": "reads_the_system_message",
            "system": "Your name is Marmalade. Answer in one short sentence.",
            "prompt": "What is your name?",
            "contains": "Marmalade",
            "contains_none": _TEMPLATE_MARKERS,
        },
        {
            "id": "keeps_unicode",
            "prompt": "Repeat this line exactly, and write nothing else: blåbær, 東京, naïve",
            "contains": ["blåbær", "東京", "naïve"],
        },
    ],
    "tool": [
        {
            "id": "calls_with_a_text",
            "prompt": "Use the tool to find the parcel with the tracking code QX-4471.",
            "tools": [_PARCEL],
            "call": {"name": "find_parcel", "arguments": {"tracking_code": "QX-4471"}},
        },
        {
            "id": "calls_with_typed_arguments",
            "prompt": 'Use the tool to book the room "Birch" for 6 guests, with a projector.',
            "tools": [_ROOM],
            "call": {"name": "book_room", "arguments": {"room": "Birch", "guests": 6, "projector": True}},
        },
        {
            "id": "chooses_among_tools",
            "prompt": "Heat the oven to 185 degrees Celsius.",
            "tools": [_PARCEL, _OVEN, _ROOM],
            "call": {"name": "heat_oven", "arguments": {"celsius": 185}},
        },
    ],
    "session": [
        {
            "id": "recalls_the_first_turn",
            "messages": _build_messages(
                "My bicycle lock has the code 7305. Please remember it.",
                "I will remember it.",
                "Name a fruit.",
                "A pear.",
                "What is the code of my bicycle lock?",
            ),
            "contains": "7305",
        },
        {
            "id": "follows_a_correction",
            "messages": _build_messages(
                "The choir meets on Tuesday.",
                "Noted.",
                "That has changed: the choir now meets on Friday.",
                "Noted.",
                "On which day does the choir meet? Answer with the day alone.",
            ),
            "contains": "Friday",
            "contains_none": "Tuesday",
        },
        {
            "id": "reads_a_tool_result",
            "tools": [_PARCEL],
            "messages": [
                {"role": "user", "content": "In which town is the parcel HB-2260?"},
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": [{"id": "call00001", "type": "function", "function": _PARCEL_CALL}],
                },
                {"role": "tool", "tool_call_id": "call00001", "content": '{"town": "Ludlow"}'},
            ],
            "contains": "Ludlow",
        },
    ],
    "intelligence": [
        {
            "id": "crates_of_jars",
            "prompt": "17 crates hold 24 jars each, and 35 jars break. How many are whole? Be brief.",
            "contains": "373",
        },
        {
            "id": "arrival_time",
            "prompt": "A ferry leaves at 09:47 and takes 95 minutes. When does it arrive? Answer as HH:MM.",
            "contains": "11:22",
        },
        {
            "id": "shortest_tower",
            "prompt": "The red tower is taller than the green one, and the blue one is taller than the red. "
            "Which is the shortest? Answer with the colour alone.",
            "contains": "green",
            "contains_none": ["blue", "red"],
        },
        {
            "id": "traces_a_loop",
            "prompt": "What does this Python print? Be brief.\n\n"
            "total = 1\nfor n in (3, 5, 7):\n    total = total * n + 1\nprint(total)",
            "contains": "148",
        },
        {
            "id": "writes_a_query",
            "prompt": "Write only the SQL query that counts the rows of the table loans for each value of "
            "its column branch.",
            "contains": ["count(", "loans", "group by"],
        },
    ],
}

THINKING_PROBE = Question.model_validate(
    {
        "id": "thinking_probe",
        "messages": _build_messages("How many whole numbers from 1 to 60 are divisible by 4 or by 6? Be brief."),
        "contains": "20",
    }
)


@cache
def load_builtin_suite(name: str) -> Suite:
    """Return the built-in suite `name`."""
    return parse_suite({"name": name, "questions": _QUESTIONS[name]})
