"""Native training on a different processor, simulated with different CPU kernels."""

import shutil

import pytest

from samebits._pinned.runtime import process
from samebits._pinned.toolchain.pins import get_host_system
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.comparison import check_trained_weights
from samebits._reproduce.steps import _model_base
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.core.codes.verification import PlatformCode
from tests.support.cli import ROOT, run_samebits

RELEASE_DIRECTORY = ROOT / "tests/fixtures/tiny-muse"


@pytest.mark.skipif(get_host_system() != "x86_64-linux", reason="requires two sets of CPU kernels")
def test_native_run_is_within_tolerance_and_weights_are_unchecked(tmp_path, monkeypatch):
    release_directory = shutil.copytree(
        RELEASE_DIRECTORY, tmp_path / "release", ignore=shutil.ignore_patterns("manifest.json", "ledger.*")
    )
    text = (release_directory / "recipe.toml").read_text().partition("[steps.parent]")[0]
    (release_directory / "recipe.toml").write_text(
        text.replace("max_steps = 32", 'max_steps = 4\narithmetic = "native"')
    )
    assert run_samebits("reproduce", release_directory, "--out", tmp_path / "published").exit_code == 3
    shutil.copytree(tmp_path / "published", release_directory, dirs_exist_ok=True)
    assert run_samebits("reproduce", release_directory, "--out", tmp_path / "here").exit_code == 0

    monkeypatch.setattr(_model_base, "get_processor_name", lambda: "another processor")
    monkeypatch.setitem(process.SCRUBBED_ENVIRONMENT, "ATEN_CPU_CAPABILITY", "default")
    outcome = run_samebits("reproduce", release_directory, "--out", tmp_path / "elsewhere", "--json")
    assert (outcome.exit_code, {code for _, code in outcome.get_codes("unchecked")}) == (3, {RebuildCode.WEIGHTS})
    assert (PlatformCode.METRIC, "late loss") in {(code, target) for _, code, target in outcome.get_targets("ok")}
    assert run_samebits("replay", release_directory).exit_code == 3


def test_scored_weights_get_note():
    check = check_trained_weights("distil", "ledger", RecipeFile.load(RELEASE_DIRECTORY).recipe)
    assert check.status == "note" and check.code == RebuildCode.WEIGHTS
