"""Requantizes rows of the source and compares them with the quant's, trying other builds on a mismatch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.formats.ggml_types import GgmlType
from samebits._verify.quantization.builds import QuantizerBuilds
from samebits._verify.quantization.quantizer import (
    FLOAT_TYPES,
    GRID_SEARCH_TYPES,
    ROW_DEPENDENT_TYPES,
    Bytes,
    Floats,
    Quantizer,
)
from samebits._verify.quantization.stats import MAX_WORST_BLOCKS, ComparisonStats, MismatchedBlock
from samebits._verify.quantization.tensor_pairs import RowBatch, TensorPair

_PROBE_ROW_COUNT, _WITNESS_ROW_COUNT = 3, 16
# Above this, the sums of powers in a grid search overflow. Real weights are far smaller.
_MAX_WEIGHT = 1e6
# Another build or imatrix gives about the same error. Unrelated weights exceed this factor in every type.
_FAR_ERROR_FACTOR = 2.0


class QuantizedRows(NamedTuple):
    """Rows of source weights, with the bytes that the quant stores for them."""

    ggml_type: GgmlType
    weights: Floats
    importance: Floats | None
    published: Bytes

    def select(self, indices: NDArray[np.intp]) -> QuantizedRows:
        """Return the rows at `indices`."""
        return self._replace(weights=self.weights[indices], published=self.published[indices])

    def quantize_with(self, build: Quantizer) -> Bytes:
        """Return the output of `build` for these rows."""
        return build.quantize(self.ggml_type, self.weights, self.importance)

    def find_mismatches(self, rebuilt: Bytes) -> NDArray[np.bool_]:
        """Return a mask, by row and block, of where `rebuilt` differs from the published bytes."""
        return np.asarray((rebuilt != self.published).reshape(len(rebuilt), -1, self.ggml_type.block_bytes).any(axis=2))


class RowComparator:
    """Compares rows, and tracks which quantizer builds reproduce them."""

    def __init__(self, builds: QuantizerBuilds) -> None:
        self.builds = builds
        self._preferred_builds: dict[GgmlType, Quantizer] = {}
        """For each type, the last build that matched where another did not. It is tried first."""
        self._witnesses: dict[tuple[GgmlType, Quantizer], QuantizedRows] = {}
        """For each type and build, a few rows that it reproduced. They identify a build that reproduces all."""

    def compare(self, pair: TensorPair, spans: Iterable[range]) -> ComparisonStats:
        """Compare the rows of `pair` in `spans`."""
        return sum((self._compare_batch(pair, batch) for rows in spans for batch in pair.read(rows)), ComparisonStats())

    def find_matching_builds(self) -> list[Quantizer]:
        """Return a small set of builds that reproduces all witness rows.

        Builds agree on most rows, so several may have matched rows that a single one reproduces.
        """
        witnesses = list(self._witnesses.values())
        matches_by_build = {
            build: {
                index
                for index, rows in enumerate(witnesses)
                if np.array_equal(rows.quantize_with(build), rows.published)
            }
            for build in self.builds.get_loaded()
        }
        selected_builds, uncovered = [], set(range(len(witnesses)))
        while uncovered:
            selected_builds.append(max(matches_by_build, key=lambda build: len(matches_by_build[build] & uncovered)))
            uncovered -= matches_by_build.pop(selected_builds[-1])
        return selected_builds or [self.builds.pinned]

    def _compare_batch(self, pair: TensorPair, batch: RowBatch) -> ComparisonStats:
        stats = ComparisonStats(row_count=len(batch.quant), block_count=batch.quant.size // pair.quant_type.block_bytes)
        weights = np.empty(0, np.float32) if pair.is_copied else self._read_weights(pair, batch)
        rows = QuantizedRows(pair.quant_type, weights, pair.get_importance(batch.first_row), batch.quant)
        build = self._preferred_builds.get(pair.quant_type, self.builds.pinned)
        rebuilt = batch.source if pair.is_copied else rows.quantize_with(build)
        if np.array_equal(rebuilt, batch.quant):
            key = pair.quant_type, build
            if not (pair.is_copied or pair.quant_type.name in GRID_SEARCH_TYPES or key in self._witnesses):
                self._witnesses[key] = rows.select(np.arange(min(len(rebuilt), _WITNESS_ROW_COUNT)))
            return stats
        # Copies and float types involve no search and no rounded products, so they have one correct result.
        if not pair.is_copied and pair.quant_type.name not in FLOAT_TYPES:
            self._analyze_mismatch(pair, rows, rebuilt, batch.first_row, stats)
        mismatch_mask = rows.find_mismatches(rebuilt)
        stats.mismatch_count = int(mismatch_mask.sum())
        if stats.mismatch_count:
            stats.first_mismatch_row = batch.first_row + int(mismatch_mask.any(axis=1).argmax())
        return stats

    def _analyze_mismatch(
        self, pair: TensorPair, rows: QuantizedRows, rebuilt: Bytes, first_row: int, stats: ComparisonStats
    ) -> None:
        """Update `rebuilt` with the output of other builds, and record the blocks that still differ in `stats`."""
        mismatch_mask = rows.find_mismatches(rebuilt)
        error_ratios = _compute_error_ratios(rows, rebuilt, self.builds.pinned)
        nonzero_mask = rows.weights.reshape(*mismatch_mask.shape, -1).any(axis=2)
        stats.zero_block_count = int((~nonzero_mask & ~mismatch_mask).sum())
        stats.mismatch_count = int(mismatch_mask.sum())
        # Each build takes many seconds to initialize its grids, and none compensates for a missing imatrix.
        is_unexplainable = not (mismatch_mask & (error_ratios <= 1)).any() or (
            stats.is_mostly_mismatched and not pair.has_importance
        )
        if not (is_unexplainable and pair.quant_type.name in GRID_SEARCH_TYPES):
            self._try_other_builds(rows, rebuilt)
            # llama-quantize can exclude tensors from the imatrix.
            if stats.is_mostly_mismatched and pair.has_importance and not pair.requires_imatrix:
                stats.is_unweighted = self._try_other_builds(rows._replace(importance=None), rebuilt)
        error_ratios = np.where(rows.find_mismatches(rebuilt), error_ratios, -1)
        stats.far_count = int((error_ratios > 1).sum())
        stats.worst_blocks = _find_worst_blocks(rows, rebuilt, error_ratios, first_row)

    def _read_weights(self, pair: TensorPair, batch: RowBatch) -> Floats:
        weights = self.builds.pinned.dequantize(pair.source_type, batch.source)
        if pair.quant_type.name in GRID_SEARCH_TYPES and not abs(weights).max() < _MAX_WEIGHT:
            raise SamebitsError(
                f"{pair.source.shard.source.name}: tensor {pair.name} contains NaN, infinity or a value over "
                f"{_MAX_WEIGHT:g}, which cannot be quantized to {pair.quant_type.name}"
            )
        return weights

    def _try_other_builds(self, rows: QuantizedRows, rebuilt: Bytes) -> bool:
        """Update `rebuilt` with the rows that other builds reproduce. Return whether any build matched."""
        has_match = False
        for build in self.builds.load_candidates():
            if (matched_rows := _requantize_rows(rows, rebuilt, build)) is not None:
                self._witnesses[rows.ggml_type, build] = matched_rows
                self._preferred_builds[rows.ggml_type] = build
                has_match = True
        return has_match


def _requantize_rows(rows: QuantizedRows, rebuilt: Bytes, build: Quantizer) -> QuantizedRows | None:
    """Update the differing rows of `rebuilt` with the output of `build`, if it reproduces a probe row.

    Return the probe rows that it reproduces, or None.
    """
    mismatch_counts = rows.find_mismatches(rebuilt).sum(axis=1)
    differing_indices = np.flatnonzero(mismatch_counts)
    if not differing_indices.size:
        return None
    probe = rows.select(differing_indices[:_PROBE_ROW_COUNT])
    matched_indices = np.flatnonzero(~probe.find_mismatches(probe.quantize_with(build)).any(axis=1))
    if not matched_indices.size:
        return None
    differing_rows = rows.select(differing_indices)
    requantized = differing_rows.quantize_with(build)
    is_closer = differing_rows.find_mismatches(requantized).sum(axis=1) < mismatch_counts[differing_indices]
    rebuilt[differing_indices[is_closer]] = requantized[is_closer]
    return probe.select(matched_indices)


def _compute_error_ratios(rows: QuantizedRows, rebuilt: Bytes, build: Quantizer) -> Floats:
    """Return each published block's error, divided by the largest error that quantization explains."""
    block_shape = (len(rebuilt), -1, rows.ggml_type.block_weights)
    # The quantizer tolerates more error in columns of low importance.
    importance = 1 if rows.importance is None else rows.importance

    def compute_block_norms(values: Floats) -> Floats:
        return np.asarray(np.sqrt((importance * np.square(values)).reshape(block_shape).sum(axis=2)))

    with np.errstate(all="ignore"):
        rebuilt_error, published_error = (
            compute_block_norms(build.dequantize(rows.ggml_type, packed) - rows.weights)
            for packed in (rebuilt, rows.published)
        )
        # Weights that were trained on a grid can fit exactly, and a flipped tie then costs the typical error.
        bits_per_weight = 8 * rows.ggml_type.block_bytes / rows.ggml_type.block_weights
        typical_error = compute_block_norms(rows.weights) * 2**-bits_per_weight
        error_ratios = published_error / (_FAR_ERROR_FACTOR * np.maximum(rebuilt_error, typical_error))
    return np.where(published_error == 0, 0, np.nan_to_num(error_ratios, nan=np.inf))


