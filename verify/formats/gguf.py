"""Parses a GGUF header of version 2 or 3, in either byte order."""

import math
import struct
from contextlib import suppress
from typing import Any

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._verify.core.limits import LIMITS, MIB
from samebits._verify.formats.ggml_types import BY_NUMBER
from samebits._verify.formats.header import Field, Header, PrefixBuffer, Tensor

_STRING, _ARRAY, _BOOL = 8, 9, 7
_VALUE_TYPES = {
    0: ("uint8", "B"),
    1: ("int8", "b"),
    2: ("uint16", "H"),
    3: ("int16", "h"),
    4: ("uint32", "I"),
    5: ("int32", "i"),
    6: ("float32", "f"),
    _BOOL: ("bool", "B"),
    _STRING: ("string", ""),
    _ARRAY: ("array", ""),
    10: ("uint64", "Q"),
    11: ("int64", "q"),
    12: ("float64", "d"),
}
_MAX_INLINE_ENTRIES = 16
_MAX_INLINE_BYTES = 1 << 17
_DEFAULT_ALIGNMENT = 32
_NESTED_ARRAY_COST = 30
"""Skipping a nested array takes as long as skipping this many strings."""


def parse_header(prefix: PrefixBuffer, header: Header) -> None:
    """Fill `header` incrementally. Raise ValueError at the first invalid entry."""
    cursor = _Cursor(prefix, header)
    if cursor.read_bytes(4) != b"GGUF":
        raise ValueError("the magic bytes are not GGUF")
    version = cursor.read_bytes(4)
    header.byte_order = "big" if version[:2] == b"\0\0" else "little"
    header.version = int.from_bytes(version, header.byte_order)
    if header.version not in (2, 3):
        raise ValueError(f"unsupported GGUF version {header.version}; expected 2 or 3")
    tensor_count = cursor.read_count("tensor count", LIMITS.tensors)
    for _ in range(cursor.read_count("key count", LIMITS.fields)):
        _read_field(cursor, header)
    header.alignment = _get_alignment(header)
    for _ in range(tensor_count):
        _read_tensor(cursor, header)
    header.size = cursor.position
    header.data_offset = align_offset(header.size, header.alignment)
    _infer_unknown_type_sizes(header, prefix.source.size)
    header.validate_no_overlap()


def align_offset(offset: int, alignment: int) -> int:
    """Round `offset` up to a multiple of `alignment`."""
    return offset + -offset % alignment


def read_full_value(prefix: PrefixBuffer, header: Header, key: str) -> Any:
    """Return the value of `key` regardless of its length, with strings as bytes."""
    cursor = _Cursor(prefix, header, header.value_spans[key].start)
    return cursor.read_values(cursor.read_value_type(), 1)[0]


class _Cursor:
    """A read position in a header, with the remaining budgets for array entries and text."""

    def __init__(self, prefix: PrefixBuffer, header: Header, position: int = 0) -> None:
        self.prefix, self.header, self.position = prefix, header, position
        self.remaining_entries, self.remaining_text_bytes = LIMITS.array_entries, LIMITS.text_bytes

    def skip(self, length: int) -> None:
        self.position += length
        self.prefix.extend_to(self.position, LIMITS.gguf_header_bytes)

    def read_bytes(self, length: int) -> bytes:
        self.skip(length)
        return bytes(self.prefix.bytes[self.position - length : self.position])

    def read_integer(self, length: int) -> int:
        return int.from_bytes(self.read_bytes(length), self.header.byte_order)

    def read_count(self, quantity: str, limit: int, length: int = 8) -> int:
        if (count := self.read_integer(length)) > limit:
            raise ValueError(f"{quantity} {count:,} exceeds the limit of {limit:,}")
        return count

    def read_name(self) -> str:
        self.consume_text_budget(length := self.read_count("name length", LIMITS.name_bytes))
        return self.read_bytes(length).decode(errors="backslashreplace")

    def consume_text_budget(self, length: int) -> None:
        """Count `length` against `LIMITS.text_bytes`. Decoded text can take 16 times its size in the file."""
        self.remaining_text_bytes -= length
        if self.remaining_text_bytes < 0:
            raise ValueError(f"names and inline values exceed the limit of {LIMITS.text_bytes // MIB} MiB")

    def read_value_type(self) -> int:
        if (number := self.read_integer(4)) not in _VALUE_TYPES:
            raise ValueError(f"unknown value type {number}")
        return number

    def skip_values(self, value_type: int, count: int, depth: int = 0) -> None:
        if code := _VALUE_TYPES[value_type][1]:
            self.skip(count * struct.calcsize(f"<{code}"))
            return
        self.remaining_entries -= count * (1 if value_type == _STRING else _NESTED_ARRAY_COST)
        if self.remaining_entries < 0:
            raise ValueError(f"arrays exceed the limit of {LIMITS.array_entries:,} entries")
        if value_type == _STRING:
            self._skip_strings(count)
        elif depth >= LIMITS.array_nesting:
            raise ValueError(f"array nesting exceeds the limit of {LIMITS.array_nesting} levels")
        else:
            for _ in range(count):
                self.skip_values(self.read_value_type(), self.read_integer(8), depth + 1)

    def _skip_strings(self, count: int) -> None:
        """Skip `count` strings. A vocabulary has several hundred thousand, so this loop dominates parsing time."""
        unpack_length = struct.Struct(f"{self.header.struct_prefix}Q").unpack_from
        content, position = self.prefix.bytes, self.position
        for _ in range(count):
            try:
                position += 8 + unpack_length(content, position)[0]
            except struct.error, OverflowError:
                self.prefix.extend_to(position + 8, LIMITS.gguf_header_bytes)
                position += 8 + unpack_length(content, position)[0]
        self.skip(position - self.position)

    def read_values(self, value_type: int, count: int) -> list[Any]:
        """Read `count` values, which `skip_values` must already have validated."""
        if value_type == _STRING:
            return [self.read_bytes(self.read_integer(8)) for _ in range(count)]
        if value_type == _ARRAY:
            return [self.read_values(self.read_value_type(), self.read_integer(8)) for _ in range(count)]
        layout = struct.Struct(f"{self.header.struct_prefix}{count}{_VALUE_TYPES[value_type][1]}")
        numbers = layout.unpack(self.read_bytes(layout.size))
        return [bool(number) if value_type == _BOOL and number < 2 else number for number in numbers]


