"""The coordinator of a live run: assigns batches, waits for the deadline, merges deltas and logs events."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from samebits._pinned.common import progress
from samebits._reproduce.exact.mode import ExactMode
from samebits._reproduce.training.distributed.run import DistributedRun
from samebits._reproduce.training.distributed.scheduler import assign_batches
from samebits._verify.records.round_ledger import JoinEvent, LeaveEvent, ResumeEvent, ValidationEvent

if TYPE_CHECKING:
    from samebits._reproduce.training.distributed.worker_pool import RayWorkerPool


class Coordinator:
    """Runs the rounds of `run` on `pool`, and validates checkpoints on a background thread."""

    def __init__(self, run: DistributedRun, pool: RayWorkerPool) -> None:
        self._run, self._pool = run, pool
        self._step_seconds: dict[str, float] = {}
        self._validation_executor = ThreadPoolExecutor(1)
        self._pending_validations: dict[int, Future[ValidationEvent]] = {}

    def train(self) -> dict[str, Any]:
        """Run or resume all rounds, publish the outputs, and return the manifest facts."""
        run = self._run
        run.start_or_resume()
        if (ledger := run.ledger).rounds:
            run.recorder.add_event(ResumeEvent())
        run.compile_outer_step()
        start_time = time.monotonic()
        with progress.track_task("rounds") as advance:
            while not ledger.is_finished:
                self._poll_validations()
                was_idle = not ledger.members
                for event in self._pool.poll_membership_events():
                    if isinstance(event, JoinEvent):
                        self._step_seconds[event.worker] = self._pool.get_step_seconds(event.worker)
                    run.recorder.add_event(event)
                start_time = self._run_round(time.monotonic() if was_idle else start_time)
                advance(ledger.merged_batch_count, ledger.header.batches)
        self._poll_validations(wait=True)
        return run.finish()

    def _run_round(self, start_time: float) -> float:
        """Run one round and return its end time, which is the next round's start time."""
        run, assignments = self._run, assign_batches(self._run.ledger, self._step_seconds)
        results = self._pool.train_round(run.weights, assignments, include_state=run.is_checkpoint_round())
        contributions, merged_results, states = [], [], {}
        for assignment, result in zip(assignments, results, strict=True):
            worker = assignment.worker
            if isinstance(result, str) or (assignment.batches and not result.is_finite):
                reason = result if isinstance(result, str) else "its delta is not finite"
                del self._step_seconds[worker]
                run.recorder.add_event(LeaveEvent(worker=worker, why=reason, requeued=len(assignment.batches)))
                self._pool.remove_worker(worker, reason)
                continue
            states[worker] = result.state
            if result.step_count:
                self._step_seconds[worker] = result.seconds / result.step_count
                self._pool.reset_failures(worker)
                contributions.append(result.build_contribution(assignment))
                merged_results.append(result)
        if not contributions:
            return time.monotonic()
        round_event = run.merge_round(contributions, merged_results, start_time)
        run.commit_round(round_event, states)
        return start_time + round_event.seconds

    def _poll_validations(self, *, wait: bool = False) -> None:
        """Start the validation of new checkpoints, and record the finished ones in order."""
        pending = self._pending_validations
        for round_count in self._run.ledger.unvalidated:
            if round_count not in pending:
                pending[round_count] = self._validation_executor.submit(self._validate_checkpoint, round_count)
        for round_count, future in list(pending.items()):
            if not (wait or future.done()):
                break
            self._run.recorder.add_event(pending.pop(round_count).result())

    def _validate_checkpoint(self, round_count: int) -> ValidationEvent:
        # A dispatch mode is local to its thread.
        with ExactMode() if self._run.config.exact else nullcontext():
            return self._run.validate_checkpoint(round_count)
