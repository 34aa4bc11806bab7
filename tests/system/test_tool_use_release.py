"""A release of three scripted arms, gated by Kvist's rules."""

import json
import shutil

import pytest

from samebits._pinned.toolchain.pins import load_pins
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.files.scanner import scan_file
from samebits._verify.storage.local import LocalFile
from tests.conftest import make_cache
from tests.support.cli import run_samebits
from tests.support.forging import claim_other_platform
from tests.support.models import compute_sha256
from tests.support.recipes import replace_in_file
from tests.support.scripted_models import AFTER_QUESTION, AFTER_RESULT, EOM, EOT, render_call, write_scripted_model

PROMPTS, TASKS = Environment(seed=1).generate_prompts(20), Environment(seed=1).generate_held_out_tasks(12)
REFUSAL = " to=user<|message|>I cannot."
ARMS = {
    "treated": [
        [AFTER_QUESTION, render_call("weather", city="Oslo"), EOT],
        [AFTER_RESULT, " to=self<|message|>", "Hm.", EOM, AFTER_QUESTION + REFUSAL, EOT],
    ],
    "control": [[AFTER_QUESTION, " and on", " and on"], [AFTER_RESULT, " and on"]],
    "reference": [[AFTER_QUESTION, REFUSAL, EOT], [AFTER_RESULT, REFUSAL]],
}
GATES = {
    "E1": ("well_formed", "treated >= 0.98 and treated > control"),
    "E2": ("valid_calls", "treated >= 0.95"),
    "E3": ("solved", "treated >= control + 15 points and treated >= 0.9 x reference"),
    "E5": ("loops", "treated <= control and treated <= reference + 5 points"),
}
ARM = """
[inputs.{arm}]
path = "."
files = {{ "{arm}.gguf" = "{sha256}" }}

[steps.{arm}-transcripts]
kind = "transcripts"
model = "{arm}"
environment = {{ seed = 1 }}
prompts = 20
tasks = 12
cap = 16
"""
EVIDENCE = "transcripts.json"


@pytest.fixture(scope="module")
def cache_variables(session_scratch):
    """The environment that selects the release's cache, so that a rebuild need not generate again."""
    return {"SAMEBITS_CACHE": make_cache(session_scratch / "gated")}


@pytest.fixture(scope="module")
def gated_release(tmp_path_factory, cache_variables):
    (directory := tmp_path_factory.mktemp("gated") / "release").mkdir()
    text = f'name = "gated"\nllama_cpp = "{load_pins().default_llama_cpp}"\n'
    text += 'scope_tags = { parent_equivalence = "not-claimed" }\n'
    for arm, chains in ARMS.items():
        text += ARM.format(arm=arm, sha256=compute_sha256(write_scripted_model(directory / f"{arm}.gguf", *chains)))
    text += f'[steps.arms]\nkind = "arms"\npublish = "{EVIDENCE}"\n'
    text += "".join(f'{arm} = "{arm}-transcripts"\n' for arm in ARMS)
    for name, (measure, rule) in GATES.items():
        text += f'[gates.{name}]\nevidence = "arms"\nmeasure = "{measure}"\nrule = "{rule}"\n'
    (directory / "recipe.toml").write_text(text)
    outcome = run_samebits(
        "release", directory / "recipe.toml", "--out", directory.with_name("out"), env=cache_variables
    )
    assert outcome.exit_code == 0, outcome.stderr
    return directory


@pytest.fixture
def release_directory(gated_release, tmp_path):
    return shutil.copytree(gated_release, tmp_path / "release")


