"""The torch operators that are already exact, and exact replacements for the others."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact import activations, functions
from samebits._reproduce.exact.sums import compute_sum, compute_sum_bound, multiply_matrices, round_to_grid

aten = torch.ops.aten


class InexactOperationError(SamebitsError):
    """An operation whose result could differ between machines was called in ExactMode."""

    def __init__(self, operation: object) -> None:
        super().__init__(f'{operation} has no exact implementation; set arithmetic = "native" in the step to use it')


def _lookup_operators(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


DATA_MOVEMENT_OPERATORS = _lookup_operators("""
    _local_scalar_dense _unsafe_view alias all any as_strided bitwise_and bitwise_not bitwise_or cat clone
    constant_pad_nd detach embedding empty empty_like empty_strided eq equal expand fill_ flip full
    full_like gather ge gt index index_select isinf isnan le lift_fresh logical_and logical_not logical_or
    lt masked_fill masked_fill_ ne new_empty new_empty_strided new_full new_ones new_zeros nonzero ones
    ones_like permute repeat scalar_tensor select select_backward slice slice_backward split
    split_with_sizes squeeze stack t transpose tril triu unbind unsqueeze view where zero_ zeros zeros_like
    _to_copy copy_
""")
SINGLE_ROUNDING_OPERATORS = _lookup_operators("abs argmax mul mul_ neg nll_loss_backward reciprocal")
"""Exact in float32 and float64. `argmax` returns the first of equal values."""
INTEGER_OPERATORS = _lookup_operators("""
    add add_ amax amin arange clamp cumsum floor_divide max maximum min minimum remainder rsub sub sub_ sum
""")
"""Exact if no operand or result is a float."""


def _require_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call_checked(*tensors: Tensor) -> Tensor:
        if any(tensor.dtype != torch.float32 for tensor in tensors):
            raise InexactOperationError(f"a matrix product or square root in {tensors[0].dtype}")
        return function(*tensors)

    return call_checked


def _apply_factor(value: Any, factor: float) -> Any:
    return value if factor == 1 else value * factor


def _make_divisor(x: Tensor, divisor: Any) -> Tensor:
    """Return `divisor` as a tensor on the device of `x`: for a scalar, CUDA multiplies by the reciprocal."""
    if isinstance(divisor, Tensor):
        return divisor.to(x.device)
    return torch.full((), divisor, dtype=torch.result_type(x, float(divisor)), device=x.device)


def _compute_sum(
    x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None, *, mean: bool = False
) -> Tensor:
    dims = sorted(dim % x.dim() for dim in dims or range(x.dim())) if x.dim() else []
    result = x.to(dtype or x.dtype)
    for dim in reversed(dims):
        result = compute_sum(result, dim) if result.numel() else result.sum(dim, keepdim=True)
    if mean:
        result = result / _make_divisor(result, math.prod(x.shape[dim] for dim in dims))
    return (result if keepdim else result.squeeze(dims)).to(dtype or x.dtype)


_compute_mean = partial(_compute_sum, mean=True)
_sqrt, _matmul = _require_float32(functions.sqrt), _require_float32(multiply_matrices)


def _compute_power(x: Tensor, exponent: float) -> Tensor:
    """Compute `x ** exponent`, by multiplication for the integer and half exponents that norms use."""
    if (2 * exponent) % 1 or abs(exponent) > 4:
        return _compute_general_power(x, torch.full_like(x, exponent, dtype=torch.float64))
    factors = [x] * int(abs(exponent)) + ([_sqrt(x)] if exponent % 1 else [])
    if not factors:
        return torch.ones_like(x)
    result = math.prod(factors[1:], start=factors[0])
    return result.reciprocal() if exponent < 0 else result.clone() if result is x else result


def _compute_general_power(base: Tensor, exponent: Tensor) -> Tensor:
    if (base <= 0).any():
        raise InexactOperationError("aten.pow with a general exponent and a non-positive base")
    return functions.power(*torch.broadcast_tensors(base, exponent))


def _compute_scalar_power(base: float, exponent: Tensor) -> Tensor:
    bases = torch.full_like(exponent, base, dtype=torch.float64)
    return _compute_general_power(bases, exponent).to(torch.result_type(exponent, base))


def _wrap_row_function(function: Callable[..., Tensor], tensor_count: int) -> Callable[..., Tensor]:
    def call_along_dim(*arguments: Any) -> Tensor:
        dim = arguments[tensor_count]
        return function(*arguments[:tensor_count], compute_sum_bound(arguments[0].shape[dim]), dim=dim)

    return call_along_dim


def _compute_embedding_gradient(
    gradient: Tensor, tokens: Tensor, row_count: int, padding_index: int, scale_by_frequency: bool
) -> Tensor:
    """Multiply the one-hot tokens with `gradient`. On the gradient's grid, the summation order is irrelevant."""
    if scale_by_frequency:
        raise InexactOperationError("an embedding with scale_grad_by_freq")
    unique_tokens, indices = tokens.flatten().unique(return_inverse=True)
    values = round_to_grid(gradient.reshape(len(indices), -1), 0)
    sums = values.new_zeros(len(unique_tokens), values.shape[1]).index_add_(0, indices, values)
    sums[unique_tokens == padding_index] = 0
    return gradient.new_zeros(row_count, values.shape[1]).index_copy_(0, unique_tokens, sums.to(gradient.dtype))


