"""Gates on safetensors models, which the release need not publish."""

import hashlib
import json

import pytest

from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.files.input_resolver import InputResolver
from samebits._verify.gates.checks import check_gate, remeasure_gates
from samebits._verify.gates.evidence import GateMeasurer
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.local import LocalDirectory, LocalFile

PARENT, STUDENT, OTHER = "a" * 64, "b" * 64, "c" * 64


def hash_model_directory(sha256):
    return hashlib.sha256(f'{{"model.safetensors": "{sha256}"}}'.encode()).hexdigest()


@pytest.fixture
def record(tmp_path):
    evidence = {
        "instrument": "test",
        "model_sha256": hash_model_directory(STUDENT),
        "reference_sha256": hash_model_directory(PARENT),
        "context": 2,
        "batch": 2,
        "positions": [[5, 0.5, 1, 1, 0, 8], [6, 1.5, 1, 2, 0.75, 4]],
    }
    (tmp_path / "k1.json").write_text(json.dumps(evidence))
    step = {"key": OTHER, "parameters": {}, "hermetic": True}
    weights = {"model.safetensors": STUDENT, "config.json": OTHER}
    metrics = {"positions": 2, "mean_kld": 1, "top1": 0.5, "margin_q": 0.5, "top8": 0.75}
    return {
        "format": "samebits-manifest/1",
        "name": "scored",
        "samebits": "0",
        "inputs": {"parent": {"path": ".", "files": {"model.safetensors": PARENT, "tokenizer.json": OTHER}}},
        "steps": {
            "pruned": {**step, "kind": "prune", "inputs": {}, "outputs": weights},
            "k1": {**step, "kind": "score", "inputs": {"model": "pruned", "reference": "parent"}, "outputs": {}},
        },
        "gates": {
            "K1": {"step": "k1", "evidence": "k1.json", "rule": "top1 >= 0.2", "metrics": metrics, "verdict": "PASS"}
        },
        "files": {"k1.json": {"sha256": OTHER}},
    }


def collect_failed_checks(record, directory):
    with LocalFile(directory / "k1.json") as evidence:
        checks = list(check_gate("K1", Manifest.model_validate(record), evidence))
    return {(check.code, check.target): check.status for check in checks if check.status != "ok"}


def test_accepts_recorded_weights(record, tmp_path):
    assert collect_failed_checks(record, tmp_path) == {}


def test_detects_other_weights(record, tmp_path):
    record["steps"]["pruned"]["outputs"]["model.safetensors"] = OTHER
    record["inputs"]["parent"]["files"]["more.safetensors"] = OTHER
    assert collect_failed_checks(record, tmp_path) == {
        (GateCode.STEP_INPUT, "model"): "mismatch",
        (GateCode.STEP_INPUT, "reference"): "mismatch",
    }


@pytest.mark.parametrize(
    ("key", "value", "code"), [("measure", "top1", GateCode.MEASURE), ("samples", {"top1": 1000}, GateCode.SAMPLES)]
)
def test_detects_measure_or_samples_not_in_evidence(record, tmp_path, key, value, code):
    record["gates"]["K1"][key] = value
    assert collect_failed_checks(record, tmp_path) == {(code, None): "mismatch"}


def test_unknown_evidence_kind_is_unchecked(record, tmp_path):
    record["steps"]["k1"]["kind"] = "unknown"
    assert collect_failed_checks(record, tmp_path) == {(GateCode.METRIC, None): "unchecked"}


def test_deep_reports_score_evidence_as_unchecked(record, tmp_path):
    resolver = InputResolver(Manifest.model_validate(record), LocalDirectory(tmp_path), LocalDirectory(tmp_path))
    (check,) = remeasure_gates(GateMeasurer(resolver, toolchain=None, threads=1, scratch_directory=tmp_path))
    assert (check.subject, check.code, check.status) == ("gate K1", GateCode.REMEASUREMENT, "unchecked")


def test_detects_fewer_windows_than_held_out(record, tmp_path):
    parameters = {"window": 2, "held_out_windows": 1}
    record["steps"]["corpus"] = record["steps"]["pruned"] | {"kind": "corpus", "parameters": parameters}
    record["steps"]["k1"]["inputs"]["corpus"] = "corpus"
    assert collect_failed_checks(record, tmp_path) == {}
    parameters["held_out_windows"] = 2
    assert collect_failed_checks(record, tmp_path) == {(GateCode.STEP_PARAMETERS, "held_out_windows"): "mismatch"}
