"""The graph from inputs through steps to files, in columns from left to right."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from statistics import fmean

from samebits._verify.core.checks import Report
from samebits._verify.records.manifest import Manifest, get_reference_origin
from samebits._verify.reports import summary

NODE_WIDTH, NODE_HEIGHT = 148, 62
_COLUMN_GAP, _ROW_GAP, _LANE_HEIGHT = 36, 12, 6
_MAX_NODE_COUNT = 300


@dataclass
class Node:
    """An input or a step, with the position of its top left corner."""

    name: str
    kind: str
    files: list[str]
    """The files that a step publishes, or the location of an input."""
    status: str
    verdicts: list[str]
    x: float = 0
    y: float = 0


@dataclass(frozen=True)
class LineageGraph:
    """The positioned nodes, and the edges as SVG paths."""

    nodes: list[Node]
    edges: list[str]
    width: float
    height: float
    node_size = (NODE_WIDTH, NODE_HEIGHT)


def build_lineage_graph(report: Report) -> LineageGraph | None:
    """Lay out the manifest's steps. Return None if there are none, too many, or a cycle."""
    manifest: Manifest | None = report.manifest
    if manifest is None or not manifest.steps or len(manifest.steps) + len(manifest.inputs) > _MAX_NODE_COUNT:
        return None
    # A passed audit of a step's record says nothing about its files.
    checks = summary.group_by_subject(
        check for check in report.checks if check.status != "ok" or check.depth != "audit"
    )
    nodes, parents = {}, {}
    for name, source in manifest.inputs.items():
        location = source.hub or source.url or source.path or (source.pypi.archive if source.pypi else "")
        nodes[name], parents[name] = Node(name, "input", [location], "input", []), list[str]()
    for name, step in manifest.steps.items():
        verdicts = {key: gate.verdict for key, gate in manifest.gates.items() if gate.step == name}
        files = list(step.published.values())
        subjects = [*files, f"step {name}", *(f"gate {key}" for key in verdicts)]
        status = summary.get_worst_status(check for subject in subjects for check in checks.get(subject, []))
        nodes[name] = Node(name, step.kind, files, status, list(verdicts.values()))
        origins = dict.fromkeys(map(get_reference_origin, step.inputs.values()))
        parents[name] = [origin for origin in origins if origin in manifest.inputs or origin in manifest.steps]
    try:
        return _compute_layout(nodes, parents)
    except CycleError:
        return None


def _compute_layout(nodes: dict[str, Node], parents: dict[str, list[str]]) -> LineageGraph:
    column: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        column[name] = max((column[parent] + 1 for parent in parents[name]), default=0)
    last_use = {parent: column[name] for name in sorted(nodes, key=column.__getitem__) for parent in parents[name]}

    # A node that a later column uses passes through this column as a lane, so that no edge runs behind a node.
    centers: dict[str, float] = {}
    edges, extent = [], NODE_HEIGHT / 2
    for column_index in range(max(column.values()) + 1):
        x = column_index * (NODE_WIDTH + _COLUMN_GAP)
        sources = {name: parents[name] for name in nodes if column[name] == column_index}
        sources |= {name: [name] for name in centers if last_use.get(name, 0) > column_index}
        preferred_centers = {name: fmean([centers[source] for source in sources[name]] or [0]) for name in sources}
        heights = {name: NODE_HEIGHT if column[name] == column_index else _LANE_HEIGHT for name in sources}
        column_centers = _stack_nodes(preferred_centers, heights)
        for name, y in column_centers.items():
            bend = x - _COLUMN_GAP / 2
            for source_y in (centers[source] for source in sources[name]):
                edges.append(f"M{x - _COLUMN_GAP} {source_y:.0f}C{bend} {source_y:.0f} {bend} {y:.0f} {x} {y:.0f}")
            if column[name] == column_index:
                nodes[name].x, nodes[name].y = x, round(y) - NODE_HEIGHT / 2
            else:
                edges.append(f"M{x} {y:.0f}h{NODE_WIDTH}")
            extent = max(extent, abs(y) + heights[name] / 2)
        centers = column_centers
    return LineageGraph(list(nodes.values()), edges, x + NODE_WIDTH, 2 * extent)


def _stack_nodes(preferred_centers: dict[str, float], heights: dict[str, int]) -> dict[str, float]:
    """Return each node's center, in the order of `preferred_centers`, with the stack centered on 0."""
    top = -(sum(heights.values()) + _ROW_GAP * (len(heights) - 1)) / 2
    centers = {}
    for name in sorted(preferred_centers, key=preferred_centers.__getitem__):
        centers[name] = top + heights[name] / 2
        top += heights[name] + _ROW_GAP
    return centers
