"""The drill's node processes, their optional network and mount namespaces, and CPU throttling."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_THROTTLE_PERIOD_SECONDS = 0.04


def start_samebits(*arguments, command_prefix=(), env=None):
    return subprocess.Popen(
        [*map(str, command_prefix), sys.executable, "-m", "samebits", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def list_process_tree(pid):
    """Return the command lines of process `pid` and its descendants, by process id."""
    table = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True)
    rows = [line.split(None, 2) for line in table.splitlines()]
    commands, pending_rows = {}, [row for row in rows if int(row[0]) == pid]
    while pending_rows:
        row = pending_rows.pop()
        commands[int(row[0])] = row[-1]
        pending_rows += [other for other in rows if other[1] == row[0]]
    return commands


def send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def run_ip(arguments, *, namespace_pid=None):
    enter = ["nsenter", f"--net=/proc/{namespace_pid}/ns/net"] if namespace_pid else []
    subprocess.run([*enter, "ip", *arguments.split()], check=True)


class LoopbackNetwork:
    """Runs all nodes in the current network and mount namespaces."""

    head = "127.0.0.1"

    def add_node(self, name):
        """Return the node's address and the command prefix that starts a process on it."""
        return self.head, []

    def close(self):
        pass


class NamespaceNetwork(LoopbackNetwork):
    """Gives each node a veth link to a bridge, and hides the directories that nodes could otherwise share."""

    head = "10.99.0.1"

    def __init__(self, hidden_directories):
        self._hidden_directories, self._namespace_processes = hidden_directories, []
        for arguments in (
            "link add name hub address 02:00:00:00:00:01 type bridge",
            f"address add {self.head}/24 dev hub",
            "link set hub up",
        ):
            run_ip(arguments)

    def add_node(self, name):
        mount_commands = "".join(f"mount -t tmpfs none '{directory}' && " for directory in self._hidden_directories)
        namespace_process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", f"{mount_commands}echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        namespace_process.stdout.readline()
        self._namespace_processes.append(namespace_process)
        address = f"10.99.0.{1 + len(self._namespace_processes)}"
        run_ip(f"link add name to-{name} type veth peer name eth0 netns {namespace_process.pid}")
        run_ip(f"link set dev to-{name} master hub up")
        for arguments in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run_ip(arguments, namespace_pid=namespace_process.pid)
        return address, ["nsenter", f"--target={namespace_process.pid}", "--net", "--mount"]

    def set_link(self, name, *, up):
        """Attach or detach a node's link. Both ends stay up, so packets are dropped silently."""
        run_ip(f"link set dev to-{name} {'master hub' if up else 'nomaster'}")

    def close(self):
        for namespace_process in self._namespace_processes:
            namespace_process.communicate()


class CpuThrottle:
    """Suspends each worker for a fraction of each period, so that their speeds differ."""

    def __init__(self):
        self._workers, self._pause = {}, 0
        threading.Thread(target=self._run_loop, daemon=True).start()

    def set_duty_cycle(self, node, duty_cycle):
        pids = [pid for pid, command in list_process_tree(node.pid).items() if command.startswith("ray::Worker")]
        self._workers = self._workers | {node.pid: (duty_cycle, pids)}

    def pause(self, seconds):
        """Suspend all workers once, so that the batches do not run out during a slow operation."""
        self._pause = seconds

    def _run_loop(self):
        while True:
            workers, elapsed = sorted(self._workers.values()), 0
            for _, pids in workers:
                send_signal(pids, signal.SIGCONT)
            for duty_cycle, pids in workers:
                time.sleep(_THROTTLE_PERIOD_SECONDS * duty_cycle - elapsed)
                elapsed = _THROTTLE_PERIOD_SECONDS * duty_cycle
                send_signal(pids if duty_cycle < 1 else [], signal.SIGSTOP)
            pause, self._pause = self._pause, 0
            time.sleep(_THROTTLE_PERIOD_SECONDS - elapsed + pause)
