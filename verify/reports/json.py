"""Renders a report as the object that `--json` prints. Its keys are stable."""

import json

from samebits._verify.core.checks import Check, GateResult, Report


def render_json(report: Report) -> str:
    """Return `report` as one line of JSON."""
    checks, gates = [*map(_serialize_check, report.checks)], [*map(_serialize_gate, report.gates)]
    tables = [{"title": table.title, "columns": table.columns, "rows": table.rows} for table in report.tables]
    return json.dumps({"verdict": report.verdict, "checks": checks, "gates": gates, "tables": tables})


def _serialize_check(check: Check) -> dict[str, object]:
    return {
        "subject": check.subject,
        "claim": check.claim,
        "status": check.status,
        "expected": check.expected,
        "actual": check.actual,
        "depth": check.depth,
        "code": check.code,
        "target": check.target,
    }


def _serialize_gate(gate: GateResult) -> dict[str, object]:
    return {
        "name": gate.name,
        "file": gate.file,
        "rule": gate.rule,
        "metrics": gate.metrics,
        "verdict": gate.verdict,
        "required": gate.required,
        "bars": [
            {
                "metric": comparison.metric,
                "operator": comparison.operator,
                "threshold": comparison.threshold,
                "value": comparison.value,
                "holds": comparison.is_satisfied,
                "margin": comparison.margin,
            }
            for comparison in gate.comparisons
        ],
        "intervals": gate.intervals,
    }
