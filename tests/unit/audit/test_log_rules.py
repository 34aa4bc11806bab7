import re

import pytest

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.importers.cluster_log.model import Round, Unknown, iter_events
from samebits._verify.importers.cluster_log.parser import parse_log
from tests.support.cli import run_samebits
from tests.support.records import (
    assert_notes,
    get_note_codes,
    get_notes,
    get_targets,
    has_note,
    make_cluster_log,
    run_audit,
)


def test_notes_match_computed_values():
    # Five rounds of 62 s, two of 74 s and one of 30 s make 488 s. The worker waits 5 x 2 + 2 x 14 s.
    expected_notes = [
        (AuditCode.VALIDATION_DELAY, "24", "4.9%"),
        (AuditCode.WORKER_WAIT, "0", "7.8%", "38"),
        (AuditCode.UNVALIDATED_SUITES, "2", "3", "dates"),
        (AuditCode.WORKER_LOST, "oak", "6", "17"),
        (AuditCode.BEST_CHECKPOINT, "0.600", "300", "0.550"),
    ]
    assert_notes(run_audit(make_cluster_log()), expected_notes)


def test_uneventful_run_has_no_notes():
    log = make_cluster_log(deadline=3000).replace(', "dates"', "").replace("sums 0.700", "sums 0.400")
    assert get_notes(run_audit(log.replace("cluster: oak left; requeued 17 batches\n", ""))) == []


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("worker_first", [False, True])
@pytest.mark.parametrize("extra_fields", [False, True])
def test_every_line_prefix_passes(start, worker_first, extra_fields):
    lines = make_cluster_log(start=start, worker_first=worker_first, extra_fields=extra_fields).splitlines()
    for end in range(7, len(lines) + 1):
        report = run_audit("\n".join(lines[:end]))
        assert report.verdict == "ok"
        assert has_note(report, AuditCode.EARLY_STOP) == ("800/800" not in " ".join(lines[:end]))


def test_log_without_start_is_checked_from_second_round():
    log = "\n".join(make_cluster_log().splitlines()[8:])
    assert run_audit(log).verdict == "ok"
    assert get_targets(run_audit(log.replace("round 3: 400/", "round 3: 401/")))


def test_restart_may_repeat_rounds_with_new_deadline():
    first = make_cluster_log().partition("round 5:")[0]
    assert run_audit(first + make_cluster_log(start=3, deadline=90)).verdict == "ok"


def test_validation_may_precede_round_line():
    lines = make_cluster_log(worker_first=True).splitlines()
    validation_index = next(index for index, line in enumerate(lines) if line.startswith("val @300"))
    lines[validation_index - 1], lines[validation_index] = lines[validation_index], lines[validation_index - 1]
    assert run_audit("\n".join(lines)).verdict == "ok"


@pytest.mark.parametrize(
    ("pattern", "replacement", "target"),
    [
        (r"(?m)^round 4:.*\n", "", "round 5 (line 16): batches merged"),
        ("round 6: 700/", "round 6: 717/", "round 6 (line 22): batches merged"),
        ("200 warmup", "300 warmup", "round 0 (line 5): lr\u00d7"),
        ("400 cooldown", "500 cooldown", "round 3 (line 13): lr\u00d7"),
        ("30.0s, closed 0.0s", "65.0s, closed 0.0s", "round 7 (line 24): seconds past the deadline"),
        ("val @300", "val @200", "val (line 11): batches merged"),
        ("at 600 batches", "at 700 batches", "saved (line 20): batches merged"),
        ("worker 0 round 1:", "worker 1 round 1:", "worker 1 round 1 (line 8): steps"),
    ],
)
def test_reports_line_of_violated_rule(pattern, replacement, target):
    assert target in get_targets(run_audit(re.sub(pattern, replacement, make_cluster_log())))


def test_retains_and_counts_unknown_lines_and_metrics():
    log = make_cluster_log(extra_fields=True).replace("round 3:", "epoch 1 begins\n{}\nround 3:", 1)
    parsed = parse_log(log)
    assert [line.event.text for line in parsed.lines if isinstance(line.event, Unknown)] == ["epoch 1 begins", "{}"]
    first_round = next(iter_events(parsed.lines, Round))
    assert first_round.other_sections == ["replay 12 steps of 40", "drift 0.02"]
    assert first_round.workers[1][1].metrics["grad"] == "-1.5e-3"
    report = run_audit(log)
    assert has_note(report, AuditCode.UNKNOWN_LINES, "2", "13", "epoch 1 begins")
    assert has_note(report, AuditCode.UNKNOWN_SECTIONS, "16", "replay, drift")
    assert report.verdict == "ok"


