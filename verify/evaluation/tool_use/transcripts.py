"""The stored schema of tool-use transcripts: the prompts of each arm and all that it generated."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from samebits._pinned.common.validation import Digest, StrictModel
from samebits._verify.evaluation.tasks.environment import Environment, Prompt
from samebits._verify.evaluation.tasks.task import Task
from samebits._verify.formats.strict_json import format_json
from samebits._verify.inference.chat_formats import FormatName, get_chat_format
from samebits._verify.inference.chat_formats.conversation import ChatFormat

ARMS = ("treated", "control", "reference")
_CaseCount = Annotated[int, Field(ge=1, le=10_000)]


class ToolUseConfig(StrictModel):
    """The settings of a tool-use evaluation. The defaults are Kvist's."""

    environment: Environment
    format: FormatName = "muse"
    prompts: _CaseCount = 200
    tasks: _CaseCount = 60
    cap: Annotated[int, Field(ge=1, le=32_768)] = 512
    """The maximum number of tokens in one reply."""
    calls: Annotated[int, Field(ge=1, le=100)] = 6
    """The maximum number of tool calls in one task."""

    @property
    def chat_format(self) -> ChatFormat:
        return get_chat_format(self.format)

    def generate_cases(self) -> tuple[list[Prompt], list[Task]]:
        """Return the held-out prompts and tasks of this evaluation."""
        return self.environment.generate_prompts(self.prompts), self.environment.generate_held_out_tasks(self.tasks)

    def require_comparable(self, other: ToolUseConfig) -> None:
        """Raise ValueError if `other` differs in any field but `prompts`.

        A slow arm may use fewer prompts, as Kvist's reference did.
        """
        for name in ToolUseConfig.model_fields:
            if name != "prompts" and getattr(self, name) != getattr(other, name):
                raise ValueError(f"the arms differ in `{name}`, so they cannot be compared")


class Generation(StrictModel):
    """One generated reply."""

    text: str
    """The generated text, including special tokens."""
    tokens: NonNegativeInt
    reasoning_tokens: NonNegativeInt
    """The number of tokens up to the end of the leading reasoning turns."""


class PromptTranscript(StrictModel):
    """The reply to one held-out prompt."""

    id: str
    question: str
    reply: Generation


class TaskTranscript(StrictModel):
    """The replies and tool results of one task that ran to completion."""

    id: str
    question: str
    replies: list[Generation]
    results: list[str]
    """The output of each tool call, in order."""


class _JsonFile(StrictModel):
    def to_bytes(self) -> bytes:
        """Return the contents of the JSON file."""
        return format_json(self.model_dump(mode="json"))


class Arm(_JsonFile):
    """The transcripts of one model: the output of a `transcripts` step."""

    instrument: str
    model_sha256: Digest
    trial: ToolUseConfig
    prompts_sha256: Digest
    """The sha256 of the rendered prompts, which `trial` determines."""
    prompts: list[PromptTranscript]
    tasks: list[TaskTranscript]

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if (len(self.prompts), len(self.tasks)) != (self.trial.prompts, self.trial.tasks):
            raise ValueError(f"`trial` specifies {self.trial.prompts} prompts and {self.trial.tasks} tasks")
        replies = [prompt.reply for prompt in self.prompts] + [reply for task in self.tasks for reply in task.replies]
        if not all(reply.reasoning_tokens <= reply.tokens <= self.trial.cap for reply in replies):
            raise ValueError(f"each reply must have `reasoning_tokens` <= `tokens` <= {self.trial.cap}")
        return self


class Transcripts(_JsonFile):
    """The transcripts of all three arms: the evidence of an `arms` step."""

    format: Literal["samebits-transcripts/1"] = "samebits-transcripts/1"
    treated: Arm
    control: Arm
    reference: Arm

    def get_arms(self) -> dict[str, Arm]:
        """Return the arms by name, in the order of ARMS."""
        return {name: getattr(self, name) for name in ARMS}
