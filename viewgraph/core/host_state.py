"""Context managers that restore the process-wide state which third-party libraries modify."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_attributes_lock = threading.RLock()


@contextmanager
def restore_environment() -> Iterator[None]:
    """Undo every change that the block makes to `os.environ`."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})


@contextmanager
def override_attributes(target: object, **values: object) -> Iterator[None]:
    """Set attributes of `target`, such as a module's constants, inside the block, holding a global lock."""
    with _attributes_lock:
        original = {name: getattr(target, name) for name in values}
        try:
            for name, value in values.items():
                setattr(target, name, value)
            yield
        finally:
            for name, value in original.items():
                setattr(target, name, value)
