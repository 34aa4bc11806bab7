"""Forward KL divergence from a sparse target: the top-k tokens, and one tail bucket for all others."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from samebits._reproduce.training.network import Network

TARGET_ARRAY_NAMES = ("ids", "probabilities", "tail")
"""The stored names of the tensors of a `Target`, in order."""
# Replaces a probability of zero before taking its logarithm.
_MIN_PROBABILITY = 1e-37


class Target(NamedTuple):
    """A target distribution with one row per position. The `ids` of a row are distinct, by descending
    probability.
    """

    ids: Tensor
    probabilities: Tensor
    tail: Tensor

    def select_rows(self, rows: slice = slice(None), device: str = "cpu") -> Target:
        return Target(*(tensor[rows].to(device) for tensor in self))

    @classmethod
    def from_labels(cls, tokens: Tensor) -> Target:
        """Return one-hot targets, for which the loss is cross-entropy."""
        return cls(tokens.reshape(-1, 1), torch.ones(tokens.numel(), 1), torch.zeros(tokens.numel()))

    @classmethod
    def concatenate_rows(cls, parts: list[Target]) -> Target:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Batch(NamedTuple):
    """A training batch. `tokens` has one row per sequence; `loss_positions` are distinct indices into its
    flattened form.
    """

    tokens: Tensor
    loss_positions: Tensor
    weights: Tensor
    target: Target

    @classmethod
    def with_full_loss(cls, tokens: Tensor, target: Target) -> Batch:
        """Return a batch with a loss weight of 1 at every position."""
        return cls(tokens, torch.arange(tokens.numel()), torch.ones(tokens.numel()), target)

    def iter_chunks(self, network: Network) -> Iterator[tuple[Tensor, Tensor, Target]]:
        """Yield (positions, normalized loss weights, targets) in chunks of `network.logit_chunk_size`."""
        network.validate_token_ids(self.target.ids)
        device, loss_weights = network.arithmetic.device, self.weights / self.weights.sum()
        for start in range(0, len(self.loss_positions), network.logit_chunk_size):
            rows = slice(start, start + network.logit_chunk_size)
            positions = self.loss_positions[rows].to(device)
            yield positions, loss_weights[rows].to(device), self.target.select_rows(rows, device)


def compute_top_k_targets(network: Network, states: Tensor, top_k: int) -> Target:
    """Return the `top_k` most probable tokens at each position. Ties go to the lower token ID."""
    parts = []
    for chunk in states.split(network.logit_chunk_size):
        all_probs = network.compute_logits(chunk).softmax(-1)
        probabilities, ids = all_probs.topk(min(top_k, all_probs.shape[-1]))
        parts.append(Target(ids, probabilities, all_probs.scatter_(-1, ids, 0.0).sum(-1)).select_rows())
    return Target.concatenate_rows(parts)


def compute_kl_loss(logits: Tensor, target: Target, loss_weights: Tensor) -> tuple[float, Tensor]:
    """Return the weighted loss and its gradient with respect to `logits`."""
    all_probs = logits.softmax(-1)
    top_k_probs = all_probs.gather(-1, target.ids)
    tail = all_probs.scatter_(-1, target.ids, 0.0).sum(-1).clamp(_MIN_PROBABILITY)
    losses = _compute_kl_terms(target.probabilities, top_k_probs).sum(-1) + _compute_kl_terms(target.tail, tail)
    gradient = all_probs.mul_((loss_weights * (1 - target.tail / tail))[:, None])
    gradient.scatter_(-1, target.ids, loss_weights[:, None] * (top_k_probs - target.probabilities))
    return float((losses * loss_weights).sum()), gradient


def _compute_kl_terms(teacher_probs: Tensor, student_probs: Tensor) -> Tensor:
    return teacher_probs * (teacher_probs.clamp(_MIN_PROBABILITY).log() - student_probs.clamp(_MIN_PROBABILITY).log())


def evaluate_batch(network: Network, batch: Batch) -> dict[str, float]:
    """Return the loss and the top-1 agreement with the target."""
    states, loss, match_count = network.compute_hidden_states(batch.tokens).flatten(0, 1), 0.0, 0
    for positions, loss_weights, target in batch.iter_chunks(network):
        logits = network.compute_logits(states[positions])
        loss += compute_kl_loss(logits, target, loss_weights)[0]
        match_count += int((logits.argmax(-1) == target.ids[:, 0]).sum())
    return {"loss": loss, "top1": match_count / len(batch.loss_positions)}
