"""Collect the checks of one record, and track which of its numbers they cover."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from samebits._verify.core.checks import Chart, Check, Status, Table, create_check
from samebits._verify.core.codes.audit import AuditCode

Paths = Sequence[str]
_RELATIVE_TOLERANCE = 1e-9


@dataclass(slots=True)
class _CheckGroup:
    """The first application of a rule with one status, and the number of further ones."""

    first: Check
    repeat_count: int = 0


@dataclass
class Findings:
    """The checks of one record, whose values are identified by paths such as `context.targets.0.clamped_tokens`.

    `operands` are the numbers that cannot change without violating a rule. `dependencies` are its other
    inputs, including lists and objects. A rule is skipped if one of its inputs is in `truncated_paths`.
    """

    name: str
    truncated_paths: Collection[str] = ()
    checked: set[str] = field(default_factory=set)
    bounded: set[str] = field(default_factory=set)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)

    _ungrouped_checks: list[Check] = field(default_factory=list)
    _groups: dict[tuple[Status, str], _CheckGroup] = field(default_factory=dict)

    def check_equal(
        self,
        path: str,
        recorded: object,
        expected: object,
        rule: str,
        operands: Paths = (),
        dependencies: Paths = (),
        tolerance: float = 0,
    ) -> None:
        """Check a rule that determines the value at `path`. It is skipped if `recorded` or `expected` is None."""
        if recorded is None or expected is None:
            return
        is_equal = is_close(recorded, expected, tolerance)
        if self.check_condition(path, recorded, is_equal, expected, rule, (*operands, *dependencies)):
            self.checked.update((path, *operands))

    def check_condition(
        self, path: str, recorded: object, is_valid: bool, expected: object, rule: str, dependencies: Paths = ()
    ) -> bool:
        """Check a rule that allows several values. Return whether the rule was applied."""
        if not self._mark_bounded(path, dependencies):
            return False
        if is_valid:
            self._add_to_group(AuditCode.RULE, "ok", path, recorded, expected, rule)
        else:
            sources = f" (from {', '.join(dependencies)})" if dependencies else ""
            self.add_check(AuditCode.RULE, f"{path} {rule}{sources}", "mismatch", expected, recorded, path)
        return True

    def check_convention(
        self, path: str, recorded: object, expected: object, rule: str, dependencies: Paths = (), tolerance: float = 0
    ) -> None:
        """Check a convention that the format does not require. A deviation is a note, not a mismatch."""
        if recorded is not None and expected is not None and self._mark_bounded(path, dependencies):
            status: Status = "ok" if is_close(recorded, expected, tolerance) else "note"
            self._add_to_group(AuditCode.CONVENTION, status, path, recorded, expected, rule)

    def add_note(self, code: AuditCode, claim: str, message: str, target: str | None = None) -> None:
        """Add a note that is not the result of a rule."""
        self.add_check(code, claim, "note", None, message, target)

    def add_check(
        self, code: AuditCode, claim: str, status: Status, expected: object, actual: object, target: str | None = None
    ) -> None:
        """Add a check that is reported individually."""
        check = create_check(status, code, self.name, claim, expected, actual, "audit", target=target)
        self._ungrouped_checks.append(check)

    def has_mismatch(self) -> bool:
        """Return whether any rule was violated."""
        return any(check.status == "mismatch" for check in self._ungrouped_checks)

    def build_checks(self) -> list[Check]:
        """Return all checks. Applications of a rule with the same status are merged into the first of them."""
        grouped_checks = [
            replace(group.first, claim=f"{group.first.claim} (and {group.repeat_count:,} more like it)")
            if group.repeat_count
            else group.first
            for group in self._groups.values()
        ]
        return grouped_checks + self._ungrouped_checks

    def _mark_bounded(self, path: str, dependencies: Paths) -> bool:
        if self.truncated_paths and any(input_path in self.truncated_paths for input_path in (path, *dependencies)):
            return False
        self.bounded.add(path)
        self.bounded.update(dependencies)
        return True

    def increment_group(self, rule: str, status: Status = "ok") -> bool:
        """Count another application of `rule` with `status`. Return False if there is no earlier one."""
        if group := self._groups.get((status, rule)):
            group.repeat_count += 1
        return group is not None

    def _add_to_group(
        self, code: AuditCode, status: Status, path: str, recorded: object, expected: object, rule: str
    ) -> None:
        if not self.increment_group(rule, status):
            claim = f"{path} {'usually ' * (status == 'note')}{rule}"
            check = create_check(status, code, self.name, claim, expected, recorded, "audit", target=path)
            self._groups[status, rule] = _CheckGroup(check)


def join_paths(parent: str, *names: str) -> list[str]:
    """Return the path of each of `names` under the path `parent`."""
    return [f"{parent}.{name}" for name in names]


def is_close(recorded: object, expected: object, tolerance: float = 0) -> bool:
    """Return whether the values are equal, or are numbers within `tolerance` plus floating-point error."""
    if recorded == expected:
        return True
    if not isinstance(recorded, int | float) or not isinstance(expected, int | float):
        return False
    float_error = _RELATIVE_TOLERANCE * abs(expected) if isinstance(recorded, float) else 0
    return abs(recorded - expected) <= tolerance + float_error


def divide_optional(numerator: float | None, denominator: float | None) -> float | None:
    """Return the quotient, or None if an operand is None or `denominator` is 0."""
    return numerator / denominator if numerator is not None and denominator else None


def sum_optional(*parts: float | None) -> float | None:
    """Return the sum, or None if any part is None."""
    present = [part for part in parts if part is not None]
    return sum(present) if len(present) == len(parts) else None


def multiply_optional(*factors: float | None) -> float | None:
    """Return the product, or None if any factor is None."""
    present = [factor for factor in factors if factor is not None]
    return math.prod(present) if len(present) == len(factors) else None
