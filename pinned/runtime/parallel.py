"""Thread pools that Ctrl-C interrupts without waiting for their subprocesses."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

from samebits._pinned.runtime import process

_CLEANUP_TIMEOUT_SECONDS = 2


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. After an error, running tasks finish. After Ctrl-C, their subprocesses are stopped."""
    stop_callbacks = process.active_stop_callbacks.get(set())
    pool = ThreadPoolExecutor(
        max(1, thread_count), initializer=process.active_stop_callbacks.set, initargs=(stop_callbacks,)
    )
    try:
        try:
            yield pool
        except Exception:
            pool.shutdown(cancel_futures=True)
            raise
        pool.shutdown()
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)
        for stop in list(stop_callbacks):
            stop()
        raise


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int | None = None
) -> list[Result]:
    """Return `function` applied to each of `items`, in order. The default is one thread per core."""
    with open_thread_pool(thread_count or process.count_usable_cores()) as pool:
        return list(pool.map(function, items))


class _CancellableCallbacks(set[Callable[[], None]]):
    """A set for `process.active_stop_callbacks` that, once cancelled, also stops processes that start later."""

    is_cancelled = False

    def add(self, stop: Callable[[], None]) -> None:
        super().add(stop)
        if self.is_cancelled:
            stop()

    def cancel(self) -> None:
        self.is_cancelled = True
        for stop in list(self):
            stop()


def run_until_first_error(tasks: Sequence[Callable[[], object]], thread_count: int) -> None:
    """Run `tasks` concurrently. On the first error, stop their programs and raise it.

    The threads are daemons, so one that is downloading or waiting for a lock does not delay the exit.
    """
    stop_callbacks, pending, outcomes = _CancellableCallbacks(), iter(tasks), SimpleQueue[BaseException | None]()

    def run_tasks() -> None:
        process.active_stop_callbacks.set(stop_callbacks)
        while not stop_callbacks.is_cancelled and (task := next(pending, None)):
            try:
                task()
            except BaseException as error:
                outcomes.put(error)
                return
            outcomes.put(None)

    workers = [threading.Thread(target=run_tasks, daemon=True) for _ in range(thread_count)]
    for worker in workers:
        worker.start()
    try:
        for _ in tasks:
            if error := outcomes.get():
                raise error
    finally:
        stop_callbacks.cancel()
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
