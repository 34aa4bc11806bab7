"""Serves reads of nearby byte ranges from one range request."""

import threading
from collections.abc import Iterable

from samebits._verify.core.limits import MIB
from samebits._verify.storage.base import ByteSource

MAX_GAP_BYTES = 16 * 1024
MAX_REQUEST_BYTES = 4 * MIB


def coalesce_ranges(source: ByteSource, byte_ranges: Iterable[range]) -> dict[range, ByteSource]:
    """Return, for each of the disjoint `byte_ranges` of `source`, the source to read it from."""
    groups: list[list[range]] = []
    for byte_range in sorted(byte_ranges, key=lambda byte_range: byte_range.start):
        if (
            groups
            and byte_range.start - groups[-1][-1].stop <= MAX_GAP_BYTES
            and byte_range.stop - groups[-1][0].start <= MAX_REQUEST_BYTES
        ):
            groups[-1].append(byte_range)
        else:
            groups.append([byte_range])
    sources: dict[range, ByteSource] = {}
    for group in groups:
        sources |= dict.fromkeys(group, _BufferedRanges(source, group) if len(group) > 1 else source)
    return sources


class _BufferedRanges(ByteSource):
    """Fetches all of `byte_ranges` at the first read, and frees the buffer once each has been read."""

    def __init__(self, source: ByteSource, byte_ranges: list[range]) -> None:
        self.name, self.size, self.remote = source.name, source.size, source.remote
        self._source, self._start, self._stop = source, byte_ranges[0].start, byte_ranges[-1].stop
        self._unread_byte_count = sum(map(len, byte_ranges))
        self._buffer = b""
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            if self._unread_byte_count > 0 and self._start <= offset <= self._stop - length:
                buffer = self._buffer or self._source.read(self._start, self._stop - self._start)
                self._unread_byte_count -= length
                self._buffer = buffer if self._unread_byte_count > 0 else b""
                return buffer[offset - self._start : offset - self._start + length]
        return self._source.read(offset, length)
