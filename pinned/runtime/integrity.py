"""Detects damage to cached programs and directories before they are used."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import copy_atomically, write_atomically
from samebits._pinned.common.digests import compute_file_blake3
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime.cache import Cache


def install_program(source: Path, path: Path) -> None:
    """Replace `path` with a copy of `source`, and record the digest of `source` beside it."""
    digest = compute_file_blake3(source)
    copy_atomically(source, path, mode=0o755)
    # A replaced file keeps its mode, which may be the damage.
    path.chmod(0o755)
    write_atomically(_get_digest_path(path), digest.encode())


def read_recorded_digest(path: Path) -> str | None:
    """Return the digest that `install_program` recorded for `path`, or None."""
    with suppress(OSError):
        if re.fullmatch(b"[0-9a-f]{64}", digest := _get_digest_path(path).read_bytes()):
            return digest.decode()
    return None


def is_program_intact(path: Path) -> bool:
    """Return whether `path` is executable and has its recorded digest. A program without a record is not."""
    with suppress(OSError):
        return os.access(path, os.X_OK) and read_recorded_digest(path) == compute_file_blake3(path)
    return False


@contextmanager
def require_unchanged_programs(paths: Iterable[Path]) -> Iterator[None]:
    """Raise Unavailable if a program changed during the block, in place of any error that this caused.

    The modification time reveals a change that was undone. Nix's programs have no recorded digest.
    """
    mtimes = {path: path.stat().st_mtime_ns for path in paths if read_recorded_digest(path)}
    try:
        yield
    finally:
        for path, mtime in mtimes.items():
            if not is_program_intact(path) or path.stat().st_mtime_ns != mtime:
                raise Unavailable(f"{path} changed while it was in use, so the result is discarded; run again")


def _get_digest_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.blake3")


def provide_intact_directory(cache: Cache, provide: Callable[[], Path], verify: Callable[[Path], bool]) -> Path:
    """Return the cached directory from `provide`, recreated if `verify` finds it damaged.

    `verify` reads every file, so it runs only if a name, size, mode or modification time has changed since
    it last passed.
    """
    directory = provide()
    if _has_current_stamp(directory):
        return directory
    with cache.lock(f"verify-{directory.name}"):
        if not _has_current_stamp(directory := provide()):
            with progress.track_bytes(f"verify {directory.name}", 1):
                is_intact = verify(directory)
            if not is_intact:
                progress.log_info(f"{directory} is damaged; replacing it.")
                with cache.create_scratch_directory() as scratch:
                    directory.rename(scratch / "damaged")
                directory = provide()
            # The cache may be read-only.
            with suppress(OSError):
                write_atomically(_get_stamp_path(directory), _hash_metadata(directory))
    return directory


def _get_stamp_path(directory: Path) -> Path:
    return directory.parent / ".verified" / directory.name


def _has_current_stamp(directory: Path) -> bool:
    with suppress(OSError):
        return _get_stamp_path(directory).read_bytes() == _hash_metadata(directory)
    return False


def _hash_metadata(directory: Path) -> bytes:
    def list_files(path: str) -> Iterator[str]:
        with os.scandir(path) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield f"{entry.path} {status.st_size} {status.st_mode} {status.st_mtime_ns}"
                elif entry.name != "__pycache__":
                    yield from list_files(entry.path)

    return hashlib.sha256(os.fsencode("\n".join(sorted(list_files(str(directory)))))).hexdigest().encode()
