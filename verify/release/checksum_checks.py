"""Checks the SHA256SUMS of a built release against its manifest."""

from collections.abc import Iterator

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.checks import Check, check_equal, create_mismatch, create_unchecked
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.files.comparison import ABSENT
from samebits._verify.files.scanner import get_source_sha256
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.checksums import SUMS_NAME, read_checksums
from samebits._verify.records.manifest import MANIFEST_NAME, Manifest
from samebits._verify.storage.base import Directory


def check_checksum_list(manifest: Manifest, directory: Directory) -> Iterator[Check]:
    """Check that the SHA256SUMS in `directory`, if any, has a correct entry for each file of `manifest`."""
    try:
        if (checksums := directory.read_file(lambda source: read_checksums(source, SUMS_NAME), SUMS_NAME)) is None:
            return
        entries = {name: record.sha256 for name, record in checksums.files.items()}
        mismatches = []
        for name in manifest.files | entries:
            entry, code = entries.get(name, ABSENT), VerifyCode.CHECKSUM_ENTRY
            if (digest := _find_digest(name, entry, manifest, directory)) not in (None, entry):
                mismatches.append(create_mismatch(code, SUMS_NAME, f"entry {name}", entry, digest, target=name))
    except Unavailable as error:
        yield create_unchecked(VerifyCode.CHECKSUM_LIST, SUMS_NAME, "entries", "readable", str(error))
    except SamebitsError as error:
        yield create_mismatch(VerifyCode.CHECKSUM_LIST, SUMS_NAME, "entries", "a checksum list", str(error))
    else:
        summary = check_equal(VerifyCode.CHECKSUM_LIST, SUMS_NAME, "entries", len(entries), len(entries))
        yield from mismatches or [summary]


def _find_digest(name: str, entry: str, manifest: Manifest, directory: Directory) -> str | None:
    """Return the digest that the entry for `name` must have, or None if there is nothing to compare."""
    if name in manifest.files:
        return manifest.files[name].sha256
    if (source := directory.open(name)) is None:
        # The manifest may be stored in another directory, or under another name.
        return None if name == MANIFEST_NAME else ABSENT
    with source:
        digest = get_source_sha256(source)
        # A manifest whose line endings or layout changed in a checkout is still the same manifest.
        if name == MANIFEST_NAME and digest != entry == compute_bytes_sha256(read_manifest(source).to_bytes()):
            return entry
    return digest
