"""Run torch and pycolmap in processes of their own on macOS.

There, their wheels and that of faiss each bundle an OpenMP runtime, and a process that starts two of them aborts.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache
from typing import Literal

NEEDS_ISOLATION = sys.platform == "darwin"

type Library = Literal["torch", "pycolmap"]


def call_isolated[R](library: Library, function: Callable[..., R], *arguments: object) -> R:
    """Return `function(*arguments)`, which imports `library`. With NEEDS_ISOLATION, it runs in a child process."""
    if not NEEDS_ISOLATION:
        return function(*arguments)
    return _get_executor(library, os.getpid()).submit(function, *arguments).result()


@cache
def _get_executor(library: Library, process_id: int) -> Executor:
    # Unlike multiprocessing, loky does not run the user's main script again in the child.
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, initializer=_disable_isolation)


def _disable_isolation() -> None:
    global NEEDS_ISOLATION
    NEEDS_ISOLATION = False
