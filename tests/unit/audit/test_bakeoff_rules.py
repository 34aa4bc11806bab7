import json

import pytest

from samebits._verify.audit.coverage import iter_numbers
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.records.bakeoff import BakeoffRecord
from tests.support.cli import run_samebits
from tests.support.records import (
    assert_notes,
    get_notes,
    get_targets,
    has_note,
    make_bakeoff,
    make_legacy_bakeoff,
    run_audit,
    set_path,
)

ANSWERS_PATH = "intelligence.checks.0.attempts"
CALLS_PATH = "tool.checks.0.attempts"


@pytest.mark.parametrize("make_record", [make_bakeoff, make_legacy_bakeoff])
def test_consistent_record_passes_despite_failed_checks(make_record):
    report = run_audit(make_record())
    assert report.verdict == "ok"
    assert_notes(report, [(AuditCode.USABLE_CONTEXT, "8,192", "7,104", "7,000"), (AuditCode.SAMPLE_COUNT, "4")])


@pytest.mark.parametrize(
    ("path", "value", "mismatch_path"),
    [
        ("context.cap_tokens", 7200, "context.cap_tokens"),
        ("context.targets.0.chars_per_token", 3.5, "context.targets.0.chars_per_token"),
        ("context.targets.2.usage.prompt_tokens", 4000, "context.targets.4.chars_per_token"),
        ("context.targets.4.status", "failed", "score_inputs.usable_context_tokens"),
        ("context.targets.2.ttft_ms", 331.0, "timing.chat.ttft_p50_ms"),
        ("score_inputs.usable_context_tokens", None, "score_inputs.usable_context_tokens"),
        ("score_inputs.tool_call_passed", False, "score_inputs.tool_call_passed"),
        ("score_inputs.session_recall_passed", False, "score_inputs.session_recall_passed"),
        ("identity.started_at", "2026-09-03T08:05:10Z", "run_id"),
        (f"{ANSWERS_PATH}.0.finish_reason", "length", f"{ANSWERS_PATH}.0.status"),
        (f"{ANSWERS_PATH}.0.finish_reason", "tool_calls", f"{ANSWERS_PATH}.0.status"),
        (f"{ANSWERS_PATH}.0.content", "It is Bergen.", f"{ANSWERS_PATH}.0.text_checks.0.passed"),
        (f"{ANSWERS_PATH}.0.failure_class", "request_error", f"{ANSWERS_PATH}.0.failure_class"),
        (f"{ANSWERS_PATH}.1.text_checks.0.passed", True, f"{ANSWERS_PATH}.1.status"),
        (f"{ANSWERS_PATH}.1.failure_class", None, f"{ANSWERS_PATH}.1.failure_class"),
        (f"{ANSWERS_PATH}.1.finish_reason", "content_filter", f"{ANSWERS_PATH}.1.failure_class"),
        (f"{ANSWERS_PATH}.1.content", "", f"{ANSWERS_PATH}.1.failure_class"),
        (f"{ANSWERS_PATH}.2.reasoning_chars", 0, f"{ANSWERS_PATH}.2.failure_class"),
        (f"{ANSWERS_PATH}.2.content", "Well", f"{ANSWERS_PATH}.2.failure_class"),
        (f"{CALLS_PATH}.0.arguments", {"shelf": "8"}, f"{CALLS_PATH}.0.status"),
        (f"{CALLS_PATH}.0.valid_tool_call_count", 0, f"{CALLS_PATH}.0.status"),
        (f"{CALLS_PATH}.2.status", "passed", f"{CALLS_PATH}.2.status"),
        ("session.checks.0.attempts.0.content", "ELM-5", "session.checks.0.attempts.0.status"),
        ("tool.checks.0.required_pass_rate", 0.7, "tool.checks.0.status"),
        ("suites.brevity.status", "passed", "suites.brevity.status"),
        ("failures.1.prompt_id", "harbour", "failures"),
        ("failures", lambda entries: entries[:2], "failures"),
        ("failures", lambda entries: entries[1:], "failures"),
        ("failures", lambda entries: [*entries, {"suite": "session"}], "failures"),
    ],
)
def test_reports_path_of_violated_rule(path, value, mismatch_path):
    assert mismatch_path in get_targets(run_audit(set_path(make_bakeoff(), path, value)))


