import struct

import numpy as np
import pytest
from blake3 import blake3

from samebits._pinned.common.errors import Unavailable
from samebits._reproduce.exact.mode import ExactMode
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.exact.self_test import require_exact_device


def test_words_match_documented_stream():
    assert Blake3Rng(7, "epoch 0").generate_words(3).tolist() == list(
        struct.unpack("<3Q", blake3(b'[7, "epoch 0"]').digest(24))
    )


def test_permutation_depends_on_seed_and_purpose():
    permutations = [Blake3Rng(*key).sample_permutation(50).tolist() for key in ((1, "a"), (2, "a"), (1, "b"))]
    assert len(set(map(tuple, permutations))) == 3 and all(
        sorted(permutation) == list(range(50)) for permutation in permutations
    )


def test_normal_samples_have_expected_moments():
    values = Blake3Rng(0, "normal").sample_normal(200_000).astype(float)
    assert [np.mean(values**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.05)


def test_self_test_rejects_flushed_subnormals():
    import torch

    with ExactMode():
        require_exact_device("cpu")
        torch.set_flush_denormal(True)
        try:
            with pytest.raises(Unavailable, match="--backend"):
                require_exact_device("cpu")
        finally:
            torch.set_flush_denormal(False)
