"""User-facing errors. Each message names the file and the cause."""

import errno


class SamebitsError(Exception):
    """Invalid usage or unreadable input."""

    exit_code = 2

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without `__init__`, whose parameters differ from `args` in subclasses. Process pools need this."""
        return type(self).__new__, (type(self), *self.args), self.__dict__


class Unavailable(SamebitsError):
    """A required resource is unavailable, so the result is incomplete and not a mismatch."""

    exit_code = 3


class Mismatch(SamebitsError):
    """A mismatch that stops the work before a report can be produced."""

    exit_code = 1


class OfflineError(Unavailable):
    """A resource is not cached, and downloads are disabled."""


class UnsafePathError(SamebitsError):
    """A symlink points outside the directory that it must stay in."""


class DigestMismatchError(SamebitsError):
    """A downloaded or local input does not have its pinned digest."""

    def __init__(self, resource: object, expected: str, actual: str) -> None:
        self.expected, self.actual = expected, actual
        super().__init__(f"{resource} has the wrong digest\n  expected {expected}\n  actual   {actual}")


def from_os_error(error: OSError) -> SamebitsError:
    """Convert `error` to Unavailable if the disk is full, and otherwise to SamebitsError."""
    prefix = f"{error.filename}: " if error.filename else ""
    message = f"{prefix}{error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Unavailable(f"{message}. Free disk space (see `samebits cache`) and retry: finished steps are cached.")
    return SamebitsError(message)
