"""Selects the renderer for a report format."""

from pkgutil import resolve_name
from typing import Literal

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Report

ReportFormat = Literal["text", "json", "junit", "markdown", "html"]
# Imported on use: rich and jinja2 each take tens of milliseconds to load.
_RENDERERS = {
    "text": "terminal:render_text",
    "json": "json:render_json",
    "junit": "junit:render_junit",
    "markdown": "markdown:render_markdown",
    "html": "html:render_html",
}


def render(report: Report, form: ReportFormat = "text") -> str:
    """Return `report` in the format `form`, as the commands print or write it."""
    if form not in _RENDERERS:
        raise SamebitsError(f"form must be one of {', '.join(_RENDERERS)}, got {form!r}")
    return str(resolve_name(f"{__package__}.{_RENDERERS[form]}")(report))
