"""Notes on a cluster log: observations that violate no rule."""

from collections import Counter, defaultdict
from statistics import median

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings
from samebits._verify.importers.cluster_log.model import (
    ClusterLog,
    Corpus,
    Resume,
    Round,
    Unknown,
    Validation,
    WorkerRound,
    iter_departures,
    iter_events,
)

_MIN_REPORTED_TIME_FRACTION = 0.01
"""Lost time is reported if it is at least this fraction of the run."""
_MAX_EXCERPT_LENGTH = 80


def add_notes(log: ClusterLog, findings: Findings) -> None:
    """Add notes on lost time, lost workers, validation results and unparsed lines."""
    _report_validation_delay(log, findings)
    _report_wait_time(log, findings)
    _report_unvalidated_suites(log, findings)
    _report_departures(log, findings)
    for run in log.split_runs():
        _report_best_checkpoint(run, findings)
        _report_early_stop(run, findings)
    _report_unparsed_lines(log, findings)


def _report_validation_delay(log: ClusterLog, findings: Findings) -> None:
    """Report the excess deadline overrun of the rounds that follow a validation, relative to the median."""
    delayed_overruns: list[float] = []
    other_overruns: list[float] = []
    run_seconds = 0.0
    for lines in log.sessions:
        overruns = other_overruns
        for _, event, _ in lines:
            if isinstance(event, Validation):
                overruns = delayed_overruns
            elif isinstance(event, Round) and event.seconds and event.past_deadline is not None:
                overruns.append(event.past_deadline)
                run_seconds += event.seconds
                overruns = other_overruns
    lost_seconds = sum(delayed_overruns) - len(delayed_overruns) * median(other_overruns) if other_overruns else 0
    if lost_seconds > 0 and lost_seconds >= _MIN_REPORTED_TIME_FRACTION * run_seconds:
        message = f"it delays the next round: {lost_seconds:,.0f} s, {lost_seconds / run_seconds:.1%} of the run"
        findings.add_note(AuditCode.VALIDATION_DELAY, "validation", message)


def _report_wait_time(log: ClusterLog, findings: Findings) -> None:
    wait_seconds, total_seconds = defaultdict[int, float](float), defaultdict[int, float](float)
    for lines in log.sessions:
        seconds_by_round = {event.number: event.seconds for event in iter_events(lines, Round)}
        for event in iter_events(lines, WorkerRound):
            if event.waited is not None and (round_seconds := seconds_by_round.get(event.round)):
                wait_seconds[event.worker] += event.waited
                total_seconds[event.worker] += round_seconds
    for worker, seconds in wait_seconds.items():
        if (fraction := seconds / total_seconds[worker]) >= _MIN_REPORTED_TIME_FRACTION:
            message = f"worker {worker} waits {fraction:.1%} of the time ({seconds:,.0f} s)"
            findings.add_note(AuditCode.WORKER_WAIT, "waiting", message, str(worker))


def _report_unvalidated_suites(log: ClusterLog, findings: Findings) -> None:
    trained_suites = {name: None for corpus in iter_events(log.lines, Corpus) for name in corpus.suites}
    validated_suites = {name for validation in log.get_validations() for name in validation.suites}
    if validated_suites and (unvalidated_suites := [name for name in trained_suites if name not in validated_suites]):
        summary = f"{len(trained_suites) - len(unvalidated_suites)} of the {len(trained_suites)} suites are validated"
        message = f"{summary}; not validated: {', '.join(unvalidated_suites)}"
        findings.add_note(AuditCode.UNVALIDATED_SUITES, "suites", message)


def _report_departures(log: ClusterLog, findings: Findings) -> None:
    for lines in log.sessions:
        for departure, round_index, _ in iter_departures(lines):
            requeued = f", and {departure.requeued:,} batches are requeued" if departure.requeued is not None else ""
            message = f"{departure.name} leaves in round {round_index}{requeued}"
            findings.add_note(AuditCode.WORKER_LOST, "worker lost", message, departure.name)


def _report_early_stop(run: ClusterLog, findings: Findings) -> None:
    last = next((event for _, event, _ in reversed(run.lines) if isinstance(event, Round | Resume)), None)
    if last and last.merged < last.batches:
        message = f"a run ends at {last.merged:,} of {last.batches:,} batches"
        findings.add_note(AuditCode.EARLY_STOP, "stops early", message)


def _report_best_checkpoint(run: ClusterLog, findings: Findings) -> None:
    if not (validations := run.get_validations()):
        return
    last = validations[-1]
    comparable = [validation for validation in validations if validation.suites.keys() == last.suites.keys()]
    best = max(comparable, key=lambda validation: validation.mean_accuracy)
    if round(best.mean_accuracy, 3) > round(last.mean_accuracy, 3):
        peak = f"mean validation accuracy peaks at {best.mean_accuracy:.3f} ({best.merged:,} batches)"
        message = f"{peak} and ends at {last.mean_accuracy:.3f}, so the last checkpoint is not the best"
        findings.add_note(AuditCode.BEST_CHECKPOINT, "checkpoint", message)


def _report_unparsed_lines(log: ClusterLog, findings: Findings) -> None:
    if unknown := [(line_number, event) for line_number, event, _ in log.lines if isinstance(event, Unknown)]:
        line_count = sum(event.line_count for _, event in unknown)
        line_number, first = unknown[0]
        message = f"{line_count:,}, the first in line {line_number:,}: {first.text[:_MAX_EXCERPT_LENGTH]}"
        findings.add_note(AuditCode.UNKNOWN_LINES, "unknown lines", message)
    rounds = iter_events(log.lines, Round)
    if sections := Counter(section.partition(" ")[0] for event in rounds for section in event.other_sections):
        names = ", ".join(name[:_MAX_EXCERPT_LENGTH] for name, _ in sections.most_common(5))
        message = f"{sections.total():,} in round lines, such as {names}"
        findings.add_note(AuditCode.UNKNOWN_SECTIONS, "unknown sections", message)
    if log.truncated_line:
        message = f"the last line, {log.truncated_line:,}, is truncated and was skipped"
        findings.add_note(AuditCode.TRUNCATED, "cut off", message)
