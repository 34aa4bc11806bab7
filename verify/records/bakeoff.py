"""The stored schema of a bakeoff record, in all its versions, and the format's definitions of its statistics.

Fields were added without a new schema name, so any may be absent. `model_dump(exclude_unset=True)` returns a
record as it was read, including unknown fields.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from samebits._verify.formats.external_schema import (
    ExternalModel,
    Integer,
    LowercaseStr,
    NullableDict,
    NullableList,
    Real,
)

SCHEMA = "anvil-serving.fast-tier-bakeoff/v1"
SAMEBITS_SECTION = "samebits"
TOP_LEVEL_SUITES = ("tool", "session", "intelligence")
"""The suites that are top-level keys of a record. All others are under `suites`."""
PASSED, FAILED, NOT_RUN = "passed", "failed", "not_run"
RULES_VERSIONS = ("samebits-bakeoff/1", "samebits-bakeoff/2")
"""The rules versions without and with the setting `whole_words`."""
CURRENT_PROTOCOL = 3
CONTEXT_MARGIN = 1024
INITIAL_CHARS_PER_TOKEN = 3.0
CHARS_PER_TOKEN_RANGE = (1.0, 10.0)
NEAREST_RANK_SINCE = datetime(2026, 7, 26, tzinfo=UTC)
MAX_CONTEXT_TOKENS = 1 << 24
EXCERPT_LENGTH = 200
TIMING_FIELDS = ("time_to_first_output_ms", "ttft_ms", "e2e_ms")


def is_bakeoff(data: dict[str, Any]) -> bool:
    """Return whether `data` is a bakeoff record.

    `schema` comes late in the file, so a truncated record is recognized by its `context` section.
    """
    if data.get("schema") is not None:
        return str(data["schema"]).strip().lower() == SCHEMA
    return isinstance(data.get("context"), dict) and "cap_tokens" in data["context"]


def _build_null_remover(key: str) -> Any:
    """Return a validator that treats a null `key` as absent. An empty list, unlike null, means nothing ran."""

    def remove_null(data: Any) -> Any:
        if isinstance(data, dict) and data.get(key) is None:
            return {name: value for name, value in data.items() if name != key}
        return data

    return model_validator(mode="before")(staticmethod(remove_null))


class Usage(ExternalModel):
    """The token counts that the server reported."""

    prompt_tokens: Integer | None = None
    completion_tokens: Integer | None = None
    total_tokens: Integer | None = None


class ToolCallResponse(ExternalModel):
    """A tool call, with its `arguments` as the unparsed text that the server sent."""

    name: str = ""
    arguments: str = ""


class ChatResponse(ExternalModel):
    """The response to one chat request. After a failure, `error` is set and `received` has any partial text."""

    model_config = ConfigDict(extra="ignore")

    content: str | None = None
    finish_reason: LowercaseStr | None = None
    tool_calls: NullableList[ToolCallResponse] = Field(default_factory=list)
    reasoning_field: str | None = None
    reasoning_excerpt: str | None = None
    reasoning_chars: Integer | None = None
    reasoning_tokens: Integer | None = None
    usage: Usage | None = None
    content_chunks: Integer | None = None
    reasoning_chunks: Integer | None = None
    time_to_first_output_ms: Real | None = None
    ttft_ms: Real | None = None
    e2e_ms: Real | None = None
    fault: LowercaseStr | None = None
    error: str | None = None
    received: str | None = None

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.prompt_tokens if self.usage else None

    def strip_timings(self) -> Self:
        """Return a copy without TIMING_FIELDS."""
        return self.model_copy(update=dict.fromkeys(TIMING_FIELDS))

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON data."""
        return self.model_dump(mode="json", exclude_defaults=True)


