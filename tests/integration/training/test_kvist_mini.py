"""The committed manifest and evidence of kvist-mini. `nox -s reproduce -- kvist-mini` rebuilds the release."""

import json

from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.training import LedgerCode
from tests.support.cli import run_samebits

MANIFEST = BUNDLED_RELEASES / "kvist-mini" / "manifest.json"


def test_treated_arm_passes_gates_that_control_fails():
    manifest = json.loads(MANIFEST.read_text())
    assert {gate["verdict"] for gate in manifest["gates"].values()} == {"PASS"}
    counts = manifest["steps"]["arms"]["facts"]["counts"]
    assert (counts["treated"]["well_formed"][1], counts["treated"]["solved"][1]) == (200, 60)
    assert counts["control"]["well_formed"][0] < 0.98 * 200
    assert counts["control"]["solved"][0] < 0.9 * counts["reference"]["solved"][0]


def test_regraded_transcripts_match_recorded_counts():
    outcome = run_samebits("verify", MANIFEST, "--json")
    assert not outcome.get_checks("mismatch")
    assert {(f"gate E{number}", GateCode.VERDICT) for number in (1, 2, 3, 5)} <= outcome.get_codes("ok")


def test_rejects_manifest_that_omits_ledger(tmp_path):
    manifest = json.loads(MANIFEST.read_text())
    for part in ("outputs", "published"):
        del manifest["steps"]["segment-3"][part]["ledger.jsonl"]
    del manifest["files"]["training/segment-3/ledger.jsonl"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert run_samebits("verify", tmp_path / "manifest.json", "--json").get_codes() == {
        ("step segment-3", LedgerCode.PRESENCE)
    }
