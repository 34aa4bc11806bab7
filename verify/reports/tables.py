"""The tables that the terminal and Markdown reports share."""

from functools import partial

from samebits._verify.core.checks import GateResult, Report, RuleComparison, Table
from samebits._verify.reports import summary


def build_tables(report: Report) -> list[Table]:
    """Return the non-empty tables of `report`."""
    subject_rows = [
        [subject, status, summary.get_max_depth(checks), summary.summarize_passed(checks)]
        for subject, checks in summary.group_by_subject(report.checks).items()
        if (status := summary.get_worst_status(checks)) != "note"
    ]
    subject_table = Table("", ["subject", "result", "depth", "passed"], subject_rows)
    return [table for table in (subject_table, *build_gate_tables(report.gates), *report.tables) if table.rows]


def build_gate_tables(gates: list[GateResult]) -> list[Table]:
    """Return a table per set of metrics, one of the comparisons, and one of the rules without comparisons."""
    tables = [
        Table("", ["gate", *metrics, "verdict"], [[gate.name, *_format_metrics(gate), gate.verdict] for gate in group])
        for metrics, group in summary.group_by(gates, lambda gate: tuple(gate.metrics)).items()
    ]
    rows = [[gate.name, *format_comparison(gate, comparison)] for gate in gates for comparison in gate.comparisons]
    tables.append(Table("", ["gate", "comparison", "value", "95% interval", "margin"], rows))
    gates_by_rule = summary.group_by((gate for gate in gates if not gate.comparisons), lambda gate: gate.rule)
    rows = [[", ".join(gate.name for gate in group), rule] for rule, group in gates_by_rule.items()]
    return [*tables, Table("", ["gate", "rule"], rows)]


def _format_metrics(gate: GateResult) -> list[str]:
    return [summary.format_metric(name, value, gate) for name, value in gate.metrics.items()]


def format_comparison(gate: GateResult, comparison: RuleComparison) -> tuple[str, str, str, str]:
    """Return the condition, the measured value, the confidence interval and the margin of `comparison`."""
    format_number = partial(summary.format_metric, comparison.metric, gate=gate)
    return (
        f"{comparison.metric} {comparison.operator} {format_number(comparison.threshold)}",
        format_number(comparison.value),
        " to ".join(map(format_number, gate.intervals.get(comparison.metric, ()))),
        f"{'passes' if comparison.is_satisfied else 'fails'} by {format_number(abs(comparison.margin))}",
    )