@pytest.mark.parametrize(
    ("path", "value"),
    [("intelligence.checks.0.text_checks.0.passed", True), ("session.checks.0.content_excerpt", "OAK-1")],
)
def test_check_without_attempts_is_graded_as_one_answer(path, value):
    assert get_targets(run_audit(set_path(make_legacy_bakeoff(), path, value))) == [
        f"{path.partition('.')[0]}.checks.0.status"
    ]


@pytest.mark.parametrize(
    ("day", "accepts_nearest_rank", "accepts_rounded_index"),
    [("07-15", False, True), ("07-25", True, True), ("07-27", True, True), ("08-02", True, False)],
)
def test_accepts_both_percentile_definitions_only_during_transition(day, accepts_nearest_rank, accepts_rounded_index):
    for record, is_valid in ((make_bakeoff(), accepts_nearest_rank), (make_legacy_bakeoff(), accepts_rounded_index)):
        record["identity"]["started_at"] = f"2026-{day}T14:00:00+02:00"
        record["run_id"] = f"fast-bakeoff-2026{day.replace('-', '')}T120000Z"
        assert (run_audit(record).verdict == "ok") == is_valid


def test_ignores_calibration_ratio_out_of_range():
    record = set_path(make_bakeoff(), "context.targets.2.usage", {"prompt_tokens": 100})
    assert get_targets(run_audit(set_path(record, "context.targets.4.chars_per_token", 3.2))) == []
    assert get_targets(run_audit(set_path(record, "context.targets.4.chars_per_token", 128.0))) != []


@pytest.mark.parametrize(
    ("path", "value", "expected_note"),
    [
        ("context.targets.0.output_tokens", 0, (AuditCode.EMPTY_OUTPUT, "1,000")),
        ("evaluation_protocol.minimum_comparable_repetitions", 5, (AuditCode.REPETITIONS, "3", "5")),
        ("context.max_model_len", 16384, (AuditCode.COMPLETION_ALLOWANCE, "8,256")),
        ("context.targets.0.usage.total_tokens", 900, (AuditCode.CONVENTION, "context.targets.0.usage.total_tokens")),
        ("timing.chat.output_tokens", 33, (AuditCode.CONVENTION, "timing.chat.output_tokens")),
        (f"{CALLS_PATH}.2.failure_class", "timeout", (AuditCode.CONVENTION, f"{CALLS_PATH}.2.failure_class")),
        ("failures", lambda entries: [*entries, {"suite": "voice"}], (AuditCode.UNMATCHED_FAILURES, "voice")),
    ],
)
def test_convention_deviation_is_a_note(path, value, expected_note):
    report = run_audit(set_path(make_bakeoff(), path, value))
    assert report.verdict == "ok"
    assert has_note(report, *expected_note)


def test_legacy_protocol_may_pass_truncated_answer():
    record = set_path(make_bakeoff(), f"{ANSWERS_PATH}.0.finish_reason", "length")
    assert run_audit(set_path(record, "evaluation_protocol.version", 2)).verdict == "ok"


def test_custom_suite_may_pass_or_fail_tool_call():
    record = make_bakeoff()
    record["suites"]["calls"] = set_path(make_bakeoff()["tool"], "checks.0.expected_arguments", None)
    for attempt in record["suites"]["brevity"]["checks"][0]["attempts"]:
        attempt |= {"finish_reason": "tool_calls", "failure_class": "unexpected_finish_reason"}
    assert get_targets(run_audit(record)) == []


def test_no_notes_with_five_samples_and_unclamped_context():
    record = make_bakeoff()
    record["context"] |= {"cap_tokens": None, "max_model_len": None}
    record["context"]["targets"][3] |= {"status": "passed", "ttft_ms": 50.0, "e2e_ms": 60.0}
    record["context"]["targets"][4] |= {"target_tokens": 7104}
    record["score_inputs"]["usable_context_tokens"] = 7104
    del record["failures"][0]
    assert (get_targets(report := run_audit(record)), get_notes(report)) == ([], [])


def test_accepts_numeric_strings_and_uppercase_enums():
    record = json.loads(json.dumps(make_bakeoff()).replace('": "passed"', '": "PASSED"').replace('"stop"', '"Stop"'))
    for path, _ in iter_numbers(record):
        set_path(record, path, str)
    assert run_audit(record).checks == run_audit(make_bakeoff()).checks


@pytest.mark.parametrize("make_record", [make_bakeoff, make_legacy_bakeoff])
def test_schema_round_trips_unknown_fields(make_record):
    record = set_path(make_record(), "context.targets.0.planted_fact", {"found": True})
    assert BakeoffRecord.model_validate(record).model_dump(mode="json", exclude_unset=True) == record


