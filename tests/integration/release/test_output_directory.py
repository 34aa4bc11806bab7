from pathlib import Path

import pytest

from tests.support.cli import run_samebits

OUTPUT_DIRECTORY = Path("out/test")


@pytest.fixture
def run_build(recipe_of):
    def run_command(publish="copy.txt", suffix=""):
        step = {"does": "copy", "source": "note", "target": suffix, "publish": publish}
        return run_samebits("reproduce", recipe_of({"note": {"note.txt": b"text"}}, step=step))

    return run_command


def test_replaces_own_files_and_keeps_user_files(run_build):
    run_build()
    (OUTPUT_DIRECTORY / "README.md").write_text("mine")
    run_build(suffix=" and more")
    assert (OUTPUT_DIRECTORY / "copy.txt").read_text() == "text and more"
    run_build(publish="renamed.txt")
    assert not (OUTPUT_DIRECTORY / "copy.txt").exists()
    assert (OUTPUT_DIRECTORY / "README.md").read_text() == "mine"


@pytest.mark.parametrize("name", ["copy.txt", "recipe.toml", "manifest.json"])
def test_rejects_conflicting_user_file(run_build, name):
    OUTPUT_DIRECTORY.mkdir(parents=True)
    (OUTPUT_DIRECTORY / name).write_text("mine")
    outcome = run_build()
    assert (outcome.exit_code, name in outcome.stderr) == (2, True)
    assert {path.name: path.read_text() for path in OUTPUT_DIRECTORY.iterdir()} == {name: "mine"}


def test_identical_user_file_is_not_adopted(run_build):
    OUTPUT_DIRECTORY.mkdir(parents=True)
    (OUTPUT_DIRECTORY / "copy.txt").write_text("text")
    assert run_build().exit_code == 3
    run_build(publish="renamed.txt")
    assert (OUTPUT_DIRECTORY / "copy.txt").read_text() == "text"


def test_modified_output_is_backed_up(run_build):
    run_build()
    (OUTPUT_DIRECTORY / "copy.txt").write_text("my edit")
    assert "copy.txt.changed-" in run_build().stderr
    assert [path.read_text() for path in sorted(OUTPUT_DIRECTORY.glob("copy.txt*"))] == ["text", "my edit"]
    (OUTPUT_DIRECTORY / "copy.txt").write_text("another edit")
    run_build(publish="renamed.txt")
    assert (OUTPUT_DIRECTORY / "copy.txt").read_text() == "another edit"


def test_does_not_write_through_symlink(run_build, tmp_path):
    OUTPUT_DIRECTORY.mkdir(parents=True)
    (link_target := tmp_path / "elsewhere").mkdir()
    (OUTPUT_DIRECTORY / "evidence").symlink_to(link_target)
    assert run_build(publish="evidence/copy.txt").exit_code == 2
    assert not list(link_target.iterdir())


@pytest.mark.parametrize("name", ["manifest.json", "Recipe.toml", ".samebits-wrote.json"])
def test_rejects_reserved_publish_name(run_build, name):
    outcome = run_build(publish=name)
    assert (outcome.exit_code, name in outcome.stderr) == (2, True)
