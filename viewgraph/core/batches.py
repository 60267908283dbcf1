"""Process batches on worker threads while the calling thread prepares the next one."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache


def map_in_background[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int = 1) -> Iterator[R]:
    """Yield `function` of each of `items` in order. At most 2 × `thread_count` items are submitted ahead.

    `function` sees the caller's context variables.
    """
    executor = _get_executor(thread_count, os.getpid())
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(copy_context().run, function, item))
            if len(futures) >= 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


@cache
def _get_executor(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """The threads are long-lived, because cuDNN caches its execution plans per thread. A fork does not inherit them."""
    return ThreadPoolExecutor(thread_count)
