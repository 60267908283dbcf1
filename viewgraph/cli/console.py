"""Show the library's log messages and progress on standard error while a command runs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from viewgraph.core import progress
from viewgraph.core.errors import is_caused_by_interrupt

ERASE_TO_LINE_END = "\033[K"
PY4J_LOGGER_NAMES = ("", "py4j.java_gateway", "py4j.clientserver")  # py4j also logs to the root logger


class ConsoleHandler(logging.Handler):
    """Write each record as a line of the current `sys.stderr`. On a terminal, redraw progress in place."""

    def __init__(self) -> None:
        super().__init__()
        self._is_bar_visible = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self._render_record(record), end="", file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)

    def _render_record(self, record: logging.LogRecord) -> str:
        is_bar_update = record.name == progress.logger.name and not getattr(record, progress.END_ATTRIBUTE, False)
        if is_bar_update and sys.stderr.isatty():
            self._is_bar_visible = True
            return f"\r{self.format(record)}{ERASE_TO_LINE_END}"
        erase_bar = f"\r{ERASE_TO_LINE_END}" if self._is_bar_visible else ""
        self._is_bar_visible = False
        if record.levelno < logging.INFO:
            return erase_bar
        return f"{erase_bar}{self.format(record)}\n"


@contextmanager
def log_to_console() -> Iterator[None]:
    """Send the `viewgraph` logger's records to standard error inside the block, then restore the configuration."""
    package_logger = logging.getLogger("viewgraph")
    handler = ConsoleHandler()
    with ExitStack() as stack:
        package_logger.addHandler(handler)
        stack.callback(package_logger.removeHandler, handler)
        # A dependency may add a handler to the root logger, which would repeat every message.
        stack.callback(setattr, package_logger, "propagate", package_logger.propagate)
        package_logger.propagate = False
        progress_level = logging.DEBUG if sys.stderr.isatty() else logging.INFO
        for logger, level in [(package_logger, logging.INFO), (progress.logger, progress_level)]:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        for logger in map(logging.getLogger, PY4J_LOGGER_NAMES):
            logger.addFilter(_is_not_interrupt_traceback)
            stack.callback(logger.removeFilter, _is_not_interrupt_traceback)
        yield


def _is_not_interrupt_traceback(record: logging.LogRecord) -> bool:
    """Return False for the traceback that py4j logs when Ctrl-C interrupts a call to the JVM."""
    return not (record.exc_info and is_caused_by_interrupt(record.exc_info[1]))
