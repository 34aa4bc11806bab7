"""A manifest cannot reach files outside its release. Snapshots in the Hub cache still verify."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import samebits
from samebits._pinned.common.errors import UnsafePathError
from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256


@pytest.fixture
def directory(tmp_path):
    (subdirectory := tmp_path / "release" / "sub").mkdir(parents=True)
    for path in (subdirectory / "data.bin", tmp_path / "outside.bin"):
        path.write_text("the same bytes")
    assert run_samebits("manifest", subdirectory.parent, "-o", subdirectory.parent / "manifest.json").exit_code == 0
    return subdirectory.parent


@pytest.fixture
def snapshot(directory, tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        hub.publish("acme/model", directory)
        hf_hub_download("acme/model", "sub/data.bin")
        return Path(hf_hub_download("acme/model", "manifest.json")).parent


def replace_symlink(path, target):
    path.unlink()
    path.symlink_to(target)


@pytest.mark.parametrize(
    "name", ["../outside.bin", "sub/../../outside.bin", "{tmp}/outside.bin", "..\\outside.bin", "C:x", "a\0b", ""]
)
def test_rejects_path_traversal(directory, tmp_path, name):
    name = name.format(tmp=tmp_path)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["files"] = {name: manifest["files"]["sub/data.bin"]}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    (directory / "SHA256SUMS").write_text(f"{compute_sha256(tmp_path / 'outside.bin')}  {name or '.'}\n")
    for manifest_name in ("manifest.json", "SHA256SUMS"):
        outcome = run_samebits("verify", directory / manifest_name)
        assert (outcome.exit_code, repr(name or ".") in outcome.stderr or repr(name) in outcome.stderr) == (2, True)


@pytest.mark.parametrize("link", ["sub/data.bin", "sub", "manifest.json"])
def test_rejects_symlink_outside_the_release(directory, tmp_path, link):
    (directory / link).symlink_to((directory / link).rename(tmp_path / "moved"))
    with pytest.raises(UnsafePathError):
        samebits.verify(directory)


def test_symlink_loop_is_unchecked(directory):
    replace_symlink(directory / "sub" / "data.bin", "data.bin")
    assert run_samebits("verify", directory, "--json").get_codes("unchecked") == {("sub/data.bin", FileCode.PRESENCE)}


def test_hub_cache_snapshot_verifies(snapshot):
    assert (snapshot / "sub" / "data.bin").is_symlink()
    assert run_samebits("verify", snapshot).exit_code == 0


def test_snapshot_with_shared_blobs_verifies(snapshot):
    blob = (snapshot / "sub" / "data.bin").resolve()
    (shared := snapshot.parents[2] / "blobs" / "ab").mkdir(parents=True)
    blob.rename(shared / "abcd")
    blob.symlink_to("../../blobs/ab/abcd")
    assert run_samebits("verify", snapshot).exit_code == 0


def test_rejects_snapshot_symlink_outside_blobs(snapshot, tmp_path):
    replace_symlink(snapshot / "sub" / "data.bin", shutil.copy(tmp_path / "outside.bin", snapshot.parents[2]))
    assert run_samebits("verify", snapshot).exit_code == 2


def test_snapshot_exception_applies_only_to_a_hub_cache(snapshot, tmp_path):
    backups = snapshot.parents[1].rename(tmp_path / "backups")
    assert run_samebits("verify", backups / "snapshots" / snapshot.name).exit_code == 2
