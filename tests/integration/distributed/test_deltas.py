import tests.support.pinned_torch  # noqa: F401 - isort: skip

import numpy as np
import pytest
import torch

from samebits._reproduce.training.distributed.deltas import RoundResult, apply_outer_step, compute_delta


def encode_delta(values):
    return {"w": torch.as_tensor(values).bfloat16().view(torch.int16).numpy()}


def test_outer_step_matches_torch_nesterov_on_token_weighted_mean():
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(50, generator=generator).double()
    optimizer = torch.optim.SGD([expected], lr=0.7, momentum=0.9, nesterov=True, foreach=False)
    weights, momentum = {"w": expected.float().numpy()}, {"w": np.zeros(50, np.float32)}
    for _ in range(4):
        first, second = torch.randn(2, 50, generator=generator).bfloat16().double()
        results = [RoundResult(1, 300, 0, 1, encode_delta(first)), RoundResult(1, 100, 0, 1, encode_delta(second))]
        weights, momentum = apply_outer_step(weights, momentum, results, 0.7, 0.9)
        expected.grad = -(0.75 * first + 0.25 * second)
        optimizer.step()
    assert weights["w"] == pytest.approx(expected.numpy(), abs=2e-6)


def test_rounding_residual_carries_into_later_deltas():
    before, after = {"w": np.zeros(1, np.float32)}, {"w": torch.tensor([1 + 2**-9])}
    residuals = {"w": torch.zeros(1)}
    deltas = [
        torch.from_numpy(compute_delta(after, before, residuals)["w"]).view(torch.bfloat16).item() for _ in range(4)
    ]
    # Near 1 the bfloat16 spacing is 2**-7, and ties round to even.
    assert deltas == [1, 1, 1 + 2**-7, 1]
    assert residuals["w"].item() == 0


@pytest.mark.parametrize(("value", "finite"), [(3e38, True), (-np.inf, False), (np.nan, False)])
def test_single_non_finite_value_makes_delta_non_finite(value, finite):
    assert RoundResult(1, 1, 0.5, 1, encode_delta([0.0, value])).is_finite is finite
