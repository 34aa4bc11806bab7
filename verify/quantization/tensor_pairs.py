"""Pairs each tensor of a quant with the source's tensor of the same name, and reads their rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Check, Status, create_check
from samebits._verify.core.codes.files import FileCode
from samebits._verify.files.comparison import ABSENT
from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.formats.split import GgufModel, StoredTensor
from samebits._verify.quantization.quantizer import IMATRIX_REQUIRED_TYPES, IMATRIX_TYPES, Bytes, Floats, Quantizer
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.coalescing import coalesce_ranges

# As float32, a batch stays in the CPU cache between dequantization and quantization.
_BATCH_WEIGHT_COUNT = 1 << 17
# A span is one request to the Hub, and one task for a thread.
_SPAN_WEIGHT_COUNT = 1 << 23
# llama-quantize ignores an imatrix entry of the wrong size for these, and rejects it for other tensors.
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_MAX_SMALL_WEIGHT_COUNT = 1 << 20
_NORM_BIAS_OR_ROUTER = re.compile(r"norm|\.bias$|ffn_gate_inp")


@dataclass(frozen=True)
class Imatrix:
    """An imatrix file's name, and its importance values by tensor name."""

    name: str
    values: dict[str, Floats]


class RowBatch(NamedTuple):
    """Consecutive rows that share an importance vector, as stored in the two files."""

    first_row: int
    source: Bytes
    quant: Bytes


