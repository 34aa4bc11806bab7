"""Argument conversion, validation and error translation for the API functions."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError, from_os_error

Location = str | os.PathLike[str]
"""A path or, if the command accepts one, an hf:// address."""


def translate_errors[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` so that it raises SamebitsError instead of OSError."""

    @functools.wraps(function)
    def call_function(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except OSError as error:
            _clear_tracebacks(error)
            raise from_os_error(error) from error
        except (SamebitsError, KeyboardInterrupt) as error:
            _clear_tracebacks(error)
            raise

    return call_function


def _clear_tracebacks(error: BaseException | None) -> None:
    """Clear the frames of `error` and its context chain.

    A notebook retains its last exception, and the frames' variables would keep the cache locked.
    """
    import traceback

    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def to_address(location: Location | None) -> str | None:
    """Return `location` as a string, which preserves both slashes of hf://."""
    return None if location is None else os.fspath(location)


def to_path(location: Location | None) -> Path | None:
    """Return `location` as a local path."""
    return None if location is None else Path(location)


def require_at_least(minimum: int, **counts: int | None) -> None:
    """Raise SamebitsError unless each of `counts` is None or an integer of at least `minimum`."""
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < minimum):
            raise SamebitsError(f"{name} must be an integer of at least {minimum}, got {count!r}")
