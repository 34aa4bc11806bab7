"""Explains differing step outputs with `diff`. These are notes: only digests decide the verdict.

Import this module on demand: it loads numpy, which a matching rebuild does not need.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.engine.store import Store
from samebits._reproduce.release.check_factories import create_note
from samebits._reproduce.release.published import PublishedRelease
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.diff.causes import explain_difference
from samebits._verify.diff.difference import Difference, compare_records
from samebits._verify.diff.files import compare_files
from samebits._verify.records.file_record import FileRecord
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.local import LocalFile


def diagnose_build_difference(subject: str, first: str, second: str, store: Store) -> Iterator[Check]:
    """Yield notes on how two store files differ. `first` and `second` are their sha256 digests."""
    difference = _compare_stored_files(subject, first, second, store)
    yield from map(_convert_to_note, difference.mismatches.values())
    yield from explain_difference(difference, ("the first build", "the second build"))


def diagnose_published_difference(name: str, rebuilt: Manifest, published: PublishedRelease) -> Iterator[Check]:
    """Yield notes on how the outputs of step `name` differ from the published files, or from their records."""
    recorded, actual, store = published.manifest.steps[name], rebuilt.steps[name], published.builder.store
    with suppress(SamebitsError):
        published.fetch_outputs(name)
    for output, sha256 in recorded.outputs.items():
        if actual.outputs.get(output, sha256) == sha256:
            continue
        subject = recorded.published.get(output, f"step {name}: {output}")
        rebuilt_record = rebuilt.files.get(actual.published.get(output, ""))
        if store.has_file(sha256):
            difference = _compare_stored_files(subject, sha256, actual.outputs[output], store)
            # Report only what the manifest's digests cannot show.
            for check in difference.mismatches.values():
                is_measured = check.code is FileCode.TENSOR and check.target in difference.changes
                if is_measured or check.code is DiffCode.TEXT or _is_long_value(check, rebuilt_record):
                    yield _convert_to_note(check)
        elif rebuilt_record and subject in published.manifest.files:
            difference = compare_records(subject, published.manifest.files[subject], rebuilt_record)
            message = "the published copy is unavailable; with --files, the size of each change is measured"
            yield create_note(RebuildCode.RECORD_ONLY, subject, "compared by its record", message)
        else:
            continue
        yield from explain_difference(difference, ("the published file", "the rebuilt file"))


def _compare_stored_files(subject: str, first: str, second: str, store: Store) -> Difference:
    with LocalFile(store.get_path(first)) as first_file, LocalFile(store.get_path(second)) as second_file:
        return compare_files(subject, first_file, second_file)


def _convert_to_note(check: Check) -> Check:
    return replace(check, status="note", depth="reproduce")


def _is_long_value(check: Check, record: FileRecord | None) -> bool:
    fields = record.contents.fields if record and record.contents else []
    return check.code is FileCode.KEY and any(field.key == check.target and field.sha256 for field in fields)
