"""Progress reporting. Messages go to the logger "samebits" unless a command installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

ProgressCallback = Callable[[float, float | None], None]
"""Called with the completed amount and the total, if known."""


class Display:
    """The default display, which logs messages and draws no progress bars."""

    @contextmanager
    def track_task(self, title: str, *, detail: str = "", transient: bool = False) -> Iterator[ProgressCallback]:
        if not transient:
            self.log_info(f"{title} ({detail})" if detail else title)
        yield lambda done, total: None

    def log_info(self, message: str) -> None:
        import logging  # 20 ms, which a command with its own display does not need.

        logging.getLogger("samebits").info("%s", message)

    def close(self) -> None:
        pass


_display = Display()


@contextmanager
def use_display(display: Display) -> Iterator[None]:
    """Send progress to `display` during the block, then close it."""
    global _display
    previous, _display = _display, display
    try:
        yield
    finally:
        _display = previous
        display.close()


def track_task(title: str, *, detail: str = "") -> AbstractContextManager[ProgressCallback]:
    """Report the block as a task named `title`, and yield its progress callback. `detail` is shown once."""
    return _display.track_task(title, detail=detail)


def log_info(message: str) -> None:
    """Report an informational message."""
    _display.log_info(message)


@contextmanager
def track_bytes(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a transient progress bar of `total` bytes, and yield a function that adds to its count."""
    done = 0
    with _display.track_task(title, transient=True) as advance:

        def add_bytes(byte_count: int) -> None:
            nonlocal done
            done += byte_count
            advance(done, total)

        yield add_bytes
