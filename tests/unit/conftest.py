"""The unit tier runs with an empty cache, and fails any test that needs the toolchain."""

import pytest

from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.provider import Toolchain


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SAMEBITS_CACHE", str(root))
    monkeypatch.setattr(Toolchain, "provide", lambda *_: pytest.fail("a unit test must not use the toolchain"))
    return Cache(root)


@pytest.fixture(scope="session")
def toolchain():
    pytest.fail("a unit test must not use the toolchain")


@pytest.fixture(scope="session")
def released_once():
    pytest.fail("a unit test must not build a release")
