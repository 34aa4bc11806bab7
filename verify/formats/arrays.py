"""Memory-maps the float32 tensors of a safetensors file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.local import LocalFile


def read_arrays(path: Path) -> dict[str, NDArray[np.float32]]:
    """Return the F32 tensors of `path` by name, as read-only memory-mapped arrays."""
    with LocalFile(path) as source:
        header = read_header(PrefixBuffer(source), "safetensors")
    with convert_validation_errors(path):
        return {
            tensor.name: np.memmap(path, "<f4", "r", header.data_offset + tensor.offset, tensor.shape)
            for tensor in header.tensors
            if tensor.type == "F32"
        }
