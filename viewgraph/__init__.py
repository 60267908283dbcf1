"""Estimate the viewpoint of photos and recognize objects in video clips. docs/python.md describes this API.

__init__.pyi lists the public names. Each is imported on first access, so `viewgraph --help` does not import Spark.
"""

import functools
from collections.abc import Callable
from typing import Any

from viewgraph.core.host_state import restore_environment

__version__ = "0.1.0"


@functools.cache
def _attach_stub() -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return the `__getattr__`, `__dir__` and `__all__` that lazy-loader derives from __init__.pyi."""
    # Deferred, because the Makefile's Java check imports a submodule without the dependencies.
    from importlib import resources

    import lazy_loader

    # spark-submit imports the package from a zip archive, where the stub has no path until it is extracted.
    with resources.as_file(resources.files(__name__) / "__init__.pyi") as stub_path:
        return lazy_loader.attach_stub(__name__, str(stub_path))


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_") or name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_attribute, _, _ = _attach_stub()
    with restore_environment():  # importing OpenCV changes LD_LIBRARY_PATH
        return import_attribute(name)


def __dir__() -> list[str]:
    _, list_public_names, _ = _attach_stub()
    return list_public_names()
