"""The expected findings for the published records."""

import pytest

from samebits._verify.core.codes.audit import AuditCode
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_published_record
from tests.support.records import assert_notes, run_audit

EXPECTED_NOTES = {
    "kvist-14b-manifest.json": [
        (AuditCode.FILE_COUNT, "3", "4"),
        (AuditCode.CHECKPOINT_SELECTION, "11"),
        (AuditCode.STEP_TIME, "104.2", "114.2"),
        (AuditCode.UNMEASURED_CLAUSE, "E2"),
        (AuditCode.MARGINAL_PASS, "E1", "199/200", "0.972", "0.98"),
        (AuditCode.MARGINAL_PASS, "E3", "57/60", "0.863", "0.90"),
        (AuditCode.SAMPLE_SIZES, "reference", "100", "200"),
    ],
    "cluster-training.log": [
        (AuditCode.VALIDATION_DELAY, "945", "4.3%"),
        (AuditCode.WORKER_WAIT, "0", "6.5%"),
        (AuditCode.UNVALIDATED_SUITES, "48", "57"),
        (AuditCode.WORKER_LOST, "60", "413"),
        (AuditCode.BEST_CHECKPOINT, "0.551", "60,056", "0.524"),
    ],
    "bakeoff-gemma4-e2b.json": [(AuditCode.SAMPLE_COUNT, "3")],
    "bakeoffs/candidate-gemma4-e4b-llamacpp-udq4kxl-64k.bakeoff.json": [
        (AuditCode.USABLE_CONTEXT, "65,536", "64,448"),
        (AuditCode.EMPTY_OUTPUT,),
        (AuditCode.SAMPLE_COUNT, "2"),
    ],
    "bakeoffs/candidate-nemotron-text-vllm-nvfp4-131k-enginehang.failure.json": [(AuditCode.SAMPLE_COUNT, "0")],
    "bakeoffs/candidate-quality.json": [(AuditCode.USABLE_CONTEXT, "95,347"), (AuditCode.SAMPLE_COUNT, "1")],
    "bakeoffs/context-ladder-low.json": [(AuditCode.SAMPLE_COUNT, "4")],
    "bakeoffs/nvfp4-text-quality-protocol-v3-r3-full-fixed.json": [(AuditCode.SAMPLE_COUNT, "2")],
    "bakeoffs/vllm-31b-qat-128k-c1-longgen-warm.json": [(AuditCode.SAMPLE_COUNT, "0"), (AuditCode.REPETITIONS, "2")],
}


@pytest.mark.parametrize(("name", "expected"), EXPECTED_NOTES.items())
def test_published_record_passes_with_expected_notes(name, expected):
    report = run_audit(require_published_record(name).read_bytes())
    assert report.verdict == "ok"
    assert_notes(report, expected)


def test_kvist_sizes_match_geometry():
    tables = run_samebits("audit", require_published_record("kvist-14b-manifest.json"), "--json").json["tables"]
    assert [row[1:] for row in tables[0]["rows"]] == [
        ["418 BF16, 313 F32", "28,890,024,448", "13,116,736"],
        ["418 Q8_0, 313 F32", "15,350,107,648", "13,116,736"],
        ["313 F32, 287 Q5_0, 78 Q4_K, 27 Q8_0, 26 Q6_K", "10,281,906,688", "13,116,736"],
        ["314 IQ4_NL, 313 F32, 104 IQ3_S", "7,599,267,328", "13,117,056"],
    ]


def test_verify_lists_missing_kvist_files():
    outcome = run_samebits("verify", require_published_record("kvist-14b-manifest.json"), "--json")
    assert outcome.exit_code == 3
    assert {subject for subject, _ in outcome.get_codes("unchecked")} == {
        *(f"model-0000{shard}.safetensors" for shard in range(4)),
        *(f"Xyntetik-Kvist-14B-{kind}.gguf" for kind in ("BF16", "Q8_0", "Q5_0-mix", "IQ4_NL-mix")),
    }
    assert [gate["verdict"] for gate in outcome.json["gates"]] == ["PASS"] * 11
