"""The entry point of distributed training: a live run, a rebuild from a ledger, or a replay of some rounds."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from samebits._reproduce.training.distributed.config import PoolConfig
from samebits._reproduce.training.distributed.coordinator import Coordinator
from samebits._reproduce.training.distributed.ledger_replay import LedgerReplayer
from samebits._reproduce.training.distributed.ray_nodes import WorkerSettings, connect_to_cluster, start_local_cluster
from samebits._reproduce.training.distributed.run import DistributedRun

if TYPE_CHECKING:
    from samebits._reproduce.training.distributed.worker_pool import RayWorkerPool


def run_distributed_training(
    run: DistributedRun, pool_config: PoolConfig | None, replay_span: tuple[int, int, str | None] | None
) -> dict[str, Any]:
    """Run live, or follow the reference ledger of `run`: all of it, or the arguments of `replay` in `replay_span`.

    Without `pool_config`, a ledger is followed in this process and Ray is not imported.
    """
    with _open_worker_pool(run, pool_config) if pool_config else nullcontext() as pool:
        if not run.store.reference_ledger:
            assert pool
            return Coordinator(run, pool).train()
        replayer = LedgerReplayer(run, pool.replay_tasks if pool else None)
        return {"checks": list(map(asdict, replayer.replay(*replay_span)))} if replay_span else replayer.rebuild()


@contextmanager
def _open_worker_pool(run: DistributedRun, config: PoolConfig) -> Iterator[RayWorkerPool]:
    worker_count = config.workers
    if config.address:
        cluster = connect_to_cluster(config.address)
    else:
        # Each worker has a full copy of the model, so the default is not one worker per core.
        worker_count = worker_count or (min(2, config.threads) if config.backend == "cpu" else 1)
        threads, input_directory = max(1, config.threads // worker_count), config.input_directory.absolute()
        settings = WorkerSettings(backend=config.backend, threads=threads, input_directory=input_directory)
        cluster = start_local_cluster(worker_count, settings)
    with cluster:
        # This module imports Ray, which must happen after `import_ray` has configured it.
        from samebits._reproduce.training.distributed.worker_pool import RayWorkerPool, WorkerAdmission

        # A replay task carries its own state.
        load_worker_state = (lambda _: None) if run.store.reference_ledger else run.load_worker_state
        yield RayWorkerPool(WorkerAdmission(run.config, config, load_worker_state), worker_count)
