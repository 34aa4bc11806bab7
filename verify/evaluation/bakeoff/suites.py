"""Suites: questions with their pass criteria, which users write as TOML or JSON."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from samebits._pinned.common import validation
from samebits._pinned.common.digests import compute_bytes_sha256, compute_json_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import Digest, StrictModel, build_choice_validator, convert_validation_errors
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import LIMITS
from samebits._verify.evaluation.bakeoff.settings import BUILTIN_SUITES, TokenCount
from samebits._verify.formats.lenient_json import parse_lenient_json
from samebits._verify.formats.strict_json import format_json
from samebits._verify.storage.base import ByteSource


def _require_non_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("the text must not be blank")
    return text


def _require_single_line(text: str) -> str:
    if len(text.splitlines()) > 1:
        raise ValueError("the text must be a single line")
    return text.strip()


Text = Annotated[str, AfterValidator(_require_non_blank)]
Name = Annotated[Text, AfterValidator(_require_single_line)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
_JSON_TYPES = {"string": (str,), "integer": (int, float), "number": (int, float), "boolean": (bool,)}
_CRITERIA = ("contains", "contains_any", "contains_none", "equals")


class _SuiteModel(StrictModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Tool(_SuiteModel):
    """A function definition that is sent with a question."""

    name: Text
    description: str = ""
    parameters: dict[str, JsonValue] = Field({"type": "object", "properties": {}})


def _unwrap_function(tool: Any) -> Any:
    """Accept a tool in the form that a request uses, `{"function": ...}`."""
    return tool["function"] if isinstance(tool, dict) and "function" in tool else tool


class Message(_SuiteModel):
    """A chat message in the OpenAI format."""

    role: Annotated[str, build_choice_validator(["system", "developer", "user", "assistant", "tool"])]
    content: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[dict[str, JsonValue]] | None = None
    tool_call_id: str | None = None


class ExpectedCall(_SuiteModel):
    """The only tool call that a correct answer makes."""

    name: Text
    arguments: dict[str, JsonValue] | None = None
    """The expected arguments. None accepts any JSON object."""


class Question(_SuiteModel):
    """A request, and the criteria that a correct answer meets."""

    id: Name
    messages: list[Message] = Field(min_length=1)
    tools: list[Annotated[Tool, BeforeValidator(_unwrap_function)]] = Field(default_factory=list)
    call: ExpectedCall | None = None
    contains: Texts = Field(default_factory=list)
    contains_any: Texts = Field(default_factory=list)
    contains_none: Texts = Field(default_factory=list)
    equals: Text | None = None
    match_case: bool = False
    visible_answer_tokens: TokenCount | None = None

    @model_validator(mode="after")
    def _validate_criteria(self) -> Self:
        if not (self.call or any(getattr(self, name) for name in _CRITERIA)):
            raise ValueError(f"question {self.id!r} has no pass criterion; set one of call, {', '.join(_CRITERIA)}")
        if self.call and self.call.name not in (tool_names := [tool.name for tool in self.tools]):
            suggestion = validation.suggest_choice(self.call.name, tool_names)
            raise ValueError(f"{self.call.name!r} is not in the question's `tools`; {suggestion}")
        return self

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON data."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Suite(_SuiteModel):
    """A named list of questions. `file_sha256` is set if it was read from a file."""

    name: Name
    questions: list[Question] = Field(min_length=1)
    file_sha256: Digest | None = None

    @model_validator(mode="after")
    def _validate_unique_ids(self) -> Self:
        most_common_id, count = Counter(question.id for question in self.questions).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} questions have the id {most_common_id!r}")
        return self

    @property
    def sha256(self) -> str:
        """The sha256 of the parsed questions, independent of the file's format and encoding."""
        return compute_json_sha256([question.to_json() for question in self.questions])


def parse_suite(data: dict[str, Any]) -> Suite:
    """Validate `data`, after expanding `prompt`, `system`, `contains_all` and the suite-level defaults."""
    defaults: dict[str, Any] = {key: data[key] for key in ("system", "tools") if key in data}
    fields = {key: value for key, value in data.items() if key not in defaults}
    if isinstance(questions := fields.get("questions"), list):
        fields["questions"] = [_expand_question(question, defaults) for question in questions]
    return Suite.model_validate(fields)


def _expand_question(fields: object, defaults: dict[str, Any]) -> object:
    if not isinstance(fields, dict):
        return fields
    question = defaults | fields
    match fields.get("messages"):
        case [{"role": str(role)}, *_] if role.strip().lower() in ("system", "developer"):
            question["system"] = fields.get("system")
    if "contains" not in question and "contains_all" in question:
        question["contains"] = question.pop("contains_all")
    system, prompt = question.pop("system", None), question.pop("prompt", None)
    if isinstance(messages := question.get("messages", []), list):
        system_messages = [{"role": "system", "content": system}] if system else []
        user_messages = [{"role": "user", "content": prompt}] if prompt is not None else []
        if not messages and not user_messages:
            raise ValueError(f"question {question.get('id')!r} has neither `prompt` nor `messages`")
        question["messages"] = [*system_messages, *messages, *user_messages]
    return question


def _require_declared_types(question: Question) -> None:
    """Raise ValueError if an expected argument has another type than the tool's schema declares.

    Otherwise "2" in place of 2 would fail every model that follows the schema.
    """
    call = question.call or ExpectedCall(name="none")
    for tool in question.tools:
        if tool.name == call.name and isinstance(properties := tool.parameters.get("properties"), dict):
            for key, value in (call.arguments or {}).items():
                json_type = str(schema.get("type")) if isinstance(schema := properties.get(key), dict) else ""
                if json_type in _JSON_TYPES and type(value) not in _JSON_TYPES[json_type]:
                    raise ValueError(f"{question.id!r} expects {key} = {value!r}, but the schema's type is {json_type}")


def read_suite(source: ByteSource) -> Suite:
    """Read a TOML or JSON suite file. Raises SamebitsError if it is invalid."""
    content, path = source.read_all(LIMITS.recipe_bytes), PurePath(source.name)
    with convert_validation_errors(source.name):
        data = _parse_json(content) if path.suffix.lower() == ".json" else validation.parse_toml(content)
        suite = parse_suite({"name": path.stem} | data | {"file_sha256": compute_bytes_sha256(content)})
        if suite.name.lower() in (*BUILTIN_SUITES, "voice", "thinking"):
            raise ValueError(f"{suite.name!r} is the name of a built-in suite; set another `name`")
        for question in suite.questions:
            _require_declared_types(question)
        # Reject values that cannot be serialized now, instead of after the run.
        format_json(suite.model_dump())
    return suite


def _parse_json(content: bytes) -> dict[str, Any]:
    parsed = parse_lenient_json(decode_text(content, "replace"))
    if parsed.unclosed_paths:
        raise ValueError(f"invalid JSON: truncated {parsed.describe_truncation()}")
    return parsed.data if isinstance(parsed.data, dict) else {"questions": parsed.data}


def read_suites(sources: Iterable[ByteSource]) -> list[Suite]:
    """Read and close each of `sources`. Raises SamebitsError if two suites have the same name."""
    suites: dict[str, Suite] = {}
    for source in sources:
        with source:
            suite = read_suite(source)
        if suites.setdefault(suite.name, suite) is not suite:
            raise SamebitsError(f"{source.name}: duplicate suite name {suite.name!r}")
    return list(suites.values())
