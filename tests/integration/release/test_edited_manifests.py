"""A manifest with omitted or substituted fields is never reported as verified."""

import json

import pytest

import samebits
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.rebuild import RecipeCode
from samebits._verify.core.codes.verification import VerifyCode
from tests.support.cli import run_samebits
from tests.support.forging import save_manifest


@pytest.fixture
def record(released):
    return json.loads(released.manifest.read_text())


@pytest.fixture
def verify(released, record):
    def run_verify(*options):
        save_manifest(released.output_directory, record)
        return run_samebits("verify", released.output_directory, *options)

    return run_verify


@pytest.mark.parametrize(
    "overrides", [{"imported_from": "kvist"}, {"imported_from": "kvist", "samebits": ""}, {"steps": {}}]
)
def test_relaxed_rule_is_detected_for_any_manifest_kind(verify, record, overrides):
    record["gates"]["mix"] |= {"rule": "mean_kld <= 1", "verdict": "PASS"}
    record |= overrides
    assert ("gate mix", RecipeCode.FIELD, "rule") in verify("--json").get_targets()


def test_missing_recipe_adds_a_gate_rules_note(verify, released):
    assert verify("--json").get_codes("note") == {("tiny", VerifyCode.UNCHECKED_FIELDS)}
    (released.output_directory / "recipe.toml").unlink()
    assert verify("--json").get_codes("note") == {("tiny", VerifyCode.RECIPE), ("tiny", VerifyCode.UNCHECKED_FIELDS)}


@pytest.mark.parametrize(
    ("step", "code", "target"),
    [("score-mix", VerifyCode.STEP_EVIDENCE, "score-mix"), ("score-q8_0", RecipeCode.FIELD, "step")],
)
def test_gate_cannot_use_another_files_evidence(verify, record, step, code, target):
    gates = record["gates"]
    gates["mix"] = gates["q8_0"] | {"rule": gates["mix"]["rule"], "file": None, "step": step}
    assert verify("--json").get_targets() == {("gate mix", code, target), ("gate mix", GateCode.STEP_INPUT, "file")}


def test_files_only_manifest_is_checked_against_recipe_gates(verify, record):
    for key in ("toolchain", "inputs", "steps", "gates"):
        del record[key]
    assert ("gate mix", RecipeCode.FIELD, "rule") in verify("--json").get_targets()


def test_step_cycle_is_a_mismatch(verify, record, released):
    (released.output_directory / "recipe.toml").unlink()
    record["steps"]["bf16"]["inputs"]["model"] = "q8_0"
    assert verify("--json").get_codes() == {("steps", VerifyCode.STEP_ORDER)}


def test_metrics_without_evidence_are_not_verified(verify, record, released):
    (released.output_directory / "recipe.toml").unlink()
    record |= {"imported_from": "kvist", "samebits": "", "toolchain": None, "steps": {}}
    for gate in record["gates"].values():
        gate["evidence"] = ""
    result = verify()
    assert (result.exit_code, "verified" in result.stdout.splitlines()[-1]) == (0, False)


def test_single_file_report_is_limited_to_that_file(released):
    report = samebits.verify(released.output_directory, files=released.output_directory / "tiny-Q8_0.gguf")
    assert report and report.success_label and not report.gates
    assert VerifyCode.SCOPE in {check.code for check in report.checks}


def test_unlisted_chat_template_is_noted(verify, released):
    (released.output_directory / "chat_template.jinja").write_text("{{ messages }}")
    (note,) = (check for check in verify("--json").get_checks("note") if check["code"] == VerifyCode.OTHER_FILES)
    assert "chat_template.jinja" in note["actual"]
