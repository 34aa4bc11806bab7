"""Parses a safetensors header. Unlike the `safetensors` package, it preserves the order of entries."""

from typing import Any

from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.header import Field, Header, PrefixBuffer, Tensor
from samebits._verify.formats.strict_json import parse_json


def parse_header(prefix: PrefixBuffer, header: Header) -> None:
    """Fill `header` incrementally. Raise ValueError at the first invalid entry."""
    prefix.extend_to(8, LIMITS.safetensors_header_bytes)
    end = 8 + int.from_bytes(prefix.bytes[:8], "little")
    prefix.extend_to(end, LIMITS.safetensors_header_bytes)
    text = bytes(memoryview(prefix.bytes)[8:end])
    _check_value_counts(text)
    entries = parse_json(text)
    if not isinstance(entries, dict):
        raise ValueError("the header is not a JSON object")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("__metadata__ is not an object of strings")
    if max(len(metadata), len(entries)) > LIMITS.safetensors_tensors:
        raise ValueError(f"the header exceeds the limit of {LIMITS.safetensors_tensors:,} tensors or metadata keys")
    for key, value in metadata.items():
        header.fields.append(Field(_escape_surrogates(key), "string", _escape_surrogates(value)))
    for name, entry in entries.items():
        header.tensors.append(_parse_tensor(_escape_surrogates(name), entry))
    header.size = header.data_offset = end
    header.validate_no_overlap()


def _check_value_counts(text: bytes) -> None:
    """Reject a header with too many JSON values, before parsing allocates them.

    A tensor takes one object, two arrays, five strings and up to eleven commas. A metadata key takes two
    strings and a comma.
    """
    limit = LIMITS.safetensors_tensors
    if (
        text.count(b"{") + text.count(b"[") > 4 * limit
        or text.count(b",") > 12 * limit
        or text.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') // 2 > 7 * limit + 1
    ):
        raise ValueError(f"the header exceeds the limit of {limit:,} tensors")


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can express and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def _parse_tensor(name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= LIMITS.dimensions
            and all(type(number) is int and 0 <= number < 1 << 64 for number in (*shape, start, end))
            and start <= end
        ):
            return Tensor(name, _escape_surrogates(dtype), tuple(shape), start, end - start)
    raise ValueError(f"tensor {name} has no valid dtype, shape and data_offsets")
