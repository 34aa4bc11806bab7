"""Limits the total thread count of running steps. llama.cpp's threads spin-wait, so oversubscription is costly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CpuSemaphore:
    """A counting semaphore from which a holder acquires several CPU cores at once."""

    def __init__(self, core_count: int) -> None:
        self._free_count = core_count
        self._condition = threading.Condition()
        self._failure: BaseException | None = None

    @contextmanager
    def acquire(self, core_count: int) -> Iterator[None]:
        """Hold `core_count` cores. After any holder has raised, each waiter raises the same exception."""
        with self._condition:
            self._condition.wait_for(lambda: self._free_count >= core_count)
            if self._failure:
                raise self._failure
            self._free_count -= core_count
        try:
            yield
        except BaseException as failure:
            self._failure = self._failure or failure
            raise
        finally:
            with self._condition:
                self._free_count += core_count
                self._condition.notify_all()
