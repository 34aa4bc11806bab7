"""A command that is given the wrong kind of file names the command that reads it."""

import json
import shutil
from pathlib import Path

import pytest

from samebits._cli import samebits as command_line
from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from tests.support.cli import run_samebits
from tests.support.models import write_llama
from tests.support.records import make_bakeoff

MODEL, RECIPE, MANIFEST, BAKEOFF = "model.gguf", "recipe.toml", "manifest.json", "bakeoff.json"
EXPECTED_COMMANDS = {MODEL: "manifest", RECIPE: "reproduce", MANIFEST: "verify", BAKEOFF: "audit"}
WRONG_FILES = {
    "verify {}": [MODEL, RECIPE, BAKEOFF],
    "audit {}": [MODEL, RECIPE],
    # `diff` compares any two files, except a manifest with another kind.
    "diff {} model.gguf": [MANIFEST],
    "derives {} --from model.gguf": [RECIPE, MANIFEST, BAKEOFF],
    "derives model.gguf --from {}": [RECIPE, MANIFEST, BAKEOFF],
    "derives model.gguf --from model.gguf --imatrix {}": [RECIPE, MANIFEST, BAKEOFF],
    "score {} --reference model.gguf --text recipe.toml": [RECIPE, MANIFEST, BAKEOFF],
    "score model.gguf --reference {} --text recipe.toml": [RECIPE, MANIFEST, BAKEOFF],
    "reorder {} output.gguf": [RECIPE, MANIFEST, BAKEOFF],
    "bakeoff {} -o output.json": [RECIPE, MANIFEST, BAKEOFF],
    "manifest {} -o output.json": [MODEL, RECIPE, MANIFEST, BAKEOFF],
    "init {} -o output.toml": [MODEL, RECIPE, MANIFEST, BAKEOFF],
    "pin {} text recipe.toml": [MODEL, MANIFEST, BAKEOFF],
    "release {}": [MODEL, MANIFEST, BAKEOFF],
    "reproduce {}": [MODEL, MANIFEST, BAKEOFF],
    "replay {}": [MODEL, MANIFEST, BAKEOFF],
    "vary {}": [MODEL, MANIFEST, BAKEOFF],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    write_llama(directory / MODEL, layers=1)
    for name in (RECIPE, MANIFEST):
        shutil.copy(BUNDLED_RELEASES / "smollm2" / name, directory)
    (directory / BAKEOFF).write_text(json.dumps(make_bakeoff()))
    return directory


@pytest.mark.parametrize("template", ["pin {} text recipe.toml", "release {}", "reproduce {}", "replay {}", "vary {}"])
def test_directory_without_recipe_names_init(tmp_path, template):
    result = run_samebits(*template.format(tmp_path).split())
    assert result.exit_code == 2
    assert "`samebits init`" in result.stderr


def test_cases_cover_every_command_that_reads_a_file():
    covered_commands = {template.split()[0] for template in WRONG_FILES}
    assert command_line.commands.keys() - covered_commands == {"cache", "completion", "doctor", "node"}


@pytest.mark.parametrize(
    ("template", "file_name"), [(template, name) for template, names in WRONG_FILES.items() for name in names]
)
def test_error_names_right_command(directory, monkeypatch, template, file_name):
    monkeypatch.chdir(directory)
    result = run_samebits(*template.format(file_name).split())
    assert result.exit_code == 2
    assert file_name in result.stderr
    assert f"`samebits {EXPECTED_COMMANDS[file_name]}`" in result.stderr
    assert not list(Path().glob("output.*"))
