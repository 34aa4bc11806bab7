"""No credential is sent in cleartext off this machine. Remote hosts are blocked at the socket level."""

import os
import socket
from http.server import BaseHTTPRequestHandler
from unittest import mock

import pytest
from huggingface_hub import close_session, constants

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch import pypi, retry, web
from samebits._pinned.fetch.credentials import is_loopback
from samebits._pinned.fetch.hub import download_file, fetch_snapshot
from samebits._pinned.fetch.hub_address import HubAddress
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.web import block_remote_hosts, serve_directory, serve_http

SECRET = "made-up-secret"
REMOTE_HOST = "server.invalid"


@pytest.fixture(autouse=True)
def blocked_hosts(monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda _: None)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}
    close_session()
    with mock.patch.dict(os.environ, environment, clear=True), block_remote_hosts() as hosts:
        yield hosts


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "model.gguf").write_text("weights")
    with serve_loopback_hub(tmp_path / "hf") as hub:
        hub.publish("acme/model", {"model.gguf": tmp_path / "model.gguf"})
        yield hub


@pytest.fixture
def proxied_requests():
    """Set http_proxy to a loopback server that forwards nothing, and yield the URLs that it receives."""
    urls = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            urls.append(self.path)
            self.send_error(403)

        def do_HEAD(self):
            self.do_GET()

    with serve_http(Proxy) as proxy_url:
        os.environ["http_proxy"] = proxy_url
        yield urls


def assert_refused(operation, blocked_hosts):
    with pytest.raises(SamebitsError) as raised:
        operation()
    assert (raised.value.exit_code, blocked_hosts) == (2, [])
    assert SECRET not in str(raised.value)


def run_bakeoff(url, tmp_path, key=SECRET):
    return run_samebits("bakeoff", url, "-o", tmp_path / "run.json", env={"SAMEBITS_API_KEY": key})


@pytest.mark.parametrize("host", [REMOTE_HOST, "192.0.2.1", "[2001:db8::1]", "localhost.invalid", "127.0.0.1.invalid"])
def test_bakeoff_refuses_to_send_a_key_over_http(tmp_path, blocked_hosts, host):
    outcome = run_bakeoff(f"HTTP://{host}:8080/v1", tmp_path)
    assert (outcome.exit_code, blocked_hosts) == (2, [])
    assert SECRET not in outcome.stderr


@pytest.mark.parametrize(("scheme", "key"), [("https", SECRET), ("http", "")])
def test_bakeoff_connects_over_https_or_without_a_key(tmp_path, blocked_hosts, scheme, key):
    assert run_bakeoff(f"{scheme}://{REMOTE_HOST}/v1", tmp_path, key).exit_code == 3
    assert blocked_hosts == [REMOTE_HOST]


@pytest.mark.parametrize(
    "host", ["127.0.0.2", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "localhost", "localhost.", "llm.localhost"]
)
def test_loopback_hosts_are_recognized(host):
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 80))]
    with mock.patch.object(socket, "getaddrinfo", return_value=addresses):
        assert is_loopback(host)


def test_localhost_subdomain_that_resolves_to_a_remote_address_is_refused(tmp_path, blocked_hosts):
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("192.0.2.1", 80))]
    with mock.patch.object(socket, "getaddrinfo", return_value=addresses):
        assert (run_bakeoff("http://llm.localhost/v1", tmp_path).exit_code, blocked_hosts) == (2, [])


@pytest.mark.parametrize("operation", [fetch_snapshot, download_file])
@pytest.mark.parametrize(("userinfo", "token"), [("", SECRET), (f"user:{SECRET}@", "")])
def test_hub_credentials_are_refused_for_an_http_endpoint(hub, blocked_hosts, operation, userinfo, token):
    endpoint = f"http://{userinfo}{REMOTE_HOST}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    os.environ["HF_TOKEN"] = token
    with mock.patch.multiple(constants, ENDPOINT=endpoint, HUGGINGFACE_CO_URL_TEMPLATE=template):
        assert_refused(lambda: operation(HubAddress.parse("hf://acme/model/model.gguf")), blocked_hosts)


@pytest.mark.parametrize("operation", [fetch_snapshot, download_file])
def test_hub_token_for_loopback_bypasses_the_proxy(hub, proxied_requests, operation):
    os.environ["HF_TOKEN"] = hub.token = SECRET
    operation(HubAddress.parse("hf://acme/model/model.gguf"))
    assert (proxied_requests, hub.requests[0].authorization) == ([], f"Bearer {SECRET}")


def test_url_password_is_refused_over_http(tmp_path, blocked_hosts):
    assert_refused(lambda: web.download_url(f"http://user:{SECRET}@{REMOTE_HOST}/a", tmp_path / "a"), blocked_hosts)


def test_url_password_is_redacted_from_errors(tmp_path):
    with pytest.raises(Unavailable) as raised:
        web.download_url(f"https://user:{SECRET}@{REMOTE_HOST}/a", tmp_path / "a")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("source", ["userinfo", "netrc"])
def test_index_password_is_refused_over_http(tmp_path, blocked_hosts, source):
    userinfo = f"user:{SECRET}@" if source == "userinfo" else ""
    if source == "netrc":
        (tmp_path / "netrc").write_text(f"machine {REMOTE_HOST} login user password {SECRET}\n")
    os.environ["NETRC"] = str(tmp_path / "netrc")
    os.environ |= {"PIP_INDEX_URL": f"http://{userinfo}{REMOTE_HOST}/simple", "PIP_TRUSTED_HOST": REMOTE_HOST}
    assert_refused(lambda: pypi.download_archive("corpus", "corpus-1.0.zip", tmp_path), blocked_hosts)


@pytest.mark.parametrize("client", ["web", "pypi"])
def test_password_for_loopback_bypasses_the_proxy(tmp_path, proxied_requests, client):
    (page := tmp_path / "site" / "corpus").mkdir(parents=True)
    (page / "index.html").write_text('<a href="corpus-1.0.zip">corpus-1.0.zip</a>')
    (page / "corpus-1.0.zip").write_text("archive")
    with serve_directory(page.parent) as address:
        os.environ["PIP_INDEX_URL"] = url = address.replace("//", f"//user:{SECRET}@")
        if client == "web":
            path = web.download_url(f"{url}/corpus/corpus-1.0.zip", tmp_path / "archive")
        else:
            path = pypi.download_archive("corpus", "corpus-1.0.zip", tmp_path)
    assert (path.read_text(), proxied_requests) == ("archive", [])
