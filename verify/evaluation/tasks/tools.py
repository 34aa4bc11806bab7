"""The four tools. Each is a pure function of its arguments and of the task's `World`."""

import json
import re
from dataclasses import dataclass
from fractions import Fraction

from samebits._verify.evaluation.tasks.rng import Sha256Rng
from samebits._verify.inference.chat_formats.conversation import Tool, Turn

CITIES = (
    *("Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Quito", "Delhi", "Perth", "Rome", "Accra", "Hanoi"),
    *("Dublin", "Vienna", "Nairobi", "Seoul", "Lisbon", "Havana", "Riga", "Dakar", "Manila", "Boston"),
    *("Madrid", "Tunis", "Osaka"),
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_NUMBER = r"\s*(-?[0-9]{1,12}(?:\.[0-9]{1,12})?)\s*"
_EXPRESSION = re.compile(rf"{_NUMBER}([-+*/]){_NUMBER}")


def _define_tool(name: str, description: str, *required: str, optional: tuple[str, ...] = ()) -> Tool:
    properties = {key: {"type": "string"} for key in required + optional}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(required)})


TOOLS = (
    _define_tool("calculator", "Adds, subtracts, multiplies or divides two numbers.", "expression"),
    _define_tool("weather", "The temperature in a city now.", "city"),
    _define_tool("forecast", "The temperature in a city on a weekday.", "city", "day"),
    _define_tool("find_flight", "The price of the cheapest flight.", "origin", "destination", optional=("day",)),
)


@dataclass(frozen=True)
class World:
    """The temperatures and prices of one task. They differ between tasks, so answers cannot be memorized."""

    key: str
    largest_number: int

    def compute_output(self, call: Turn) -> dict[str, str | int | float]:
        """Return the output of `call`, which must match the schema of its tool."""
        if call.tool == "calculator":
            return _evaluate_expression(call.arguments["expression"])
        values = {key: value.strip().title() for key, value in sorted(call.arguments.items())}
        for key, value in values.items():
            if value not in (DAYS if key == "day" else CITIES):
                return {"error": f"unknown {key}"}
        rng = Sha256Rng(self.key, call.tool, json.dumps(values))
        if call.tool == "find_flight":
            # At most half of `largest_number`, so that the sum with a fee stays in range.
            return {"euros": rng.draw_between(1, self.largest_number // 2)}
        return {"degrees": rng.draw_between(1, self.largest_number)}


def _evaluate_expression(expression: str) -> dict[str, str | int | float]:
    if not (match := _EXPRESSION.fullmatch(expression)):
        return {"error": "give two numbers with one of + - * / between them"}
    left, sign, right = Fraction(match[1]), match[2], Fraction(match[3])
    if sign == "/" and not right:
        return {"error": "division by zero"}
    value = left / right if sign == "/" else {"+": left + right, "-": left - right, "*": left * right}[sign]
    return {"result": int(value) if value.denominator == 1 else float(round(value, 6))}
