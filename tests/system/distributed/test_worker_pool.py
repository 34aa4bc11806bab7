"""Worker admission and task retries, with fake nodes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import ROOT
from tests.support.local_ray import provide_ray


@pytest.fixture(scope="module")
def scenarios(toolchain):
    """The result of each scenario. One process runs them all, since imports dominate the run time."""
    tools = provide_ray(toolchain)
    command = [tools.python, "-P", Path(__file__).with_name("pool_scenarios.py")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *tools.environments.values()]))}
    completed = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def test_replay_reassigns_task_of_hung_worker(scenarios):
    assert scenarios["one_hung"]["results"] == [[0], [1, 2]]
    assert "hung" in scenarios["one_hung"]["calls"]


def test_replay_fails_after_three_timeouts_of_only_worker(scenarios):
    result = scenarios["all_hung"]
    assert (result["exit_code"], result["calls"]) == (2, ["hung"] * 3)
    assert "hung" in result["error"]


def test_duplicate_node_name_waits_and_failing_worker_is_rejected(scenarios):
    result = scenarios["admission"]
    assert result["attempts"] == ["a", "c", "c", "c"]
    assert {name: event["event"] for name, event in result["events"].items()} == {"ash": "join", "flaky": "refusal"}
    assert "connection reset" in result["events"]["flaky"]["why"]
    assert ["ash" in message for message in result["messages"]] == [True]
