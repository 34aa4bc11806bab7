"""The published key covers no source code. The local cache covers all the code that a step loaded."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.builds import list_executed_steps
from tests.support.cli import ROOT, run_samebits, start_samebits, wait_for_result
from tests.support.plugins import build_metadata, write_files
from tests.support.recipes import replace_in_file

STEP_SOURCE = """
import importlib, os, subprocess, sys
from pathlib import Path
from typing import ClassVar

import acme.absolute
from samebits import SamebitsError
from samebits.steps import OUTPUT_DIRECTORY, Step

from . import relative

DIRECTORY = Path(__file__).parent


class AcmeStep(Step):
    spawns: bool = False

    def run(self, context):
        import acme_library
        from acme.local import VALUE

        try:
            from acme.optional import VALUE as optional
        except ImportError:
            optional = None
        dynamic = importlib.import_module("acme.dyn" + "amic")
        values = [acme.absolute.VALUE, relative.VALUE, VALUE, dynamic.VALUE, optional, acme_library.VALUE]
        values += [(DIRECTORY / "template.txt").read_text(), os.listdir(DIRECTORY / "formats")]
        if self.spawns:
            values.append(subprocess.check_output([sys.executable, "-SB", DIRECTORY / "script.py"]))
        (OUTPUT_DIRECTORY / "values.txt").write_text(repr(values))
        return {}


class ResumableStep(Step):
    ledger: ClassVar[str] = "ledger.jsonl"

    def run(self, context):
        checkpoint = Path("unfinished/checkpoint")
        if not checkpoint.exists():
            checkpoint.write_text(relative.VALUE)
            raise SamebitsError("interrupted")
        (OUTPUT_DIRECTORY / "ledger.jsonl").write_text(checkpoint.read_text())
        return {}
