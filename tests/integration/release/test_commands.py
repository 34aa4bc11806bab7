import getpass
import json
import shutil
from pathlib import Path

import pytest

from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from tests.support.builds import list_executed_steps
from tests.support.cli import ROOT, run_samebits
from tests.support.models import compute_sha256, flip_bit
from tests.support.recipes import replace_in_file


def hash_directory(directory):
    return {path.relative_to(directory): compute_sha256(path) for path in directory.rglob("*") if path.is_file()}


def run_rebuild(release, *options):
    return run_samebits("reproduce", release.recipe, "--out", release.output_directory, "--json", *options)


def test_fresh_rebuild_is_identical(released, tmp_path):
    output_directory = tmp_path / "again"
    outcome = run_samebits("reproduce", released.recipe, "--fresh", "--jobs", 1, "--out", output_directory, "--json")
    assert (outcome.exit_code, outcome.get_checks("mismatch")) == (0, [])
    assert hash_directory(output_directory) == hash_directory(released.output_directory)


def test_output_directory_is_self_contained(released):
    assert run_samebits("verify", released.output_directory / "manifest.json").exit_code == 0
    assert (released.output_directory / "recipe.toml").read_bytes() == released.recipe.read_bytes()
    assert released.manifest.read_bytes() == (released.output_directory / "manifest.json").read_bytes()


def test_manifest_has_verdicts_and_no_host_paths(released_once):
    text = released_once.manifest.read_text()
    manifest = json.loads(text)
    assert {name: gate["verdict"] for name, gate in manifest["gates"].items()} == {"q8_0": "PASS", "mix": "FAIL"}
    assert manifest["steps"]["text"]["seed"] == 1
    for private in (released_once.output_directory.parent, released_once.cache.parent, ROOT, f"/{getpass.getuser()}/"):
        assert str(private) not in text


def test_rebuild_without_manifest_is_incomplete(released):
    released.manifest.unlink()
    outcome = run_rebuild(released)
    assert (outcome.exit_code, outcome.json["verdict"]) == (3, "incomplete")
    assert outcome.get_codes("unchecked") == {("tiny", "rebuild.no_manifest")}
    assert not released.manifest.exists()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"verdict": "FAIL"', '"verdict": "PASS"', ("gate mix", "rebuild.gate_field", "verdict")),
        ('"positions": 512.0', '"positions": 5120', ("gate q8_0", "rebuild.gate_metric", "positions")),
        ('"value": "Tiny"', '"value": "Huge"', ("tiny-BF16.gguf", "file.key", "general.name")),
    ],
)
def test_false_manifest_value_is_mismatch(released, old, new, expected):
    replace_in_file(released.manifest, old, new)
    published = released.manifest.read_bytes()
    outcome = run_rebuild(released)
    assert (outcome.exit_code, outcome.get_targets()) == (1, {expected})
    assert released.manifest.read_bytes() == published


def test_different_toolchain_or_version_is_note(released):
    replace_in_file(released.manifest, '"llama_cpp": "b', '"llama_cpp": "earlier-b')
    replace_in_file(released.manifest, '"samebits": "', '"samebits": "0.0.')
    outcome = run_rebuild(released)
    assert outcome.exit_code == 0
    assert {
        ("toolchain", "rebuild.environment", "llama_cpp"),
        ("samebits", "rebuild.environment", "version"),
    } <= outcome.get_targets("note")


def test_reproduce_does_not_overwrite_published_manifest(released, tmp_path):
    (download := tmp_path / "download").mkdir()
    shutil.copy(released.manifest, download)
    for output_directory in (released.recipe.parent, download):
        before = hash_directory(output_directory)
        assert run_samebits("reproduce", released.recipe, "--out", output_directory).exit_code == 2
        assert hash_directory(output_directory) == before


def test_rejects_manifest_of_another_release(released):
    replace_in_file(released.recipe, 'name = "tiny"', 'name = "other"')
    for command in (["reproduce"], ["release", "--replace"]):
        outcome = run_samebits(*command, released.recipe, "--out", released.output_directory)
        assert (outcome.exit_code, "'tiny'" in outcome.stderr) == (2, True)


