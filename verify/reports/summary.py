"""Formatting and grouping that all report formats share."""

import json
from collections import Counter
from collections.abc import Callable, Iterable

from samebits._verify.core.checks import DEPTHS, Check, GateResult, Report, Status
from samebits._verify.core.codes.attestation import AttestationCode
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.core.codes.verification import PlatformCode
from samebits._verify.core.text import escape_line, format_count
from samebits._verify.records.fidelity import RATES

_WORST_FIRST: tuple[Status, ...] = ("mismatch", "unchecked", "ok", "note")
_NOUNS_BY_CODE: dict[object, str] = {FileCode.KEY: "key", FileCode.TENSOR: "tensor"}
_NOUNS_BY_CODE |= dict.fromkeys(
    (GateCode.METRIC, GateCode.REMEASURED_METRIC, PlatformCode.METRIC, RebuildCode.GATE_METRIC), "metric"
)
_NAMED_CODES = {
    *(FileCode.SIZE, FileCode.SHA256, FileCode.HUB_SHA256, FileCode.BLAKE3, FileCode.TENSOR_TABLE),
    *(GateCode.VERDICT, QuantizationCode.SAMPLED_ROWS, AttestationCode.SIGNATURE, AttestationCode.MANIFEST),
}
_MAX_LISTED_CLAIMS = 4


def format_value(value: object) -> str:
    """Return a string as it is and any other value as JSON, on one escaped line."""
    return escape_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def format_metric(name: str, value: float, gate: GateResult) -> str:
    """Format a metric of `gate`: a rate as a percentage, and any other as an integer or with four digits."""
    if name in RATES or name in gate.intervals:
        return f"{value:.2%}"
    return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{value:.4g}"


def group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by key, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def group_by_subject(checks: Iterable[Check]) -> dict[str, list[Check]]:
    """Group `checks` by subject, in order of first appearance."""
    return group_by(checks, lambda check: check.subject)


def get_worst_status(checks: Iterable[Check]) -> Status:
    """Return the most severe status among `checks`, or `note` if there are none."""
    return min((check.status for check in checks), key=_WORST_FIRST.index, default="note")


def get_max_depth(checks: Iterable[Check]) -> str:
    """Return the greatest depth at which a check passed or failed, or an empty string."""
    depths = {check.depth for check in checks if check.status in ("ok", "mismatch")}
    return max(depths, key=DEPTHS.index, default="")


def summarize_passed(checks: Iterable[Check]) -> str:
    """Summarize the passed checks, as in "sha256, 40 keys, 272 tensors, 7 more"."""
    codes_by_claim = {check.claim: check.code for check in checks if check.status == "ok"}
    noun_counts = Counter(filter(None, map(_NOUNS_BY_CODE.get, codes_by_claim.values())))
    if not noun_counts and len(codes_by_claim) <= _MAX_LISTED_CLAIMS:
        return ", ".join(codes_by_claim)
    parts = [claim for claim, code in codes_by_claim.items() if code in _NAMED_CODES]
    other_count = len(codes_by_claim) - len(parts) - noun_counts.total()
    parts += (format_count(count, noun) for noun, count in noun_counts.items())
    if other_count:
        parts.append(f"{other_count:,} more" if parts else format_count(other_count, "check"))
    return ", ".join(parts)


def format_verdict(report: Report) -> str:
    """Return the label for the verdict of `report`."""
    if report.verdict != "ok":
        return report.failure_label if report.verdict == "mismatch" else "INCOMPLETE"
    if report.success_label:
        return report.success_label
    return "consistent as a record; no model file was read" if get_max_depth(report.checks) == "audit" else "verified"


def format_summary(report: Report) -> str:
    """Return the last line of a report: the title, the verdict and the counts."""
    counts = Counter(check.status for check in report.checks)
    count_text = f"{counts['ok']:,} passed, {counts['mismatch']:,} failed, {counts['unchecked']:,} unchecked"
    text = f"{report.title}: {format_verdict(report)} ({count_text})"
    passed_count = sum(gate.verdict == "PASS" for gate in report.gates)
    return f"{text}. Gates passed, as recorded: {passed_count} of {len(report.gates)}" if report.gates else text
