"""The draw of `--sample`, and the bound that it proves."""

import hashlib
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._verify.quantization.sampling import RowSample


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6), st.integers(0, 99))
def test_full_sample_draws_each_row_once(counts, seed):
    rows = RowSample.create(sum(counts), seed).draw(counts)
    assert rows == [(tensor, row) for tensor, count in enumerate(counts) for row in range(count)]


def test_rows_are_drawn_uniformly():
    draw_counts = Counter(row for seed in range(2000) for row in RowSample.create(2, seed).draw([1, 7, 2]))
    assert len(draw_counts) == 10
    assert all(330 < count < 470 for count in draw_counts.values())


@given(st.integers(2, 10**6))
def test_bound_is_valid_and_tight(size):
    fraction = RowSample.create(size, None).bound_percent / 100
    assert math.pow(1 - fraction, size) <= 0.01 + 1e-12 < math.pow(1 - fraction / 1.11, size)


@pytest.mark.parametrize(
    ("row_count", "size", "seed", "expected_digest"),
    [
        (10, 3, 0, "910c7b0edf0450f9"),
        (21, 5, 1, "2326004569367e3b"),
        (22, 5, 1, "2326004569367e3b"),
        (85, 6, 2, "80220a18324a8eb2"),
        (86, 6, 2, "41e3a0efbd58ec7c"),
        (1201, 400, 7, "fe2a25095ec6a221"),
        (4117, 1000, 3, "bfb689ecd0aac61c"),
        (4118, 1000, 3, "ec98b3a1e3d1ee91"),
        (1048576, 100, 140737488355333, "d9021bdba11dcbc8"),
        (10000000000, 50, 11, "2ef7226d03579624"),
    ],
)
def test_seed_draws_same_rows_as_earlier_releases(row_count, size, seed, expected_digest):
    """The digests are of Python 3.14's `random.sample`, on both sides of its choice of algorithm."""
    rows = [row for _, row in RowSample.create(size, seed).draw([row_count])]
    assert hashlib.sha256(str(rows).encode()).hexdigest()[:16] == expected_digest
