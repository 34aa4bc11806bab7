"""`nox -s cluster -- --out DIR`: releases a model from a cluster with injected faults, and verifies it."""

import json
import os
import re
import secrets
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import click

from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.training.config import ENVIRONMENTS
from tests.drill.machines import (
    CpuThrottle,
    LoopbackNetwork,
    NamespaceNetwork,
    list_process_tree,
    send_signal,
    start_samebits,
)
from tests.drill.recipe import write_recipe

# For each worker: its CPU duty cycle, and the instruction sets that torch and MKL may use.
WORKERS = {
    "ash": (0.6, {}),
    "elm": (0.4, {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}),
    "fir": (0.25, {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}),
    "oak": (0.5, {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}),
}
ROUND_SECONDS, CHECKPOINT_INTERVAL = 0.1, 4
SECOND_BUILD_TEXT = "a second time"


def print_status(message):
    click.echo(f"== {message}")


class Drill:
    def __init__(self, output_directory, network, stack):
        self._output_directory, self._network, self._stack = output_directory, network, stack
        self._nodes, self._throttle = {}, CpuThrottle()
        head = self._start_process("node", "--listen", network.head, "--port", 0)
        self._address = self._wait_for_line(head, r"in the cluster at (\S+)\.")[1]

    def run(self):
        for name in ("ash", "elm", "fir"):
            self._add_node(name)
            self._wait_for_line(self._nodes[name], "is up")
        self._start_coordinator()
        self._wait_for_rounds(3)

        self._wait_for_output("^round ")
        time.sleep(ROUND_SECONDS / 2)
        print_status("killing fir during a round, and adding oak")
        send_signal(list_process_tree(self._nodes.pop("fir").pid), signal.SIGKILL)
        self._add_node("oak")
        self._wait_for_output("fir left", "oak joins", pause_workers=True)
        self._wait_for_rounds(2)

        if isinstance(self._network, NamespaceNetwork):
            # The next round has a checkpoint, so its results are too large to be inlined in Ray's replies.
            while (int(self._wait_for_output(r"^round \d+").split()[1].rstrip(":")) + 2) % CHECKPOINT_INTERVAL:
                pass
            print_status("partitioning elm from the network")
            self._network.set_link("elm", up=False)
            self._wait_for_output("elm left")
            self._wait_for_rounds(1)
            print_status("reconnecting elm")
            self._network.set_link("elm", up=True)
            self._wait_for_output("elm joins", pause_workers=True)

        self._wait_for_output("^val @")
        self._wait_for_rounds(1)
        print_status("killing and restarting the coordinator")
        self._coordinator.kill()
        self._coordinator.wait()
        self._start_coordinator()
        self._wait_for_rounds(3)
        for node in self._nodes.values():
            self._throttle.set_duty_cycle(node, 1)
        self._wait_for_output(SECOND_BUILD_TEXT)
        self._wait_for_output("^Wrote ")
        click.echo(self._coordinator.stdout.read())
        return self._coordinator.wait()

    def _start_process(self, *arguments, **options):
        process = self._stack.enter_context(start_samebits(*arguments, **options))
        self._stack.callback(_terminate_process, process)
        return process

    def _add_node(self, name):
        address, command_prefix = self._network.add_node(name)
        options = ["--cluster", self._address, "--name", name, "--listen", address, "--jobs", 1]
        self._nodes[name] = self._start_process("node", *options, command_prefix=command_prefix, env=WORKERS[name][1])

    def _start_coordinator(self):
        options = ["--out", self._output_directory, "--cluster", self._address, "--workers", 3, "--jobs", 1]
        self._coordinator = self._start_process("release", self._output_directory, *options)

    def _wait_for_rounds(self, count):
        for _ in range(count):
            self._wait_for_output("^round ")

    def _wait_for_output(self, *patterns, pause_workers=False):
        """Wait until the coordinator has printed a match for each of `patterns`."""
        pending_patterns = set(patterns)
        while pending_patterns:
            line = self._wait_for_line(self._coordinator, ".+")[0]
            if SECOND_BUILD_TEXT in line and SECOND_BUILD_TEXT not in pending_patterns:
                raise click.ClickException("training finished before all faults were injected; increase --batches")
            if exited_nodes := [name for name, node in self._nodes.items() if node.poll() is not None]:
                raise click.ClickException(f"the node of {exited_nodes[0]} exited")
            if pause_workers and line.startswith("round "):
                self._throttle.pause(2)
            if join_match := re.match(r"cluster: (\w+) joins", line):
                self._throttle.set_duty_cycle(self._nodes[join_match[1]], WORKERS[join_match[1]][0])
            pending_patterns = {pattern for pattern in pending_patterns if not re.search(pattern, line)}
        return line

    def _wait_for_line(self, process, pattern):
        for line in process.stdout:
            click.echo(line, nl=False)
            if match := re.search(pattern, line):
                return match
        raise click.ClickException(f"samebits exited early with code {process.wait()}")


