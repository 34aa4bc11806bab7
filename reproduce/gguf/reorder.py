"""Rewrite a GGUF in block order, verifying the copy before it is renamed into place."""

import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import open_atomic_file
from samebits._pinned.common.errors import Mismatch, SamebitsError
from samebits._pinned.runtime.parallel import map_in_threads, open_thread_pool
from samebits._verify.core.checks import Check, CheckCode, Report, check_equal
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.limits import MIB
from samebits._verify.formats.block_order import sort_in_block_order
from samebits._verify.formats.gguf import align_offset
from samebits._verify.formats.header import Header, PrefixBuffer, Tensor
from samebits._verify.formats.reader import load_gguf_header, read_complete_gguf_header
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.local import LocalFile, OpenFile

_FLUSH_BYTES = 64 * MIB


def reorder_gguf(path: Path, target: Path, order_from: Path | None = None) -> Report:
    """Copy the GGUF at `path` to `target` in block order, and return the checks of the copy.

    `order_from` is a GGUF that defines the tensor order within each block.
    """
    if order_from and target.exists() and target.samefile(order_from) and not target.samefile(path):
        raise SamebitsError(f"{target}: the output would overwrite the --order-from file")
    with LocalFile(path) as source:
        prefix = PrefixBuffer(source)
        header = read_complete_gguf_header(prefix)
        if stray_byte_count := header.count_stray_bytes(source):
            raise SamebitsError(
                f"{path}: {stray_byte_count:,} bytes belong to no tensor, and reordering would discard them"
            )
        order = _sort_tensor_names(header, order_from)
        _require_replaceable(target, prefix, header)
        with open_atomic_file(target) as stream, open_thread_pool(1) as fsync_executor:

            def start_fsync() -> Future[None]:
                """Start an fsync in the background, to overlap it with copying and comparing."""
                return fsync_executor.submit(os.fsync, stream.fileno())

            _write_reordered(stream, prefix, header, order, start_fsync)
            fsync_future = start_fsync()
            checks = _verify_copy(prefix, header, OpenFile(str(target), stream), order)
            if failed_claims := [check.claim for check in checks if check.status != "ok"]:
                raise Mismatch(
                    f"{target} was not written, because the copy differs from the source in: {', '.join(failed_claims)}"
                )
            fsync_future.result()
    return Report(target.name, checks)


def _require_replaceable(target: Path, prefix: PrefixBuffer, header: Header) -> None:
    """Raise SamebitsError unless `target` is absent, empty, the source, or a reordered copy of the source."""
    if not target.is_file() or not target.stat().st_size or target.samefile(prefix.source.name):
        return
    with suppress(SamebitsError), LocalFile(target) as existing_file:
        order = [tensor.name for tensor in read_complete_gguf_header(PrefixBuffer(existing_file)).tensors]
        checks = _verify_copy(prefix, header, existing_file, order)
        if len(order) == len(header.tensors) and all(check.status == "ok" for check in checks):
            return
    raise SamebitsError(
        f"{target} exists and is not a reordered copy of {prefix.source.name}; choose another output path"
    )


def _sort_tensor_names(header: Header, order_from: Path | None) -> list[str]:
    names = {tensor.name for tensor in header.tensors}
    reference_names = [tensor.name for tensor in (load_gguf_header(order_from) if order_from else header).tensors]
    if missing_names := names.difference(reference_names):
        raise SamebitsError(f"{order_from}: the --order-from file has no tensor {min(missing_names)}")
    return [name for name in sort_in_block_order(reference_names) if name in names]


