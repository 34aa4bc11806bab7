import pytest

from samebits._verify.core.codes.audit import AuditCode
from tests.support.kvist import IQ4_NL_MIX, Q5_0_MIX, Q8_0
from tests.support.records import assert_notes, get_note_codes, get_targets, has_note, run_audit, set_path

K_GATES, ENVELOPE_GATE, GGUF = "measured.k_gates", "measured.envelope_gate", "artifact_files.gguf"


def test_synthetic_kvist_manifest_passes_with_notes(kvist_record):
    report = run_audit(kvist_record)
    assert report.verdict == "ok"
    expected_notes = [
        (AuditCode.FILE_COUNT, "2", "4"),
        (AuditCode.CHECKPOINT_SELECTION, "3", "(first)"),
        (AuditCode.STEP_TIME, "1.7", "2.0"),
        (AuditCode.UNMEASURED_CLAUSE, "E2", "keys are known"),
        (AuditCode.MARGINAL_PASS, "E3", "treated", "36/40", "0.769", "0.855"),
        (AuditCode.SAMPLE_SIZES, "reference", "E1 and E5", "50", "400"),
    ]
    assert_notes(report, expected_notes)


def test_notes_disappear_with_their_causes(kvist_record):
    set_path(kvist_record, "envelope.mean_step_seconds", 2.0)
    set_path(kvist_record, "artifact_files.layout", "all 4 files")
    set_path(kvist_record, f"{ENVELOPE_GATE}.E3_closed_loop.treated.success_n", 40)
    set_path(kvist_record, f"{ENVELOPE_GATE}.E1_E2_E5.reference", {"scored": 400, "E1": [400, 400], "E5": [8, 400]})
    assert get_note_codes(run_audit(kvist_record)) == [AuditCode.CHECKPOINT_SELECTION, AuditCode.UNMEASURED_CLAUSE]


@pytest.mark.parametrize(
    ("path", "value", "mismatch_path"),
    [
        (f"{GGUF}.{Q8_0}.sha256", "0" * 64, f"{GGUF}.{IQ4_NL_MIX}.imatrix.model"),
        (f"{GGUF}.{Q8_0}.bytes", lambda size: size + 32, f"{GGUF}.{Q8_0}.bytes"),
        (f"{GGUF}.{IQ4_NL_MIX}.bytes", lambda size: size + 1024, f"{GGUF}.{IQ4_NL_MIX}.bytes"),
        (f"{GGUF}.{Q5_0_MIX}.note", "requested as Q5_K_M", f"{GGUF}.{Q5_0_MIX}.bytes"),
        (f"{GGUF}.{IQ4_NL_MIX}.fidelity_vs_bf16.verdict", "pass", f"{GGUF}.{IQ4_NL_MIX}.fidelity_vs_bf16.verdict"),
        ("artifact_files.layout", "blk.0..8", "artifact_files.layout"),
        ("pruning.calibration", "4 x 64 = 512 tokens", "pruning.calibration"),
        ("envelope.segments.1.resume", "first/checkpoint-00019", "envelope.segments.1.resume"),
        ("envelope.segments.0.resume", "other/checkpoint-00300", "envelope.segments.0.resume"),
        ("envelope.segments.2.general_per_policy", 1, "envelope.segments.2.general_steps"),
        ("envelope.segments.2.trainer_sha256", "e" * 64, "envelope.trainer_sha256"),
        ("envelope.run_released", "second", "envelope.run_released"),
        ("envelope.checkpoint_released", "checkpoint-00051", "envelope.checkpoint_released"),
        (f"{K_GATES}.K1_pruned.mean_kld", 2.6, f"{K_GATES}.K2_half.rule"),
        (f"{K_GATES}.K3_end.mean_kld", 0.71, f"{ENVELOPE_GATE}.E4_retention.rule"),
        (f"{K_GATES}.K2_half.mean_kld", 1.26, f"{K_GATES}.K2_half.verdict"),
        (f"{K_GATES}.read_later.top1", 0.7325001, f"{K_GATES}.read_later.top1"),
        (f"{K_GATES}.read_later.margin_q", 0.5, f"{K_GATES}.read_later.margin_q"),
        (f"{ENVELOPE_GATE}.E3_closed_loop.treated.success_n", 34, f"{ENVELOPE_GATE}.E3_closed_loop.verdict"),
        (f"{ENVELOPE_GATE}.E3_closed_loop.control.success_n", 31, f"{ENVELOPE_GATE}.E3_closed_loop.verdict"),
        (f"{ENVELOPE_GATE}.E1_E2_E5.control.E1", [400, 400], f"{ENVELOPE_GATE}.E1_E2_E5.verdicts.E1"),
        (f"{ENVELOPE_GATE}.E1_E2_E5.treated.E2", [142, 150], f"{ENVELOPE_GATE}.E1_E2_E5.verdicts.E2"),
        (f"{ENVELOPE_GATE}.E1_E2_E5.treated.E2", [151, 150], f"{ENVELOPE_GATE}.E1_E2_E5.treated.E2.0"),
        (f"{ENVELOPE_GATE}.E1_E2_E5.treated.E5", [29, 400], f"{ENVELOPE_GATE}.E1_E2_E5.verdicts.E5"),
        (f"{ENVELOPE_GATE}.E1_E2_E5.verdicts.E5", "fail", f"{ENVELOPE_GATE}.outcome"),
        ("measured.gguf_fidelity_vs_own_bf16.Q8_0.top1_pct", "99.60%", None),
    ],
)
def test_reports_path_of_violated_kvist_rule(kvist_record, path, value, mismatch_path):
    assert (mismatch_path or path) in get_targets(run_audit(set_path(kvist_record, path, value)))


@pytest.mark.parametrize(
    "rule", ["treated is good enough", "valid >= 0.95 of calls; keys are known", "valid >= 0.95 or nearly", None]
)
def test_unparsable_rule_is_unchecked(kvist_record, rule):
    kvist_record["measured"]["envelope_gate"]["E1_E2_E5"]["rules"] |= {"E2": rule or ""}
    report = run_audit(kvist_record)
    assert (report.exit_code, get_targets(report, "unchecked")) == (3, [f"{ENVELOPE_GATE}.E1_E2_E5.verdicts.E2"])


def test_size_of_unknown_quant_type_is_uncovered(kvist_record):
    report = run_audit(set_path(kvist_record, f"{GGUF}.{Q5_0_MIX}.note", "requested as IQ2_M"))
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.UNPREDICTED_SIZE, Q5_0_MIX)
    assert [f"{GGUF}.{Q5_0_MIX}", "bytes"] in report.tables[-1].rows


@pytest.mark.parametrize("path", ["parent", "pruning", "general_kd", "envelope.segments.0.note", "measured.k_gates"])
def test_null_section_is_not_a_mismatch(kvist_record, path):
    assert run_audit(set_path(kvist_record, path, None)).verdict == "ok"


def test_no_break_spaces_do_not_change_findings(kvist_record):
    baseline = run_audit(kvist_record)
    for file in kvist_record["artifact_files"]["gguf"].values():
        if "note" in file:
            file["note"] = file["note"].replace(" ", "\N{NO-BREAK SPACE}")
    assert run_audit(kvist_record).checks == baseline.checks
