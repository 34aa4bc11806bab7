"""Classifies a tensor mismatch: a missing imatrix, rounding, the llama.cpp version, other weights, or corruption."""

from collections.abc import Mapping

import numpy as np

from samebits._pinned.runtime.parallel import map_in_threads
from samebits._pinned.toolchain.pins import load_pins
from samebits._verify.formats.ggml_types import GgmlType
from samebits._verify.quantization.builds import QuantizerBuilds
from samebits._verify.quantization.quantizer import GRID_SEARCH_TYPES
from samebits._verify.quantization.stats import ComparisonStats, MismatchCause, MismatchedBlock
from samebits._verify.quantization.tensor_pairs import TensorPair

_TRIAL_COUNT = 24
# A few dozen float32 ULPs, and a thousandth of the smallest step between two BF16 weights.
_RELATIVE_PERTURBATION = 4e-6
QUANTIZER_CHANGES = {
    # llama.cpp pull request 28706 scores the candidate splits of a block from prefix sums.
    "IQ1_M": ("b10355", "b11434")
}
"""For each type whose output has changed, a llama.cpp release from before the change and one from after it."""


def assign_causes(
    stats_by_pair: Mapping[TensorPair, ComparisonStats], builds: QuantizerBuilds, is_imatrix_missing: bool, threads: int
) -> None:
    """Set the `cause` of each tensor that differs."""
    for pair, stats in stats_by_pair.items():
        stats.cause = _infer_cause_from_counts(pair, stats, is_imatrix_missing) if stats.mismatch_count else None
    ambiguous_pairs = [pair for pair, stats in stats_by_pair.items() if stats.mismatch_count and not stats.cause]

    def classify_blocks(pair: TensorPair) -> list[bool]:
        return [_is_rounding(pair.quant_type, block, builds) for block in stats_by_pair[pair].worst_blocks]

    results = map_in_threads(classify_blocks, ambiguous_pairs, threads)
    # Perturbation misses a few blocks that another compiler rounds differently, so the whole file is considered.
    explained_count = sum(map(sum, results))
    is_other_build = 3 * explained_count >= sum(map(len, results))
    for pair, rounding_flags in zip(ambiguous_pairs, results, strict=True):
        stats = stats_by_pair[pair]
        is_near = all(
            is_rounding or block.error_ratio <= 1
            for is_rounding, block in zip(rounding_flags, stats.worst_blocks, strict=True)
        )
        matches_other_tensors = is_other_build and is_near and (any(rounding_flags) or not stats.is_mostly_mismatched)
        stats.cause = MismatchCause.ROUNDING if all(rounding_flags) or matches_other_tensors else MismatchCause.CHANGED


def _infer_cause_from_counts(
    pair: TensorPair, stats: ComparisonStats, is_imatrix_missing: bool
) -> MismatchCause | None:
    """Return the cause of a mismatch if the counts alone determine it, otherwise None."""
    if stats.is_mostly_mismatched and (stats.is_mostly_far or not stats.worst_blocks):
        return MismatchCause.OTHER_WEIGHTS
    used_imatrix = pair.requires_imatrix or (is_imatrix_missing and stats.is_mostly_mismatched)
    if pair.uses_imatrix and used_imatrix and not pair.has_importance:
        return MismatchCause.NEEDS_IMATRIX
    # Each build takes many seconds to initialize its grids, so skip them if every differing block is far.
    skips_other_builds = stats.far_count == stats.mismatch_count and pair.quant_type.name in GRID_SEARCH_TYPES
    return MismatchCause.CHANGED if skips_other_builds or not stats.worst_blocks else None


def _is_rounding(ggml_type: GgmlType, block: MismatchedBlock, builds: QuantizerBuilds) -> bool:
    """Return whether rounding explains `block`.

    Rounding can only flip a tie, and perturbing the weights by a few ULPs flips the same ties.
    """
    changed_bits = block.rebuilt ^ block.published
    flipped_bits = np.zeros_like(changed_bits)
    perturbations = np.random.default_rng(0).uniform(
        1 - _RELATIVE_PERTURBATION, 1 + _RELATIVE_PERTURBATION, (_TRIAL_COUNT, block.weights.size)
    )
    weights = (block.weights * perturbations).astype(np.float32)
    for build in builds.load_clang_builds():
        trials = build.quantize(ggml_type, weights, block.importance).reshape(_TRIAL_COUNT, -1, ggml_type.block_bytes)
        trial_blocks = trials[:, block.block_index]
        flipped_bits |= np.bitwise_or.reduce(trial_blocks ^ block.rebuilt)
        # With many ties, no single trial need flip exactly the same ones. But one corrupt byte may hit a tie by chance.
        is_on_ties = np.count_nonzero(changed_bits) > 1 and not (changed_bits & ~flipped_bits).any()
        if is_on_ties or (trial_blocks == block.published).all(axis=1).any():
            return True
    return False


def matches_version_change(pair: TensorPair, stats: ComparisonStats) -> bool:
    """Return whether the blocks may be another version's output: near the source, and not one corrupt byte.

    They need not lie on rounding ties. With an imatrix that has outliers, half of all blocks can differ.
    """
    if pair.quant_type.name not in QUANTIZER_CHANGES or pair.is_copied:
        return False
    if stats.cause is not MismatchCause.CHANGED:
        return stats.cause is MismatchCause.ROUNDING
    byte_counts = [np.count_nonzero(block.rebuilt != block.published) for block in stats.worst_blocks]
    return not stats.is_mostly_far and any(byte_count > 1 for byte_count in byte_counts)


def describe_version_change(type_name: str, current_pin: str) -> str:
    """Return the change to `type_name`, and the `--llama-cpp` value that selects the other arithmetic."""
    old_version, new_version = QUANTIZER_CHANGES[type_name]
    other_version = old_version if current_pin == new_version else new_version
    option = other_version if other_version in load_pins().llama_cpp else "COMMIT:TREE"
    return (
        f"llama.cpp changed its {type_name} arithmetic between {old_version} and "
        f"{new_version}, and this check used {current_pin}; "
        f"to prove a quant from another version, run again with --llama-cpp {option}"
    )
