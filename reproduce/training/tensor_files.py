"""Read and write safetensors one tensor at a time, so that a model need not fit in memory."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits._pinned.common.atomic import open_atomic_file
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact.functions import to_bfloat16
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.local import LocalFile

TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TensorGetter = Callable[[str], Tensor | Iterator[Tensor]]
"""Maps a tensor's name to its values, whole or in chunks of rows."""
_VALUES_PER_CHUNK = 1 << 24


class TensorSpec(NamedTuple):
    """A tensor's safetensors dtype and shape."""

    type: str
    shape: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * int(TYPES[self.type].itemsize)


class TensorFiles:
    """The tensors of several safetensors files, by name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.specs: dict[str, TensorSpec] = {}
        self.metadata: dict[str, Any] = {}
        self._locations: dict[str, tuple[Path, int, int]] = {}
        for path in paths:
            with LocalFile(path) as source:
                header = read_header(PrefixBuffer(source), "safetensors")
                if truncation := header.describe_truncation(source.size):
                    raise SamebitsError(f"{path.name}: {truncation}")
            self.metadata |= {field.key: field.value for field in header.fields}
            for entry in header.tensors:
                if entry.name in self.specs:
                    raise SamebitsError(f"{path.name}: {entry.name} is also in {self._locations[entry.name][0].name}")
                self.specs[entry.name] = TensorSpec(entry.type, entry.shape)
                self._locations[entry.name] = path, header.data_offset + entry.offset, entry.size

    def read_raw(self, name: str, rows: Any = slice(None)) -> Tensor:
        """Read only `rows` of the tensor, in its stored dtype."""
        spec, (path, offset, size) = self.specs[name], self._locations[name]
        if spec.type not in TYPES or spec.byte_count != size or not size:
            raise SamebitsError(f"{path.name}: {name} is not a valid {'/'.join(TYPES)} tensor of shape {spec.shape}")
        mapped = np.memmap(path, f"<i{TYPES[spec.type].itemsize}", "r", offset, spec.shape)
        return torch.from_numpy(np.array(mapped[rows])).view(TYPES[spec.type])

    def read_float32(self, name: str, rows: Any = slice(None)) -> Tensor:
        return self.read_raw(name, rows).float()

    def iter_chunks(self, name: str, rows: Sequence[int] | None = None) -> Iterator[Tensor]:
        """Yield `rows` (default: all) in chunks, because an embedding can be larger than a block."""
        count, *row_shape = self.specs[name].shape or (1,)
        chunk_size = max(1, _VALUES_PER_CHUNK // max(1, math.prod(row_shape)))
        for start in range(0, len(rows) if rows else count, chunk_size):
            chunk = slice(start, start + chunk_size)
            yield self.read_raw(name, rows[chunk] if rows else chunk)


def get_tensor_specs(tensors: Mapping[str, Tensor]) -> dict[str, TensorSpec]:
    """Return the specs of float32 or bfloat16 `tensors`."""
    return {
        name: TensorSpec("F32" if tensor.dtype == torch.float32 else "BF16", tuple(tensor.shape))
        for name, tensor in tensors.items()
    }


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    return memoryview(tensor.detach().cpu().contiguous().view(torch.uint8).numpy()).cast("B")


def write_tensors(
    path: Path, specs: Mapping[str, TensorSpec], get_tensor: TensorGetter, metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file in the order of `specs`. The library's writer needs all tensors in memory, and
    its metadata order varies.
    """
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, spec in specs.items():
        entries[name] = {"dtype": spec.type, "shape": spec.shape, "data_offsets": [end, end := end + spec.byte_count]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with open_atomic_file(path) as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for name, spec in specs.items():
            chunks = [values] if isinstance(values := get_tensor(name), Tensor) else values
            written = sum(stream.write(get_tensor_bytes(_cast_tensor(chunk, spec.type))) for chunk in chunks)
            assert written == spec.byte_count, name


def _cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == TYPES[dtype]:
        return tensor
    return to_bfloat16(tensor.float()) if dtype == "BF16" else tensor.to(TYPES[dtype])
