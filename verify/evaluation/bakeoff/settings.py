"""The settings that determine a bakeoff's requests and grades: the command's options and the step's keys."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from samebits._pinned.common.validation import StrictModel, build_choice_validator
from samebits._verify.records.bakeoff import MAX_CONTEXT_TOKENS

BUILTIN_SUITES = ("chat", "context", "tool", "session", "intelligence")
MIN_CONTEXT_TOKENS = 256
_DEFAULT_HEADROOM_TOKENS = 1024

_SuiteName = Annotated[str, build_choice_validator(BUILTIN_SUITES)]
TokenCount = Annotated[int, Field(ge=1, le=MAX_CONTEXT_TOKENS)]
ContextLength = Annotated[int, Field(ge=MIN_CONTEXT_TOKENS, le=MAX_CONTEXT_TOKENS)]


class BakeoffSettings(StrictModel):
    """The settings of a bakeoff, as its record stores them."""

    suites: list[_SuiteName] = Field(default_factory=lambda: list(BUILTIN_SUITES))
    """The built-in suites to run: chat, context, tool, session and intelligence."""
    context_targets: list[ContextLength] = Field(default_factory=list, max_length=100)
    """The prompt sizes of the context suite, in tokens. By default they double from 512 up to the context limit."""
    max_model_len: ContextLength | None = None
    """The context limit in tokens. The lower of this and the server's limit applies."""
    repetitions: int = Field(3, ge=1, le=1000)
    """The number of attempts at each question."""
    minimum_pass_rate: float = Field(1.0, gt=0, le=1)
    """The fraction of a question's attempts that must pass."""
    visible_answer_tokens: TokenCount = 256
    """The token budget of an answer, without its reasoning."""
    reasoning_headroom_tokens: int | None = Field(None, ge=0, le=MAX_CONTEXT_TOKENS)
    """The additional token budget for reasoning. The default is 1,024, or 0 if thinking is disabled."""
    thinking: Annotated[str, build_choice_validator(["default", "enabled", "disabled"])] = "default"
    """`enabled` or `disabled` is sent as `chat_template_kwargs.enable_thinking`; `default` sends nothing."""
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{1,20}$")
    """The `reasoning_effort` of each request, such as `none`, `low` or `high`."""
    temperature: float = Field(0.0, ge=0, le=2)
    """The sampling temperature."""
    whole_words: bool | None = None
    """Whether an expected text must match whole words and numbers. A new release must set it; the default is false."""
    seed: int = Field(0, ge=0, lt=1 << 30)
    """The sampling seed of the first attempt. Each further attempt adds 1."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.context_targets and "context" not in self.suites:
            raise ValueError("`context_targets` requires 'context' in `suites`")
        if self.thinking == "enabled" and self.is_thinking_disabled:
            raise ValueError("`thinking` = 'enabled' conflicts with `reasoning_effort` = 'none'")
        return self

    @property
    def is_thinking_disabled(self) -> bool:
        return self.thinking == "disabled" or self.reasoning_effort == "none"

    @property
    def headroom_tokens(self) -> int:
        if self.reasoning_headroom_tokens is None:
            return 0 if self.is_thinking_disabled else _DEFAULT_HEADROOM_TOKENS
        return self.reasoning_headroom_tokens

    @property
    def max_completion_tokens(self) -> int:
        return self.visible_answer_tokens + self.headroom_tokens

    def to_json(self) -> dict[str, Any]:
        """Return the settings as JSON data, without null values or the fields of a subclass."""
        return self.model_dump(mode="json", include=set(BakeoffSettings.model_fields), exclude_none=True)