"""
MODULES = ["absolute", "relative", "local", "dynamic", "unrelated"]
OUTPUT_PATH = Path("out/test/values.txt")


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """An editable plug-in, with a dependency in a site-packages directory."""
    files = {f"acme/{name}.py": 'VALUE = "old"' for name in MODULES}
    files |= {"acme/__init__.py": "", "acme/step.py": STEP_SOURCE, "acme/script.py": 'print("old")'}
    files |= {"acme/template.txt": "old", "acme/formats/old": ""}
    files |= build_metadata("acme", "1.0", {"acme": "acme.step:AcmeStep", "resumable": "acme.step:ResumableStep"})
    monkeypatch.syspath_prepend(write_files(tmp_path / "plugin", files))
    monkeypatch.syspath_prepend(install_library(tmp_path, "acme_library", "1.0"))
    yield tmp_path / "plugin"
    for name in [name for name in sys.modules if name.partition(".")[0] == "acme"]:
        del sys.modules[name]


def install_library(tmp_path, name, version):
    files = {f"{name}.py": f'VALUE = "{version}"', f"{name}-{version}.dist-info/RECORD": f"{name}.py,sha256=0,1"}
    for path in tmp_path.glob(f"site-packages/{name}-*"):
        shutil.rmtree(path)
    return write_files(tmp_path / "site-packages", files | build_metadata(name, version, {}))


def run_build(recipe):
    outcome = run_samebits("reproduce", recipe)
    assert outcome.exit_code == 3, outcome.stderr
    return list_executed_steps(outcome)


@pytest.fixture
def built_recipe(plugin_directory, recipe_of):
    recipe = recipe_of(step={"kind": "acme", "publish": "values.txt"})
    assert run_build(recipe) == ["step"]
    return recipe


@pytest.mark.parametrize(
    "name", ["absolute.py", "relative.py", "local.py", "dynamic.py", "optional.py", "template.txt", "formats/changed"]
)
def test_changed_dependency_reruns_step(built_recipe, plugin_directory, name):
    (plugin_directory / "acme" / name).write_text('VALUE = "changed"')
    assert run_build(built_recipe) == ["step"]
    assert "changed" in OUTPUT_PATH.read_text()
    assert run_build(built_recipe) == []


def test_package_that_shadows_module_reruns_step(built_recipe, plugin_directory):
    write_files(plugin_directory, {"acme/local/__init__.py": 'VALUE = "changed"'})
    assert run_build(built_recipe) == ["step"]
    assert "changed" in OUTPUT_PATH.read_text()


def test_unrelated_changes_reuse_result(built_recipe, plugin_directory, tmp_path):
    write_files(plugin_directory, {"acme/unrelated.py": "# edited", "acme/script.py": "", "acme/added.py": ""})
    install_library(tmp_path, "other_library", "1.0")
    assert run_build(built_recipe) == []


def test_upgraded_library_reruns_step(built_recipe, tmp_path):
    install_library(tmp_path, "acme_library", "2.0.1")
    assert run_build(built_recipe) == ["step"]
    assert "2.0.1" in OUTPUT_PATH.read_text()


def test_plugin_version_changes_cache_key_but_not_published_key(built_recipe, plugin_directory):
    manifest_path = Path("out/test/manifest.json")
    expected = json.loads(manifest_path.read_text())["steps"]["step"]
    replace_in_file(plugin_directory / "acme-1.0.dist-info/METADATA", "Version: 1.0", "Version: 1.1")
    assert run_build(built_recipe) == ["step"]
    expected["plugin"]["version"] = "1.1"
    assert json.loads(manifest_path.read_text())["steps"]["step"] == expected


def test_step_version_changes_published_key(built_recipe, monkeypatch):
    def read_key():
        return json.loads(Path("out/test/manifest.json").read_text())["steps"]["step"]["key"]

    original_key = read_key()
    monkeypatch.setattr(sys.modules["acme.step"].AcmeStep, "version", 2)
    assert run_build(built_recipe) == ["step"]
    assert read_key() != original_key


def test_script_of_child_process_is_dependency(plugin_directory, recipe_of):
    recipe = recipe_of(step={"kind": "acme", "spawns": True, "publish": "values.txt"})
    assert [run_build(recipe), run_build(recipe)] == [["step"], []]
    (plugin_directory / "acme/script.py").write_text('print("changed")')
    assert run_build(recipe) == ["step"]
    assert "changed" in OUTPUT_PATH.read_text()


def test_checkpoint_is_resumed_only_by_code_that_wrote_it(plugin_directory, recipe_of):
    recipe, module = (
        recipe_of(step={"kind": "resumable", "publish": "values.txt"}),
        plugin_directory / "acme/relative.py",
    )
    for value in ("old", "changed"):
        module.write_text(f'VALUE = "{value}"')
        assert run_samebits("reproduce", recipe).exit_code == 2
    for value in ("changed", "old"):
        module.write_text(f'VALUE = "{value}"')
        assert (run_build(recipe), OUTPUT_PATH.read_text()) == (["step"], value)


def test_changed_code_is_built_twice_again(built_recipe, plugin_directory):
    def run_release():
        return list_executed_steps(run_samebits("release", built_recipe, "--replace"))

    assert [run_release(), run_release()] == [["step"], []]
    replace_in_file(plugin_directory / "acme/local.py", "VALUE", "# A comment.\nVALUE")
    assert run_release() == ["step", "step"]


def test_comment_in_samebits_changes_no_manifest(recipe_of, tmp_path):
    package = shutil.copytree(ROOT / "samebits", tmp_path / "copy/samebits")
    recipe = recipe_of({"text": {"a.txt": b"a"}}, step={"kind": "join", "corpus": "text", "publish": "joined.txt"})

    def release_after_comment(module):
        with (package / "_reproduce/steps" / module).open("a") as stream:
            stream.write(f"# A comment.{os.linesep}")
        outcome = wait_for_result(start_samebits("release", recipe, "--replace", env={"PYTHONPATH": package.parent}))
        assert outcome.exit_code == 0, outcome.stderr
        return list_executed_steps(outcome), recipe.with_name("manifest.json").read_bytes()

    _, manifest = release_after_comment("imatrix.py")
    assert release_after_comment("imatrix.py") == ([], manifest)
    assert release_after_comment("text.py") == (["step", "step"], manifest)