class TensorPair:
    """A tensor of the quant, the source's tensor of the same name and shape, and its importance values."""

    def __init__(self, quant: StoredTensor, source: StoredTensor, imatrix: Imatrix | None) -> None:
        self.name, self.quant, self.source = quant.tensor.name, quant, source
        self.quant_type = BY_NAME[quant.tensor.type]
        self.source_type = BY_NAME[source.tensor.type]
        shape = (*quant.tensor.shape, 1, 1)
        self.width, self._rows_per_expert = shape[:2]
        self.row_count = math.prod(shape[1:])
        self.is_copied = self.quant_type == self.source_type
        self.uses_imatrix = self.quant_type.name in IMATRIX_TYPES and not self.is_copied
        self._importance = self._find_importance(imatrix) if imatrix and self.uses_imatrix else None
        self.has_importance = self._importance is not None
        self.requires_imatrix = self.quant_type.name in IMATRIX_REQUIRED_TYPES and not self.is_copied

    @property
    def is_small(self) -> bool:
        """Whether `--sample` compares the tensor in full: it has too few rows to be sampled, but a large effect.

        A vector, norm, bias or router counts whatever its type, so that quantizing one does not exempt it.
        """
        if self.row_count == 1 or _NORM_BIAS_OR_ROUTER.search(self.name):
            return True
        return self.quant_type.block_weights == 1 and self.row_count * self.width <= _MAX_SMALL_WEIGHT_COUNT

    def get_importance(self, row: int) -> Floats | None:
        """Return the importance vector for `row`.

        If ggml requires an imatrix and there is none, uniform values show whether the tensor is near the source.
        """
        if self._importance is None:
            return np.ones(self.width, np.float32) if self.requires_imatrix else None
        return self._importance[row // self._rows_per_expert, :]

    def iter_spans(self, start: int) -> Iterator[range]:
        """Split the rows from `start` into ranges of one request each."""
        step = max(1, _SPAN_WEIGHT_COUNT // self.width)
        return (range(row, min(row + step, self.row_count)) for row in range(start, self.row_count, step))

    def read(self, rows: range) -> Iterator[RowBatch]:
        """Yield `rows` of both tensors in batches."""
        batches = list(self._split_batches(rows))
        sides = (self._read_batches(stored, rows, batches) for stored in (self.source, self.quant))
        for batch, source, quant in zip(batches, *sides, strict=True):
            yield RowBatch(batch.start, source, quant)

    def _find_importance(self, imatrix: Imatrix) -> Floats | None:
        values = imatrix.values.get(self.name)
        if values is None:
            return None
        if values.size == (expected_size := self.width * self.row_count // self._rows_per_expert):
            return values.reshape(-1, self.width)
        if self.name in _EMBEDDINGS:
            return None
        raise SamebitsError(
            f"{imatrix.name}: expected {expected_size:,} values for {self.name}, got {values.size:,}; "
            "the imatrix is for another model"
        )

    def _split_batches(self, rows: range) -> Iterator[range]:
        row, step = rows.start, max(1, _BATCH_WEIGHT_COUNT // self.width)
        while row < rows.stop:
            next_expert = (row // self._rows_per_expert + 1) * self._rows_per_expert
            stop = min(row + step, rows.stop, next_expert if self.has_importance else rows.stop)
            yield range(row, stop)
            row = stop

    def _read_batches(self, stored: StoredTensor, rows: range, batches: list[range]) -> Iterator[Bytes]:
        file, row_size = stored.shard.source, stored.tensor.size // self.row_count
        start, stop = stored.start + rows.start * row_size, stored.start + rows.stop * row_size
        chunks = [file.read(start, stop - start)] if len(batches) == 1 else file.iter_chunks(start, stop)
        for piece in _split_chunks(chunks, (len(batch) * row_size for batch in batches)):
            yield np.frombuffer(piece, np.uint8).reshape(-1, row_size)


def coalesce_tensor_reads(pairs: Sequence[TensorPair]) -> None:
    """Make the tensors of `pairs` that are adjacent in a remote file share a range request."""
    quant_tensors = _coalesce_tensors([pair.quant for pair in pairs])
    source_tensors = _coalesce_tensors([pair.source for pair in pairs])
    for pair, quant, source in zip(pairs, quant_tensors, source_tensors, strict=True):
        pair.quant, pair.source = quant, source


def _coalesce_tensors(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    byte_ranges = [range(tensor.start, tensor.start + tensor.tensor.size) for tensor in tensors]
    ranges_by_file: dict[ByteSource, list[range]] = defaultdict(list)
    for tensor, byte_range in zip(tensors, byte_ranges, strict=True):
        ranges_by_file[tensor.shard.source].append(byte_range)
    sources = {file: coalesce_ranges(file, ranges) for file, ranges in ranges_by_file.items() if file.remote}
    return [
        tensor._replace(shard=tensor.shard._replace(source=sources[tensor.shard.source][byte_range]))
        if tensor.shard.source.remote
        else tensor
        for tensor, byte_range in zip(tensors, byte_ranges, strict=True)
    ]


def _split_chunks(chunks: Iterable[bytes], lengths: Iterable[int]) -> Iterator[bytes | memoryview]:
    """Yield pieces of the given `lengths`. Only a piece that straddles two chunks is copied."""
    chunk_iterator, buffer = iter(chunks), memoryview(b"")
    for remaining in lengths:
        parts = []
        while remaining:
            buffer = buffer or memoryview(next(chunk_iterator))
            parts.append(buffer[:remaining])
            buffer, remaining = buffer[remaining:], remaining - len(parts[-1])
        yield parts[0] if len(parts) == 1 else b"".join(parts)
    # Read the response to its end, so that its connection can be reused.
    next(chunk_iterator, None)


def pair_tensors(
    subject: str, quant: GgufModel, source: GgufModel, imatrix: Imatrix | None, quantizer: Quantizer
) -> tuple[list[TensorPair], list[Check]]:
    """Return the tensor pairs whose rows can be compared, and a check for each other tensor."""
    pairs, checks = [], []
    for name in quant.tensors | source.tensors:
        quant_tensor, source_tensor = quant.tensors.get(name), source.tensors.get(name)
        expected, actual = _describe_shape(source_tensor), _describe_shape(quant_tensor)
        if not quant_tensor or not source_tensor or expected != actual:
            checks.append(build_tensor_check(subject, name, "mismatch", expected, actual))
        elif reason := _explain_unsupported_conversion(source_tensor.tensor.type, quant_tensor.tensor.type, quantizer):
            checks.append(build_tensor_check(subject, name, "unchecked", "derived", reason))
        elif quant_tensor.tensor.size:
            pairs.append(TensorPair(quant_tensor, source_tensor, imatrix))
    return pairs, checks


def build_tensor_check(subject: str, name: str, status: Status, expected: object, actual: str) -> Check:
    """Return the check on the derivation of the tensor `name`."""
    return create_check(status, FileCode.TENSOR, subject, f"tensor {name}", expected, actual, "deep", target=name)


def _describe_shape(stored: StoredTensor | None) -> str:
    """Describe the shape without trailing dimensions of 1, which llama-quantize omits."""
    if stored is None:
        return ABSENT
    shape = list(stored.tensor.shape)
    while shape and shape[-1] == 1:
        shape.pop()
    return f"shape {shape}"


def _explain_unsupported_conversion(source_type: str, quant_type: str, quantizer: Quantizer) -> str | None:
    for type_name in (quant_type, source_type):
        if type_name not in BY_NAME:
            return f"{type_name} is unknown to this version of samebits"
    can_convert = quantizer.can_read(BY_NAME[source_type]) and quantizer.can_write(BY_NAME[quant_type])
    if quant_type == source_type or can_convert:
        return None
    return f"this llama.cpp cannot convert {source_type} to {quant_type}"
