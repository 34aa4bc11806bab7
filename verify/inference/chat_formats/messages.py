"""Convert between `Conversation` and the OpenAI chat format: `messages`, and `tools` with JSON Schemas."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from samebits._verify.formats.strict_json import parse_json
from samebits._verify.inference.chat_formats.conversation import Conversation, Tool, Turn


def _decode_json_string(value: object) -> object:
    return parse_json(value.strip().encode() or b"{}") if isinstance(value, str) else value


def _drop_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Remove null values. Tabular datasets write null for each key that only other rows have."""
    return {key: value for key, value in mapping.items() if value is not None}


def _join_text_parts(content: object) -> object:
    """Concatenate `content` if it is a list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(str(part["text"]) for part in content)
    return content


def _unwrap_function(entry: object) -> object:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        return {"id": entry.get("id"), **entry["function"]}
    return entry


_UNWRAP_FUNCTION = BeforeValidator(_unwrap_function)
_Text = Annotated[str, BeforeValidator(_join_text_parts)]
_Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: str(role).strip().lower().replace("developer", "system")),
]


class _LenientModel(BaseModel):
    """Ignores unknown keys, which other programs add."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        return {key.lower(): value for key, value in _drop_nulls(data).items()} if isinstance(data, dict) else data


class _Property(_LenientModel):
    type: str | list[str] = "string"
    enum: list[Any] = []


class _Schema(_LenientModel):
    properties: dict[str, _Property | None] = {}
    required: list[str] = []


class _Function(_LenientModel):
    name: str
    description: _Text = ""
    parameters: dict[str, Any] = {}

    def to_tool(self) -> Tool:
        _Schema.model_validate(schema := _drop_nulls(self.parameters))
        if "properties" in schema:
            schema["properties"] = {key: _drop_nulls(value) for key, value in _drop_nulls(schema["properties"]).items()}
        return Tool(self.name, self.description, schema)

    def list_nullable_parameters(self) -> list[str]:
        properties = _Schema.model_validate(self.parameters).properties
        return [key for key, definition in properties.items() if definition and "null" in definition.type]


class _Call(_LenientModel):
    id: str | None = None
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decode_json_string)] = {}


class _Message(_LenientModel):
    role: _Role
    content: _Text = ""
    reasoning_content: _Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    tool_calls: list[Annotated[_Call, _UNWRAP_FUNCTION]] = []
    function_call: _Call | None = None
    weight: float = 1
    name: str | None = None
    tool_call_id: str | None = None


class Chat(_LenientModel):
    """A conversation in the OpenAI chat format."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: Annotated[list[Annotated[_Function, _UNWRAP_FUNCTION]], BeforeValidator(_decode_json_string)] = []

    def to_conversation(self) -> Conversation:
        """Convert to a `Conversation`. Raises ValueError if a tool message or a schema is invalid."""
        return Conversation(tuple(tool.to_tool() for tool in self.tools), tuple(self._iter_turns()))

    def _serialize_arguments(self, call: _Call) -> dict[str, str]:
        """Serialize the arguments of `call`. A null argument is omitted, unless its schema allows null."""
        nullable = {key for tool in self.tools if tool.name == call.name for key in tool.list_nullable_parameters()}
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in call.arguments.items()
            if value is not None or key in nullable
        }

    def _iter_turns(self) -> Iterator[Turn]:
        calls: list[_Call] = []
        result_count = 0
        for message in self.messages:
            if message.role == "assistant":
                calls, result_count = [message.function_call] if message.function_call else message.tool_calls, 0
                masked = message.weight == 0
                if message.reasoning_content:
                    yield Turn("reasoning", message.reasoning_content, masked=masked)
                if message.content or not (calls or message.reasoning_content):
                    yield Turn("answer", message.content, masked=masked)
                for call in calls:
                    yield Turn("call", tool=call.name, arguments=self._serialize_arguments(call), masked=masked)
            elif message.role == "tool":
                matching_calls = [call for call in calls if call.id == message.tool_call_id]
                pending_calls = matching_calls[-1:] if message.tool_call_id else calls[result_count:]
                if not (message.name or pending_calls):
                    raise ValueError("a tool message needs a `name`, or a matching entry in the preceding `tool_calls`")
                result_count += 1
                yield Turn("result", message.content, message.name or pending_calls[0].name)
            else:
                yield Turn(message.role, message.content)


def to_openai_chat(conversation: Conversation) -> dict[str, Any]:
    """Return `messages` and `tools`. An answer or a call shares a message with the reasoning before it."""
    messages: list[dict[str, Any]] = []
    previous_kind = None
    for turn in conversation.turns:
        if turn.kind == "result":
            messages.append({"role": "tool", "name": turn.tool, "content": turn.text})
        elif not turn.is_assistant:
            messages.append({"role": turn.kind, "content": turn.text})
        else:
            if previous_kind != "reasoning" or turn.kind == "reasoning":
                messages.append({"role": "assistant", "content": ""})
            if turn.masked:
                messages[-1]["weight"] = 0
            if turn.kind == "call":
                function = {"name": turn.tool, "arguments": dict(turn.arguments)}
                messages[-1]["tool_calls"] = [{"type": "function", "function": function}]
            else:
                messages[-1]["content" if turn.kind == "answer" else "reasoning_content"] = turn.text
        previous_kind = turn.kind
    tools = [{"type": "function", "function": tool.to_json()} for tool in conversation.tools]
    return {"messages": messages, "tools": tools}
