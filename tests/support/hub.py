"""A loopback Hub that follows the documented API, with a second server as its CDN.

Inside `with serve_loopback_hub(tmp_path / "hf") as hub`, this process and its children use it as the Hub,
with their own Hub cache. `hub.publish("acme/model", directory)` returns the address, `hub.faults` injects
faults, and `hub.bytes_sent` counts the traffic.
"""

import gc
import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from huggingface_hub import close_session, constants

from samebits._pinned.common.digests import compute_file_sha256
from tests.support.web import serve_http

_LFS_SUFFIXES = (".gguf", ".safetensors", ".parquet", ".bin")
ALWAYS = 10**9


@dataclass
class Faults:
    """Injected faults. A count is the number of upcoming requests that get the fault."""

    hub_429: int = 0
    cdn_429: int = 0
    drop: int = 0
    """The connection is closed halfway through the response body."""
    ignore_range: int = 0
    wrong_range: int = 0
    expire: int = 0
    """Every URL that the Hub has signed so far expires."""
    retry_after_seconds: int = 0
    """The delay that a 429 response requests."""
    bare_listing: bool = False
    """The API response has no sizes or digests, as on some mirrors."""
    no_linked_headers: bool = False
    cdn_503: int = 0
    no_redirects: bool = False
    """/resolve/ serves the file itself, as a caching mirror does."""
    head_status: int | None = None
    """The Hub's response to every HEAD, for a mirror that implements only GET."""
    tree_status: int = 200
    """The status of the tree API, which some mirrors lack."""
    later_page_status: int = 200
    max_siblings: int | None = None
    """`siblings` is truncated to this length, as it can be for a large repository."""
    page_size: int = 1000


class RecordedRequest(NamedTuple):
    server: str
    method: str
    path: str
    range: str | None
    authorization: str | None


class Blob(NamedTuple):
    path: Path
    size: int
    sha256: str
    in_lfs: bool


class LoopbackHub:
    def __init__(self, hf_home):
        self.cache = hf_home / "hub"
        self.url = self.cdn_url = ""
        self.faults, self.requests, self.bytes_sent = Faults(), [], 0
        self.token = None
        """If set, every repository is private and requires this token."""
        self.revisions, self.blobs, self.signature = {}, {}, 0
        self.lock = threading.Lock()

    def publish(self, repo, files, branch="main"):
        """Publish `files`, a directory or paths by name, without copying them. `repo` may start with datasets/."""
        if isinstance(files, Path):
            files = {path.relative_to(files).as_posix(): path for path in files.rglob("*") if path.is_file()}
        tree = {
            name: Blob(path, path.stat().st_size, compute_file_sha256(path), name.endswith(_LFS_SUFFIXES))
            for name, path in files.items()
        }
        self.commit = hashlib.sha1(repr(sorted(tree.items())).encode()).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, self.commit] = (self.commit, tree)
        # A snapshot that an earlier command left open would keep the branch at its old commit.
        gc.collect()
        return f"hf://{repo}"

    def reset_counts(self):
        self.requests, self.bytes_sent = [], 0

    def get_requests(self, server):
        """Return the requests to `server`: api, tree, resolve or cdn."""
        return [request for request in self.requests if request.server == server]

    def consume_fault(self, fault):
        with self.lock:
            remaining = getattr(self.faults, fault)
            setattr(self.faults, fault, max(0, remaining - 1))
        return remaining > 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub: LoopbackHub

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_HEAD(self):
        self.do_GET()

    def record_request(self, server):
        headers = (self.headers["Range"], self.headers["Authorization"])
        self.hub.requests.append(RecordedRequest(server, self.command, self.path, *headers))

    def send_headers(self, status, headers, length):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def write_body(self, content):
        if self.command == "GET":
            with self.hub.lock:
                self.hub.bytes_sent += len(content)
            self.wfile.write(content)

    def send_reply(self, status, headers, body=b""):
        self.send_headers(status, headers, len(body))
        self.write_body(body)

    def send_file(self, blob, headers):
        status, start, stop = 200, 0, blob.size
        range_match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if range_match and not self.hub.consume_fault("ignore_range"):
            status, start, stop = 206, int(range_match[1]), min(stop, int(range_match[2] or stop) + 1)
            start += self.hub.consume_fault("wrong_range")
            if start >= stop:
                return self.send_reply(416, {"Content-Range": f"bytes */{blob.size}"})
            headers = {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{blob.size}"}
        self.send_headers(status, {**headers, "Accept-Ranges": "bytes"}, stop - start)
        if self.command == "GET" and self.hub.consume_fault("drop"):
            stop, self.close_connection = (start + stop) // 2, True
        with blob.path.open("rb") as stream:
            stream.seek(start)
            for offset in range(start, stop if self.command == "GET" else 0, 1 << 18):
                self.write_body(stream.read(min(1 << 18, stop - offset)))
        return None


class _HubHandler(_Handler):
    def do_GET(self):
        hub, path = self.hub, urlsplit(self.path).path
        api = re.fullmatch(r"/api/(?:models/|(?=datasets/))(.+?)(?:/revision/([^/]+))?()", path)
        cached = re.fullmatch(r"/api/resolve-cache/(?:models/|(?=datasets/))(.+?)/([0-9a-f]{40})/(.+)", path)
        tree_match = re.fullmatch(r"/api/(?:models/|(?=datasets/))(.+?)/tree/([^/]+)()", path)
        match = tree_match or api or cached or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)
        if not match:
            return self.send_reply(404, {})
        self.record_request("tree" if tree_match else "api" if api else "resolve")
        if self.command == "HEAD" and hub.faults.head_status:
            return self.send_reply(hub.faults.head_status, {})
        if hub.consume_fault("hub_429"):
            bucket = "api" if api else "resolvers"
            return self.send_reply(429, {"RateLimit": f'"{bucket}";r=0;t={hub.faults.retry_after_seconds}'})
        repo, revision, name = (unquote(group) for group in match.groups("main"))
        is_unauthorized = hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"
        if is_unauthorized or all(repo != known_repo for known_repo, _ in hub.revisions):
            return self.send_reply(401, {"X-Error-Code": "RepoNotFound"})
        if (repo, revision) not in hub.revisions:
            return self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, tree = hub.revisions[repo, revision]
        if tree_match:
            return self.send_tree_page(tree)
        if api:
            return self.send_listing(repo, commit, tree)
        if name not in tree:
            return self.send_reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        blob, headers = tree[name], {"X-Repo-Commit": commit}
        if cached or hub.faults.no_redirects:
            return self.send_file(blob, {**headers, "ETag": f'"{blob.sha256[:40]}"'})
        if not blob.in_lfs:
            typed_repo = repo if repo.startswith("datasets/") else f"models/{repo}"
            return self.send_reply(307, {**headers, "Location": f"/api/resolve-cache/{typed_repo}/{commit}/{match[3]}"})
        hub.blobs[blob.sha256] = blob
        if not hub.faults.no_linked_headers:
            headers |= {"X-Linked-Size": blob.size, "X-Linked-Etag": f'"{blob.sha256}"'}
        # A URL that was resolved with a Range header is valid for that range only.
        policy = urlencode({"signature": hub.signature, "range": self.headers["Range"] or ""})
        signed_url = f"{hub.cdn_url}/{blob.sha256}?{policy}"
        return self.send_reply(302, {**headers, "Location": signed_url}, b"Found.")

    def send_listing(self, repo, commit, tree):
        siblings = [{"rfilename": name} for name in tree]
        if "blobs=true" in self.path.lower() and not self.hub.faults.bare_listing:
            for entry, blob in zip(siblings, tree.values(), strict=True):
                entry |= {"size": blob.size, "blobId": blob.sha256[:40]}
                if blob.in_lfs:
                    entry["lfs"] = {"sha256": blob.sha256, "size": blob.size, "pointerSize": 134}
        siblings = siblings[: self.hub.faults.max_siblings]
        body = {"id": repo.removeprefix("datasets/"), "sha": commit, "siblings": siblings}
        self.send_reply(200, {"Content-Type": "application/json"}, json.dumps(body).encode())

    def send_tree_page(self, tree):
        url, faults = urlsplit(self.path), self.hub.faults
        query = parse_qs(url.query)
        start = int(query.get("cursor", [0])[0])
        if (status := faults.later_page_status if start else faults.tree_status) != 200:
            return self.send_reply(status, {})
        directories = {str(parent) for name in tree for parent in Path(name).parents[:-1]}
        entries = [{"type": "directory", "path": name, "size": 0} for name in sorted(directories)]
        for name, blob in tree.items():
            entries.append(entry := {"type": "file", "path": name, "oid": blob.sha256[:40]})
            if not faults.bare_listing:
                entry["size"] = blob.size
                if blob.in_lfs:
                    entry["lfs"] = {"oid": blob.sha256, "size": blob.size, "pointerSize": 134}
        if query.get("recursive") != ["true"]:
            entries = [entry for entry in entries if "/" not in entry["path"]]
        headers, stop = {"Content-Type": "application/json"}, start + faults.page_size
        if stop < len(entries):
            next_query = urlencode(query | {"cursor": stop}, doseq=True)
            headers["Link"] = f'<{self.hub.url}{url.path}?{next_query}>; rel="next"'
        return self.send_reply(200, headers, json.dumps(entries[start:stop]).encode())


