"""The memory that `audit` allocates is a small multiple of the record's size, whatever its line lengths."""

import json
import tracemalloc

import pytest

from samebits._verify.audit.auditor import audit_record
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.storage.base import MemorySource
from tests.support.records import has_note, make_bakeoff, make_cluster_log, run_audit


def insert_log_line(line):
    return make_cluster_log().replace("round 3:", f"{line}\nround 3:", 1)


RECORDS = {
    "log line of words": lambda: insert_log_line("ab " * 1_000_000),
    "log line of numbers": lambda: insert_log_line("12 " + "12345678 " * 300_000),
    "log line with colors": lambda: insert_log_line("\x1b[0mab" * 500_000),
    "log with a progress bar": lambda: insert_log_line("12%|####  | 3/25\r" * 60_000),
    "JSON array": lambda: json.dumps(make_bakeoff() | {"samples": [1234.567891] * 100_000}),
    "truncated JSON array": lambda: json.dumps(make_bakeoff() | {"samples": [1234.567891] * 100_000})[:-5],
}


@pytest.mark.parametrize("name", RECORDS)
def test_peak_memory_is_proportional_to_record_size(name):
    # These runs import the rules and build the validators, which is not part of the measurement.
    run_audit(make_cluster_log())
    run_audit(make_bakeoff())
    source = MemorySource("record", RECORDS[name]().encode())
    tracemalloc.start()
    try:
        result = audit_record(source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.coverage.checked and not result.findings.has_mismatch()
    assert peak_bytes < 7 * source.size


def test_merged_unknown_lines_are_counted_and_may_hide_a_round():
    progress_bar = "12%\r" * 2000
    log = make_cluster_log().replace("round 3:", f"{progress_bar}round three:", 1)
    report = run_audit(log.replace("worker 0 round 3:", f"{progress_bar}worker 0 round 3:") + progress_bar + "rou")
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.UNKNOWN_LINES, "6,001")
    assert has_note(report, AuditCode.TRUNCATED)
