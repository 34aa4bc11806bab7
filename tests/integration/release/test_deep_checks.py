"""Deep checks of the tiny release: a BF16 from a local input, a Q8_0, and a mixed quant with an imatrix."""

import json

import pytest

from samebits._pinned.runtime.process import count_usable_cores
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.core.codes.verification import PlatformCode
from samebits._verify.files.input_resolver import InputResolver
from samebits._verify.records.manifest import Manifest
from samebits._verify.release.deep_checks import run_deep_checks
from samebits._verify.storage.local import LocalDirectory
from tests.support.forging import claim_other_platform
from tests.support.models import flip_bit, write_llama
from tests.support.quants import map_tensor_rows

Q8_0, BF16 = "tiny-Q8_0.gguf", "tiny-BF16.gguf"


@pytest.fixture
def record(released):
    return json.loads(released.manifest.read_text())


@pytest.fixture
def run_deep(released, record, toolchain):
    def run_checks(jobs=None, **options):
        directories = LocalDirectory(released.output_directory), LocalDirectory(released.recipe.parent)
        resolver = InputResolver(Manifest.model_validate(record), *directories)
        return run_deep_checks(resolver, toolchain, jobs or count_usable_cores(), **options)

    return run_checks


def get_actuals(checks, *statuses):
    """Return the actual values by subject and target, or by subject and code if a check has no target."""
    return {(check.subject, check.target or check.code): check.actual for check in checks if check.status in statuses}


def keep_only_q8_0_gate(record):
    """Remove the slow quant from `record`, and return the remaining gate."""
    del record["gates"]["mix"], record["files"][record["steps"].pop("mix")["published"]["model.gguf"]]
    return record["gates"]["q8_0"]


def test_derives_all_quants_and_remeasures_all_gates(run_deep, record):
    checks = run_deep()
    assert not get_actuals(checks, "mismatch", "unchecked")
    assert {check.depth for check in checks} == {"deep"}
    passed = get_actuals(checks, "ok")
    mix = record["gates"]["mix"]
    assert passed[mix["file"], "blk.1.ffn_down.weight"] == "BF16 to IQ3_S with the imatrix"
    assert passed[BF16, "output.weight"] == "BF16, copied"
    assert passed["gate mix", "mean_kld"] == mix["metrics"]["mean_kld"]
    assert passed["gate q8_0", GateCode.REMEASURED_OUTPUT] == 512


def test_changed_quant_fails_tensor_and_gate_checks(run_deep, record, released):
    keep_only_q8_0_gate(record)
    map_tensor_rows(released.output_directory / Q8_0, "output.weight")[7, 2:34] ^= 0x40
    mismatches = get_actuals(run_deep(), "mismatch")
    assert (Q8_0, "output.weight") in mismatches
    assert ("gate q8_0", "mean_kld") in mismatches


def test_detects_forged_evidence_consistent_with_metrics(run_deep, record, released):
    gate = keep_only_q8_0_gate(record)
    evidence = json.loads((path := released.output_directory / gate["evidence"]).read_text())
    for position in evidence["positions"]:
        position[1] = 0
    path.write_text(json.dumps(evidence))
    gate["metrics"]["mean_kld"] = 0
    assert set(get_actuals(run_deep(), "mismatch")) == {
        ("gate q8_0", "mean_kld"),
        ("gate q8_0", GateCode.REMEASURED_OUTPUT),
    }


@pytest.mark.parametrize(
    ("error", "tolerance", "passes"), [(0.002, 0.003, True), (0.002, 0.001, False), (0.01, 1.0, False)]
)
def test_manifest_can_only_narrow_cross_platform_tolerance(run_deep, record, error, tolerance, passes):
    gate, step = keep_only_q8_0_gate(record), record["steps"]["score-q8_0"]
    claim_other_platform(record)
    step["tolerance"]["mean_kld"] = {"absolute": tolerance}
    gate["metrics"]["mean_kld"] += error
    gate["rule"] = "mean_kld >= 0.002"
    checks = run_deep()
    assert list(get_actuals(checks, "mismatch")) == [("gate q8_0", "mean_kld")] * (not passes)
    notes = get_actuals(checks, "note")
    assert "aarch64-darwin" in notes["gate q8_0", PlatformCode.TOLERANCE]
    assert get_actuals(checks, "unchecked") == {("gate q8_0", PlatformCode.VERDICT): "FAIL"}


def test_sample_skips_gates_with_note(run_deep):
    checks = run_deep(sample=50, seed=3)
    assert not get_actuals(checks, "mismatch", "unchecked")
    assert get_actuals(checks, "ok")[Q8_0, QuantizationCode.SAMPLED_ROWS].startswith("50 of ")
    assert not any(isinstance(check.code, GateCode) for check in checks)
    assert ("tiny", QuantizationCode.GATES_SKIPPED) in get_actuals(checks, "note")


