import json
import shutil

import gguf
import numpy as np
import pytest

from samebits._pinned.toolchain.pins import load_pins
from samebits._verify.evaluation.bakeoff.record_builder import build_record
from samebits._verify.evaluation.bakeoff.run import restore_run
from samebits._verify.records.bakeoff import BakeoffRecord
from tests.conftest import make_cache
from tests.support.chat import run_bakeoff_command
from tests.support.cli import run_samebits
from tests.support.forging import claim_other_platform
from tests.support.models import compute_sha256, write_llama
from tests.support.prerequisites import require_program
from tests.support.recipes import replace_in_file

SUITE = "name = 'own'\n" + "".join(
    f"[[questions]]\nid = 'q{number}'\nprompt = 'Well?'\nequals = '{expected}'\n"
    for number, expected in enumerate(["ok", "ok", "ok", "no"])
)
RECIPE = """\
name = "served"
llama_cpp = "{pin}"

[inputs.own]
path = "."
public = true
files = {{ "source.gguf" = "{model}", "own.toml" = "{suite}" }}

[steps.q8_0]
kind = "quantize"
model = "own/source.gguf"
type = "Q8_0"
publish = "served.gguf"

[steps.served]
kind = "bakeoff"
model = "q8_0"
suites = []
suite_files = "own/own.toml"
repetitions = 2
whole_words = true
publish = "bakeoff.json"

[gates.served]
evidence = "served"
rule = "pass_rate >= 75% and failures <= 1"
"""


