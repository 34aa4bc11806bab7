"""Rules of a cluster log: batch counts, the learning rate schedule, the round deadline and worker lines."""

from collections import Counter
from functools import lru_cache
from statistics import median
from sys import intern

from samebits._verify.audit.cluster_log.charts import build_charts
from samebits._verify.audit.cluster_log.line_findings import LineFindings, Location
from samebits._verify.audit.cluster_log.notes import add_notes
from samebits._verify.audit.coverage import Coverage
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.importers.cluster_log.model import (
    OVERRUN_FIELD,
    RATE_FIELD,
    CheckpointSaved,
    ClusterLog,
    Line,
    Resume,
    Round,
    Unknown,
    Validation,
    WorkerJoined,
    WorkerRound,
    WorkerStats,
    iter_departures,
    iter_events,
    sum_steps,
)
from samebits._verify.records.round_schedule import RoundSchedule

# Both times are printed to a tenth of a second, and the deadline is inferred from such times.
_TOLERANCE_SECONDS = 0.15
_get_tolerance = lru_cache(4096)(get_rounding_error)


def audit_log(log: ClusterLog, findings: Findings) -> Coverage:
    """Apply the rules to each coordinator session, add notes and charts, and return the coverage."""
    line_findings = LineFindings(findings)
    for lines in log.sessions:
        audit_session(lines, line_findings)
    coverage = line_findings.compute_coverage(log)
    add_notes(log, findings)
    findings.charts += build_charts(log, findings.name)
    return coverage


def audit_session(lines: list[Line], findings: LineFindings) -> None:
    """Apply all rules to the `lines` of one coordinator session."""
    _audit_batch_counts(lines, findings)
    _audit_schedule(lines, findings)
    _audit_deadline(lines, findings)
    _audit_worker_lines(lines, findings)


def _audit_batch_counts(lines: list[Line], findings: LineFindings) -> None:
    """Check the running count of merged batches. `merged` is None while unknown, as in a log without its start."""
    first = next(iter_events(lines, Round, Resume), None)
    merged = 0 if isinstance(first, Round) and first.number == 0 else None
    count_sources: list[Location] = []
    next_round, pending_count = None, None
    merged_by_round = {event.number: event.merged for event in iter_events(lines, Round)}
    joined_names = {event.name for event in iter_events(lines, WorkerJoined)}
    for line in lines:
        event, count_location = line.event, (line, "batches merged")
        if isinstance(event, Round):
            if merged is not None:
                workers = _select_workers(event, merged, joined_names)
                step_locations = [(line, intern(f"{name} steps")) for name, _ in workers]
                expected = merged + sum_steps(workers)
                rule = "is the previous count plus each worker's steps"
                findings.check_equal(count_location, event.merged, expected, rule, [*count_sources, *step_locations])
            findings.check_convention((line, "number"), event.number, next_round, "follows the round before")
            merged, count_sources, next_round, pending_count = event.merged, [count_location], event.number + 1, None
        elif isinstance(event, Resume):
            merged, count_sources, next_round = event.merged, [count_location], event.round
        elif isinstance(event, WorkerRound) and event.round == next_round:
            # A worker's line may precede the coordinator's line for the same round.
            pending_count = merged_by_round.get(event.round)
        elif isinstance(event, Validation | CheckpointSaved):
            current = pending_count if event.merged == pending_count else merged
            findings.check_equal(count_location, event.merged, current, "is the count at that point", (), count_sources)
        elif isinstance(event, Unknown) and event.hides_batch_count:
            merged, next_round = None, None


def _select_workers(event: Round, previous_count: int, joined_names: set[str]) -> list[tuple[str, WorkerStats]]:
    """Return the round's worker sections. A section whose name never joined may be a worker or a summary."""
    joined_workers = [(name, work) for name, work in event.workers if name in joined_names]
    if joined_workers and previous_count + sum_steps(joined_workers) == event.merged:
        return joined_workers
    return event.workers


def _audit_schedule(lines: list[Line], findings: LineFindings) -> None:
    """Check each total and learning rate against the plan. A batch cap does not shorten the schedule."""
    plan, plan_line, cap = None, lines[0], None
    for index, line in enumerate(lines):
        if isinstance(event := line.event, RoundSchedule):
            plan, plan_line, cap = event, line, _find_batch_cap(event, lines[index:])
            if cap is not None:
                summary = f"the run is capped at {cap:,} of the plan's {plan.batches:,} batches"
                message = f"{summary}; the learning rate schedule follows the plan"
                findings.record.add_note(AuditCode.BATCH_CAP, "batch cap", message)
        elif plan and isinstance(event, Round | Resume):
            # A plan could count the batches of one epoch, and a round those of all.
            batches = event.batches if event.batches == plan.batches * (plan.epochs or 1) else plan.batches
            total, plan_total = (line, "batches planned"), (plan_line, "batches")
            if cap is None or (isinstance(event, Resume) and event.batches == batches):
                # The plan's total is only bounded: a larger one would read as a capped run.
                findings.check_equal(total, event.batches, batches, "is the plan's", dependencies=[plan_total])
            else:
                rule = "is the run's batch cap, and at least the batches merged"
                is_valid = event.merged <= event.batches == cap
                findings.check_condition(total, event.batches, is_valid, max(cap, event.merged), rule)
                findings.mark_bounded(plan_total)
            if isinstance(event, Round) and event.rate is not None:
                expected = round(RoundSchedule(batches, plan.warmup, plan.cooldown).compute_lr_factor(event.merged), 9)
                rule, tolerance = "is min(1, (n+1)/warmup, 0.1 + 0.9 (T-n)/cooldown)", _get_tolerance(event.rate) + 1e-6
                dependencies = [(plan_line, "warmup"), (plan_line, "cooldown")]
                findings.check_equal((line, RATE_FIELD), float(event.rate), expected, rule, (), dependencies, tolerance)