def _read_field(cursor: _Cursor, header: Header) -> None:
    key = cursor.read_name()
    start = cursor.position
    if key in header.value_spans:
        raise ValueError(f"duplicate key {key}")
    try:
        value_type = cursor.read_value_type()
        cursor.skip_values(value_type, 1)
    except ValueError as error:
        raise ValueError(f"key {key}: {error}") from None
    field = _decode_field(key, _Cursor(cursor.prefix, header, start), cursor.position)
    cursor.consume_text_budget(0 if field.sha256 else cursor.position - start)
    header.value_spans[key] = slice(start, cursor.position)
    header.fields.append(field)


def _decode_field(key: str, cursor: _Cursor, end: int) -> Field:
    value_type = entry_type = cursor.read_value_type()
    name, count = _VALUE_TYPES[value_type][0], 1
    if value_type == _ARRAY:
        entry_type, count = cursor.read_value_type(), cursor.read_integer(8)
        name = f"array of {_VALUE_TYPES[entry_type][0]}"
    start = cursor.position
    if count <= _MAX_INLINE_ENTRIES and end - start <= _MAX_INLINE_BYTES and entry_type != _ARRAY:
        with suppress(ValueError):
            values = [_to_json_value(value) for value in cursor.read_values(entry_type, count)]
            return Field(key, name, values if value_type == _ARRAY else values[0])
    if value_type == _STRING:
        start += 8
        count = end - start
    with memoryview(cursor.prefix.bytes) as content:
        return Field(key, name, length=count, sha256=compute_bytes_sha256(content[start:end]))


def _to_json_value(value: object) -> object:
    """Raise ValueError for a value with no exact JSON form: NaN, infinity or invalid UTF-8."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    return value.decode() if isinstance(value, bytes) else value


def _get_alignment(header: Header) -> int:
    if "general.alignment" not in header.value_spans:
        return _DEFAULT_ALIGNMENT
    alignment = header.get_value("general.alignment")
    if not isinstance(alignment, int) or not 0 < alignment < 1 << 32 or alignment & (alignment - 1):
        raise ValueError(f"key general.alignment: {alignment} is not a power of two")
    return alignment


def _read_tensor(cursor: _Cursor, header: Header) -> None:
    start = cursor.position
    name = cursor.read_name()
    if name in header.entry_spans:
        raise ValueError(f"duplicate tensor {name}")
    try:
        dimensions = cursor.read_count("dimension count", LIMITS.dimensions, 4)
        layout = struct.Struct(f"{header.struct_prefix}{dimensions}QIQ")
        *shape, number, offset = layout.unpack(cursor.read_bytes(layout.size))
    except ValueError as error:
        raise ValueError(f"tensor {name}: {error}") from None
    header.entry_spans[name] = slice(start, cursor.position)
    if (ggml_type := BY_NUMBER.get(number)) is None:
        header.tensors.append(Tensor(name, f"type {number}", tuple(shape), offset, -1))
    elif (shape or [1])[0] % ggml_type.block_weights:
        raise ValueError(
            f"tensor {name}: the row length of shape {shape} is not a multiple of the {ggml_type.name} block size"
        )
    else:
        size = math.prod(shape) // ggml_type.block_weights * ggml_type.block_bytes
        header.tensors.append(Tensor(name, ggml_type.name, tuple(shape), offset, size))


def _infer_unknown_type_sizes(header: Header, file_size: int) -> None:
    """Give each tensor of an unknown type the size that extends it to the next tensor."""
    starts = sorted({tensor.offset for tensor in header.tensors})
    ends = dict(zip(starts, [*starts[1:], file_size - header.data_offset], strict=False))
    for index, tensor in enumerate(header.tensors):
        if tensor.size < 0:
            header.tensors[index] = tensor._replace(size=max(0, ends[tensor.offset] - tensor.offset))
