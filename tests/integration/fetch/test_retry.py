"""Web and PyPI downloads from a loopback server that injects faults."""

import os
import random
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from unittest import mock

import pytest
from huggingface_hub import close_session

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.fetch import hub, pypi, retry, web
from samebits._pinned.fetch.hub_address import HubAddress
from tests.support.web import block_remote_hosts, serve_http

CONTENT = random.Random(0).randbytes(1 << 18)
ARCHIVE = "corpus-1.0.zip"


@dataclass
class Server:
    url: str = ""
    content: bytes = CONTENT
    validators: dict = field(default_factory=lambda: {"ETag": '"1"'})
    supports_range: bool = True
    checks_if_range: bool = True
    faults: list = field(default_factory=list)
    """For each next request of the archive: a status code, "drop", "replace" or "wrong range"."""
    index_faults: list = field(default_factory=list)
    ranges: list = field(default_factory=list)
    """The Range header of each request of the archive."""


class Handler(BaseHTTPRequestHandler):
    state: Server

    def log_message(self, *_):
        pass

    def send(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def do_GET(self):
        if self.path.startswith("/down/"):
            self.send(503, {})
        elif self.path.endswith("/"):
            status = self.state.index_faults.pop(0) if self.state.index_faults else 200
            self.send(status, {"Content-Type": "text/html"}, f'<a href="/{ARCHIVE}">a</a>'.encode())
        else:
            self.send_archive(self.state)

    def send_archive(self, state):
        state.ranges.append(self.headers["Range"])
        fault = state.faults.pop(0) if state.faults else None
        if isinstance(fault, int):
            return self.send(fault, {429: {"Retry-After": 7}, 302: {"Location": f"/b/{ARCHIVE}"}}.get(fault, {}))
        if fault == "replace":
            state.content, state.validators = CONTENT[::-1], {"ETag": '"2"'}
        status, start, headers, size = 200, 0, dict(state.validators), len(state.content)
        is_unchanged = not state.checks_if_range or self.headers["If-Range"] in state.validators.values()
        if self.headers["Range"] and state.supports_range and is_unchanged:
            status, start = 206, int(self.headers["Range"][6:-1]) + (fault == "wrong range")
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        body = state.content[start:]
        return self.send(status, headers, body[: len(body) // 2] if fault == "drop" else body, len(body))


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    monkeypatch.setattr(retry, "sleep", (seconds := []).append)
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    return seconds


@pytest.fixture
def server(monkeypatch):
    state = Server()
    with block_remote_hosts(), serve_http(type("Handler", (Handler,), {"state": state})) as state.url:
        monkeypatch.setenv("PIP_INDEX_URL", f"{state.url}/simple")
        yield state


def download_from_web(url, directory):
    return web.download_url(f"{url}/{ARCHIVE}", directory / ARCHIVE).read_bytes()


def download_from_index(_url, directory):
    return pypi.download_archive("corpus", ARCHIVE, directory).read_bytes()


def download_from_hub(_url, directory):
    close_session()
    return hub.download_file(HubAddress("acme/model", path=ARCHIVE), directory).read_bytes()


@pytest.mark.parametrize("download", [download_from_web, download_from_index])
def test_transient_errors_are_retried_and_the_download_resumes(server, tmp_path, delays, download):
    server.faults = [503, 429, "drop", 302]
    assert download(server.url, tmp_path) == CONTENT
    assert server.ranges == [None, None, None, "bytes=131072-", "bytes=131072-"]
    assert delays == [0.25, 7, 0.25]


def test_progress_resets_the_failure_count(server, tmp_path):
    server.faults, server.validators = ["drop"] * 10, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    assert download_from_web(server.url, tmp_path) == CONTENT


@pytest.mark.parametrize(
    "settings",
    [
        {"supports_range": False},
        {"validators": {}, "checks_if_range": False, "faults": ["drop", "replace"]},
        {"faults": ["drop", "replace"]},
        {"faults": ["drop", "replace"], "checks_if_range": False},
        {"faults": ["drop", "wrong range"]},
    ],
)
def test_download_restarts_if_it_cannot_resume_safely(server, tmp_path, settings):
    vars(server).update({"faults": ["drop"]} | settings)
    assert download_from_web(server.url, tmp_path) == server.content


@pytest.mark.parametrize(("fault", "request_count"), [(404, 1), (403, 1), (501, 1), (503, 6), ("drop", 6)])
def test_attempts_are_limited(server, tmp_path, fault, request_count):
    server.faults, server.supports_range = [fault] * 20, False
    with pytest.raises(Unavailable):
        download_from_web(server.url, tmp_path)
    assert len(server.ranges) == request_count


def test_index_page_is_retried(server, tmp_path):
    server.index_faults = [503, 502]
    assert download_from_index(server.url, tmp_path) == CONTENT


def test_failing_extra_index_is_skipped(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{server.url}/down")
    assert download_from_index(server.url, tmp_path) == CONTENT


@pytest.mark.parametrize("download", [download_from_web, download_from_index, download_from_hub])
def test_offline_machine_fails_within_a_second(tmp_path, delays, monkeypatch, download):
    monkeypatch.setattr("time.sleep", delays.append)
    with block_remote_hosts() as blocked_hosts, pytest.raises(Unavailable):
        download("https://server.invalid", tmp_path)
    assert (len(blocked_hosts), delays) == (3, [0.25, 0.5])


def test_certificate_error_is_not_retried(tmp_path, delays):
    failure = mock.patch("socket.getaddrinfo", side_effect=ssl.SSLCertVerificationError("expired"))
    with block_remote_hosts(), failure as connect, pytest.raises(Unavailable):
        download_from_web("https://server.invalid", tmp_path)
    assert (connect.call_count, delays) == (1, [])