def test_comparison_table_marks_incomparable_runs(tmp_path):
    records = {
        "a": make_bakeoff(),
        "b": make_bakeoff(),
        "old": make_legacy_bakeoff(),
        "few_repetitions": set_path(make_bakeoff(), "evaluation_protocol.repetitions", 2),
        "large_budget": set_path(make_bakeoff(), "evaluation_protocol.visible_answer_tokens", 512),
        "wrong": set_path(make_bakeoff(), "run_id", "custom"),
    }
    for name, record in records.items():
        (tmp_path / name).write_text(json.dumps(record))
    outcome = run_samebits("audit", *(tmp_path / name for name in records), "--json")
    rows = outcome.json["tables"][0]["rows"]
    assert rows[0][1:] == ["twig", "8,192", "330 ms at 4,096", "1/1", "1/1", "1/2", "yes"]
    assert [row[-1] for row in rows[1:]] == [
        "yes",
        "no: no protocol",
        "no: too few repetitions",
        "no: budget 512+32",
        "no: a mismatch",
    ]
    assert (outcome.exit_code, {subject for subject, _ in outcome.get_codes()}) == (1, {str(tmp_path / "wrong")})


@pytest.mark.parametrize(
    "path",
    [
        "context.targets",
        "context.targets.0.usage",
        "context.targets.2.ttft_ms",
        "context.targets.3.status",
        "context.targets.4.target_tokens",
        "evaluation_protocol",
        "failures.1.suite",
        "identity",
        "intelligence.checks",
        "intelligence.checks.0.status",
        f"{ANSWERS_PATH}.0.status",
        f"{ANSWERS_PATH}.2.finish_reason",
        f"{CALLS_PATH}.2.error",
    ],
)
def test_absent_field_is_not_a_mismatch(path):
    parent, _, key = path.rpartition(".")
    record = {"root": make_bakeoff()}
    set_path(
        record, f"root.{parent}".rstrip("."), lambda fields: {name: fields[name] for name in fields if name != key}
    )
    assert run_audit(record["root"]).verdict == "ok"


@pytest.mark.parametrize("path", ["context.targets", "intelligence.checks", "schema", "suites.brevity"])
def test_null_section_is_treated_as_absent(path):
    assert run_audit(set_path(make_bakeoff(), path, None)).verdict == "ok"


def test_ignores_unknown_fields_with_similar_names():
    record = make_bakeoff() | {"artifact_files": ["run.log"]}
    for row in record["context"]["targets"]:
        row["queue_ms"] = 5
    record["timing"]["chat"] |= {"queue_p50_ms": 7.5, "queue_p95_ms": {"low": 1}}
    assert run_audit(record).verdict == "ok"


def test_failure_entry_is_optional_for_unknown_status():
    record = set_path(make_bakeoff(), "context.targets.3.status", "unsupported")
    set_path(record, "suites.brevity.checks.0", {"id": "short", "status": "not_applicable"})
    assert run_audit(record).verdict == "ok"
    assert run_audit(set_path(record, "failures", lambda entries: entries[1:2])).verdict == "ok"
    assert get_targets(run_audit(set_path(record, "failures", []))) == ["failures"]


def test_suite_without_checks_may_have_failure_entry():
    report = run_audit(set_path(make_bakeoff(), "suites.brevity", {"status": "failed", "checks": []}))
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.UNMATCHED_FAILURES, "brevity")


@pytest.mark.parametrize(
    "empty_fields", [{"tool_call_count": 0}, {"content": "", "text_checks": [{"name": "city", "passed": False}]}]
)
def test_request_error_may_record_empty_answer(empty_fields):
    record = set_path(
        make_bakeoff(), f"{CALLS_PATH}.2", lambda attempt: attempt | empty_fields | {"finish_reason": None}
    )
    assert run_audit(record).verdict == "ok"


def test_accepts_lone_surrogate_in_answer(tmp_path):
    record = set_path(make_bakeoff(), f"{ANSWERS_PATH}.0.content", "It is Oslo. \ud83c")
    set_path(record, f"{ANSWERS_PATH}.0.content_excerpt", "It was \ud83c")
    (path := tmp_path / "run.json").write_text(json.dumps(record))
    assert (
        run_samebits("audit", path).exit_code == run_samebits("audit", path, "--html", tmp_path / "page").exit_code == 0
    )
