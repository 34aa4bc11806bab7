"""Tests of the model card and of the notes on a release directory."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from samebits._verify.records.manifest import Manifest
from samebits._verify.reports.model_card import render_card_header
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256
from tests.support.recipes import replace_in_file

OUTPUT_DIRECTORY = Path("dist/test")
CARD_PATH = OUTPUT_DIRECTORY / "README.md"


@pytest.fixture
def run_release(recipe_of):
    def run_command(publish="copy.txt", *options):
        step = {"does": "copy", "source": "note", "publish": publish}
        recipe = recipe_of({"note": {"note.txt": b"one"}}, step=step)
        outcome = run_samebits("release", recipe, "--replace", "--json", *options)
        assert outcome.exit_code == 0, outcome.stderr
        return outcome

    return run_command


def get_notes(outcome):
    return {check["code"]: check["actual"] for check in outcome.get_checks("note")}


def parse_front_matter(name, old="", new=""):
    manifest = (BUNDLED_RELEASES / name / "manifest.json").read_text().replace(old, new)
    return ModelCard(render_card_header(Manifest.model_validate_json(manifest)) + "\n").data.to_dict()


def test_hub_client_parses_front_matter():
    assert parse_front_matter("smollm2") == {
        "license": "apache-2.0",
        "language": ["en"],
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "base_model_relation": "quantized",
        "tags": ["gguf", "samebits"],
    }
    assert "base_model" not in parse_front_matter("smollm2-distilled")


def test_front_matter_escapes_values():
    value = "mit\n---\ngated: true"
    assert parse_front_matter("smollm2", '"apache-2.0"', json.dumps(value))["license"] == value


def test_card_lists_digests_and_verdicts(released_once):
    rows = [line.split(" | ") for line in (released_once.output_directory / "README.md").read_text().splitlines()]
    for path in released_once.output_directory.rglob("*.gguf"):
        name = path.relative_to(released_once.output_directory).as_posix()
        assert [f"| {name}", f"{path.stat().st_size:,}", f"{compute_sha256(path)} |"] in rows
    assert ["| mix", "tiny-IQ4_NL-mix.gguf", "tiny-BF16.gguf", "FAIL |"] in rows


def test_card_commands_work_after_edit_and_upload(released, tmp_path, monkeypatch):
    replace_in_file(released.recipe, "\n", '\nrepo = "acme/tiny"\n')
    shutil.rmtree(released.output_directory)
    outcome = run_samebits("release", released.recipe, "--out", released.output_directory, "--replace", "--json")
    assert ("input corpus", "release.disclosed_input") in outcome.get_codes("note")
    assert ("input model", "release.disclosed_input") not in outcome.get_codes("note")
    for name in ("source.gguf", "corpus.txt"):
        shutil.copy(released.recipe.with_name(name), released.output_directory)
    monkeypatch.chdir(released.output_directory)
    replace_in_file(Path("README.md"), "# Tiny", "# My words")
    Path(".gitattributes").write_text("*.gguf filter=lfs diff=lfs merge=lfs -text\n")
    commands = re.findall(r"(?m)^samebits (.*)", Path("README.md").read_text())
    with serve_loopback_hub(tmp_path / "hf") as hub:
        hub.publish("acme/tiny", released.output_directory)
        assert [run_samebits(*shlex.split(command, comments=True)).exit_code for command in commands] == [0, 0, 0, 0]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_section_is_updated_and_user_text_is_preserved(run_release, line_ending):
    run_release()
    CARD_PATH.write_text(CARD_PATH.read_text().replace("# test", "# Mine") + "Thanks.\n", newline=line_ending)
    run_release("renamed.txt")
    text = CARD_PATH.read_text()
    assert [part in text for part in ("# Mine", "Thanks.", "renamed.txt", "copy.txt")] == [True] * 3 + [False]
    assert CARD_PATH.read_bytes() == text.replace("\n", line_ending).encode()
    assert list(OUTPUT_DIRECTORY.glob("README.md*")) == [CARD_PATH]


def test_edited_section_is_backed_up(run_release):
    run_release()
    replace_in_file(CARD_PATH, "## Files", "## Files, all mine")
    outcome = run_release()
    (backup_path,) = OUTPUT_DIRECTORY.glob("README.md.changed-*")
    assert ("all mine" in backup_path.read_text(), "all mine" in CARD_PATH.read_text()) == (True, False)
    assert backup_path.name in get_notes(outcome)["release.extra_files"]


def test_card_with_duplicate_marker_is_unchanged(run_release):
    run_release()
    CARD_PATH.write_text(user_text := f"<!-- samebits card -->\nMine.\n{CARD_PATH.read_text()}")
    assert ("README.md" in run_release().stderr, CARD_PATH.read_text()) == (True, user_text)


def test_user_card_gets_section_only_between_markers(run_release):
    OUTPUT_DIRECTORY.mkdir(parents=True)
    CARD_PATH.write_text("Mine.\n")
    markers = re.findall("<!--.*?-->", run_release().stderr)
    assert CARD_PATH.read_text() == "Mine.\n"
    CARD_PATH.write_text("\n".join(["Mine.", *markers, "More."]))
    run_release()
    assert re.fullmatch(r"Mine\..*copy\.txt.*More\.", CARD_PATH.read_text(), re.DOTALL)


def test_report_can_overwrite_card(run_release):
    for _ in range(2):
        run_release("copy.txt", "--markdown", CARD_PATH)
        assert "**Result:**" in CARD_PATH.read_text()


def test_rebuild_updates_card(run_release):
    run_release()
    replace_in_file(Path("home/recipe.toml"), "copy.txt", "renamed.txt")
    assert run_samebits("reproduce", "home", "--out", OUTPUT_DIRECTORY).exit_code == 1
    assert "renamed.txt" in CARD_PATH.read_text()


def test_reports_extra_and_dropped_files(run_release):
    assert "note.txt" in get_notes(run_release())["release.local_input"]
    shutil.copy("home/note.txt", OUTPUT_DIRECTORY)
    for name in (".env", "key.pem", ".gitattributes"):
        (OUTPUT_DIRECTORY / name).write_text("mine")
    messages = get_notes(run_release("renamed.txt"))
    assert messages["release.extra_files"].startswith(".env, key.pem:")
    assert (messages["release.dropped_files"].startswith("copy.txt:"), "release.local_input" in messages) == (
        True,
        False,
    )
    assert not (OUTPUT_DIRECTORY / "copy.txt").exists()


def test_release_beside_recipe_removes_dropped_file_and_writes_no_card(run_release):
    run_release("copy.txt", "--out", "home")
    # Earlier versions listed only SHA256SUMS in this directory's write log.
    Path("home/.samebits-wrote.json").write_text(json.dumps({"SHA256SUMS": [compute_sha256("home/SHA256SUMS")]}))
    run_release("renamed.txt", "--out", "home")
    assert {path.name for path in Path("home").glob("[!.]*")} == {
        *("recipe.toml", "note.txt", "manifest.json", "SHA256SUMS", "renamed.txt")
    }
