"""A rule may take its threshold from another gate, even one that is defined later."""

import json

import pytest

from tests.support.cli import run_samebits
from tests.support.recipes import replace_in_file

ORIGINAL_RULE = "mean_kld <= 0.05 and margin_q >= 97%"


def test_release_uses_metrics_of_other_gate(released):
    replace_in_file(released.recipe, ORIGINAL_RULE, "mean_kld <= half of mix")
    replace_in_file(released.recipe, "mean_kld <= 0.001", "mean_kld <= 2 x q8_0.mean_kld")
    released.manifest.unlink()
    output_directory = released.output_directory.with_name("rebuilt")
    assert run_samebits("release", released.recipe, "--out", output_directory).exit_code == 0
    path = output_directory / "manifest.json"
    gates = (manifest := json.loads(path.read_text()))["gates"]
    fine, coarse = (gates[name]["metrics"] for name in ("q8_0", "mix"))
    assert 0 < 2 * fine["mean_kld"] < coarse["mean_kld"]
    assert (gates["q8_0"]["verdict"], gates["mix"]["verdict"]) == ("PASS", "FAIL")
    assert run_samebits("verify", path).exit_code == run_samebits("audit", path).exit_code == 0

    coarse["mean_kld"] = fine["mean_kld"]
    path.write_text(json.dumps(manifest))
    outcome = run_samebits("audit", path, "--json")
    assert {target for _, _, target in outcome.get_targets()} == {"gates.q8_0.verdict", "gates.mix.verdict"}


@pytest.mark.parametrize(
    ("rule", "identifier"),
    [("mean_kld <= mixx", "'mix'"), ("mean_kld <= q8_0", "'q8_0'"), ("top1 >= mix.top2", "'top2'")],
)
def test_rejects_unknown_gate_or_metric(released, rule, identifier):
    replace_in_file(released.recipe, ORIGINAL_RULE, rule)
    outcome = run_samebits("release", released.recipe, "--out", released.output_directory, "--json")
    assert outcome.exit_code == 2
    assert identifier in outcome.json["error"]
