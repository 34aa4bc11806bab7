import shutil
import tomllib
from pathlib import Path

import pytest

from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from tests.support.cli import ROOT, run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.recipes import replace_in_file
from tests.support.web import serve_directory

# The sha256 of "abc", from FIPS 180.
ABC_SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
RECIPE = Path("home/recipe.toml")


@pytest.fixture(autouse=True)
def recipe_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("home/texts").mkdir(parents=True)
    shutil.copyfile(BUNDLED_RELEASES / "smollm2" / "recipe.toml", RECIPE)
    Path("home/texts/my text.txt").write_text("abc")


def run_pin(name, location):
    outcome = run_samebits("pin", "home", name, location)
    assert outcome.exit_code == 0, outcome.stderr
    return tomllib.loads(RECIPE.read_text())["inputs"][name]


def read_comments():
    return [line for line in RECIPE.read_text().splitlines() if line.startswith("#")]


@pytest.mark.parametrize("location", ["home/texts", "home/texts/my text.txt"])
def test_adds_input_and_preserves_other_text(location):
    replace_in_file(RECIPE, '"text/calibration.txt"', '"mine"')
    before = RECIPE.read_text()
    assert run_pin("mine", location) == {"path": "texts", "files": {"my text.txt": ABC_SHA256}}
    assert RECIPE.read_text().startswith(before)
    assert run_samebits("reproduce", "home", "--plan").exit_code == 0


def test_version_1_recipe_stays_valid():
    shutil.copyfile(ROOT / "tests/compatibility/0.3.0/smollm2/recipe.toml", RECIPE)
    text, recipe = RECIPE.read_text(), RecipeFile.load(RECIPE).recipe
    run_pin("mine", "home/texts")
    assert RECIPE.read_text().startswith(text)
    pinned_recipe = RecipeFile.load(RECIPE).recipe
    assert (pinned_recipe.format, pinned_recipe.steps) == ("samebits-recipe/1", recipe.steps)


def test_rejects_edited_file_until_repinned():
    Path("home/t.txt").write_text("first")
    run_pin("mine", "home/t.txt")
    Path("home/t.txt").write_text("abc")
    outcome = run_samebits("reproduce", "home", "--plan")
    assert (outcome.exit_code, "samebits pin" in outcome.stderr) == (2, True)
    assert run_pin("mine", "home/t.txt") == {"path": ".", "files": {"t.txt": ABC_SHA256}}


@pytest.mark.parametrize("name", ["model", "wikipedia"])
def test_replaces_remote_input_and_preserves_comments(name):
    before = read_comments()
    assert run_pin(name, "home/texts") == {"path": "texts", "files": {"my text.txt": ABC_SHA256}}
    assert read_comments() == before


def test_preserves_crlf_line_endings():
    RECIPE.write_bytes(b"\xef\xbb\xbf" + RECIPE.read_bytes().replace(b"\n", b"\r\n"))
    assert run_pin("mine", "home/texts")["files"] == {"my text.txt": ABC_SHA256}
    assert b"\n" not in RECIPE.read_bytes().replace(b"\r\n", b"")


def test_excludes_recipe_from_its_own_directory():
    assert run_pin("mine", "home") == {"path": ".", "files": {"texts/my text.txt": ABC_SHA256}}


def test_pins_all_files_of_directory_without_weights():
    Path("home/texts/config.json").write_text("abc")
    assert run_pin("mine", "home/texts")["files"] == {"config.json": ABC_SHA256, "my text.txt": ABC_SHA256}


def test_pins_dataset_file_at_commit(tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish("datasets/acme/texts", Path("home"))
        assert run_pin("mine", f"{address}/texts") == {
            "hub": "datasets/acme/texts",
            "revision": hub.commit,
            "files": {"texts/my text.txt": ABC_SHA256},
        }
        assert run_samebits("pin", "home", "mine", f"{address}/text").exit_code == 2


def test_pins_url_and_rejects_credentials():
    with serve_directory("home/texts") as server:
        url = f"{server}/my%20text.txt"
        assert run_pin("mine", url) == {"url": url, "files": {"my text.txt": ABC_SHA256}}
        outcome = run_samebits("pin", "home", "mine", f"{url}?token=hush")
    assert (outcome.exit_code, "hush" in outcome.stderr + RECIPE.read_text()) == (2, False)


@pytest.mark.parametrize(
    ("name", "location", "expected_text"),
    [
        ("text", "home/texts", "'text'"),
        ("a b", "home/texts", "'a b'"),
        ("a", "absent", "absent"),
        ("a", "", "input a: "),
        ("a", "http://[bad", "input a: "),
    ],
)
def test_invalid_argument_leaves_recipe_unchanged(name, location, expected_text):
    before = RECIPE.read_bytes()
    outcome = run_samebits("pin", RECIPE, name, location)
    assert (outcome.exit_code, expected_text in outcome.stderr, RECIPE.read_bytes()) == (2, True, before)


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ('"text/calibration.txt"', '"my text.txt"', "samebits pin"),
        ("[steps.text]", '[inputs.mine]\npath = "."\n[steps.text]', "samebits pin"),
        (
            "[steps.text]",
            f'[inputs.mine]\npath = "texts/my text.txt"\nfiles."my text.txt" = "{ABC_SHA256}"\n[steps.text]',
            "`path`",
        ),
    ],
    ids=["a file in place of an input", "no digests", "a file in place of its directory"],
)
def test_invalid_handwritten_input_suggests_fix(old, new, expected_text):
    replace_in_file(RECIPE, old, new)
    outcome = run_samebits("reproduce", "home", "--plan")
    assert (outcome.exit_code, expected_text in outcome.stderr) == (2, True)
