"""Fused AdamW with float32 weights and bfloat16 moments, and the learning rate schedule."""

import math
from collections.abc import Mapping
from decimal import Decimal

import torch
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact.functions import cos, from_bfloat16, sqrt, to_bfloat16
from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.exact.sums import compute_sum, compute_sum_of_squares
from samebits._reproduce.training.config import OptimizerConfig


class NonFiniteError(SamebitsError):
    """A loss or a gradient is NaN or infinite."""


@FusedKernel
def _apply_adamw(
    weight: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    clip_scale: float,
    beta1: float,
    beta2: float,
    bias_correction: float,
    epsilon: float,
    step_size: float,
    decay_factor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradient = gradient * clip_scale
    exp_avg = from_bfloat16(exp_avg) * beta1 + gradient * (1.0 - beta1)
    exp_avg_sq = from_bfloat16(exp_avg_sq) * beta2 + gradient * gradient * (1.0 - beta2)
    weight = weight * decay_factor - exp_avg / (sqrt(exp_avg_sq) * bias_correction + epsilon) * step_size
    return weight, to_bfloat16(exp_avg), to_bfloat16(exp_avg_sq)


class AdamW:
    """Updates `weights` in place. The moments are bfloat16 bits in int16 tensors, on each weight's device."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self.weights, self._config = weights, config
        self.exp_avg, self.exp_avg_sq = (
            {name: torch.zeros_like(weight, dtype=torch.int16) for name, weight in weights.items()} for _ in range(2)
        )
        self.step_count = 0
        """The number of completed steps."""

    def apply_gradients(self, gradients: Mapping[str, Tensor], learning_rate: float) -> None:
        """Clip `gradients` by their joint norm, and update their weights."""
        gradients = {name: gradient.to(self.weights[name].device) for name, gradient in gradients.items()}
        squares = (float(compute_sum(compute_sum_of_squares(gradient, -1), 0)) for gradient in gradients.values())
        norm = math.sqrt(math.fsum(squares))
        if not math.isfinite(norm):
            raise NonFiniteError(f"the gradient norm of the group of {next(iter(gradients))} is not finite")
        config = self._config
        # Decimal computes powers in software; the C library's pow differs between platforms.
        correction1, correction2 = (float(1 - Decimal(beta) ** (self.step_count + 1)) for beta in config.betas)
        clip_scale = min(1.0, config.max_grad_norm / (norm + 1e-6))
        scalars = clip_scale, *config.betas, 1 / math.sqrt(correction2), config.epsilon, learning_rate / correction1
        for name, gradient in gradients.items():
            weight, exp_avg, exp_avg_sq = state = (self.weights[name], self.exp_avg[name], self.exp_avg_sq[name])
            decay_factor = 1 - learning_rate * config.weight_decay * (weight.dim() > 1)
            _apply_adamw(weight, gradient, exp_avg, exp_avg_sq, *scalars, decay_factor, out=state)


def compute_learning_rate(step: int, decay_steps: int, config: OptimizerConfig) -> float:
    """Return the learning rate at the 1-based `step`: linear warmup, then cosine decay to `min_lr_ratio` at
    `decay_steps`.
    """
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    angle = math.pi * min(1.0, (step - config.warmup_steps) / max(1, decay_steps - config.warmup_steps))
    cosine_factor = (1 + float(cos(torch.tensor([angle], dtype=torch.float64)))) / 2
    return config.learning_rate * (config.min_lr_ratio + (1 - config.min_lr_ratio) * cosine_factor)
