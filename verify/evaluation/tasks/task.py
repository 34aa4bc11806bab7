"""One task: its question, its tools, a reference solution and the grader of an answer."""

import json
import re
from dataclasses import dataclass

from samebits._verify.evaluation.tasks.tools import CITIES, World
from samebits._verify.inference.chat_formats.conversation import Conversation, Tool, Turn

NUMBER = re.compile(r"(?:(?<!\w)-)?[0-9]+(?:\.[0-9]+)?")
_CITY = re.compile(rf"\b(?:{'|'.join(CITIES)})\b")
REFUSALS = ("cannot", "can't", "unable")
_REFUSAL = re.compile(rf"\b(?:{'|'.join(REFUSALS)})\b", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    """A question with its tools and a reference solution: `reasoning`, `calls` and `answer`."""

    id: str
    kind: str
    question: str
    tools: tuple[Tool, ...]
    world: World
    reasoning: str
    calls: tuple[Turn, ...]
    answer: str
    expected: tuple[str, ...]
    """The numbers, or the city, with which a correct answer ends. Empty if the model must refuse."""

    def build_initial_conversation(self) -> Conversation:
        """Return the conversation that has only the question."""
        return Conversation(self.tools, (Turn("user", self.question),))

    def execute_call(self, call: Turn) -> Turn:
        """Return the result turn for `call`, which has an error message if the call is invalid."""
        error = self.build_initial_conversation().find_call_error(call)
        return Turn("result", json.dumps({"error": error} if error else self.world.compute_output(call)), call.tool)

    def build_demonstration(self) -> Conversation:
        """Return the conversation of the reference solution."""
        exchanges = (turn for call in self.calls for turn in (call, self.execute_call(call)))
        return self.build_initial_conversation().with_turns(
            Turn("reasoning", self.reasoning), *exchanges, Turn("answer", self.answer)
        )

    def find_unsupported_number(self, answer: str) -> int | None:
        """Return the offset of the first number in `answer` that is in neither the question nor a tool result."""
        sources = " ".join([self.question, *(self.execute_call(call).text for call in self.calls)])
        supported = set(map(float, NUMBER.findall(sources)))
        return next((match.start() for match in NUMBER.finditer(answer) if float(match[0]) not in supported), None)

    def is_correct_answer(self, answer: str) -> bool:
        """Return whether `answer` ends with `expected`, or refuses if that is empty, and invents no number."""
        is_refusal = bool(_REFUSAL.search(answer))
        if self.find_unsupported_number(answer) is not None or is_refusal == bool(self.expected):
            return False
        if is_refusal:
            return True
        if self.expected[0] in CITIES:
            return set(_CITY.findall(answer)) == set(self.expected)
        final_numbers = NUMBER.findall(answer)[-len(self.expected) :]
        return list(map(float, final_numbers)) == list(map(float, self.expected))
