"""Statistics from comparing rows of one tensor."""

import sys
from dataclasses import dataclass, field
from enum import Enum, auto

from samebits._verify.quantization.quantizer import Bytes, Floats

MAX_WORST_BLOCKS = 3


class MismatchCause(Enum):
    """Why a tensor differs from the quantization of its source."""

    NEEDS_IMATRIX = auto()
    ROUNDING = auto()
    LLAMA_CPP_VERSION = auto()
    """Near the source, in a type whose arithmetic differs between llama.cpp versions."""
    OTHER_WEIGHTS = auto()
    CHANGED = auto()
    """Near the source, or only in a few blocks, and not explained by rounding."""


@dataclass(frozen=True)
class MismatchedBlock:
    """A block that no build reproduces, with the inputs needed to requantize it."""

    row: int
    error_ratio: float
    """Its error relative to the largest that quantization explains. Above 1, it is far from the source."""
    weights: Floats
    importance: Floats | None
    block_index: int
    """Its index among the blocks of `weights`."""
    rebuilt: Bytes
    published: Bytes


@dataclass
class ComparisonStats:
    """The result of comparing some rows of one tensor."""

    row_count: int = 0
    block_count: int = 0
    zero_block_count: int = 0
    """All-zero blocks, which match with any imatrix. They are counted only in batches that differ."""
    mismatch_count: int = 0
    far_count: int = 0
    """Mismatched blocks whose error is larger than quantization explains."""
    first_mismatch_row: int = sys.maxsize
    worst_blocks: list[MismatchedBlock] = field(default_factory=list)
    is_unweighted: bool = False
    """Whether some rows match only without the imatrix."""
    cause: MismatchCause | None = None
    """Set by `assign_causes` if any block differs."""

    @property
    def is_mostly_mismatched(self) -> bool:
        return 2 * self.mismatch_count > self.block_count - self.zero_block_count

    @property
    def is_mostly_far(self) -> bool:
        return 2 * self.far_count > self.mismatch_count

    def __add__(self, other: ComparisonStats) -> ComparisonStats:
        """Combine the statistics of two row ranges of one tensor. The result has no `cause`."""
        blocks = sorted(self.worst_blocks + other.worst_blocks, key=lambda block: (-block.error_ratio, block.row))
        return ComparisonStats(
            row_count=self.row_count + other.row_count,
            block_count=self.block_count + other.block_count,
            zero_block_count=self.zero_block_count + other.zero_block_count,
            mismatch_count=self.mismatch_count + other.mismatch_count,
            far_count=self.far_count + other.far_count,
            first_mismatch_row=min(self.first_mismatch_row, other.first_mismatch_row),
            worst_blocks=blocks[:MAX_WORST_BLOCKS],
            is_unweighted=self.is_unweighted or other.is_unweighted,
        )
