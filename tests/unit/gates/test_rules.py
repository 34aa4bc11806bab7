import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.evaluation.intervals import compute_wilson_interval
from samebits._verify.gates.checks import build_gate_results, check_gate
from samebits._verify.gates.rules import Rule
from samebits._verify.records.manifest import FORMAT, GateRecord, Manifest

METRICS = {"treated": 0.95, "control": 0.2, "reference": 1.0, "mean_kld": 0.04}
RATES = ("treated", "control", "reference")
GATES = {"K1": {"mean_kld": 3.2, "top1": 0.5}, "q5_0-mix.v2": {"mean_kld": 0.01}}


def evaluate_rule(text, metrics=METRICS):
    return Rule.parse(text, metrics, RATES, GATES).evaluate(metrics, GATES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mean_kld <= 0.05 and treated >= 97%", [(0.05, True), (0.97, False)]),
        ("  MEAN_KLD≤5e-2  AND\ttreated ≥ .9", [(0.05, True), (0.9, True)]),
        ("mean_kld < 0.04", [(0.04, False)]),
        ("mean_kld < 4e+0", [(4, True)]),
        ("treated >= control + 15 points and treated >= 0.9 x reference", [(0.35, True), (0.9, True)]),
        ("treated>=control+15%", [(0.35, True)]),
        ("treated > control's and <= reference - 6 points", [(0.2, True), (0.94, False)]),
        ("treated >= 90% of reference", [(0.9, True)]),
        ("mean_kld <= half of K1", [(1.6, True)]),
        ("mean_kld <= 1.1 \N{MULTIPLICATION SIGN} k1's", [(3.52, True)]),
        ("mean_kld <= 2*q5_0-mix.v2 + 0.01", [(0.03, False)]),
        ("treated >= K1.top1 and >= K1's top1 + 50 points", [(0.5, True), (1.0, False)]),
        ("mean_kld <= q5_0-mix.v2.mean_kld", [(0.01, False)]),
        ("mean_kld <= 1.62 (half of K1, and rounded) and treated > 0", [(1.62, True), (0, True)]),
    ],
)
def test_parses_thresholds(text, expected):
    assert [(comparison.threshold, comparison.is_satisfied) for comparison in evaluate_rule(text)] == expected


@pytest.mark.parametrize(
    ("text", "reported_value"),
    [
        ("", "''"),
        (">= 0.5", "'>= 0.5'"),
        ("treated == 1", "'treated == 1'"),
        ("treated >= 0.5 or control >= 0.5", "'treated >= 0.5 or control >= 0.5'"),
        ("treated >= 0.5 (and control >= 0.5)", "'treated >= 0.5 (and control >= 0.5)'"),
        ("treated >= 0.5 and", "'0.5 and'"),
        ("treated >= control +", "'control +'"),
        ("treated >= treated", "'treated'"),
        ("mean_kl <= 1", "'mean_kld'"),
        ("treated >= contol", "'control'"),
        ("treated >= K1", "K1"),
        ("treated >= 97", "%"),
        ("treated >= control + 15", "%"),
        ("treated >= 0,9", "'0,9'"),
        ("treated >= __import__('os').getpid()", "__import__"),
        ("treated > 0" + " and > 0" * 300, "2,000"),
    ],
)
def test_rejects_invalid_rule(text, reported_value):
    with pytest.raises(ValueError, match=re.escape(reported_value)):
        evaluate_rule(text)


@given(st.integers(1, 5000), st.data())
def test_rate_comparison_is_exact_at_threshold(twenties, data):
    tasks = 20 * twenties
    control = data.draw(st.integers(0, tasks))
    for offset in (-1, 0, 1):
        rates = {"treated": (control + 3 * twenties + offset) / tasks, "control": control / tasks}
        assert evaluate_rule("treated >= control + 15 points", rates)[0].is_satisfied == (offset >= 0)
        assert evaluate_rule("treated > control + 15 points", rates)[0].is_satisfied == (offset > 0)


@given(st.lists(st.sampled_from([*METRICS, *GATES, *"<>=+-*%().' ", " and ", " x ", "1e99", "0.5", "half of "])))
def test_arbitrary_text_parses_or_raises_value_error(pieces):
    with contextlib.suppress(ValueError):
        assert evaluate_rule("treated >= " + "".join(pieces))[0].value == 0.95


# From Newcombe, "Two-sided confidence intervals for the single proportion" (1998).
@pytest.mark.parametrize(
    ("hits", "samples", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_interval_matches_published_values(hits, samples, interval):
    assert compute_wilson_interval(hits / samples, samples) == pytest.approx(interval, abs=5e-5)


def make_manifest(rule, verdict):
    gates = {
        "wide": GateRecord(
            rule="top1 > 0", metrics={"positions": 263, "top1": 81 / 263, "mean_kld": 0.5}, verdict="PASS"
        ),
        "narrow": GateRecord(rule=rule, metrics={"mean_kld": 0.3}, verdict=verdict),
    }
    return Manifest(format=FORMAT, name="two", samebits="", imported_from="kvist", gates=gates)


def test_gate_result_has_margins_and_intervals():
    wide, narrow = build_gate_results(make_manifest("mean_kld <= half of wide", "FAIL"))
    assert wide.intervals == {"top1": pytest.approx((0.2553, 0.3662), abs=5e-5)}
    assert [comparison.margin for comparison in narrow.comparisons] == [pytest.approx(-0.05)]


@pytest.mark.parametrize(
    ("rule", "status"),
    [("mean_kld <= wide", "ok"), ("mean_kld <= half of wide", "mismatch"), ("mean_kld <= narrow", "unchecked")],
)
def test_checks_verdict_that_refers_to_other_gate(rule, status):
    checks = {check.code: check.status for check in check_gate("narrow", make_manifest(rule, "PASS"), None)}
    assert checks == {GateCode.METRIC: "note", GateCode.VERDICT: status}
