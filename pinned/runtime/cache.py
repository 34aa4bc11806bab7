"""The cache directory. It is safe for concurrent processes, any of which may be killed."""

import os
import re
import secrets
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from samebits._pinned.common.errors import OfflineError, Unavailable

SCRATCH_NAME_PATTERN = "[0-9a-f]{16}"


@dataclass(frozen=True)
class Cache:
    """The cache at `root`. If `offline`, a cache miss is an error."""

    root: Path
    offline: bool = False

    @classmethod
    def from_environment(cls, *, offline: bool = False) -> Cache:
        """Return the cache at SAMEBITS_CACHE, or else in the user's cache directory."""
        from platformdirs import user_cache_path

        root = os.environ.get("SAMEBITS_CACHE") or user_cache_path("samebits")
        return cls(Path(root).expanduser().resolve(), offline)

    def require_network(self, resource: object) -> None:
        """Raise OfflineError in offline mode. `resource` names the download in the message."""
        if self.offline:
            raise OfflineError(f"{resource} is not in the cache at {self.root}; run once without --offline")

    @contextmanager
    def lock(self, name: str) -> Iterator[int]:
        """Hold the exclusive file lock `name`. A child process that inherits the descriptor holds it too."""
        directory = self.root / "locks"
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_file(directory / name, os.O_CREAT) as descriptor:
            yield descriptor

    def protect_from_pruning(self, owner: object) -> None:
        """Hold a shared lock that blocks pruning until `owner` is garbage collected."""
        stack = ExitStack()
        # A cache that cannot be opened has nothing to protect, and fails on first use.
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock_file(self.root, shared=True))
        weakref.finalize(owner, stack.close)

    @contextmanager
    def lock_for_pruning(self) -> Iterator[None]:
        """Lock the whole cache, or raise Unavailable if it is in use. Processes that start meanwhile wait."""
        with ExitStack() as stack:
            try:
                stack.enter_context(_lock_file(self.root, wait=False))
            except BlockingIOError:
                raise Unavailable(f"cannot prune {self.root} while another samebits process is using it") from None
            yield

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        """Yield a temporary directory on the cache's file system. After a kill, the next run removes it."""
        directory = self.root / "scratch" / secrets.token_hex(8)
        self.remove_stale_scratch()
        with ExitStack() as stack:
            with self.lock("scratch"):
                directory.mkdir(parents=True)
                stack.enter_context(_lock_file(directory))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            yield directory

    def remove_stale_scratch(self) -> None:
        """Remove unlocked scratch directories. Other names are skipped, since they may be the user's files."""
        directories = [path for path in self.root.glob("scratch/*") if re.fullmatch(SCRATCH_NAME_PATTERN, path.name)]
        if directories:
            with self.lock("scratch"):
                for directory in directories:
                    with suppress(OSError), _lock_file(directory, wait=False):
                        shutil.rmtree(directory)

    def get_or_create_directory(self, name: str, create: Callable[[Path], None]) -> Path:
        """Return the cached directory `name`. If it is absent, `create` writes it to a path that is then renamed."""
        directory = self.root / name
        if not directory.exists():
            with self.lock(name.replace("/", "-")), self.create_scratch_directory() as scratch:
                if not directory.exists():
                    create(scratch / "new")
                    os.sync()
                    directory.parent.mkdir(parents=True, exist_ok=True)
                    (scratch / "new").rename(directory)
        return mark_used(directory).resolve()


def mark_used(path: Path) -> Path:
    """Update the modification time of `path`, which pruning uses. The cache may be read-only."""
    with suppress(OSError):
        os.utime(path)
    return path


@contextmanager
def _lock_file(path: Path, flags: int = 0, *, wait: bool = True, shared: bool = False) -> Iterator[int]:
    if sys.platform == "win32":
        raise Unavailable("the cache is not supported on Windows; use WSL for commands that need it")
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | flags, 0o666)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)
