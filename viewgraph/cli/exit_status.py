"""Convert the outcome of a command to an exit status and a short message on standard error."""

import errno
import os
import sys
from collections.abc import Callable

from viewgraph.cli.console import log_to_console
from viewgraph.core.errors import Busy, UserError, is_caused_by_interrupt

FAILURE_EXIT_STATUS = 1
USER_ERROR_EXIT_STATUS = 2
BUSY_EXIT_STATUS = 75  # EX_TEMPFAIL
INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT
BROKEN_PIPE_EXIT_STATUS = 141  # 128 + SIGPIPE
RESUME_HINT = "The same command resumes from the finished work."


def run_with_exit_status(action: Callable[[], None]) -> int:
    """Run `action` with console logging and return the exit status. An unexpected exception propagates."""
    try:
        with log_to_console():
            action()
        sys.stdout.flush()
    except UserError as error:
        _print_error(str(error))
        return BUSY_EXIT_STATUS if isinstance(error, Busy) else USER_ERROR_EXIT_STATUS
    except BrokenPipeError:  # as in `viewgraph export ... | head`
        # Python flushes standard output at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE_EXIT_STATUS
    except (Exception, KeyboardInterrupt) as error:
        if is_caused_by_interrupt(error):  # Ctrl-C also stops the JVM, so the cleanup's calls to it may fail
            _print_error(f"stopped. {RESUME_HINT}")
            return INTERRUPTED_EXIT_STATUS
        message = _describe_resource_failure(error)
        if message is None:
            raise
        _print_error(message)
        return FAILURE_EXIT_STATUS
    return 0


def _describe_resource_failure(error: BaseException) -> str | None:
    """Return a message if `error` is a full disk, exhausted memory or a transient I/O failure, and otherwise None."""
    from viewgraph.storage.paths import is_transient  # deferred, to keep `--help` fast

    # An error from the JVM or from a Spark worker arrives as text.
    if os.strerror(errno.ENOSPC) in str(error):
        return "a disk is full. Models are unchanged; free some space and run again."
    if isinstance(error, MemoryError) or "\nMemoryError" in str(error):
        return "out of memory. Models are unchanged; give each task more memory and run again."
    if is_transient(error):
        return f"{error}\n{RESUME_HINT}"
    return None


def _print_error(message: str) -> None:
    print(f"viewgraph: {message}", file=sys.stderr)
