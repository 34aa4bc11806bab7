"""Reads a Hub file by HTTP range requests, with retries and a fallback for servers that ignore `Range`."""

import re
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import httpx2

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._pinned.fetch.hub_http import resolve_file_url, send_request
from samebits._pinned.fetch.retry import RetryPolicy, TransientError
from samebits._pinned.runtime.cache import Cache
from samebits._verify.core.limits import LIMITS, MIB
from samebits._verify.storage.base import ByteSource

_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-\d+/(\d{1,18}|\*)")
_MAX_RANGE_ATTEMPTS = 3
"""A CDN may ignore `Range` only until it has cached the file."""


class _RangeIgnoredError(Exception):
    """The server answered a range request with the whole file."""


class RemoteFile(ByteSource):
    """A Hub file of known `size`, read by range requests."""

    remote = True

    def __init__(self, address: HubAddress, size: int) -> None:
        self.name, self.size = str(address), size
        self._address = address
        self._resolved_url: httpx2.URL | None = None
        """The last redirect target of /resolve/. Reusing it saves a round trip and the Hub's rate limit."""
        self._resolve_lock = threading.Lock()
        self._cached_prefix = b""
        """The first bytes are cached, because several checks read the header."""
        self._spool: _Spool | None = None
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise SamebitsError(f"{self.name}: cannot read up to byte {offset + length:,} of {self.size:,}")
        prefix = self._cached_prefix
        cached = prefix[offset : offset + length]
        fetched = self._fetch_range(offset + len(cached), length - len(cached))
        # A header is read in contiguous ranges. Tensors that overlap its last range are not cached.
        if offset == len(prefix) and offset + length <= LIMITS.gguf_header_bytes:
            self._cached_prefix = prefix + fetched
        return cached + fetched

    def _fetch_range(self, offset: int, length: int) -> bytes:
        for _ in range(0 if self._spool else _MAX_RANGE_ATTEMPTS):
            try:
                return b"".join(self._stream_range(offset, offset + length, may_skip=False))
            except _RangeIgnoredError:
                continue
        with self._lock:
            if self._spool is None:
                progress.log_info(f"{self.name}: the server ignores Range, so the file is downloaded sequentially.")
                self._spool = _Spool(self._stream_range(0, self.size))
            return self._spool.read(offset, length)

    def iter_chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if not self._spool:
            # Discarding the bytes before `start` is cheap once, but not once for each of many tensors.
            may_skip = stop == self.size
            with suppress(_RangeIgnoredError), closing(self._stream_range(start, stop, may_skip=may_skip)) as chunks:
                for chunk in _iter_fixed_size_chunks(chunks):
                    start += len(chunk)
                    yield chunk
        yield from super().iter_chunks(start, stop)

    def close(self) -> None:
        with self._lock:
            if self._spool:
                self._spool.close()
            self._spool = None

    def _stream_range(self, start: int, stop: int, *, may_skip: bool = True) -> Generator[bytes]:
        """Yield bytes `start` to `stop`. After a transient error, resume from the last byte received."""
        policy = RetryPolicy(self.name, has_connected=True)
        while start < stop:
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            try:
                # If this request is redirected, its final URL may be signed for one range, so it is not kept.
                with send_request(self.name, "GET", self._resolve_url(), headers) as response:
                    position = self._get_response_offset(response)
                    if position < start and not may_skip:
                        raise _RangeIgnoredError
                    for chunk in response.iter_raw():
                        part = chunk[max(0, start - position) : stop - position]
                        position += len(chunk)
                        if part:
                            start += len(part)
                            policy.record_progress()
                            yield part
                        if position > stop:
                            return
                if start < stop:
                    raise TransientError("the response ended early")
            except TransientError as error:
                self._resolved_url = None
                if start < stop:
                    policy.wait_or_raise(error)

    def _resolve_url(self) -> httpx2.URL:
        with self._resolve_lock:
            if (url := self._resolved_url) is None:
                url = self._resolved_url = resolve_file_url(self.name, self._address.url)
            return url

    def _get_response_offset(self, response: httpx2.Response) -> int:
        """Return the file offset of the response's first byte, after validating its range, size and encoding."""
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            first_byte, size = "0", response.headers.get("Content-Length", "*")
        elif match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
            first_byte, size = match.groups()
        else:
            raise TransientError("a 206 response has no valid Content-Range")
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise Unavailable(f"{self.name}: the response has a Content-Encoding, although identity was requested")
        if size not in ("*", str(self.size)):
            raise Unavailable(f"{self.name}: the Hub lists {self.size:,} bytes, but the response reports {size}")
        if first_byte != "0" and not response.request.headers["Range"].startswith(f"bytes={first_byte}-"):
            raise TransientError("Content-Range differs from the requested range")
        return int(first_byte)


def _iter_fixed_size_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= MIB:
            yield bytes(buffer[:MIB])
            del buffer[:MIB]
    if buffer:
        yield bytes(buffer)


class _Spool:
    """One sequential download to a temporary file, advanced only as far as reads require."""

    def __init__(self, chunks: Generator[bytes]) -> None:
        # The system's temporary directory may be a tmpfs.
        (directory := Cache.from_environment().root).mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 - closed in `close`
        self._chunks, self._spooled_bytes = chunks, 0

    def read(self, offset: int, length: int) -> bytes:
        self._file.seek(self._spooled_bytes)
        while self._spooled_bytes < offset + length:
            if (chunk := next(self._chunks, None)) is None:
                raise Unavailable("the download from the Hub was interrupted")
            self._spooled_bytes += self._file.write(chunk)
        self._file.seek(offset)
        return self._file.read(length)

    def close(self) -> None:
        self._chunks.close()
        self._file.close()
