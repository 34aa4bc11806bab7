import shutil
import sys

import pytest

from tests.support.caches import (
    BUILD,
    ENVIRONMENT,
    A,
    B,
    C,
    D,
    create_stale_cache,
    list_files,
    run_prune,
    set_age,
    write_file,
)
from tests.support.cli import run_samebits


@pytest.fixture
def stale_cache(tmp_path, monkeypatch):
    return create_stale_cache(tmp_path, monkeypatch)


def test_reports_size_per_category(stale_cache):
    sizes = run_samebits("cache", "--json").json["bytes"]
    entries = [(stale_cache / f"store/steps/{key}.json").stat().st_size for key in (A, B)]
    directory_bytes = sum(path.stat().st_size for path in (stale_cache / "unfinished").rglob("*") if path.is_dir())
    assert (sizes["downloads"], sizes["results"]) == (1000, 1000 + entries[0])
    assert sizes["training"] == 3000 + entries[1] + directory_bytes
    assert "1.0 kB" in run_samebits("cache").stdout


def test_keeps_downloads_and_training_by_default(stale_cache):
    assert run_prune(stale_cache) == {
        f"{BUILD}/bin/tool",
        f"{ENVIRONMENT}/x.py",
        f"store/steps/{A}.json",
        f"store/files/{A}",
        f"scratch/{A[:16]}/left",
    }
    assert run_prune(stale_cache, "--also", "downloads") == {f"inputs/{A}"}
    run_prune(stale_cache, "--also", "training")
    assert list_files(stale_cache) == set()


def test_keeps_recently_used_result_and_its_files(stale_cache):
    set_age(
        stale_cache / f"store/steps/{A}.json",
        stale_cache / BUILD,
        stale_cache / f"unfinished/{A}/unfinished/x",
        days=29,
    )
    assert run_prune(stale_cache, "--also", "training") == {
        f"{ENVIRONMENT}/x.py",
        f"store/steps/{B}.json",
        f"store/files/{B}",
        f"scratch/{A[:16]}/left",
    }
    assert f"store/files/{C}" in run_prune(stale_cache, "--older-than", "28")


def test_dry_run_matches_prune_and_removes_nothing(stale_cache):
    dry_run_output = run_samebits("cache", "prune", "--dry-run", "--json").json
    assert run_prune(stale_cache, "--dry-run") == set()
    assert run_samebits("cache", "prune", "--json").json == dry_run_output


def test_show_rejects_prune_option(stale_cache):
    assert run_samebits("cache", "--older-than", "3").exit_code == 2


def test_keeps_unrelated_files(stale_cache, tmp_path):
    user_files = ["llama.cpp/src/llama.cpp", "inputs/notes.txt", "scratch/draft/a.txt", "environments/prod/x"]
    for name in user_files:
        write_file(stale_cache, name)
    write_file(tmp_path, "elsewhere/file")
    (stale_cache / BUILD / "link").symlink_to(tmp_path / "elsewhere")
    (stale_cache / f"inputs/{D}").symlink_to(tmp_path / "elsewhere")
    assert run_samebits("cache", "prune", "--older-than", 0, "--also", "downloads", "--also", "training").exit_code == 0
    assert list_files(stale_cache) == set(user_files)
    assert (tmp_path / "elsewhere/file").exists()


def test_keeps_symlinked_directory(stale_cache, tmp_path):
    (stale_cache / "environments").rename(tmp_path / "shared")
    (stale_cache / "environments").symlink_to(tmp_path / "shared")
    run_prune(stale_cache)
    assert (stale_cache / ENVIRONMENT / "x.py").exists()


def test_interrupted_prune_leaves_no_partial_toolchain(stale_cache, monkeypatch):
    shutil.rmtree(stale_cache / "scratch")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda path: sys.exit(9))
        assert run_samebits("cache", "prune").exit_code == 9
    assert not (stale_cache / BUILD).exists()
    run_prune(stale_cache)
    assert list((stale_cache / "llama.cpp").iterdir()) == []
