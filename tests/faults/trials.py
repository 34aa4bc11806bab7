"""Builds one release on a private tmpfs, and injects faults into runs of it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from samebits._reproduce.recipe.model import RecipeFile
from tests.conftest import make_cache
from tests.support.cli import start_samebits, wait_for_result
from tests.support.models import compute_sha256
from tests.support.recipes import write_tiny_recipe

SIGNAL_TARGETS = [
    *[("SIGKILL", "the command"), ("SIGKILL", "every process")] * 3,
    ("SIGKILL", "a step"),
    ("SIGTERM", "the command"),
    ("SIGINT", "the command"),
    ("SIGHUP", "every process"),
]


def list_descendants(pid):
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                yield child
                yield from list_descendants(child)


class FaultInjector:
    def __init__(self, disk, recipe, options, rng):
        self.disk, self.options, self.rng, self.output_directory = disk, options, rng, disk / "out"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8g", "tmpfs", disk], check=True)
        self.cache = make_cache(disk / "cache")
        self.recipe = recipe or write_tiny_recipe(disk / "home")
        self.commands = [["reproduce"]] * 5 + [["release", "--replace"]] * (not recipe)
        first = wait_for_result(self.start_command(["reproduce" if recipe else "release"]))
        assert first.exit_code == 0, first.stdout + first.stderr
        self.step_seconds = {
            name: float(duration) for name, duration in re.findall(r"\] (\S+): done in ([\d.]+) s", first.stderr)
        }
        self.published = RecipeFile.load(self.recipe).manifest_path
        self.published_bytes = self.published.read_bytes()
        self.steps = json.loads((self.output_directory / "manifest.json").read_bytes())["steps"]
        self.names = set(self.output_directory.rglob("*"))
        started = time.monotonic()
        wait_for_result(self.start_command(["reproduce"]))
        self.idle_seconds = time.monotonic() - started

    def start_command(self, command):
        return start_samebits(
            *command,
            self.recipe,
            "--out",
            self.output_directory,
            *self.options,
            env={"SAMEBITS_CACHE": self.cache, "TMPDIR": self.disk},
            start_new_session=True,
            preexec_fn=lambda: [
                signal.signal(signal_number, signal.SIG_DFL) for signal_number in (signal.SIGINT, signal.SIGHUP)
            ],
        )

    def run_trial(self, fault):
        """Inject `fault` and rerun. Return its description, or a false value if the run finished before the
        fault.
        """
        command, step = self.rng.choice(self.commands), self.rng.choice(sorted(self.steps))
        outputs = self.steps[step]["outputs"]
        for entry in (self.cache / "store/steps").iterdir():
            if json.loads(entry.read_bytes())["result"]["outputs"] == outputs:
                entry.unlink()
        if self.rng.random() < 0.7:
            shutil.rmtree(self.output_directory)
        seconds = self.idle_seconds + (
            self.step_seconds.get(step, 0) if len(command) == 1 else sum(self.step_seconds.values())
        )
        description, outcome = fault(command, seconds)
        # Python's default SIGINT handler applies until the command has started.
        while_starting = "SIGINT" in description and ", in run_callback" not in outcome.stderr
        assert "Traceback" not in outcome.stderr or while_starting, (description, outcome.stderr)
        self.assert_files_intact(require_all=outcome.exit_code == 0)
        following = wait_for_result(self.start_command(command))
        assert following.exit_code == 0, (description, step, outcome.stderr, following.stdout, following.stderr)
        self.assert_files_intact(require_all=True)
        assert set(self.output_directory.rglob("*")) == self.names, (
            description,
            set(self.output_directory.rglob("*")) ^ self.names,
        )
        return outcome.exit_code and f"{command[0]}: {description}"

    def send_signal(self, command, seconds):
        run, (name, target) = self.start_command(command), self.rng.choice(SIGNAL_TARGETS)
        time.sleep(self.rng.uniform(0, seconds))
        descendant_pids = list(list_descendants(run.pid))
        for pid in {
            "the command": [run.pid],
            "a step": descendant_pids[-1:],
            "every process": [run.pid, *descendant_pids],
        }[target]:
            with suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, name))
        return f"{name} to {target}", wait_for_result(run)

    def fill_disk(self, command, seconds):
        """Run with little free space from the start, or remove all free space at a random time."""
        run, is_immediate = self.start_command(command), self.rng.random() < 0.5
        time.sleep(0 if is_immediate else self.rng.uniform(0, seconds))
        used = shutil.disk_usage(self.disk).used
        free_bytes = int(self.rng.random() ** 3 * used / 2) if is_immediate else 0
        # The run may write more in the meantime, and a tmpfs cannot shrink below its used size.
        assert any(self.resize_disk(shutil.disk_usage(self.disk).used + free_bytes) for _ in range(1000))
        outcome = wait_for_result(run)
        assert self.resize_disk("8g")
        assert outcome.exit_code == 0 or (outcome.exit_code == 3 and "No space left" in outcome.stderr), (
            outcome.exit_code,
            outcome.stderr,
        )
        return "a disk with little room" if is_immediate else "a disk that fills", outcome

    def resize_disk(self, size):
        """Remount the tmpfs. Naming the source stops mount from adding earlier options, such as a uid from
        outside the namespace.
        """
        command = ["mount", "-o", f"remount,size={size}", "tmpfs", self.disk]
        return not subprocess.call(command, stderr=subprocess.DEVNULL)

    def assert_files_intact(self, *, require_all):
        assert self.published.read_bytes() == self.published_bytes
        for name, record in json.loads(self.published_bytes)["files"].items():
            if require_all or (self.output_directory / name).exists():
                assert compute_sha256(self.output_directory / name) == record["sha256"], name
