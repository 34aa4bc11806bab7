"""Expand a metadata mismatch into the text of a long string, or the changed entries of an array."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samebits._verify.core.checks import Check
from samebits._verify.formats.gguf import read_full_value
from samebits._verify.formats.header import Field
from samebits._verify.formats.split import GgufModel

_MAX_VALUE_LENGTH = 1 << 20
_MAX_REPORTED_ENTRIES = 8


def expand_metadata_check(check: Check, first: GgufModel, second: GgufModel) -> Check:
    """Return `check` with the differing values in place of their digests, if they can be read."""
    key = check.target or ""
    fields = [field for side in (first, second) for field in side.header.fields if field.key == key]
    if len(fields) != 2 or not _can_expand(*fields):
        return check
    first_value, second_value = values = [read_full_value(side.prefix, side.header, key) for side in (first, second)]
    if isinstance(first_value, bytes):
        expected, actual = map(_to_json_value, values)
    elif len(first_value) == len(second_value):
        indices = [
            index
            for index, (first_entry, second_entry) in enumerate(zip(first_value, second_value, strict=True))
            if (first_entry != second_entry or first_entry == 0) and repr(first_entry) != repr(second_entry)
        ]
        if not indices:
            # Array digests are computed over raw bytes, so they depend on the file's byte order.
            return replace(check, status="ok") if first.header.byte_order != second.header.byte_order else check
        expected, actual = (_summarize_entries(side, indices) for side in values)
    else:
        # Entries after an insertion are only shifted, so skip the common prefix and suffix.
        start = len(os.path.commonprefix(values))  # noqa: RUF071
        suffix_length = len(os.path.commonprefix([side[start:][::-1] for side in values]))  # noqa: RUF071
        expected, actual = (_summarize_entries(side, range(start, len(side) - suffix_length)) for side in values)
    return replace(check, expected=expected, actual=actual)


def _can_expand(first: Field, second: Field) -> bool:
    lengths = [field.length for field in (first, second) if field.length is not None]
    is_flat = first.type == "string" or (first.type.startswith("array") and first.type != "array of array")
    return first.type == second.type and is_flat and 0 <= max(lengths, default=-1) <= _MAX_VALUE_LENGTH


def _summarize_entries(values: list[Any], indices: Sequence[int]) -> dict[str, object]:
    entries = {f"[{index}]": _to_json_value(values[index]) for index in indices[:_MAX_REPORTED_ENTRIES]}
    return {"entries": len(values), "changed": len(indices), **entries}


def _to_json_value(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
