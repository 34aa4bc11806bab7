"""An interrupted run leaves no partial file, and the next run resumes."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.builds import list_executed_steps
from tests.support.cli import ROOT, run_samebits, start_samebits, wait_for_result
from tests.support.models import compute_sha256
from tests.support.prerequisites import require_program


def assert_files_intact(release, output_directory):
    for path in (release.cache / "store/files").glob("*"):
        assert compute_sha256(path) == path.name
    listed = json.loads(release.manifest.read_text())["files"]
    for path in output_directory.rglob("*.gguf"):
        assert compute_sha256(path) == listed[path.relative_to(output_directory).as_posix()]["sha256"]
    assert not list(output_directory.rglob("*.part"))


def clear_store(release):
    for entry in (release.cache / "store").glob("*/*"):
        entry.unlink()


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_interrupted_run_resumes_after_last_finished_step(released, tmp_path, signal_number, code):
    clear_store(released)
    arguments = ["reproduce", released.recipe, "--out", tmp_path / "new"]
    run = start_samebits(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert any("] mix: started" in line for line in run.stderr)
    run.send_signal(signal_number)
    outcome = wait_for_result(run)
    assert (outcome.exit_code, "Traceback" in outcome.stderr) == (code, False)
    assert_files_intact(released, tmp_path / "new")

    resumed = run_samebits(*arguments)
    assert resumed.exit_code == 0
    assert "mix" in list_executed_steps(resumed)
    assert {"bf16", "q8_0", "imatrix"}.isdisjoint(list_executed_steps(resumed))
    assert not list((released.cache / "scratch").iterdir())


def test_unsandboxed_step_exits_with_parent(tmp_path):
    script = f"""
from pathlib import Path
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.sandbox import NO_SANDBOX
from samebits._pinned.toolchain.provider import Tools
from samebits._reproduce.engine.step_process import StepProcess
from tests.support.probe import Probe
step = Probe(kind="probe", does="linger", target={str(tmp_path / "started")!r})
with Cache.from_environment().lock("step") as lock:
    StepProcess(step, {{}}, Tools(llama_cpp="none"), 1, NO_SANDBOX).run(Path({str(tmp_path)!r}), lock=lock)
"""
    os.mkfifo(tmp_path / "started")
    with (
        subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as command,
        (tmp_path / "started").open() as started,
    ):
        command.kill()
        assert started.read() == "stopped"
    assert not (tmp_path / "out/result.txt").exists()


def test_random_kills_and_full_disks():
    require_program("unshare")
    drill = [sys.executable, "-m", "tests.faults", "--kills", "4", "--full-disks", "1"]
    assert "After each of 5 faults" in subprocess.check_output(drill, cwd=ROOT, text=True)


def test_concurrent_runs_build_each_step_once(released, tmp_path):
    clear_store(released)
    runs = [start_samebits("reproduce", released.recipe, "--out", tmp_path / name) for name in ("one", "two")]
    outcomes = [wait_for_result(run) for run in runs]
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]
    assert sum(len(list_executed_steps(outcome)) for outcome in outcomes) == 8


@pytest.mark.parametrize(("disk", "size"), [("out", "4m"), ("cache", "2m"), ("cache", "6m")])
def test_full_disk_is_reported_and_recoverable(released, tmp_path, disk, size):
    (small := tmp_path / "small").mkdir()
    output_directory, cache = (small / "out", released.cache) if disk == "out" else (tmp_path / "new", small)
    rebuild = shlex.join(
        [sys.executable, "-m", "samebits", "reproduce", str(released.recipe), "--out", str(output_directory)]
    )
    script = f"""
        mount -t tmpfs -o size={size} tmpfs "$SMALL" || exit
        ln -s "$SHARED/llama.cpp" "$SHARED/environments" "$SMALL"
        {rebuild} 2> "$LOG"; echo "first $?"
        find "$SMALL" -type f | grep -E '[.]gguf$|[.]part$|/store/files/' | xargs -r sha256sum
        mount -o remount,size=200m tmpfs "$SMALL"
        {rebuild} > /dev/null; echo "second $?"
    """
    variables = {"SMALL": small, "SHARED": released.cache, "LOG": tmp_path / "log", "SAMEBITS_CACHE": cache}
    completed = subprocess.run(
        [require_program("unshare"), "-Urm", "sh", "-c", script],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    first, *remaining_files, second = completed.stdout.splitlines()
    assert (first, second) == ("first 3", "second 0"), completed.stderr + (tmp_path / "log").read_text()
    error_output = (tmp_path / "log").read_text()
    assert "No space left on device" in error_output
    assert "Traceback" not in error_output
    steps = json.loads(released.manifest.read_text())["steps"].values()
    assert {line.split()[0] for line in remaining_files} <= {
        digest for step in steps for digest in step["outputs"].values()
    }