def _find_worst_blocks(
    rows: QuantizedRows, rebuilt: Bytes, error_ratios: Floats, first_row: int
) -> list[MismatchedBlock]:
    """Return the mismatched blocks with the largest error. `error_ratios` is negative for matching blocks."""
    blocks, ggml_type = [], rows.ggml_type
    is_row_dependent = rows.importance is not None and ggml_type.name in ROW_DEPENDENT_TYPES
    for index in np.argsort(-error_ratios, axis=None, kind="stable")[:MAX_WORST_BLOCKS]:
        row, block = divmod(int(index), error_ratios.shape[1])
        if error_ratios[row, block] >= 0:
            columns = slice(None) if is_row_dependent else _get_block_slice(block, ggml_type.block_weights)
            byte_slice = _get_block_slice(block, ggml_type.block_bytes)
            mismatched_block = MismatchedBlock(
                row=first_row + row,
                error_ratio=float(error_ratios[row, block]),
                weights=rows.weights[row, columns].copy(),
                importance=None if rows.importance is None else rows.importance[columns],
                block_index=block if is_row_dependent else 0,
                rebuilt=rebuilt[row, byte_slice].copy(),
                published=rows.published[row, byte_slice].copy(),
            )
            blocks.append(mismatched_block)
    return blocks


def _get_block_slice(block: int, length: int) -> slice:
    return slice(block * length, (block + 1) * length)
