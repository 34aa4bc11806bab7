"""Writes report files. An existing file is replaced only if it is an unmodified report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Report, create_unchecked
from samebits._verify.core.codes.command import CommandCode
from samebits._verify.reports.rendering import ReportFormat, render
from samebits._verify.storage.local import LocalFile

_CHECKSUM_PREFIX = b"\n<!-- samebits report "


@contextmanager
def guard_report_files(paths: Mapping[ReportFormat, Path], title: str) -> Iterator[None]:
    """Check before the block that `paths` can be written, and write an incomplete report to them if it raises.

    The files would otherwise still show the verdict of an earlier run.
    """
    _require_replaceable(paths)
    try:
        yield
    except BaseException as error:
        check = create_unchecked(CommandCode.STOPPED, title, "stopped", None, str(error) or type(error).__name__)
        with suppress(SamebitsError, OSError):
            save_reports(Report(title, [check]), paths)
        raise


def _require_replaceable(paths: Mapping[ReportFormat, Path]) -> None:
    """Raise SamebitsError if writing `paths`, keyed by format, would lose a file."""
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise SamebitsError(f"--{' and --'.join(paths)} must name different files")
    for report_format, path in paths.items():
        if path.exists() and not is_unmodified(path):
            raise SamebitsError(
                f"{path} exists and is not an unmodified samebits report; pass another path to --{report_format}"
            )


def save_reports(report: Report, paths: Mapping[ReportFormat, Path]) -> None:
    """Write `report` to `paths`, which are keyed by format."""
    _require_replaceable(paths)
    for report_format, path in paths.items():
        write_atomically(path.resolve(), append_checksum(render(report, report_format).encode()))


def append_checksum(content: bytes) -> bytes:
    """Return `content` with the comment that `is_unmodified` checks."""
    return content + _format_checksum(content)


def _format_checksum(content: bytes) -> bytes:
    """Return a comment, valid in all three formats, with a digest of `content`.

    It distinguishes a report from a model card into which a report was pasted.
    """
    return _CHECKSUM_PREFIX + compute_bytes_sha256(content)[:16].encode() + b" -->\n"


def is_unmodified(path: Path) -> bool:
    """Return whether the file is empty, or exactly as `append_checksum` produced it."""
    with LocalFile(path) as source:
        end = max(0, source.size - len(_format_checksum(b"")))
        checksum = source.read(end, source.size - end)
        return not checksum or (
            checksum.startswith(_CHECKSUM_PREFIX) and checksum == _format_checksum(source.read(0, end))
        )
