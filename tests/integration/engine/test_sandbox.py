import json
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.cli import run_samebits
from tests.support.prerequisites import require_program
from tests.support.sandboxes import simulate_machine

NOTE = {"note": {"note.txt": b"as pinned"}}


@pytest.fixture(params=["bubblewrap", "landlock"])
def select_error(request, tmp_path):
    """Run under each mechanism. The function maps bubblewrap's error text to that mechanism's."""
    with simulate_machine(request.param, tmp_path):
        yield lambda text: text if request.param == "bubblewrap" else "Permission denied"


def assert_fails_only_in_sandbox(recipe, expected_error):
    confined = run_samebits("reproduce", recipe)
    assert confined.exit_code == 2
    assert expected_error in confined.stderr and "Traceback" not in confined.stderr
    assert run_samebits("reproduce", recipe, "--no-sandbox").exit_code == 3


def test_step_cannot_connect_to_loopback(recipe_of, select_error):
    with socket.create_server(("127.0.0.1", 0)) as server:
        recipe = recipe_of(step={"does": "connect", "target": str(server.getsockname()[1])})
        assert_fails_only_in_sandbox(recipe, select_error("Connection refused"))


def test_step_cannot_read_undeclared_file(recipe_of, tmp_path, select_error):
    (secret := tmp_path / "home" / "secret.txt").write_text("beside the declared input")
    recipe = recipe_of(NOTE, step={"does": "read", "target": str(secret), "source": "note"})
    assert_fails_only_in_sandbox(recipe, f"secret.txt: {select_error('No such file')}")


def test_step_cannot_write_to_input(recipe_of, select_error):
    recipe = recipe_of(NOTE, step={"does": "write", "source": "note"})
    outcome = run_samebits("reproduce", recipe)
    assert f"note.txt: {select_error('Read-only file system')}" in outcome.stderr
    assert recipe.with_name("note.txt").read_text() == "as pinned"


@pytest.mark.parametrize("target", ["/loose.txt", "in/source/added.txt", "/dev/loose.txt"])
def test_only_working_directory_is_writable(recipe_of, target):
    require_program("bwrap")
    outcome = run_samebits("reproduce", recipe_of(NOTE, step={"does": "write", "target": target, "source": "note"}))
    assert (outcome.exit_code, "Read-only file system" in outcome.stderr) == (2, True)


@pytest.mark.parametrize("options", [[], ["--no-sandbox"]])
def test_step_has_scrubbed_environment_and_relative_paths(recipe_of, options):
    recipe = recipe_of(NOTE, step={"does": "look", "source": "note", "publish": "seen.json"})
    run_samebits("reproduce", recipe, *options, env={"HF_TOKEN": "secret", "LLAMA_ARG_UBATCH": "7", "TZ": "Asia/Tokyo"})
    observed = json.loads(Path("out/test/seen.json").read_text())
    assert not {"HF_TOKEN", "LLAMA_ARG_UBATCH", "SAMEBITS_CACHE"} & observed["variables"].keys()
    assert (observed["variables"]["TZ"], observed["home"], observed["input"]) == ("UTC", [], "in/source/note.txt")


def test_rejects_symlink_output(recipe_of, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private")
    outcome = run_samebits("release", recipe_of(step={"does": "link", "target": str(secret), "publish": "files"}))
    assert (outcome.exit_code, list(Path("dist/test").iterdir())) == (2, [])


def test_step_cannot_write_outside_working_directory(recipe_of, tmp_path, select_error):
    outcome = run_samebits("reproduce", recipe_of(step={"does": "write", "target": str(tmp_path / "new.txt")}))
    assert f"new.txt: {select_error('No such file')}" in outcome.stderr
    assert not (tmp_path / "new.txt").exists()


def test_cached_result_is_rebuilt_only_under_stronger_sandbox(recipe_of, tmp_path):
    recipe = recipe_of(step={"does": "random", "publish": "random.txt"})

    def run_rebuild(mechanism, *options):
        with simulate_machine(mechanism, tmp_path):
            run_samebits("reproduce", recipe, *options)
        manifest = json.loads(Path("out/test/manifest.json").read_text())
        return Path("out/test/random.txt").read_text(), manifest["steps"]["step"]["hermetic"]

    results = [run_rebuild("none", "--no-sandbox"), run_rebuild("landlock"), run_rebuild("bubblewrap")]
    assert [hermetic for _, hermetic in results] == [False, False, True]
    assert len({text for text, _ in results}) == 3
    assert run_rebuild("landlock") == results[2]


def test_missing_sandbox_requires_no_sandbox_flag(recipe_of, tmp_path, cache):
    recipe = recipe_of(NOTE, step={"does": "copy", "source": "note", "publish": "copy.txt"})
    with simulate_machine("none", tmp_path):
        assert run_samebits("release", recipe).exit_code == 3
        assert not (cache.root / "store").exists()
        assert run_samebits("release", recipe, "--no-sandbox").exit_code == 0


def test_landlock_and_bubblewrap_give_equal_outputs_and_keys(released, tmp_path):
    shutil.rmtree(released.cache / "store")
    with simulate_machine("landlock", tmp_path):
        outcome = run_samebits("reproduce", released.recipe, "--out", tmp_path / "new")
    assert outcome.exit_code == 0, outcome.stderr
    expected, actual = (
        json.loads(path.read_text())["steps"] for path in (released.manifest, tmp_path / "new/manifest.json")
    )
    assert actual == {name: step | {"hermetic": False} for name, step in expected.items()}
