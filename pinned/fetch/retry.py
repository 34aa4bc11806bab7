"""The retry policy of all Hub, web and PyPI requests, and the classification of their errors."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import sleep

import httpx2

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Unavailable

MAX_ATTEMPTS = 6
MAX_INITIAL_CONNECT_ATTEMPTS = 3
"""The limit for a server that has never responded, so that an offline machine fails quickly."""
MAX_RETRY_AFTER_SECONDS = 600
"""Twice the Hub's rate limit window."""
CONNECT_TIMEOUT_SECONDS = 5
TRANSIENT_STATUS_CODES = frozenset({408, 429, 500, 502, 503, 504})


class TransientError(Exception):
    """A failure that a retry may fix. `retry_after` is the delay in seconds that the server requested."""

    def __init__(self, reason: str, retry_after: int | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class ConnectionFailedError(TransientError):
    """No connection was established."""


class HttpStatusError(Unavailable):
    """The server responded with an error status that a retry cannot fix."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class RetryPolicy:
    """Retry with exponential backoff, up to MAX_ATTEMPTS consecutive failures.

    `resource` names the download in messages. `has_connected` is whether its server has responded before.
    """

    def __init__(self, resource: object, *, has_connected: bool = False) -> None:
        self._resource, self._has_connected, self._failure_count = resource, has_connected, 0

    def run[T](self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it raises no TransientError, and return its result."""
        while True:
            try:
                return attempt()
            except TransientError as error:
                self.wait_or_raise(error)

    def wait_or_raise(self, error: TransientError) -> None:
        """Sleep until the next attempt is due, or raise Unavailable if there is to be none."""
        self._failure_count += 1
        self._has_connected |= not isinstance(error, ConnectionFailedError)
        max_attempts = MAX_ATTEMPTS if self._has_connected else MAX_INITIAL_CONNECT_ATTEMPTS
        if self._failure_count >= max_attempts or (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            delay = f"; Retry-After is {error.retry_after} s" if error.retry_after else ""
            raise Unavailable(f"{self._resource}: cannot be downloaded: {error}{delay}") from None
        if error.retry_after:
            progress.log_info(f"{self._resource}: {error}; retrying after {error.retry_after} s (Retry-After).")
        sleep(error.retry_after or 0.125 * 2**self._failure_count)

    def record_progress(self) -> None:
        """Reset the failure count. Call it only for bytes that no earlier attempt received."""
        self._failure_count, self._has_connected = 0, True


@contextmanager
def classify_request_errors(resource: object) -> Iterator[None]:
    """Convert httpx2's exceptions to TransientError, or to Unavailable if a retry cannot help."""
    try:
        yield
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        reason = str(error) or type(error).__name__
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            if not _is_certificate_error(error):
                raise ConnectionFailedError(reason) from None
        elif isinstance(error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError):
            raise TransientError(reason) from None
        raise Unavailable(f"{resource}: cannot be downloaded: {reason}") from None


def check_status(resource: object, response: httpx2.Response) -> None:
    """Raise TransientError for TRANSIENT_STATUS_CODES, and HttpStatusError for any other error status."""
    if response.status_code in TRANSIENT_STATUS_CODES:
        seconds = response.headers.get("Retry-After", "")
        raise TransientError(describe_status(response), int(seconds[:9]) if seconds.isdecimal() else None)
    if not response.is_success:
        raise HttpStatusError(f"{resource}: cannot be downloaded: {describe_status(response)}", response.status_code)


def describe_status(response: httpx2.Response) -> str:
    """Return the host and the status. The rest of the URL may contain a signature."""
    return f"{response.url.host} answered {response.status_code} {response.reason_phrase}"


def _is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