def test_nan_loss_passes_and_is_not_plotted():
    report = run_audit(re.sub(r"nll \S+", "nll NaN", make_cluster_log()))
    assert report.verdict == "ok"
    assert not any(chart.title.startswith("Training loss") for chart in report.charts)


def test_unmerged_work_is_a_note():
    report = run_audit(make_cluster_log() + "worker 1 round 7: 17 steps 400 tok/s nll 2.0 | waited 0.0s\n")
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.UNMERGED_WORK, "worker 1 round 7")


def test_html_report_has_charts(tmp_path):
    (log := tmp_path / "train.log").write_text(make_cluster_log(), encoding="utf-8")
    assert run_samebits("audit", log, "--html", tmp_path / "page.html").exit_code == 0
    plots = re.findall(r'aria-label="([^":]+): ', (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert {"Training loss", "Learning rate", "Throughput", "Time lost to waiting"} < set(plots)
    charts = {chart.title.partition(":")[0]: chart.lines for chart in run_audit(make_cluster_log()).charts}
    assert charts["Validation accuracy by suite"]["sums"] == [(300, 0.7), (600, 0.6)]
    assert charts["Validation accuracy"]["mean of all suites"] == [(300, 0.6), (600, 0.55)]
    assert charts["Throughput"]["oak"] == [(number, 410) for number in range(6)]
    assert charts["Learning rate"]["factor"][-1] == (800, 0.1)


def test_aborted_session_does_not_affect_next_run():
    aborted = make_cluster_log(start=2).partition("round 2:")[0]
    assert run_audit(aborted + make_cluster_log()).verdict == "ok"


@pytest.mark.parametrize("worker_first", [False, True])
def test_splits_runs_without_header_lines(worker_first):
    runs = make_cluster_log(worker_first=worker_first) + make_cluster_log(5, worker_first=worker_first, deadline=90)
    headerless = re.sub(r"(?m)^(corpus|plan):.*\n", "", runs)
    assert run_audit(headerless).verdict == "ok"
    assert get_targets(run_audit(headerless.replace("round 0: 100/500", "round 0: 101/500")))


def test_notes_are_per_run():
    short = make_cluster_log(4).partition("round 1:")[0].replace("worker 0 (", "cluster: oak left\nworker 0 (")
    steady = make_cluster_log().replace("sums 0.700", "sums 0.400")
    report = run_audit(make_cluster_log() + short + steady)
    assert has_note(report, AuditCode.WORKER_LOST, "oak", "0")
    assert has_note(report, AuditCode.EARLY_STOP, "100", "400")
    assert get_note_codes(report).count(AuditCode.BEST_CHECKPOINT) == 1
    better = steady.replace("sums 0.600", "sums 0.900")
    assert not has_note(run_audit(better + steady), AuditCode.BEST_CHECKPOINT)


def test_resumed_run_is_one_run():
    codes = get_note_codes(run_audit(make_cluster_log().partition("round 4:")[0] + make_cluster_log(start=3)))
    assert (codes.count(AuditCode.BEST_CHECKPOINT), codes.count(AuditCode.EARLY_STOP)) == (1, 0)


def test_summary_section_is_not_counted_as_worker():
    log = re.sub(r"(?m)^(round.*) \|", r"\1 | all 100 steps 1200 tok/s nll 2.0 |", make_cluster_log())
    assert run_audit(log).verdict == "ok"
    assert get_targets(run_audit(log.replace("round 3: 400/", "round 3: 401/")))


def test_worker_may_rejoin_within_round():
    rejoin_lines = (
        "worker 1 round 3: 17 steps 400 tok/s nll 2.0 | waited 0.0s\n"
        "cluster: oak left; requeued 17 batches\n"
        "cluster: oak (192.0.2.7:4002) joins round 3 as worker 2 (Cpu, BF16)\n"
    )
    report = run_audit(make_cluster_log().replace("\nround 3:", f"\n{rejoin_lines}round 3:"))
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.UNMERGED_WORK, "worker 1 round 3")


def test_reports_stop_before_first_round():
    report = run_audit(make_cluster_log(start=2).partition("round 2:")[0].rpartition("\n")[0])
    assert report.verdict == "ok"
    assert_notes(report, [(AuditCode.EARLY_STOP, "200", "800")])


def test_coverage_table_names_line_kinds():
    groups = {row[0] for row in run_audit(make_cluster_log() + "step 12\n").tables[-1].rows}
    assert groups == {
        f"{kind} lines" for kind in ["corpus", "plan", "joined", "left", "round", "worker", "val", "saved", "unknown"]
    }
