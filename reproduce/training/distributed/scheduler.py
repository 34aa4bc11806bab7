"""Assigns pending batches before each round, so that workers need no communication within a round."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from samebits._verify.records.round_ledger import RoundLedger

# A worker exhausts its assignment only if it runs this many times faster than its last measurement.
_OVERPROVISION_FACTOR = 2


class BatchAssignment(NamedTuple):
    """The batches assigned to one worker for one round, in training order, with their learning rate factors."""

    worker: str
    batches: list[int]
    pace: float
    lr_factors: list[float]

    @classmethod
    def create(cls, ledger: RoundLedger, worker: str, batches: list[int], pace: float) -> BatchAssignment:
        """Return the assignment for the next round of `ledger`."""
        return cls(worker, batches, pace, ledger.compute_lr_factors(len(batches), pace))


def assign_batches(ledger: RoundLedger, step_seconds: Mapping[str, float]) -> list[BatchAssignment]:
    """Assign each pending batch to the worker that would finish it first, so that all finish together."""
    steps_per_second = math.fsum(1 / seconds for seconds in step_seconds.values())
    horizon_seconds = _OVERPROVISION_FACTOR * max(ledger.header.round_seconds, *step_seconds.values())
    batches_by_worker = {name: list[int]() for name in step_seconds}
    # All keys start at 0, so that even a slow worker gets one batch and is timed again.
    finish_times = sorted((0.0, seconds, name) for name, seconds in step_seconds.items())
    for batch in ledger.list_pending_batches(math.ceil(horizon_seconds * steps_per_second)):
        _, seconds, name = finish_times[0]
        batches_by_worker[name].append(batch)
        heapq.heapreplace(finish_times, ((len(batches_by_worker[name]) + 1) * seconds, seconds, name))
    return [
        BatchAssignment.create(ledger, name, batches, max(1.0, round(steps_per_second * step_seconds[name], 2)))
        for name, batches in sorted(batches_by_worker.items())
    ]
