"""Formats the checks that are not `ok`. Many similar checks are grouped into one finding."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby

from samebits._verify.core.checks import Check, CheckCode, Report, Status
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.codes.diff import CauseCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.text import escape_line
from samebits._verify.reports.summary import format_value
from samebits._verify.reports.text_diff import count_common_prefix, diff_text

_MIN_GROUP_SIZE = 9
# Each of these is shown by itself, since its value, rule or explanation is what the reader needs.
_UNGROUPED_CODES = {FileCode.KEY, *AuditCode, *CauseCode}
_VALUE_WIDTH = 400
_NUMBER_OR_DIGEST = re.compile(r"\b(?:[0-9a-f]{32,}|[0-9][0-9,.]*(?:e[-+]?[0-9]+)?)\b")
_NUMBERED_NAME = re.compile(r"(.*?\b)(0|[1-9][0-9]{0,8})\b(.*)", re.DOTALL)


@dataclass(frozen=True)
class Finding:
    """One check, or a group of similar checks, for display. Every string is one printable line."""

    status: Status
    code: CheckCode | None
    subject: str
    headline: str
    values: list[tuple[str, str]] = field(default_factory=list)
    """Labeled values: the expected and actual ones, and all targets of a group."""
    diff: list[str] = field(default_factory=list)

    def format_details(self) -> str:
        """Return everything except the headline as plain text."""
        return "\n".join([*(f"{label}: {value}" for label, value in self.values), *self.diff])


def collect_findings(report: Report, status: Status) -> list[Finding]:
    """Return the findings for the checks of `report` that have `status`."""
    checks = [check for check in report.checks if check.status == status]
    groupable_checks = (check for check in checks if check.target and check.code not in _UNGROUPED_CODES)
    counts = Counter((check.subject, check.code) for check in groupable_checks)
    groups: dict[object, list[Check]] = {}
    for index, check in enumerate(checks):
        is_grouped = check.target and counts[check.subject, check.code] >= _MIN_GROUP_SIZE
        groups.setdefault((check.subject, check.code, _mask_numbers(check)) if is_grouped else index, []).append(check)
    return [_build_group_finding(group, report.value_labels) for group in groups.values()]


def build_finding(check: Check, labels: tuple[str, str]) -> Finding:
    """Return the finding for one check. `labels` name its expected and actual values."""
    finding = Finding(check.status, check.code, escape_line(check.subject), escape_line(check.claim))
    expected, actual = check.expected, check.actual
    if expected is None or check.status == "unchecked":
        return replace(finding, headline=f"{finding.headline}: {format_value(actual)}")
    if isinstance(expected, str) and isinstance(actual, str) and (diff := diff_text(expected, actual)):
        return replace(finding, diff=[f"--- {labels[0]}", f"+++ {labels[1]}", *diff])
    texts = [_format_operand(expected), _format_operand(actual)]
    start = max(0, count_common_prefix(*texts) - _VALUE_WIDTH // 2)
    return replace(finding, values=[*zip(labels, (_truncate_value(text, start) for text in texts), strict=True)])


def compact_names(names: Iterable[str]) -> list[str]:
    """Merge names that differ only in their first number, as in blk.{0-3,7}.attn_q.weight."""
    numbers_by_pattern: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := _NUMBERED_NAME.fullmatch(name):
            numbers_by_pattern.setdefault((match[1], match[3]), set()).add(int(match[2]))
        else:
            numbers_by_pattern[name, "\0"] = set()
    return [
        escape_line(start + _format_ranges(sorted(numbers)) + end if numbers else start)
        for (start, end), numbers in numbers_by_pattern.items()
    ]


def _format_ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _mask_numbers(check: Check) -> tuple[str, ...]:
    """Return the check's values with numbers and digests masked, so that similar checks compare equal."""
    return tuple(_NUMBER_OR_DIGEST.sub("#", _format_operand(value)) for value in (check.expected, check.actual))


def _build_group_finding(group: list[Check], labels: tuple[str, str]) -> Finding:
    first = group[0]
    if len(group) == 1:
        return build_finding(first, labels)
    noun, example = ("tensors", str(first.target)) if first.code is FileCode.TENSOR else ("checks", first.claim)
    finding = build_finding(replace(first, claim=f"{len(group):,} {noun}, such as {example}"), labels)
    values = [*finding.values, ("all", ", ".join(compact_names(str(check.target) for check in group)))]
    return replace(finding, values=values)


def _format_operand(value: object) -> str:
    if isinstance(value, dict) and value:
        return ", ".join(f"{format_value(key)} {format_value(item)}" for key, item in value.items())
    return format_value(value)


def _truncate_value(text: str, start: int) -> str:
    return "…" * bool(start) + text[start : start + _VALUE_WIDTH] + "…" * (len(text) > start + _VALUE_WIDTH)