class ContextRow(ExternalModel):
    """One streamed request. `ttft_ms` ends at the first visible token; the first output may be reasoning."""

    status: LowercaseStr | None = None
    target_tokens: Integer | None = None
    clamped_tokens: Integer | None = None
    attempted_context_tokens: Integer | None = None
    estimated_prompt_tokens: Integer | None = None
    chars_per_token: Real | None = None
    prompt_tokens: Integer | None = None
    output_tokens: Integer | None = None
    content_chunks: Integer | None = None
    reasoning_chunks: Integer | None = None
    time_to_first_output_ms: Real | None = None
    ttft_ms: Real | None = None
    e2e_ms: Real | None = None
    generation_ms: Real | None = None
    visible_generation_ms: Real | None = None
    mean_inter_token_latency_ms: Real | None = None
    decode_tok_s: Real | None = None
    effective_prefill_tok_s: Real | None = None
    usage: Usage | None = None
    error: Any = None

    @property
    def counted_prompt_tokens(self) -> int | None:
        """The number of prompt tokens that the server reported."""
        return (self.usage.prompt_tokens if self.usage else None) or self.prompt_tokens


class Context(ExternalModel):
    """The context-length sweep."""

    max_model_len: Integer | None = None
    cap_tokens: Integer | None = None
    targets: NullableList[ContextRow] = Field(default_factory=list)

    _null_is_absent = _build_null_remover("targets")

    def is_graded(self) -> bool:
        """Return whether every row has a status."""
        return "targets" in self.model_fields_set and all(row.status for row in self.targets)


class Budget(ExternalModel):
    """The token limits of one request."""

    visible_answer_tokens: Integer | None = None
    reasoning_headroom_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None


class TextCheck(ExternalModel):
    """Published records have only `name` and `passed`. With the expected texts, an answer can be regraded."""

    name: str | None = None
    passed: bool | None = None
    contains: str | None = None
    contains_all: list[str] | None = None
    contains_any: list[str] | None = None


class Answer(ExternalModel):
    """One response with its grade."""

    status: LowercaseStr | None = None
    content: str | None = None
    content_excerpt: str | None = None
    finish_reason: LowercaseStr | None = None
    failure_class: LowercaseStr | None = None
    error: Any = None
    latency_ms: Real | None = None
    reasoning_chars: Integer | None = None
    reasoning_tokens: Integer | None = None
    text_checks: NullableList[TextCheck] = Field(default_factory=list)
    expected: Any = None
    arguments: Any = None
    tool_call_count: Integer | None = None
    valid_tool_call_count: Integer | None = None
    validation_errors: Any = None
    budget: Budget | None = None
    usage: Usage | None = None


class Attempt(Answer):
    """One of the repeated answers to a check."""

    attempt: Integer | None = None


class SuiteCheck(Answer):
    """A check of a suite. In older records it has no `attempts`, and is itself the only answer."""

    id: str | None = None
    name: str | None = None
    validator: str | None = None
    expected_function: Any = None
    expected_arguments: Any = None
    attempts: NullableList[Attempt] = Field(default_factory=list)
    attempt_count: Integer | None = None
    pass_count: Integer | None = None
    pass_rate: Real | None = None
    required_pass_rate: Real | None = None


class Suite(ExternalModel):
    """The checks of one suite."""

    status: LowercaseStr | None = None
    checks: NullableList[SuiteCheck] = Field(default_factory=list)
    evidence_use: LowercaseStr | None = None

    _null_is_absent = _build_null_remover("checks")

    def is_graded(self) -> bool:
        """Return whether every check has a status."""
        return "checks" in self.model_fields_set and all(check.status for check in self.checks)


class Failure(ExternalModel):
    """An entry of `failures`: a check or a context row that failed."""

    suite: str | None = None
    prompt_id: str | None = None
    eval_id: str | None = None
    target_tokens: Integer | None = None
    pass_rate: Real | None = None
    failure_classes: list[LowercaseStr | None] | None = None
    error: Any = None


class Protocol(ExternalModel):
    """The `evaluation_protocol` section."""

    version: Integer | None = None
    repetitions: Integer | None = None
    minimum_comparable_repetitions: Integer | None = None
    minimum_pass_rate: Real | None = None
    visible_answer_tokens: Integer | None = None
    reasoning_headroom_tokens: Integer | None = None


class Identity(ExternalModel):
    """What was tested, and when."""

    candidate_id: str | None = None
    config_id: str | None = None
    model: str | None = None
    base_url: str | None = None
    started_at: Annotated[datetime, Field(gt=datetime(1970, 1, 1), lt=datetime(9999, 1, 1))] | None = None