def _compute_top_k(x: Tensor, count: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    """Compute `topk`, breaking ties toward the lower index."""
    values, indices = x.topk(min(count + 1, x.shape[dim]), dim, largest)
    if values.shape[dim] > count and (tied := values.select(dim, count) == values.select(dim, count - 1)).any():
        sorted_indices = x.movedim(dim, -1)[tied].sort(descending=largest, stable=True).indices
        indices.movedim(dim, -1)[tied] = sorted_indices[..., : count + 1]
    indices = indices.narrow(dim, 0, count).sort(dim).values
    values, order = x.gather(dim, indices).sort(dim=dim, descending=largest, stable=True)
    return values, indices.gather(dim, order)


def _scatter_unique(target: Tensor, dim: int, indices: Tensor, source: Any) -> Tensor:
    if isinstance(source, Tensor) and (indices.sort(dim).values.diff(dim=dim) == 0).any():
        raise InexactOperationError("aten.scatter_ with duplicate indices")
    return target.scatter_(dim, indices, source)


def _put_unique(target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    is_mask = all(index is None or index.dtype == torch.bool for index in indices)
    if accumulate or not (is_mask or values.numel() == 1):
        raise InexactOperationError("aten.index_put_ with accumulation or possibly duplicate indices")
    return aten.index_put_(target, indices, values)


def _clamp_values(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x.clamp(min, max) + 0.0


def _compute_nll_loss(x: Tensor, labels: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if weight is not None or x.dim() != 2:
        raise InexactOperationError("nll_loss with class weights or a 1-D input")
    is_counted = labels != ignore_index
    losses = (-x.gather(1, labels.where(is_counted, 0)[:, None])[:, 0]).where(is_counted, 0.0)
    count = is_counted.sum().to(x.dtype)
    return losses if reduction == 0 else _compute_sum(losses) / count if reduction == 1 else _compute_sum(losses), count


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    # With a factor, these are one fused multiply-add on some processors and two instructions on others.
    aten.add.Tensor: lambda x, y, alpha=1: x + _apply_factor(y, alpha),
    aten.add.Scalar: lambda x, y, alpha=1: x + _apply_factor(y, alpha),
    aten.add_.Tensor: lambda x, y, alpha=1: x.add_(_apply_factor(y, alpha)),
    aten.sub.Tensor: lambda x, y, alpha=1: x - _apply_factor(y, alpha),
    aten.rsub.Scalar: lambda x, y, alpha=1: y - _apply_factor(x, alpha),
    aten.lerp_.Scalar: lambda x, end, weight: x.add_((end - x) * weight),
    aten.addcmul_.default: lambda x, y, z, value=1: x.add_(_apply_factor(y * z, value)),
    aten.addcdiv_.default: lambda x, y, z, value=1: x.add_(_apply_factor(y / z, value)),
    aten.div.Tensor: lambda x, y: x / _make_divisor(x, y),
    aten.div.Scalar: lambda x, y: x / _make_divisor(x, y),
    aten.div_.Tensor: lambda x, y: x.div_(_make_divisor(x, y)),
    aten.sum.default: _compute_sum,
    aten.sum.dim_IntList: _compute_sum,
    aten.mean.default: _compute_mean,
    aten.mean.dim: _compute_mean,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: lambda x, y, z, beta=1, alpha=1: _apply_factor(_matmul(y, z), alpha) + _apply_factor(x, beta),
    aten.embedding_dense_backward.default: _compute_embedding_gradient,
    aten.sqrt.default: _sqrt,
    aten.rsqrt.default: lambda x: _sqrt(x).reciprocal(),
    aten.pow.Tensor_Scalar: _compute_power,
    aten.pow.Scalar: _compute_scalar_power,
    aten.exp.default: functions.exp,
    aten.log.default: functions.log,
    aten.sin.default: functions.sin,
    aten.cos.default: functions.cos,
    aten.tanh.default: functions.tanh,
    aten.sigmoid.default: functions.sigmoid,
    aten.silu.default: activations.silu,
    aten.tanh_backward.default: activations.tanh_backward,
    aten.sigmoid_backward.default: activations.sigmoid_backward,
    aten.silu_backward.default: activations.silu_backward,
    aten._softmax.default: _wrap_row_function(activations.softmax, 1),
    aten._log_softmax.default: _wrap_row_function(activations.log_softmax, 1),
    aten._softmax_backward_data.default: _wrap_row_function(activations.softmax_backward, 2),
    aten._log_softmax_backward_data.default: _wrap_row_function(activations.log_softmax_backward, 2),
    aten.nll_loss_forward.default: _compute_nll_loss,
    # The maximum of +0 and -0 depends on the comparison order.
    aten.amax.default: lambda x, dim=(), keepdim=False: x.amax(dim, keepdim) + 0.0,
    aten.clamp.default: _clamp_values,
    aten.topk.default: _compute_top_k,
    aten.index_put_.default: _put_unique,
    aten.scatter_.src: _scatter_unique,
    aten.scatter_.value: _scatter_unique,
}
