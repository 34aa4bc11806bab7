"""The rules for a samebits manifest."""

import json

import pytest

from tests.support.cli import run_samebits
from tests.support.records import SHIPPED_MANIFEST, get_targets, run_audit, set_path


def test_shipped_manifest_passes_despite_failed_gates():
    outcome = run_samebits("audit", SHIPPED_MANIFEST, "--json")
    assert outcome.exit_code == 0
    assert "FAIL" in {gate["verdict"] for gate in outcome.json["gates"]}


@pytest.mark.parametrize(
    ("path", "value", "mismatch_path"),
    [
        ("gates.q4_k_m.verdict", "PASS", None),
        ("gates.q8_0.metrics.top1", 0.9571, None),
        ("gates.q8_0.evidence", "elsewhere.json", None),
        ("steps.q8_0.inputs.model", "nowhere", None),
        ("steps.q8_0.outputs.model.gguf", "0" * 64, "files.SmolLM2-135M-Instruct-Q8_0.gguf.sha256"),
        ("files.SmolLM2-135M-Instruct-Q8_0.gguf.size", lambda size: size - 64, None),
        ("files.SmolLM2-135M-Instruct-Q8_0.gguf.contents.block_order", False, None),
        ("files.SmolLM2-135M-Instruct-Q8_0.gguf.contents.tensors.3.offset", lambda offset: offset - 32, None),
    ],
)
def test_reports_path_of_violated_manifest_rule(path, value, mismatch_path):
    assert (mismatch_path or path) in get_targets(
        run_audit(set_path(json.loads(SHIPPED_MANIFEST.read_bytes()), path, value))
    )
