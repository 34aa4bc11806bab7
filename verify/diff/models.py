"""Compare the headers, padding and tensors of two models, each of which may be sharded."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from blake3 import blake3

from samebits._pinned.common import progress
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.core.checks import Check, check_equal, create_unchecked
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.diff.difference import (
    Difference,
    check_sizes,
    check_structure,
    drop_implied_mismatches,
    mark_tensors_unchecked,
)
from samebits._verify.diff.metadata import expand_metadata_check
from samebits._verify.diff.tensors import TensorChange, compare_across_types, compare_blocks, is_quantized
from samebits._verify.files.comparison import compare_contents
from samebits._verify.files.scanner import FileScan, build_contents
from samebits._verify.formats.split import GgufModel, Shard, StoredTensor
from samebits._verify.records.file_record import Contents, FileRecord

_MAX_CONCURRENT_REQUESTS = 6


def compare_models(subject: str, first: GgufModel, second: GgufModel, *, headers_only: bool) -> Difference:
    """Compare two models. If `headers_only` is set, tensor data is reported as unchecked."""
    are_single_files = len(first.shards) == len(second.shards) == 1
    first_contents, second_contents = (
        _build_contents(side, are_single_files, headers_only) for side in (first, second)
    )
    contents = first_contents, second_contents
    scan = FileScan(FileRecord.model_construct(sha256="", contents=second_contents))
    checks = [
        expand_metadata_check(check, first, second) if check.code is FileCode.KEY and check.status != "ok" else check
        for check in drop_implied_mismatches(compare_contents(subject, first_contents, scan))
        if are_single_files or check.code not in (FileCode.HEADER_BYTES, FileCode.DATA_OFFSET)
    ]
    if are_single_files:
        errors = (side.header.describe_truncation(side.prefix.source.size) for side in (first, second))
        checks += [check_structure(subject, *errors), check_sizes(subject, first.prefix.source, second.prefix.source)]
    else:
        checks.append(check_equal(DiffCode.SHARDS, subject, "shards", len(first.shards), len(second.shards)))
    if headers_only:
        checks = mark_tensors_unchecked(checks, first.tensors, "not read")
        unchecked = create_unchecked(DiffCode.DATA, subject, "data", None, "only the headers were read")
        return Difference(subject, [*checks, unchecked], contents)

    is_remote = first.prefix.source.remote or second.prefix.source.remote
    with progress.track_bytes(f"compare {subject}", sum(tensor.size for tensor in first_contents.tensors)) as advance:
        compare_data = partial(_compare_tensor_data, first=first, second=second, advance=advance)
        results = map_in_threads(compare_data, checks, _MAX_CONCURRENT_REQUESTS if is_remote else None)
    changes = {check.target or "": change for check, change in results if change}
    return Difference(subject, [check for check, _ in results], contents, changes)


def _compare_tensor_data(
    check: Check, first: GgufModel, second: GgufModel, advance: Callable[[int], None]
) -> tuple[Check, TensorChange | None]:
    """Extend the check of a tensor's table entry to its data. Other checks are returned unchanged."""
    name = check.target or ""
    if check.code is not FileCode.TENSOR or name not in first.tensors or name not in second.tensors:
        return check, None
    pair = first.tensors[name], second.tensors[name]
    first_entry, second_entry = (stored.tensor for stored in pair)
    if first_entry.shape != second_entry.shape:
        return check, None
    if any(map(_is_truncated, pair)):
        expected, actual = (
            {"type": stored.tensor.type, "data": "cut off" if _is_truncated(stored) else "whole"} for stored in pair
        )
        return replace(check, status="mismatch", expected=expected, actual=actual), None
    if first_entry.type != second_entry.type:
        change = compare_across_types(*pair)
    elif first_entry.size != second_entry.size:
        return check, None
    elif not (change := compare_blocks(*pair, advance)).changed_count:
        entry = {"type": first_entry.type, "shape": first_entry.shape}
        return replace(check, expected=entry, actual=entry), None
    return _describe_change(check, change, *pair), change


def _build_contents(model: GgufModel, is_single_file: bool, headers_only: bool) -> Contents:
    tensors = [stored.tensor._replace(offset=0) for stored in model.tensors.values()]
    header = replace(model.header, tensors=tensors, fields=model.header.fields if is_single_file else model.fields)
    padding = _hash_nonzero_padding(model.shards[0]) if is_single_file and not headers_only else {}
    return build_contents(header, model.prefix, {}, padding)


def _hash_nonzero_padding(shard: Shard) -> dict[str, str]:
    padding = {}
    for location, start, stop in shard.header.iter_gaps(shard.source.size):
        digest, is_zero = blake3(), True
        for chunk in shard.source.iter_chunks(start, stop):
            digest.update(chunk)
            is_zero = is_zero and chunk.count(0) == len(chunk)
        if not is_zero:
            padding[location] = digest.hexdigest()
    return padding


def _is_truncated(stored: StoredTensor) -> bool:
    return stored.start + stored.tensor.size > stored.shard.source.size


def _describe_change(check: Check, change: TensorChange, first: StoredTensor, second: StoredTensor) -> Check:
    expected_fields: dict[str, object] = {"type": first.tensor.type}
    actual_fields: dict[str, object] = {"type": second.tensor.type}
    if change.changed_count:
        expected_fields["blocks" if is_quantized(first.tensor.type) else "values"] = change.block_count
        actual_fields |= {
            "changed": change.changed_count,
            "share": _round_significant(change.changed_count / change.block_count),
            "first at byte": second.start + (change.first_offset or 0),
        }
    if change.error:
        actual_fields |= {
            "relative error": _round_significant(change.error.relative),
            "largest error": _round_significant(change.error.max_absolute),
            "weights measured": change.error.weight_count,
        }
    return replace(check, status="mismatch", expected=expected_fields, actual=actual_fields)


def _round_significant(value: float) -> float | str:
    return float(f"{value:.3g}") if math.isfinite(value) else "not finite"
