"""Lock an output directory, so that one job writes it at a time and no job overwrites a user's directory."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from viewgraph.core.errors import Busy, UserError
from viewgraph.storage.lease import Lease
from viewgraph.storage.ownership import TEMPORARY_DIRECTORY_PATTERN, remove_temporary_files
from viewgraph.storage.paths import (
    StoragePath,
    get_path_type,
    is_inside,
    list_entries,
    to_storage_path,
    wrap_io_errors,
    write_atomically,
)

LOCK_FILE_NAME = ".lock"


@dataclass(frozen=True)
class DirectoryLock:
    """An acquired lock on `directory`."""

    directory: StoragePath
    verify_ownership: Callable[[], None] = lambda: None  # raises Busy if another job has taken over the lock


@contextmanager
def lock_directory(
    output_directory: str | StoragePath,
    kind: str,
    marker_name: str,
    marker_text: str,
    is_own_directory: Callable[[StoragePath], bool] | None = None,
) -> Iterator[DirectoryLock]:
    """Lock `output_directory` for the block, and remove the temporary files that killed jobs left in it.

    The directory must satisfy `is_own_directory`, which by default tests for the file `marker_name`, or be missing or
    empty, in which case that file is created with `marker_text`. Any other path raises a UserError that calls the
    expected directory a `kind`. A directory that another job has locked raises Busy.
    """
    directory = to_storage_path(output_directory)
    if not isinstance(directory, Path) and glob.has_magic(str(directory)):
        raise UserError(f"{output_directory}: an output path on S3 cannot contain *, ? or [.")
    marker_path = directory / marker_name
    with ExitStack() as stack:
        with wrap_io_errors(f"write {output_directory}"):
            is_own = is_own_directory(directory) if is_own_directory else get_path_type(marker_path) == "file"
            if not is_own:
                if not _is_missing_or_empty(directory):
                    raise UserError(
                        f"{output_directory} exists and is not a {kind}, so it is left alone. Choose another --out."
                    )
                write_atomically(marker_path, marker_text)
            if isinstance(directory, Path):
                try:
                    stack.enter_context(FileLock(directory / LOCK_FILE_NAME, timeout=0))
                except Timeout:
                    raise Busy(f"Another job is writing {output_directory}.") from None
                lock = DirectoryLock(directory)
            else:
                lease = stack.enter_context(Lease(directory / LOCK_FILE_NAME))
                lock = DirectoryLock(directory, lease.renew)
            remove_temporary_files(directory)
        yield lock


def _is_missing_or_empty(directory: StoragePath) -> bool:
    """Return whether `directory` has no content, apart from the temporary directories of `atomic_write`."""
    if get_path_type(directory) == "file":
        return False
    return all(re.fullmatch(TEMPORARY_DIRECTORY_PATTERN, name) for name in list_entries(directory))


def require_inputs_outside(input_paths: Iterable[StoragePath], output_directory: str | StoragePath) -> None:
    """Raise UserError if any of `input_paths` is `output_directory` or is inside it."""
    for path in input_paths:
        if is_inside(path, to_storage_path(output_directory)):
            raise UserError(
                f"The input {path} is inside the output {output_directory}, so both are left alone.\n"
                "Move the input, or choose another output."
            )
