"""Runs `RayWorkerPool` with fake nodes, and prints the results as JSON. Ray is imported but never started."""

import json
from concurrent.futures import Future
from types import SimpleNamespace

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.distributed import worker_pool
from samebits._reproduce.training.distributed.scheduler import BatchAssignment
from samebits._reproduce.training.distributed.worker_pool import ReadyWorker, WorkerSlot

CONFIG = SimpleNamespace(grace_seconds=0.01)


def create_pool(slots, admit_worker):
    worker_pool.list_worker_slots = lambda: slots
    return worker_pool.RayWorkerPool(SimpleNamespace(admit_worker=admit_worker, config=CONFIG), None)


def admit_duplicate_and_failing_nodes():
    attempts, messages = [], []
    worker_pool.progress.log_info = messages.append

    def admit_worker(slot):
        attempts.append(slot.node_id)
        if slot.name == "flaky":
            raise ConnectionError("connection reset")
        return ReadyWorker(slot, None, "a platform", 1.0)

    pool = create_pool([WorkerSlot("a", "ash"), WorkerSlot("b", "ash"), WorkerSlot("c", "flaky")], admit_worker)
    events = {event.worker: event.model_dump() for event in pool.poll_membership_events()}
    return {"events": events, "attempts": sorted(attempts), "messages": list(messages)}


def replay_with_hung_worker(names):
    """Replay two tasks. The worker named `hung` never returns a result."""
    calls = []

    def admit_worker(slot):
        def replay_round(_weights, assignment, _state):
            calls.append(slot.name)
            future = Future()
            if slot.name != "hung":
                future.set_result(assignment.batches)
            return SimpleNamespace(future=lambda: future)

        return ReadyWorker(
            slot, SimpleNamespace(replay_round=SimpleNamespace(remote=replay_round)), "a platform", 0.001
        )

    pool = create_pool([WorkerSlot(name, name) for name in names], admit_worker)
    tasks = [(BatchAssignment("", batches, 1, []), None) for batches in ([0], [1, 2])]
    try:
        return {"results": pool.replay_tasks({}, tasks), "calls": calls}
    except SamebitsError as error:
        return {"error": str(error), "exit_code": error.exit_code, "calls": calls}


if __name__ == "__main__":
    worker_pool.ray.put = worker_pool.ray.kill = id
    results = {
        "admission": admit_duplicate_and_failing_nodes(),
        "one_hung": replay_with_hung_worker(["hung", "ash"]),
        "all_hung": replay_with_hung_worker(["hung"]),
    }
    print(json.dumps(results))
