"""Compare bakeoff runs: a table of check results, and charts of latency against prompt length."""

from collections.abc import Iterator, Mapping

from samebits._verify.core.checks import Chart, Table
from samebits._verify.records.bakeoff import FAILED, PASSED, BakeoffRecord

_STATUS_LABELS = {PASSED: "PASS", FAILED: "FAIL"}
_X_LABEL = "prompt tokens, as counted by the server"
_CHART_TITLES = {"ttft_ms": "Time to first token", "e2e_ms": "End-to-end time"}


def build_pass_grid(records: Mapping[str, BakeoffRecord]) -> Table:
    """Return a table with a row for each check and context target, and a column for each run."""
    cells: dict[tuple[str, int, str], dict[str, str]] = {}
    for run, record in records.items():
        for name, _, suite in record.list_suites():
            for number, check in enumerate(suite.checks, 1):
                counts = f" {check.pass_count}/{check.attempt_count}" if check.attempt_count else ""
                label = check.id or check.name or str(number)
                cells.setdefault((name, 0, label), {})[run] = _format_status(check.status) + counts
        for row in record.context.targets if record.context else []:
            token_suffix = f" at {tokens:,}" if (tokens := row.counted_prompt_tokens) else ""
            target = row.target_tokens or 0
            cells.setdefault(("context", target, f"{target:,}"), {})[run] = _format_status(row.status) + token_suffix
    rows = [
        [suite, label, *(cells[suite, target, label].get(run, "-") for run in records)]
        for suite, target, label in sorted(cells, key=lambda key: key[:2])
    ]
    return Table("Pass grid", ["suite", "check", *records], rows)


def _format_status(status: str | None) -> str:
    return _STATUS_LABELS.get(status or "", (status or "-").replace("_", " "))


def build_latency_charts(records: Mapping[str, BakeoffRecord]) -> Iterator[Chart]:
    """Yield a chart for each latency field that any of `records` has."""
    for field, title in _CHART_TITLES.items():
        if lines := {run: points for run, record in records.items() if (points := _collect_points(record, field))}:
            yield Chart(f"{title} against context length", _X_LABEL, "ms", lines, logarithmic=True)


def _collect_points(record: BakeoffRecord, field: str) -> list[tuple[float, float]]:
    """Return the (prompt tokens, latency) points of `field`, including those of rows that failed."""
    rows = record.context.targets if record.context else []
    pairs = ((row.counted_prompt_tokens, getattr(row, field)) for row in rows)
    return sorted((tokens, latency) for tokens, latency in pairs if tokens and latency)
