"""The task templates, as format strings with {placeholders}."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskTemplate:
    """A kind of task.

    Placeholders: cities `a` and `b`, `day`, operands `x` and `y`, `sign`, `fee`, and call results `r0`, `r1`.
    """

    kind: str
    questions: tuple[str, ...]
    reasoning: str
    calls: tuple[tuple[str, dict[str, str]], ...]
    answer: str
    expected: tuple[str, ...]


_FLIGHT = {"origin": "{a}", "destination": "{b}"}

TOOL_TEMPLATES = (
    TaskTemplate(
        "calc",
        ("What is {x} {sign} {y}?", "Work out {x} {sign} {y} for me.", "I need the value of {x} {sign} {y}."),
        "The calculator can do this.",
        (("calculator", {"expression": "{x} {sign} {y}"}),),
        "The result is {r0}.",
        ("{r0}",),
    ),
    TaskTemplate(
        "weather",
        (
            "How warm is it in {a}?",
            "What is the weather in {a} now?",
            "Tell me the temperature in {a}.",
            "Do I need a coat in {a} today?",
        ),
        "I should look up the weather.",
        (("weather", {"city": "{a}"}),),
        "It is {r0} degrees there.",
        ("{r0}",),
    ),
    TaskTemplate(
        "forecast",
        ("How warm will it be in {a} on {day}?", "Give me the forecast for {a} for {day}."),
        "This needs a forecast.",
        (("forecast", {"city": "{a}", "day": "{day}"}),),
        "Expect {r0} degrees.",
        ("{r0}",),
    ),
    TaskTemplate(
        "flight",
        ("What does a flight from {a} to {b} cost?", "Find me a flight from {a} to {b}."),
        "I should search for a flight.",
        (("find_flight", _FLIGHT),),
        "The cheapest flight costs {r0} euros.",
        ("{r0}",),
    ),
    TaskTemplate(
        "flight",
        ("What does a flight from {a} to {b} cost on {day}?", "Find me a flight from {a} to {b} for {day}."),
        "I should search for a flight on that day.",
        (("find_flight", _FLIGHT | {"day": "{day}"}),),
        "The cheapest flight costs {r0} euros.",
        ("{r0}",),
    ),
    TaskTemplate(
        "weather2",
        ("Compare the weather in {a} with that in {b}.", "Give me the temperatures of {a} and then of {b}."),
        "I should look up one city and then the other.",
        (("weather", {"city": "{a}"}), ("weather", {"city": "{b}"})),
        "The first has {r0} degrees and the second has {r1}.",
        ("{r0}", "{r1}"),
    ),
    TaskTemplate(
        "fare",
        ("What do I pay from {a} to {b} with a fee of {fee} euros?", "Fly me from {a} to {b} and add {fee}."),
        "I should find the flight and then add the fee.",
        (("find_flight", _FLIGHT), ("calculator", {"expression": "{r0} + {fee}"})),
        "In all you pay {r1} euros.",
        ("{r1}",),
    ),
)

_NO_TOOL_TEMPLATE = TaskTemplate(
    "no_tool",
    ("I live in {a} and work in {b}. Where is my home?", "We left {a} for {b}. Where did we start?"),
    "The question holds the answer.",
    (),
    "That is {a}.",
    ("{a}",),
)
REFUSAL_TEMPLATE = TaskTemplate(
    "missing_tool", (), "The tool for this is not here.", (), "I cannot do that without it.", ()
)
TEMPLATES = (*TOOL_TEMPLATES, _NO_TOOL_TEMPLATE, REFUSAL_TEMPLATE)
"""Every template. Tasks are drawn by index, so the order determines output bytes."""
TASK_KINDS = tuple(dict.fromkeys(template.kind for template in TEMPLATES))
