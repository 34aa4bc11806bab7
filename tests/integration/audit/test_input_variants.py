"""Records in various encodings, truncated or corrupt records, and files that are not records."""

import contextlib
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.audit.coverage import iter_numbers
from samebits._verify.core.codes.audit import AuditCode
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.records import (
    SHIPPED_MANIFEST,
    get_note_codes,
    get_targets,
    has_note,
    make_bakeoff,
    make_cluster_log,
    make_legacy_bakeoff,
    run_audit,
    set_path,
)

ENCODERS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ansi": lambda text: text.encode("cp1252"),
    "titled": lambda text: f"[draft] run 3 {{final}}\n\n{text}",
    "spaced": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last line end": str.rstrip,
}


@pytest.fixture(params=["kvist", "bakeoff", "old bakeoff"])
def data(request, kvist_record):
    return {"kvist": kvist_record, "bakeoff": make_bakeoff(), "old bakeoff": make_legacy_bakeoff()}[request.param]


def summarize_checks(report):
    return [
        (check.status, check.expected, check.actual) for check in report.checks if check.code is not AuditCode.TRUNCATED
    ]


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_json_findings_are_independent_of_encoding(data, encode):
    minified = json.dumps(data, separators=(",", ":"))
    assert run_audit(encode(json.dumps(data, indent=2))).checks == run_audit(minified).checks


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_log_findings_are_independent_of_encoding(encode):
    assert summarize_checks(run_audit(encode(make_cluster_log()))) == summarize_checks(run_audit(make_cluster_log()))


def test_missing_final_brace_adds_only_a_note(data):
    report = run_audit(json.dumps({**data, "last": 5}, indent=2).removesuffix("}"))
    assert summarize_checks(report) == summarize_checks(run_audit({**data, "last": 5}))
    assert get_note_codes(report)[0] is AuditCode.TRUNCATED


def test_truncated_json_has_no_mismatch(data):
    text = json.dumps(data)
    for end in range(150, len(text), 23):
        assert get_targets(report := run_audit(text[:end])) == [], text[end - 60 : end]
        assert has_note(report, AuditCode.TRUNCATED)


def test_truncated_manifest_is_incomplete():
    text = json.dumps(json.loads(SHIPPED_MANIFEST.read_bytes()))
    assert [run_audit(text[:-removed_length]).verdict for removed_length in (1, 2, 30, 3000)] == ["incomplete"] * 4
    with pytest.raises(SamebitsError, match="`files`"):
        run_audit(text[:300])


def test_truncated_log_has_no_mismatch_or_false_peak():
    text = make_cluster_log(extra_fields=True)
    for end in range(text.index("round 5:"), len(text)):
        assert get_targets(report := run_audit(text[:end])) == [], text[end - 60 : end]
        assert has_note(report, AuditCode.BEST_CHECKPOINT) == has_note(report, AuditCode.BEST_CHECKPOINT, "0.550")


def test_reads_record_from_hub(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "run.json").write_text(json.dumps(make_bakeoff()))
    with serve_loopback_hub(tmp_path / "hf") as hub:
        assert run_samebits("audit", f"{hub.publish('acme/model', tmp_path / 'repo')}/run.json").exit_code == 0


def test_edge_values_give_report_or_samebits_error(data):
    rng, text = random.Random(3), json.dumps(data)
    paths = [path for path, _ in iter_numbers(data)]
    paths += [path.rpartition(".")[0] for path in paths]
    verdicts = set()
    for _ in range(250):
        edge_value = rng.choice([None, 0, -1, 10**17, 10**400, 1e-320, "", [], {}, [0, 0]])
        with contextlib.suppress(SamebitsError):
            verdicts.add(run_audit(set_path(json.loads(text), rng.choice(paths), edge_value)).verdict)
    assert verdicts >= {"ok", "mismatch"}


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 9), st.text("0123456789.-/| \nes", max_size=25))))
def test_corrupted_log_gives_report(edits):
    text = make_cluster_log()
    for start, length, new in edits:
        text = text[: start + 200] + new + text[start + 200 + length :]
    assert run_audit(text).checks[-1].code is AuditCode.COVERAGE
