"""The data exchanged between workers and coordinator, and the outer optimizer step. All of it is exact."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits._pinned.common.digests import compute_json_sha256
from samebits._reproduce.exact.functions import from_bfloat16, to_bfloat16
from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.training.checkpoints import hash_tensors
from samebits._reproduce.training.distributed.scheduler import BatchAssignment
from samebits._verify.records.round_ledger import WorkerContribution

Arrays = dict[str, NDArray[Any]]
"""Read-only NumPy arrays, which Ray transfers without a copy. An int16 array contains bfloat16 bit patterns."""
_BFLOAT16_EXPONENT_MASK = 0x7F80


class WorkerState(NamedTuple):
    """A worker's optimizer moments, and the rounding residuals of its deltas (error feedback)."""

    arrays: Arrays
    update_count: int


class RoundResult(NamedTuple):
    """One worker's result for one round. `delta` is None if the loss or a gradient was not finite."""

    step_count: int
    token_count: int
    loss: float
    seconds: float
    delta: Arrays | None
    state: WorkerState | None = None

    @property
    def is_finite(self) -> bool:
        arrays = self.delta.values() if self.delta else ()
        has_overflow = any((array & _BFLOAT16_EXPONENT_MASK).max() == _BFLOAT16_EXPONENT_MASK for array in arrays)
        return self.delta is not None and bool(np.isfinite(self.loss)) and not has_overflow

    def build_contribution(self, assignment: BatchAssignment) -> WorkerContribution:
        """Return the ledger record of this result of `assignment`."""
        assert self.delta
        return WorkerContribution(
            worker=assignment.worker,
            batches=assignment.batches[: self.step_count],
            pace=assignment.pace,
            tokens=self.token_count,
            loss=self.loss,
            delta=hash_tensors(map(as_tensor, self.delta.values())),
            seconds=max(0.001, round(self.seconds, 3)),
        )


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Return a read-only tensor view of `array`. Unlike `from_numpy`, DLPack does not warn about that."""
    return torch.from_dlpack(array)


def hash_weights(weights: Arrays) -> str:
    """Return the digest that a ledger records for `weights`."""
    return compute_json_sha256([hash_tensors([as_tensor(array)]) for array in weights.values()])


@FusedKernel
def _round_delta(after: Tensor, before: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    change = (after - before) + residual
    bits = to_bfloat16(change)
    return bits, change - from_bfloat16(bits)


def compute_delta(after: Mapping[str, Tensor], before: Arrays, residuals: dict[str, Tensor]) -> Arrays:
    """Return `after - before` in bfloat16. The rounding error goes into `residuals`, for the next delta."""
    delta = {}
    for name, start in before.items():
        bits, residuals[name] = _round_delta(after[name].cpu(), as_tensor(start), residuals[name])
        delta[name] = bits.numpy()
    return delta


@FusedKernel
def _add_weighted_delta(mean: Tensor, bits: Tensor, weight: float) -> Tensor:
    return mean + from_bfloat16(bits) * weight


@FusedKernel
def _apply_nesterov(
    weight: Tensor, momentum: Tensor, mean: Tensor, learning_rate: float, momentum_factor: float
) -> tuple[Tensor, Tensor]:
    momentum = momentum * momentum_factor + mean
    return weight + (momentum * momentum_factor + mean) * learning_rate, momentum


def apply_outer_step(
    weights: Arrays, momentum: Arrays, results: Sequence[RoundResult], learning_rate: float, momentum_factor: float
) -> tuple[Arrays, Arrays]:
    """Apply Nesterov momentum to the token-weighted mean of the deltas, summed in the order of `results`."""
    token_count = sum(result.token_count for result in results)
    new_weights, new_momentum = {}, {}
    for name, weight in weights.items():
        mean = torch.zeros(weight.shape)
        for result in results:
            assert result.delta
            _add_weighted_delta(mean, as_tensor(result.delta[name]), result.token_count / token_count, out=[mean])
        updated = _apply_nesterov(as_tensor(weight), as_tensor(momentum[name]), mean, learning_rate, momentum_factor)
        new_weights[name], new_momentum[name] = (tensor.numpy() for tensor in updated)
    return new_weights, new_momentum
