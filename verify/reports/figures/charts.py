"""Line charts."""

from dataclasses import dataclass
from operator import itemgetter

from samebits._verify.core.checks import Chart
from samebits._verify.reports.figures.scale import LogScale, Scale, is_drawable

Points = list[tuple[float, float]]
_MAX_POINTS_PER_LINE = 600
_MAX_POINTS_PER_CHART = 10_000
_MAX_MARKER_COUNT = 16
_GOLDEN_ANGLE = 137.5


@dataclass(frozen=True)
class Line:
    """One series, with `points` in the syntax of an SVG polyline."""

    name: str
    hue: int
    points: str
    dots: str
    """An SVG path with a marker at each point of a short line, which is otherwise hard to see."""


@dataclass(frozen=True)
class Plot:
    """A chart with its axes and positioned lines."""

    chart: Chart
    x: Scale
    y: Scale
    lines: list[Line]


def build_plot(chart: Chart) -> Plot | None:
    """Lay out `chart`, or return None if it has no drawable point."""
    max_points = min(_MAX_POINTS_PER_LINE, _MAX_POINTS_PER_CHART // max(1, len(chart.lines)))
    scale = LogScale if chart.logarithmic else Scale

    def is_plottable(value: float) -> bool:
        return is_drawable(value) and (value > 0 or not chart.logarithmic)

    series = {
        name: downsample_points([(x, y) for x, y in points if is_plottable(x) and is_plottable(y)], max_points)
        for name, points in chart.lines.items()
    }
    if not (all_points := [point for points in series.values() for point in points]):
        return None
    x_scale = scale.fit([x for x, _ in all_points], 76, 980)
    y_scale = scale.fit([y for _, y in all_points], 268, 12, padding=0.05)
    lines = []
    for index, (name, points) in enumerate(series.items()):
        positions = [f"{x_scale.get_position(x):.1f},{y_scale.get_position(y):.1f}" for x, y in points]
        markers = "".join(f"M{position}h0" for position in positions) if len(points) <= _MAX_MARKER_COUNT else ""
        hue = round(215 + index * _GOLDEN_ANGLE) % 360
        # The last point is repeated, so that a line of one point renders as a dot.
        lines.append(Line(name, hue, " ".join(positions + positions[-1:]), markers))
    return Plot(chart, x_scale, y_scale, lines)


def downsample_points(points: Points, max_points: int) -> Points:
    """Keep both ends, and the minimum and maximum of each bucket, so that no spike is lost."""
    if len(points) <= max_points:
        return points
    bucket_size = -(-len(points) // max(1, max_points // 2))
    selected = [points[0]]
    for start in range(0, len(points), bucket_size):
        bucket = points[start : start + bucket_size]
        selected += sorted({min(bucket, key=itemgetter(1)), max(bucket, key=itemgetter(1))})
    return [*selected, points[-1]]
