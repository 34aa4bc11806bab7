"""The single-machine training loop, with its ledger, checkpoints and resumption after an interruption."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Mismatch, SamebitsError
from samebits._reproduce.training.checkpoints import hash_tensors, load_checkpoint, require_compatible, save_checkpoint
from samebits._reproduce.training.config import RunConfig
from samebits._reproduce.training.loss import Batch, evaluate_batch
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.optimizer import NonFiniteError, compute_learning_rate
from samebits._reproduce.training.run_store import RunStore
from samebits._reproduce.training.trainer import Trainer
from samebits._verify.core.checks import Check
from samebits._verify.records.ledger import LedgerMismatch, list_failures
from samebits._verify.records.manifest import LEDGER_NAME
from samebits._verify.records.step_ledger import (
    LedgerEntry,
    LedgerHeader,
    StepLedger,
    format_checkpoint_name,
    parse_checkpoint_step,
)

# Besides the recipe's checkpoints, an unfinished run keeps one periodic checkpoint for resumption.
_MIN_SAVE_INTERVAL_SECONDS, _MIN_TRAIN_TO_SAVE_TIME_RATIO = 60, 50


class BatchSource:
    """Supplies the batches, stopping rule and facts of one kind of training."""

    def iter_batches(self, steps: Sequence[int]) -> Iterator[Batch]:
        """Yield the batch of each of `steps`. A batch must not depend on which other steps are requested."""
        raise NotImplementedError

    def get_dev_batch(self) -> Batch | None:
        """Return the evaluation batch, if there is one."""
        return None

    def should_stop(self, entries: Sequence[LedgerEntry]) -> bool:
        """Return whether the run stops early after `entries`."""
        return False

    def get_rule_digests(self) -> dict[str, str]:
        """Return the digests of the gate rules that the ledger records before the first step."""
        return {}

    def get_facts(self, ledger: StepLedger) -> dict[str, Any]:
        """Return additional manifest facts about the finished run."""
        return {}


class TrainingRun:
    """Trains `network` on `batch_source`. With a reference ledger in `store`, it stops at the first difference."""

    def __init__(
        self,
        config: RunConfig,
        network: Network,
        batch_source: BatchSource,
        store: RunStore,
        initial_checkpoint: Path | None,
    ) -> None:
        self._config, self._network, self._batch_source, self._store = config, network, batch_source, store
        self._initial_checkpoint, self._trainer = initial_checkpoint, Trainer(network, config)
        self._optimizer = self._trainer.optimizer
        self._reference = StepLedger.load(store.reference_ledger) if store.reference_ledger else None

    def train(self) -> dict[str, Any]:
        """Run or resume all steps, publish the ledger and checkpoints, and return the manifest facts."""
        config, store = self._config, self._store
        if ledger := store.resume(StepLedger, self._select_resume_point):
            load_checkpoint(self._find_checkpoint(ledger.last_step), self._optimizer)
            progress.log_info(f"Resuming from the checkpoint at step {ledger.last_step}.")
        else:
            ledger = self._start_ledger()
        for line in ledger.lines:
            self._require_reference_match(line)
        store.write(LEDGER_NAME, ledger.to_bytes())
        last_save_time, save_interval = time.monotonic(), float(_MIN_SAVE_INTERVAL_SECONDS)
        for entry in self._run_steps(ledger, config.max_steps):
            self._require_reference_match(entry)
            start_time = time.monotonic()
            is_output = config.is_checkpoint(entry.step) or self._batch_source.should_stop(ledger.entries)
            should_save = is_output or start_time - last_save_time > save_interval
            store.append(LEDGER_NAME, ledger.to_bytes(-1), sync=should_save)
            if should_save:
                self._save_checkpoint(store.resume_directory, entry.step)
                store.prune_checkpoints(self._list_required_checkpoints(ledger))
                last_save_time = time.monotonic()
                save_interval = max(save_interval, _MIN_TRAIN_TO_SAVE_TIME_RATIO * (last_save_time - start_time))
        store.publish(self._list_required_checkpoints(ledger))
        return ledger.get_facts() | self._batch_source.get_facts(ledger)

    def replay(self, start_step: int, last_step: int) -> tuple[list[Check], int]:
        """Recompute the steps after `start_step` through `last_step`, and write the checkpoints among them.

        Stops at the first step that differs from the reference ledger. Returns the checks and the last step run.
        """
        config, reference = self._config, self._reference
        assert reference
        if start_step > reference.header.step:
            load_checkpoint(self._find_checkpoint(start_step), self._optimizer)
            ledger = reference.copy_prefix(start_step)
            checks = [reference.compare_weights(start_step, **self._hash_weights())]
        else:
            ledger = self._start_ledger()
            checks = reference.compare_line(ledger.header)
        for entry in self._run_steps(ledger, last_step):
            checks += (step_checks := reference.compare_line(entry))
            if list_failures(step_checks):
                break
            is_last = entry.step == reference.last_step
            if is_last and entry.step < config.max_steps and not self._batch_source.should_stop(ledger.entries):
                raise Mismatch(
                    f"the ledger ends at step {entry.step}, but training would continue to {config.max_steps}"
                )
            if is_last or config.is_checkpoint(entry.step):
                self._save_checkpoint(self._store.output_directory, entry.step)
        return checks, reference.header.step + len(ledger.entries)

    def _run_steps(self, ledger: StepLedger, last_step: int) -> Iterator[LedgerEntry]:
        """Train through `last_step`. Each step's entry is appended to `ledger` and yielded."""
        config, steps = self._config, range(ledger.last_step + 1, last_step + 1)
        batches = self._batch_source.iter_batches(steps)
        with progress.track_task("steps") as advance:
            for step in steps:
                if self._batch_source.should_stop(ledger.entries):
                    return
                batch = next(batches)
                learning_rate = compute_learning_rate(step, config.lr_decay_steps or config.max_steps, config)
                with self._report_non_finite(step):
                    loss = self._trainer.train_step(batch, learning_rate)
                    is_periodic = config.eval_interval and step % config.eval_interval == 0
                    dev = self._evaluate_dev() if is_periodic or step == config.max_steps else {}
                entry = LedgerEntry(
                    step=step,
                    batch=hash_tensors([*batch[:-1], *batch.target]),
                    positions=len(batch.loss_positions),
                    rate=learning_rate,
                    loss=loss,
                    dev=dev,
                    **self._hash_weights(),
                )
                ledger.append(entry)
                yield entry
                advance(step - config.first_step + 1, last_step - config.first_step + 1)

    def _start_ledger(self) -> StepLedger:
        if self._initial_checkpoint:
            load_checkpoint(self._initial_checkpoint, self._optimizer)
        with self._report_non_finite(step := self._config.first_step - 1):
            dev = self._evaluate_dev()
        header = LedgerHeader(
            arithmetic=self._network.arithmetic.name,
            step=step,
            rules=self._batch_source.get_rule_digests(),
            names=list(self._optimizer.weights),
            dev=dev,
            **self._hash_weights(),
        )
        return StepLedger(header)

    def _select_resume_point(self, stored_ledger: StepLedger) -> tuple[StepLedger, set[str]]:
        ledger = stored_ledger.copy_prefix(last_saved_step := self._find_last_saved_step())
        if last_saved_step:
            if ledger.last_step != last_saved_step:
                raise SamebitsError(f"the ledger has no entry for step {last_saved_step}")
            require_compatible(self._find_checkpoint(last_saved_step), self._optimizer)
        return ledger, self._list_required_checkpoints(ledger)

    def _list_required_checkpoints(self, ledger: StepLedger) -> set[str]:
        """Return the names of the checkpoints that are outputs, and of the one after the last step of `ledger`."""
        steps = (entry.step for entry in ledger.entries)
        required_steps = (step for step in steps if step == ledger.last_step or self._config.is_checkpoint(step))
        return set(map(format_checkpoint_name, required_steps))

    def _save_checkpoint(self, directory: Path, step: int) -> None:
        save_checkpoint(directory / format_checkpoint_name(step), self._optimizer, step)

    def _find_checkpoint(self, step: int) -> Path:
        return self._store.find_checkpoint(format_checkpoint_name(step))

    def _find_last_saved_step(self) -> int:
        """Return the step of the latest checkpoint in the resume directory, or 0."""
        return max((parse_checkpoint_step(path.name) or 0 for path in self._store.list_checkpoints()), default=0)

    def _require_reference_match(self, line: LedgerHeader | LedgerEntry) -> None:
        if self._reference and (failures := list_failures(self._reference.compare_line(line))):
            raise LedgerMismatch(failures)

    def _evaluate_dev(self) -> dict[str, float]:
        batch = self._batch_source.get_dev_batch()
        dev = evaluate_batch(self._network, batch) if batch else {}
        if not math.isfinite(dev.get("loss", 0)):
            raise NonFiniteError(f"the dev loss is {dev['loss']}")
        return dev

    def _hash_weights(self) -> dict[str, Any]:
        return StepLedger.combine_digests([hash_tensors([tensor]) for tensor in self._optimizer.weights.values()])

    @contextmanager
    def _report_non_finite(self, step: int) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            saved_step = self._find_last_saved_step()
            name = format_checkpoint_name(saved_step) if saved_step else "none"
            raise NonFiniteError(f"training stopped at step {step}: {error} (last checkpoint: {name})") from None
