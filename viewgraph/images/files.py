"""List, identify and read input files, local or on S3. Listing is lazy, since a directory may hold millions."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from viewgraph.core.errors import UserError
from viewgraph.images.notes import InputNotes
from viewgraph.storage.manifests import has_manifest
from viewgraph.storage.ownership import PARTS_RECORD_FILE_NAME
from viewgraph.storage.paths import StoragePath, get_path_type, is_transient, to_storage_path
from viewgraph.storage.s3 import get_s3_filesystem, is_s3_path

READ_AHEAD_BYTES = 4 * 2**20
MAX_PATH_LENGTH = 4096
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjpeg", ".mpo", ".jxl", ".jp2", ".j2k", ".png", ".apng"),
    *(".webp", ".avif", ".heic", ".heif", ".hif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
)
PARQUET_SUFFIXES = (".parquet", ".pq")
NO_EXTENSION = "no extension"
DELTA_LOG_DIRECTORY = "_delta_log"
# The markers and logs that table writers keep beside the data. They are skipped without being counted.
MARKER_FILE_PATTERN = re.compile(
    r"_SUCCESS|_temporary|_viewgraph|_ingest\.json|_flickr\.json|\.lock|\..+\.crc"
    rf"|{PARTS_RECORD_FILE_NAME}|{DELTA_LOG_DIRECTORY}"
)
# Directories of deleted files, snapshots and thumbnails, in lower case: Synology's, QNAP's, Windows' and macOS's.
SYSTEM_DIRECTORIES = {
    *("#recycle", "#snapshot", "@eadir", "@recycle", "@recently-snapshot", "@sharesnap", "~snapshot"),
    *("$recycle.bin", "recycler", "system volume information", "__macosx", "network trash folder"),
}


@dataclass(frozen=True)
class InputFile:
    path: str
    fingerprint: int  # 62 bits that change whenever the file does; stored in tables as `_stamp` and `id`

    @classmethod
    def from_version(cls, path: str, *version: object) -> InputFile:
        """Return the file whose fingerprint is a hash of `path` and `version`, such as its size and ETag."""
        digest = hashlib.blake2b(ascii((path, version)).encode(), digest_size=8).digest()
        return cls(path, int.from_bytes(digest) >> 2)

    @classmethod
    def from_path(cls, path: str) -> InputFile:
        """Return the current version of the file at `path`, with one `stat` call or S3 request."""
        if is_s3_path(path):
            object_info = get_s3_filesystem().info(path)
            if object_info["type"] != "file":  # a prefix of other keys
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return cls.from_version(path, object_info["size"], object_info["ETag"].strip('"'))
        try:
            status = os.stat(path)
        except OSError:  # a broken symbolic link is still listed, so that it gets a row with a `reason`
            status = os.lstat(path)
        return cls.from_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def get_key_parts(self) -> tuple[str, int]:
        return self.path, self.fingerprint

    @property
    def printable_path(self) -> str:
        return make_printable(self.path)


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def has_parquet_suffix(path: str) -> bool:
    return path.lower().endswith(PARQUET_SUFFIXES)


def has_shard_suffix(path: str) -> bool:
    return path.lower().endswith(".tar")


def make_printable(path: str) -> str:
    """Return `path` with each byte that is not valid UTF-8 replaced by a backslash escape."""
    return os.fsencode(path).decode(errors="backslashreplace")


def get_extension(path: str) -> str:
    """Return the extension in lower case, or NO_EXTENSION for a name such as `download` or `a.jpg?w=300`."""
    extension = os.path.splitext(path)[1].lower()
    return extension if re.fullmatch(r"\.\d?[a-z][a-z0-9]{0,7}", extension) else NO_EXTENSION


def resolve_symlinks(path: str) -> str:
    """Return the real path of a local `path`, and an S3 path unchanged."""
    return path if is_s3_path(path) else os.path.realpath(path)


def make_parent_resolver() -> Callable[[str], str]:
    """Return a function that resolves the symbolic links in a path's parent directory, and keeps its file name.

    The function caches each directory's real path, so make a new one for each pass over the files.
    """
    resolve_directory = cache(os.path.realpath)

    def resolve_parent(path: str) -> str:
        if is_s3_path(path):
            return path
        directory, name = os.path.split(path)
        return os.path.join(resolve_directory(directory), name)

    return resolve_parent


def is_linkable_path(text: str) -> bool:
    """Return whether `text`, a table's cell, may be opened as the path of an image. Of URLs, only `file:` may."""
    is_url = re.match(r"(?!file:(?:///|/[^/]))[a-z][a-z0-9+.-]+:|[/\\]{2}", text, re.IGNORECASE)
    is_path = 0 < len(text) < MAX_PATH_LENGTH and "\0" not in text and "://" not in text.removeprefix("file://")
    return is_path and not is_url and get_extension(text) in (*IMAGE_SUFFIXES, NO_EXTENSION)


