"""HTTP downloads under the retry policy, resumed where the server allows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import httpx2

from samebits._pinned.fetch import retry
from samebits._pinned.fetch.credentials import check_request_credentials, disable_proxy_for_loopback, redact_url

TIMEOUT = httpx2.Timeout(120, connect=retry.CONNECT_TIMEOUT_SECONDS)

type OpenResponse = Callable[[dict[str, str]], AbstractContextManager[httpx2.Response]]
"""Sends a GET with the given headers. A failure, also while reading, is TransientError or Unavailable."""


def download_url(url: str, target: Path) -> Path:
    """Download `url` to `target`, and return `target`."""
    with retry.classify_request_errors(redact_url(url)):
        disable_proxy_for_loopback(httpx2.URL(url))
    with httpx2.Client(timeout=TIMEOUT, event_hooks={"request": [check_request_credentials]}) as client:
        return download_with_client(client, url, target, redact_url(url))


def download_with_client(client: httpx2.Client, url: str, target: Path, resource: str) -> Path:
    """Download `url` to `target` through `client`. `resource` names the download in messages."""

    @contextmanager
    def open_response(headers: dict[str, str]) -> Iterator[httpx2.Response]:
        with (
            retry.classify_request_errors(resource),
            client.stream("GET", url, headers=headers, follow_redirects=True) as response,
        ):
            retry.check_status(resource, response)
            yield response

    return download_resumable(resource, open_response, target)


def download_resumable(resource: object, open_response: OpenResponse, target: Path, *, decode: bool = False) -> Path:
    """Write the response body to `target`. With `decode`, undo any Content-Encoding."""
    policy, size, max_offset = retry.RetryPolicy(resource), 0, 0
    # Identifies the version being written. Without one, a resume could join two versions of the file.
    validator: str | None = None

    def attempt_download() -> None:
        nonlocal validator, size, max_offset
        offset = stream.tell()
        # Digests refer to the stored bytes, so content encoding is disabled.
        headers = {"Accept-Encoding": "identity"}
        if validator and 0 < offset < size:
            headers |= {"Range": f"bytes={offset}-", "If-Range": validator}
        with open_response(headers) as response:
            is_partial = response.status_code == httpx2.codes.PARTIAL_CONTENT
            is_remainder = response.headers.get("Content-Range") == f"bytes {offset}-{size - 1}/{size}"
            if not is_partial:
                stream.seek(0)
                stream.truncate()
                length = response.headers.get("Content-Length", "")
                size, validator = int(length) if length.isdecimal() else 0, _get_validator(response)
            elif "Range" not in headers or not is_remainder or _get_validator(response) != validator:
                validator = None
                raise retry.TransientError("the server sent a different range than was requested")
            for chunk in response.iter_bytes() if decode else response.iter_raw():
                stream.write(chunk)
                if stream.tell() > max_offset:
                    max_offset = stream.tell()
                    policy.record_progress()
        if is_partial and stream.tell() != size:
            raise retry.TransientError("the response ended early")

    with target.open("wb") as stream:
        policy.run(attempt_download)
    return target


def _get_validator(response: httpx2.Response) -> str | None:
    """Return a value for If-Range. It allows no weak ETag, and an encoded body has other offsets."""
    validator: str = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    return None if is_encoded or validator.startswith("W/") or not validator.isascii() else validator or None
