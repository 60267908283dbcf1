"""Paths and file operations that work alike on a local or mounted file system and on S3."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from viewgraph.core.errors import TransientIOError, UserError
from viewgraph.storage.s3 import get_s3_options, get_s3_response, is_s3_path

StoragePath = Path | UPath
TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
# Stored names: `ownership` recognizes by them the temporary files that a killed job left.
TEMPORARY_DIRECTORY_PREFIX = ".draft-"
TEMPORARY_FILE_NAME = "draft"


def to_storage_path(path: str | StoragePath) -> StoragePath:
    """Return `path` as an absolute path. An S3 path keeps the storage options with which it was first created."""
    text = str(path).removeprefix("file://")
    if is_s3_path(text):
        existing_options = {name: value for name, value in getattr(path, "storage_options", {}).items() if value}
        options = (existing_options or get_s3_options()) | {"use_listings_cache": False}
        return UPath("s3a://" + text.partition("://")[2].rstrip("/"), **options)
    if "://" in text:
        raise UserError(f"{path}: a path must be local, mounted or on S3 (s3a://bucket/prefix).")
    return Path(os.path.abspath(text))


def is_inside(path: StoragePath, directory: StoragePath) -> bool:
    """Return whether `path` is `directory` or is under it, after resolving symbolic links."""
    return _resolve_as_prefix(path).startswith(_resolve_as_prefix(directory))


def _resolve_as_prefix(path: StoragePath) -> str:
    """Return `path` with its symbolic links resolved and one trailing slash."""
    resolved_path = str(path) if is_s3_path(path) else os.path.realpath(str(path))
    return resolved_path.rstrip("/") + "/"


def is_transient(error: BaseException) -> bool:
    """Return whether `error` is a failure of a server, a connection or a device, and not of the request."""
    # Deferred, because botocore is slow to import and only a failure needs it.
    from botocore.exceptions import ConnectionError as BotoConnectionError
    from botocore.exceptions import HTTPClientError

    status, _ = get_s3_response(error)
    if status:
        return status in (408, 429) or status >= 500
    if isinstance(error, TransientIOError | BotoConnectionError | HTTPClientError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS


@contextmanager
def wrap_io_errors(action: str) -> Iterator[None]:
    """Convert an I/O error in the block to a TransientIOError or a UserError, with the message `Cannot <action>: ...`.

    A full disk propagates unchanged, because the command line reports it separately.
    """
    try:
        yield
    except TransientIOError:
        raise
    except Exception as error:
        from botocore.exceptions import BotoCoreError  # deferred, as in `is_transient`

        if not isinstance(error, OSError | BotoCoreError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        error_type = TransientIOError if is_transient(error) else UserError
        raise error_type(f"Cannot {action}: {str(error).rstrip('.')}.") from None


def get_path_type(path: StoragePath) -> str | None:
    """Return "file", "directory", or None if `path` does not exist. Unlike `is_file`, raise any server error."""
    if isinstance(path, Path):
        if path.is_dir():
            return "directory"
        return "file" if path.exists() else None
    try:
        return path.fs.info(path.path)["type"]
    except FileNotFoundError:
        return None


def make_directory(directory: StoragePath) -> StoragePath:
    """Create `directory` and its parents if they are missing, and return it."""
    if isinstance(directory, Path):  # S3 has no directories
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def list_entries(directory: StoragePath) -> dict[str, int | None]:
    """Map each name in `directory` to its size in bytes, or to None for a subdirectory. A missing one gives {}."""
    entries: dict[str, int | None] = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        if isinstance(directory, Path):
            for entry in list(os.scandir(directory)):
                with suppress(FileNotFoundError):  # a running task may have renamed its temporary file
                    entries[entry.name] = None if entry.is_dir(follow_symlinks=False) else os.lstat(entry).st_size
        else:
            for info in directory.fs.ls(directory.path, detail=True):
                if name := info["name"].rpartition("/")[2]:
                    entries[name] = None if info["type"] == "directory" else info["size"]
    return entries


def remove_files(paths: Sequence[StoragePath]) -> None:
    """Remove `paths`, all on one file system, ignoring missing ones. `ownership` decides which may be removed."""
    if paths and not isinstance(paths[0], Path):
        with suppress(FileNotFoundError):
            paths[0].fs.rm([str(path) for path in paths])
        return
    for path in paths:
        path.unlink(missing_ok=True)


def remove_empty_directory(directory: StoragePath) -> None:
    if isinstance(directory, Path):
        with suppress(OSError):  # it is missing, or contains a user's file
            directory.rmdir()
    elif not list_entries(directory):  # Hadoop marks a directory on S3 with an empty object
        bucket, _, key = directory.path.partition("/")
        with suppress(FileNotFoundError):
            directory.fs.call_s3("delete_object", Bucket=bucket, Key=f"{key}/")


def copy_files(sources: Sequence[StoragePath], targets: Sequence[StoragePath]) -> None:
    """Copy each of `sources` to the path at the same index of `targets`. All must be on one file system."""
    if sources and not isinstance(sources[0], Path):
        sources[0].fs.copy([str(path) for path in sources], [str(path) for path in targets])
        return
    for source, target in zip(sources, targets, strict=True):
        make_directory(target.parent)
        shutil.copy2(str(source), str(target))


@contextmanager
def atomic_write(path: StoragePath) -> Iterator[Path]:
    """Yield a local temporary path to write. If the block succeeds, that file atomically replaces `path`."""
    # A rename is atomic only within one file system.
    parent_directory = str(make_directory(path.parent)) if isinstance(path, Path) else None
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=parent_directory) as temporary_directory:
        temporary_path = Path(temporary_directory, TEMPORARY_FILE_NAME)
        yield temporary_path
        if isinstance(path, Path):
            with open(temporary_path, "rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        else:
            path.fs.put_file(str(temporary_path), path.path)


def write_atomically(path: StoragePath, content: str | bytes) -> None:
    """Atomically replace the file `path` with `content`. Text is encoded as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
