"""The manifest's record of one file."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from samebits._pinned.common.validation import Digest, StrictModel
from samebits._verify.formats.header import Format, Tensor


class FieldRecord(StrictModel):
    """A metadata field. A long value has `length` and the `sha256` of its bytes instead of `value`."""

    key: str
    type: str
    value: Any = None
    length: NonNegativeInt | None = None
    sha256: Digest | None = None


class TensorRecord(StrictModel):
    """A tensor. `offset` is relative to `data_offset`, and `blake3` is the digest of the tensor's data."""

    name: str
    type: str
    shape: tuple[NonNegativeInt, ...]
    offset: NonNegativeInt
    size: int
    blake3: Digest | None = None


class TypeShare(StrictModel):
    """The tensor count, byte count and fraction of all tensor bytes for one tensor type."""

    type: str
    tensors: NonNegativeInt
    bytes: int
    share: float


class Contents(StrictModel):
    """The structure of a GGUF or safetensors file. Its digests together cover every byte."""

    format: Format
    version: int | None = None
    byte_order: Literal["little", "big"]
    header_blake3: Digest
    data_offset: NonNegativeInt
    block_order: bool | None = None
    types: list[TypeShare]
    nonzero_padding: dict[str, Digest] = Field(default_factory=dict)
    fields: list[FieldRecord]
    tensors: list[TensorRecord]

    def get_value(self, key: str) -> object:
        """Return the value of the metadata `key`, or None if it is absent or recorded only by digest."""
        return next((field.value for field in self.fields if field.key == key), None)


class Outline(StrictModel):
    """An imported record's partial description of a GGUF. Omitted properties are not checked."""

    block_order: bool | None = None
    type_counts: dict[str, NonNegativeInt] = Field(default_factory=dict)
    type_shares: dict[str, float] = Field(default_factory=dict)
    fields: dict[str, int] = Field(default_factory=dict)
    """`{arch}` in a key is replaced with the file's architecture."""


class FileRecord(StrictModel):
    """The size, digests and structure of one file."""

    size: NonNegativeInt | None = None
    sha256: Digest
    blake3: Digest | None = None
    contents: Contents | None = None
    outline: Outline | None = None


def compute_type_shares(tensors: Iterable[Tensor | TensorRecord]) -> list[TypeShare]:
    """Return each tensor type's share of the tensor bytes, largest first."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.type] += 1
        sizes[tensor.type] += tensor.size
    total = sizes.total() or 1
    return [
        TypeShare(type=name, tensors=counts[name], bytes=size, share=round(size / total, 6))
        for name, size in sorted(sizes.items(), key=lambda entry: (-entry[1], entry[0]))
    ]
