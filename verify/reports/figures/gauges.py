"""Gauges of each gate's values against its thresholds. Gauges of one metric share a scale."""

from collections import defaultdict
from dataclasses import dataclass

from samebits._verify.core.checks import GateResult, RuleComparison
from samebits._verify.reports.figures.scale import Scale, is_drawable

_TRACK_START, _TRACK_END = 6, 294


@dataclass(frozen=True)
class Gauge:
    """The x positions of one comparison's value, threshold, passing range and confidence interval."""

    comparison: RuleComparison
    value: float
    threshold: float
    passing: tuple[float, float]
    interval: list[float]


def build_gauges(gates: list[GateResult]) -> list[tuple[GateResult, list[Gauge]]]:
    """Return each gate with one gauge per comparison of its rule."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for gate in gates:
        for comparison in gate.comparisons:
            interval = gate.intervals.get(comparison.metric, ())
            values[comparison.metric] += filter(is_drawable, [comparison.value, comparison.threshold, *interval])
    scales = {metric: Scale.fit(values[metric], _TRACK_START, _TRACK_END, padding=0.08) for metric in values}
    return [(gate, [_build_gauge(gate, comparison, scales) for comparison in gate.comparisons]) for gate in gates]


def _build_gauge(gate: GateResult, comparison: RuleComparison, scales: dict[str, Scale]) -> Gauge:
    def get_position(value: float) -> float:
        return max(_TRACK_START, min(_TRACK_END, scales[comparison.metric].get_position(value)))

    threshold = get_position(comparison.threshold)
    passing = (_TRACK_START, threshold) if comparison.operator.startswith("<") else (threshold, _TRACK_END)
    interval = list(map(get_position, gate.intervals.get(comparison.metric, ())))
    return Gauge(comparison, get_position(comparison.value), threshold, passing, interval)