def test_from_uses_published_files(released, tmp_path):
    shutil.rmtree(released.cache / "store")
    arguments = ["reproduce", released.recipe, "--out", tmp_path / "new", "--from", "mix", "--json"]
    absent = run_samebits(*arguments)
    assert (absent.exit_code, "tiny-BF16.gguf" in absent.stderr) == (3, True)

    outcome = run_samebits(*arguments, "--files", released.output_directory)
    assert outcome.exit_code == 0
    assert {"bf16", "q8_0", "imatrix"}.isdisjoint(list_executed_steps(outcome))
    depths = {check["subject"]: check["depth"] for check in outcome.get_checks("ok") if check["code"] == "file.sha256"}
    assert (depths["tiny-Q8_0.gguf"], depths["tiny-IQ4_NL-mix.gguf"]) == ("verify", "reproduce")
    assert ("tiny-Q8_0.gguf", "rebuild.reused") in outcome.get_codes("note")


def test_from_skips_unneeded_steps(recipe_of, tmp_path):
    def build_copy_step(source, **fields):
        return {"does": "copy", "source": source, **fields}

    recipe = recipe_of(
        {"note": {"note.txt": b"one"}},
        slow=build_copy_step("note", target="slow"),
        weights=build_copy_step("slow", publish="weights.txt"),
        text=build_copy_step("note", target="text"),
        first=build_copy_step("weights", target="first", publish="first.txt"),
        second=build_copy_step("text", target="second", publish="second.txt"),
    )
    assert run_samebits("release", recipe, "--out", tmp_path / "dist").exit_code == 0
    arguments = ["reproduce", recipe, "--from", "first", "--files", tmp_path / "dist", "--json"]
    environment = {"SAMEBITS_CACHE": tmp_path / "empty"}
    plan = run_samebits(*arguments, "--plan", env=environment).json["plan"]
    assert [row["action"] for row in plan] == ["skipped", "published", "run", "run", "may run"]

    outcome = run_samebits(*arguments, env=environment)
    assert (outcome.exit_code, set(list_executed_steps(outcome))) == (0, {"text", "first", "second"})
    notes = {check["code"]: check["actual"] for check in outcome.get_checks("note")}
    assert notes["rebuild.skipped_steps"] == "slow"


def test_from_rejects_corrupt_published_file(released, tmp_path):
    shutil.rmtree(released.cache / "store")
    flip_bit(released.output_directory / "tiny-BF16.gguf", 50_000)
    outcome = run_samebits(
        "reproduce", released.recipe, "--out", tmp_path / "new", "--from", "q8_0", "--files", released.output_directory
    )
    assert (outcome.exit_code, "tiny-BF16.gguf" in outcome.stderr) == (1, True)


def test_release_requires_replace_to_overwrite_manifest(recipe_of):
    note = {"note": {"note.txt": b"one"}}
    recipe = recipe_of(note, step={"does": "copy", "source": "note", "publish": "copy.txt"})
    assert run_samebits("release", recipe).exit_code == 0
    first = compute_sha256(recipe.with_name("manifest.json"))
    recipe_of(note, step={"does": "copy", "source": "note", "target": "more", "publish": "copy.txt"})
    assert (run_samebits("release", recipe).exit_code, compute_sha256(recipe.with_name("manifest.json"))) == (2, first)
    assert run_samebits("release", recipe, "--replace").exit_code == 0
    assert run_samebits("reproduce", recipe).exit_code == 0


def test_release_into_recipe_directory(recipe_of):
    recipe = recipe_of({"note": {"note.txt": b"one"}}, step={"does": "copy", "source": "note", "publish": "copy.txt"})
    assert run_samebits("release", recipe, "--out", recipe.parent).exit_code == 0
    assert run_samebits("verify", recipe.with_name("manifest.json")).exit_code == 0


def test_release_writes_no_manifest_if_builds_differ(recipe_of):
    recipe = recipe_of(dice={"does": "random", "publish": "dice.txt"})
    outcome = run_samebits("release", recipe, "--json")
    assert (outcome.exit_code, outcome.get_codes()) == (1, {("dice.txt", "release.second_build")})
    assert not recipe.with_name("manifest.json").exists()


