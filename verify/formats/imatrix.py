"""Reads llama.cpp's importance matrices, in the GGUF format and the legacy .dat format."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.header import PrefixBuffer, Tensor
from samebits._verify.formats.reader import read_complete_gguf_header
from samebits._verify.storage.base import ByteSource

# numpy is imported in the functions: it takes 90 ms, and `verify` imports this module with the step kinds.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Importance = NDArray[np.float32]


def read_imatrix(source: ByteSource) -> dict[str, Importance]:
    """Return each matrix's column weights, with one row per expert, as llama-quantize computes them.

    The .dat format has no expert count, so all of its experts share one long row.
    """
    import numpy as np

    # A .dat file starts with its entry count. The first bytes of a GGUF or a text file give a far larger one.
    entry_count = int.from_bytes(source.read(0, min(4, source.size)), "little")
    importance = {}
    is_dat = 0 < entry_count <= LIMITS.tensors
    with np.errstate(all="ignore"):
        for name, values in _read_dat_entries(source, entry_count) if is_dat else _read_gguf_entries(source):
            if not np.isfinite(values).all():
                raise SamebitsError(f"{source.name}: the values for {name} contain NaN or infinity")
            if (values < 0).any():
                raise SamebitsError(f"{source.name}: the values for {name} include a negative sum of squares")
            importance[name] = values
    if not importance:
        raise SamebitsError(f"{source.name}: not an imatrix: the GGUF has no .in_sum2 tensor")
    return importance


def _read_gguf_entries(source: ByteSource) -> Iterator[tuple[str, Importance]]:
    import numpy as np

    prefix = PrefixBuffer(source)
    header = read_complete_gguf_header(prefix)
    tensors = {tensor.name: tensor for tensor in header.tensors if tensor.type == "F32" and tensor.size}

    def read_values(tensor: Tensor) -> Importance:
        start = header.data_offset + tensor.offset
        prefix.extend_to(start + tensor.size, source.size)
        return np.frombuffer(prefix.bytes[start : start + tensor.size], f"{header.struct_prefix}f4").astype(np.float32)

    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        sums, counts = tensors[f"{name}.in_sum2"], tensors.get(f"{name}.counts")
        if counts is None or sums.size % counts.size:
            raise SamebitsError(f"{source.name}: the counts for {name} are missing or have the wrong shape")
        token_counts = read_values(counts)[:, None]
        squares = read_values(sums).reshape(len(token_counts), -1)
        if not (np.isfinite(squares).all() and np.isfinite(token_counts).all()):
            raise SamebitsError(f"{source.name}: the values for {name} contain NaN or infinity")
        # llama-quantize rounds counts to integers, and weights all columns equally for an expert with no tokens.
        rounded_counts = np.floor(token_counts.astype(np.float64) + 0.5).astype(np.float32)
        yield name, np.divide(squares, rounded_counts, out=np.ones_like(squares), where=rounded_counts > 0)


def _read_dat_entries(source: ByteSource, entry_count: int) -> Iterator[tuple[str, Importance]]:
    import numpy as np

    prefix, position = PrefixBuffer(source), 4

    def read_bytes(length: int) -> bytearray:
        nonlocal position
        if length < 1 or position + length > source.size:
            raise SamebitsError(
                f"{source.name}: not an imatrix, or truncated: entry {entry + 1:,} of {entry_count:,} "
                "does not fit in the file"
            )
        position += length
        prefix.extend_to(position, source.size)
        return prefix.bytes[position - length : position]

    def read_int32() -> int:
        return int.from_bytes(read_bytes(4), "little", signed=True)

    for entry in range(entry_count):  # noqa: B007 - `read_bytes` reports it
        name = read_bytes(read_int32()).decode(errors="backslashreplace")
        call_count = read_int32()
        sums = np.frombuffer(read_bytes(4 * read_int32()), "<f4")
        yield name, (sums / np.float32(max(call_count, 1)))[None]


def compute_imatrix_distance(first: dict[str, Importance], second: dict[str, Importance]) -> float:
    """Return the mean relative difference of the columns, from 0 to 1, in the matrix where it is largest."""
    import numpy as np

    if first.keys() != second.keys() or any(first[name].shape != second[name].shape for name in first):
        return 1.0
    pairs = ((first[name].astype(np.float64), second[name].astype(np.float64)) for name in first)
    return max(float(np.mean(abs(a - b) / np.maximum(abs(a - b), np.maximum(a, b)).clip(1e-300))) for a, b in pairs)
