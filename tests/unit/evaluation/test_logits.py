import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from samebits._verify.evaluation.fidelity.logits import compare_logits
from samebits._verify.records.fidelity import FidelityRecord

LOGITS = arrays(np.float32, 12, elements=st.integers(-40, 40).map(lambda number: number / 4))


def make_logits(*probabilities):
    return np.array([*map(math.log, probabilities), *[-math.inf] * 10], np.float32)


def test_kl_divergence_is_of_variant_from_reference():
    position = compare_logits(7, variant=make_logits(0.4, 0.6), reference=make_logits(0.9, 0.1))
    assert position.kld == pytest.approx(0.4 * math.log(0.4 / 0.9) + 0.6 * math.log(0.6 / 0.1), abs=1e-6)
    assert (position.token, position.reference_top1, position.variant_top1) == (7, 0, 1)
    assert position.margin == pytest.approx(math.log(9), abs=1e-6)


@given(LOGITS, LOGITS)
def test_matches_definitions_and_breaks_ties_by_token_id(variant, reference):
    p, q = ([math.exp(x) / sum(map(math.exp, row)) for x in row] for row in (variant, reference))
    variant_top, reference_top = (
        sorted(range(12), key=lambda token, row=row: (-row[token], token))[:8] for row in (p, q)
    )
    position = compare_logits(0, variant, reference)
    assert position.kld == pytest.approx(sum(a * math.log(a / b) for a, b in zip(p, q, strict=True)), abs=1e-6)
    assert position[2:] == (
        reference_top[0],
        variant_top[0],
        reference[reference_top[0]] - reference[variant_top[0]],
        len({*variant_top} & {*reference_top}),
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_rejects_non_finite_logits(value):
    with pytest.raises(ValueError, match="NaN"):
        compare_logits(0, np.array([value, *range(11)], np.float32), make_logits(0.5, 0.5))


def test_margin_q_includes_half_nat_band():
    rows = [(0, 0.1, 5, 5, 0.0, 8), (0, 0.2, 5, 6, 0.5, 7), (0, 0.3, 5, 6, 0.500001, 4), (0, 0.4, 1, 2, 3.0, 1)]
    digests = {"model_sha256": "0" * 64, "reference_sha256": "0" * 64}
    evidence = FidelityRecord(instrument="", context=4, batch=4, positions=rows, **digests)
    assert evidence.compute_metrics() == {
        "positions": 4,
        "mean_kld": 0.25,
        "top1": 0.25,
        "margin_q": 0.5,
        "top8": 20 / 32,
    }


@given(st.integers(0, 1000), st.integers(8, 3000))
def test_top_k_matches_full_sort(seed, vocabulary):
    rows = np.random.default_rng(seed).integers(0, 200, (2, vocabulary)).astype(np.float32)
    variant_top, reference_top = (sorted(range(vocabulary), key=lambda token: -row[token])[:8] for row in rows)
    position = compare_logits(0, *rows)
    assert (position.variant_top1, position.reference_top1) == (variant_top[0], reference_top[0])
    assert position.top8_shared == len(set(variant_top) & set(reference_top))