def test_failed_required_gate_is_recorded_and_fails_release(released):
    replace_in_file(released.recipe, 'rule = "mean_kld <= 0.001"', 'rule = "mean_kld <= 0.001"\nrequired = true')
    outcome = run_samebits("release", released.recipe, "--out", released.output_directory, "--replace", "--json")
    assert (outcome.exit_code, outcome.get_codes()) == (1, {("gate mix", "release.required_gate")})
    assert run_samebits("verify", released.output_directory / "manifest.json").exit_code == 0


def test_replace_keeps_user_files_listed_in_manifest(recipe_of):
    recipe = recipe_of({"note": {"note.txt": b"one"}}, step={"does": "copy", "source": "note", "publish": "copy.txt"})
    run_samebits("manifest", recipe.parent, "-o", manifest := recipe.with_name("manifest.json"))
    replace_in_file(manifest, '"name": "home"', '"name": "test"')
    assert run_samebits("release", recipe, "--out", recipe.parent, "--replace").exit_code == 0
    assert (recipe.exists(), recipe.with_name("note.txt").exists()) == (True, True)


def test_rebuild_does_not_modify_release_directory(recipe_of):
    note, step = {"note": {"note.txt": b"one"}}, {"does": "copy", "source": "note", "publish": "copy.txt"}
    run_samebits("release", recipe_of(note, step=step))
    released = hash_directory(Path("dist/test"))
    assert run_samebits("reproduce", recipe_of(note, step=step | {"target": "more"})).exit_code == 1
    assert hash_directory(Path("dist/test")) == released != {}


def test_rejects_directory_of_another_release(recipe_of, released_once, tmp_path):
    directory = shutil.copytree(released_once.output_directory, tmp_path / "taken")
    outcome = run_samebits("reproduce", recipe_of(dice={"does": "random", "publish": "dice.txt"}), "--out", directory)
    assert (outcome.exit_code, "'tiny'" in outcome.stderr) == (2, True)
    assert hash_directory(directory) == hash_directory(released_once.output_directory)


def test_rejects_recipe_without_publish(recipe_of):
    outcome = run_samebits("release", recipe_of(dice={"does": "random"}))
    assert (outcome.exit_code, "`publish`" in outcome.stderr) == (2, True)


def test_false_unpublished_digest_is_mismatch(released):
    replace_in_file(
        released.manifest,
        json.loads(released.manifest.read_text())["steps"]["text"]["outputs"]["held-out.txt"],
        "0" * 64,
    )
    outcome = run_rebuild(released)
    assert (outcome.exit_code, outcome.get_targets()) == (1, {("step text", "rebuild.step_field", "outputs")})


def test_report_lists_cached_steps(recipe_of):
    recipe = recipe_of({"note": {"n.txt": b"one"}}, step={"does": "copy", "source": "note", "publish": "c.txt"})
    run_samebits("release", recipe)

    def list_cached_steps(*options):
        notes = run_samebits("reproduce", recipe, "--json", *options).get_checks("note")
        return [check["actual"] for check in notes if check["code"] == "rebuild.cached_steps"]

    assert (list_cached_steps(), list_cached_steps("--fresh")) == (["step"], [])


def test_rejects_directory_that_shadows_shipped_release(recipe_of, tmp_path):
    recipe = recipe_of(dice={"does": "random"})
    recipe.parent.rename(tmp_path / "smollm2")
    outcome = run_samebits("reproduce", "smollm2", "--plan")
    assert (outcome.exit_code, "./smollm2" in outcome.stderr) == (2, True)
    assert run_samebits("reproduce", "./smollm2", "--plan", "--json").json["plan"][0]["step"] == "dice"
    # The state that `--out smollm2` leaves.
    shutil.copyfile(BUNDLED_RELEASES / "smollm2/recipe.toml", tmp_path / "smollm2/recipe.toml")
    assert run_samebits("reproduce", "smollm2", "--plan").exit_code == 0


def test_output_that_became_input_is_not_deleted(recipe_of):
    first = {"does": "copy", "source": "note", "publish": "made.txt"}
    recipe = recipe_of({"note": {"note.txt": b"one"}}, step=first)
    assert run_samebits("release", recipe, "--out", recipe.parent).exit_code == 0
    recipe_of({"note": {"made.txt": b"one"}}, step=first | {"publish": "again.txt"})
    assert run_samebits("release", recipe, "--out", recipe.parent, "--replace").exit_code == 0
    assert recipe.with_name("made.txt").read_bytes() == b"one"
