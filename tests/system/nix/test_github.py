"""Runs the composite action's scripts as a GitHub runner would, and lints the workflow."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.cli import ROOT
from tests.system.nix.support import require_linter

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}


def run_step(name, runner, workspace, **inputs):
    values = {f"inputs.{key}": str(inputs.get(key, spec["default"])) for key, spec in ACTION["inputs"].items()}
    values["steps.python.outputs.python-path"] = sys.executable
    variables = {key: values[text.strip("${} ")] for key, text in STEPS[name]["env"].items()}
    variables |= {
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_OUTPUT": str(workspace / "output"),
        "GITHUB_STEP_SUMMARY": str(workspace / "summary"),
        "RUNNER_TEMP": str(runner),
    }
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS[name]["run"]]
    return subprocess.run(command, cwd=workspace, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runner")
    result = run_step("install", directory, directory)
    assert result.returncode == 0, result.stderr
    return directory


def test_action_verifies_and_detects_modified_file(runner, released, tmp_path):
    inputs = {"manifest": released.manifest, "files": released.output_directory}
    assert run_step("check", runner, tmp_path, **inputs).returncode == 0
    reports = (tmp_path / "output").read_text().strip().removeprefix("reports=")
    assert sorted(os.listdir(reports)) == ["junit.xml", "report.html", "report.md"]  # noqa: PTH208

    (tmp_path / "summary").unlink()
    with (released.output_directory / "tiny-Q8_0.gguf").open("ab") as file:
        file.write(b"\0")
    assert run_step("check", runner, tmp_path, **inputs).returncode == 1
    assert "mismatch" in (tmp_path / "summary").read_text().lower()


def test_action_rebuilds_recipe(runner, released, tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    result = run_step("check", runner, workspace, recipe=released.recipe)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (workspace / "out/tiny/tiny-Q8_0.gguf").read_bytes() == (
        released.output_directory / "tiny-Q8_0.gguf"
    ).read_bytes()


@pytest.mark.parametrize(
    ("inputs", "expected_message"),
    [
        ({}, "manifest and recipe"),
        ({"manifest": "m.json", "recipe": "r.toml"}, "manifest and recipe"),
        ({"manifest": "m.json", "deep": "yes"}, "true or false"),
        ({"recipe": "r.toml", "deep": "True"}, "deep requires manifest"),
        ({"manifest": "--help $(echo x).json"}, "--help $(echo x).json"),
    ],
)
def test_action_rejects_invalid_inputs(runner, tmp_path, inputs, expected_message):
    result = run_step("check", runner, tmp_path, **inputs)
    assert result.returncode == 2
    assert expected_message in result.stdout + result.stderr


def evaluate_condition(condition, context):
    """Evaluate the subset of GitHub's expression syntax that action.yml uses. `==` ignores case there."""
    expression = re.sub(r"\b(?:inputs|runner)\.\w+", lambda name: repr(context[name[0]]), condition).lower()
    return eval(" ".join(expression.replace("&&", "and").replace("||", "or").split()), {"__builtins__": {}})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, False),
        ({"inputs.recipe": "smollm2"}, True),
        ({"inputs.deep": "true"}, True),
        ({"inputs.deep": "True"}, True),
        ({"inputs.deep": "true", "runner.os": "macOS"}, False),
        ({"inputs.deep": "true", "runner.environment": "self-hosted"}, False),
        ({"inputs.recipe": "smollm2", "runner.environment": "self-hosted"}, False),
    ],
)
def test_sandbox_setup_condition(overrides, expected):
    context = {f"inputs.{name}": spec["default"] for name, spec in ACTION["inputs"].items()}
    context |= {"runner.os": "Linux", "runner.environment": "github-hosted"}
    assert evaluate_condition(STEPS["sandbox"]["if"], context | overrides) == expected


def test_action_uses_project_python():
    assert STEPS["python"]["with"]["python-version"] == (ROOT / ".python-version").read_text().strip()


def test_actions_are_pinned_by_commit():
    texts = [path.read_text() for path in (ROOT / "action.yml", *ROOT.glob(".github/workflows/*"))]
    action_names = {name for text in texts for name in re.findall(r"uses: (\S+)", text)} - {"./"}
    assert action_names
    assert [name for name in action_names if not re.search(r"@[0-9a-f]{40}$", name)] == []


def test_actionlint_passes():
    workflows = list(ROOT.glob(".github/workflows/*"))
    result = subprocess.run([require_linter("actionlint"), *workflows], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if "run" in step])
def test_shellcheck_passes(name):
    command = [require_linter("shellcheck"), "--shell=bash", "-"]
    result = subprocess.run(command, input=STEPS[name]["run"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
