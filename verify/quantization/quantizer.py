"""One build of ggml's quantizer, called through ctypes. Calls release the GIL, so threads use all cores."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from samebits._pinned.common.errors import Unavailable
from samebits._verify.formats.ggml_types import GgmlType

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

FLOAT_TYPES = frozenset({"F32", "F16", "BF16"})
IMATRIX_REQUIRED_TYPES = frozenset({"IQ1_S", "IQ2_XXS", "IQ2_XS"})
GRID_SEARCH_TYPES = IMATRIX_REQUIRED_TYPES | {"IQ1_M", "IQ2_S", "IQ3_XXS", "IQ3_S"}
"""ggml aborts the process if the grid search meets a non-finite value."""
ROW_DEPENDENT_TYPES = frozenset({"Q4_0", "Q4_1", "Q5_0", "Q5_1"})
"""With an imatrix, a block of these depends on the rest of its row. No other block does."""
IMATRIX_TYPES = GRID_SEARCH_TYPES | ROW_DEPENDENT_TYPES | {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"}
_FLOAT_CONVERTERS = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}


class Quantizer:
    """A loaded quantizer library. `description` says how it was compiled."""

    def __init__(self, description: str, library: Path) -> None:
        self.description = description
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise Unavailable(f"cannot load the quantizer library: {error}") from None
        self._quantize_chunk = self._library.ggml_quantize_chunk
        self._quantize_chunk.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
        self._quantize_chunk.restype = c_size_t

    def can_write(self, ggml_type: GgmlType) -> bool:
        """Return whether this build can quantize to `ggml_type`."""
        return ggml_type.name in FLOAT_TYPES or hasattr(self._library, f"quantize_{_get_c_name(ggml_type)}")

    def can_read(self, ggml_type: GgmlType) -> bool:
        """Return whether this build can dequantize `ggml_type`."""
        return ggml_type.name in FLOAT_TYPES or hasattr(self._library, f"dequantize_row_{_get_c_name(ggml_type)}")

    def quantize(self, ggml_type: GgmlType, rows: Floats, importance: Floats | None) -> Bytes:
        """Return a row of bytes for each row of weights. `importance` has one value per column."""
        row_count, width = rows.shape
        assert rows.flags.c_contiguous and (importance is None or importance.shape == (width,))
        packed = np.zeros((row_count, width // ggml_type.block_weights * ggml_type.block_bytes), np.uint8)
        importance_pointer = None if importance is None else importance.ctypes.data
        self._quantize_chunk(
            ggml_type.number, rows.ctypes.data, packed.ctypes.data, 0, row_count, width, importance_pointer
        )
        return packed

    def dequantize(self, ggml_type: GgmlType, packed: Bytes) -> Floats:
        """Return a row of weights for each row of bytes. ggml is several times faster at this than numpy."""
        assert packed.flags.c_contiguous
        if ggml_type.name == "F32":
            return packed.view(np.float32)
        row_count, row_size = packed.shape
        rows = np.empty((row_count, row_size // ggml_type.block_bytes * ggml_type.block_weights), np.float32)
        convert = getattr(
            self._library, _FLOAT_CONVERTERS.get(ggml_type.name) or f"dequantize_row_{_get_c_name(ggml_type)}"
        )
        convert(c_void_p(packed.ctypes.data), c_void_p(rows.ctypes.data), c_int64(rows.size))
        return rows


def _get_c_name(ggml_type: GgmlType) -> str:
    return ggml_type.name.lower().replace("_k", "_K")