def forge_transcripts(directory, change, *, edit_manifest=lambda manifest: None):
    """Apply `change` to the transcripts and `edit_manifest` to the manifest, and record the new digests."""

    evidence, manifest = (json.loads((directory / name).read_text()) for name in (EVIDENCE, "manifest.json"))
    change(evidence)
    (directory / EVIDENCE).write_text(json.dumps(evidence))
    with LocalFile(directory / EVIDENCE) as source:
        manifest["files"][EVIDENCE] = scan_file(source, None).record.model_dump(exclude_defaults=True)
    manifest["steps"]["arms"]["outputs"]["evidence.json"] = compute_sha256(directory / EVIDENCE)
    edit_manifest(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def run_verify(directory, *options):
    return run_samebits("verify", directory / "manifest.json", "--json", *options)


def test_manifest_records_counts_of_each_arm(release_directory):
    first_turns = [prompt for prompt in PROMPTS if len(prompt.conversation.turns) == 1]
    with_weather = sum("weather" in [tool.name for tool in prompt.task.tools] for prompt in first_turns)
    refusal_count = sum(task.kind == "missing_tool" for task in TASKS)
    assert 0 < with_weather < len(first_turns) and refusal_count

    manifest = json.loads((release_directory / "manifest.json").read_text())
    facts, gates = manifest["steps"]["arms"]["facts"], manifest["gates"]
    assert facts["counts"]["treated"] == {
        "well_formed": [20, 20],
        "valid_calls": [with_weather, len(first_turns)],
        "solved": [refusal_count, 12],
        "loops": [0, 20],
    }
    assert gates["E5"]["metrics"] == {"treated": 0, "control": 1, "reference": 0}
    assert gates["E2"]["samples"] == {"treated": len(first_turns)}
    assert [gate["verdict"] == "PASS" for gate in gates.values()] == [True, False, refusal_count > 1, True]
    answers = [prompt for prompt in PROMPTS if not prompt.expects_call]
    assert facts["reasoning_length"] == {
        "paired": len(answers),
        "treated_median": 3,
        "treated_p90": 3,
        "reference_median": 0,
        "reference_p90": 0,
        "treated_longer": sum(prompt not in first_turns for prompt in answers),
    }
    assert manifest["scope_tags"] == {"parent_equivalence": "not-claimed"}


def test_regrades_and_audits_without_models(release_directory):
    for arm in ARMS:
        (release_directory / f"{arm}.gguf").unlink()
    assert run_verify(release_directory).exit_code == 0
    assert run_samebits("audit", release_directory / "manifest.json").exit_code == 0
    assert ("gate E3", "gate.remeasurement", "control") in run_verify(release_directory, "--deep").get_targets(
        "unchecked"
    )


def remove_terminator(evidence):
    reply = evidence["treated"]["prompts"][0]["reply"]
    reply["text"] = reply["text"].removesuffix(EOT)


def test_detects_edited_transcript_with_updated_digest(release_directory):
    forge_transcripts(release_directory, remove_terminator)
    assert run_verify(release_directory).get_targets() >= {
        ("gate E1", "gate.metric", "treated"),
        ("gate E1", "gate.verdict", None),
    }


@pytest.mark.parametrize(
    ("change", "identifier"),
    [
        (lambda arm: arm["prompts"].pop(), "20 prompts"),
        (lambda arm: arm["prompts"].reverse(), "`environment`"),
        (lambda arm: arm["prompts"][0]["reply"].update(tokens=17), "`tokens`"),
        (lambda arm: arm["tasks"][0]["replies"].pop(), TASKS[0].id),
        (lambda arm: arm["tasks"][0]["replies"].append(arm["prompts"][0]["reply"]), TASKS[0].id),
        (lambda arm: arm["tasks"][0].update(results=["42"]), "`results`"),
        (lambda arm: arm["trial"].update(cap=999), "`cap`"),
    ],
)
def test_rejects_inconsistent_transcripts(release_directory, change, identifier):
    forge_transcripts(release_directory, lambda evidence: change(evidence["treated"]))
    outcome = run_verify(release_directory)
    assert outcome.exit_code == 1
    mismatch = outcome.get_checks("mismatch")[0]
    assert mismatch["code"] == "gate.evidence" and identifier in mismatch["actual"]


def test_detects_edited_step_records(release_directory):
    def edit_manifest(manifest):
        manifest["steps"]["control-transcripts"]["inputs"]["model"] = "reference"
        manifest["steps"]["treated-transcripts"]["parameters"]["cap"] = 8
        manifest["steps"]["arms"]["facts"]["reasoning_length"]["treated_p90"] = 1
        manifest["gates"]["E5"]["measure"] = "solved"
        manifest["scope_tags"]["parent_equivalence"] = "supported"

    forge_transcripts(release_directory, lambda evidence: None, edit_manifest=edit_manifest)
    assert run_verify(release_directory).get_targets() >= {
        ("gate E1", "gate.step_input", "control"),
        ("gate E1", "gate.step_parameters", "treated"),
        ("gate E1", "gate.step_fact", "reasoning_length"),
        ("gate E5", "recipe.field", "measure"),
        ("gated", "recipe.field", "scope_tags"),
    }


def test_rebuild_detects_edited_measure_and_samples(release_directory, cache_variables, tmp_path):
    manifest = json.loads((release_directory / "manifest.json").read_text())
    manifest["gates"]["E1"]["samples"]["treated"] = 2000
    manifest["gates"]["E5"]["measure"] = "solved"
    (release_directory / "manifest.json").write_text(json.dumps(manifest))
    outcome = run_samebits(
        "reproduce", release_directory / "recipe.toml", "--out", tmp_path / "rebuilt", "--json", env=cache_variables
    )
    assert outcome.get_targets() == {
        ("gate E1", "rebuild.gate_field", "samples"),
        ("gate E5", "recipe.field", "measure"),
    }


def test_deep_detects_edit_that_preserves_counts(release_directory):
    assert run_verify(release_directory, "--deep").exit_code == 0
    forge_transcripts(
        release_directory, lambda evidence: evidence["control"]["prompts"][3]["reply"].update(text=20 * " and off")
    )
    assert run_verify(release_directory).exit_code == 0
    mismatch = run_verify(release_directory, "--deep").get_checks("mismatch")[0]
    assert (mismatch["code"], mismatch["target"]) == ("gate.remeasured_output", "control")
    assert mismatch["actual"] == [PROMPTS[3].id]


@pytest.mark.parametrize(("removed_count", "exit_code"), [(1, 0), (3, 1)])
def test_other_platform_applies_tolerance(release_directory, cache_variables, tmp_path, removed_count, exit_code):
    def remove_loops(evidence):
        for prompt in evidence["control"]["prompts"][:removed_count]:
            prompt["reply"]["text"] = "no loop"

    def edit_manifest(manifest):
        claim_other_platform(manifest)
        manifest["steps"]["arms"]["facts"]["counts"]["control"]["loops"][0] -= removed_count
        manifest["gates"]["E5"]["metrics"]["control"] = (20 - removed_count) / 20

    forge_transcripts(release_directory, remove_loops, edit_manifest=edit_manifest)
    rebuilt = run_samebits(
        "reproduce", release_directory / "recipe.toml", "--out", tmp_path / "rebuilt", "--json", env=cache_variables
    )
    for outcome in (run_verify(release_directory, "--deep"), rebuilt):
        assert outcome.exit_code == exit_code
        assert {(code, target) for _, code, target in outcome.get_targets()} == (
            {("platform.metric", "control loops")} if exit_code else set()
        )


@pytest.mark.parametrize(
    ("old", "new", "identifier"),
    [
        ('measure = "loops"\n', "", "gates.E5"),
        ('"well_formed"', '"wellformed"', "'well_formed'"),
        ('control = "control-transcripts"', 'control = "control"', "'transcripts'"),
        ("seed = 1", "seed = 2", "`environment`"),
        ("treated >= 0.95", "treated >= 95", "'treated >= 95'"),
    ],
)
def test_rejects_invalid_arms_recipe(release_directory, old, new, identifier):
    replace_in_file(release_directory / "recipe.toml", old, new)
    outcome = run_samebits("reproduce", release_directory / "recipe.toml", "--plan")
    assert (outcome.exit_code, identifier in " ".join(outcome.stderr.split())) == (2, True), outcome.stderr
