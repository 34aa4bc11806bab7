"""A step from a separate package, installed with pip, runs in a recipe."""

import json
import sys

import pytest

from tests.support.builds import list_executed_steps
from tests.support.cli import run_samebits
from tests.support.plugins import install_with_pip
from tests.support.prerequisites import require_program
from tests.support.recipes import replace_in_file

STEP_SOURCE = """
from pathlib import Path

from samebits.steps import OUTPUT_DIRECTORY, Facts, Reference, Step, StepContext


class UppercaseStep(Step):
    text: Reference
    suffix: str = ""
    extra_path: str | None = None

    def run(self, context: StepContext) -> Facts:
        text = context.get_input_path("text").read_text().upper() + self.suffix
        if self.extra_path:
            text += Path(self.extra_path).read_text()
        (OUTPUT_DIRECTORY / "text.txt").write_text(text)
        return {"characters": len(text)}
"""
INPUTS = {"notes": {"notes.txt": b"hello"}}
STEP = {"kind": "uppercase", "text": "notes", "suffix": "!", "publish": "upper.txt"}


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    entry_points = {"uppercase": "acme_steps:UppercaseStep", "join": "acme_steps:UppercaseStep"}
    files = {"acme_steps/__init__.py": STEP_SOURCE}
    yield install_with_pip(tmp_path_factory.mktemp("prefix"), "acme_steps", "1.2", files, entry_points)
    sys.modules.pop("acme_steps", None)


@pytest.fixture
def recipe(recipe_of, site_packages, monkeypatch):
    """A released recipe with the plug-in's step, and a built-in step that reads it."""
    monkeypatch.syspath_prepend(site_packages)
    path = recipe_of(INPUTS, upper=STEP, joined={"kind": "join", "corpus": "upper", "publish": "joined.txt"})
    outcome = run_samebits("release", path, "--out", "dist")
    assert outcome.exit_code == 0, outcome.stderr
    return path


def test_plugin_step_is_released_and_reproduced(recipe, tmp_path):
    steps = json.loads((tmp_path / "dist/manifest.json").read_text())["steps"]
    assert (tmp_path / "dist/upper.txt").read_text() == "HELLO!"
    assert steps["upper"]["plugin"] == {"distribution": "acme_steps", "version": "1.2"}
    assert (steps["upper"]["parameters"], steps["upper"]["facts"]) == ({"suffix": "!"}, {"characters": 6})
    # The plug-in also registers `join`, and the built-in kind wins.
    assert "plugin" not in steps["joined"]
    assert run_samebits("verify", "dist").exit_code == 0
    outcome = run_samebits("reproduce", recipe, "--fresh")
    assert (outcome.exit_code, list_executed_steps(outcome)) == (0, ["upper", "joined"])


def test_plugin_step_runs_in_sandbox(recipe_of, site_packages, tmp_path, monkeypatch):
    require_program("bwrap")
    monkeypatch.syspath_prepend(site_packages)
    (undeclared := tmp_path / "undeclared.txt").write_text("text")
    path = recipe_of(INPUTS, upper=STEP | {"extra_path": str(undeclared)})
    outcome = run_samebits("release", path)
    assert (outcome.exit_code, "undeclared.txt" in outcome.stderr) == (2, True)
    assert run_samebits("release", path, "--no-sandbox").exit_code == 0


def test_missing_plugin_is_named_and_files_still_verify(recipe, site_packages):
    sys.path.remove(str(site_packages))
    outcome = run_samebits("reproduce", recipe)
    assert (outcome.exit_code, outcome.stderr.count("acme_steps 1.2")) == (3, 1)
    outcome = run_samebits("verify", "dist", "--json")
    assert outcome.exit_code == 3
    assert outcome.get_targets("unchecked") == {("recipe.toml", "recipe.missing_plugin", "upper")}
    assert ("upper.txt", "file.sha256") in outcome.get_codes("ok")


def test_false_plugin_record_does_not_hide_recipe_mismatch(recipe, tmp_path):
    replace_in_file(tmp_path / "dist/manifest.json", '"kind": "uppercase"', '"kind": "absent"')
    assert ("step upper", "recipe.field", "kind") in run_samebits("verify", "dist", "--json").get_targets()


def test_plugin_record_on_wrong_step_is_mismatch(recipe, tmp_path):
    manifest = json.loads((manifest_path := tmp_path / "dist/manifest.json").read_text())
    manifest["steps"]["joined"]["plugin"] = manifest["steps"]["upper"].pop("plugin")
    manifest_path.write_text(json.dumps(manifest))
    expected = {(f"step {name}", "recipe.field", "plugin") for name in ("upper", "joined")}
    assert expected <= run_samebits("verify", "dist", "--json").get_targets()


def test_different_plugin_version_is_note(recipe):
    replace_in_file(recipe.with_name("manifest.json"), '"version": "1.2"', '"version": "1.1"')
    outcome = run_samebits("reproduce", recipe, "--json")
    assert outcome.exit_code == 0
    assert ("step upper", "rebuild.environment", "plugin") in outcome.get_targets("note")
    replace_in_file(recipe.with_name("manifest.json"), '"characters": 6', '"characters": 7')
    outcome = run_samebits("reproduce", recipe, "--json")
    assert (outcome.exit_code, outcome.get_targets("unchecked")) == (
        3,
        {("step upper", "rebuild.step_fact", "characters")},
    )
