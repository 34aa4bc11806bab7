"""Draws rows that the publisher cannot predict, and states the bound that a matching sample proves."""

import math
import random
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

CONFIDENCE = 0.99
# Short enough to type, and exact as a number in JSON.
_SEED_BITS = 48


@dataclass(frozen=True)
class RowSample:
    """A seeded draw of `size` rows. `is_fresh` says that the seed was generated for this run."""

    size: int
    seed: int
    is_fresh: bool

    @classmethod
    def create(cls, size: int, seed: int | None) -> RowSample:
        """Return a sample of `size` rows, with a random seed if `seed` is None."""
        return cls(size, secrets.randbits(_SEED_BITS) if seed is None else seed, seed is None)

    def draw(self, row_counts: Sequence[int]) -> list[tuple[int, int]]:
        """Return (tensor index, row) pairs, drawn uniformly without replacement."""
        starts = [0, *accumulate(row_counts)]
        rows = sorted(_sample_indices(starts[-1], self.size, self.seed))
        return [(tensor_index := bisect_right(starts, row) - 1, row - starts[tensor_index]) for row in rows]

    @property
    def bound_percent(self) -> float:
        """The percentage of changed rows that a matching sample rules out, rounded up to two significant digits."""
        # All draws miss that many changed rows with probability 1 - CONFIDENCE.
        percent = -100 * math.expm1(math.log(1 - CONFIDENCE) / self.size)
        unit = 10.0 ** (math.floor(math.log10(percent)) - 1)
        return math.ceil(percent / unit) * unit


def _sample_indices(population_size: int, sample_size: int, seed: int) -> Iterable[int]:
    """Return `sample_size` distinct indices below `population_size`.

    They equal those of Python 3.14's `random.sample`, whose algorithm may change between versions. This one depends
    only on the output of MT19937, and must not change: a seed identifies one draw.
    """
    generator = random.Random(seed)

    def draw_below(limit: int) -> int:
        while (value := generator.getrandbits(limit.bit_length())) >= limit:
            pass
        return value

    # Rejection sampling is for a large population, and a partial Fisher-Yates shuffle for a small one.
    if population_size > 21 + (4 ** math.ceil(math.log(3 * sample_size, 4)) if sample_size > 5 else 0):
        indices: set[int] = set()
        while len(indices) < sample_size:
            indices.add(draw_below(population_size))
        return indices
    pool = list(range(population_size))
    for end in range(population_size, population_size - sample_size, -1):
        index = draw_below(end)
        pool[index], pool[end - 1] = pool[end - 1], pool[index]
    return pool[population_size - sample_size :]
