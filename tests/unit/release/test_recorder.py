"""`manifest` loses no earlier record, and no directory listing omits an entry silently."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def read_file_names(manifest_path):
    return set(json.loads(manifest_path.read_bytes())["files"])


@pytest.fixture
def model_directory(tmp_path):
    return write_files(tmp_path / "run1/model", {"config.json": "{}", "v1/weights.bin": "first"})


@pytest.fixture
def manifest_path(model_directory, tmp_path):
    assert run_samebits("manifest", model_directory, "-o", tmp_path / "files.json").exit_code == 0
    return tmp_path / "files.json"


@pytest.mark.parametrize("other_name", ["run1/other", "run2/model"])
def test_record_of_another_directory_is_not_overwritten(manifest_path, tmp_path, other_name):
    other_directory = write_files(tmp_path / other_name, {"config.json": "{}", "v1/weights.bin": "other"})
    original = manifest_path.read_bytes()
    assert run_samebits("manifest", other_directory, "-o", manifest_path).exit_code == 2
    assert manifest_path.read_bytes() == original


def test_record_of_another_repository_is_not_overwritten(model_directory, tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        addresses = [hub.publish(name, model_directory) for name in ("acme/model", "acme/model", "b/model")]
        exit_codes = [run_samebits("manifest", address, "-o", tmp_path / "m.json").exit_code for address in addresses]
    assert exit_codes == [0, 0, 2]


def test_record_with_added_claims_is_not_overwritten(model_directory, manifest_path):
    edited = json.dumps(json.loads(manifest_path.read_bytes()) | {"scope_tags": {"use": "research"}})
    manifest_path.write_text(edited)
    assert run_samebits("manifest", model_directory, "-o", manifest_path).exit_code == 2
    assert manifest_path.read_text() == edited


def test_same_directory_is_recorded_again_after_every_file_changed(model_directory, manifest_path, tmp_path):
    shutil.rmtree(model_directory)
    write_files(model_directory, {"new.bin": "second"})
    assert run_samebits("manifest", model_directory, "-o", manifest_path).exit_code == 0
    assert read_file_names(manifest_path) == {"new.bin"}
    assert not list(tmp_path.glob("*.bak"))


def test_record_of_unknown_origin_is_backed_up_or_rejected(model_directory, manifest_path, tmp_path):
    original = manifest_path.read_bytes()
    copied_path = Path(shutil.copy(manifest_path, tmp_path / "copied.json"))
    assert run_samebits("manifest", model_directory / "v1", "-o", copied_path).exit_code == 2
    write_files(model_directory, {"v1/weights.bin": "second"})
    assert run_samebits("manifest", model_directory, "-o", copied_path).exit_code == 0
    assert [path.read_bytes() for path in tmp_path.glob("copied.json.*.bak")] == [original]
    assert run_samebits("verify", copied_path, "--files", model_directory).exit_code == 0


def test_symlinked_directory_is_recorded_and_a_cycle_terminates(model_directory):
    (model_directory / "latest").symlink_to("v1")
    (model_directory / "v1/parent").symlink_to("..")
    manifest_path = model_directory / "v1/files.json"
    for _ in range(2):
        assert run_samebits("manifest", model_directory, "-o", manifest_path).exit_code == 0
        assert read_file_names(manifest_path) == {"config.json", "v1/weights.bin", "latest/weights.bin"}
    assert run_samebits("verify", manifest_path, "--files", model_directory).exit_code == 0


def test_exponential_symlink_tree_is_rejected(tmp_path):
    root = write_files(tmp_path / "root", {"40/weights.bin": "first"})
    for level in range(40):
        (root / str(level)).mkdir()
        for name in "ab":
            (root / str(level) / name).symlink_to(f"../{level + 1}")
    assert run_samebits("manifest", root, "-o", tmp_path / "files.json").exit_code == 2


def test_skipped_entries_are_named(model_directory, tmp_path):
    write_files(model_directory, {".hidden/adapter.bin": "third"})
    os.mkfifo(model_directory / "pipe")
    outcome = run_samebits("manifest", model_directory, "-o", tmp_path / "files.json")
    assert (outcome.exit_code, ".hidden/adapter.bin" in outcome.stderr, "pipe" in outcome.stderr) == (0, True, True)
