"""HTTP requests to the Hub, with redirects, rate limits and authorization.

huggingface_hub supplies the endpoint, the token and the connections. Its own retries are not used, since they
cannot resume a range, and close the connections that other threads are reading from.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import httpx2
from huggingface_hub import close_session, constants, errors, get_session
from huggingface_hub.utils import get_token_to_send, parse_ratelimit_headers  # type: ignore[attr-defined]

from samebits._pinned import __version__
from samebits._pinned.common.errors import OfflineError, SamebitsError, Unavailable
from samebits._pinned.fetch import credentials, retry

_MAX_REDIRECTS = 8
_EXPIRED_SIGNATURE_STATUS_CODES = {400, 401, 403, 410}
MALFORMED_TOKEN_MESSAGE = "the Hub token contains invalid characters"
"""Replaces the library's message, which would quote the Authorization header."""
MESSAGES_BY_ERROR_CODE = {
    "GatedRepo": "the repository is gated; accept its terms and set HF_TOKEN",
    "RepoNotFound": "the Hub has no such repository, or it is private and needs HF_TOKEN",
    "RevisionNotFound": "the repository has no such revision",
    "EntryNotFound": "the repository has no such file",
}
_session_lock = threading.Lock()


def is_hub_url(url: httpx2.URL) -> bool:
    """Return whether `url` has the origin of the Hub endpoint."""
    hub = httpx2.URL(constants.ENDPOINT)
    return (url.scheme, url.host, url.port) == (hub.scheme, hub.host, hub.port)


def _has_file_metadata(response: httpx2.Response) -> bool:
    return response.request.method == "HEAD" and "X-Linked-Size" in response.headers


def _is_storage_redirect(redirect: httpx2.Response) -> bool:
    """A renamed repository, or a mirror, redirects to another /resolve/ URL first."""
    return "/resolve/" not in _get_location(redirect).path


@contextmanager
def send_request(
    resource: object,
    method: str,
    url: str | httpx2.URL,
    headers: Mapping[str, str] | None = None,
    stop_at: Callable[[httpx2.Response], bool] = _has_file_metadata,
) -> Iterator[httpx2.Response]:
    """Make one attempt, and yield the response with its body unread.

    Redirects are followed until `stop_at` accepts one: by default, a HEAD's redirect that describes the file.
    """
    with retry.classify_request_errors(resource):
        try:
            with closing(_follow_redirects(method, httpx2.URL(url), headers or {}, stop_at)) as response:
                check_hub_status(resource, response)
                yield response
        except errors.OfflineModeIsEnabled:
            raise OfflineError(f"{resource}: cannot be downloaded from the Hub while HF_HUB_OFFLINE is set") from None
        except httpx2.LocalProtocolError, UnicodeEncodeError:
            raise SamebitsError(f"{resource}: {MALFORMED_TOKEN_MESSAGE}") from None


def fetch_response(resource: object, method: str, url: str, max_bytes: int = 0) -> tuple[httpx2.Response, bytearray]:
    """Return a response and its body of at most `max_bytes`, under the retry policy."""

    def attempt_request() -> tuple[httpx2.Response, bytearray]:
        with send_request(resource, method, url) as response:
            body = bytearray()
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > max_bytes:
                    raise Unavailable(f"{resource}: the Hub's response exceeds the limit of {max_bytes:,} bytes")
            return response, body

    return retry.RetryPolicy(resource).run(attempt_request)


def resolve_file_url(resource: object, url: str) -> httpx2.URL:
    """Return a URL that serves every range of the file at the /resolve/ `url`. Makes one attempt.

    No Range is sent, since the Hub may then sign the URL for that range only. The method is HEAD, so a mirror
    that serves the file itself sends no body.
    """
    try:
        with send_request(resource, "HEAD", url, stop_at=_is_storage_redirect) as response:
            # Reading the empty body returns the connection to the pool.
            response.read()
            return _get_location(response) if response.has_redirect_location else response.url
    except retry.HttpStatusError as error:
        if error.status_code in (httpx2.codes.METHOD_NOT_ALLOWED, httpx2.codes.NOT_IMPLEMENTED):
            return httpx2.URL(url)
        raise


def check_hub_status(resource: object, response: httpx2.Response) -> None:
    """Extend `check_status` with the Hub's rate limit headers, error codes and signed URLs."""
    if response.is_success or response.has_redirect_location:
        return
    status = response.status_code
    if status in retry.TRANSIENT_STATUS_CODES:
        if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
            # The Hub counts whole seconds, so the window may last almost one more.
            raise retry.TransientError(retry.describe_status(response), limit.reset_in_seconds + 1)
    elif is_hub_url(response.url):
        error_code = response.headers.get("X-Error-Code", "RepoNotFound" if status == 401 else "")
        if error_code in MESSAGES_BY_ERROR_CODE:
            raise retry.HttpStatusError(f"{resource}: {MESSAGES_BY_ERROR_CODE[error_code]}", status)
    elif status in _EXPIRED_SIGNATURE_STATUS_CODES:
        # The next attempt resolves a new signed URL.
        raise retry.TransientError(retry.describe_status(response))
    retry.check_status(resource, response)


def _get_client() -> httpx2.Client:
    """Return huggingface_hub's shared client, which then uses no proxy for an http:// loopback endpoint."""
    with _session_lock:
        if credentials.disable_proxy_for_loopback(httpx2.URL(constants.ENDPOINT)):
            close_session()
        return get_session()


def _get_location(redirect: httpx2.Response) -> httpx2.URL:
    return redirect.url.join(redirect.headers["Location"])


def _follow_redirects(
    method: str, url: httpx2.URL, headers: Mapping[str, str], stop_at: Callable[[httpx2.Response], bool]
) -> httpx2.Response:
    client = _get_client()
    # Offsets and digests refer to the stored bytes, so content encoding is disabled.
    common_headers = {"User-Agent": f"samebits/{__version__}", "Accept-Encoding": "identity", **headers}
    timeout = httpx2.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT, connect=retry.CONNECT_TIMEOUT_SECONDS)
    for _ in range(_MAX_REDIRECTS):
        authorization = {}
        if is_hub_url(url) and (token := get_token_to_send(None)):
            credentials.require_secure_transport(url, "the Hub token", "set HF_HUB_DISABLE_IMPLICIT_TOKEN=1")
            authorization = {"Authorization": f"Bearer {token}"}
        request = client.build_request(method, url, headers=common_headers | authorization, timeout=timeout)
        credentials.check_request_credentials(request)
        response = client.send(request, stream=True, follow_redirects=False)
        if not response.has_redirect_location or stop_at(response):
            return response
        with closing(response):
            # A connection is reused only if its last response was read to the end.
            for _chunk in zip(range(8), response.iter_raw(), strict=False):
                pass
        url = _get_location(response)
    raise httpx2.TooManyRedirects(f"more than {_MAX_REDIRECTS} redirects")
