"""Strict JSON parsing, and diff-friendly JSON formatting."""

import json
from collections import Counter
from typing import Any, NoReturn


def parse_json(content: bytes | str) -> Any:
    """Parse `content`. Raise ValueError for invalid JSON, a duplicate key, NaN or Infinity."""
    try:
        return json.loads(content, object_pairs_hook=_reject_duplicate_keys, parse_constant=_reject_constant)
    except json.JSONDecodeError as error:
        context = error.doc[max(0, error.pos - 100) : error.pos + 20].strip()
        raise ValueError(f"invalid JSON: {error}, near {context!r}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"duplicate key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r}")
    return members


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def format_json(data: object) -> bytes:
    """Serialize `data` with one line for each object member, and for each entry of an array of containers."""
    return (_format_value(data, "") + "\n").encode()


_encode_inline = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def _format_value(data: object, indent: str) -> str:
    child_indent = indent + "  "
    if isinstance(data, dict) and data:
        members = (f"{_encode_inline(key)}: {_format_value(value, child_indent)}" for key, value in data.items())
        return "{\n" + ",\n".join(child_indent + member for member in members) + f"\n{indent}}}"
    if isinstance(data, list) and data and isinstance(data[0], dict | list):
        return "[\n" + ",\n".join(child_indent + _encode_inline(entry) for entry in data) + f"\n{indent}]"
    return _encode_inline(data)
