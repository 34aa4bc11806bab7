"""Softmax, SiLU, and the gradients whose formulas would use fused multiply-add on some processors."""

import torch
from torch import Tensor

from samebits._reproduce.exact.functions import exp, log, sigmoid
from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.exact.sums import sum_rows


def _compute_softmax_terms(x: Tensor, sum_bound: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` minus its row maximum, the exponentials of that, and their float64 row sum."""
    # Adding 0.0 normalizes a maximum of -0 to +0.
    shifted = x - (x.amax(-1, keepdim=True) + 0.0)
    weights, shift = exp(shifted), sum_bound * 3.0
    # The largest weight is 1, so the grid on which their sum is exact is known in advance.
    return shifted, weights, ((weights.to(torch.float64) + shift) - shift).sum(-1, keepdim=True)


@FusedKernel
def softmax(x: Tensor, sum_bound: float) -> Tensor:
    """Return the softmax of each row. `sum_bound` is `compute_sum_bound` of the row length."""
    _, weights, total = _compute_softmax_terms(x, sum_bound)
    return weights * total.reciprocal().to(x.dtype)


@FusedKernel
def log_softmax(x: Tensor, sum_bound: float) -> Tensor:
    """Return the log-softmax of each row."""
    shifted, _, total = _compute_softmax_terms(x, sum_bound)
    return shifted - log(total).to(x.dtype)


@FusedKernel
def softmax_backward(gradient: Tensor, output: Tensor, sum_bound: float) -> Tensor:
    """Return the input gradient of `softmax`, from its `output` and output `gradient`."""
    return output * (gradient - sum_rows(gradient * output, sum_bound).to(output.dtype))


@FusedKernel
def log_softmax_backward(gradient: Tensor, output: Tensor, sum_bound: float) -> Tensor:
    """Return the input gradient of `log_softmax`, from its `output` and output `gradient`."""
    return gradient - exp(output) * sum_rows(gradient, sum_bound).to(output.dtype)


@FusedKernel
def silu(x: Tensor) -> Tensor:
    """Return x * sigmoid(x)."""
    return x / (exp(-x) + 1.0)


@FusedKernel
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """Return the input gradient of `silu`, from its input `x` and output `gradient`."""
    gate = sigmoid(x)
    return gradient * gate * (x * (1.0 - gate) + 1.0)


@FusedKernel
def sigmoid_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Return the input gradient of `sigmoid`, from its `output` and output `gradient`."""
    return gradient * (1.0 - output) * output


@FusedKernel
def tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """Return the input gradient of `tanh`, from its `output` and output `gradient`."""
    return gradient * (1.0 - output * output)
