"""A run that is capped below its plan: the rounds count up to the cap, and the schedule follows the plan."""

import pytest

from samebits._verify.core.codes.audit import AuditCode
from tests.support.records import get_targets, has_note, run_audit

# For 771 batches with 100 of warmup and 600 of cooldown: 36/100, 1, 0.1 + 0.9 * 521/600, 0.1 + 0.9 * 471/600.
CAPPED_LOG = """\
plan: stage a, 1 epochs, 771 batches, 100 warmup, 600 cooldown
round 0: 35/300 lr\u00d70.360 | elm 35 steps 90 tok/s nll 2.4 | 61.0s, closed 1.0s past the deadline
round 1: 140/300 lr\u00d71.000 | elm 105 steps 90 tok/s nll 2.3 | 62.0s, closed 2.0s past the deadline
round 2: 250/300 lr\u00d70.882 | elm 110 steps 90 tok/s nll 2.2 | 61.5s, closed 1.5s past the deadline
round 3: 300/300 lr\u00d70.807 | elm 50 steps 90 tok/s nll 2.1 | 30.0s, closed 0.0s past the deadline
"""


@pytest.mark.parametrize("round_count", [1, 4])
def test_capped_run_is_a_note(round_count):
    report = run_audit("\n".join(CAPPED_LOG.splitlines()[: 1 + round_count]))
    assert report.verdict == "ok"
    assert has_note(report, AuditCode.BATCH_CAP, "300", "771")


@pytest.mark.parametrize("total", [300, 771])
def test_capped_run_may_resume(total):
    lines = CAPPED_LOG.splitlines()
    lines[1] = f"resume: round 1, 35 of {total} batches merged"
    assert run_audit("\n".join(lines)).verdict == "ok"


@pytest.mark.parametrize(
    ("old", "new", "target"),
    [
        pytest.param("0.807", "0.100", "round 3 (line 5): lr\u00d7", id="schedule follows the cap"),
        pytest.param("771 batches", "800 batches", "round 2 (line 4): lr\u00d7", id="schedule of another plan"),
        pytest.param("35/300", "35/301", "round 0 (line 2): batches planned", id="cap changes"),
        pytest.param("/300", "/299", "round 3 (line 5): batches planned", id="count exceeds the cap"),
        pytest.param("/300", "/772", "round 0 (line 2): batches planned", id="total exceeds the plan"),
        pytest.param("140/", "141/", "round 1 (line 3): batches merged", id="wrong count"),
    ],
)
def test_wrong_schedule_or_count_is_a_mismatch(old, new, target):
    assert target in get_targets(run_audit(CAPPED_LOG.replace(old, new)))
