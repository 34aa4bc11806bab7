"""Identifies a file that a reader rejected, so that the error can name the right command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.encoding import decode_text
from samebits._verify.storage.base import ByteSource, Directory
from samebits._verify.storage.locations import open_location

_PREFIX_BYTES = 1 << 16


class FileKind(StrEnum):
    """A kind of input that some command reads. The value is its name in error messages."""

    DIRECTORY = "a directory"
    MODEL = "a model file"
    MANIFEST = "a manifest"
    CHECKSUM_LIST = "a checksum list"
    RECIPE = "a recipe"
    LEDGER = "a ledger"
    EVIDENCE = "a gate's evidence"
    BAKEOFF_RECORD = "a bakeoff record"
    TRAINING_LOG = "a cluster training log"


# A pattern for the first bytes of each kind, and the commands that read it. The first match decides.
_SIGNATURES = {
    FileKind.MODEL: (
        rb"\AGGUF|\A[\s\S]{4}\0{4}\{\"",
        "`samebits manifest` to record its directory, `samebits verify MANIFEST --files` to verify it, "
        "or `samebits derives` to check a quant against its source",
    ),
    FileKind.MANIFEST: (
        rb'"format"\s*:\s*"samebits-manifest/|"artifact_files"\s*:',
        "`samebits verify` to check its files, or `samebits audit` to check it without them",
    ),
    FileKind.CHECKSUM_LIST: (rb"\A[0-9a-f]{64} [ *]", "`samebits verify`"),
    FileKind.RECIPE: (rb"""^format *= *["']samebits-recipe/|^\[(steps|inputs)\.""", "`samebits reproduce`"),
    FileKind.LEDGER: (
        rb'"format"\s*:\s*"samebits-(ledger|rounds)/',
        "`samebits verify` or `samebits replay` on its release",
    ),
    FileKind.EVIDENCE: (rb'"format"\s*:\s*"samebits-(fidelity|transcripts)/', "`samebits verify` on its release"),
    FileKind.BAKEOFF_RECORD: (rb'"cap_tokens"\s*:|"anvil-serving\.', "`samebits audit`"),
    FileKind.TRAINING_LOG: (rb"\bround \d+: \d+(/\d| steps?\b)", "`samebits audit`"),
}


def describe_wrong_kind(prefix: bytes | bytearray, *expected: FileKind) -> str | None:
    """Name the kind of the file that starts with `prefix`, and its commands.

    Return None if the kind is unknown, or is one of `expected`.
    """
    prefix = bytes(prefix[:_PREFIX_BYTES])
    candidates = (prefix, decode_text(prefix, "replace").encode())
    for kind, (pattern, commands) in _SIGNATURES.items():
        if any(re.search(pattern, candidate, re.MULTILINE) for candidate in candidates):
            # A checksum list is read as a files-only manifest.
            is_expected = kind in expected or (kind is FileKind.CHECKSUM_LIST and FileKind.MANIFEST in expected)
            return None if is_expected else f"this is {kind}, not {' or '.join(expected)}; use {commands}"
    return None


@contextmanager
def explain_wrong_kind(source: ByteSource, *expected: FileKind) -> Iterator[None]:
    """If reading `source` fails and it is a known kind other than `expected`, raise an error that says so."""
    try:
        yield
    except SamebitsError as error:
        # A subclass has another cause, such as the network.
        prefix = source.read(0, min(source.size, _PREFIX_BYTES)) if type(error) is SamebitsError else b""
        if reason := describe_wrong_kind(prefix, *expected):
            raise SamebitsError(f"{source.name}: {reason}") from None
        raise


def require_directory(location: str | Path) -> Directory:
    """Open the directory `location`. For a file, raise SamebitsError that names the command for its kind."""
    if isinstance(resolved := open_location(location), Directory):
        return resolved
    with resolved, explain_wrong_kind(resolved, FileKind.DIRECTORY):
        raise SamebitsError(f"{location}: expected a directory, found a file")
