"""Runs real Ray, always in a network namespace with no external route."""

import os
import subprocess
import sys

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.interpreters import find_ray_interpreter
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.training.config import ENVIRONMENTS
from tests.drill.recipe import write_recipe
from tests.support.cli import ROOT
from tests.support.prerequisites import require_program, skip_or_fail


def provide_ray(toolchain):
    """Install Ray's environments outside the namespace. Skip the test if no interpreter can run Ray."""
    try:
        find_ray_interpreter()
    except Unavailable as error:
        skip_or_fail(str(error))
    return toolchain.provide(ToolRequirements(environments=ENVIRONMENTS, ray=True))


def run_in_namespace(script, **variables):
    """Run a shell script, in which `$SAMEBITS` is the command. All its child processes end with it."""
    require_program("ip")
    unshare_command = [require_program("unshare"), "-Urnpf", "--mount-proc", "--kill-child"]
    variables |= {"PYTHON": sys.executable, "SAMEBITS": f"{sys.executable} -m samebits", "PYTHONPATH": ROOT}
    completed = subprocess.run(
        [*unshare_command, "sh", "-c", f"ip link set lo up\n{script}"],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return completed.returncode, completed.stdout


def release_on_two_workers(release_directory, cache):
    """Release without the sandbox, so that the script can read Ray's sockets and network counters."""
    provide_ray(Toolchain(Cache(cache)))
    Toolchain(Cache(cache)).provide(ToolRequirements(environments=ENVIRONMENTS))
    write_recipe(release_directory, num_batches=60, round_seconds=0.04, checkpoint_interval=1)
    script = """
        while sleep 1; do ss -Hltun; done &
        $SAMEBITS release $DIR --out $DIR --workers 2 --no-sandbox && cat /proc/net/snmp /proc/net/snmp6
    """
    exit_code, output = run_in_namespace(script, DIR=release_directory, SAMEBITS_CACHE=cache)
    assert exit_code == 0, output
    return release_directory, output, {"SAMEBITS_CACHE": cache}