def _terminate_process(process):
    if process.poll() is None:
        pids = list_process_tree(process.pid)
        process.terminate()
        process.wait()
        send_signal([pid for pid, command in pids.items() if command.startswith("ray::")], signal.SIGKILL)


def _check_release(output_directory):
    """Yield the checks that a third party would run. The ledger is parsed without samebits."""
    header, *events = map(json.loads, (output_directory / "rounds" / "ledger.jsonl").read_text().splitlines())
    merged = [
        batch for event in events for contribution in event.get("shares", ()) for batch in contribution["batches"]
    ]
    yield "every batch is merged exactly once", sorted(merged) == list(range(header["batches"]))
    for claim, arguments in {
        "the files match the manifest": ["verify", output_directory / "manifest.json"],
        "the log passes the audit": ["audit", output_directory / "rounds" / "train.log"],
        "a single-process replay gives the same weights": ["replay", output_directory],
    }.items():
        with start_samebits(*arguments) as process:
            click.echo(process.stdout.read())
        yield claim, process.returncode == 0


@click.command()
@click.option(
    "--out",
    type=click.Path(path_type=Path, resolve_path=True),
    default="out/cluster",
    help="The output directory, which must be empty.",
)
@click.option("--batches", default=1200, help="The number of batches to train on.")
@click.option(
    "--namespaces", is_flag=True, help="Give each node network and mount namespaces, and inject a network partition."
)
@click.option("--in-namespace", is_flag=True, hidden=True)
def main(out, batches, namespaces, in_namespace):
    if namespaces and not in_namespace:
        # The namespace has no network access, so install the environments first.
        Toolchain(Cache.from_environment()).provide(ToolRequirements(environments=ENVIRONMENTS, ray=True))
        unshare_command = [
            "unshare",
            "-Urnpf",
            "--mount-proc",
            "--kill-child",
            "sh",
            "-c",
            'ip link set lo up && "$@"',
            "sh",
        ]
        os.execvp("unshare", [*unshare_command, sys.executable, "-m", "tests.drill", *sys.argv[1:], "--in-namespace"])
    if out.exists() and any(out.iterdir()):
        raise click.BadParameter(f"{out} is not empty", param_hint="--out")
    # A random seed prevents a cache hit.
    round_options = {"round_seconds": ROUND_SECONDS, "grace_seconds": 10, "checkpoint_interval": CHECKPOINT_INTERVAL}
    write_recipe(out, num_batches=batches, seed=secrets.randbelow(10**9), **round_options)
    with ExitStack() as stack:
        cache = Cache.from_environment()
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(stack.enter_context(cache.create_scratch_directory()) / "token")
        hidden_directories = [out, cache.root / "store", cache.root / "unfinished", Path("/dev/shm")]
        for directory in hidden_directories:
            directory.mkdir(parents=True, exist_ok=True)
        network = stack.enter_context(
            closing(NamespaceNetwork(hidden_directories) if namespaces else LoopbackNetwork())
        )
        results = {"the release succeeds": Drill(out, network, stack).run() == 0}
    results |= _check_release(out)
    for claim, passed in results.items():
        print_status(f"{'ok' if passed else 'FAILED'}: {claim}")
    sys.exit(not all(results.values()))


main()
