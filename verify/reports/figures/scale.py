"""Maps values to positions on an axis."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

_MAX_MAGNITUDE = 1e300


def is_drawable(value: float) -> bool:
    """Return whether `value` is not NaN, and small enough that differences stay finite."""
    return abs(value) < _MAX_MAGNITUDE


@dataclass(frozen=True)
class Scale:
    """A linear map from the values `low`..`high` to the positions `start`..`end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def fit(cls, values: Collection[float], start: float, end: float, padding: float = 0) -> Self:
        """Return a scale that maps the range of `values`, widened by the fraction `padding`, to `start`..`end`."""
        low, high = min(values, default=0), max(values, default=0)
        if high - low <= max(abs(high) * 1e-9, 1 / _MAX_MAGNITUDE):
            return cls(low - abs(low) / 10 - 1e-3, high + abs(high) / 10 + 1e-3, start, end)
        return cls(low - (high - low) * padding, high + (high - low) * padding, start, end)

    def get_position(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def compute_ticks(self, max_count: int = 7) -> list[tuple[float, str]]:
        """Return the position and label of up to about `max_count` round values."""
        min_step = (self.high - self.low) / max_count
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= min_step)
        values = (step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        return [(self.get_position(value), f"{value:,.10g}") for value in values]


class LogScale(Scale):
    """A scale for positive values. `low` and `high` are logarithms."""

    @classmethod
    def fit(cls, values: Collection[float], start: float, end: float, padding: float = 0) -> Self:
        low, high = math.log10(min(values)), math.log10(max(values))
        # Every span of half a decade contains a tick.
        margin = max((high - low) * padding, (0.5 - (high - low)) / 2)
        return cls(low - margin, high + margin, start, end)

    def get_position(self, value: float) -> float:
        return super().get_position(math.log10(value))

    def compute_ticks(self, max_count: int = 7) -> list[tuple[float, str]]:
        powers = range(math.floor(self.low), math.floor(self.high) + 1)
        factors = (1, 2, 5) if 2 * (self.high - self.low) <= max_count else (1,)
        values = (factor * 10.0**power for power in powers[:: 1 + len(powers) // (2 * max_count)] for factor in factors)
        visible_values = (value for value in values if self.low <= math.log10(value) <= self.high)
        return [(self.get_position(value), f"{value:,.10g}") for value in visible_values]