def _write_reordered(
    stream: BinaryIO, prefix: PrefixBuffer, header: Header, order: list[str], start_fsync: Callable[[], Future[None]]
) -> None:
    tensors_by_name = {tensor.name: tensor for tensor in header.tensors}
    tensors = [tensors_by_name[name] for name in order]
    stream.write(memoryview(prefix.bytes)[: _get_tensor_table_offset(header)])
    offset = 0
    for tensor in tensors:
        # A tensor info entry ends with its 8-byte offset. The preceding bytes are copied unchanged.
        stream.write(prefix.bytes[header.entry_spans[tensor.name]][:-8] + offset.to_bytes(8, header.byte_order))
        offset = align_offset(offset + tensor.size, header.alignment)
    stream.write(bytes(min(header.data_offset, prefix.source.size) - header.size))
    fsync_future, flushed_offset = start_fsync(), 0
    with progress.track_bytes(f"rewrite {prefix.source.name}", sum(tensor.size for tensor in tensors)) as advance:
        for tensor in tensors:
            for chunk in _iter_tensor_chunks(prefix.source, header, tensor):
                advance(stream.write(chunk))
                if fsync_future.done() and stream.tell() > flushed_offset + _FLUSH_BYTES:
                    fsync_future.result()
                    fsync_future, flushed_offset = start_fsync(), stream.tell()
            stream.write(bytes(-tensor.size % header.alignment))
    stream.flush()
    fsync_future.result()


def _verify_copy(prefix: PrefixBuffer, header: Header, copy: ByteSource, order: list[str]) -> list[Check]:
    """Parse `copy`, and compare it byte for byte with the source, whose start is `prefix` and header is `header`."""

    def check_unchanged(code: CheckCode, claim: str, is_unchanged: bool, target: str | None = None) -> Check:
        expected = "block order" if code is FileCode.TENSOR_ORDER else "unchanged"
        actual = expected if is_unchanged else "different"
        return check_equal(code, copy.name, claim, expected, actual, target=target)

    copy_header = read_complete_gguf_header(copy_prefix := PrefixBuffer(copy))
    copied_tensors = {tensor.name: tensor for tensor in copy_header.tensors}
    metadata_span = slice(_get_tensor_table_offset(header))
    is_metadata_equal = prefix.bytes[metadata_span] == copy_prefix.bytes[metadata_span]
    checks = [
        check_unchanged(DiffCode.METADATA_BYTES, "raw bytes of all keys", is_metadata_equal),
        *(
            check_unchanged(FileCode.KEY, f"kv {field.key}", field in copy_header.fields, field.key)
            for field in header.fields
        ),
        check_unchanged(FileCode.TENSOR_ORDER, "tensor order", list(copied_tensors) == order),
    ]
    with progress.track_bytes(f"compare {copy.name}", sum(tensor.size for tensor in header.tensors)) as advance:

        def compare_tensor(tensor: Tensor) -> Check:
            copied, is_equal = copied_tensors.get(tensor.name), False
            if copied and (copied.type, copied.shape) == (tensor.type, tensor.shape) and copied.size >= tensor.size:
                source_chunks = _iter_tensor_chunks(prefix.source, header, tensor)
                copied_chunks = _iter_tensor_chunks(copy, copy_header, copied._replace(size=tensor.size))
                is_equal = all(map(operator.eq, source_chunks, copied_chunks, strict=True))
            advance(tensor.size)
            return check_unchanged(FileCode.TENSOR, f"tensor {tensor.name}", is_equal, tensor.name)

        # Compare in reverse write order: if the file exceeds memory, its end is still in the page cache.
        index_by_name = {name: index for index, name in enumerate(order)}
        reversed_tensors = sorted(header.tensors, key=lambda tensor: -index_by_name.get(tensor.name, 0))
        return checks + map_in_threads(compare_tensor, reversed_tensors)[::-1]


def _get_tensor_table_offset(header: Header) -> int:
    return min((span.start for span in header.entry_spans.values()), default=header.size)


def _iter_tensor_chunks(source: ByteSource, header: Header, tensor: Tensor) -> Iterator[bytes]:
    start = header.data_offset + tensor.offset
    return source.iter_chunks(start, start + tensor.size)
