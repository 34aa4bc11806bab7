"""Sums and matrix products in which every partial sum is exact, so that the summation order is irrelevant."""

from functools import reduce

import torch
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact.jit.kernel import FusedKernel

# With more terms, the error of the sum of squares that selects a grid could exceed `_HEADROOM`.
MAX_DOT_PRODUCT_LENGTH = 1 << 22
_HEADROOM = 1.01
_EXPONENT_BITS = 0x7FF << 52
# A large matrix is rounded one tile at a time, so that it is never fully materialized in float64.
_TILE_ELEMENTS = 1 << 21
# With one grid for a whole vocabulary, the gradients of unlikely tokens would all round to zero.
_SEGMENT_LENGTH = 2048


def compute_sum_bound(count: int) -> float:
    """Return the power of two that bounds a sum of `count` values, as a multiple of the largest."""
    return float(1 << max(1, (count - 1).bit_length()))


def _round_by_shift(x: Tensor, shift: Tensor) -> Tensor:
    """Round `x` to a multiple of the ULP of `shift`."""
    return (x + shift) - shift


def _sum_on_grid(x: Tensor, maximum: Tensor, sum_bound: float) -> Tensor:
    power = (maximum.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return _round_by_shift(x, power * (sum_bound * 3.0)).sum(-1, keepdim=True)


def sum_rows(x: Tensor, sum_bound: float) -> Tensor:
    """Sum rows in float64, inside a kernel. Each value keeps 52 - log2(sum_bound) bits of the largest."""
    return _sum_on_grid(x.to(torch.float64), x.abs().amax(-1, keepdim=True).to(torch.float64), sum_bound)


def _sum_row_squares(x: Tensor, sum_bound: float) -> Tensor:
    x64, maximum = x.to(torch.float64), x.abs().amax(-1, keepdim=True).to(torch.float64)
    return _sum_on_grid(x64 * x64, maximum * maximum, sum_bound)


def round_rows_to_grid(x: Tensor, sum_bound: float) -> Tensor:
    """Round each row, in float64, to the finest power-of-two grid on which its squared norm is under 2^53 units.

    By Cauchy-Schwarz, any partial dot product of two such rows is then an integer under 2^53 units.
    """
    exponent = ((_sum_row_squares(x, sum_bound) * _HEADROOM).view(torch.int64) >> 52) - 1023
    shift = ((((exponent - 51) >> 1) + (52 + 1023)) << 52).view(torch.float64) * 1.5
    return _round_by_shift(x.to(torch.float64), shift)


_sum_kernel, _squares_kernel, _grid_kernel = map(FusedKernel, (sum_rows, _sum_row_squares, round_rows_to_grid))


def compute_sum(x: Tensor, dim: int) -> Tensor:
    """Return the sum along `dim` in float64, keeping the dimension."""
    return _sum_kernel(x, compute_sum_bound(x.shape[dim]), dim=dim)


def compute_sum_of_squares(x: Tensor, dim: int) -> Tensor:
    """Return the sum of squares along `dim` in float64, keeping the dimension."""
    return _squares_kernel(x, compute_sum_bound(x.shape[dim]), dim=dim)


def round_to_grid(x: Tensor, dim: int) -> Tensor:
    """Round `x` to the float64 grid on which dot products along `dim` are exact."""
    if x.shape[dim] > MAX_DOT_PRODUCT_LENGTH:
        raise SamebitsError(f"exact dot products are limited to {MAX_DOT_PRODUCT_LENGTH:,} terms, got {x.shape[dim]:,}")
    return _grid_kernel(x, compute_sum_bound(x.shape[dim]), dim=dim)


@FusedKernel
def to_float32(x: Tensor) -> Tensor:
    """Convert to float32. Adding zero normalizes -0, which only some summation orders produce, to +0."""
    return (x + 0.0).to(torch.float32)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Multiply float32 matrices or batches of them. Each segment is exact, and segments are added in order."""
    segments = [round_to_grid(segment, -1) for segment in left.split(_SEGMENT_LENGTH, -1)]

    def multiply_tile(tile: Tensor) -> Tensor:
        parts = (
            rows @ round_to_grid(columns, -2)
            for rows, columns in zip(segments, tile.split(_SEGMENT_LENGTH, -2), strict=True)
        )
        return to_float32(reduce(Tensor.add_, parts))

    tiles = right.split(_TILE_ELEMENTS // min(_SEGMENT_LENGTH, right.shape[-2] or 1), -1)
    return torch.cat([multiply_tile(tile) for tile in tiles], -1) if len(tiles) > 1 else multiply_tile(right)
