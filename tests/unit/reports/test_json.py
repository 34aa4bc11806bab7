"""The keys of `--json`."""

import json

from samebits._verify.core.checks import GateResult, Report, RuleComparison, Table, create_mismatch
from samebits._verify.core.codes.files import FileCode
from samebits._verify.reports.json import render_json


def test_keys_are_stable():
    check = create_mismatch(FileCode.TENSOR, "m.gguf", "tensor t", 1, 2, "deep", target="t")
    comparison = RuleComparison("top1", ">=", 0.5, 0.75, True)
    gate = GateResult("q", "m.gguf", "top1 >= 50%", {"top1": 0.75}, "PASS", True, [comparison], {"top1": (0.5, 1)})
    assert json.loads(render_json(Report("r", [check], [gate], tables=[Table("T", ["a"], [["1"]])]))) == {
        "verdict": "mismatch",
        "checks": [
            {"subject": "m.gguf", "claim": "tensor t", "status": "mismatch", "expected": 1, "actual": 2}
            | {"depth": "deep", "code": "file.tensor", "target": "t"}
        ],
        "gates": [
            {"name": "q", "file": "m.gguf", "rule": "top1 >= 50%", "metrics": {"top1": 0.75}, "verdict": "PASS"}
            | {"required": True, "intervals": {"top1": [0.5, 1]}}
            | {
                "bars": [
                    {"metric": "top1", "operator": ">=", "threshold": 0.5, "value": 0.75, "holds": True, "margin": 0.25}
                ]
            }
        ],
        "tables": [{"title": "T", "columns": ["a"], "rows": [["1"]]}],
    }
