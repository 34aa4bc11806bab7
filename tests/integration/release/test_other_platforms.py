"""Simulates another platform with inference settings that change the numbers slightly."""

import json

import pytest

from samebits._pinned.toolchain.pins import get_host_system
from samebits._pinned.toolchain.provider import ToolRequirements
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, flip_bit
from tests.support.recipes import replace_in_file

ARGUMENTS = {
    "llama-quantize": '"$@"',
    "llama-imatrix": '"$@" --flash-attn on',
    "samebits-logits": '$([ "$1" = logits ] && echo "$1 $2 $3 1 1 $6" || echo "$@")',
}


@pytest.fixture
def rebuild_on_other_platform(released, toolchain, tmp_path):
    (directory := tmp_path / "other build" / "bin").mkdir(parents=True)
    for name, real in toolchain.provide(ToolRequirements(programs=tuple(ARGUMENTS))).programs.items():
        (directory / name).write_text(f'#!/bin/sh\nexec "{real}" {ARGUMENTS[name]}\n')
        (directory / name).chmod(0o755)
    build = {
        "system": get_host_system(),
        "backend": "cpu",
        "compiler": "another",
        "flags": [],
        "folder": str(directory.parent),
    }
    description = tmp_path / "toolchain.json"
    description.write_text(
        json.dumps({"llama_cpp": toolchain.llama_cpp, "tree": toolchain.pin.tree, "builds": {"cpu": build}})
    )

    def run_rebuild():
        options = ["--out", tmp_path / "new", "--no-sandbox", "--json"]
        return run_samebits("reproduce", released.recipe, *options, env={"SAMEBITS_TOOLCHAIN": description})

    return run_rebuild


def edit_manifest(release, change):
    manifest = json.loads(release.manifest.read_text())
    change(manifest)
    release.manifest.write_text(json.dumps(manifest))


def test_platform_steps_use_tolerance_and_later_steps_stay_exact(released, rebuild_on_other_platform, tmp_path):
    outcome = rebuild_on_other_platform()
    assert (outcome.exit_code, outcome.get_checks("mismatch")) == (0, [])
    assert {
        ("evidence/imatrix.gguf", "platform.tolerance"),
        ("evidence/mix.json", "platform.tolerance"),
    } <= outcome.get_codes("note")
    distance = next(check for check in outcome.get_checks("ok") if check["target"] == "distance")
    assert 0 < distance["actual"] < 0.01
    for name in ("tiny-IQ4_NL-mix.gguf", "evidence/imatrix.gguf"):
        assert compute_sha256(tmp_path / "new" / name) == compute_sha256(released.output_directory / name)
    assert run_samebits("verify", tmp_path / "new/manifest.json").exit_code == 0

    narrow = {"distance": {"absolute": 1e-12}, "mean_kld": {}}
    edit_manifest(released, lambda manifest: [step.update(tolerance=narrow) for step in manifest["steps"].values()])
    subjects = {subject for subject, _ in rebuild_on_other_platform().get_codes()}
    assert {"evidence/imatrix.gguf", "evidence/mix.json"} <= subjects


def test_manifest_cannot_widen_tolerance(released, rebuild_on_other_platform):
    evidence = released.recipe.parent / "evidence/mix.json"
    forged_evidence = json.loads(evidence.read_text())
    for position in forged_evidence["positions"]:
        position[1] = 0.0
    evidence.write_text(json.dumps(forged_evidence))

    def publish_evidence(manifest):
        step, gate = manifest["steps"]["score-mix"], manifest["gates"]["mix"]
        step["tolerance"]["mean_kld"] = {"absolute": 100}
        step["outputs"]["evidence.json"] = compute_sha256(evidence)
        manifest["files"]["evidence/mix.json"] = {"sha256": compute_sha256(evidence)}
        gate["metrics"]["mean_kld"], gate["verdict"] = 0, "PASS"

    edit_manifest(released, publish_evidence)
    outcome = rebuild_on_other_platform()
    assert outcome.get_targets() == {("evidence/mix.json", "platform.metric", "mean_kld")}
    assert ("gate mix", "platform.verdict") in outcome.get_codes("unchecked")


def test_tolerance_does_not_hide_edited_metric(released, rebuild_on_other_platform):
    edit_manifest(
        released,
        lambda manifest: manifest["gates"]["mix"]["metrics"].update(
            top8=manifest["gates"]["mix"]["metrics"]["top8"] + 0.001
        ),
    )
    assert [(subject, target) for subject, _, target in rebuild_on_other_platform().get_targets()] == [
        ("gate mix", "top8")
    ]


def test_tolerance_does_not_hide_changed_recipe(released, rebuild_on_other_platform):
    replace_in_file(released.recipe, "chunks = 4", "chunks = 5")
    assert ("tiny-IQ4_NL-mix.gguf", "file.sha256") in rebuild_on_other_platform().get_codes()


def test_requires_intact_published_imatrix(released, rebuild_on_other_platform):
    imatrix = released.recipe.parent / "evidence/imatrix.gguf"
    (released.cache / "store/files" / compute_sha256(imatrix)).unlink()
    flip_bit(imatrix, imatrix.stat().st_size - 100)
    assert compute_sha256(imatrix) in rebuild_on_other_platform().stderr
    imatrix.unlink()
    outcome = rebuild_on_other_platform()
    assert (outcome.exit_code, "evidence/imatrix.gguf" in outcome.stderr) == (3, True)


def test_tolerance_does_not_hide_different_tokens(released, rebuild_on_other_platform):
    evidence = released.recipe.parent / "evidence/mix.json"
    replace_in_file(evidence, "\n    [1, ", "\n    [2, ")

    def publish_evidence(manifest):
        manifest["steps"]["score-mix"]["outputs"]["evidence.json"] = compute_sha256(evidence)
        manifest["files"]["evidence/mix.json"] = {"sha256": compute_sha256(evidence)}
        manifest["files"]["evidence/imatrix.gguf"]["size"] = 1

    edit_manifest(released, publish_evidence)
    assert rebuild_on_other_platform().get_codes() == {
        ("evidence/mix.json", "rebuild.published_copy"),
        ("evidence/imatrix.gguf", "file.size"),
    }
