"""Renders a report as Markdown, for a model card or a CI job summary."""

import re

from samebits._verify.core.checks import Report, Table
from samebits._verify.core.text import escape_line
from samebits._verify.records.manifest import Manifest
from samebits._verify.reports import summary
from samebits._verify.reports.findings import Finding, collect_findings
from samebits._verify.reports.tables import build_tables

# Markup, and what renderers turn into links, mentions, emoji or formulas. An intraword _ is literal.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<>|~&$@#!{}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def render_markdown(report: Report) -> str:
    """Return `report` as Markdown."""
    parts = [f"## {escape_markdown(report.title)}", f"**Result:** {escape_markdown(summary.format_summary(report))}"]
    parts += map(render_table, build_tables(report))
    for status in ("mismatch", "unchecked", "note"):
        parts += map(_render_finding, collect_findings(report, status))
    if report.manifest and report.manifest.files:
        parts.append(render_table(build_files_table(report.manifest, "Files, as the manifest lists them")))
    return "\n\n".join(parts) + "\n"


def build_files_table(manifest: Manifest, title: str) -> Table:
    """Return a table of the manifest's files, with size and sha256."""
    rows = [[name, f"{file.size:,}" if file.size else "", file.sha256 or ""] for name, file in manifest.files.items()]
    return Table(title, ["file", "bytes", "sha256"], rows)


def escape_markdown(text: str) -> str:
    """Return `text` as one line of literal Markdown."""
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", escape_line(text))


def render_table(table: Table) -> str:
    """Return `table` as Markdown."""
    header, *body = (map(escape_markdown, row) for row in (table.columns, *table.rows))
    rows = [header, ["---"] * len(table.columns), *body]
    title = f"### {escape_markdown(table.title)}\n\n" if table.title else ""
    return title + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _render_finding(finding: Finding) -> str:
    headline = f"**{finding.status}** {escape_markdown(finding.subject)}: {escape_markdown(finding.headline)}"
    if not (details := finding.format_details()):
        return headline
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", details))])
    return f"{headline}\n\n{fence}{'diff' if finding.diff else 'text'}\n{details}\n{fence}"
