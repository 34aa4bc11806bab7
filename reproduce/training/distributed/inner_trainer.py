"""A worker's inner training loop: one round from the merged weights, with its own optimizer state."""

import heapq
import math
import time
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.splits import Splits
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.checkpoints import add_prefix, get_moment_tensors
from samebits._reproduce.training.distillation_targets import NextTokenTargets, create_corpus_batch_source
from samebits._reproduce.training.distributed.config import DEV_SUITE, DistributedConfig
from samebits._reproduce.training.distributed.deltas import Arrays, RoundResult, WorkerState, as_tensor, compute_delta
from samebits._reproduce.training.distributed.scheduler import BatchAssignment
from samebits._reproduce.training.loss import Batch, evaluate_batch
from samebits._reproduce.training.network import load_network
from samebits._reproduce.training.optimizer import NonFiniteError
from samebits._reproduce.training.trainer import Trainer
from samebits._verify.records.round_ledger import SuiteScore

_STEP_TIME_HISTORY_LENGTH, _MIN_STEP_SECONDS = 8, 0.001
_RESIDUAL_PREFIX = "carry/"


class InnerTrainer:
    """Trains and validates the model whose files are in the subdirectories of `input_directory`."""

    def __init__(self, config: DistributedConfig, input_directory: Path, arithmetic: Arithmetic) -> None:
        self._config, self._input_directory = config, input_directory
        self._network = load_network(input_directory / "model", arithmetic)
        self._batch_source = create_corpus_batch_source(config.data, input_directory, self._network)
        self._trainer = Trainer(self._network, config.optimizer)
        self._optimizer = self._trainer.optimizer
        self._residuals: dict[str, Tensor] = {}
        self._step_seconds: deque[float] = deque(maxlen=_STEP_TIME_HISTORY_LENGTH)

    def copy_weights(self) -> Arrays:
        """Return a copy of the trainable weights."""
        return _copy_to_arrays(self._optimizer.weights)

    def restore_state(self, state: WorkerState | None) -> None:
        """Load `state`, or reset to a new worker's state if it is None."""
        self._residuals = {name: torch.zeros(tensor.shape) for name, tensor in self._optimizer.weights.items()}
        for name, tensor in self._get_state_tensors().items():
            tensor.copy_(as_tensor(state.arrays[name])) if state else tensor.zero_()
        self._optimizer.step_count = state.update_count if state else 0

    def copy_state(self) -> WorkerState:
        """Return a copy of the optimizer state and the residuals."""
        return WorkerState(_copy_to_arrays(self._get_state_tensors()), self._optimizer.step_count)

    def warm_up(self) -> float:
        """Compile the kernels and return the duration of one step in seconds. Invalidates the worker state."""
        self.restore_state(None)
        weights, assignment = self.copy_weights(), BatchAssignment("", [0], 1, [0.0])
        self.train_round(weights, assignment)
        self._step_seconds.clear()
        return max(_MIN_STEP_SECONDS, self.train_round(weights, assignment).seconds)

    def replay_round(self, weights: Arrays, assignment: BatchAssignment, state: WorkerState | None) -> RoundResult:
        """Train on all batches of `assignment`, starting from `state`. The result includes the new state."""
        self.restore_state(state)
        return self.train_round(weights, assignment)._replace(state=self.copy_state())

    def train_round(self, weights: Arrays, assignment: BatchAssignment, seconds: float = math.inf) -> RoundResult:
        """Train on the first batch, and on each further one that is expected to finish within `seconds`.

        The estimate is the second slowest recent step, so that a single stall is ignored.
        """
        if not assignment.batches:
            return RoundResult(0, 0, 0.0, 0.0, None)
        deadline = time.monotonic() + seconds
        self._load_weights(weights)
        start_time = now = time.monotonic()
        losses, token_count = list[float](), 0
        for batch_index, lr_factor in zip(assignment.batches, assignment.lr_factors, strict=True):
            if losses and now + min(heapq.nlargest(2, self._step_seconds)) > deadline:
                break
            batch = next(self._batch_source.iter_batches([batch_index + 1]))
            try:
                losses.append(self._trainer.train_step(batch, self._config.optimizer.learning_rate * lr_factor))
            except NonFiniteError:
                return RoundResult(len(losses), token_count, math.nan, now - start_time, None)
            token_count += len(batch.loss_positions)
            previous_time, now = now, time.monotonic()
            self._step_seconds.append(now - previous_time)
        delta = compute_delta(self._optimizer.weights, weights, self._residuals)
        return RoundResult(len(losses), token_count, math.fsum(losses) / len(losses), now - start_time, delta)

    def validate_weights(self, weights: Arrays) -> dict[str, SuiteScore]:
        """Return the score of `weights` on each validation suite."""
        self._load_weights(weights)
        scores = {}
        for name, batch in self.suite_batches.items():
            metrics = evaluate_batch(self._network, batch)
            if not math.isfinite(loss := metrics["loss"]):
                raise NonFiniteError(f"training stopped: the loss on suite {name} is {loss}; lower `learning_rate`")
            scores[name] = SuiteScore(accuracy=metrics["top1"], loss=loss)
        return scores

    @cached_property
    def suite_batches(self) -> dict[str, Batch]:
        """The validation batch of each suite. `dev` uses the training loss, and the others next-token loss."""
        directory, batches = self._input_directory, {}
        for name in (DEV_SUITE, *self._config.suites):
            if name == DEV_SUITE:
                batch = self._batch_source.get_dev_batch()
            else:
                batch = NextTokenTargets(Splits(directory / f"suite-{name}", directory / "model")).dev_batch
            if batch is None:
                raise SamebitsError(f"the corpus of suite {name} has no dev split; set its `dev_sequences`")
            batches[name] = batch
        return batches

    def _load_weights(self, weights: Arrays) -> None:
        for name, tensor in self._optimizer.weights.items():
            tensor.copy_(as_tensor(weights[name]))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return get_moment_tensors(self._optimizer) | add_prefix(_RESIDUAL_PREFIX, self._residuals)


def _copy_to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
