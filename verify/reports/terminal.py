"""Renders a report for a terminal: a row per subject, then every check that is not `ok`."""

import io
import sys
import textwrap
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from samebits._verify.core.checks import Report, Table
from samebits._verify.core.text import escape_line
from samebits._verify.reports import summary
from samebits._verify.reports.findings import Finding, collect_findings
from samebits._verify.reports.tables import build_tables

Line = list[tuple[str, str]]
"""Pairs of text and style. rich's own tables take seconds for the thousands of rows of an audit."""

_STYLES = {"ok": "green", "PASS": "green", "mismatch": "bold red", "FAIL": "red", "note": "cyan"}
_STYLES |= dict.fromkeys(("unchecked", "incomplete", "to fix", "run", "may run"), "yellow")
_VERDICT_STYLES = {"PASS ": "green", "FAIL ": "red"}
_DIFF_STYLES = {"-": "red", "+": "green", "@": "cyan"}
_NO_WRAP_WIDTH = 250
_GAP, _MARGIN = "  ", "    "


def create_console() -> Console:
    """Return a console for standard output. In a log or a pipe, lines are not wrapped."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else _NO_WRAP_WIDTH)


def render_text(report: Report) -> str:
    """Return `report` as uncolored, unwrapped text."""
    buffer = io.StringIO()
    draw_report(report, Console(file=buffer, width=_NO_WRAP_WIDTH, color_system=None, force_jupyter=False))
    return buffer.getvalue()


def draw_report(report: Report, console: Console) -> None:
    """Print `report` on `console`."""
    max_width = console.width if console.width != _NO_WRAP_WIDTH else sys.maxsize
    draw_tables(build_tables(report), console)
    lines: list[Line] = []
    # Notes, which explain mismatches, come last, next to the prompt.
    for status in ("unchecked", "mismatch", "note"):
        lines += (line for finding in collect_findings(report, status) for line in _render_finding(finding, max_width))
    lines += _render_paragraph("", escape_line(summary.format_summary(report)), _STYLES[report.verdict], max_width)
    _draw_lines(lines, console)


def draw_tables(tables: Iterable[Table], console: Console) -> None:
    """Print the non-empty `tables` on `console`."""
    _draw_lines((line for table in tables if table.rows for line in _render_table(table, console)), console)


def _draw_lines(lines: Iterable[Line], console: Console) -> None:
    spans = (span for line in lines for span in (*line, ("\n", "")))
    segments = (Segment(text, Style.parse(style) if style else None) for text, style in spans)
    console.print(Segments(segments), crop=False)


def _render_table(table: Table, console: Console) -> Iterator[Line]:
    max_width, rule = console.width, "-" if console.options.ascii_only else "─"
    if table.title:
        yield from _render_paragraph("", escape_line(table.title), "bold", max_width)
    header, *rows = ([escape_line(text) for text in row] for row in (table.columns, *table.rows))
    if widths := _compute_column_widths(list(zip_longest(header, *rows, fillvalue="")), max_width):
        yield from _render_row(header, widths, "bold")
        yield [(rule * (sum(widths) + len(_GAP) * (len(widths) - 1)), "dim")]
        yield from (line for row in rows for line in _render_row(row, widths))
    else:
        for first, *rest in rows:
            yield from _render_paragraph("", first, "bold", max_width)
            parts = [f"{name}: {text}" for name, text in zip(header[1:], rest, strict=False) if text]
            yield from _render_paragraph(_MARGIN, "; ".join(parts), "", max_width)
    yield []


def _compute_column_widths(columns: list[tuple[str, ...]], max_width: int) -> list[int] | None:
    """Fit the columns into `max_width`, shrinking the widest first. Return None if a word would be split."""
    max_width -= len(_GAP) * (len(columns) - 1)
    widths = [min(max(map(cell_len, column)), max_width + 1) for column in columns]
    if sum(widths) > max_width:
        word_widths = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
        if sum(word_widths) > max_width:
            return None
        for _ in range(sum(widths) - max_width):
            widths[max(range(len(widths)), key=lambda index: (widths[index] > word_widths[index], widths[index]))] -= 1
    return widths


def _render_row(texts: list[str], widths: list[int], style: str = "") -> Iterator[Line]:
    for parts in zip_longest(*map(_wrap_text, texts, widths, strict=False), fillvalue=""):
        cells = [part + " " * (width - cell_len(part)) + _GAP for part, width in zip(parts[:-1], widths, strict=False)]
        styles = [style or _STYLES.get(part, _VERDICT_STYLES.get(part[:5], "")) for part in parts]
        yield list(zip([*cells, parts[-1]], styles, strict=True))


def _render_finding(finding: Finding, max_width: int) -> Iterator[Line]:
    prefix = f"{finding.status} "
    first, *rest = _wrap_text(f"{prefix}{finding.subject}: {finding.headline}", max_width - len(_GAP))
    yield [(prefix, _STYLES[finding.status]), (first[len(prefix) :], "")]
    yield from ([(_GAP + text, "")] for text in rest)
    width = max((len(label) for label, _ in finding.values), default=0)
    for label, value in finding.values:
        yield from _render_paragraph(f"{_MARGIN}{label:{width}} ", value, "", max_width)
    for line in finding.diff:
        yield from _render_paragraph(_MARGIN + line[0], line[1:], _DIFF_STYLES.get(line[0], "dim"), max_width)


def _render_paragraph(prefix: str, text: str, style: str, max_width: int) -> Iterator[Line]:
    """Wrap `text` after `prefix`, with a hanging indent."""
    for index, part in enumerate(_wrap_text(text, max_width - len(prefix))):
        yield [(" " * len(prefix) if index else prefix, style or "dim"), (part, style)]


def _wrap_text(text: str, width: int) -> list[str]:
    if len(text) <= width:
        return [text]
    return textwrap.wrap(text, max(1, width), break_on_hyphens=False) or [""]
