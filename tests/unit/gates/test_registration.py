"""Manifests whose gates are checked against a ledger that registers the rule of K1."""

import hashlib

import pytest

from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.gates.registration import GateDefinition, hash_rule
from samebits._verify.records.manifest import Manifest
from samebits._verify.records.step_ledger import LedgerHeader, StepLedger
from samebits._verify.release.ledger_checks import check_ledgers
from samebits._verify.storage.local import LocalDirectory

REGISTERED = hashlib.sha256(
    b'{"gates": {"K1": ["top1 >= 0.20", "score", null]}, '
    b'"steps": {"score": {"inputs": {"model": "student"}, "kind": "score", "parameters": {}, "seed": null}}}'
).hexdigest()


@pytest.fixture
def check_rules(tmp_path):
    def make_step(kind, **fields):
        return {
            "kind": kind,
            "key": REGISTERED,
            "inputs": {},
            "parameters": {},
            "hermetic": True,
            "outputs": {},
        } | fields

    def make_gate(evidence):
        return {"step": evidence, "evidence": "e.json", "rule": "top1 >= 0.20", "metrics": {}, "verdict": "PASS"}

    def run_checks(change, rules=(("K1", REGISTERED),)):
        header = LedgerHeader(step=0, arithmetic="exact", rules=dict(rules), names=[], **StepLedger.combine_digests([]))
        (tmp_path / "ledger.jsonl").write_bytes(StepLedger(header).to_bytes())
        steps = {
            "segment": make_step(
                "segment", parameters={"rules": {"K1": REGISTERED}}, published={"ledger.jsonl": "ledger.jsonl"}
            ),
            "student": make_step("export", inputs={"checkpoint": "segment/checkpoint-00001.safetensors"}),
            "score": make_step("score", inputs={"model": "student"}),
            "of-a-quant": make_step("fidelity", inputs={"model": "student"}),
            "of-the-parent": make_step("score"),
        }
        change(gates := {"K1": make_gate("score"), "Q": make_gate("of-a-quant"), "P": make_gate("of-the-parent")})
        manifest = Manifest(format="samebits-manifest/1", name="m", samebits="0", steps=steps, gates=gates)
        checks = check_ledgers(manifest, LocalDirectory(tmp_path))
        return {
            check.subject: check.status
            for check in checks
            if (check.code, check.target) == (GateCode.REGISTERED_RULE, "segment")
        }

    return run_checks


def test_unchanged_rule_passes(check_rules):
    assert check_rules(lambda gates: None) == {"gate K1": "ok"}


def test_detects_relaxed_rule(check_rules):
    assert check_rules(lambda gates: gates["K1"].update(rule="top1 >= 0.02")) == {"gate K1": "mismatch"}


def test_detects_replaced_gate(check_rules):
    assert check_rules(lambda gates: gates.update(K9=gates.pop("K1"))) == {"gate K1": "mismatch", "gate K9": "mismatch"}


def test_detects_ledger_without_rules(check_rules):
    assert check_rules(lambda gates: None, rules=()) == {"gate K1": "mismatch"}


def test_digest_covers_arms_and_referenced_gates():
    def hash_rules(tasks=60, baseline="score-control"):
        gates = {
            "E3": GateDefinition("treated >= 0.9", "arms", "solved"),
            "K3": GateDefinition("top1 > 0", baseline, None),
        }
        gates["E4"] = GateDefinition("mean_kld <= 1.1 x k3", "score", None)
        steps = {"arms": {"inputs": {"treated": "generated"}}, "generated": {"kind": "transcripts", "tasks": tasks}}
        return {name: hash_rule(name, gates, steps) for name in ("E3", "E4")}.items()

    assert [name for name, _ in hash_rules(tasks=6) - hash_rules()] == ["E3"]
    assert [name for name, _ in hash_rules(baseline="score-pruned") - hash_rules()] == ["E4"]
