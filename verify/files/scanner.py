"""Computes the manifest record of a file in one sequential pass."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain

from blake3 import blake3

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime.process import count_usable_cores
from samebits._verify.core.limits import LIMITS, MIB
from samebits._verify.core.prefetch import prefetch_chunks
from samebits._verify.formats.block_order import sort_in_block_order
from samebits._verify.formats.header import CorruptHeaderError, Format, Header, PrefixBuffer
from samebits._verify.formats.reader import get_file_format, read_header
from samebits._verify.records.file_record import Contents, FieldRecord, FileRecord, TensorRecord, compute_type_shares
from samebits._verify.storage.base import ByteSource

type Hasher = hashlib._Hash | blake3
type Digests = dict[str, str]

_MAX_PENDING_CHUNKS = 16
_PARALLEL_HASH_CHUNK_BYTES = 8 * MIB
_active_scans: set[object] = set()
"""One entry for each file that is being read."""


@dataclass(frozen=True)
class FileScan:
    """The result of scanning a file. If the header is corrupt, `record` has the entries before the error."""

    record: FileRecord
    error: str | None = None
    is_header_complete: bool = True


@dataclass(frozen=True)
class HeaderScan:
    """The result of scanning only a header. `contents` has no tensor or padding digests."""

    contents: Contents
    error: str | None
    is_header_complete: bool


def build_file_record(source: ByteSource, name: str) -> FileRecord:
    """Return the record of `source`, in the format that `name` implies. Raise SamebitsError if it is corrupt."""
    scan = scan_file(source, get_file_format(name))
    if scan.error:
        raise SamebitsError(f"{source.name}: {scan.error}")
    return scan.record


def scan_file(source: ByteSource, file_format: Format | None) -> FileScan:
    """Hash `source` and, unless `file_format` is None, parse it and hash each tensor."""
    prefix = PrefixBuffer(source)
    header, error, is_header_complete = _try_read_header(prefix, file_format) if file_format else (None, None, True)
    file_sha256, file_blake3 = hashlib.sha256(), blake3()
    # sha256 is the bottleneck and is sequential, so it gets a thread to itself.
    with closing(_hash_and_yield_chunks([file_sha256, file_blake3], prefix)) as chunks:
        tensor_digests, padding_digests = _hash_regions(header if is_header_complete else None, source.size, chunks)
    record = FileRecord(
        size=source.size,
        sha256=file_sha256.hexdigest(),
        blake3=file_blake3.hexdigest(),
        contents=header and build_contents(header, prefix, tensor_digests, padding_digests),
    )
    return FileScan(record, error, is_header_complete)


def scan_header(source: ByteSource, expected: Contents | None) -> HeaderScan:
    """Parse the header without reading tensor data. The format is GGUF if `expected` is None."""
    prefix, limit = PrefixBuffer(source), LIMITS.gguf_header_bytes
    if expected:
        # With the recorded data offset, the header takes one range request.
        prefix.extend_to(min(expected.data_offset, source.size, limit), limit)
    header, error, is_header_complete = _try_read_header(prefix, expected.format if expected else "gguf")
    return HeaderScan(build_contents(header, prefix, {}, {}), error, is_header_complete)


def compute_digest(source: ByteSource, hasher: Hasher) -> str:
    """Return the digest of `source`, read in chunks that are large enough for multithreaded blake3."""
    with (
        progress.track_bytes(f"read {source.name}", source.size) as advance,
        # Reading ahead makes blake3 of a 2 GB file on two cores 25% faster.
        prefetch_chunks(source.iter_reads(0, source.size, _PARALLEL_HASH_CHUNK_BYTES), 2) as chunks,
    ):
        for chunk in chunks:
            hasher.update(chunk)
            advance(len(chunk))
    return hasher.hexdigest()


def get_source_sha256(source: ByteSource) -> str:
    """Return the sha256 of `source`. For a remote file, use the digest that the Hub reports, if any."""
    return (source.remote and source.hub_sha256) or compute_digest(source, hashlib.sha256())


def _try_read_header(prefix: PrefixBuffer, file_format: Format) -> tuple[Header, str | None, bool]:
    """Return the header, an error message or None, and whether the header was parsed completely."""
    try:
        header = read_header(prefix, file_format)
    except CorruptHeaderError as error:
        return error.partial, error.reason, False
    return header, header.describe_truncation(prefix.source.size), True


def build_contents(header: Header, prefix: PrefixBuffer, digests: Digests, padding: Digests) -> Contents:
    """Return the `Contents` record of `header`, with the tensor `digests` and nonzero `padding` digests."""
    names = [tensor.name for tensor in header.tensors]
    return Contents(
        format=header.format,
        version=header.version,
        byte_order=header.byte_order,
        header_blake3=blake3(memoryview(prefix.bytes)[: header.size]).hexdigest(),
        data_offset=header.data_offset,
        block_order=names == sort_in_block_order(names) if header.format == "gguf" else None,
        types=compute_type_shares(header.tensors),
        nonzero_padding=padding,
        fields=[FieldRecord(**field._asdict()) for field in header.fields],
        tensors=[TensorRecord(**tensor._asdict(), blake3=digests.get(tensor.name)) for tensor in header.tensors],
    )


def _hash_and_yield_chunks(hashers: list[Hasher], prefix: PrefixBuffer) -> Generator[memoryview]:
    """Yield the file that starts with `prefix`, and update `hashers`: on one thread each, while a core is idle."""
    pending: deque[Future[object]] = deque()
    source, core_count = prefix.source, count_usable_cores()
    with progress.track_bytes(f"read {source.name}", source.size) as advance, ExitStack() as stack:
        _active_scans.add(stack)
        stack.callback(_active_scans.remove, stack)
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in hashers]
        for chunk in chain[bytes | bytearray]([prefix.bytes], source.iter_chunks(len(prefix.bytes), source.size)):
            # Without an idle core, passing chunks to other threads takes 40% more time.
            use_threads = len(_active_scans) < core_count
            while len(pending) > _MAX_PENDING_CHUNKS * len(hashers) * use_threads:
                pending.popleft().result()
            for hasher, thread in zip(hashers, threads, strict=True):
                if use_threads:
                    pending.append(thread.submit(hasher.update, chunk))
                else:
                    hasher.update(chunk)
            yield memoryview(chunk)
            advance(len(chunk))


def _hash_regions(header: Header | None, file_size: int, chunks: Iterable[memoryview]) -> tuple[Digests, Digests]:
    """Consume `chunks`. Return the digests of the tensors, and of the gaps that are not all zeros."""
    regions = []
    if header:
        regions = [(start, stop, name, True) for name, start, stop in header.iter_gaps(file_size) if start < stop]
        for tensor in header.tensors:
            start = header.data_offset + tensor.offset
            regions.append((start, start + tensor.size, tensor.name, False))
    regions.sort(reverse=True)
    tensor_digests: Digests = {}
    padding_digests: Digests = {}
    position, hasher, is_nonzero_gap = 0, blake3(), False
    for chunk in chunks:
        while regions:
            start, stop, name, is_gap = regions[-1]
            hasher.update(data := chunk[max(0, start - position) : stop - position])
            is_nonzero_gap |= is_gap and data.tobytes().count(0) < len(data)
            if stop > position + len(chunk):
                break
            if is_nonzero_gap or not is_gap:
                (padding_digests if is_gap else tensor_digests)[name] = hasher.hexdigest()
            regions.pop()
            hasher, is_nonzero_gap = blake3(), False
        position += len(chunk)
    return tensor_digests, padding_digests
