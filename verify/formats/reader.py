"""Reads a GGUF or safetensors header, and identifies a file that is neither."""

from pathlib import Path

from samebits._verify.formats import gguf, safetensors
from samebits._verify.formats.file_kinds import FileKind, describe_wrong_kind
from samebits._verify.formats.header import CorruptHeaderError, Format, Header, PrefixBuffer
from samebits._verify.storage.local import LocalFile

_FORMATS_BY_SUFFIX: dict[str, Format] = {".gguf": "gguf", ".safetensors": "safetensors"}
_PARSERS = {"gguf": gguf.parse_header, "safetensors": safetensors.parse_header}
_MAX_SERVER_MESSAGE_BYTES = 2000


def get_file_format(name: str) -> Format | None:
    """Return the format that the extension of `name` implies, or None."""
    return _FORMATS_BY_SUFFIX.get(Path(name).suffix.lower())


def read_header(prefix: PrefixBuffer, file_format: Format) -> Header:
    """Parse the header. Raise CorruptHeaderError if it is invalid."""
    header = Header(file_format)
    try:
        _PARSERS[file_format](prefix, header)
    except ValueError as error:
        reason = _detect_wrong_file_type(prefix, file_format) or f"not a valid {file_format} file: {error}"
        raise CorruptHeaderError(prefix.source.name, reason, header) from None
    return header


def read_complete_gguf_header(prefix: PrefixBuffer) -> Header:
    """Parse a GGUF header. Also raise CorruptHeaderError if the tensor data is truncated."""
    header = read_header(prefix, "gguf")
    if truncation := header.describe_truncation(prefix.source.size):
        raise CorruptHeaderError(prefix.source.name, truncation, header)
    return header


def load_gguf_header(path: Path) -> Header:
    """Return the header of the complete GGUF at `path`."""
    with LocalFile(path) as source:
        return read_complete_gguf_header(PrefixBuffer(source))


def _detect_wrong_file_type(prefix: PrefixBuffer, file_format: Format) -> str | None:
    start = bytes(prefix.bytes[:64]).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not prefix.source.size:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model file; run `git lfs pull`"
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "an HTML or XML page, probably an error response saved by a failed download"
    if start.startswith(b"pk\3\4"):
        return "a zip archive, such as a PyTorch checkpoint"
    if len(start) >= 16 and not any(start):
        return "the file starts with zeros, probably a preallocated download that did not finish"
    if file_format == "gguf" and prefix.bytes[4:10] == b'\0\0\0\0{"':
        return "a safetensors file, not a GGUF; `samebits init` on its directory writes a recipe that converts it"
    if reason := describe_wrong_kind(prefix.bytes, FileKind.MODEL):
        return reason
    text = prefix.bytes[:_MAX_SERVER_MESSAGE_BYTES].decode("latin-1").strip()
    if 8 < len(text) < _MAX_SERVER_MESSAGE_BYTES and text.isprintable():
        return f"a line of text, probably an error response saved by a failed download: {text[:200]!r}"
    return None
