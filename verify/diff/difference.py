"""The difference between two files, computed from their bytes or from their manifest records."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property

from samebits._verify.core.checks import Check, CheckCode, Depth, check_equal
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.diff.tensors import TensorChange
from samebits._verify.files.comparison import ABSENT, compare_file
from samebits._verify.files.scanner import FileScan
from samebits._verify.records.file_record import Contents, FileRecord
from samebits._verify.storage.base import ByteSource

SIDES = ("A", "B")
INTACT = "a whole file"
"""The value of a structure check for a valid file."""


@dataclass(frozen=True)
class Difference:
    """The checks that compare two files or models, with the data from which causes are inferred."""

    subject: str
    checks: list[Check]
    contents: tuple[Contents, Contents] | None = None
    changes: dict[str, TensorChange] = field(default_factory=dict)
    """The changes of the tensors whose bytes were read and differ, by name."""

    @cached_property
    def mismatches(self) -> dict[CheckCode, Check]:
        """One failed check for each code that has any."""
        return {check.code: check for check in self.checks if check.status == "mismatch"}

    @cached_property
    def tensor_types(self) -> dict[str, tuple[str, str]]:
        """The pair of types of each tensor that has the same shape on both sides."""
        if self.contents is None:
            return {}
        second_types = {(tensor.name, tensor.shape): tensor.type for tensor in self.contents[1].tensors}
        return {
            tensor.name: (tensor.type, second_types[tensor.name, tensor.shape])
            for tensor in self.contents[0].tensors
            if (tensor.name, tensor.shape) in second_types
        }

    def list_mismatch_targets(self, code: CheckCode) -> list[str]:
        """Return the targets of the failed checks that have `code`."""
        return [check.target or "" for check in self.checks if check.code is code and check.status == "mismatch"]

    def get_metadata_values(self, key: str) -> list[object]:
        """Return the value of `key` on each side, or None where it is absent."""
        return [side.get_value(key) for side in self.contents or ()]


def compare_records(name: str, first: FileRecord, second: FileRecord) -> Difference:
    """Compare the fields that both records have. Tensor offsets are ignored: they follow from order and sizes."""
    ignored = dict.fromkeys(["outline", *(part for part in ("size", "blake3") if getattr(second, part) is None)])
    expected, actual = (
        record.model_copy(update=ignored | {"contents": record.contents and _clear_offsets(record.contents)})
        for record in (first, second)
    )
    checks = drop_implied_mismatches(compare_file(name, expected, FileScan(actual), "audit"))
    if first.sha256 != second.sha256:
        sides = filter(None, (first.contents, second.contents))
        names_without_digest = {tensor.name for side in sides for tensor in side.tensors if tensor.blake3 is None}
        checks = mark_tensors_unchecked(checks, names_without_digest, "no digest is recorded for this tensor")
    if first.outline and second.outline:
        second_outline = second.outline.model_dump(mode="json")
        checks += [
            check_equal(DiffCode.OUTLINE, name, f"outline of {key}", value, second_outline[key], "audit", target=key)
            for key, value in first.outline.model_dump(mode="json").items()
        ]
    contents = (expected.contents, actual.contents) if expected.contents and actual.contents else None
    return Difference(name, checks, contents)


def mark_tensors_unchecked(checks: list[Check], names: Container[str], reason: str) -> list[Check]:
    """Return `checks`, with each passed check of a tensor in `names` changed to `unchecked`."""
    return [
        replace(check, status="unchecked", actual=reason)
        if check.code is FileCode.TENSOR and check.target in names and check.status == "ok"
        else check
        for check in checks
    ]


def check_presence(name: str, label: str, is_in_first: bool, depth: Depth = "verify") -> Difference:
    """Return the difference for a file that is on one side only. `label` is the value of the side that has it."""
    expected, actual = (label, ABSENT) if is_in_first else (ABSENT, label)
    return Difference(name, [check_equal(FileCode.PRESENCE, name, "file", expected, actual, depth)])


def check_sizes(subject: str, first: ByteSource, second: ByteSource) -> Check:
    """Compare the sizes of two files."""
    return check_equal(FileCode.SIZE, subject, "size", first.size, second.size)


def check_structure(subject: str, first_error: str | None, second_error: str | None) -> Check:
    """Compare the parse errors of two model files. An error of None means that the file is valid."""
    return check_equal(FileCode.STRUCTURE, subject, "structure", first_error or INTACT, second_error or INTACT)


def drop_implied_mismatches(checks: list[Check]) -> list[Check]:
    """Drop mismatches of per-type totals and of the data offset, if a metadata or tensor mismatch implies them."""
    if any(check.status == "mismatch" and check.code in (FileCode.TENSOR, FileCode.KEY) for check in checks):
        implied_codes = (FileCode.TYPE_SHARE, FileCode.DATA_OFFSET)
        return [check for check in checks if check.status != "mismatch" or check.code not in implied_codes]
    return checks


def _clear_offsets(contents: Contents) -> Contents:
    tensors = [tensor.model_copy(update={"offset": 0}) for tensor in contents.tensors]
    return contents.model_copy(update={"tensors": tensors})
