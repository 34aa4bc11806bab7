"""Generate tasks from a seed. The hash of a question assigns it to the held-out or the training split."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Annotated, NamedTuple

from pydantic import Field

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import StrictModel
from samebits._verify.evaluation.tasks.rng import Sha256Rng
from samebits._verify.evaluation.tasks.task import Task
from samebits._verify.evaluation.tasks.templates import REFUSAL_TEMPLATE, TEMPLATES, TOOL_TEMPLATES
from samebits._verify.evaluation.tasks.tools import CITIES, DAYS, TOOLS, World
from samebits._verify.inference.chat_formats.conversation import Conversation, Turn

_HELD_OUT_ONE_IN = 6
_MAX_CONSECUTIVE_REJECTIONS = 2000


class Prompt(NamedTuple):
    """A held-out conversation state at which the assistant replies."""

    id: str
    task: Task
    conversation: Conversation
    expects_call: bool


class Environment(StrictModel):
    """A seeded generator of tool-use tasks."""

    seed: int
    """The seed that determines the tasks, and which questions are held out."""
    cities: Annotated[int, Field(ge=4, le=len(CITIES))] = len(CITIES)
    """The number of cities that tasks may mention."""
    largest_number: Annotated[int, Field(ge=10, le=10**9)] = 99
    """The upper bound of every number in a question, a tool result or an answer."""

    def is_held_out(self, question: str) -> bool:
        """Return whether `question` belongs to the held-out split."""
        return Sha256Rng(self.seed, "split", normalize_question(question)).draw_below(_HELD_OUT_ONE_IN) == 0

    def generate_training_tasks(self, task_count: int) -> list[Task]:
        """Return `task_count` training tasks. A question may recur, with other tools and another world."""
        candidates = (self._generate_task("training", index) for index in count())
        return list(islice((task for task in candidates if not self.is_held_out(task.question)), task_count))

    def generate_held_out_tasks(self, task_count: int) -> list[Task]:
        """Return `task_count` held-out tasks with distinct questions."""
        return list(islice(self._iter_held_out_tasks(), task_count))

    def generate_prompts(self, prompt_count: int) -> list[Prompt]:
        """Return the first `prompt_count` states of the held-out tasks at which the assistant replies."""
        return list(islice(chain.from_iterable(map(list_task_prompts, self._iter_held_out_tasks())), prompt_count))

    def list_vocabulary(self) -> list[str]:
        """Return the words, other than numbers, in which tasks differ."""
        return [*CITIES[: self.cities], *DAYS]

    def _iter_held_out_tasks(self) -> Iterator[Task]:
        seen: set[str] = set()
        rejection_count = 0
        for index in count():
            task = self._generate_task("held-out", index)
            if task.question not in seen and self.is_held_out(task.question):
                seen.add(task.question)
                rejection_count = 0
                yield task
            elif (rejection_count := rejection_count + 1) == _MAX_CONSECUTIVE_REJECTIONS:
                raise SamebitsError(
                    f"the environment has only about {len(seen)} held-out tasks; raise its `cities` or `largest_number`"
                )

    def _generate_task(self, split: str, index: int) -> Task:
        rng = Sha256Rng(self.seed, split, index)
        template = rng.choose(TEMPLATES)
        question_template = rng.choose(TOOL_TEMPLATES) if template is REFUSAL_TEMPLATE else template
        required_tools = [tool for tool, _ in question_template.calls]
        available_tools = {tool.name for tool in TOOLS if tool.name in required_tools or rng.draw_below(2)}
        if template is REFUSAL_TEMPLATE:
            available_tools.remove(rng.choose(required_tools))
        task_id = f"{split}-{index}"
        world = World(f"{self.seed} {task_id}", self.largest_number)
        values = self._draw_placeholders(rng)
        calls = []
        for call_index, (tool, argument_templates) in enumerate(template.calls):
            arguments = {key: text.format_map(values) for key, text in argument_templates.items()}
            calls.append(Turn("call", tool=tool, arguments=arguments))
            (values[f"r{call_index}"],) = world.compute_output(calls[-1]).values()
        return Task(
            id=task_id,
            kind=template.kind,
            question=rng.choose(question_template.questions).format_map(values),
            tools=tuple(tool for tool in TOOLS if tool.name in available_tools),
            world=world,
            reasoning=template.reasoning,
            calls=tuple(calls),
            answer=template.answer.format_map(values),
            expected=tuple(text.format_map(values) for text in template.expected),
        )

    def _draw_placeholders(self, rng: Sha256Rng) -> dict[str, object]:
        """Draw the placeholder values. Every number and every result is from 1 to `largest_number`."""
        a, b = rng.sample(CITIES[: self.cities], 2)
        sign, largest = rng.choose("+-*"), self.largest_number
        x = rng.draw_between(2, largest // 2 if sign == "*" else largest - 1)
        y = rng.draw_between(1, {"+": largest - x, "-": x - 1, "*": largest // x}[sign])
        fee = rng.draw_between(1, largest // 2)
        return {"a": a, "b": b, "day": rng.choose(DAYS), "x": x, "sign": sign, "y": y, "fee": fee}


def normalize_question(question: str) -> str:
    """Fold the case of `question` and collapse its whitespace."""
    return " ".join(question.casefold().split())


def list_task_prompts(task: Task) -> list[Prompt]:
    """Return a prompt for each reply in the demonstration of `task`."""
    demonstration = task.build_demonstration()
    return [
        Prompt(f"{task.id}/{index}", task, demonstration.truncate(start), index < len(task.calls))
        for index, start in enumerate(demonstration.find_reply_starts())
    ]
