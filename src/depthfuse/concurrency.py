"""An ordered map over a thread pool, with bounded memory."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_ordered[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int,
    buffer_size: int,
    serial_until: Callable[[R], object] | None = None,
) -> Generator[R]:
    """Yield `function(item)` for each item in order, with at most `buffer_size` items in progress.

    With `serial_until`, items are processed one at a time until it returns true for a result, so that state which
    the first items set does not depend on thread timing.
    """
    items = iter(items)
    if serial_until is not None:
        for result in map(function, items):
            yield result
            if serial_until(result):
                break
    if worker_count == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count)
    try:
        # Executor.map submits one item beyond `buffersize` before it waits for the oldest.
        yield from pool.map(function, items, buffersize=max(1, buffer_size - 1))
    finally:
        pool.shutdown(cancel_futures=True)