class _CdnHandler(_Handler):
    def do_GET(self):
        self.record_request("cdn")
        sha256, _, query = self.path[1:].partition("?")
        policy = {name: values[0] for name, values in parse_qs(query).items()}
        if self.command == "GET" and self.hub.consume_fault("cdn_503"):
            return self.send_reply(503, {})
        if self.hub.consume_fault("cdn_429"):
            return self.send_reply(429, {"Retry-After": self.hub.faults.retry_after_seconds})
        self.hub.signature += self.hub.consume_fault("expire")
        is_expired = policy["signature"] != str(self.hub.signature)
        if is_expired or policy.get("range") not in (None, self.headers["Range"]):
            return self.send_reply(403, {})
        # As with Xet storage: 64 hexadecimal digits that are not the file's sha256.
        return self.send_file(self.hub.blobs[sha256], {"ETag": f'"{sha256[::-1]}"'})


@contextmanager
def serve_loopback_hub(hf_home):
    hub = LoopbackHub(hf_home)
    with ExitStack() as stack:
        hub.url = stack.enter_context(serve_http(type("Hub", (_HubHandler,), {"hub": hub})))
        hub.cdn_url = stack.enter_context(serve_http(type("Cdn", (_CdnHandler,), {"hub": hub})))
        paths = {"HF_HUB_CACHE": str(hub.cache), "HF_TOKEN_PATH": str(hf_home / "token")}
        switches = {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(hf_home), "HF_TOKEN": "", **paths}
        variables |= {
            "HUGGING_FACE_HUB_TOKEN": "",
            **{name: str(int(is_enabled)) for name, is_enabled in switches.items()},
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))
        # huggingface_hub read the environment when it was imported.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        stack.enter_context(
            mock.patch.multiple(constants, ENDPOINT=hub.url, HUGGINGFACE_CO_URL_TEMPLATE=template, **paths, **switches)
        )
        stack.enter_context(mock.patch.multiple(constants, HF_HUB_ETAG_TIMEOUT=60, HF_HUB_DOWNLOAD_TIMEOUT=60))
        stack.callback(close_session)
        yield hub
