"""`samebits node`: runs a Ray node in the pinned environment until it is terminated."""

import ipaddress
import json
import os
import secrets
import signal
import site
import sys
import time
from pathlib import Path
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import SAMEBITS_ENVIRONMENT, Toolchain, ToolRequirements
from samebits._reproduce.training.config import ENVIRONMENTS
from samebits._reproduce.training.distributed.config import TOKEN_PATH_VARIABLE, get_access_variables
from samebits._reproduce.training.distributed.environment import IMPORT_ROOT
from samebits._reproduce.training.distributed.ray_nodes import WorkerSettings, start_node

_INHERITED_VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_STATUS_PREFIX = "samebits-node "
_MAX_START_ATTEMPTS = 4


def serve_node(toolchain: Toolchain, threads: int, inputs: Path | None, **node_options: Any) -> None:
    """Run a node with `node_options`, the arguments of `start_node`. Restart it if it loses the head."""
    _require_token(create=not node_options["head"])
    environments = ENVIRONMENTS if node_options["workers"] else ()
    requirements = ToolRequirements(environments=environments, backend=True, ray=True)
    toolchain.require_available([requirements])
    tools = toolchain.provide(requirements)
    libraries = [] if SAMEBITS_ENVIRONMENT in tools.environments else site.getsitepackages()
    search_path = os.pathsep.join(map(str, [*tools.environments.values(), IMPORT_ROOT, *libraries]))
    with toolchain.cache.create_scratch_directory() as directory:
        variables = tools.variables | get_access_variables()
        variables |= {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        variables |= {"PYTHONPATH": search_path, "HOME": str(directory), "HF_HUB_OFFLINE": "1"}
        variables |= {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        settings = WorkerSettings(
            backend=tools.backend, threads=threads, input_directory=inputs, scratch_directory=directory
        )
        command = [str(tools.python), "-P", "-m", __name__, settings.model_dump_json(), json.dumps(node_options)]
        # SystemExit unwinds the stack, which stops the node and removes its directory.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        has_joined, attempt_count = False, 0
        while True:
            try:
                process.run_command(command, environment=variables, cwd=directory, on_line=_forward_status_line)
            except process.CommandError as failure:
                if not has_joined:
                    # Ray has a fixed startup timeout, which a loaded machine can exceed.
                    attempt_count += 1
                    if "timed out during startup" in failure.output and attempt_count < _MAX_START_ATTEMPTS:
                        continue
                    cause = (failure.output.strip().splitlines() or [str(failure)])[-1]
                    raise Unavailable(f"the node failed to start: {cause}") from None
            else:
                has_joined = True
            if not node_options["head"]:
                raise Unavailable("the head node has stopped")
            progress.log_info(f"Lost the connection to the head at {node_options['head']}; reconnecting.")
            time.sleep(1)


def _forward_status_line(line: str) -> None:
    if line.startswith(_STATUS_PREFIX):
        progress.log_info(line.removeprefix(_STATUS_PREFIX).strip())


def _require_token(*, create: bool) -> None:
    """Require a token file: without authentication, any client that reaches Ray can run arbitrary code."""
    if not (token_path := os.environ.get(TOKEN_PATH_VARIABLE)):
        raise SamebitsError(
            f"set {TOKEN_PATH_VARIABLE} to the path of the cluster's token file; the head creates it if it is missing"
        )
    path = Path(token_path)
    if create and not path.exists():
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
            stream.write(secrets.token_hex(32))
        progress.log_info(f"Wrote a new token to {path}. Each machine of the cluster needs a copy.")
    if not path.read_bytes().strip():
        raise SamebitsError(f"{path}: the token file is empty")


def main() -> None:
    """Run a node in the pinned environment, until the parent process or a Ray process exits."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    parent_pid, node_options = os.getppid(), json.loads(sys.argv[2])
    with start_node(settings=WorkerSettings.model_validate_json(sys.argv[1]), **node_options) as ray_node:
        print(f"{_STATUS_PREFIX}This node is up, in the cluster at {ray_node.gcs_address}.", flush=True)
        if not ipaddress.ip_address(node_options["listen"]).is_loopback:
            warning = "Ray listens on all interfaces. Block untrusted networks with a firewall."
            print(_STATUS_PREFIX + warning, flush=True)
        while os.getppid() == parent_pid and not ray_node.dead_processes():
            time.sleep(0.5)


if __name__ == "__main__":
    main()
