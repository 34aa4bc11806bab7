"""Causal attention, computed in query blocks so that the masked half is skipped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits._reproduce.exact.activations import softmax, softmax_backward
from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.exact.sums import compute_sum_bound, round_to_grid, to_float32

# Gradients are summed per block, so the block size is part of the arithmetic's definition.
_QUERY_BLOCK_SIZE = 64


class _Block(NamedTuple):
    queries: slice
    keys: slice


@FusedKernel
def _compute_weights(scores: Tensor, scale: float, sum_bound: float) -> Tensor:
    return softmax((scores * scale).to(torch.float32), sum_bound)


@FusedKernel
def _compute_score_gradient(gradient: Tensor, weights: Tensor, scale: float, sum_bound: float) -> Tensor:
    return softmax_backward(to_float32(gradient), weights, sum_bound) * scale


def _iter_blocks(query_count: int, key_count: int, window: int) -> Iterator[_Block]:
    """Yield the query and key slices of each block. The queries correspond to the last keys."""
    past_length = key_count - query_count
    for start in range(0, query_count, _QUERY_BLOCK_SIZE):
        end = min(start + _QUERY_BLOCK_SIZE, query_count)
        yield _Block(slice(start, end), slice(max(0, past_length + start + 1 - window), past_length + end))


def _apply_causal_mask(scores: Tensor, window: int) -> None:
    """Mask `scores` (..., query, group head, key) in place. Its last key is at its last query's position."""
    query_count, key_count = scores.shape[-3], scores.shape[-1]
    positions = torch.arange(key_count, device=scores.device)
    distances = positions[key_count - query_count :, None, None] - positions
    scores[..., key_count - query_count :].masked_fill_(distances[..., key_count - query_count :] < 0, -torch.inf)
    if key_count > window:
        scores[..., : key_count - window].masked_fill_(distances[..., : key_count - window] >= window, -torch.inf)


def _group_heads(heads: Tensor, group_count: int) -> Tensor:
    """Reshape (batch, query, head, head_dim) to (batch, KV group, query, group head, head_dim)."""
    return heads.unflatten(2, (group_count, -1)).transpose(1, 2).contiguous()


def _get_rows(grouped: Tensor, block: _Block) -> Tensor:
    return grouped[:, :, block.queries].flatten(2, 3)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        with torch._C._DisableTorchDispatch():
            query = _group_heads(query.transpose(1, 2), key.shape[1])
            key, value = key.contiguous(), value.contiguous()
            queries, keys, values = round_to_grid(query, -1), round_to_grid(key, -1), round_to_grid(value, -2)
            output, saved_weights = torch.empty_like(query), []
            for block in _iter_blocks(query.shape[2], key.shape[2], window):
                scores = _get_rows(queries, block) @ keys[:, :, block.keys].mT
                _apply_causal_mask(scores.unflatten(2, (-1, query.shape[3])), window)
                weights = _compute_weights(scores, scale, compute_sum_bound(scores.shape[-1]), dim=-1)
                _get_rows(output, block).copy_(to_float32(round_to_grid(weights, -1) @ values[:, :, block.keys]))
                saved_weights += [weights] * any(ctx.needs_input_grad)
            ctx.save_for_backward(query, key, value, *saved_weights)
            ctx.scale, ctx.window = scale, window
            return output.transpose(1, 2).flatten(2, 3).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch._C._DisableTorchDispatch():
            query, key, value, *saved_weights = ctx.saved_tensors
            gradient = _group_heads(gradient, key.shape[1])
            gradients, keys, values = round_to_grid(gradient, -1), round_to_grid(key, -2), round_to_grid(value, -1)
            query_gradient = torch.empty_like(query)
            key_gradient, value_gradient = torch.zeros_like(keys), torch.zeros_like(values)
            blocks = _iter_blocks(query.shape[2], key.shape[2], ctx.window)
            for block, weights in zip(blocks, saved_weights, strict=True):
                weight_gradient = _get_rows(gradients, block) @ values[:, :, block.keys].mT
                scores = _compute_score_gradient(
                    weight_gradient, weights, ctx.scale, compute_sum_bound(weights.shape[-1]), dim=-1
                )
                _get_rows(query_gradient, block).copy_(to_float32(round_to_grid(scores, -1) @ keys[:, :, block.keys]))
                query_rows, gradient_rows = _get_rows(query, block), _get_rows(gradient, block)
                key_gradient[:, :, block.keys] += round_to_grid(scores, -2).mT @ round_to_grid(query_rows, -2)
                value_gradient[:, :, block.keys] += round_to_grid(weights, -2).mT @ round_to_grid(gradient_rows, -2)
            query_gradient = query_gradient.transpose(1, 2).flatten(2, 3).transpose(1, 2)
            return query_gradient, to_float32(key_gradient), to_float32(value_gradient), None, None


def compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
    """Map (batch, head, position, head_dim) inputs to a (batch, position, head, head_dim) output.

    `key` and `value` may have fewer heads and earlier positions. A query attends to at most `window` keys.
    """
    # `scale` comes from the C library's pow, whose last bit varies by platform.
    return _Attention.apply(query, key, value, float(np.float32(scale)), window or key.shape[2])
