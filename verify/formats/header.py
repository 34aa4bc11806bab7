"""The header model that GGUF and safetensors share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.limits import MIB
from samebits._verify.storage.base import ByteSource

Format = Literal["gguf", "safetensors"]


class Field(NamedTuple):
    """A metadata key and value. A value that is long, or has no exact JSON form, has a length and digest instead."""

    key: str
    type: str
    value: object = None
    length: int | None = None
    sha256: str | None = None


class Tensor(NamedTuple):
    """An entry of the tensor table."""

    name: str
    type: str
    shape: tuple[int, ...]
    """In the file's own order: the row length is first in GGUF, and last in safetensors."""
    offset: int
    """Relative to the start of the tensor data."""
    size: int


@dataclass
class Header:
    """A parsed GGUF or safetensors header."""

    format: Format
    version: int | None = None
    byte_order: Literal["little", "big"] = "little"
    alignment: int = 1
    fields: list[Field] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    size: int = 0
    """The length in bytes, up to the end of the tensor table."""
    data_offset: int = 0
    value_spans: dict[str, slice] = field(default_factory=dict)
    """GGUF only: the byte range of each key's value, including its type tag."""
    entry_spans: dict[str, slice] = field(default_factory=dict)
    """GGUF only: the byte range of each entry of the tensor table."""

    @property
    def struct_prefix(self) -> str:
        """The byte order, as `struct` and numpy spell it."""
        return "<" if self.byte_order == "little" else ">"

    def get_value(self, key: str) -> object:
        """Return the value of `key`, or None if it is absent or recorded only by digest."""
        return next((field.value for field in self.fields if field.key == key), None)

    def sort_tensors_by_offset(self) -> list[Tensor]:
        """Return the tensors in the order of their data."""
        return sorted(self.tensors, key=lambda tensor: (tensor.offset, tensor.size))

    def validate_no_overlap(self) -> None:
        """Raise ValueError if the data of two tensors overlaps."""
        for previous, current in pairwise(self.sort_tensors_by_offset()):
            if previous.offset + previous.size > current.offset:
                raise ValueError(f"tensors {previous.name} and {current.name} overlap")

    def iter_gaps(self, file_size: int) -> Iterator[tuple[str, int, int]]:
        """Yield the name, start and stop of each gap between the header, the tensors and the end of the file."""
        gap_name, start = "after the header", self.size
        for tensor in self.sort_tensors_by_offset():
            yield gap_name, start, min(self.data_offset + tensor.offset, file_size)
            gap_name, start = f"after tensor {tensor.name}", self.data_offset + tensor.offset + tensor.size
        yield gap_name, start, file_size

    def count_stray_bytes(self, source: ByteSource) -> int:
        """Return the total length of the gaps that are neither alignment padding nor all zeros."""
        return sum(
            stop - start
            for _, start, stop in self.iter_gaps(source.size)
            if stop - start >= self.alignment
            and any(chunk.count(0) < len(chunk) for chunk in source.iter_chunks(start, stop))
        )

    def describe_truncation(self, file_size: int) -> str | None:
        """Describe the tensor data that a file of `file_size` bytes lacks. Return None if it is complete."""
        data_size = file_size - self.data_offset
        truncated = [tensor for tensor in self.sort_tensors_by_offset() if tensor.offset + tensor.size > data_size]
        if not truncated:
            return None
        missing_bytes = truncated[-1].offset + truncated[-1].size - data_size
        return f"truncated: {missing_bytes:,} bytes are missing, starting in tensor {truncated[0].name}"


class CorruptHeaderError(SamebitsError):
    """A header is invalid. `partial` has the entries before the error, so that a report can locate it."""

    def __init__(self, name: str, reason: str, partial: Header) -> None:
        super().__init__(f"{name}: {reason}")
        self.reason, self.partial = reason, partial


class PrefixBuffer:
    """The first bytes of a file, read on demand and cached."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.bytes = bytearray()

    def extend_to(self, end: int, limit: int) -> None:
        """Buffer at least `end` bytes, reading ahead. Raise ValueError if `end` exceeds the file size or `limit`."""
        buffered_bytes = len(self.bytes)
        if end <= buffered_bytes:
            return
        if end > self.source.size:
            raise ValueError(f"the file ends at byte {self.source.size:,}, within its header")
        if end > limit:
            raise ValueError(f"the header exceeds the limit of {limit // MIB} MiB")
        read_ahead_end = buffered_bytes + min(max(buffered_bytes, MIB // 4), 4 * MIB)
        stop = min(max(end, read_ahead_end), self.source.size, limit)
        self.bytes += self.source.read(buffered_bytes, stop - buffered_bytes)