def _find_batch_cap(plan: RoundSchedule, lines: list[Line]) -> int | None:
    """Return the total that most rounds state, if it is below the plan's. Without rounds, use the resume."""
    totals = Counter(event.batches for event in iter_events(lines, Round))
    totals = totals or Counter(event.batches for event in iter_events(lines, Resume))
    cap = max(totals, key=lambda total: (totals[total], total == plan.batches), default=plan.batches)
    return cap if cap < plan.batches else None


def _audit_deadline(lines: list[Line], findings: LineFindings) -> None:
    timed_rounds = [
        (line, event.seconds, event.past_deadline)
        for line in lines
        if isinstance(event := line.event, Round) and event.seconds is not None and event.past_deadline is not None
    ]
    implied_deadlines = [seconds - overrun for _, seconds, overrun in timed_rounds if overrun > 0]
    max_seconds = max((seconds for _, seconds, _ in timed_rounds), default=0)
    deadline = round(median(implied_deadlines), 2) if implied_deadlines else max_seconds
    rule = f"is the round's time less the deadline of {deadline:g} s, and at least 0"
    for line, seconds, overrun in timed_rounds:
        expected = round(max(0.0, seconds - deadline), 2)
        location, seconds_location = (line, OVERRUN_FIELD), (line, "seconds")
        if len(implied_deadlines) > 1:
            operands, dependencies = ([seconds_location], []) if overrun > 0 else ([], [seconds_location])
            findings.check_equal(location, overrun, expected, rule, operands, dependencies, _TOLERANCE_SECONDS)
        elif overrun < 0 or (implied_deadlines and not overrun):
            # A single late round defines the deadline, so only the rounds that were on time can be checked.
            is_valid = abs(overrun - expected) <= _TOLERANCE_SECONDS
            findings.check_condition(location, overrun, is_valid, expected, rule, seconds_location)


def _audit_worker_lines(lines: list[Line], findings: LineFindings) -> None:
    rounds = {line.event.number: (line, line.event) for line in lines if isinstance(line.event, Round)}
    names: dict[int, str] = {}
    unmerged = []
    departure_lines = {(event.name, index): line_number for event, index, line_number in iter_departures(lines)}
    for line in lines:
        if isinstance(event := line.event, WorkerJoined):
            names[event.worker] = event.name
        elif isinstance(event, WorkerRound) and event.round in rounds:
            round_line, round_event = rounds[event.round]
            # If the worker's name is unknown or not unique, use the most similar entry.
            entries = [(name, work) for name, work in round_event.workers if names.get(event.worker, name) == name]
            if departure_lines.get((names.get(event.worker, ""), event.round), 0) > line.number:
                # The worker left before the merge, so an entry with its name may be for work after it rejoined.
                entries = [(name, work) for name, work in entries if work.steps == event.work.steps]
            if entries:
                name, work = max(entries, key=lambda entry: _compute_similarity(entry[1], event.work))
                _compare_work(line, event.work, round_line, name, work, findings)
            else:
                unmerged.append(f"worker {event.worker} round {event.round}")
    if unmerged:
        suffix = f", and {len(unmerged) - 1:,} more" * (len(unmerged) > 1)
        message = f"the round line has no entry for {unmerged[0]}{suffix}"
        findings.record.add_note(AuditCode.UNMERGED_WORK, "work not merged", message)


def _compute_similarity(entry: WorkerStats, worker_work: WorkerStats) -> int:
    return (entry.steps == worker_work.steps) + len(entry.metrics.items() & worker_work.metrics.items())


def _compare_work(
    line: Line, worker_work: WorkerStats, round_line: Line, worker: str, entry: WorkerStats, findings: LineFindings
) -> None:
    rule, operands = "agrees with the round's line", [(round_line, intern(f"{worker} steps"))]
    findings.check_equal((line, "steps"), worker_work.steps, entry.steps, rule, operands)
    for name, text in worker_work.metrics.items():
        if (round_text := entry.metrics.get(name)) is None:
            continue
        location, operands = (line, name), [(round_line, intern(f"{worker} {name}"))]
        if text[-1].isdigit() and round_text[-1].isdigit():
            tolerance = 0 if text == round_text else max(get_rounding_error(text), get_rounding_error(round_text))
            findings.check_equal(location, float(text), float(round_text), rule, operands, tolerance=tolerance)
        else:
            findings.check_equal(location, text.lower(), round_text.lower(), rule, operands)