def decode_file_uri(text: str) -> str:
    """Return the path of a `file:` URI, or any other `text` unchanged."""
    return unquote(urlsplit(text).path) if text.startswith("file:") else text


def open_file(path: str, read_ahead: bool = True) -> BinaryIO:
    """Open `path` for binary reading. On S3, `read_ahead` fetches READ_AHEAD_BYTES extra with each request."""
    if is_s3_path(path):
        cache_type = "readahead" if read_ahead else "none"
        return get_s3_filesystem().open(path, "rb", block_size=READ_AHEAD_BYTES, cache_type=cache_type)
    return open(path, "rb")


def is_image_file(path: str) -> bool:
    """Return whether Pillow identifies the header of the file at `path`, whatever its extension."""
    from viewgraph.images.codecs import is_image  # imports Pillow's plugins and imagecodecs, which few listings need

    if not is_s3_path(path) and not os.path.isfile(path):  # opening a named pipe would block
        return False
    try:
        with open_file(path) as stream:
            return is_image(stream)
    except OSError as error:
        if is_transient(error):
            raise
        return False


def read_file(path: str, max_bytes: int) -> bytes | None:
    """Return the file's content, or None if it is over `max_bytes`. Raises IsADirectoryError for any special file."""
    if is_s3_path(path):
        filesystem = get_s3_filesystem()
        return filesystem.cat_file(path) if filesystem.size(path) <= max_bytes else None
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise IsADirectoryError(path)
    return Path(path).read_bytes() if status.st_size <= max_bytes else None


def walk_files(input_path: StoragePath, notes: InputNotes) -> Iterator[InputFile]:
    """Yield the files under `input_path`, except those of models and galleries.

    Hidden entries, and entries that cannot be listed, are counted in `notes`.
    """
    path_type = get_path_type(input_path)
    if path_type is None:
        raise UserError(f"{input_path} does not exist.")
    if path_type != "directory":
        return iter([InputFile.from_path(str(input_path))])
    if isinstance(input_path, Path):
        return _walk_directory(str(input_path), set(), notes)
    return _walk_s3(str(input_path).rstrip("/"), notes)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_DIRECTORIES or bool(MARKER_FILE_PATTERN.fullmatch(name))


def _count_hidden_entry(name: str, notes: InputNotes) -> None:
    if not MARKER_FILE_PATTERN.fullmatch(name):
        notes.skipped["hidden" if name.startswith(".") else "recycle bin or system directory"] += 1


@contextmanager
def _record_listing_error(path: str, notes: InputNotes) -> Iterator[None]:
    """Suppress an OSError that is not transient, and record in `notes` that `path` cannot be listed."""
    try:
        yield
    except OSError as error:
        if is_transient(error):
            raise
        notes.skipped["inaccessible"] += 1
        notes.add_warning(f"Cannot list {make_printable(path)}: {error.strerror}.")


def _walk_directory(directory: str, visited_directories: set[str], notes: InputNotes) -> Iterator[InputFile]:
    real_directory = os.path.realpath(directory)
    if real_directory in visited_directories:
        return
    visited_directories.add(real_directory)
    subdirectories = []
    with os.scandir(directory) as entries:
        if has_manifest(Path(directory)):
            return
        for entry in entries:
            if is_hidden(entry.name):
                _count_hidden_entry(entry.name, notes)
                continue
            with _record_listing_error(entry.path, notes):
                if entry.is_dir():
                    subdirectories.append(entry.path)
                else:
                    yield InputFile.from_path(entry.path)
    for subdirectory in sorted(subdirectories):
        with _record_listing_error(subdirectory, notes):
            yield from _walk_directory(subdirectory, visited_directories, notes)


def _walk_s3(root: str, notes: InputNotes) -> Iterator[InputFile]:
    @cache
    def is_inside_model(directory: str) -> bool:
        if len(directory) < len(root):
            return False
        return is_inside_model(directory.rpartition("/")[0]) or has_manifest(to_storage_path(directory))

    bucket, _, prefix = f"{root}/".removeprefix("s3a://").partition("/")
    for entry in _list_s3_objects(bucket, prefix):
        path = f"s3a://{bucket}/{entry['Key']}"
        if path.endswith("/") or (not has_image_suffix(path) and is_inside_model(path.rpartition("/")[0])):
            continue
        if hidden_name := next(filter(is_hidden, entry["Key"].removeprefix(prefix).split("/")), None):
            _count_hidden_entry(hidden_name, notes)
        else:
            yield InputFile.from_version(path, entry["Size"], entry["ETag"].strip('"'))


def _list_s3_objects(bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    """Yield the objects under `prefix` a page at a time. The listing functions of s3fs keep all of them in memory."""
    continuation: dict[str, str] = {}
    while True:
        page = get_s3_filesystem().call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **continuation)
        yield from page.get("Contents", [])
        if not page.get("IsTruncated"):
            return
        continuation = {"ContinuationToken": page["NextContinuationToken"]}