def write_constant_model(path, word):
    """Write a model that generates `word` and then EOS. Its layers are zero, so each token determines the next."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(write_llama(path, layers=1), "r+").tensors}
    for name in ("token_embd", "output", "blk.0.attn_output", "blk.0.ffn_down"):
        tensors[f"{name}.weight"][:] = 0
    embedding, output = (tensors[f"{name}.weight"].view(np.uint16) for name in ("token_embd", "output"))
    bf16_one, tokens = 0x3F80, [3 + byte for byte in word.encode()]
    embedding[:, 0] = bf16_one
    for index, token in enumerate([*tokens, 2]):
        output[token, index] = bf16_one
        embedding[token, :8] = bf16_one * (np.arange(8) == index + 1)
    return path


@pytest.fixture(scope="module")
def built_release(tmp_path_factory, session_scratch):
    directory = tmp_path_factory.mktemp("served")
    (directory / "own.toml").write_text(SUITE)
    digests = {
        "model": compute_sha256(write_constant_model(directory / "source.gguf", "ok")),
        "suite": compute_sha256(directory / "own.toml"),
    }
    (directory / "recipe.toml").write_text(RECIPE.format(pin=load_pins().default_llama_cpp, **digests))
    cache = {"SAMEBITS_CACHE": make_cache(session_scratch / "served")}
    outcome = run_samebits("release", directory / "recipe.toml", "--out", directory / "out", env=cache)
    assert outcome.exit_code == 0, outcome.stdout + outcome.stderr
    return directory


@pytest.fixture
def release_directory(built_release, tmp_path):
    return shutil.copytree(built_release, tmp_path / "release")


def test_release_requires_whole_words(release_directory):
    recipe = release_directory / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("whole_words = true", ""))
    outcome = run_samebits("release", recipe, "--replace", "--out", release_directory / "out")
    assert (outcome.exit_code, "steps.served" in outcome.stderr, "whole_words" in outcome.stderr) == (2, True, True)
    assert run_samebits("reproduce", recipe, "--plan").exit_code == 0


def forge_evidence(directory, change=lambda evidence: None, edit_manifest=lambda manifest: None):
    """Apply `change` to the evidence and `edit_manifest` to the manifest, and record the new digest."""
    evidence, manifest = (json.loads((directory / name).read_text()) for name in ("bakeoff.json", "manifest.json"))
    change(evidence)
    (path := directory / "bakeoff.json").unlink()
    path.write_text(json.dumps(evidence))
    manifest["files"]["bakeoff.json"] = {"sha256": compute_sha256(path), "size": path.stat().st_size}
    manifest["steps"]["served"]["outputs"]["evidence.json"] = compute_sha256(path)
    edit_manifest(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    (directory / "SHA256SUMS").unlink(missing_ok=True)
    return directory / "manifest.json"


def test_gated_release_verifies_and_remeasures(built_release):
    manifest = json.loads((built_release / "manifest.json").read_text())
    gate, step = manifest["gates"]["served"], manifest["steps"]["served"]
    deep = run_samebits("verify", built_release / "out/manifest.json", "--deep", "--json")

    assert gate["metrics"] == {"pass_rate": 0.75, "checks": 4, "failures": 1, "longest_prompt": 0}
    assert (gate["verdict"], gate["file"]) == ("PASS", "served.gguf")
    assert step["facts"]["timings"]["wall_ms"] > 0
    assert f'"{manifest["samebits"]}"' not in (built_release / "out/bakeoff.json").read_text()
    # The release does not publish the source of its quantized model.
    assert (deep.get_codes(), deep.get_codes("unchecked")) == (set(), {("served.gguf", "quantization.derivation")})
    assert {"gate.regraded_answers", "gate.remeasured_metric"} <= {code for _, code in deep.get_codes("ok")}
    assert run_samebits("audit", built_release / "out/bakeoff.json").exit_code == 0


def test_rebuild_ignores_timings(release_directory, tmp_path):
    outcome = run_samebits("reproduce", release_directory / "recipe.toml", "--out", tmp_path / "rebuilt", "--json")

    manifests = (release_directory / "manifest.json", tmp_path / "rebuilt/manifest.json")
    assert outcome.exit_code == 0
    assert manifests[0].read_bytes() != manifests[1].read_bytes()
    assert run_samebits("diff", *manifests).exit_code == 0


def test_evidence_is_independent_of_clock_and_threads(built_release):
    require_program("faketime")
    conditions = ("--only", "clock", "--only", "threads")

    outcome = run_samebits("vary", built_release / "recipe.toml", "--step", "served", *conditions, "--json")

    assert outcome.get_targets("ok") == {("step served", "vary.variation", name) for name in ("clock", "threads")}


def corrupt_answer(evidence):
    evidence["suites"]["own"]["checks"][0]["attempts"][0]["content"] = "no"


@pytest.mark.parametrize(
    ("forgery", "code", "target"),
    [
        ({"change": corrupt_answer}, "gate.metric", "pass_rate"),
        ({"change": corrupt_answer}, "audit.rule", "suites.own.checks.0.status"),
        (
            {"change": lambda evidence: evidence["samebits"]["served"].update(model_sha256="0" * 64)},
            "gate.model_digest",
            "served.gguf",
        ),
        (
            {"change": lambda evidence: evidence["suites"]["own"].update(file_sha256="0" * 64)},
            "gate.step_input",
            "suite_files",
        ),
        ({"change": lambda evidence: evidence["suites"]["own"]["checks"][3]["attempts"].pop()}, "gate.evidence", None),
        (
            {"edit_manifest": lambda manifest: manifest["steps"]["served"]["parameters"].update(repetitions=30)},
            "gate.step_parameters",
            None,
        ),
    ],
)
def test_verify_detects_forged_evidence(release_directory, forgery, code, target):
    outcome = run_samebits("verify", forge_evidence(release_directory / "out", **forgery), "--json")

    assert ("gate served", code, target) in outcome.get_targets()


def replace_question(evidence):
    """Change a question, and recompute every grade and digest of the record."""
    evidence["suites"]["own"]["checks"][0]["question"]["messages"][0]["content"] = "Say ok."
    evidence.update(build_record(restore_run(BakeoffRecord.model_validate(evidence))))


@pytest.mark.parametrize("suite_name", ["own.toml", "published.txt", None])
@pytest.mark.parametrize(("change", "status"), [(dict, "ok"), (replace_question, "mismatch")])
def test_verify_checks_questions_against_suite_file(release_directory, suite_name, change, status):
    def edit_manifest(manifest):
        if suite_name == "published.txt":
            manifest["files"][suite_name] = {"sha256": compute_sha256(release_directory / "own.toml")}

    if suite_name:
        shutil.copy(release_directory / "own.toml", release_directory / "out" / suite_name)

    outcome = run_samebits("verify", forge_evidence(release_directory / "out", change, edit_manifest), "--json")

    assert ("gate served", "gate.suite_file", "own.toml") in outcome.get_targets(status if suite_name else "note")


def substitute_model(directory, is_other_platform):
    """Replace the model, and make the evidence of the original model name the new digest."""

    def edit_manifest(manifest):
        manifest["files"]["served.gguf"] = {"sha256": digest}
        manifest["steps"]["q8_0"]["outputs"] = dict.fromkeys(manifest["steps"]["q8_0"]["outputs"], digest)
        if is_other_platform:
            claim_other_platform(manifest)

    (path := directory / "out/served.gguf").unlink()
    digest = compute_sha256(write_constant_model(path, "no"))
    return forge_evidence(
        directory / "out", lambda evidence: evidence["samebits"]["served"].update(model_sha256=digest), edit_manifest
    )


@pytest.mark.parametrize(
    ("is_other_platform", "code", "target"),
    [(False, "gate.remeasured_output", None), (True, "platform.metric", "flipped_share")],
)
def test_only_deep_detects_substituted_model(release_directory, is_other_platform, code, target):
    manifest = substitute_model(release_directory, is_other_platform)

    assert "gate served" not in {subject for subject, _ in run_samebits("verify", manifest, "--json").get_codes()}
    assert ("gate served", code, target) in run_samebits("verify", manifest, "--deep", "--json").get_targets()


def test_rebuild_on_other_platform_compares_grades(release_directory, tmp_path):
    forge_evidence(release_directory, edit_manifest=claim_other_platform)

    outcome = run_samebits("reproduce", release_directory / "recipe.toml", "--out", tmp_path / "rebuilt", "--json")

    assert outcome.exit_code == 0, outcome.get_checks("mismatch")
    assert ("bakeoff.json", "platform.metric", "flipped_share") in outcome.get_targets("ok")


def test_rejects_step_without_suites(release_directory):
    replace_in_file(release_directory / "recipe.toml", 'suite_files = "own/own.toml"\n', "")

    assert (
        "suite_files"
        in run_samebits("reproduce", release_directory / "recipe.toml", "--out", release_directory / "rebuilt").stderr
    )


def test_evidence_is_identical_under_landlock(built_release, tmp_path):
    outcome = run_samebits(
        "reproduce", built_release / "recipe.toml", "--out", tmp_path, env={"SAMEBITS_SANDBOX": "landlock"}
    )
    assert (outcome.exit_code, "Landlock" in outcome.stderr) == (0, True), outcome.stderr


def test_context_prompts_fit_byte_vocabulary(built_release, tmp_path):
    _, record = run_bakeoff_command(built_release / "out/served.gguf", tmp_path, "--suites", "context")

    rows = record["context"]["targets"]
    assert {(row["content"], row["finish_reason"]) for row in rows} == {("ok", "stop")}


def test_command_records_model_digest_and_toolchain(built_release, tmp_path):
    outcome, record = run_bakeoff_command(
        built_release / "out/served.gguf", tmp_path, "--suite-file", built_release / "own.toml"
    )

    served = record["samebits"]["served"]
    assert (outcome.exit_code, outcome.get_targets()) == (1, {("own", "bakeoff.question", "q3")})
    assert record["failures"][0]["failure_classes"] == ["deterministic_check_failed"]
    assert served["model_sha256"] == compute_sha256(built_release / "out/served.gguf")
    assert served["sandbox"] == "bubblewrap" and ("sandbox", "verify.sandbox") in outcome.get_codes("note")
    assert served["llama_cpp"] == load_pins().default_llama_cpp and "build-" in served["platform"]
