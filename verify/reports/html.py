"""Renders a report as one self-contained HTML page without scripts."""

from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from samebits._pinned import __version__
from samebits._verify.core.checks import DEPTHS, Check, Report
from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.text import escape_line
from samebits._verify.reports import summary
from samebits._verify.reports.figures.charts import build_plot
from samebits._verify.reports.figures.gauges import build_gauges
from samebits._verify.reports.figures.lineage import build_lineage_graph
from samebits._verify.reports.figures.tensor_map import build_tensor_maps
from samebits._verify.reports.findings import collect_findings, compact_names
from samebits._verify.reports.tables import format_comparison

# These follow from any other mismatch in a file, so they are listed last.
_WHOLE_FILE_CODES = {FileCode.SIZE, FileCode.SHA256, FileCode.BLAKE3}
# These notes explain a mismatch, so they are listed first.
_EXPLANATION_CODES = {*CauseCode, DiffCode.IDENTICAL_WEIGHTS, DiffCode.IDENTICAL_CONTENT}


def render_html(report: Report) -> str:
    """Return `report` as an HTML page."""
    environment = Environment(
        loader=PackageLoader("samebits._verify.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    subjects = summary.group_by_subject(check for check in report.checks if check.status != "note")
    notes = collect_findings(report, "note")
    mismatches = sorted(collect_findings(report, "mismatch"), key=lambda finding: finding.code in _WHOLE_FILE_CODES)
    return environment.get_template("report.html").render(
        report=report,
        version=__version__,
        summary=summary,
        format_comparison=format_comparison,
        counts=Counter(check.status for check in report.checks),
        causes=[note for note in notes if note.code in _EXPLANATION_CODES],
        notes=[note for note in notes if note.code not in _EXPLANATION_CODES],
        problems=[*mismatches, *collect_findings(report, "unchecked")],
        depths=DEPTHS,
        subjects=subjects,
        group_claims=_group_claims,
        lineage=build_lineage_graph(report),
        gauges=build_gauges(report.gates),
        maps=build_tensor_maps(report),
        plots=list(filter(None, map(build_plot, report.charts))),
    )


def _finalize_value(value: object) -> object:
    if isinstance(value, float):
        return round(value, 1)
    return escape_line(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _group_claims(checks: list[Check]) -> list[tuple[str, str, list[str]]]:
    """Return the claims of `checks`, grouped by status and depth."""
    groups = summary.group_by(checks, lambda check: (check.status, check.depth))
    return [(*key, compact_names(check.claim for check in groups[key])) for key in sorted(groups)]
