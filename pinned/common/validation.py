"""The pydantic base model, shared field types, and the formatting of validation errors."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.paths import validate_relative_name

_MAX_REPORTED_ERRORS = 5


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about `value`: its closest match in `choices`, or all of them."""
    choices_by_lowercase = {name.lower(): name for name in choices}
    if matches := difflib.get_close_matches(value.lower(), choices_by_lowercase, n=1):
        return f"did you mean {choices_by_lowercase[matches[0]]!r}?"
    return f"the choices are: {', '.join(choices_by_lowercase.values()) or 'none'}"


def build_hex_validator(digit_count: int) -> AfterValidator:
    """Return a validator that accepts `digit_count` hexadecimal digits and lowercases them."""
    pattern = re.compile(f"[0-9a-f]{{{digit_count}}}")

    def normalize(text: str) -> str:
        if not pattern.fullmatch(lowercase := text.strip().lower()):
            raise ValueError(f"{text!r} is not {digit_count} hexadecimal digits")
        return lowercase

    return AfterValidator(normalize)


def build_choice_validator(choices: Iterable[str]) -> AfterValidator:
    """Return a case-insensitive validator that normalizes a value to its spelling in `choices`."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}

    def normalize(text: str) -> str:
        if (choice := choices_by_lowercase.get(text.strip().lower())) is None:
            raise ValueError(f"{text!r} is unknown; {suggest_choice(text, choices_by_lowercase.values())}")
        return choice

    return AfterValidator(normalize)


Digest = Annotated[str, build_hex_validator(64)]
Commit = Annotated[str, build_hex_validator(40)]
RelativeName = Annotated[str, AfterValidator(validate_relative_name)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        keys = _get_keys(cls)
        if isinstance(data, dict) and not data.keys() <= keys.keys():
            key = next(key for key in data if key not in keys)
            raise ValueError(f"unknown key {key!r}; {suggest_choice(key, keys)}")
        return data


@cache
def _get_keys(model: type[BaseModel]) -> dict[str, None]:
    """Return the stored spelling of each field, as an ordered set."""
    return dict.fromkeys(field.alias or name for name, field in model.__pydantic_fields__.items())


@contextmanager
def convert_validation_errors(name: object) -> Iterator[None]:
    """Convert parsing and validation errors to one SamebitsError about the file `name`, with their locations."""
    try:
        yield
    except ValidationError as error:
        messages = [
            ": ".join(filter(None, [".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, ")]))
            for detail in error.errors()
        ]
        omitted_count = len(messages) - _MAX_REPORTED_ERRORS
        lines = messages[:_MAX_REPORTED_ERRORS] + ([f"and {omitted_count} more"] if omitted_count > 0 else [])
        raise SamebitsError(f"{name}: " + "\n  ".join(lines)) from None
    except UnicodeDecodeError as error:
        raise SamebitsError(f"{name}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except RecursionError:
        raise SamebitsError(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise SamebitsError(f"{name}: {error}") from None


def parse_toml(content: bytes) -> dict[str, Any]:
    """Parse UTF-8 TOML with an optional byte order mark, or raise ValueError."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {error}") from None
