"""Findings for a cluster log, in which a number is located by its line and its field name."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from samebits._verify.audit.coverage import Coverage
from samebits._verify.core.findings import Findings, is_close
from samebits._verify.importers.cluster_log.model import (
    ClusterLog,
    Line,
    Round,
    WorkerRound,
    get_line_kind,
    list_field_names,
)

Location = tuple[Line, str]
"""A line, and the name of one of its fields."""


def format_location(location: Location) -> str:
    """Return the label of `location` in a report, such as `round 3 (line 12): seconds`."""
    line, name = location
    match event := line.event:
        case Round():
            return f"round {event.number} (line {line.number}): {name}"
        case WorkerRound():
            return f"worker {event.worker} round {event.round} (line {line.number}): {name}"
    return f"{get_line_kind(event)} (line {line.number}): {name}"


class LineFindings:
    """A wrapper of `Findings` that formats a location only if it is reported: a log has millions of numbers."""

    def __init__(self, findings: Findings) -> None:
        self.record = findings
        self.checked, self.bounded = defaultdict[int, list[str]](list), defaultdict[int, list[str]](list)
        """Field names by line number."""

    def check_equal(
        self,
        location: Location,
        recorded: object,
        expected: object,
        rule: str,
        operands: Sequence[Location] = (),
        dependencies: Sequence[Location] = (),
        tolerance: float = 0,
    ) -> None:
        """Like `Findings.check_equal`, with locations instead of paths."""
        if expected is None:
            return
        if not (is_close(recorded, expected, tolerance) and self.record.increment_group(rule)):
            sources = [*map(format_location, (*operands, *dependencies))]
            self.record.check_equal(format_location(location), recorded, expected, rule, (), sources, tolerance)
        for line, name in (location, *operands):
            self.checked[line.number].append(name)
        if dependencies:
            self.mark_bounded(*dependencies)

    def check_condition(
        self, location: Location, recorded: object, is_valid: bool, expected: object, rule: str, *dependencies: Location
    ) -> None:
        """Like `Findings.check_condition`, with locations instead of paths."""
        path, *dependency_paths = map(format_location, (location, *dependencies))
        self.record.check_condition(path, recorded, is_valid, expected, rule, dependency_paths)
        self.mark_bounded(location, *dependencies)

    def check_convention(self, location: Location, recorded: int, expected: int | None, rule: str) -> None:
        """Like `Findings.check_convention`, with a location instead of a path."""
        if expected is not None:
            if not (recorded == expected and self.record.increment_group(rule)):
                self.record.check_convention(format_location(location), recorded, expected, rule)
            self.mark_bounded(location)

    def mark_bounded(self, *locations: Location) -> None:
        """Count the numbers at `locations` as bounded by a rule."""
        for line, name in locations:
            self.bounded[line.number].append(name)

    def compute_coverage(self, log: ClusterLog) -> Coverage:
        """Count the checked, bounded and uncovered numbers. Lines with the same fields are counted as a group."""
        line_groups = Counter(
            (
                get_line_kind(event),
                tuple(list_field_names(event)),
                number_count,
                frozenset(self.checked.pop(number, ())),
                frozenset(self.bounded.pop(number, ())),
            )
            for number, event, number_count in log.lines
        )
        coverage = Coverage()
        for (kind, names, number_count, checked, bounded), line_count in line_groups.items():
            if number_count > len(names):
                coverage.uncovered[f"{kind} lines.other numbers"] += line_count * (number_count - len(names))
            for name in names:
                if name in checked:
                    coverage.checked += line_count
                elif name in bounded:
                    coverage.bounded += line_count
                else:
                    coverage.uncovered[f"{kind} lines.{name}"] += line_count
        return coverage
