"""Compare the data of two tensors: the number of changed blocks and the size of the error.

numpy is imported only when tensors differ, which keeps a comparison of identical files fast.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from samebits._verify.core.limits import MIB
from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.formats.split import StoredTensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Weights = NDArray[np.float64]

_NUMPY_DTYPES = {"F16": "f2", "F32": "f4", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
_FLOAT_ROUNDING_ERRORS = {"BF16": 2.0**-8, "F16": 2.0**-11}
_SAMPLE_WEIGHT_COUNT = 1 << 14
"""The approximate number of weights, spread over a tensor, on which the error is measured."""
_SAMPLE_WINDOW_COUNT = 4
_MIN_SAMPLE_BLOCKS = 64
_REMOTE_CHUNK_BYTES = 8 * MIB


class WeightError(NamedTuple):
    """The error between two samples of `weight_count` weights."""

    relative: float
    """The RMS of the differences divided by the larger RMS of the two sides. Infinite if a weight is NaN."""
    max_absolute: float
    weight_count: int


@dataclass
class TensorChange:
    """The difference of one tensor. Blocks are counted only if both sides have the same type."""

    block_count: int = 0
    changed_count: int = 0
    first_offset: int | None = None
    """The offset of the first differing byte within the tensor."""
    is_single_bit: bool = False
    is_zeroed: list[bool] = field(default_factory=lambda: [True, True])
    """For each side, whether all of its differing bytes are zero."""
    error: WeightError | None = None


def compare_blocks(first: StoredTensor, second: StoredTensor, advance: Callable[[int], None]) -> TensorChange:
    """Compare all blocks of two tensors of equal type and size. The error is measured in the changed blocks."""
    type_name, size = first.tensor.type, first.tensor.size
    ggml_type = BY_NAME.get(type_name)
    block_bytes = ggml_type.block_bytes if ggml_type and size % ggml_type.block_bytes == 0 else 1
    byte_order = first.shard.header.byte_order
    needs_swap = byte_order != second.shard.header.byte_order
    is_remote = first.shard.source.remote or second.shard.source.remote
    chunk_bytes = (_REMOTE_CHUNK_BYTES if is_remote else MIB // 2) // block_bytes * block_bytes
    max_sample_blocks = _SAMPLE_WEIGHT_COUNT // (ggml_type.block_weights if ggml_type else 1)
    samples_per_chunk = max(_MIN_SAMPLE_BLOCKS, max_sample_blocks * chunk_bytes // max(chunk_bytes, size))

    change, samples = TensorChange(block_count=size // block_bytes), [bytearray(), bytearray()]
    for start in range(0, size, chunk_bytes):
        first_chunk, second_chunk = (
            side.shard.source.read(side.start + start, min(chunk_bytes, size - start)) for side in (first, second)
        )
        if needs_swap and not is_quantized(type_name):
            second_chunk = _swap_bytes(second_chunk, block_bytes)
        if first_chunk != second_chunk:
            _accumulate_chunk(change, samples, start, (first_chunk, second_chunk), block_bytes, samples_per_chunk)
        advance(len(first_chunk))
    is_decodable = ggml_type and block_bytes == ggml_type.block_bytes and not (needs_swap and is_quantized(type_name))
    if change.changed_count and is_decodable:
        change.error = _compute_weight_error(
            *(_decode_weights(bytes(sample), type_name, byte_order) for sample in samples)
        )
    return change


def _accumulate_chunk(
    change: TensorChange, samples: list[bytearray], start: int, chunks: Iterable[bytes], block_bytes: int, limit: int
) -> None:
    """Add one chunk's differences to `change`, and about `limit` of its changed blocks to each of `samples`."""
    import numpy as np

    sides = [np.frombuffer(chunk, np.uint8) for chunk in chunks]
    if block_bytes in (1, 2, 4, 8):
        changed_mask = np.not_equal(*(side.view(f"u{block_bytes}") for side in sides))
    else:
        changed_mask = (sides[0] != sides[1]).reshape(-1, block_bytes).any(axis=1)
    count = int(np.count_nonzero(changed_mask))
    # If most blocks differ, listing all their indices would dominate the run time.
    stride = max(1, count // limit) | 1
    indices = np.flatnonzero(changed_mask[::stride]) * stride
    if not indices.size or indices.size > 2 * limit:
        indices = np.flatnonzero(changed_mask)[::stride]
    blocks = [side.reshape(-1, block_bytes).take(indices, axis=0) for side in sides]

    change.is_single_bit = not change.changed_count and count == 1 and np.unpackbits(blocks[0] ^ blocks[1]).sum() == 1
    change.changed_count += count
    if change.first_offset is None or any(change.is_zeroed):
        unequal = sides[0] != sides[1]
        if change.first_offset is None:
            change.first_offset = start + int(unequal.argmax())
        change.is_zeroed = [
            is_zeroed and not (unequal & (side != 0)).any()
            for is_zeroed, side in zip(change.is_zeroed, sides, strict=True)
        ]
    for sample, side_blocks in zip(samples, blocks, strict=True):
        sample += side_blocks.tobytes()


def _swap_bytes(content: bytes, block_bytes: int) -> bytes:
    import numpy as np

    return np.frombuffer(content, f"u{block_bytes}").byteswap().tobytes()


def compare_across_types(first: StoredTensor, second: StoredTensor) -> TensorChange:
    """Measure the error between two tensors of equal shape and different types, on a few sampled windows."""
    sides = [(side, ggml_type) for side in (first, second) if (ggml_type := BY_NAME.get(side.tensor.type))]
    weight_count = math.prod(first.tensor.shape)
    if len(sides) < 2 or any(
        side.tensor.size * ggml_type.block_weights != weight_count * ggml_type.block_bytes for side, ggml_type in sides
    ):
        return TensorChange()
    alignment = math.lcm(*(ggml_type.block_weights for _, ggml_type in sides))
    length, starts = weight_count, [0]
    if weight_count > _SAMPLE_WEIGHT_COUNT:
        length = _SAMPLE_WEIGHT_COUNT // _SAMPLE_WINDOW_COUNT
        unit_count = weight_count // alignment
        starts = [unit_count * index // _SAMPLE_WINDOW_COUNT * alignment for index in range(_SAMPLE_WINDOW_COUNT)]
    values = []
    for side, ggml_type in sides:
        block_weights, block_bytes = ggml_type.block_weights, ggml_type.block_bytes
        offsets = (side.start + start // block_weights * block_bytes for start in starts)
        blocks = b"".join(side.shard.source.read(offset, length // block_weights * block_bytes) for offset in offsets)
        values.append(_decode_weights(blocks, ggml_type.name, side.shard.header.byte_order) if blocks else None)
    return TensorChange(error=_compute_weight_error(*values))


def is_quantized(type_name: str) -> bool:
    """Return whether `type_name` is a block-quantized ggml type."""
    return type_name in BY_NAME and BY_NAME[type_name].block_weights > 1


def estimate_rounding_error(type_name: str) -> float:
    """Return the typical relative error of storing weights as `type_name`. Each additional bit halves it."""
    if not is_quantized(type_name):
        return _FLOAT_ROUNDING_ERRORS.get(type_name, 2.0**-24)
    ggml_type = BY_NAME[type_name]
    return math.exp2(1 - 8 * ggml_type.block_bytes / ggml_type.block_weights)


def _decode_weights(blocks: bytes, type_name: str, byte_order: Literal["little", "big"]) -> Weights | None:
    """Return the weights in `blocks` as float64, or None if the type cannot be decoded."""
    import numpy as np

    order = "<" if byte_order == "little" else ">"
    with np.errstate(all="ignore"):
        if type_name in _NUMPY_DTYPES:
            return np.frombuffer(blocks, order + _NUMPY_DTYPES[type_name]).astype(np.float64)
        if type_name == "BF16":
            return (np.frombuffer(blocks, f"{order}u2").astype(np.uint32) << 16).view("f4").astype(np.float64)
        if not is_quantized(type_name) or byte_order == "big":
            return None

        # The `gguf` package dequantizes with numpy. Compiling ggml's dequantizers would take minutes.
        import gguf

        ggml_type = BY_NAME[type_name]
        try:
            rows = np.frombuffer(blocks, np.uint8).reshape(1, -1)
            return gguf.dequantize(rows, gguf.GGMLQuantizationType(ggml_type.number)).ravel().astype(np.float64)
        except NotImplementedError, ValueError:
            return None


def _compute_weight_error(first: Weights | None, second: Weights | None) -> WeightError | None:
    """Return the error between two arrays, or None if either is None or empty."""
    import numpy as np

    if first is None or second is None or not first.size:
        return None
    with np.errstate(all="ignore"):
        differences = np.abs(first - second)
        squared_norm = max(np.square(first).sum(), np.square(second).sum())
        relative = math.sqrt(np.square(differences).sum() / squared_norm) if squared_norm else 0.0
    if not math.isfinite(relative):
        return WeightError(math.inf, math.inf, first.size)
    return WeightError(relative, float(differences.max()), first.size)
