"""Compares the shipped kvist-14b recipe with the record that it was written from."""

import json
import shutil

import pytest

from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.storage.local import LocalFile
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_published_record
from tests.support.recipes import replace_in_file

RELEASE_DIRECTORY = BUNDLED_RELEASES / "kvist-14b"
GGUFS = ["bf16", "q8_0", "q5_0-mix", "imatrix-text", "imatrix-iq4_nl-mix", "iq4_nl-mix"]


def get_plan(*options, recipe="kvist-14b"):
    outcome = run_samebits("reproduce", recipe, "--plan", "--json", "--offline", *options)
    assert outcome.exit_code == 0, outcome.stderr
    return outcome.json


def get_predicted_counts(counts):
    return {(row["of"], row["what"]): row["predicted"] for row in counts}


def load_manifest(path=RELEASE_DIRECTORY / "manifest.json"):
    with LocalFile(path) as source:
        return read_manifest(source)


def test_plan_predicts_published_counts_and_file_sizes():
    plan_tables = get_plan()
    published_rows = [row for row in plan_tables["counts"] if row["published"] is not None]
    assert len(published_rows) > 50
    assert [row for row in published_rows if row["predicted"] != row["published"]] == []
    bf16, q8_0, q5_0, iq4_nl = (row["left_for_the_header"] for row in plan_tables["files"])
    assert bf16 == q8_0 == q5_0 == iq4_nl - 320 == 13_116_736


def test_plan_shows_deviation_from_record(tmp_path):
    directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "home")
    replace_in_file(directory / "recipe.toml", "intermediate_size = 10240", "intermediate_size = 10496")
    replace_in_file(directory / "recipe.toml", "general_steps_per_policy_step = 2", "general_steps_per_policy_step = 3")
    plan_tables = get_plan(recipe=directory)
    assert {row["of"] for row in plan_tables["counts"] if row["agree"] == "NO"} == {"pruning", "a4", "envelope"}
    assert all(row["left_for_the_header"] < 0 for row in plan_tables["files"])


def test_recipe_and_manifest_match_published_record():
    path = require_published_record("kvist-14b-manifest.json")
    assert load_manifest(path) == load_manifest()
    record, recipe = json.loads(path.read_text()), RecipeFile.load("kvist-14b").recipe
    counts, envelope = get_predicted_counts(get_plan()["counts"]), record["envelope"]
    assert [counts[name, "parameters"] for name in ("parent", "pruning")] == record["pruning"]["parameters"]["total"]
    assert counts["general_kd", "general positions"] == record["general_kd"]["tokens"]
    assert counts["envelope", "general positions in all segments"] == envelope["general_tokens"]
    assert recipe.inputs["parent"].files.items() >= record["parent"]["files_sha256"].items()
    segments = {name: step for name, step in recipe.steps.items() if step.kind == "segment"}
    for (name, step), recorded in zip(segments.items(), envelope["segments"], strict=True):
        assert recorded["run"].endswith(name)
        assert recorded["resume"].rpartition("/")[2] in step.resume
        assert [step.first_step, step.max_steps] == recorded["steps"]
        assert (step.kind_weights or None, step.terminator_weight) == (
            recorded["kind_weights"],
            recorded["terminator_weight"],
        )
        assert (step.seed, step.learning_rate, step.warmup_steps) == (
            envelope["seed"],
            envelope["lr"],
            envelope["warmup"],
        )
        assert counts[name, "policy steps"] == recorded["policy_steps"]


def test_rules_give_recorded_thresholds_and_verdicts():
    recipe = RecipeFile.load("kvist-14b").recipe
    recorded = {
        name if name in recipe.gates else name.partition("_")[0]: gate for name, gate in load_manifest().gates.items()
    }
    assert recorded.keys() == recipe.gates.keys()
    metrics = {name: gate.metrics for name, gate in recorded.items()}
    for name, gate in recorded.items():
        assert recipe.parse_rule(name).compute_verdict(gate.metrics, metrics) == gate.verdict
    thresholds = (recipe.parse_rule(name).evaluate(metrics[name], metrics)[0].threshold for name in ("K2", "E4"))
    assert list(thresholds) == pytest.approx([1.62, 0.865], abs=0.001)


def test_each_segment_registers_post_training_gates():
    steps = RecipeFile.load("kvist-14b").recipe.steps.values()
    assert [list(step.rules) for step in steps if step.kind == "segment"] == 11 * [["E1", "E2", "E3", "E4", "E5"]]


def test_missing_inputs_are_reported_before_fetching(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run_samebits("reproduce", "kvist-14b", "--offline")
    assert outcome.exit_code == 3
    assert all(f"\n  {row['input']}: " in outcome.stderr for row in get_plan()["lacking"])
    assert "[imported]" in run_samebits("release", "kvist-14b", "--replace", "--offline").stderr
    assert not list(tmp_path.iterdir())


def test_plan_from_safetensors_runs_only_gguf_steps(tmp_path):
    for name in load_manifest().steps["envelope"].published.values():
        (tmp_path / name).touch()
    plan_tables = get_plan("--from", "bf16", "--files", tmp_path)
    assert [row["step"] for row in plan_tables["plan"] if row["action"] == "run"] == GGUFS
    all_steps, runnable_steps = plan_tables["needs"]
    files = sum(record.size or 0 for record in load_manifest().files.values()) / 1e9
    assert files < runnable_steps["disk_GB"] < 3 * files < all_steps["disk_GB"]


def test_plan_renders_as_text():
    outcome = run_samebits("reproduce", "kvist-14b", "--plan", "--offline")
    assert all(text in outcome.stdout for text in ("14,443,781,760", "first wrong number in bold"))
