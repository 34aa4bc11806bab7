import hashlib
import tarfile
import zipfile

import pytest
from pydantic import ValidationError

from samebits._pinned.common.errors import (
    DigestMismatchError,
    OfflineError,
    SamebitsError,
    Unavailable,
    UnsafePathError,
)
from samebits._pinned.fetch.hub import fetch_snapshot
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.fetch.retry import HttpStatusError
from samebits._pinned.runtime.cache import Cache
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256
from tests.support.web import serve_directory

CONTENT = b"pinned bytes\r\n"
DIGEST = hashlib.sha256(CONTENT).hexdigest()
FILES = {"data/text one.txt": DIGEST}


@pytest.fixture
def empty_cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def site(tmp_path):
    (directory := tmp_path / "site" / "data").mkdir(parents=True)
    (directory / "text one.txt").write_bytes(CONTENT)
    return directory.parent


def fetch_content(source, cache):
    return source.fetch("data/text one.txt", cache).read_bytes()


def test_url_is_cached_and_refetched_if_damaged(site, empty_cache):
    with serve_directory(site) as address:
        source = Input(url=f"{address}/", files=FILES)
        (path := source.fetch("data/text one.txt", empty_cache)).chmod(0o644)
        path.write_bytes(b"damaged")
        assert fetch_content(source, empty_cache) == CONTENT
    assert fetch_content(source, Cache(empty_cache.root, offline=True)) == CONTENT


def test_wrong_digest_is_rejected_and_not_cached(site, empty_cache):
    (site / "data/text one.txt").write_bytes(b"replaced")
    with serve_directory(site) as address, pytest.raises(DigestMismatchError) as raised:
        fetch_content(Input(url=f"{address}/data/text%20one.txt", files=FILES), empty_cache)
    assert all(
        text in str(raised.value) for text in ("text one.txt", DIGEST, compute_sha256(site / "data/text one.txt"))
    )
    assert not list(empty_cache.root.glob("inputs/*"))


def test_unreachable_url_is_unavailable(site, empty_cache):
    with serve_directory(site) as address, pytest.raises(HttpStatusError) as raised:
        fetch_content(Input(url=f"{address}/absent", files=FILES), empty_cache)
    assert (raised.value.status_code, raised.value.exit_code) == (404, 3)
    with pytest.raises(Unavailable, match=address):
        fetch_content(Input(url=f"{address}/", files=FILES), empty_cache)
    with pytest.raises(OfflineError):
        fetch_content(Input(url=f"{address}/", files=FILES), Cache(empty_cache.root, offline=True))


@pytest.mark.parametrize("archive", ["corpus-1.0.tar.gz", "corpus-1.0-cp27-none-win32.whl"])
def test_extracts_member_from_configured_index(site, empty_cache, monkeypatch, archive):
    (page := site / "simple" / "corpus").mkdir(parents=True)
    (page / "index.html").write_text(f'<a href="{archive}">{archive}</a>')
    if archive.endswith(".gz"):
        with tarfile.open(page / archive, "w:gz") as archive_file:
            archive_file.add(site / "data", "corpus-1.0/data")
    else:
        with zipfile.ZipFile(page / archive, "w") as archive_file:
            archive_file.writestr("corpus-1.0/data/text one.txt", CONTENT)
    pypi = {"package": "corpus", "archive": archive, "sha256": compute_sha256(page / archive), "folder": "corpus-1.0"}
    with serve_directory(site) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"{address}/simple")
        with pytest.raises(DigestMismatchError, match=archive):
            fetch_content(Input(pypi=pypi | {"sha256": DIGEST}, files=FILES), empty_cache)
        with pytest.raises(SamebitsError, match="other/data"):
            fetch_content(Input(pypi=pypi | {"folder": "other"}, files=FILES), empty_cache)
        assert fetch_content(Input(pypi=pypi, files=FILES), empty_cache) == CONTENT


@pytest.mark.parametrize("repository", ["acme/model", "datasets/acme/corpus"])
def test_fetches_hub_models_and_datasets(site, empty_cache, tmp_path, repository):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish(repository, site)
        commit = fetch_snapshot(HubAddress.parse(address)).commit
        with pytest.raises(DigestMismatchError):
            fetch_content(Input(hub=repository, revision=commit, files=dict.fromkeys(FILES, "0" * 64)), empty_cache)
        with pytest.raises(Unavailable, match="acme/absent"):
            fetch_content(Input(hub="acme/absent", revision=commit, files=FILES), empty_cache)
        assert fetch_content(Input(hub=repository, revision=commit, files=FILES), empty_cache) == CONTENT


def test_rejects_symlink_outside_recipe_directory(site, tmp_path):
    (recipe_directory := tmp_path / "home").mkdir()
    (recipe_directory / "data").symlink_to(site / "data")
    with pytest.raises(UnsafePathError):
        Input(path=".", files=FILES).find_local_files(recipe_directory)


@pytest.mark.parametrize(
    ("source", "location"),
    [
        ({"url": "https://me:secret@example.org/"}, ("url",)),
        ({"url": "https://example.org/a?X-Amz-Signature=1"}, ("url",)),
        ({"url": "file:///etc/"}, ("url",)),
        ({"path": "/home/me"}, ("path",)),
        ({"path": "../models"}, ("path",)),
        ({"hub": "a/b"}, ()),
        ({}, ()),
    ],
)
def test_rejects_unpublishable_or_unpinned_source(source, location):
    with pytest.raises(ValidationError) as raised:
        Input(**source, files=FILES)
    assert [error["loc"] for error in raised.value.errors()] == [location]
