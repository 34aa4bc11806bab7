import json
from functools import reduce
from pathlib import Path

import pytest

from samebits._verify.core.checks import Chart
from samebits._verify.reports.figures.charts import build_plot
from tests.support.chat import answer_correctly, make_text_events, run_bakeoff_against
from tests.support.cli import run_samebits

STORED_RECORD = Path(__file__).with_name("smollm2.json")
"""The record of a real run. Every later version must accept it in an audit."""


@pytest.fixture(scope="module")
def passing_record(tmp_path_factory):
    directory = tmp_path_factory.mktemp("passing")
    run_bakeoff_against(answer_correctly, directory, "--thinking", "disabled")
    return directory / "run.json"


def edit_record(source, directory, json_path, value):
    record, (*path, key) = (
        json.loads(source.read_text()),
        [int(x) if x.isdigit() else x for x in json_path.split(".")],
    )
    reduce(lambda inner, part: inner[part], path, record)[key] = value
    (directory / "edited.json").write_text(json.dumps(record))
    return directory / "edited.json"


@pytest.mark.parametrize(
    ("json_path", "value", "reported_path"),
    [
        ("session.checks.0.attempts.1.content", "7306", "session.checks.0.attempts.1.status"),
        ("tool.checks.0.attempts.0.tool_calls.0.arguments", "{}", "tool.checks.0.attempts.0.valid_tool_call_count"),
        ("context.targets.2.content", "I forget.", "context.targets.2.status"),
        ("context.targets.2.planted", ["a", "e"], "context.targets.2.planted.0"),
        ("samebits.nonce", "another", "context.targets.0.status"),
        ("score_inputs.longest_passed_prompt_tokens", 8192, "score_inputs.longest_passed_prompt_tokens"),
        ("intelligence.pass_rate_interval", [0.9, 1.0], "intelligence.pass_rate_interval.0"),
        ("intelligence.checks.0.question.contains", ["3"], "intelligence.checks.0.question.contains.0"),
        ("suites.chat.sha256", "0" * 64, "suites.chat.sha256"),
        ("thinking.control_status", "verified", "thinking.control_status"),
        ("samebits.settings.repetitions", 4, "samebits.completed"),
        ("session.checks", [], "session.checks"),
        ("suites.tool", {"status": "passed", "checks": []}, "suites"),
    ],
)
def test_audit_regrades_every_answer(passing_record, tmp_path, json_path, value, reported_path):
    outcome = run_samebits("audit", edit_record(passing_record, tmp_path, json_path, value), "--json")

    assert outcome.exit_code == 1
    assert ("audit.rule", reported_path) in {(code, target) for _, code, target in outcome.get_targets()}


def test_unknown_rules_version_is_unchecked(passing_record, tmp_path):
    outcome = run_samebits(
        "audit", edit_record(passing_record, tmp_path, "samebits.rules", "samebits-bakeoff/3"), "--json"
    )

    assert (outcome.exit_code, [code for _, code in outcome.get_codes("unchecked")]) == (3, ["audit.bakeoff.regrading"])


def test_stored_record_audits_with_sorted_keys(tmp_path):
    (resaved := tmp_path / "sorted.json").write_text(json.dumps(json.loads(STORED_RECORD.read_bytes()), sort_keys=True))

    assert run_samebits("audit", STORED_RECORD, resaved).exit_code == 0


def test_html_report_compares_runs(passing_record, tmp_path):
    outcome = run_samebits("audit", passing_record, STORED_RECORD, "--html", tmp_path / "page.html")

    page = (tmp_path / "page.html").read_text()
    assert "Time to first token against context length" in page and page.count("<polyline") == 4
    assert ["suite", "check", "run", "smollm2"] in [line.split() for line in outcome.stdout.splitlines()]
    row = next(line for line in outcome.stdout.splitlines() if "calls_with_a_text" in line)
    assert row.split() == ["tool", "calls_with_a_text", "PASS", "3/3", "FAIL", "0/1"]
    assert '<span class="pill mismatch">FAIL 0/1</span>' in page


def test_logarithmic_axis_spaces_doublings_evenly():
    chart = Chart("", "", "", {"run": [(500, 10), (1000, 20), (2000, 40), (0, 0)]}, logarithmic=True)

    plotted = build_plot(chart)

    assert [point.split(",")[0] for point in plotted.lines[0].points.split()[:3]] == ["76.0", "528.0", "980.0"]
    assert plotted.lines[0].dots.count("h0") == 3
    assert [label for _, label in plotted.y.compute_ticks()] == ["10", "20"]


def test_truncated_record_is_incomplete(tmp_path):
    (truncated := tmp_path / "cut.json").write_text(STORED_RECORD.read_text().partition('\n  "session"')[0])

    assert run_samebits("audit", truncated).exit_code == 3


@pytest.mark.parametrize(("options", "status"), [([], "failed"), (["--no-whole-words"], "passed")])
def test_regrades_with_recorded_rules_version(tmp_path, options, status):
    _, record = run_bakeoff_against(lambda _: make_text_events("1373"), tmp_path, "--suites", "intelligence", *options)

    assert record["intelligence"]["checks"][0]["status"] == status
    assert run_samebits("audit", tmp_path / "run.json").exit_code == 0
