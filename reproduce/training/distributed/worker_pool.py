"""A worker pool with dynamic membership. Ray schedules the actors, transfers data and detects failures.

Admission starts an actor, validates its environment and inputs, and initializes it. Each admission runs in its own
thread, concurrently with the training rounds.
"""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._reproduce.training.distributed.config import DistributedConfig, PoolConfig
from samebits._reproduce.training.distributed.deltas import Arrays, RoundResult, WorkerState
from samebits._reproduce.training.distributed.environment import find_version_mismatch
from samebits._reproduce.training.distributed.ledger_replay import ReplayTask
from samebits._reproduce.training.distributed.ray_nodes import NAME_LABEL, WORKER_RESOURCE
from samebits._reproduce.training.distributed.scheduler import BatchAssignment
from samebits._reproduce.training.distributed.worker import Worker
from samebits._verify.records.round_ledger import JoinEvent, RefusalEvent, normalize_name

_TRANSFER_CHUNK_BYTES = 64 << 20
_ACTOR_START_TIMEOUT_SECONDS = 300
"""Without a timeout, Ray waits indefinitely for a slot that a hung worker occupies."""
_WorkerActor = ray.remote(num_cpus=0, resources={WORKER_RESOURCE: 1})(Worker)


class WorkerSlot(NamedTuple):
    """Capacity for one worker on a node. A restarted node has new slots with the same names."""

    node_id: str
    name: str


class ReadyWorker(NamedTuple):
    """An initialized worker, with the duration of its benchmark step."""

    slot: WorkerSlot
    actor: Any
    platform: str
    step_seconds: float


class WorkerRejectedError(Exception):
    """The first argument is the reason for the published ledger. An optional second may contain local paths."""


def list_worker_slots() -> list[WorkerSlot]:
    """Return the worker slots of all live Ray nodes."""
    slots = []
    for node in ray.nodes():
        slot_count = int(node["Resources"].get(WORKER_RESOURCE, 0)) if node["Alive"] else 0
        try:
            name = normalize_name(node["Labels"].get(NAME_LABEL, ""))[:56]
        except ValueError:
            name = f"node-{node['NodeID'][:8]}"
        for number in range(1, slot_count + 1):
            slots.append(WorkerSlot(node["NodeID"], f"{name}-{number}" if slot_count > 1 else name))
    return slots


@dataclass
class WorkerAdmission:
    """Admits workers to a run. `load_worker_state` returns the state that a worker of that name starts with."""

    config: DistributedConfig
    pool_config: PoolConfig
    load_worker_state: Callable[[str], WorkerState | None]

    @cached_property
    def input_digests(self) -> dict[str, str]:
        directory = self.pool_config.input_directory
        return {name: compute_file_sha256(directory / name) for name in self.pool_config.input_names}

    def admit_worker(self, slot: WorkerSlot) -> ReadyWorker:
        """Start and initialize a worker in `slot`.

        Raises WorkerRejectedError, or Ray's error if the worker is lost during admission.
        """
        strategy = NodeAffinitySchedulingStrategy(slot.node_id, soft=False)
        actor = _WorkerActor.options(scheduling_strategy=strategy).remote()
        try:
            return self._initialize_worker(actor, slot)
        except BaseException as error:
            ray.kill(actor)
            if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                cause = getattr(error, "cause", None) or str(error).strip().splitlines()[-1]
                raise WorkerRejectedError("it could not set itself up", cause) from None
            raise

    def _initialize_worker(self, actor: Any, slot: WorkerSlot) -> ReadyWorker:
        if reason := find_version_mismatch(ray.get(actor.get_versions.remote(), timeout=_ACTOR_START_TIMEOUT_SECONDS)):
            raise WorkerRejectedError(reason)
        for missing_name in ray.get(actor.list_missing_inputs.remote(self.input_digests)):
            self._send_input(actor, missing_name)
        worker_digests = ray.get(actor.stage_inputs.remote(self.input_digests))
        for name, sha256 in self.input_digests.items():
            if worker_digests[name] != sha256:
                raise WorkerRejectedError(f"its {name} is not the coordinator's")
        platform, step_seconds = ray.get(actor.initialize.remote(self.config, self.load_worker_state(slot.name)))
        return ReadyWorker(slot, actor, platform, step_seconds)

    def _send_input(self, actor: Any, name: str) -> None:
        with (self.pool_config.input_directory / name).open("rb") as stream:
            is_last = False
            while not is_last:
                is_last = len(chunk := stream.read(_TRANSFER_CHUNK_BYTES)) < _TRANSFER_CHUNK_BYTES
                ray.get(actor.receive_chunk.remote(self.input_digests[name], chunk, is_last))


