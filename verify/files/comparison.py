"""Compares a scanned file with its manifest record, and reports every difference."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from samebits._verify.core.checks import Check, CheckCode, Depth, Status, check_equal, create_check, create_mismatch
from samebits._verify.core.codes.files import FileCode
from samebits._verify.files.scanner import FileScan, HeaderScan
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.records.file_record import Contents, FieldRecord, FileRecord, Outline, TensorRecord

ABSENT = "(absent)"
HUB_SHA256_CLAIM = "sha256 as the Hub states it"


def check_saved_value(
    code: CheckCode,
    subject: str,
    claim: str,
    recorded: object,
    actual: object,
    depth: Depth = "verify",
    *,
    target: str | None = None,
) -> Check:
    """Like `check_equal`, for untyped manifest JSON whose numbers another tool may have saved as strings."""
    is_equal = recorded == actual or recorded == json.loads(json.dumps(actual), parse_int=str, parse_float=str)
    return create_check("ok" if is_equal else "mismatch", code, subject, claim, recorded, actual, depth, target=target)


def compare_file(name: str, expected: FileRecord, scan: FileScan, depth: Depth = "verify") -> list[Check]:
    """Compare the size, digests and contents in `scan` with the `expected` record of file `name`."""
    actual = scan.record
    checks = list(_compare_attributes(name, expected, actual, FileCode.SIZE, FileCode.SHA256, FileCode.BLAKE3))
    if expected.contents and actual.contents:
        checks += _compare_structure(name, expected.contents, actual.contents, scan)
    elif expected.contents and not scan.error:
        checks.append(_build_structure_mismatch(name, expected.contents.format, "another format"))
    elif scan.error and expected.sha256 != actual.sha256:
        checks.append(_build_structure_mismatch(name, "a complete file", scan.error))
    if expected.outline and actual.contents and scan.is_header_complete:
        checks += _compare_outline(name, expected.outline, actual.contents)
    elif expected.outline and expected.sha256 == actual.sha256:
        checks.append(_build_structure_mismatch(name, "a GGUF", scan.error))
    return checks if depth == "verify" else [replace(check, depth=depth) for check in checks]


def compare_contents(name: str, expected: Contents, scan: FileScan) -> list[Check]:
    """Compare the header fields, tensors and layout in `scan` with `expected`."""
    assert scan.record.contents
    return _compare_structure(name, expected, scan.record.contents, scan)


def compare_header(name: str, expected: FileRecord, scan: HeaderScan) -> list[Check]:
    """Compare a header-only scan with the `expected` record of file `name`.

    No tensor passes individually, because its data was not read. One check covers the tensor table.
    """
    if expected.contents is None:
        checks = [_build_structure_mismatch(name, "a complete GGUF", scan.error)] if scan.error else []
        if expected.outline and scan.is_header_complete:
            checks += _compare_outline(name, expected.outline, scan.contents)
        return checks
    table = _strip_digests(expected.contents.tensors)
    contents = expected.contents.model_copy(update={"tensors": table, "nonzero_padding": {}})
    checks = _compare_structure(name, contents, scan.contents, scan)
    checks = [check for check in checks if check.status != "ok" or check.code is not FileCode.TENSOR]
    if scan.is_header_complete and all(check.code is not FileCode.TENSOR for check in checks):
        summary = f"names, types, shapes and offsets of {len(table):,} tensors"
        checks.append(check_equal(FileCode.TENSOR_TABLE, name, "table of tensors", summary, summary))
    return checks


def _build_structure_mismatch(name: str, expected: str, error: str | None) -> Check:
    return create_mismatch(FileCode.STRUCTURE, name, "structure", expected, error)


def _strip_digests(tensors: Iterable[TensorRecord]) -> list[TensorRecord]:
    return [tensor.model_copy(update={"blake3": None}) for tensor in tensors]


def _compare_attributes(name: str, expected: object, actual: object, *codes: FileCode) -> Iterator[Check]:
    """Compare the attribute `X` for each code `file.X` in `codes`, if `expected` records it."""
    for code in codes:
        attribute = code.removeprefix("file.")
        if (value := getattr(expected, attribute)) is not None:
            yield check_equal(code, name, attribute.replace("_", " "), value, getattr(actual, attribute))


def _compare_structure(name: str, expected: Contents, actual: Contents, scan: FileScan | HeaderScan) -> list[Check]:
    if not scan.is_header_complete:
        return list(_compare_partial_header(name, expected, actual, scan.error))
    checks = [_build_structure_mismatch(name, "a complete file", scan.error)] if scan.error else []
    checks += compare_fields(name, expected.fields, actual.fields)
    checks += _compare_tensors(name, expected.tensors, actual.tensors)
    checks += _compare_layout(name, expected, actual)
    # The header digest changes with any edit, so its mismatch is reported only if no other check fails.
    header = check_equal(FileCode.HEADER_BYTES, name, "header bytes", expected.header_blake3, actual.header_blake3)
    if header.status == "ok" or all(check.status == "ok" for check in checks):
        checks.append(header)
    return checks


def _compare_layout(name: str, expected: Contents, actual: Contents) -> Iterator[Check]:
    codes = FileCode.FORMAT, FileCode.VERSION, FileCode.BYTE_ORDER, FileCode.DATA_OFFSET, FileCode.BLOCK_ORDER
    yield from _compare_attributes(name, expected, actual, *codes)
    pair = (expected, actual)
    keys = ([field.key for field in contents.fields] for contents in pair)
    yield check_equal(FileCode.KEY_ORDER, name, "key order", *_find_order_difference(*keys))
    names = ([tensor.name for tensor in contents.tensors] for contents in pair)
    yield check_equal(FileCode.TENSOR_ORDER, name, "tensor order", *_find_order_difference(*names))
    shares = ({share.type: share.model_dump(exclude={"type"}) for share in contents.types} for contents in pair)
    yield from _compare_mappings(name, FileCode.TYPE_SHARE, "type {}", ABSENT, next(shares), next(shares))
    padding = expected.nonzero_padding, actual.nonzero_padding
    yield from _compare_mappings(name, FileCode.PADDING, "padding {}", "zeros", *padding)


def _compare_mappings[T](
    name: str, code: FileCode, claim: str, default: object, expected: dict[str, T], actual: dict[str, T]
) -> Iterator[Check]:
    """Yield a check for each key of either mapping. The key replaces `{}` in `claim`."""
    for key in expected | actual:
        values = expected.get(key, default), actual.get(key, default)
        yield check_equal(code, name, claim.format(key), *values, target=key)


def _find_order_difference(expected: list[str], actual: list[str]) -> tuple[str, str]:
    """Describe the first index at which the orders differ. Names in only one list are reported elsewhere."""
    is_common = (set(expected) & set(actual)).__contains__
    pairs = zip(filter(is_common, expected), filter(is_common, actual), strict=False)
    for index, (expected_name, actual_name) in enumerate(pairs):
        if expected_name != actual_name:
            return f"{expected_name} at index {index}", f"{actual_name} at index {index}"
    return "as listed", "as listed"


def compare_fields(name: str, expected: Iterable[FieldRecord], actual: Sequence[FieldRecord]) -> Iterator[Check]:
    """Yield one check for each metadata key in `expected` or `actual`."""
    actual_by_key = {field.key: field for field in actual}
    for field in expected:
        key, type_name = field.key, field.type
        actual_field = actual_by_key.pop(key, None)
        expected_value = _get_display_value(field)
        actual_value = _get_display_value(actual_field) if actual_field else ABSENT
        status: Status = "mismatch"
        if actual_field and actual_field.type != type_name:
            expected_value, actual_value = f"{type_name} {expected_value}", f"{actual_field.type} {actual_value}"
        elif actual_field and _normalize_value(expected_value, type_name) == _normalize_value(actual_value, type_name):
            status = "ok"
        yield create_check(status, FileCode.KEY, name, f"kv {key}", expected_value, actual_value, target=key)
    for key, field in actual_by_key.items():
        yield create_mismatch(FileCode.KEY, name, f"kv {key}", ABSENT, _get_display_value(field), target=key)


def _get_display_value(field: FieldRecord) -> object:
    if field.sha256 is None and field.length is None:
        return field.value
    return field.model_dump(include={"value", "length", "sha256"}, exclude_none=True)


def _normalize_value(value: object, type_name: str) -> str:
    """Serialize `value` for exact comparison: -0.0 differs from 0.0, and true from 1.

    Other tools may save the float 1.0 as 1, or a number as a string, so those are normalized by `type_name`.
    """
    if isinstance(value, list):
        return ",".join(_normalize_value(element, type_name) for element in value) + f"[{len(value)}]"
    with suppress(ValueError):
        if "float" in type_name and type(value) in (int, str):
            value = float(str(value))
        elif "int" in type_name and isinstance(value, str):
            value = int(value)
    return json.dumps(value)


def _compare_tensors(name: str, expected: Iterable[TensorRecord], actual: Sequence[TensorRecord]) -> Iterator[Check]:
    actual_by_name = {tensor.name: tensor for tensor in actual}
    for tensor in expected:
        values: list[object] = [f"{tensor.type} {list(tensor.shape)}", ABSENT]
        if actual_tensor := actual_by_name.pop(tensor.name, None):
            keys = ["type", "shape", "offset", "size"] + ["blake3"] * (tensor.blake3 is not None)
            keys = [key for key in keys if getattr(tensor, key) != getattr(actual_tensor, key)] or keys
            values = [{key: getattr(record, key) for key in keys} for record in (tensor, actual_tensor)]
        yield check_equal(FileCode.TENSOR, name, f"tensor {tensor.name}", values[0], values[1], target=tensor.name)
    for tensor in actual_by_name.values():
        description = f"{tensor.type} {list(tensor.shape)}"
        yield create_mismatch(FileCode.TENSOR, name, f"tensor {tensor.name}", ABSENT, description, target=tensor.name)


def _compare_partial_header(name: str, expected: Contents, actual: Contents, error: str | None) -> Iterator[Check]:
    """Compare the entries that were parsed, and report the first entry that could not be."""
    key_count, tensor_count = len(actual.fields), len(actual.tensors)
    yield from compare_fields(name, expected.fields[:key_count], actual.fields)
    tensor_checks = _compare_tensors(name, _strip_digests(expected.tensors[:tensor_count]), actual.tensors)
    yield from (check for check in tensor_checks if check.status != "ok")
    unread = [(f"structure, from key {field.key} on", field.key) for field in expected.fields[key_count:]]
    unread += [(f"structure, from tensor {entry.name} on", entry.name) for entry in expected.tensors[tensor_count:]]
    claim, target = unread[0] if unread and (key_count or tensor_count or actual.version) else ("structure", None)
    yield create_mismatch(FileCode.STRUCTURE, name, claim, f"a {expected.format} header", error, target=target)


def _compare_outline(name: str, outline: Outline, actual: Contents) -> Iterator[Check]:
    """Yield a check for each fact in `outline`: block order, type counts, type shares and metadata values."""
    yield from _compare_attributes(name, outline, actual, FileCode.BLOCK_ORDER)
    if outline.type_counts:
        counts = {share.type: share.tensors for share in actual.types}
        yield from _compare_mappings(name, FileCode.TYPE_COUNT, "type {}: tensors", 0, outline.type_counts, counts)
    total_bytes = sum(share.bytes for share in actual.types) or 1
    fractions = {share.type: share.bytes / total_bytes for share in actual.types}
    for type_name, recorded in outline.type_shares.items():
        fraction, claim = fractions.get(type_name, 0), f"type {type_name}: share"
        status: Status = "ok" if abs(fraction - recorded) <= get_rounding_error(recorded, 2) else "mismatch"
        yield create_check(status, FileCode.TYPE_SHARE, name, claim, recorded, round(fraction, 6), target=type_name)
    values = {field.key: field.value for field in actual.fields}
    for template, value in outline.fields.items():
        key = template.replace("{arch}", str(values.get("general.architecture")))
        yield check_equal(FileCode.KEY, name, f"kv {key}", value, values.get(key, ABSENT), target=key)
