"""The recipes and manifests of release 0.3.0 (commit c4db665) still verify, reproduce and replay.

test_tiny_muse.py rebuilds and replays the frozen `tiny-muse` in full.
"""

import pytest

from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from tests.conftest import USER_CACHE_ROOT
from tests.support.cli import ROOT, run_samebits
from tests.support.forging import load_manifest

FROZEN = ROOT / "tests/compatibility/0.3.0"
BUILT_RELEASES = ["smollm2", "smollm2-distilled", "kvist-mini"]
# The user's store has the steps of a release that `nox -s reproduce` has built with this code.
SHARED_STORE = {"SAMEBITS_CACHE": USER_CACHE_ROOT}


def test_frozen_files_are_unchanged():
    """The hash is what `nix hash path` prints for these files of c4db665."""
    assert compute_tree_hash(FROZEN) == "sha256-v1SkuHf1i99CI/zls53KLSrGkFBIiT9aLiRWNTt9WiY="


@pytest.mark.parametrize("name", [*BUILT_RELEASES, "tiny-muse", "kvist-14b"])
def test_verifies_except_for_missing_files(name):
    result = run_samebits("verify", FROZEN / name, "--json")
    assert (result.exit_code, result.get_codes()) == (3, set())
    for subject, code in result.get_codes("unchecked"):
        assert code == "gate.metric" or (code == "file.presence" and not (FROZEN / name / subject).exists())
    assert run_samebits("reproduce", FROZEN / name, "--plan").exit_code == 0


@pytest.mark.parametrize(
    "name", ["smollm2", *(pytest.param(name, marks=pytest.mark.slow) for name in BUILT_RELEASES[1:])]
)
def test_reproduces(name, tmp_path):
    result = run_samebits("reproduce", FROZEN / name, "--out", tmp_path, env=SHARED_STORE)
    assert result.exit_code == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "step", "expected_codes"),
    [
        ("smollm2-distilled", "distil", {("step pruned", "replay.input"), ("distil: step 2", "replay.weights")}),
        ("kvist-mini", "parent-training", {("parent-training: step 2", "replay.weights")}),
    ],
)
def test_first_steps_replay_from_inputs(name, step, expected_codes):
    result = run_samebits("replay", FROZEN / name, "--step", step, "--steps", "1:2", "--json")
    assert result.exit_code == 0, result.stdout + result.stderr
    assert expected_codes <= result.get_codes("ok")


@pytest.mark.parametrize("name", BUILT_RELEASES)
def test_shipped_release_has_same_exact_steps(name):
    """The replays of the frozen releases therefore cover the shipped ledgers too."""
    frozen, shipped = (
        {
            step_name: [step.get(key) for key in ("kind", "inputs", "parameters", "seed", "outputs")]
            for step_name, step in load_manifest(directory / name)["steps"].items()
            if "platform" not in step
        }
        for directory in (FROZEN, BUNDLED_RELEASES)
    )
    assert frozen == shipped
    assert not run_samebits("verify", BUNDLED_RELEASES / name, "--json").get_codes()
