"""The result table. Each row compares two timings, and is formatted as a line of Markdown."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.timing import Timing

TABLE_HEADER = "| job | samebits | baseline | baseline time | ratio | target |\n" + "| --- " * 6 + "|"
LOWER_BOUND_RATIO, PEER_RATIO = 1.25, 0.5
MAX_STREAMING_MEGABYTES = 200
"""The memory target for commands whose memory must not grow with the file size."""


class Baseline(NamedTuple):
    """A peer tool or a lower bound. `timing` is None if the tool is not installed."""

    name: str
    timing: Timing | None


@dataclass(frozen=True)
class Row:
    job: str
    timing: Timing | None
    baseline: Baseline
    max_ratio: float | None = None
    """The target for the time of samebits divided by the baseline's."""
    max_megabytes: float | None = None
    max_seconds: float | None = None


def format_row(row: Row) -> str:
    timing, baseline_timing = row.timing, row.baseline.timing
    ratio = timing.seconds / baseline_timing.seconds if timing and baseline_timing else None
    targets = [
        f"{target:.3g}{unit}" + ("" if value is None or value <= target else " **missed**")
        for target, value, unit in (
            (row.max_ratio, ratio, ""),
            (row.max_seconds, timing.seconds if timing else None, " s"),
            (row.max_megabytes, timing.megabytes if timing else None, " MB"),
        )
        if target
    ]
    ratio_text = "" if ratio is None else f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"
    return _join_cells(
        row.job,
        _format_timing(timing),
        row.baseline.name,
        _format_timing(baseline_timing),
        ratio_text,
        ", ".join(targets),
    )


def format_failure(job: str) -> str:
    return _join_cells(f"the rest of `{job}`", "**failed**", "", "", "", "")


def _join_cells(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def _format_timing(timing: Timing | None) -> str:
    if timing is None:
        return "**not measured**"
    seconds = timing.seconds
    time = f"{seconds * 1000:.1f} ms" if seconds < 0.1 else f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{time}, {timing.megabytes:,.0f} MB" if timing.megabytes else time
