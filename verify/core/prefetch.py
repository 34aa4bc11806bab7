"""Advances an iterator on a background thread, so that producing and consuming items overlap."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from samebits._pinned.runtime.parallel import open_thread_pool


@contextmanager
def prefetch_chunks(chunks: Iterator[bytes], count: int) -> Iterator[Iterator[bytes]]:
    """Yield an iterator over `chunks` that reads `count` ahead. An exception is raised at its chunk's position."""
    with ExitStack() as stack, open_thread_pool(1) as reader:
        # Also wait after Ctrl-C: `chunks` cannot be closed while the thread is executing it.
        stack.callback(reader.shutdown)
        pending = deque(reader.submit(next, chunks, None) for _ in range(count))

        def iter_chunks() -> Iterator[bytes]:
            while (chunk := pending.popleft().result()) is not None:
                pending.append(reader.submit(next, chunks, None))
                yield chunk

        yield iter_chunks()
