"""What a build checks before it compiles anything, and while a step runs."""

import threading
import time
from dataclasses import replace

import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import interpreters, process
from samebits._pinned.toolchain import environments, provider
from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from tests.drill.recipe import write_recipe
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_program
from tests.support.probe import Probe


@pytest.fixture
def compiler_calls(monkeypatch):
    """Replace the compiler with a program that takes a minute. The list has an entry for each call."""
    calls = []

    def compile_slowly(_, names):
        if names:
            calls.append(names)
            process.run_command(["/bin/sleep", "60"])
        return {}

    monkeypatch.setattr(LlamaBuild, "provide_programs", compile_slowly)
    return calls


def test_missing_wheel_is_reported_before_compiling(recipe_of, compiler_calls, tmp_path, monkeypatch):
    locks = tmp_path / "locks"
    locks.mkdir()
    (locks / "compiler.txt").write_bytes((environments.LOCKS_DIRECTORY / "compiler.txt").read_bytes())
    (locks / "absent.txt").write_text(f"absent==1.0 --hash=sha256:{'0' * 64}\n")
    monkeypatch.setattr(environments, "LOCKS_DIRECTORY", locks)
    monkeypatch.setattr(Probe, "get_requirements", lambda _: ToolRequirements(("llama-quantize",), ("absent",)))
    index = {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": locks.as_uri(), "PIP_FIND_LINKS": locks}
    outcome = run_samebits("reproduce", recipe_of(step={"does": "random"}), env=index)
    assert (outcome.exit_code, compiler_calls) == (3, []), outcome.stderr


def test_failed_download_stops_compiler(recipe_of, compiler_calls, monkeypatch):
    monkeypatch.setattr(Probe, "get_requirements", lambda _: ToolRequirements(("llama-quantize",), source=True))

    def fail_to_download(_):
        while not compiler_calls:
            time.sleep(0.01)
        raise Unavailable("the download failed")

    monkeypatch.setattr(Toolchain, "_provide_source", fail_to_download)
    started, thread_count = time.monotonic(), threading.active_count()
    assert run_samebits("reproduce", recipe_of(step={"does": "random"})).exit_code == 3
    assert time.monotonic() - started < 30
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize("is_restored", [False, True])
def test_result_of_modified_program_is_not_stored(recipe_of, cache, tmp_path, monkeypatch, is_restored):
    from samebits._pinned.runtime.integrity import install_program

    (tmp_path / "original").write_text("changed" if is_restored else "original")
    install_program(tmp_path / "original", path := tmp_path / "bin/tool")
    monkeypatch.setattr(Probe, "get_requirements", lambda _: ToolRequirements(("tool",)))
    monkeypatch.setattr(LlamaBuild, "provide_programs", lambda _, names: dict.fromkeys(names, path))
    recipe = recipe_of(step={"does": "write", "target": str(path), "publish": "result.txt"})
    assert run_samebits("release", recipe, "--no-sandbox").exit_code == 3
    assert not list(cache.root.glob("store/*/*"))


@pytest.fixture
def python_without_ray(tmp_path, monkeypatch):
    """Simulate Python 3.15, with a `python3.14` on PATH that fails as a pyenv shim can."""
    current = replace(interpreters.CURRENT_INTERPRETER, version=(3, 15, 0))
    for module in (interpreters, provider):
        monkeypatch.setattr(module, "CURRENT_INTERPRETER", current)
    (shim := tmp_path / "python3.14").write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)
    return shim


def test_cluster_step_without_python_3_14_fails_early(python_without_ray, tmp_path, cache):
    write_recipe(tmp_path, num_batches=60, round_seconds=0.04)
    variables = {"PATH": tmp_path, "RAY_AUTH_TOKEN_PATH": tmp_path / "token"}
    for arguments in (["release", tmp_path, "--out", tmp_path / "out"], ["node"]):
        outcome = run_samebits(*arguments, env=variables)
        assert (outcome.exit_code, "python3.14" in outcome.stderr) == (3, True)
    assert not (cache.root / "store").exists()


def test_failing_shim_does_not_hide_working_python(python_without_ray, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3.14").symlink_to(require_program("python3.14"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{tmp_path / 'bin'}:/usr/bin:/bin")
    assert process.run_command([interpreters.find_ray_interpreter().executable, "-V"]).startswith("Python 3.14")


def test_ray_finds_bash_outside_fixed_path(cache, tmp_path, monkeypatch):
    monkeypatch.setitem(process.SCRUBBED_ENVIRONMENT, "PATH", str(tmp_path))
    tools = Toolchain(cache).provide(ToolRequirements(ray=True))
    assert process.run_command(["bash", "-c", "echo started"], environment=tools.variables) == "started\n"
