"""Progress on standard error: live bars on a terminal, plain lines otherwise."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from samebits._pinned.common.progress import Display, ProgressCallback
from samebits._verify.core.text import escape_unprintable

_PROGRESS_INTERVAL_SECONDS = 20


def create_display() -> Display:
    """Return the display that suits standard error."""
    return BarDisplay() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else LineDisplay()


@contextmanager
def ignore_broken_pipe(stream: TextIO) -> Iterator[None]:
    """Redirect `stream` to /dev/null if its reader exits, as after `| head`, so the exit code stays valid."""
    try:
        yield
        stream.flush()
    except BrokenPipeError, SystemExit:  # rich turns the first into the second.
        with open(os.devnull, "wb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), stream.fileno())


def print_line(message: str, stream: TextIO) -> None:
    """Write `message` and a newline to `stream`, with control characters escaped."""
    with ignore_broken_pipe(stream):
        stream.write(escape_unprintable(message) + "\n")


class LineDisplay(Display):
    """Prints a line when a task starts, periodically while it runs, and when it ends."""

    def log_info(self, message: str) -> None:
        print_line(message, sys.stderr)

    @contextmanager
    def track_task(self, title: str, *, detail: str = "", transient: bool = False) -> Iterator[ProgressCallback]:
        start_time = time.monotonic()
        with self._track_progress(title, f" ({detail})" * bool(detail), transient) as advance:
            yield advance
        if not transient:
            seconds = time.monotonic() - start_time
            self.log_info(f"{title}: done in {seconds:.{1 if seconds < 10 else 0}f} s")

    @contextmanager
    def _track_progress(self, title: str, suffix: str, transient: bool) -> Iterator[ProgressCallback]:
        last_line_time = time.monotonic()

        def report_progress(done: float, total: float | None) -> None:
            nonlocal last_line_time
            if total and time.monotonic() - last_line_time > _PROGRESS_INTERVAL_SECONDS:
                last_line_time = time.monotonic()
                self.log_info(f"{title}: {done / total:.0%}")

        if not transient:
            self.log_info(f"{title}: started{suffix}")
        yield report_progress


class BarDisplay(LineDisplay):
    """Draws a live bar for each running task, and prints a line when it ends."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._lock = threading.Lock()
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def _track_progress(self, title: str, suffix: str, transient: bool) -> Iterator[ProgressCallback]:
        with self._lock:
            task = self._bars.add_task(escape_unprintable(title + suffix), total=None)
            self._bars.start()
        try:
            yield lambda done, total: self._bars.update(task, completed=done, total=total)
        finally:
            with self._lock:
                self._bars.remove_task(task)
                if not self._bars.tasks:
                    self._bars.stop()

    def close(self) -> None:
        self._bars.stop()
