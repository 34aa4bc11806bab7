"""Two releases with different names, and different caches, that write to one directory."""

import time
from pathlib import Path

import pytest
import tomlkit

from samebits._reproduce.release import commands
from samebits._reproduce.release.output_directory import OutputDirectory
from tests.support.cli import run_samebits, start_samebits, wait_for_result
from tests.support.models import compute_sha256


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_recipe(name, directory):
    Path(directory).mkdir(exist_ok=True)
    (text_path := Path(directory, f"{name}-input.txt")).write_text(name)
    inputs = {"text": {"path": ".", "files": {text_path.name: compute_sha256(text_path)}}}
    steps = {"copy": {"kind": "join", "corpus": "text", "publish": f"{name}.txt"}}
    recipe = Path(directory, f"{name}.toml")
    recipe.write_text(tomlkit.dumps({"name": name, "llama_cpp": "b10355", "inputs": inputs, "steps": steps}))
    return recipe


def start_release(recipe, output_directory):
    return start_samebits(
        "release", recipe, "--out", output_directory, env={"SAMEBITS_CACHE": Path("cache-b").absolute()}
    )


def wait_until_exited_or_blocked(process):
    """/proc/locks marks a process that waits for a lock with an arrow."""
    while process.poll() is None:
        locks = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        if any("->" in fields and str(process.pid) in fields for fields in locks):
            return
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("recipe_directory_b", "output_a", "output_b"),
    [("b", "out", "out"), ("a", "out-a", "out-b"), ("a", "a", "a")],
    ids=["same-output", "same-recipe-directory", "both"],
)
def test_release_that_finishes_second_is_refused(monkeypatch, recipe_directory_b, output_a, output_b):
    recipe_a, recipe_b = write_recipe("a", "a"), write_recipe("b", recipe_directory_b)
    build_again = commands.verify_second_build

    def release_b_during_build(*arguments, **options):
        assert wait_for_result(start_release(recipe_b, output_b)).exit_code == 0
        return build_again(*arguments, **options)

    monkeypatch.setattr(commands, "verify_second_build", release_b_during_build)
    assert run_samebits("release", recipe_a, "--out", output_a).exit_code == 2
    assert run_samebits("verify", recipe_b.with_name("manifest.json"), "--files", output_b).exit_code == 0
    assert (Path(output_b, "b.txt").read_text(), Path(output_a, "a.txt").exists()) == ("b", False)


def test_release_that_starts_during_a_write_is_refused(monkeypatch):
    recipe_a, recipe_b = write_recipe("a", "a"), write_recipe("b", "b")
    remove_stale_files, processes = OutputDirectory.remove_stale_files, []

    def start_b_during_write(directory, names):
        if not processes:
            processes.append(start_release(recipe_b, "out"))
            wait_until_exited_or_blocked(processes[0])
        remove_stale_files(directory, names)

    monkeypatch.setattr(OutputDirectory, "remove_stale_files", start_b_during_write)
    assert (run_samebits("release", recipe_a, "--out", "out").exit_code, wait_for_result(processes[0]).exit_code) == (
        0,
        2,
    )
    assert run_samebits("verify", "out/manifest.json").exit_code == 0
    assert (Path("out/a.txt").read_text(), Path("b/manifest.json").exists()) == ("a", False)
