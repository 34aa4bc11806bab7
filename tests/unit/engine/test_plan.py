import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._reproduce.engine.job import Job
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.step import find_required_steps
from samebits._reproduce.engine.store import StepResult
from tests.support.probe import Probe

SOURCES = {"first": "input", "second": "first", "third": "second", "other": "input"}
STEPS = {name: Probe(kind="probe", does="copy", source=source) for name, source in SOURCES.items()}


def test_required_steps_stop_at_reused_step():
    assert list(find_required_steps(["third"], STEPS)) == ["first", "second", "third"]
    assert list(find_required_steps(["third"], STEPS, lambda name: name == "second")) == ["second", "third"]


@pytest.mark.parametrize(
    ("key", "digest", "platform", "expected"),
    [
        ("other key", "other digest", "local", True),
        ("key", "other digest", "local", False),
        ("other key", "digest", "local", False),
        ("other key", "other digest", "remote", False),
        ("other key", "other digest", None, False),
    ],
)
def test_divergence_requires_different_key_outputs_and_platform(key, digest, platform, expected):
    plan = BuildPlan(STEPS, {"first": StepResult("key", {"file": "digest"}, {}, True, "remote")})
    assert plan.is_divergent("first", StepResult(key, {"file": digest}, {}, True, platform)) is expected


def test_published_key_is_stable():
    """Changing this digest changes the keys in every manifest."""
    job = Job("first", STEPS["first"], {"source": {"a.txt": "0" * 64}}, {"llama.cpp": "tree"}, None, None)
    assert job.published_key == "d05f7cd6a5b891d9249698e588a5a0c9654cdb637ceaed59efc29787e9cc251e"


def test_drift_is_unavailable_unless_step_measures_it():
    with pytest.raises(Unavailable):
        STEPS["first"].measure_drift({}, {})
