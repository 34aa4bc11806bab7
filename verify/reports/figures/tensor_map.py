"""A grid of each model file's tensors by layer and role, colored by type and marked by status."""

import re
from collections import Counter
from dataclasses import dataclass, field

from samebits._verify.core.checks import Check, Report
from samebits._verify.core.codes.files import FileCode
from samebits._verify.reports import summary

_LAYER_TENSOR_NAME = re.compile(r"(.*?\.)([0-9]{1,9})\.(.+)", re.DOTALL)
_EXPERT_INDEX = re.compile(r"\b[0-9]+\b")
_COLOR_COUNT = 10
_STATUS_ORDER = ("ok", "unchecked", "mismatch")


@dataclass
class Cell:
    """One tensor, or all experts of one layer and role, with the worst of their statuses."""

    name: str
    type: str
    color: int
    status: str
    tensor_count: int = 1


@dataclass
class TensorMap:
    """One file's cells, by role and layer, with the counts for the legend."""

    file: str
    statuses: Counter[str] = field(default_factory=Counter)
    types: Counter[tuple[str, int]] = field(default_factory=Counter)
    rows: dict[str, dict[int, Cell]] = field(default_factory=dict)
    unlayered_cells: list[Cell] = field(default_factory=list)

    @property
    def columns(self) -> dict[int, int]:
        layers = sorted({layer for row in self.rows.values() for layer in row})
        return {layer: column for column, layer in enumerate(layers)}

    def add(self, cell: Cell) -> None:
        """Add `cell`, merging it with other experts of the same layer and role."""
        self.statuses[cell.status] += 1
        self.types[cell.type, cell.color] += 1
        if not (match := _LAYER_TENSOR_NAME.fullmatch(cell.name)):
            self.unlayered_cells.append(cell)
            return
        prefix = "" if match[1] in ("blk.", "model.layers.") else match[1]
        row = self.rows.setdefault(prefix + _EXPERT_INDEX.sub("*", match[3]).removesuffix(".weight"), {})
        if previous := row.get(layer := int(match[2])):
            cell = max(previous, cell, key=lambda candidate: _STATUS_ORDER.index(candidate.status))
            cell.tensor_count = previous.tensor_count + 1
        row[layer] = cell


def build_tensor_maps(report: Report) -> list[TensorMap]:
    """Return a map for each file whose tensors the manifest lists or the report checks."""
    checks = summary.group_by_subject(
        check for check in report.checks if check.code is FileCode.TENSOR and check.status != "note"
    )
    recorded_types = {
        name: {tensor.name: tensor.type for tensor in file.contents.tensors}
        for name, file in (report.manifest.files if report.manifest else {}).items()
        if file.contents and file.contents.tensors
    }
    colors: dict[str, int] = {"F32": 0}
    maps = []
    for file in recorded_types | checks:
        checks_by_tensor = summary.group_by(checks.get(file, []), lambda check: str(check.target))
        types = dict(recorded_types.get(file, {}))
        types |= {name: _get_tensor_type(group[0]) for name, group in checks_by_tensor.items() if name not in types}
        maps.append(tensor_map := TensorMap(file))
        for name, type_name in types.items():
            color = colors.setdefault(type_name, 1 + (len(colors) - 1) % (_COLOR_COUNT - 1))
            status = summary.get_worst_status(checks_by_tensor[name]) if name in checks_by_tensor else "unchecked"
            tensor_map.add(Cell(name, type_name, color, status))
    return maps


def _get_tensor_type(check: Check) -> str:
    types = (side["type"] for side in (check.expected, check.actual) if isinstance(side, dict) and "type" in side)
    return str(next(types, "tensor"))
