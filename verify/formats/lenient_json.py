"""Parses JSON that may follow a title or be truncated. Errors name the JSON path."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from samebits._verify.formats.strict_json import parse_json

_OBJECT_START = re.compile(r'^[ \t]*\{\s*["}]', re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{|\[\s*[][{"])')
_MAX_TITLE_CHARACTERS = 2000
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TOKEN = re.compile(_STRING + r'|[][{},"]')
# A number is known to be complete only if another character follows it.
_COMPLETE_MEMBER = re.compile(rf",?\s*{_STRING}\s*:\s*(?:{_STRING}|true|false|null|[-+.\deE]+\s)\s*")
_CLOSING_BRACKETS = {"{": "}", "[": "]"}


class JsonDocument(NamedTuple):
    """Parsed JSON, and where it was truncated."""

    data: Any
    unclosed_paths: tuple[str, ...] = ()
    """The paths of the objects and arrays that truncation left open, outermost first. The root is ""."""

    def describe_truncation(self) -> str:
        """Return a phrase that locates the truncation."""
        return f"within {self.unclosed_paths[-1]}" if self.unclosed_paths[-1] else "before its last brace"


class _Members(list[tuple[str, Any]]):
    """An object as a list of pairs, which preserves duplicate keys."""


def contains_json_object(text: str) -> bool:
    """Return whether a JSON object starts near the beginning of `text`."""
    return bool(_OBJECT_START.search(text, 0, _MAX_TITLE_CHARACTERS))


def parse_lenient_json(text: str) -> JsonDocument:
    """Parse `text`, skipping a title and closing truncated containers. Raise ValueError if it is invalid."""
    if not _JSON_START.match(text) and (start := _OBJECT_START.search(text, 0, _MAX_TITLE_CHARACTERS)):
        text = "\n" * text.count("\n", 0, start.start()) + text[start.start() :]
        # The title may be the start of a Markdown code block.
        text = text.rstrip().removesuffix("```") if text.rstrip().endswith("\n```") else text
    try:
        return JsonDocument(parse_json(text))
    except ValueError:
        repaired, depth = _close_truncated_json(text)
        try:
            error = next(_iter_value_errors(json.loads(repaired, object_pairs_hook=_Members), ""), None)
        except ValueError:
            depth = 0
        else:
            if error:
                raise ValueError(error) from None
        if not depth:
            raise
    data = parse_json(repaired)
    return JsonDocument(data, tuple(_iter_unclosed_paths(data, depth)))


def _close_truncated_json(text: str) -> tuple[str, int]:
    """Return `text` up to its last complete value with brackets closed, and the number that were open."""
    open_brackets: list[str] = []
    end = 0
    for token in _TOKEN.finditer(text):
        lexeme = token[0]
        if lexeme == '"':
            break
        if lexeme in _CLOSING_BRACKETS:
            open_brackets.append(_CLOSING_BRACKETS[lexeme])
        elif lexeme in "]}" and (not open_brackets or open_brackets.pop() != lexeme):
            return text, 0
        if lexeme[0] != '"':
            end = token.start() if lexeme == "," else token.end()
    discarded = text[end:].strip(", \t\r\n")
    # Truncation loses at most one key and its value. More than that is a syntax error.
    if not open_brackets or discarded.count("\n") > 1:
        return text, 0
    if _COMPLETE_MEMBER.fullmatch(text, end):
        end = len(text)
    return text[:end] + "".join(reversed(open_brackets)), len(open_brackets)


def _iter_value_errors(value: object, path: str) -> Iterator[str]:
    if isinstance(value, float) and not math.isfinite(value):
        yield f"{path[1:]}: {json.dumps(value)} is not a JSON number"
    elif isinstance(value, _Members):
        seen = set()
        for key, child in value:
            if key in seen:
                yield f"{path}.{key}: duplicate key {key!r}"[1:]
            seen.add(key)
            yield from _iter_value_errors(child, f"{path}.{key}")
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _iter_value_errors(child, f"{path}.{index}")


def _iter_unclosed_paths(data: Any, depth: int) -> Iterator[str]:
    """Yield the paths of the `depth` unclosed containers. A truncated array of scalars is deleted from `data`."""
    path = ""
    yield path
    for _ in range(depth - 1):
        parent, key = data, next(reversed(data)) if isinstance(data, dict) else len(data) - 1
        data, path = parent[key], f"{path}.{key}"
        yield path[1:]
        if isinstance(data, list) and not any(isinstance(element, dict | list) for element in data):
            del parent[key]
