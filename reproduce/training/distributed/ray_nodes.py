"""Starts or connects to a Ray node with no traffic outside the cluster. Does not import torch.

By default Ray queries cloud metadata services, even with usage reports and the dashboard disabled; finds its
own address by connecting a socket to a public DNS server; and probes for TPUs. Disabling the first requires a
private class, which is safe because the lock pins Ray's version.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.common.validation import StrictModel

WORKER_RESOURCE, NAME_LABEL = "samebits", "samebits-name"
"""A node runs one worker for each unit of WORKER_RESOURCE."""
SETTINGS_VARIABLE = "SAMEBITS_NODE"
LOOPBACK_ADDRESS = "127.0.0.1"
_RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes Ray default to the loopback address on every platform.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # By default Ray runs workers at a lower priority than all other processes.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_task_events_report_interval_ms": "0",
}
# A Unix socket path is limited to 107 bytes, of which Ray uses about 80.
_MAX_TEMP_PATH_LENGTH = 15


class WorkerSettings(StrictModel):
    """The settings of a node's workers, passed as JSON in SETTINGS_VARIABLE."""

    backend: str = "cpu"
    threads: int | None = None
    input_directory: Path | None = None
    """A directory with local copies of the step's inputs as ROLE/FILE, which are then not transferred."""
    scratch_directory: Path | None = None
    """The directory for transferred inputs."""


def import_ray() -> Any:
    """Import Ray with telemetry and address discovery disabled."""
    os.environ.update(_RAY_VARIABLES)
    import ray

    return ray


@contextmanager
def start_node(
    name: str | None,
    workers: int,
    settings: WorkerSettings,
    *,
    listen: str = LOOPBACK_ADDRESS,
    port: int = 0,
    head: str | None = None,
) -> Iterator[Any]:
    """Start a node that joins the head at the address `head`, or a head node if that is None."""
    os.environ[SETTINGS_VARIABLE] = settings.model_dump_json()
    import_ray()
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):  # type: ignore[misc]
        def start_api_server(self, **_options: Any) -> None:
            pass

    # Ray skips detection for an accelerator whose count is specified.
    accelerators = {resource: 0 for resource in get_all_accelerator_resource_names() if resource != "GPU"}
    parent_directory = None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="", dir=parent_directory, ignore_cleanup_errors=True) as directory:
        parameters = RayParams(
            node_ip_address=listen,
            gcs_address=head,
            gcs_server_port=None if head else port,
            num_cpus=0,
            num_gpus=0,
            resources=accelerators | {WORKER_RESOURCE: workers},
            labels={NAME_LABEL: name} if name else {},
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            temp_dir=directory,
        )
        ray_node = NodeWithoutApiServer(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=True)
        try:
            yield ray_node
        finally:
            ray_node.kill_all_processes(check_alive=False, allow_graceful=False)


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect this process to the Ray cluster at `address`."""
    ray = import_ray()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        raise Unavailable(
            f"cannot connect to the Ray cluster at {address} (this machine must be one of its nodes): {error}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def start_local_cluster(workers: int, settings: WorkerSettings) -> Iterator[None]:
    """Start and connect to a loopback cluster. It has its own token, since other local users can connect."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with start_node("local", workers, settings) as head, connect_to_cluster(head.gcs_address):
        yield
