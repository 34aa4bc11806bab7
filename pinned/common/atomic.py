"""Atomic file writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from samebits._pinned.common.errors import SamebitsError


@contextmanager
def open_atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a read-write stream that replaces `path` if the block exits without an error."""
    if path.exists() and not path.is_file():
        raise SamebitsError(f"{path}: cannot replace a path that is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".samebits-{secrets.token_hex(8)}.part")
    try:
        anonymous_file = _open_anonymous_file(path.parent)
        with anonymous_file or temporary_path.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if anonymous_file:
                # Python follows the /proc symlink only if `src_dir_fd` is set.
                os.link(f"/proc/self/fd/{stream.fileno()}", temporary_path, src_dir_fd=stream.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.filename is None or temporary_path.name in str(error.filename):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_anonymous_file(directory: Path) -> BinaryIO | None:
    """Open an O_TMPFILE file, which SIGKILL cannot leave behind. Return None if it is unsupported."""
    with suppress(AttributeError, OSError):
        return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`."""
    with open_atomic_file(path) as stream:
        stream.write(content)


def copy_atomically(source: Path, path: Path, mode: int | None = None) -> None:
    """Replace `path` with a copy of `source`. `mode` applies only if `path` does not exist yet."""
    with source.open("rb") as source_stream, open_atomic_file(path) as target_stream:
        if mode is not None:
            os.fchmod(target_stream.fileno(), mode)
        shutil.copyfileobj(source_stream, target_stream, 1 << 20)
