"""A line diff of two texts, such as two chat templates."""

import difflib
import re
from collections.abc import Sequence
from itertools import islice, takewhile
from operator import eq

from samebits._verify.core.text import escape_line

_CONTEXT_LINE_COUNT = 2
_MAX_OUTPUT_LINES = 200
_MAX_INPUT_LINES = 1000
"""difflib takes quadratic time or worse."""
_MAX_LINE_LENGTH = 240
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_TEMPLATE_FRAGMENT = re.compile(r".{1,160}?(?:%\}|\}\}|$)|.{1,160}", re.DOTALL)
_HUNK_LINE_NUMBER = re.compile(r"(?<=[-+])[0-9]+")


def diff_text(before: str, after: str) -> list[str]:
    """Return a unified diff without its file header. It is empty if both texts are one short line."""
    old, new = _split_lines(before), _split_lines(after)
    if max(len(old), len(new)) < 2 or before == after:
        return []
    prefix_length = max(0, count_common_prefix(old, new) - _CONTEXT_LINE_COUNT)
    common_suffix_length = count_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    suffix_length = max(0, common_suffix_length - 2 * _CONTEXT_LINE_COUNT)
    old, new = old[prefix_length : len(old) - suffix_length], new[prefix_length : len(new) - suffix_length]
    diff = difflib.unified_diff(old[:_MAX_INPUT_LINES], new[:_MAX_INPUT_LINES], n=_CONTEXT_LINE_COUNT, lineterm="")
    lines = [
        _HUNK_LINE_NUMBER.sub(lambda start: str(int(start[0]) + prefix_length), line) if line[0] == "@" else line
        for line in islice(diff, 2, None)
    ]
    if len(lines) > _MAX_OUTPUT_LINES or max(len(old), len(new)) > _MAX_INPUT_LINES:
        lines = [*lines[:_MAX_OUTPUT_LINES], "@@ diff truncated @@"]
    if before.endswith("\n") != after.endswith("\n"):
        lines.append(f"@@ only the {'first' if before.endswith('\n') else 'second'} ends with a newline @@")
    return [escape_line(line.removesuffix("\n")) for line in lines]


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading characters or lines that `first` and `second` share."""
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def _split_lines(text: str) -> list[str]:
    """Split `text` into lines. A long line, as in many templates, is also split after each Jinja tag."""
    return [
        piece
        for line in _LINE.findall(text)
        for piece in (_TEMPLATE_FRAGMENT.findall(line) if len(line) > _MAX_LINE_LENGTH else [line])
    ]
