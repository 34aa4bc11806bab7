"""The comparison table of several bakeoff runs, with the reasons that a run is not comparable."""

from collections import Counter
from pathlib import PurePath
from typing import NamedTuple

from samebits._verify.core.checks import Report, Table, create_note
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings
from samebits._verify.evaluation.bakeoff.charts import build_latency_charts, build_pass_grid
from samebits._verify.records.bakeoff import (
    CURRENT_PROTOCOL,
    PASSED,
    RULES_VERSIONS,
    BakeoffRecord,
    Identity,
    Protocol,
    ScoreInputs,
    Suite,
    Thinking,
)

_COLUMNS = ["record", "model", "usable context", "first token, p50", "tool", "session", "intelligence"]
_EMPTY_CELL = "-"


class RunSummary(NamedTuple):
    """One row of the comparison table."""

    cells: list[str]
    exclusion_reasons: list[str]
    """The reasons that the run is comparable with no other run."""
    settings: tuple[str, ...]
    """The settings that comparable runs must share."""
    record: BakeoffRecord | None
    """Retained only for the runs that are plotted."""


def summarize_run(record: BakeoffRecord, findings: Findings, is_complete: bool) -> RunSummary:
    """Return the table cells of `record`, and the data that decides whether it is comparable."""
    identity, scores = record.identity or Identity(), record.score_inputs or ScoreInputs()
    protocol, thinking = record.evaluation_protocol or Protocol(), record.thinking or Thinking()
    cells = [
        findings.name,
        identity.model or identity.candidate_id or _EMPTY_CELL,
        f"{scores.usable_context_tokens:,}" if scores.usable_context_tokens else _EMPTY_CELL,
        _format_ttft(record, scores.ttft_p50_ms),
        *map(_format_pass_count, (record.tool, record.session, record.intelligence)),
    ]
    exclusion_reasons = []
    if (protocol.version or 0) < CURRENT_PROTOCOL:
        exclusion_reasons.append(f"protocol {protocol.version}" if protocol.version else "no protocol")
    if (protocol.repetitions or 1) < (protocol.minimum_comparable_repetitions or 0):
        exclusion_reasons.append("too few repetitions")
    if not is_complete:
        exclusion_reasons.append("not whole")
    if findings.has_mismatch():
        exclusion_reasons.append("a mismatch")
    extension = record.samebits_section or {}
    settings = (
        f"protocol {protocol.version}",
        f"budget {protocol.visible_answer_tokens}+{protocol.reasoning_headroom_tokens}",
        f"pass rate {protocol.minimum_pass_rate}",
        f"thinking {thinking.reasoning_effort or thinking.mode}",
        # Records of different question sets are otherwise indistinguishable, so include the digest if present.
        *([f"questions {str(extension['suites_sha256'])[:8]}"] if "suites_sha256" in extension else []),
        *["whole words"] * (extension.get("rules") == RULES_VERSIONS[1]),
    )
    return RunSummary(cells, exclusion_reasons, settings, record)


def add_comparison(runs: list[RunSummary], report: Report) -> None:
    """Append the comparison table, the pass grid and the latency charts to `report`."""
    names = _shorten_names([run.cells[0] for run in runs])
    plotted_records = {name: run.record for name, run in zip(names, runs, strict=True) if run.record}
    report.tables.extend([_build_comparison_table(runs), build_pass_grid(plotted_records)])
    report.charts.extend(build_latency_charts(plotted_records))
    if len(runs) > len(plotted_records):
        message = f"the pass grid and the charts show the first {len(plotted_records)} of {len(runs):,} runs"
        report.checks.append(create_note(AuditCode.PLOT_LIMIT, runs[0].cells[0], "comparison", message, "audit"))


def _shorten_names(paths: list[str]) -> list[str]:
    """Return the stem of each path if it is unique, else the path. Long column headings would overflow."""
    stems = [PurePath(path).stem for path in paths]
    stem_counts = Counter(stems)
    return [stem if stem_counts[stem] == 1 else path for stem, path in zip(stems, paths, strict=True)]


def _build_comparison_table(runs: list[RunSummary]) -> Table:
    """Build the table. The baseline is the most common settings among runs that are not excluded."""
    settings_counts = Counter(run.settings for run in runs if not run.exclusion_reasons)
    baseline = settings_counts.most_common(1)[0][0] if settings_counts else ()
    rows = []
    for run in runs:
        reasons = run.exclusion_reasons or [setting for setting in run.settings if setting not in baseline]
        reasons = reasons or ["other questions"] * (run.settings != baseline)
        rows.append([*run.cells, f"no: {', '.join(reasons)}" if reasons else "yes"])
    title = f"Comparison, at {', '.join(baseline)}" if baseline else "Comparison"
    return Table(title, [*_COLUMNS, "comparable"], rows)


def _format_ttft(record: BakeoffRecord, median: float | None) -> str:
    """Format the median time to first token with its prompt size, since context sweeps differ between runs."""
    if not median:
        return _EMPTY_CELL
    rows = (row for row in record.get_passed_rows().values() if row.ttft_ms == median)
    token_count = next((row.counted_prompt_tokens or row.clamped_tokens for row in rows), None)
    return f"{median:,.0f} ms" + (f" at {token_count:,}" if token_count else "")


def _format_pass_count(suite: Suite | None) -> str:
    if not suite or not suite.checks:
        return _EMPTY_CELL
    return f"{sum(check.status == PASSED for check in suite.checks)}/{len(suite.checks)}"
