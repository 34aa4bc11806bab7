"""Check results, and the report that every verifying command returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any, Literal, get_args

Status = Literal["ok", "mismatch", "unchecked", "note"]
Verdict = Literal["ok", "mismatch", "incomplete"]
Depth = Literal["audit", "verify", "deep", "reproduce"]
"""What a check used: the record only, the files, a re-derivation or re-measurement, or a rebuild."""
DEPTHS: tuple[Depth, ...] = get_args(Depth)

_EXIT_CODES: dict[Verdict, int] = {"ok": 0, "mismatch": 1, "incomplete": 3}


class CheckCode(StrEnum):
    """The stable identifier of a kind of check. Each module of `codes` has a subclass."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    """The result of comparing one expected value with one actual value."""

    code: CheckCode
    subject: str
    claim: str
    """A description for humans. Code matches on `code` and `target` instead."""
    status: Status
    expected: object = None
    actual: object = None
    depth: Depth = "verify"
    target: str | None = None
    """The tensor, key, metric, field or step of `subject` that was checked, if there is one."""


def create_check(
    status: Status | None,
    code: CheckCode,
    subject: str,
    claim: str,
    expected: object,
    actual: object,
    depth: Depth = "verify",
    *,
    target: str | None = None,
) -> Check:
    """Return a check with `status`. If it is None, the status is whether `expected` equals `actual`."""
    return Check(
        code=code,
        subject=subject,
        claim=claim,
        status=status or ("ok" if expected == actual else "mismatch"),
        expected=expected,
        actual=actual,
        depth=depth,
        target=target,
    )


check_equal = partial(create_check, None)
"""Return an `ok` check if `expected` equals `actual`, and a `mismatch` otherwise."""
create_mismatch = partial(create_check, "mismatch")
"""Return a failed check."""
create_unchecked = partial(create_check, "unchecked")
"""Return a check that could not be made. `actual` is the reason."""


def create_note(
    code: CheckCode, subject: str, claim: str, message: object, depth: Depth = "verify", *, target: str | None = None
) -> Check:
    """Return a note, which does not affect the verdict."""
    return create_check("note", code, subject, claim, None, message, depth, target=target)


@dataclass(frozen=True)
class RuleComparison:
    """One comparison in a gate's rule, such as `mean_kld <= 0.05`, with the measured value."""

    metric: str
    operator: str
    threshold: float
    value: float
    is_satisfied: bool

    @property
    def margin(self) -> float:
        """The distance from the threshold: positive on the passing side, negative on the failing side."""
        return self.threshold - self.value if self.operator.startswith("<") else self.value - self.threshold


@dataclass(frozen=True)
class GateResult:
    """The recorded outcome of a gate. It is independent of whether the record is accurate."""

    name: str
    file: str
    rule: str
    metrics: dict[str, float]
    verdict: str
    required: bool = False
    comparisons: list[RuleComparison] = field(default_factory=list)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The 95% confidence interval of each metric that has one."""


@dataclass(frozen=True)
class Table:
    """A table of preformatted cells in a report."""

    title: str
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Chart:
    """A line chart: (x, y) points by series name. Only the HTML report renders it."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, list[tuple[float, float]]]
    logarithmic: bool = False
    """Whether both axes use a log scale."""


@dataclass(frozen=True)
class Report:
    """The result of a command. It is true only if its verdict is `ok`."""

    title: str
    checks: list[Check]
    gates: list[GateResult] = field(default_factory=list)
    manifest: Any = None
    """The checked `Manifest` or None, from which the HTML report renders the lineage and the tensor map.

    It is untyped here because manifests are in a higher layer.
    """
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    success_label: str | None = None
    """Replaces "verified" in the conclusion of a passing report, where that word would be inaccurate."""
    failure_label: str = "MISMATCH"
    value_labels: tuple[str, str] = ("expected", "actual")
    """The labels for the `expected` and `actual` values of a check."""

    @property
    def verdict(self) -> Verdict:
        """`mismatch` if any check failed, else `incomplete` if any is unchecked or none passed, else `ok`."""
        statuses = {check.status for check in self.checks}
        if "mismatch" in statuses:
            return "mismatch"
        return "ok" if "ok" in statuses and "unchecked" not in statuses else "incomplete"

    @property
    def exit_code(self) -> int:
        """The command's exit code: 0 for `ok`, 1 for `mismatch` and 3 for `incomplete`."""
        return _EXIT_CODES[self.verdict]

    def __bool__(self) -> bool:
        """Return whether the verdict is `ok`, so that `assert verify(...)` fails on a mismatch."""
        return self.verdict == "ok"