MAX_CONSECUTIVE_FAILURES = 3
"""A worker is not restarted after this many consecutive failures."""
_SLOT_POLL_INTERVAL_SECONDS, _STATUS_INTERVAL_SECONDS, WORKER_JOIN_TIMEOUT_SECONDS = 0.5, 15, 600
_REPLAY_TIMEOUT_FACTOR = 4
"""Replay has no round deadline, so a step times out at this multiple of the worker's benchmarked step time."""


class _PendingCall(NamedTuple):
    deadline: float
    task_index: int
    future: Future[RoundResult]


class RayWorkerPool:
    """The workers of a live run or a replay. The ledger stores failure reasons, so they contain no local path."""

    def __init__(self, admission: WorkerAdmission, initial_worker_count: int | None) -> None:
        """The first round waits for `initial_worker_count` workers or, if None, for all that the cluster has."""
        self._admission, self._initial_worker_count = admission, initial_worker_count
        self._has_started, self._duplicate_slots = False, set[WorkerSlot]()
        self._members: dict[str, ReadyWorker] = {}
        self._pending_slots: dict[str, WorkerSlot] = {}
        self._admission_results: queue.SimpleQueue[tuple[WorkerSlot, ReadyWorker | Exception]] = queue.SimpleQueue()
        self._failure_counts: Counter[WorkerSlot] = Counter()
        self._rejection_reasons: dict[WorkerSlot, str] = {}
        self._slots, self._last_poll_time = list[WorkerSlot](), -_SLOT_POLL_INTERVAL_SECONDS

    def poll_membership_events(self) -> Iterator[JoinEvent | RefusalEvent]:
        """Yield the workers that joined or were rejected. After startup, blocks only while the pool has no members."""
        start_time = last_status_time = time.monotonic()
        while True:
            while not self._admission_results.empty():
                yield from self._handle_admission_result(*self._admission_results.get())
            self._start_admissions()
            elapsed_seconds, names = time.monotonic() - start_time, {slot.name for slot in self._slots}
            has_enough_slots = len(names) >= (self._initial_worker_count or 1) or self._has_started
            if self._members and (
                self._has_started
                or (has_enough_slots and not self._pending_slots)
                or elapsed_seconds > WORKER_JOIN_TIMEOUT_SECONDS
            ):
                self._has_started = True
                return
            if self._slots and has_enough_slots and self._rejection_reasons.keys() >= set(self._slots):
                reasons = "".join(f"\n  {slot.name}: {self._rejection_reasons[slot]}" for slot in self._slots)
                raise SamebitsError(f"all workers were rejected:{reasons}")
            if elapsed_seconds > WORKER_JOIN_TIMEOUT_SECONDS and not self._pending_slots:
                raise Unavailable(
                    f"no worker joined within {WORKER_JOIN_TIMEOUT_SECONDS} s; start one with `samebits node`"
                )
            if time.monotonic() - last_status_time > _STATUS_INTERVAL_SECONDS:
                pending_names, last_status_time = (", ".join(sorted(self._pending_slots)) or "none", time.monotonic())
                progress.log_info(f"Waiting for workers: {len(self._members)} ready; starting: {pending_names}.")
            time.sleep(0.05)

    def get_step_seconds(self, worker: str) -> float:
        """Return the step duration that was measured when `worker` joined."""
        return self._members[worker].step_seconds

    def train_round(
        self, weights: Arrays, assignments: Sequence[BatchAssignment], *, include_state: bool
    ) -> list[RoundResult | str]:
        """Return each assignment's result, or the failure reason if its worker was lost."""
        weights_ref, config = ray.put(weights), self._admission.config
        # `ray.wait` fetches no large result until all are ready, so one late worker would delay every result.
        futures = [
            self._members[assignment.worker].actor.train_round.remote(weights_ref, assignment, include_state).future()
            for assignment in assignments
        ]
        wait(futures, config.round_seconds + config.grace_seconds)
        return list(map(_get_result, futures))

    def replay_tasks(self, weights: Arrays, tasks: Sequence[ReplayTask]) -> list[RoundResult]:
        """Run `tasks` on the available workers, longest first, and return the results in task order."""
        weights_ref, grace_seconds = ray.put(weights), self._admission.config.grace_seconds
        step_counts = [len(assignment.batches) for assignment, _ in tasks]
        queued_indices = sorted(range(len(tasks)), key=step_counts.__getitem__)
        results, running, retry_counts = dict[int, RoundResult](), dict[str, _PendingCall](), Counter[int]()
        while queued_indices or running:
            for event in self.poll_membership_events():
                status = "joined the replay." if isinstance(event, JoinEvent) else f"was rejected: {event.why}"
                progress.log_info(f"Worker {event.worker} {status}")
            for name in list(self._members.keys() - running.keys())[: len(queued_indices)]:
                index, worker = queued_indices.pop(), self._members[name]
                # The ledger's timings are from other machines. Doubling the timeout on retry lets a slow worker finish.
                timeout = grace_seconds + _REPLAY_TIMEOUT_FACTOR * step_counts[index] * worker.step_seconds
                future = worker.actor.replay_round.remote(weights_ref, *tasks[index]).future()
                running[name] = _PendingCall(time.monotonic() + timeout * 2 ** retry_counts[index], index, future)
            earliest_deadline = min(call.deadline for call in running.values())
            wait([call.future for call in running.values()], earliest_deadline - time.monotonic(), FIRST_COMPLETED)
            for name, (deadline, index, future) in list(running.items()):
                if not future.done() and time.monotonic() < deadline:
                    continue
                del running[name]
                if isinstance(result := _get_result(future), str):
                    progress.log_info(f"Requeued the task of worker {name}: {result}.")
                    self.remove_worker(name, result)
                    queued_indices.append(index)
                    retry_counts[index] += 1
                else:
                    self.reset_failures(name)
                    results[index] = result
        return [results[index] for index in range(len(tasks))]

    def remove_worker(self, worker: str, reason: str) -> None:
        """Stop `worker`. It may join again."""
        slot, actor, *_ = self._members.pop(worker)
        # `ray.kill` blocks until the node responds, and the node may be unreachable.
        threading.Thread(target=ray.kill, args=(actor,), daemon=True).start()
        self._pending_slots[worker] = slot
        self._admission_results.put((slot, ConnectionError(reason)))

    def reset_failures(self, worker: str) -> None:
        """Reset the consecutive failure count of `worker`, whose result was accepted."""
        del self._failure_counts[self._members[worker].slot]

    def _start_admissions(self) -> None:
        if time.monotonic() - self._last_poll_time < _SLOT_POLL_INTERVAL_SECONDS:
            return
        self._slots, self._last_poll_time = list_worker_slots(), time.monotonic()
        for slot in self._slots:
            member = self._members.get(slot.name)
            current_slot = member.slot if member else self._pending_slots.get(slot.name)
            if current_slot not in (None, slot) and slot not in self._duplicate_slots:
                self._duplicate_slots.add(slot)
                progress.log_info(f"Duplicate node name {slot.name}: the second is on standby until the first leaves.")
            if not current_slot and slot not in self._rejection_reasons:
                self._pending_slots[slot.name] = slot
                threading.Thread(target=self._admit_worker, args=(slot,), daemon=True).start()

    def _admit_worker(self, slot: WorkerSlot) -> None:
        try:
            self._admission_results.put((slot, self._admission.admit_worker(slot)))
        except Exception as error:
            self._admission_results.put((slot, error))

    def _handle_admission_result(
        self, slot: WorkerSlot, result: ReadyWorker | Exception
    ) -> Iterator[JoinEvent | RefusalEvent]:
        del self._pending_slots[slot.name]
        self._last_poll_time = -_SLOT_POLL_INTERVAL_SECONDS
        if isinstance(result, ReadyWorker):
            self._members[slot.name] = result
            yield JoinEvent(worker=slot.name, platform=result.platform)
            return
        if isinstance(result, ConnectionError | ray.exceptions.RayError):
            self._failure_counts[slot] += 1
            if self._failure_counts[slot] < MAX_CONSECUTIVE_FAILURES:
                return
            reason = str(result) if isinstance(result, ConnectionError) else "it was lost while it started"
            result = WorkerRejectedError(f"{MAX_CONSECUTIVE_FAILURES} times running, {reason}")
        if not isinstance(result, WorkerRejectedError):
            raise result
        self._rejection_reasons[slot] = ": ".join(map(str, result.args))
        if len(result.args) > 1:
            progress.log_info(f"{slot.name}: {result.args[1]}")
        yield RefusalEvent(worker=slot.name, why=result.args[0])


def _get_result(future: Future[RoundResult]) -> RoundResult | str:
    """Return the result of `future`, or the failure reason that the ledger stores."""
    if not future.done():
        return "it did not answer in time"
    try:
        return future.result()
    except ray.exceptions.RayTaskError as error:
        progress.log_info(f"A worker failed: {error.cause!r}")
        return "it failed"
    except ray.exceptions.RayError:
        return "it was lost"
