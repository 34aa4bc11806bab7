import json

import pytest

from samebits._reproduce.engine.step_process import StepProcess
from tests.support.builds import find_store_entry, list_executed_steps
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256, flip_bit
from tests.support.probe import Probe
from tests.support.recipes import replace_in_file


def get_plan(recipe, *options):
    steps = run_samebits("reproduce", recipe, "--plan", "--json", *options).json["plan"]
    return {row["step"]: (row["action"], row["why"]) for row in steps if row["action"] != "stored"}


def run_rebuild(release):
    return run_samebits("reproduce", release.recipe, "--out", release.output_directory, "--json")


def test_unchanged_release_runs_no_step(released):
    assert get_plan(released.recipe) == {}
    outcome = run_rebuild(released)
    assert (outcome.exit_code, set(list_executed_steps(outcome))) == (0, set())


def test_changed_parameter_reruns_only_dependents(released):
    run_rebuild(released)
    replace_in_file(released.recipe, "chunks = 4", "chunks = 3")
    assert get_plan(released.recipe) == {
        "imatrix": ("run", "parameter chunks changed from 4 to 3"),
        "mix": ("may run", "it reads imatrix, which may change"),
        "score-mix": ("may run", "it reads mix, which may change"),
    }
    outcome = run_rebuild(released)
    assert set(list_executed_steps(outcome)) == {"imatrix", "mix", "score-mix"}
    assert outcome.exit_code == 1
    assert ("step imatrix", "recipe.field", "parameters.chunks") in outcome.get_targets()
    assert {subject for subject, _ in outcome.get_codes()} >= {"evidence/imatrix.gguf", "tiny-IQ4_NL-mix.gguf"}
    assert "tiny-Q8_0.gguf" not in {subject for subject, _ in outcome.get_codes()}


def test_step_with_unchanged_input_is_cached(released):
    replace_in_file(released.recipe, "calibration_characters = 2000", "calibration_characters = 3000")
    executed = set(list_executed_steps(run_rebuild(released)))
    assert {"text", "imatrix"} <= executed
    assert not {"reference", "score-q8_0"} & executed


def test_changed_rule_or_publish_name_runs_no_step(released):
    replace_in_file(released.recipe, "mean_kld <= 0.001", "mean_kld <= 9")
    replace_in_file(released.recipe, "evidence/mix.json", "evidence/other.json")
    outcome = run_rebuild(released)
    assert set(list_executed_steps(outcome)) == set()
    assert {
        ("gate mix", "recipe.field", "rule"),
        ("gate mix", "rebuild.gate_field", "verdict"),
        ("evidence/mix.json", "rebuild.file", None),
    } <= outcome.get_targets()


def test_plan_runs_and_fetches_nothing(released, tmp_path):
    empty = tmp_path / "empty cache"
    outcome = run_samebits("reproduce", "--plan", env={"SAMEBITS_CACHE": empty})
    assert (outcome.exit_code, "it has not been built yet" in outcome.stdout, list(empty.iterdir())) == (0, True, [])
    assert set(get_plan(released.recipe, "--fresh").values()) == {("run", "--fresh")}


def test_llama_cpp_pin_invalidates_only_its_users(released):
    run_rebuild(released)
    changed = get_plan(released.recipe, "--llama-cpp", "b10353")
    assert "text" not in changed
    assert "the toolchain's llama.cpp changed" in changed["bf16"][1]


@pytest.mark.parametrize("damage", ["flipped file", "missing file", "cut entry", "edited entry"])
def test_corrupt_store_entry_is_rebuilt(released, damage):
    step = json.loads(released.manifest.read_text())["steps"]["q8_0"]
    file = released.cache / "store/files" / step["outputs"]["model.gguf"]
    entry = find_store_entry(released.cache, step)
    file.chmod(0o644)
    {
        "flipped file": lambda: flip_bit(file, 100_000),
        "missing file": file.unlink,
        "cut entry": lambda: entry.write_text(entry.read_text()[:50]),
        "edited entry": lambda: replace_in_file(entry, '"Q8_0"', '"Q8_1"'),
    }[damage]()
    assert get_plan(released.recipe)["q8_0"] == ("run", "its stored result is damaged")
    outcome = run_rebuild(released)
    assert (outcome.exit_code, set(list_executed_steps(outcome)), compute_sha256(file)) == (0, {"q8_0"}, file.name)


def test_rejects_changed_local_input_even_if_cached(released):
    corpus = released.recipe.with_name("corpus.txt")
    pinned = compute_sha256(corpus)
    corpus.write_text("edited")
    outcome = run_rebuild(released)
    assert outcome.exit_code == 2
    assert all(word in outcome.stderr for word in ("corpus.txt", pinned, compute_sha256(corpus)))


def test_input_option_overrides_directory(recipe_of, tmp_path):
    recipe = recipe_of(
        {"note": {"note.txt": b"moved away"}}, step={"does": "copy", "source": "note", "publish": "copy.txt"}
    )
    recipe.with_name("note.txt").rename(tmp_path / "note.txt")
    absent = run_samebits("release", recipe)
    assert (absent.exit_code, "--input" in absent.stderr) == (3, True)
    assert run_samebits("release", recipe, "--input", f"note={tmp_path}").exit_code == 0


def test_tool_failure_shows_command_and_output(released):
    replace_in_file(released.recipe, 'type = "Q8_0"', 'type = "IQ1_S"')
    outcome = run_rebuild(released)
    assert outcome.exit_code == 2
    assert "step q8_0: llama-quantize" in outcome.stderr
    assert "in/model/model.gguf unordered.gguf IQ1_S" in outcome.stderr
    assert "  | " in outcome.stderr
    assert "imatrix" in outcome.stderr.split("  | ", 1)[1]


def test_offline_rebuild_uses_only_cache(released, tmp_path):
    assert (
        run_samebits("reproduce", released.recipe, "--out", released.output_directory, "--offline", "--fresh").exit_code
        == 0
    )
    outcome = run_samebits(
        "reproduce",
        released.recipe,
        "--out",
        released.output_directory,
        "--offline",
        env={"SAMEBITS_CACHE": tmp_path / "empty"},
    )
    assert (outcome.exit_code, "--offline" in outcome.stderr) == (3, True)


def test_input_edited_during_build_stores_no_result(recipe_of, monkeypatch, cache):
    recipe = recipe_of({"note": {"note.txt": b"pinned"}}, step={"does": "copy", "source": "note", "publish": "c.txt"})
    run = StepProcess.run

    def edit_then_run(*arguments):
        recipe.with_name("note.txt").write_text("edited")
        return run(*arguments)

    monkeypatch.setattr(StepProcess, "run", edit_then_run)
    outcome = run_samebits("release", recipe)
    assert (outcome.exit_code, "note.txt" in outcome.stderr) == (2, True)
    assert not list(cache.root.glob("store/*/*"))


def test_no_step_starts_after_failure(recipe_of, monkeypatch):
    monkeypatch.setattr(Probe, "uses_all_cores", True)
    outcome = run_samebits("reproduce", recipe_of(**{name: {"does": "fail"} for name in "abcd"}), "--jobs", 4)
    assert (outcome.exit_code, len(set(list_executed_steps(outcome))), "requested failure" in outcome.stderr) == (
        2,
        1,
        True,
    )


def test_offline_rejects_hub_files(released, tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish("acme/tiny", released.output_directory)
        outcome = run_samebits(
            "reproduce", released.recipe, "--out", released.output_directory, "--offline", "--files", address
        )
    assert (outcome.exit_code, "--offline" in outcome.stderr) == (3, True)
