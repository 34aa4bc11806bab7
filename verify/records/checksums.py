"""Reads and writes SHA256SUMS files in the formats of `sha256sum` and `shasum`."""

import re
from collections.abc import Mapping

from samebits._pinned import __version__
from samebits._pinned.common.paths import validate_relative_name
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import LIMITS
from samebits._verify.records.file_record import FileRecord
from samebits._verify.records.manifest import FORMAT, Manifest
from samebits._verify.storage.base import ByteSource

SUMS_NAME = "SHA256SUMS"
_GNU_LINE = re.compile(r"\\?(?P<sha256>[0-9a-f]{64})[ \t][ *]?(?P<name>.+)", re.IGNORECASE)
_BSD_LINE = re.compile(r"SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<sha256>[0-9a-f]{64})", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")
_DIGEST_LIKE = re.compile("[0-9a-f]{16}", re.IGNORECASE)


def format_checksums(digests: Mapping[str, str]) -> bytes:
    """Return the SHA256SUMS content for `digests`, sorted by file name."""
    return "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(digests.items())).encode()


def is_checksum_list(name: str, content: bytes) -> bool:
    """Return whether the file `name` with this `content` is a checksum list."""
    start = decode_text(content[:4096], "replace").lstrip()
    return not start.startswith("{") and ("sha256" in name.lower() or any(map(_match_entry, start.splitlines())))


def read_checksums(source: ByteSource, name: str) -> Manifest:
    """Parse a checksum list as a files-only manifest. `name` is the list's file name, and names the release."""
    files: dict[str, FileRecord] = {}
    with convert_validation_errors(source.name):
        text = decode_text(source.read_all(LIMITS.recipe_bytes))
        for line_number, line in enumerate(_LINE_END.split(text), 1):
            if entry := _match_entry(line):
                file_name, sha256 = validate_relative_name(entry["name"].removeprefix("./")), entry["sha256"].lower()
                if files.setdefault(file_name, FileRecord(sha256=sha256)).sha256 != sha256:
                    raise ValueError(f"line {line_number}: {file_name} is already listed with another sha256")
            # Only a leading title is skipped. Skipping any other line could silently leave a file unchecked.
            elif line.strip()[:1] not in ("", "#") and (files or _DIGEST_LIKE.search(line)):
                raise ValueError(f"line {line_number}: expected 64 hexadecimal digits and a file name")
    # `sha256sum * > SHA256SUMS` may include the list itself, whose digest cannot be correct.
    files.pop(name, None)
    return Manifest(format=FORMAT, name=name, samebits=__version__, files=files)


def _match_entry(line: str) -> re.Match[str] | None:
    return _GNU_LINE.fullmatch(line.strip()) or _BSD_LINE.fullmatch(line.strip())
