"""Local files and directories."""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.paths import join_safe_path
from samebits._verify.storage.base import ByteSource, Directory, is_tool_metadata

# Nested directory symlinks can give a small tree exponentially many paths.
MAX_DIRECTORY_SYMLINKS = 1000


class OpenFile(ByteSource):
    """A byte source over an open binary stream."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        stream.flush()
        self.name, self.size = name, os.fstat(stream.fileno()).st_size
        self._stream, self._lock = stream, threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        # Windows has no pread, and truncating a memory-mapped file raises SIGBUS.
        with self._lock:
            self._stream.seek(offset)
            content = self._stream.read(length)
        if len(content) < length:
            raise SamebitsError(f"{self.name}: the file was truncated while it was being read")
        return content

    def close(self) -> None:
        self._stream.close()


class LocalFile(OpenFile):
    """A regular file, opened by path."""

    def __init__(self, path: Path) -> None:
        # Opening a FIFO would block indefinitely.
        if not stat.S_ISREG(path.stat().st_mode):
            raise SamebitsError(f"{path}: not a regular file")
        super().__init__(str(path), path.open("rb"))


class LocalDirectory(Directory):
    """A local directory. Paths and symlinks that leave it are rejected."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str) -> ByteSource | None:
        path = join_safe_path(self.path, name)
        if name.endswith("/"):
            os.scandir(path).close()
            raise SamebitsError(
                f"{path} is not traversed: {self.path} has over {MAX_DIRECTORY_SYMLINKS:,} directory symlinks"
            )
        return LocalFile(path) if path.is_file() else None

    def list_all_names(self) -> Iterator[str]:
        """Traverse the directory, following symlinks that stay inside it. A dangling symlink is listed."""
        if not self.path.is_dir():
            return
        symlink_count = 0
        pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
        while pending:
            prefix, ancestors = pending.pop()
            path = self.path / prefix
            if (real_path := os.path.realpath(path)) in ancestors:
                progress.log_info(f"{path} is skipped: it is a symlink to a directory that contains it")
                continue
            if prefix and path.is_symlink() and (symlink_count := symlink_count + 1) > MAX_DIRECTORY_SYMLINKS:
                yield prefix
                continue
            try:
                entries = list(join_safe_path(self.path, prefix).iterdir())
            except SamebitsError, OSError:
                if not prefix:
                    raise
                yield prefix
                continue
            for entry in entries:
                if is_tool_metadata(entry.name):
                    continue
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
                elif entry.is_file() or not entry.exists():
                    yield prefix + entry.name
                else:
                    progress.log_info(f"{entry} is skipped: it is a FIFO, socket or device")

    def __str__(self) -> str:
        return str(self.path)


def read_local_file[T](reader: Callable[[ByteSource], T], path: Path) -> T:
    """Open `path` and return the result of `reader` on it."""
    with LocalFile(path) as source:
        return reader(source)


def read_limited_bytes(path: Path, limit: int) -> bytes:
    """Return the content of `path`. Raise SamebitsError if it exceeds `limit` bytes."""
    with LocalFile(path) as source:
        return source.read_all(limit)
