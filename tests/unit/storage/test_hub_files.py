"""Hub files and directories, read from a loopback Hub and its CDN."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch import retry
from samebits._pinned.fetch.hub import download_file
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._verify.storage.locations import get_local_path, open_file, open_location, split_location
from tests.support.hub import ALWAYS, serve_loopback_hub
from tests.support.models import compute_sha256

CONTENT = random.Random(0).randbytes(3_000_000)
FILE = "hf://acme/model/deep/a b.gguf"


@pytest.fixture
def hub(tmp_path):
    (directory := tmp_path / "files" / "deep").mkdir(parents=True)
    (directory / "a b.gguf").write_bytes(CONTENT)
    (directory / "notes.txt").write_text("small")
    (directory / ".hidden").write_text("")
    with serve_loopback_hub(tmp_path / "hf") as hub:
        hub.publish("acme/model", directory.parent)
        yield hub


@pytest.fixture
def sleep_durations(monkeypatch):
    monkeypatch.setattr(retry, "sleep", (durations := []).append)
    return durations


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf://a/b", ("a/b", "model", None, "")),
        (str(Path("hf://a/b@v1/c/")), ("a/b", "model", "v1", "c")),
        ("hf://datasets/a/b@refs/pr/3/c d", ("a/b", "dataset", "refs/pr/3", "c d")),
        ("hf://a/b@feature%2Fx/c", ("a/b", "model", "feature/x", "c")),
        ("https://huggingface.co/a/b/", ("a/b", "model", None, "")),
        ("https://huggingface.co/a/b/resolve/main/c%20d?download=true", ("a/b", "model", "main", "c d")),
        ("HF://models/a/b/c@1", ("a/b", "model", None, "c@1")),
        ("hf://datasets/a/b@refs/convert/parquet/c", ("a/b", "dataset", "refs/convert/parquet", "c")),
        ("http://www.huggingface.co/datasets/a/b/tree/refs%2Fpr%2F3", ("a/b", "dataset", "refs/pr/3", "")),
        ("https://hf.co/a/b/blob/v1/c%2Fd#L1", ("a/b", "model", "v1", "c/d")),
    ],
)
def test_parses_hub_addresses_and_urls(text, parts):
    assert HubAddress.parse(text) == HubAddress(*parts) == HubAddress.parse(str(HubAddress(*parts)))


@pytest.mark.parametrize("text", ["hf://gpt2", "hf://../..", "hf://a/b@..", "hf://a/b@"])
def test_rejects_malformed_address(text):
    with pytest.raises(SamebitsError, match=re.escape(text)):
        open_location(text)


@pytest.mark.parametrize(
    "text", ["hf://spaces/a/b", "hf://buckets/a/b/c", "hf://kernels/a/b", "https://huggingface.co/papers/2502.02737"]
)
def test_other_repository_types_are_not_parsed_as_models(text):
    with pytest.raises(SamebitsError) as raised:
        HubAddress.parse(text)
    assert raised.value.exit_code == 2


def test_listing_reads_every_tree_page(hub):
    hub.faults.max_siblings, hub.faults.page_size = 1, 1
    assert open_location("hf://acme/model").list_visible_names() == ["deep/a b.gguf", "deep/notes.txt"]
    assert len(hub.get_requests("tree")) == 4


@pytest.mark.parametrize("status", [403, 404, 501])
def test_listing_falls_back_to_siblings_without_a_tree_api(hub, monkeypatch, status):
    monkeypatch.setattr(progress, "log_info", (messages := []).append)
    hub.faults.tree_status = status
    assert open_location("hf://acme/model").list_visible_names() == ["deep/a b.gguf", "deep/notes.txt"]
    assert len(hub.get_requests("tree")) == 1
    assert len(messages) == 1


@pytest.mark.parametrize("faults", [{"later_page_status": 404}, {"tree_status": 503}, {"page_size": 0}])
def test_incomplete_tree_listing_is_an_error(hub, sleep_durations, faults):
    vars(hub.faults).update({"page_size": 1} | faults)
    with pytest.raises(Unavailable):
        open_location("hf://acme/model")


def test_range_is_not_sent_to_resolve(hub, sleep_durations):
    with open_file(FILE) as source:
        for offset in (2_000_000, 5, 1_000_000):
            assert source.read(offset, 10) == CONTENT[offset : offset + 10]
    assert [request.range for request in hub.get_requests("resolve")] == [None]
    assert not sleep_durations


def test_mirror_without_head_is_resolved_for_each_range(hub, sleep_durations):
    hub.faults.head_status = 405
    with open_file(FILE) as source:
        for offset in (2_000_000, 5):
            assert source.read(offset, 10) == CONTENT[offset : offset + 10]
    assert not sleep_durations


def test_mirror_without_redirects_sends_only_the_requested_ranges(hub):
    hub.faults.no_redirects = True
    with open_file(FILE) as source:
        hub.reset_counts()
        for offset in (2_000_000, 5):
            assert source.read(offset, 10) == CONTENT[offset : offset + 10]
    assert hub.bytes_sent == 20


@pytest.mark.parametrize("use_hub_cache", [False, True])
def test_download_retries_server_errors(hub, sleep_durations, tmp_path, use_hub_cache):
    hub.faults.cdn_503 = 2
    path = download_file(HubAddress.parse(FILE), None if use_hub_cache else tmp_path / "output")
    assert (path.read_bytes(), len(sleep_durations)) == (CONTENT, 2)


@pytest.mark.parametrize("use_hub_cache", [False, True])
def test_download_accepts_very_large_timeout_settings(hub, tmp_path, use_hub_cache):
    # The fixture restores them.
    constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = 1_500_000_000
    path = download_file(HubAddress.parse(FILE), None if use_hub_cache else tmp_path / "output")
    assert path.read_bytes() == CONTENT


def test_download_resumes_after_a_dropped_connection(hub, sleep_durations, tmp_path):
    hub.faults.drop = 1
    assert download_file(HubAddress.parse(FILE), tmp_path / "output").read_bytes() == CONTENT
    assert [request.range for request in hub.get_requests("cdn")] == [None, "bytes=1500000-"]


def test_many_reads_cost_one_api_call_one_redirect_and_only_their_bytes(hub):
    offsets = random.Random(1).sample(range(len(CONTENT) - 100), 40)
    with open_file(FILE) as source, ThreadPoolExecutor(4) as threads:
        hub.bytes_sent = 0
        assert source.read(0, 100) == CONTENT[:100]
        parts = list(threads.map(lambda offset: source.read(offset, 100), offsets))
    assert parts == [CONTENT[offset : offset + 100] for offset in offsets]
    assert [len(hub.get_requests(server)) for server in ("api", "resolve", "cdn")] == [1, 1, 41]
    assert hub.bytes_sent == 4100


def test_file_prefix_is_fetched_once(hub):
    with open_file(FILE) as source:
        for offset, length in [(0, 100), (100, 100), (0, 50), (150, 100), (0, 200)]:
            assert source.read(offset, length) == CONTENT[offset : offset + length]
    assert [request.range for request in hub.get_requests("cdn")] == ["bytes=0-99", "bytes=100-199", "bytes=200-249"]


def test_chunks_are_one_request(hub):
    with open_file(FILE) as source:
        assert b"".join(source.iter_chunks(5, 2_900_000)) == CONTENT[5:2_900_000]
    assert [request.range for request in hub.get_requests("cdn")] == ["bytes=5-2899999"]


@pytest.mark.parametrize("repo", ["acme/model", "datasets/acme/text"])
def test_directory_lists_and_opens_its_files(hub, tmp_path, repo):
    address = hub.publish(repo, tmp_path / "files")
    assert open_location(address).list_visible_names() == ["deep/a b.gguf", "deep/notes.txt"]
    directory, name = split_location(f"{address}/deep/notes.txt")
    assert str(directory) == f"{address}@{hub.commit}/deep"
    assert directory.open(name).read_all(5) == b"small"
    assert directory.open("absent") is None
    assert directory.open("../deep/notes.txt") is None


def test_moving_branch_is_read_at_one_commit(hub, tmp_path):
    with open_file(FILE):
        (tmp_path / "newer").write_text("newer")
        hub.publish("acme/model", {"deep/notes.txt": tmp_path / "newer"})
        assert open_file("hf://acme/model/deep/notes.txt").read_all(5) == b"small"
    assert len(hub.get_requests("api")) == 1
    assert open_file("hf://acme/model/deep/notes.txt").read_all(5) == b"newer"


def test_429_is_retried_after_the_requested_delay(hub, sleep_durations):
    hub.faults.hub_429, hub.faults.cdn_429, hub.faults.retry_after_seconds = 2, 1, 55
    assert open_file(FILE).read(7, 9) == CONTENT[7:16]
    assert sleep_durations == [56, 56, 55]


def test_excessive_retry_after_is_unavailable(hub, sleep_durations):
    hub.faults.cdn_429, hub.faults.retry_after_seconds = 1, 7200
    with pytest.raises(Unavailable, match=r"429 .*7200"):
        open_file(FILE).read(7, 9)
    assert not sleep_durations


def test_dropped_connection_resumes_at_its_offset(hub, sleep_durations):
    hub.faults.drop = 9
    assert b"".join(open_file(FILE).iter_chunks(0, len(CONTENT))) == CONTENT
    assert [request.range for request in hub.get_requests("cdn")][:2] == ["bytes=0-2999999", "bytes=1500000-2999999"]


@pytest.mark.parametrize("fault", ["expire", "wrong_range", "ignore_range", "drop"])
def test_transient_fault_costs_one_request_each(hub, sleep_durations, fault):
    with open_file(FILE) as source:
        source.read(0, 1)
        setattr(hub.faults, fault, 2)
        assert source.read(2_000_000, 50) == CONTENT[2_000_000:2_000_050]
    assert len(hub.get_requests("cdn")) == 4


@pytest.mark.parametrize("fault", ["hub_429", "cdn_429", "expire", "wrong_range", "drop"])
def test_persistent_fault_is_unavailable(hub, sleep_durations, fault):
    setattr(hub.faults, fault, ALWAYS)
    with pytest.raises(Unavailable, match=r"a b\.gguf|acme/model") as raised:
        open_file(FILE).read(10, 10)
    assert "signature" not in str(raised.value)


def test_server_that_always_ignores_range_is_read_once_from_the_start(hub, sleep_durations):
    hub.faults.ignore_range = ALWAYS
    with open_file(FILE) as source:
        assert b"".join(source.iter_chunks(1000, len(CONTENT))) == CONTENT[1000:]
        for start in (1000, 2_000_000, 5000):
            assert b"".join(source.iter_chunks(start, start + 999)) == CONTENT[start : start + 999]
        for offset in (2_500_000, 17, 2_999_990, 1_000_000, 0):
            assert source.read(offset, 10) == CONTENT[offset : offset + 10]
    assert len(hub.get_requests("cdn")) == 1 + (1 + 3) + 1


def test_rejects_file_with_other_size_than_listed(hub):
    source = open_file(FILE)
    source.read(0, 1)
    hub.blobs = {key: blob._replace(size=999) for key, blob in hub.blobs.items()}
    with pytest.raises(Unavailable, match=r"3,000,000 .* 999"):
        source.read(5, 1)


def test_token_goes_to_the_hub_and_not_to_its_cdn(hub, monkeypatch):
    hub.token = "hf_madeup"
    with pytest.raises(Unavailable, match="HF_TOKEN"):
        open_location(FILE)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.faults.bare_listing = hub.faults.no_linked_headers = True
    assert open_file(FILE).read(1, 2) == CONTENT[1:3]
    assert [(request.method, request.authorization) for request in hub.get_requests("cdn")] == [
        ("HEAD", None),
        ("GET", None),
    ]


def test_malformed_token_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_madeup\u2026")
    with pytest.raises(SamebitsError, match="token") as raised:
        open_location(FILE)
    assert "madeup" not in str(raised.value)


def test_hub_digest_never_comes_from_an_etag(hub, tmp_path):
    expected_sha256 = compute_sha256(tmp_path / "files" / "deep" / "a b.gguf")
    assert open_file(FILE).hub_sha256 == expected_sha256
    hub.faults.bare_listing = True
    assert open_file(FILE).hub_sha256 == expected_sha256
    hub.faults.no_linked_headers = True
    source = open_file(FILE)
    assert (source.size, source.hub_sha256) == (len(CONTENT), None)


def test_reads_file_from_hub_cache(hub):
    path = Path(hf_hub_download("acme/model", "deep/a b.gguf"))
    hub.reset_counts()
    with open_file(FILE) as source:
        assert (source.remote, source.read(9, 9)) == (False, CONTENT[9:18])
    assert get_local_path(FILE) == path
    assert not hub.get_requests("resolve")


def test_local_path_downloads_into_hub_cache(hub):
    path = get_local_path(Path(FILE))
    assert (path.name, path.read_bytes()) == ("a b.gguf", CONTENT)
    assert path.is_relative_to(hub.cache)
    path.write_bytes(CONTENT[:-1])
    assert open_file(FILE).remote
    with pytest.raises(SamebitsError, match=re.escape(str(path.resolve()))):
        get_local_path(FILE)


@pytest.mark.parametrize(
    ("address", "exit_code", "name"),
    [
        ("hf://acme/other", 3, "acme/other"),
        ("hf://acme/model@v9", 3, "v9"),
        ("hf://acme/model/deep/absent", 2, "deep/absent"),
        ("hf://acme/model/deep", 2, "model/deep"),
    ],
)
def test_missing_location_is_an_error(hub, address, exit_code, name):
    with pytest.raises(SamebitsError, match=name) as raised:
        open_file(address)
    assert raised.value.exit_code == exit_code


def test_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE"):
        open_location(FILE)
    assert not hub.requests


@pytest.mark.parametrize("token", ["hf_madeup\u2026", "hf_madeup\vx"])
def test_malformed_token_is_not_shown_by_a_download(hub, monkeypatch, tmp_path, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SamebitsError, match="token") as raised:
        download_file(HubAddress.parse(FILE), tmp_path / "here")
    assert "madeup" not in str(raised.value)
