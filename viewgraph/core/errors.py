"""The exceptions that callers can handle."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An invalid argument, setting or input. The message says how to correct it, in one or two lines."""


class Busy(UserError):
    """Another job is writing the output. The request is valid, so a scheduler may retry it later."""


class TransientIOError(OSError):
    """A storage or network failure that the input did not cause, so a retry of the same job may succeed."""


def find_nearest_name(name: str, known_names: Iterable[str]) -> str:
    """Return the one of `known_names` that is spelt most like `name`, to suggest it in an error message."""
    return difflib.get_close_matches(name, list(known_names), n=1, cutoff=0)[0]


def is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` is a KeyboardInterrupt, or was raised while one was being handled."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
