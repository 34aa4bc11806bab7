"""The state of a distributed run and its ledger, log and checkpoints. Live runs and ledger replays share it."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from samebits._pinned.common import progress
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.distributed import checkpoints
from samebits._reproduce.training.distributed.config import DistributedConfig
from samebits._reproduce.training.distributed.deltas import (
    Arrays,
    RoundResult,
    WorkerState,
    apply_outer_step,
    hash_weights,
)
from samebits._reproduce.training.distributed.inner_trainer import InnerTrainer
from samebits._reproduce.training.run_store import RunStore
from samebits._verify.importers.cluster_log.writer import LogWriter
from samebits._verify.records.manifest import LEDGER_NAME
from samebits._verify.records.round_ledger import (
    BEST_CHECKPOINT_NAME,
    LAST_CHECKPOINT_NAME,
    LOG_NAME,
    RoundEvent,
    RoundLedger,
    RoundLedgerEvent,
    RoundLedgerHeader,
    ValidationEvent,
    WorkerContribution,
    format_round_checkpoint_name,
)


class RunRecorder:
    """Writes in order on a background thread, so a ledger line is stored after the files that it references."""

    def __init__(self, ledger: RoundLedger, store: RunStore) -> None:
        self.ledger, self._store, self._log = ledger, store, LogWriter(ledger.header, ledger.entries)
        self._writer = ThreadPoolExecutor(1)
        self._last_write: Future[Any] = self._writer.submit(lambda: None)
        store.write(LEDGER_NAME, ledger.to_bytes())
        store.write(LOG_NAME, self._log.drain_text().encode())

    def add_event(self, event: RoundLedgerEvent) -> None:
        """Append `event` to the ledger and the log. A live run also prints it."""
        self.ledger.append(event)
        line, summary, text = self.ledger.to_bytes(-1), self._log.add_event(event), self._log.drain_text()

        def write_event() -> None:
            self._store.append(LEDGER_NAME, line)
            self._store.append(LOG_NAME, text.encode())
            if not self._store.reference_ledger:
                progress.log_info(summary)

        self.submit_write(write_event)

    def submit_write[*Ts](self, write: Callable[[*Ts], object], *arguments: *Ts) -> None:
        """Queue a call of `write`. After a failed write none runs, and this method or `flush` raises the error."""
        if (previous_write := self._last_write).done():
            previous_write.result()
        self._last_write = self._writer.submit(lambda: previous_write.result() or write(*arguments))

    def flush(self) -> None:
        """Wait for all queued writes."""
        self._last_write.result()


class DistributedRun:
    """The merged weights, outer momentum and ledger. `start_from` or `start_or_resume` must be called first."""

    recorder: RunRecorder

    def __init__(
        self, config: DistributedConfig, input_directory: Path, arithmetic: Arithmetic, store: RunStore
    ) -> None:
        self.config, self.store, self.trainer = config, store, InnerTrainer(config, input_directory, arithmetic)
        self.weights = loaded_weights = self.trainer.copy_weights()
        if config.start_files is not None:
            loaded_weights = checkpoints.load_matching_weights(config.start_files, self.weights)
            self.weights |= loaded_weights
        self._momentum = {name: np.zeros_like(weight) for name, weight in self.weights.items()}
        self.header = RoundLedgerHeader(
            arithmetic=arithmetic.name,
            rules=config.rules,
            objective="kld" if config.data.top_k else "nll",
            epochs=config.epochs,
            batches=config.num_batches,
            warmup=config.optimizer.warmup_steps,
            cooldown=config.cooldown_steps,
            round_seconds=config.round_seconds,
            train_rows=config.data.sequence_count,
            suites={name: len(batch.tokens) for name, batch in self.trainer.suite_batches.items()},
            names=list(self.weights),
            fresh=[name for name in self.weights if name not in loaded_weights],
            weights=hash_weights(self.weights),
        )

    @property
    def ledger(self) -> RoundLedger:
        return self.recorder.ledger

    def start_from(self, ledger: RoundLedger) -> None:
        """Start from `ledger`, which is empty or ends with a round whose checkpoint is available."""
        self.recorder = RunRecorder(ledger, self.store)
        if ledger.rounds:
            self.weights, self._momentum = self._load_merged_checkpoint(len(ledger.rounds))

    def start_or_resume(self) -> None:
        """Resume from the last checkpoint of an interrupted run, if any. Later rounds are repeated."""
        self.start_from(self.store.resume(RoundLedger, _select_resume_point) or RoundLedger(self.header))

    def compile_outer_step(self) -> None:
        """Compile the outer step's kernels, so that the first round does not include that time."""
        zero = {"": np.zeros(1, np.float32)}
        apply_outer_step(zero, zero, [RoundResult(1, 1, 0, 0, {"": np.zeros(1, np.int16)})], 1.0, 0.0)

    def is_checkpoint_round(self) -> bool:
        """Return whether `checkpoint_interval` requires a checkpoint after the current round."""
        return (len(self.ledger.rounds) + 1) % self.config.checkpoint_interval == 0

    def merge_round(
        self, contributions: list[WorkerContribution], results: Sequence[RoundResult], round_start_time: float
    ) -> RoundEvent:
        """Apply the outer step and return the event of the round that began at `round_start_time`."""
        start_time, config = time.monotonic(), self.config
        self.weights, self._momentum = apply_outer_step(
            self.weights, self._momentum, results, config.outer_learning_rate, config.outer_momentum
        )
        return RoundEvent(
            number=len(self.ledger.rounds),
            shares=contributions,
            weights=hash_weights(self.weights),
            saved=self.is_checkpoint_round() or self._is_last_round(contributions),
            seconds=round(time.monotonic() - round_start_time, 3),
            outer_seconds=round(time.monotonic() - start_time, 3),
        )

    def commit_round(self, event: RoundEvent, states: Mapping[str, WorkerState | None]) -> None:
        """Record a round. A checkpoint round needs `states` of the workers that trained since the last one."""
        if event.saved:
            # Backpressure: queued checkpoints must not fill the memory if the disk is slower than the rounds.
            self.recorder.flush()
            round_count, directory = event.number + 1, self.store.resume_directory
            is_last, submit_write = self._is_last_round(event.shares), self.recorder.submit_write
            name = LAST_CHECKPOINT_NAME if is_last else format_round_checkpoint_name(round_count)
            momentum = {} if is_last else self._momentum
            submit_write(checkpoints.save_merged_checkpoint, directory / name, round_count, self.weights, momentum)
            if not is_last:
                for worker in self.ledger.unsaved_workers | {contribution.worker for contribution in event.shares}:
                    state = states[worker]
                    assert state
                    path = directory / format_round_checkpoint_name(round_count, worker)
                    submit_write(checkpoints.save_state, path, state)
        self.recorder.add_event(event)

    def find_checkpoint(self, name: str) -> Path:
        """Wait for queued writes, and return the path of the checkpoint file `name`."""
        self.recorder.flush()
        return self.store.find_checkpoint(name)

    def load_worker_state(self, worker: str) -> WorkerState | None:
        """Return the last saved state of `worker`, or None if it has none."""
        name = self.ledger.worker_state_files.get(worker)
        return checkpoints.load_state(self.find_checkpoint(name)) if name else None

    def validate_checkpoint(self, round_count: int) -> ValidationEvent:
        """Score the merged checkpoint after `round_count` rounds on each suite."""
        weights, _ = self._load_merged_checkpoint(round_count)
        return ValidationEvent(rounds=round_count, suites=self.trainer.validate_weights(weights))

    def finish(self) -> dict[str, Any]:
        """Write the best checkpoint, publish all outputs, and return the manifest facts."""
        weights, _ = self._load_merged_checkpoint(round_count := self.ledger.best_validation.rounds)
        checkpoints.save_merged_checkpoint(self.store.output_directory / BEST_CHECKPOINT_NAME, round_count, weights, {})
        self.store.publish([LOG_NAME, *self.ledger.checkpoint_files])
        return self.ledger.get_facts()

    def _load_merged_checkpoint(self, round_count: int) -> tuple[Arrays, Arrays]:
        return checkpoints.load_merged_checkpoint(self.find_checkpoint(self.ledger.checkpoints[round_count]))

    def _is_last_round(self, contributions: list[WorkerContribution]) -> bool:
        batch_count = sum(len(contribution.batches) for contribution in contributions)
        return self.ledger.merged_batch_count + batch_count == self.config.num_batches


def _select_resume_point(stored_ledger: RoundLedger) -> tuple[RoundLedger, set[str]]:
    ledger = stored_ledger.copy_prefix(max(stored_ledger.checkpoints, default=0))
    return ledger, ledger.checkpoint_files