class Selection(ExternalModel):
    """The requested suites and context targets."""

    suites: NullableList[str] = Field(default_factory=list)
    context_targets: NullableList[Integer] = Field(default_factory=list)


class Thinking(ExternalModel):
    """The requested reasoning control, and whether it took effect."""

    mode: LowercaseStr | None = None
    reasoning_effort: LowercaseStr | None = None
    control_status: LowercaseStr | None = None


class Timing(ExternalModel):
    """The aggregate timings of the run."""

    chat: NullableDict[Any] = Field(default_factory=dict)
    """Sums and percentiles, each named after a field of the context rows."""
    wall_ms: Real | None = None


class Voice(ExternalModel):
    """The latencies of one voice turn."""

    status: LowercaseStr | None = None
    stt_latency_ms: Real | None = None
    llm_latency_ms: Real | None = None
    tts_latency_ms: Real | None = None
    total_turn_latency_ms: Real | None = None


class ScoreInputs(ExternalModel):
    """The summary values, each derived from another section."""

    ttft_p50_ms: Real | None = None
    e2e_p50_ms: Real | None = None
    usable_context_tokens: Integer | None = None
    intelligence_pass_rate: Real | None = None
    tool_call_passed: bool | None = None
    session_recall_passed: bool | None = None
    thinking_mode: LowercaseStr | None = None
    voice_latency_ms: Real | None = None


class BakeoffRecord(ExternalModel):
    """A complete bakeoff record."""

    model_config = ConfigDict(serialize_by_alias=True)

    schema_name: str | None = Field(SCHEMA, alias="schema")
    run_id: str | None = None
    identity: Identity | None = None
    selection: Selection | None = None
    evaluation_protocol: Protocol | None = None
    thinking: Thinking | None = None
    context: Context | None = None
    tool: Suite | None = None
    session: Suite | None = None
    intelligence: Suite | None = None
    suites: NullableDict[Suite | None] = Field(default_factory=dict)
    voice: Voice | None = None
    timing: Timing | None = None
    score_inputs: ScoreInputs | None = None
    failures: list[Failure] | None = None

    @property
    def samebits_section(self) -> dict[str, Any] | None:
        """The `samebits` section, or None if another program wrote the record."""
        return section if isinstance(section := (self.model_extra or {}).get(SAMEBITS_SECTION), dict) else None

    def list_suites(self) -> list[tuple[str, str, Suite]]:
        """Return the name, JSON path and contents of each suite."""
        top_level = [(name, name, suite) for name in TOP_LEVEL_SUITES if (suite := getattr(self, name))]
        return top_level + [(name, f"suites.{name}", suite) for name, suite in self.suites.items() if suite]

    def get_passed_rows(self) -> dict[int, ContextRow]:
        """Return the context rows that passed, by index."""
        rows = self.context.targets if self.context else []
        return {index: row for index, row in enumerate(rows) if row.status == PASSED}


def get_rules_version(record: BakeoffRecord) -> object:
    """Return the rules version of `record`, or None if samebits did not write it."""
    return (record.samebits_section or {}).get("rules")


def compute_nearest_rank_percentile(sorted_values: Sequence[float], percent: int) -> float:
    """Return the nearest-rank percentile of `sorted_values`."""
    return sorted_values[max(0, -(-percent * len(sorted_values) // 100) - 1)]


def compute_rounded_index_percentile(sorted_values: Sequence[float], percent: int) -> float:
    """Return the percentile as defined before NEAREST_RANK_SINCE. A half rounds to the even index."""
    return sorted_values[round((len(sorted_values) - 1) * percent / 100)]


def to_utc(timestamp: datetime) -> datetime:
    """Convert `timestamp` to UTC. A naive value is interpreted as UTC."""
    return timestamp.replace(tzinfo=UTC) - (timestamp.utcoffset() or timedelta())


def format_run_timestamp(started_at: datetime) -> str:
    """Return the part of a run id that follows `fast-bakeoff-`."""
    return f"{to_utc(started_at):%Y%m%dT%H%M%S}Z"
