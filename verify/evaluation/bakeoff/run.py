"""The inputs and responses of one bakeoff run. They determine its record, and can be recovered from it."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain
from typing import Annotated, Any, Self

from pydantic import Field

from samebits._verify.evaluation.bakeoff.builtin_suites import load_builtin_suite
from samebits._verify.evaluation.bakeoff.context_sweep import ContextLengthSweep
from samebits._verify.evaluation.bakeoff.settings import BUILTIN_SUITES, BakeoffSettings
from samebits._verify.evaluation.bakeoff.suites import Question, Suite
from samebits._verify.evaluation.bakeoff.thinking import build_probe_controls
from samebits._verify.formats.external_schema import ExternalModel, NullableDict, NullableList
from samebits._verify.records.bakeoff import NOT_RUN, TOP_LEVEL_SUITES, BakeoffRecord, ChatResponse

VOICE_FIELDS = ("stt_latency_ms", "llm_latency_ms", "tts_latency_ms")


@dataclass
class BakeoffRun:
    """The mutable state of a bakeoff, to which the runner adds each response."""

    settings: BakeoffSettings
    custom_suites: list[Suite]
    nonce: str = ""
    """With the seed, determines the context prompts. Each run against an external server gets a new one."""
    context_limit: int | None = None
    sample_tokens: int | None = None
    """The server's token count for a sample of the context prompts' filler."""
    identity: dict[str, Any] = field(default_factory=dict)
    served: dict[str, Any] | None = None
    """The model's digest and the toolchain, if samebits started the server."""
    voice: list[float] | None = None
    started_at: datetime | None = None
    wall_ms: float | None = None
    probe_responses: list[ChatResponse] = field(default_factory=list)
    answers: dict[tuple[str, str], list[ChatResponse]] = field(default_factory=dict)
    """The responses by suite name and question id."""
    context_responses: list[ChatResponse] = field(default_factory=list)

    @property
    def suites(self) -> list[Suite]:
        names = [name for name in BUILTIN_SUITES if name != "context" and name in self.settings.suites]
        return [*map(load_builtin_suite, names), *sorted(self.custom_suites, key=lambda suite: suite.name)]

    @property
    def sweep(self) -> ContextLengthSweep:
        salt = f"{self.settings.seed} {self.nonce}"
        return ContextLengthSweep(self.settings, self.context_limit, salt, self.sample_tokens)

    @property
    def responses(self) -> list[ChatResponse]:
        return [*self.probe_responses, *self.context_responses, *chain(*self.answers.values())]

    @property
    def is_complete(self) -> bool:
        counts = {len(self.get_answers(suite, question)) for suite in self.suites for question in suite.questions}
        return (
            counts <= {self.settings.repetitions}
            and len(self.context_responses) == len(self.sweep.targets)
            and len(self.probe_responses) == len(build_probe_controls(self.settings))
        )

    def get_answers(self, suite: Suite, question: Question) -> list[ChatResponse]:
        """Return the responses to `question` of `suite` so far."""
        return self.answers.get((suite.name, question.id), [])

    def strip_timings(self) -> Self:
        """Return a copy without the fields that differ between two runs on one platform."""
        return replace(
            self,
            identity={key: value for key, value in self.identity.items() if key != "base_url"},
            started_at=None,
            wall_ms=None,
            probe_responses=_strip_timings(self.probe_responses),
            answers={key: _strip_timings(responses) for key, responses in self.answers.items()},
            context_responses=_strip_timings(self.context_responses),
        )


def _strip_timings(responses: list[ChatResponse]) -> list[ChatResponse]:
    return [response.strip_timings() for response in responses]


class _Check(ExternalModel):
    question: Question
    attempts: NullableList[ChatResponse] = Field(default_factory=list)


class _Suite(ExternalModel):
    checks: NullableList[_Check] = Field(default_factory=list)
    file_sha256: str | None = None


class _Row(ChatResponse):
    status: str = NOT_RUN


class _Context(ExternalModel):
    max_model_len: Annotated[int, Field(gt=0)] | None = None
    sample_tokens: Annotated[int, Field(gt=0)] | None = None
    targets: NullableList[_Row] = Field(default_factory=list)


class _Thinking(ExternalModel):
    probe: NullableList[ChatResponse] = Field(default_factory=list)


class _SamebitsSection(ExternalModel):
    settings: BakeoffSettings
    nonce: str = ""
    served: dict[str, Any] | None = None


class _StoredRun(ExternalModel):
    samebits: _SamebitsSection
    context: _Context
    thinking: _Thinking
    tool: _Suite
    session: _Suite
    intelligence: _Suite
    suites: NullableDict[_Suite]


def restore_run(record: BakeoffRecord) -> BakeoffRun:
    """Recover the run from `record`, ignoring its grades, counts and statistics. Raises ValueError."""
    stored = _StoredRun.model_validate(record.model_dump(exclude_unset=True))
    suites = stored.suites | {name: getattr(stored, name) for name in TOP_LEVEL_SUITES}
    voice: list[Any] = [getattr(record.voice, field_name, None) for field_name in VOICE_FIELDS]
    custom_suites = [
        Suite(name=name, questions=[check.question for check in suite.checks], file_sha256=suite.file_sha256)
        for name, suite in suites.items()
        if name not in BUILTIN_SUITES
    ]
    sent_rows = [row for row in stored.context.targets if row.status.lower() != NOT_RUN]
    return BakeoffRun(
        stored.samebits.settings,
        custom_suites,
        stored.samebits.nonce,
        stored.context.max_model_len,
        stored.context.sample_tokens,
        served=stored.samebits.served,
        voice=None if None in voice else voice,
        probe_responses=stored.thinking.probe,
        answers={(name, check.question.id): check.attempts for name, suite in suites.items() for check in suite.checks},
        context_responses=[ChatResponse.model_validate(row.to_json()) for row in sent_rows],
    )
