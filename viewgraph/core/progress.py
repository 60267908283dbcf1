"""Report the progress of a long operation through `logging`.

Progress is logged at INFO, at intervals that grow with the elapsed time so that a long job's log stays short. If DEBUG
is enabled, it is also logged at that level every REFRESH_INTERVAL_SECONDS, which suits a bar that is redrawn in place.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

BAR_FORMAT = "{desc:<11} {percentage:3.0f}% |{bar:20}| {n}/{total} {unit}, {remaining} left"
MIN_INFO_INTERVAL_SECONDS = 5.0
REFRESH_INTERVAL_SECONDS = 0.5
# The attribute that is True on the DEBUG record which is logged when an operation ends.
END_ATTRIBUTE = "is_progress_end"


@contextmanager
def report_progress(name: str, total: int, unit: str, get_completed_count: Callable[[], int]) -> Iterator[None]:
    """Log `get_completed_count()` out of `total`, and the remaining time, from a thread while the block runs.

    If INFO is disabled, no thread starts and `get_completed_count` is never called.
    """
    if not logger.isEnabledFor(logging.INFO):
        yield
        return
    finished = threading.Event()
    arguments = (finished, name, total, unit, get_completed_count)
    thread = threading.Thread(target=_log_until_finished, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        logger.debug("%s ended", name, extra={END_ATTRIBUTE: True})


def iterate_with_progress[T](name: str, items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """Yield `items`, and report how many of `total` the caller has consumed."""
    completed_count = 0
    with report_progress(name, total, unit, lambda: completed_count):
        for item in items:
            yield item
            completed_count += 1


def _log_until_finished(
    finished: threading.Event, name: str, total: int, unit: str, get_completed_count: Callable[[], int]
) -> None:
    start_time = time.monotonic()
    next_info_seconds = MIN_INFO_INTERVAL_SECONDS
    while not finished.wait(REFRESH_INTERVAL_SECONDS):
        elapsed_seconds = time.monotonic() - start_time
        level = logging.DEBUG
        if elapsed_seconds >= next_info_seconds:
            level = logging.INFO
            next_info_seconds = elapsed_seconds + MIN_INFO_INTERVAL_SECONDS + elapsed_seconds / 10
        if logger.isEnabledFor(level):
            logger.log(level, "%s", _format_bar(name, min(get_completed_count(), total), total, unit, elapsed_seconds))


def _format_bar(name: str, completed_count: int, total: int, unit: str, elapsed_seconds: float) -> str:
    from tqdm import tqdm  # deferred, because `viewgraph --help` imports this module

    return tqdm.format_meter(completed_count, total, elapsed_seconds, prefix=name, unit=unit, bar_format=BAR_FORMAT)
