"""Count the numbers of a record that the audit's rules cover."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from samebits._verify.core.checks import Table
from samebits._verify.core.findings import Findings

_NUMBER_AS_TEXT = re.compile(r"-?\d+(?:\.\d+)?%?")


def iter_numbers(data: Any) -> Iterator[tuple[str, str]]:
    """Yield the path of each number in JSON `data`, and its pattern: the path with `*` for each list index.

    A numeric string counts as a number, but digits inside a sentence do not.
    """
    stack = [(_iter_members(data), "", "")]
    while stack:
        members, path, pattern = stack[-1]
        for key, value in members:
            value_type, pattern_key = type(value), "*" if type(key) is int else key
            if value_type is dict or value_type is list:
                stack.append((_iter_members(value), f"{path}{key}.", f"{pattern}{pattern_key}."))
                break
            if value_type in (int, float) or (value_type is str and _NUMBER_AS_TEXT.fullmatch(value)):
                yield f"{path}{key}", f"{pattern}{pattern_key}"
        else:
            stack.pop()


def _iter_members(container: Any) -> Iterator[tuple[int | str, Any]]:
    return enumerate(container) if type(container) is list else iter(container.items())


@dataclass
class Coverage:
    """Counts of numbers, over any number of records."""

    checked: int = 0
    bounded: int = 0
    uncovered: Counter[str] = field(default_factory=Counter)
    """Counts by path pattern."""

    @classmethod
    def from_json(cls, data: Any, findings: Findings) -> Coverage:
        """Classify each number in the JSON `data` by the paths that `findings` covers."""
        coverage = cls()
        for path, pattern in iter_numbers(data):
            if path in findings.checked:
                coverage.checked += 1
            elif path in findings.bounded:
                coverage.bounded += 1
            else:
                coverage.uncovered[pattern] += 1
        return coverage

    def add(self, other: Coverage) -> None:
        """Add the counts of `other` to this object."""
        self.checked += other.checked
        self.bounded += other.bounded
        self.uncovered.update(other.uncovered)

    def format_summary(self) -> str:
        """Return the counts as one sentence."""
        checked, bounded, uncovered = self.checked, self.bounded, self.uncovered.total()
        return (
            f"{checked:,} of {checked + bounded + uncovered:,} were checked, {bounded:,} more were compared with a "
            f"bound or a convention, and no rule covers {uncovered:,}"
        )

    def build_table(self) -> Table:
        """Return the uncovered numbers, grouped by parent path."""
        groups: dict[str, list[str]] = {}
        for pattern, count in sorted(self.uncovered.items()):
            parent, _, name = re.sub(r"(\.\*)+$", "", pattern).rpartition(".")
            groups.setdefault(parent, []).append(name + f" ({count:,})" * (count > 1))
        rows = [[parent or "(top)", ", ".join(names)] for parent, names in sorted(groups.items())]
        return Table("Numbers that no rule covers", ["under", "numbers"], rows)