def test_missing_source_is_unchecked(run_deep, record, released):
    keep_only_q8_0_gate(record)
    (released.output_directory / BF16).unlink()
    checks = run_deep()
    assert not get_actuals(checks, "ok", "mismatch")
    for key in ((Q8_0, QuantizationCode.DERIVATION), ("gate q8_0", GateCode.REMEASUREMENT)):
        assert BF16 in get_actuals(checks, "unchecked")[key]


def test_unlisted_source_requires_recorded_digest(run_deep, released):
    write_llama(released.recipe.with_name("source.gguf"), seed=5)
    assert set(get_actuals(run_deep(sample=20), "mismatch", "unchecked")) == {(BF16, QuantizationCode.DERIVATION)}


def test_finds_unlisted_imatrix_by_digest(run_deep, record, released):
    name = record["steps"]["imatrix"].pop("published")["imatrix.gguf"]
    del record["files"][name]
    (released.recipe.parent / name).unlink(missing_ok=True)
    moved = (released.output_directory / name).rename(released.output_directory / "Tiny-IMATRIX.gguf")
    assert not get_actuals(run_deep(sample=50), "mismatch", "unchecked")

    flip_bit(moved, moved.stat().st_size - 200)
    checks = run_deep(sample=50, seed=0)
    assert not get_actuals(checks, "mismatch")
    assert (record["gates"]["mix"]["file"], QuantizationCode.IMATRIX) in get_actuals(checks, "unchecked")


def test_out_of_vocabulary_token_leaves_gate_unchecked(run_deep, record, released):
    evidence = json.loads((path := released.output_directory / keep_only_q8_0_gate(record)["evidence"]).read_text())
    evidence["positions"][3][0] = 10**6
    path.write_text(json.dumps(evidence))
    assert ("gate q8_0", GateCode.REMEASUREMENT) in get_actuals(run_deep(), "unchecked")


def test_notes_different_pin(run_deep, record, toolchain):
    record["toolchain"]["llama_cpp"] = "b1"
    assert get_actuals(run_deep(sample=1), "note")["toolchain", QuantizationCode.PIN] == toolchain.llama_cpp


def test_missing_steps_are_unchecked(run_deep, record):
    record["steps"] = record["gates"] = {}
    assert (Q8_0, QuantizationCode.DERIVATION) in get_actuals(run_deep(), "unchecked")
    record["files"] = {BF16: record["files"][BF16]}
    assert set(get_actuals(run_deep(), "unchecked")) == {("tiny", QuantizationCode.DERIVATION)}


@pytest.mark.parametrize("source", ["q8_0", "copy", "twin"])
def test_rejects_quant_as_its_own_source(run_deep, record, source):
    keep_only_q8_0_gate(record)
    step = record["steps"]["q8_0"]
    record["steps"]["copy"] = step | {"inputs": {"model": "q8_0"}, "published": {}}
    record["inputs"]["twin"] = {"path": ".", "files": step["outputs"]}
    step["inputs"] = {"model": source}
    assert (Q8_0, QuantizationCode.DERIVATION) in get_actuals(run_deep(sample=5), "unchecked")


def test_detects_quant_without_step_or_types(run_deep, record):
    keep_only_q8_0_gate(record)
    del record["steps"]["q8_0"], record["files"][Q8_0]["contents"]
    assert set(get_actuals(run_deep(sample=5), "unchecked")) == {(Q8_0, QuantizationCode.DERIVATION)}


@pytest.mark.parametrize("names", [["q.bin"], ["q-00001-of-00002.gguf", "q-00002-of-00002.gguf"]])
def test_detects_quant_under_any_name(run_deep, record, released, names):
    keep_only_q8_0_gate(record)
    record["files"] |= dict.fromkeys(names, record["files"].pop(Q8_0))
    record["steps"]["q8_0"]["published"] = {name: name for name in names}
    for name in names:
        (released.output_directory / name).hardlink_to(released.output_directory / Q8_0)
    assert set(get_actuals(run_deep(sample=5), "unchecked")) == {(names[0], QuantizationCode.DERIVATION)}


def test_remeasures_at_recorded_batch_size(run_deep, record, released):
    """llama.cpp's sums depend on the batch size, so a wrong value causes a mismatch."""
    path = released.output_directory / keep_only_q8_0_gate(record)["evidence"]
    evidence = json.loads(path.read_text())
    assert evidence["batch"] > 1
    path.write_text(json.dumps(evidence | {"batch": 1}))
    assert ("gate q8_0", GateCode.REMEASURED_OUTPUT) in get_actuals(run_deep(jobs=1), "mismatch")
