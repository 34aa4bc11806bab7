"""Compare two files of any format, byte for byte."""

import os
from contextlib import suppress

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Check, check_equal, create_mismatch, create_unchecked
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.limits import MIB
from samebits._verify.diff.difference import Difference, check_sizes, check_structure
from samebits._verify.diff.models import compare_models
from samebits._verify.files.comparison import HUB_SHA256_CLAIM
from samebits._verify.files.scanner import get_source_sha256
from samebits._verify.formats.header import CorruptHeaderError, Format, PrefixBuffer
from samebits._verify.formats.reader import get_file_format, read_header
from samebits._verify.formats.split import GgufModel, Shard
from samebits._verify.storage.base import ByteSource

_MAX_TEXT_BYTES = MIB


class BothFilesCorruptError(SamebitsError):
    """Both files are expected to be models, and neither is valid."""


def compare_files(subject: str, first: ByteSource, second: ByteSource, *, headers_only: bool = False) -> Difference:
    """Compare two files as models if either has a model format, else as text or bytes."""
    may_hash = not headers_only or (first.remote and second.remote)
    if may_hash and (digest := _find_common_remote_digest(first, second)):
        check = check_equal(FileCode.HUB_SHA256, subject, HUB_SHA256_CLAIM, digest, digest, "audit")
        return Difference(subject, [check])
    first_format, second_format = _detect_model_format(first), _detect_model_format(second)
    if first_format and second_format and first_format != second_format:
        return Difference(subject, [check_equal(FileCode.FORMAT, subject, "format", first_format, second_format)])
    if not (file_format := first_format or second_format):
        if headers_only and min(first.size, second.size) > _MAX_TEXT_BYTES:
            unchecked = create_unchecked(DiffCode.DATA, subject, "data", None, "no header, and too large for --headers")
            return Difference(subject, [check_sizes(subject, first, second), unchecked])
        return Difference(subject, check_bytes(subject, first, second))

    shards, errors = [], []
    for source in (first, second):
        try:
            shards.append(shard := read_shard(source, file_format))
            errors.append(shard.header.describe_truncation(source.size))
        except CorruptHeaderError as error:
            errors.append(error.reason)
    if all(errors):
        raise BothFilesCorruptError(f"{first.name}: {errors[0]}; and {second.name}: {errors[1]}")
    if len(shards) == 2:
        return compare_models(subject, GgufModel(shards[:1]), GgufModel(shards[1:]), headers_only=headers_only)
    return Difference(subject, [check_structure(subject, *errors), check_sizes(subject, first, second)])


def read_shard(source: ByteSource, file_format: Format) -> Shard:
    """Read the header of `source` as `file_format`."""
    prefix = PrefixBuffer(source)
    return Shard(source, prefix, read_header(prefix, file_format))


def _detect_model_format(source: ByteSource) -> Format | None:
    """Return the format by suffix, or else by magic bytes: files in a cache or store have no suffix."""
    if suffix_format := get_file_format(source.name):
        return suffix_format
    magic = source.read(0, 10) if source.size >= 10 else b""
    return "gguf" if magic[:4] == b"GGUF" else "safetensors" if magic[4:] == b'\0\0\0\0{"' else None


def check_bytes(subject: str, first: ByteSource, second: ByteSource) -> list[Check]:
    """Compare two files as UTF-8 text if both are small, else by their first differing bytes."""
    size_check = check_sizes(subject, first, second)
    if (offset := _find_first_difference(first, second)) is None:
        return [size_check, check_equal(DiffCode.BYTES, subject, "every byte", None, None)]
    if max(first.size, second.size) <= _MAX_TEXT_BYTES:
        with suppress(UnicodeDecodeError):
            expected, actual = (side.read_all(_MAX_TEXT_BYTES).decode() for side in (first, second))
            return [size_check, check_equal(DiffCode.TEXT, subject, "text", expected, actual)]
    expected, actual = (
        repr(side.read(offset, min(32, side.size - offset))) if offset < side.size else "end of file"
        for side in (first, second)
    )
    return [size_check, create_mismatch(DiffCode.BYTES, subject, f"bytes from {offset:,} on", expected, actual)]


def _find_first_difference(first: ByteSource, second: ByteSource) -> int | None:
    offset, common_size = 0, min(first.size, second.size)
    for chunks in zip(first.iter_chunks(0, common_size), second.iter_chunks(0, common_size), strict=True):
        if chunks[0] != chunks[1]:
            return offset + len(os.path.commonprefix(chunks))  # noqa: RUF071
        offset += len(chunks[0])
    return None if first.size == second.size else common_size


def _find_common_remote_digest(first: ByteSource, second: ByteSource) -> str | None:
    """Return the sha256 if the Hub's metadata shows that the files are equal, which avoids a download."""
    hub_digests = [side.hub_sha256 for side in (first, second) if side.remote]
    if not hub_digests or not all(hub_digests) or first.size != second.size:
        return None
    digest = get_source_sha256(first)
    return digest if digest == get_source_sha256(second) else None
