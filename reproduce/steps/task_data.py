"""The steps that generate data from a tool environment: `prose`, `examples` and `questions`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import (
    OUTPUT_DIRECTORY,
    Facts,
    OptionalReference,
    Step,
    StepContext,
    find_upstream_steps,
)
from samebits._verify.evaluation.tasks.environment import Environment, Prompt
from samebits._verify.evaluation.tasks.examples import (
    Example,
    read_examples,
    require_uncontaminated,
    serialize_examples,
)
from samebits._verify.evaluation.tasks.prose import generate_document
from samebits._verify.evaluation.tasks.task import REFUSALS
from samebits._verify.formats.strict_json import format_json
from samebits._verify.inference.chat_formats import FormatName, get_chat_format
from samebits._verify.inference.chat_formats.messages import to_openai_chat


class ProseStep(Step):
    """Generate a general corpus from a seed: short documents about a tool environment, with no chat turns."""

    environment: Environment
    """The tool environment that the documents describe."""
    seed: int
    """The seed of the documents."""
    num_documents: int = Field(ge=1, le=10_000_000, serialization_alias="documents")
    """The number of documents."""

    uses_all_cores = False

    def run(self, context: StepContext) -> Facts:
        lines = (generate_document(self.environment, self.seed, index) + "\n" for index in range(self.num_documents))
        (OUTPUT_DIRECTORY / "prose.txt").write_bytes("".join(lines).encode())
        return {}


class ExamplesStep(Step):
    """Write training conversations from a tool environment and from your own files.

    The step fails if a conversation contains a held-out task.
    """

    environment: Environment
    """The tool environment that generates the tasks."""
    format: FormatName = "muse"
    """The chat format."""
    num_tasks: int = Field(ge=0, le=10_000_000, serialization_alias="tasks")
    """The number of generated training tasks."""
    own: OptionalReference = None
    """Your own conversations: JSON Lines files with `messages` and `tools`."""
    num_held_out_tasks: int = Field(200, ge=1, le=100_000, serialization_alias="held_out")
    """The number of held-out tasks that the examples are checked against."""

    uses_all_cores = False

    @model_validator(mode="after")
    def _require_examples(self) -> Self:
        if not self.num_tasks and not self.own:
            raise ValueError("`own` is required when num_tasks = 0")
        return self

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        evaluations: dict[str, Any] = {name: step for name, step in steps.items() if step.kind == "transcripts"}
        for name, transcripts in evaluations.items() if self.own else ():
            case_count = max(transcripts.num_prompts, transcripts.num_tasks)
            is_covered = transcripts.environment == self.environment and case_count <= self.num_held_out_tasks
            if not is_covered and any(steps[upstream] is self for upstream in find_upstream_steps(name, steps)):
                raise ValueError(
                    f"`own` would not be checked against every task of {name}; use the same `environment`, "
                    f"and set `num_held_out_tasks` to at least {case_count}"
                )

    def run(self, context: StepContext) -> Facts:
        tasks = self.environment.generate_training_tasks(self.num_tasks)
        examples = [Example(f"the task {task.id}", task.build_demonstration(), task.kind) for task in tasks]
        for path in context.get_input_paths("own") if self.own else []:
            examples += read_examples(path, get_chat_format(self.format))
        require_uncontaminated(self.environment.generate_held_out_tasks(self.num_held_out_tasks), examples)
        (OUTPUT_DIRECTORY / "examples.jsonl").write_bytes(serialize_examples(examples))
        kinds = dict(sorted(Counter(example.kind for example in examples).items()))
        return {"examples": len(examples), "kinds": kinds, "held_out_absent": self.num_held_out_tasks}


class QuestionsStep(Step):
    """Write a bakeoff suite from held-out tasks, with the expected tool call or answer for each prompt."""

    environment: Environment
    """The tool environment that generates the tasks."""
    num_prompts: int = Field(ge=1, le=2000, serialization_alias="prompts")
    """The number of held-out prompts."""

    uses_all_cores = False

    def run(self, context: StepContext) -> Facts:
        questions = list(map(_build_question, self.environment.generate_prompts(self.num_prompts)))
        (OUTPUT_DIRECTORY / "tasks.json").write_bytes(format_json({"name": "tasks", "questions": questions}))
        return {}


def _build_question(prompt: Prompt) -> dict[str, Any]:
    task, question = prompt.task, {"id": prompt.id, **to_openai_chat(prompt.conversation)}
    if prompt.expects_call:
        call = task.calls[sum(turn.kind == "result" for turn in prompt.conversation.turns)]
        return question | {"call": {"name": call.tool, "arguments": call.arguments}}
    return question | ({"contains": task.expected} if task.expected else {"contains_any": REFUSALS})
