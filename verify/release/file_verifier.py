"""Verifies one file against its record, reading only what the options require, and reports what was skipped."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from blake3 import blake3

from samebits._verify.core.checks import Check, check_equal, create_note, create_unchecked
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.core.limits import LIMITS, MIB
from samebits._verify.core.text import format_name_list
from samebits._verify.files.comparison import HUB_SHA256_CLAIM, compare_file, compare_header
from samebits._verify.files.scanner import compute_digest, scan_file, scan_header
from samebits._verify.formats.reader import get_file_format
from samebits._verify.records.file_record import FileRecord
from samebits._verify.storage.base import ByteSource

Algorithm = Literal["sha256", "blake3"]


class FileResult(NamedTuple):
    """The checks of one file, and their scope."""

    name: str
    """The file's name in the manifest."""
    checks: list[Check]
    scope: str | None = None
    """How the file was read. None if it was read and hashed in full."""
    success_label: str | None = None
    """Replaces "verified" in the report if no digest of the file was computed."""


@dataclass(frozen=True)
class FileVerifier:
    """Verifies files with one set of options."""

    cores: int
    digest: Algorithm = "sha256"
    download: bool = False

    def check_file(self, records: Mapping[str, FileRecord], source: ByteSource) -> FileResult:
        """Check `source` against the one of `records` that has its digest, or else against the first."""
        # Small files are downloaded; without a Hub digest, larger ones too.
        max_download_bytes = MIB if source.hub_sha256 else LIMITS.evidence_bytes
        if source.remote and not self.download and source.size > max_download_bytes:
            return _check_without_download(records, source)
        result = self._check_by_blake3(records, source) or self._check_by_full_scan(records, source)
        if not source.is_cached_copy:
            return result
        # The Hub's digest shows whether only the cached copy is corrupt.
        hub_checks = [_check_hub_sha256(result.name, records[result.name], source)] if source.hub_sha256 else []
        scopes = filter(None, ["read from huggingface_hub's cache, not from the Hub", result.scope])
        return FileResult(result.name, result.checks + hub_checks, "; ".join(scopes))

    def _check_by_blake3(self, records: Mapping[str, FileRecord], source: ByteSource) -> FileResult | None:
        """Check by blake3 alone. Return None if it does not apply, or differs: only a full scan finds the tensor."""
        names = {
            record.blake3: name for name, record in records.items() if record.blake3 and record.size == source.size
        }
        if self.digest != "blake3" or source.remote or not names:
            return None
        if (name := names.get(digest := compute_digest(source, blake3(max_threads=self.cores)))) is None:
            return None
        checks = _check_size_and_header(name, records[name], source)
        checks.append(check_equal(FileCode.BLAKE3, name, "blake3", records[name].blake3, digest))
        return FileResult(name, checks, "checked by blake3; sha256 and tensor digests were not computed")

    def _check_by_full_scan(self, records: Mapping[str, FileRecord], source: ByteSource) -> FileResult:
        name, first_record = next(iter(records.items()))
        file_format = first_record.contents.format if first_record.contents else get_file_format(name)
        scan = scan_file(source, file_format)
        name = _find_name_by_sha256(records, scan.record.sha256)
        is_fallback = self.digest == "blake3" and records[name].blake3 is None
        scope = "checked by sha256, because the manifest has no blake3" if is_fallback else None
        checks = compare_file(name, records[name], scan)
        if not scan.error and records[name].sha256 != scan.record.sha256:
            # Imported only on a mismatch, because it adds 10 ms to start-up.
            from samebits._verify.diff.causes import explain_mismatch

            checks += explain_mismatch(name, records[name], scan.record)
        return FileResult(name, checks, scope)


def _find_name_by_sha256(records: Mapping[str, FileRecord], sha256: str | None) -> str:
    return next((name for name, record in records.items() if record.sha256 == sha256), next(iter(records)))


def _check_without_download(records: Mapping[str, FileRecord], source: ByteSource) -> FileResult:
    record = records[name := _find_name_by_sha256(records, source.hub_sha256)]
    read_scope = "only the header was read" if record.contents or record.outline else "not read"
    digest_scope = "the sha256 that the Hub reports was used" if source.hub_sha256 else "the Hub reports no sha256"
    scope = f"{read_scope}, and {digest_scope}; sha256, blake3 and tensor digests are computed only with --download"
    checks = [_check_hub_sha256(name, record, source), *_check_size_and_header(name, record, source)]
    return FileResult(name, checks, scope, "as listed, by the Hub's sha256")


def _check_hub_sha256(name: str, record: FileRecord, source: ByteSource) -> Check:
    if source.hub_sha256 is None:
        reason = "the Hub reports none; pass --download"
        return create_unchecked(FileCode.SHA256, name, "sha256", record.sha256, reason)
    return check_equal(FileCode.HUB_SHA256, name, HUB_SHA256_CLAIM, record.sha256, source.hub_sha256, "audit")


def _check_size_and_header(name: str, record: FileRecord, source: ByteSource) -> list[Check]:
    checks = [] if record.size is None else [check_equal(FileCode.SIZE, name, "size", record.size, source.size)]
    if record.contents or record.outline:
        checks += compare_header(name, record, scan_header(source, record.contents))
    return checks


def build_scope_notes(subject: str, results: list[FileResult]) -> list[Check]:
    """Return one note for each distinct scope in `results`, naming its files."""
    by_scope: dict[str, list[str]] = {}
    for result in results:
        if result.scope:
            by_scope.setdefault(result.scope, []).append(result.name)
    return [
        create_note(VerifyCode.SCOPE, subject, "scope", f"{format_name_list(names)}: {scope}")
        for scope, names in by_scope.items()
    ]
