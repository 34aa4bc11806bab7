"""`cache prune` with other processes, a full disk and real rebuilds."""

import os
import shlex
import subprocess
import sys

import pytest

from samebits._pinned.toolchain.provider import Toolchain
from tests.support.caches import BUILD, create_stale_cache, list_files, run_prune, set_age
from tests.support.cli import ROOT, run_samebits, start_samebits, wait_for_result
from tests.support.models import compute_sha256
from tests.support.prerequisites import require_program


@pytest.fixture
def stale_cache(tmp_path, monkeypatch):
    return create_stale_cache(tmp_path, monkeypatch)


def test_prune_fails_while_cache_is_in_use(stale_cache):
    toolchain, files_before = Toolchain.select(None), list_files(stale_cache)
    outcome = wait_for_result(start_samebits("cache", "prune"))
    assert (outcome.exit_code, str(stale_cache) in outcome.stderr, list_files(stale_cache)) == (3, True, files_before)
    del toolchain
    assert run_prune(stale_cache)


def test_prunes_on_full_disk(stale_cache, tmp_path):
    (mount_point := tmp_path / "small").mkdir()
    script = f"""
        mount -t tmpfs -o size=1m tmpfs "$SAMEBITS_CACHE" && cp -a {shlex.quote(str(stale_cache))}/. "$SAMEBITS_CACHE"
        cat /dev/zero > "$SAMEBITS_CACHE/{BUILD}/bin/tool"
        {shlex.quote(sys.executable)} -m samebits cache prune && echo room > "$SAMEBITS_CACHE/new"
    """
    result = subprocess.run(
        [require_program("unshare"), "-Urm", "sh", "-c", script],
        env=os.environ | {"SAMEBITS_CACHE": str(mount_point)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "No space left" in result.stderr) == (0, True), result.stderr


def test_rebuild_marks_unread_input_as_used(released, tmp_path):
    (inputs := released.cache / "inputs").unlink()
    inputs.mkdir()
    model = released.recipe.with_name("source.gguf")
    set_age(model.rename(inputs / compute_sha256(model)), days=40)
    assert wait_for_result(start_samebits("reproduce", released.recipe, "--out", tmp_path / "again")).exit_code == 0
    assert run_prune(inputs, "--also", "downloads") == set()


def test_rebuild_marks_used_entries_and_restores_pruned_ones(released, tmp_path):
    rebuild, store = ["reproduce", released.recipe, "--out", tmp_path / "again"], released.cache / "store"
    set_age(*store.rglob("*"), days=40)
    assert wait_for_result(start_samebits(*rebuild)).exit_code == 0
    # A rebuild skips the load checks of a new release, so only their results are unused.
    assert run_samebits("cache", "prune").exit_code == 0
    plan = run_samebits("reproduce", released.recipe, "--plan", "--json").json["plan"]
    assert {entry["action"] for entry in plan} == {"stored"}
    assert run_prune(store) == set()
    assert run_prune(store, "--older-than", "0")
    assert list_files(store) == set()
    assert run_samebits(*rebuild).exit_code == 0
