import json
import shutil
from dataclasses import replace

from samebits._pinned.runtime.cache import Cache
from samebits._reproduce.engine.store import Store
from tests.support.builds import find_store_entry, list_executed_steps
from tests.support.cli import run_samebits
from tests.support.differences import get_cause_codes, get_content_code
from tests.support.models import write_llama

NOTE = {"note": {"note.txt": b"one"}}


def build_copy_step(source, **fields):
    return {"does": "copy", "source": source, **fields}


def run_release(*arguments):
    outcome = run_samebits("release", *arguments, "--replace")
    assert outcome.exit_code == 0, outcome.stderr
    return [name for name in list_executed_steps(outcome) if ":" not in name]


def test_only_changed_steps_are_built_twice(recipe_of):
    recipe = recipe_of(NOTE, a=build_copy_step("note"), b=build_copy_step("a", publish="b.txt"))
    assert run_release(recipe) == ["a", "b", "a", "b"]
    recipe_of(NOTE, a=build_copy_step("note"), b=build_copy_step("a", publish="b.txt", target="more"))
    assert run_release(recipe) == ["b", "b"]
    notes = run_samebits("release", recipe, "--replace", "--json").get_checks("note")
    assert [check["actual"] for check in notes if check["code"] == "release.confirmed_steps"] == ["a, b"]
    assert run_release(recipe, "--fresh") == ["a", "b"]


def test_result_built_once_is_always_rebuilt(recipe_of):
    recipe = recipe_of(dice={"does": "random", "publish": "dice.txt"})
    run_samebits("reproduce", recipe, "--out", "once")
    shutil.copy("once/manifest.json", recipe.parent)
    assert [run_samebits("release", recipe, "--replace").exit_code for _ in range(2)] == [1, 1]


def test_reports_only_first_divergent_step(recipe_of):
    recipe = recipe_of(dice={"does": "random"}, later=build_copy_step("dice", publish="later.txt"))
    outcome = run_samebits("release", recipe, "--json")
    assert {subject for subject, _ in outcome.get_codes()} == {"step dice: result.txt", "later.txt"}
    assert {
        ("step dice", "release.nondeterministic_step"),
        ("step dice: result.txt", "diff.text"),
    } <= outcome.get_codes("note")
    assert not any("later" in subject for subject, _ in outcome.get_codes("note"))


def test_mismatch_is_diagnosed_and_revokes_confirmation(recipe_of, tmp_path):
    step = {"kind": "quantize", "model": "model", "type": "BF16", "publish": "m.gguf"}
    recipe = recipe_of({"model": {"source.gguf": write_llama(tmp_path / "source.gguf")}}, bf16=step)
    assert run_samebits("release", recipe).exit_code == 0
    record = json.loads(recipe.with_name("manifest.json").read_text())["steps"]["bf16"]
    store, outputs_directory = Store(Cache.from_environment()), Cache.from_environment().root / "outputs"
    outputs_directory.mkdir()
    (outputs_directory / "model.gguf").write_bytes(
        (tmp_path / "dist/test/m.gguf").read_bytes().replace(b"Tiny", b"Huge")
    )
    cache_key = find_store_entry(store.root.parent, record).stem
    store.save(cache_key, replace(store.lookup(cache_key), outputs=store.move_outputs(outputs_directory)))

    outcome = run_samebits("release", recipe, "--replace", "--json")
    notes = {check["target"]: check for check in outcome.get_checks("note") if check["code"] == "file.key"}
    assert (outcome.exit_code, notes["general.name"]["actual"]) == (1, "Tiny")
    assert (get_content_code(outcome), bool(get_cause_codes(outcome))) == ("diff.identical_weights", True)
    # The store again has the result that two builds once confirmed, but that confirmation was revoked.
    assert run_release(recipe) == ["bf16"]
