import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.provider import Toolchain
from tests.support.cli import run_samebits
from tests.support.local_ray import release_on_two_workers
from tests.support.recipes import write_tiny_recipe

pytest_plugins = ["tests.support.engine_fixtures", "tests.support.training_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

USER_CACHE_ROOT = Cache.from_environment().root


def pytest_configure(config):
    """Give each pytest-xdist worker its own cores, since llama.cpp's and torch's threads spin while they wait."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        worker_index = int(worker["workerid"].removeprefix("gw")) % worker["workercount"]
        os.sched_setaffinity(0, cores[worker_index :: worker["workercount"]] or cores)


def make_cache(root):
    """Create a cache with an empty store. It links to the user's toolchain and downloads, which are slow to build."""
    root.mkdir()
    for name in ("environments", "inputs", "llama.cpp", "locks"):
        (USER_CACHE_ROOT / name).mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(USER_CACHE_ROOT / name)
    return root


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    with Cache(USER_CACHE_ROOT).create_scratch_directory() as directory:
        monkeypatch.setenv("SAMEBITS_CACHE", str(make_cache(directory / "cache")))
        yield Cache(directory / "cache")


@pytest.fixture(scope="session")
def session_scratch():
    """A directory for caches. Files enter a cache by rename, so it is on the file system of the user's cache."""
    with Cache(USER_CACHE_ROOT).create_scratch_directory() as directory:
        yield directory


@pytest.fixture(scope="session")
def toolchain():
    return Toolchain(Cache(USER_CACHE_ROOT))


@dataclass
class Release:
    recipe: Path
    output_directory: Path
    cache: Path

    @property
    def manifest(self):
        """The published manifest, beside the recipe. `output_directory` has a copy."""
        return self.recipe.with_name("manifest.json")


@pytest.fixture(scope="session")
def released_once(tmp_path_factory, session_scratch):
    """The tiny release. All tests share it, so it is read-only."""
    directory = tmp_path_factory.mktemp("released")
    release = Release(write_tiny_recipe(directory / "home"), directory / "out", make_cache(session_scratch / "tiny"))
    result = run_samebits(
        "release", release.recipe, "--out", release.output_directory, env={"SAMEBITS_CACHE": release.cache}
    )
    assert result.exit_code == 0, result.stderr
    return release


@pytest.fixture(scope="session")
def local_run(tmp_path_factory, session_scratch):
    """A release trained on Ray: its directory, its output, and the environment that selects its cache."""
    return release_on_two_workers(tmp_path_factory.mktemp("local"), make_cache(session_scratch / "local-ray"))


@pytest.fixture
def released(released_once, tmp_path, cache):
    """A writable copy of the tiny release and its cached steps."""
    shutil.copytree(released_once.recipe.parent, tmp_path / "home")
    shutil.copytree(released_once.output_directory, tmp_path / "out")
    shutil.copytree(released_once.cache / "store", cache.root / "store")
    return Release(tmp_path / "home" / "recipe.toml", tmp_path / "out", cache.root)
