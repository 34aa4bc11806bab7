"""Assemble a streamed chat completion, and record when its parts arrived."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from samebits._verify.records.bakeoff import EXCERPT_LENGTH, ChatResponse, ToolCallResponse, Usage

_Count = Annotated[int, Field(ge=0, lt=1 << 40)]


class RequestError(Exception):
    """A request failed. `kind` is stored as the response's `fault`, and `message` as its `error`.

    Gate evidence stores both, and `--deep` compares them, unless `kind` is a transport failure or a timeout.
    A message that evidence can contain therefore cannot change.
    """

    def __init__(self, kind: str, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.status = kind, status


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _ToolCallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(BaseModel):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class _Usage(BaseModel):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    total_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


@dataclass
class _PartialCall:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


def extract_error_message(body: str | bytes) -> str:
    """Return the message of the error response `body`, in any of the formats that servers use."""
    try:
        event = _Event.model_validate_json(body)
    except ValidationError:
        event = _Event()
    message = event.error.get("message") if isinstance(event.error, dict) else event.error or event.message
    return str(message or (body if isinstance(body, str) else body.decode(errors="replace"))).strip()


class CompletionStream:
    """Accumulates the server-sent events of one chat completion."""

    def __init__(self) -> None:
        self.done = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._calls: list[_PartialCall] = []
        self._open_calls: dict[int | None, _PartialCall] = {}
        self._finish_reason: str | None = None
        self._usage: _Usage | None = None
        self._times: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "".join(self._content)

    def add_event(self, data: str, elapsed_ms: float) -> None:
        """Process the `data` of one server-sent event. Raises RequestError if it is invalid or an error."""
        self._times["e2e_ms"] = elapsed_ms
        self.done = data.strip() == "[DONE]"
        if self.done or not data.strip():
            return
        try:
            event = _Event.model_validate_json(data)
        except ValidationError:
            raise RequestError("malformed_event", f"an event is no chunk of a chat completion: {data}") from None
        if event.error or (event.message and not event.choices):
            raise RequestError("server_error", f"the stream ended with an error: {extract_error_message(data)}")
        self._usage = event.usage or self._usage
        for choice in (event.choices or [])[:1]:
            self._finish_reason = choice.finish_reason or self._finish_reason
            if choice.delta:
                self._add_delta(choice.delta, elapsed_ms)

    def _add_delta(self, delta: _Delta, elapsed_ms: float) -> None:
        # Some versions of vLLM send the reasoning under both names.
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.append(reasoning)
        if delta.content:
            self._content.append(delta.content)
            self._times.setdefault("ttft_ms", elapsed_ms)
        for call_delta in delta.tool_calls or []:
            call, function = self._open_calls.get(call_delta.index), call_delta.function or _Function()
            # Some versions of Ollama give every call the same index, or none.
            if call is None or (function.name and call.name and call_delta.id and call_delta.id != call.id):
                self._calls.append(call := _PartialCall(call_delta.id))
                self._open_calls[call_delta.index] = call
            call.name = function.name or call.name
            call.arguments.append(function.arguments or "")
        if reasoning or delta.content or delta.tool_calls:
            self._times.setdefault("time_to_first_output_ms", elapsed_ms)

    def build_response(self, redact: Callable[[str], str]) -> ChatResponse:
        """Return the complete response, with `redact` applied to all text after it is joined.

        Raises RequestError if the stream is incomplete or has no token usage.
        """
        usage = self._usage
        if not self.done and not (self._finish_reason and usage):
            raise RequestError("stream_cut", "the stream ended before the response was complete")
        if not usage or not usage.prompt_tokens or usage.completion_tokens is None:
            raise RequestError("usage_missing", "the server did not count the tokens, though include_usage was set")
        reasoning, details = redact("".join(self._reasoning)), usage.completion_tokens_details or _Details()
        counts = usage.model_dump(exclude={"reasoning_tokens", "completion_tokens_details"}, exclude_none=True)
        return ChatResponse(
            content=redact(self.text),
            finish_reason=self._finish_reason and redact(self._finish_reason),
            tool_calls=[
                ToolCallResponse(name=redact(call.name), arguments=redact("".join(call.arguments)))
                for call in self._calls
            ],
            reasoning_field=self._reasoning_field,
            reasoning_excerpt=reasoning[:EXCERPT_LENGTH],
            reasoning_chars=len(reasoning.strip()),
            reasoning_tokens=details.reasoning_tokens or usage.reasoning_tokens or None,
            usage=Usage.model_validate(counts),
            content_chunks=len(self._content),
            reasoning_chunks=len(self._reasoning),
            **self._times,
        )
