"""Publishing of models, results and galleries.

A new version is written beside the others, and one atomic write of the manifest makes it the current one.
"""

import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from viewgraph.storage.locks import DirectoryLock, lock_directory
from viewgraph.storage.manifests import (
    GALLERY_KIND,
    MANIFEST_FILE_NAME,
    has_manifest,
    read_manifest,
    read_unvalidated_manifest,
    serialize_manifest,
)
from viewgraph.storage.model import get_version_directory
from viewgraph.storage.ownership import (
    TEMPORARY_DIRECTORY_PATTERN,
    VERSION_LAYOUT,
    Layout,
    copy_own_files,
    remove_own_files,
)
from viewgraph.storage.paths import (
    TEMPORARY_DIRECTORY_PREFIX,
    TEMPORARY_FILE_NAME,
    StoragePath,
    get_path_type,
    list_entries,
    remove_files,
    write_atomically,
)

logger = logging.getLogger(__name__)

# Called with a version's directory and the first fields of its manifest. Writes the version's files, including
# report.html, and returns the whole manifest.
type VersionWriter = Callable[[StoragePath, dict[str, Any]], dict[str, Any]]

REPORT_FILE_NAME = "report.html"
TIMESTAMP_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
PAGE_SIGNATURE = b'<meta name="generator" content="viewgraph">'
RESERVATION_FILE_NAME = "_begun"  # written before anything else in a version's directory, and removed last
VERSION_SUBDIRECTORIES_LAYOUT: Layout = {
    pattern: layout for pattern, layout in VERSION_LAYOUT.items() if layout is not None
}
LINK_TARGET_PATTERN = r"versions[/\\]\d+"


@contextmanager
def lock_output_directory(output_directory: str | StoragePath, kind: str) -> Iterator[DirectoryLock]:
    """Lock `output_directory`, which must be new, empty or already of this `kind`: `model`, `result` or `gallery`."""
    header_text = serialize_manifest({"kind": kind})
    with lock_directory(output_directory, f"viewgraph {kind}", MANIFEST_FILE_NAME, header_text, has_manifest) as lock:
        read_manifest(lock.directory, [kind], "It is left alone. Choose another --out.")
        yield lock


def can_replace_page(page_path: StoragePath) -> bool:
    """Return whether `page_path` is missing or is a page that viewgraph wrote."""
    path_type = get_path_type(page_path)
    if path_type != "file":
        return path_type is None
    with page_path.open("rb") as file:
        return PAGE_SIGNATURE in file.read(1000)


def list_kept_versions(directory: StoragePath) -> list[int]:
    """Return the numbers of the finished versions in `directory`, in ascending order."""
    return [version for version, is_finished in _list_versions(directory).items() if is_finished]


def publish_version(lock: DirectoryLock, key: str, write_version: VersionWriter, keep_count: int) -> bool:
    """Write a version with `write_version`, make it the current one, and remove all but the last `keep_count`.

    `key` identifies the version's content. Returns False, and writes nothing, if the current version has that key.
    The header that `write_version` receives has the fields `kind`, `version`, `previous`, `key` and `written`.
    """
    current_manifest = read_manifest(lock.directory)
    if current_manifest.get("key") == key:
        return False
    previous_version = current_manifest.get("version")
    version = _reserve_version(lock, previous_version)
    _write_and_switch(lock, current_manifest, version, key, write_version)
    # After a rollback, the previous version is not the one with the next lower number.
    versions_by_priority = sorted(
        list_kept_versions(lock.directory), key=lambda kept: (kept == version, kept == previous_version, kept)
    )
    _remove_versions(lock, versions_by_priority[:-keep_count])
    return True


def migrate_to_versions(lock: DirectoryLock, key: str, write_version: VersionWriter) -> None:
    """Publish the state of a directory whose manifest has no `version` as its first version.

    Unlike `publish_version`, this reuses the number that an interrupted call reserved, since every call writes the
    same content.
    """
    is_resuming = _list_versions(lock.directory).keys() == {1}
    version = 1 if is_resuming else _reserve_version(lock, None)
    _write_and_switch(lock, read_manifest(lock.directory), version, key, write_version)


def switch_version(lock: DirectoryLock, version: int) -> None:
    """Make the finished `version` the current one. The manifest is replaced last."""
    directory = lock.directory
    version_directory = get_version_directory(directory, version)
    kind = read_manifest(version_directory)["kind"]
    report_path = directory / REPORT_FILE_NAME
    version_report_path = version_directory / REPORT_FILE_NAME
    lock.verify_ownership()
    if can_replace_page(report_path):
        write_atomically(report_path, version_report_path.read_bytes())
    else:
        logger.warning(
            "%s is not a viewgraph page, so it is left alone. The report is %s.", report_path, version_report_path
        )
    if kind != GALLERY_KIND and isinstance(directory, Path):
        _link_tables(directory, version)
    lock.verify_ownership()
    write_atomically(directory / MANIFEST_FILE_NAME, (version_directory / MANIFEST_FILE_NAME).read_bytes())


def _write_and_switch(
    lock: DirectoryLock, current_manifest: dict[str, Any], version: int, key: str, write_version: VersionWriter
) -> None:
    header = {
        "kind": current_manifest["kind"],
        "version": version,
        "previous": current_manifest.get("version"),
        "key": key,
        "written": time.strftime(TIMESTAMP_FORMAT, time.gmtime()),
    }
    version_directory = get_version_directory(lock.directory, version)
    manifest = write_version(version_directory, header)
    write_atomically(version_directory / MANIFEST_FILE_NAME, serialize_manifest(manifest))
    switch_version(lock, version)


def _list_versions(directory: StoragePath) -> dict[int, bool]:
    """Return whether each reserved version is finished, by number. A user's copy of a version is not listed."""
    names = filter(re.compile(r"[1-9]\d*").fullmatch, list_entries(directory / "versions"))
    versions = {}
    for version in sorted(map(int, names)):
        version_directory = get_version_directory(directory, version)
        if manifest := read_unvalidated_manifest(version_directory):
            if manifest.get("version") == version:
                versions[version] = True
        elif RESERVATION_FILE_NAME in list_entries(version_directory):
            versions[version] = False
    return versions


def _reserve_version(lock: DirectoryLock, current_version: int | None) -> int:
    """Reserve and return a version number that no job has used, and remove the versions of failed jobs."""
    lock.verify_ownership()
    versions = _list_versions(lock.directory)
    failed_versions = [number for number in versions if not versions[number] and number != current_version]
    # Their tables are removed first, since they may have filled the disk. Their reservation files are removed only
    # after the new one is written, so that a kill in between frees no number.
    for failed_version in failed_versions:
        remove_own_files(get_version_directory(lock.directory, failed_version), VERSION_SUBDIRECTORIES_LAYOUT)
    version = max(versions, default=0) + 1
    while _is_occupied(get_version_directory(lock.directory, version)):
        version += 1
    write_atomically(get_version_directory(lock.directory, version) / RESERVATION_FILE_NAME, "")
    _remove_versions(lock, failed_versions)
    return version


def _is_occupied(path: StoragePath) -> bool:
    """Return whether `path` is a file, or a directory with more than the temporary files of a killed reservation."""
    if get_path_type(path) == "file":
        return True
    return not all(re.fullmatch(TEMPORARY_DIRECTORY_PATTERN, name) for name in list_entries(path))


def _link_tables(directory: Path, version: int) -> None:
    """Point `directory/tables` at `version`. Copying a model may have turned that link into a directory or a file."""
    link = directory / "tables"
    version_directory = get_version_directory(directory, version)
    if link.is_dir() and not link.is_symlink() and (has_manifest(link) or (link / RESERVATION_FILE_NAME).exists()):
        _remove_version_files(link)
        if link.exists():  # it holds a user's files, so it stays a directory
            write_atomically(link / RESERVATION_FILE_NAME, "")
            copy_own_files(version_directory, link, VERSION_LAYOUT)
            return
    if os.path.lexists(link) and not _is_own_link(link):
        logger.warning("%s is not viewgraph's, so it is left alone. The tables are in %s.", link, version_directory)
        return
    # Not every file system allows symbolic links.
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=directory) as scratch_directory,
    ):
        temporary_link = Path(scratch_directory, TEMPORARY_FILE_NAME)
        temporary_link.symlink_to(str(get_version_directory(Path(), version)), target_is_directory=True)
        temporary_link.replace(link)


def _is_own_link(link: Path) -> bool:
    if link.is_symlink():
        return bool(re.fullmatch(LINK_TARGET_PATTERN, os.readlink(link)))
    is_short_file = link.is_file() and link.stat().st_size < 100  # some archivers store a link as its target's name
    return is_short_file and bool(re.fullmatch(LINK_TARGET_PATTERN.encode(), link.read_bytes()))


def _remove_versions(lock: DirectoryLock, versions: Iterable[int]) -> None:
    for version in versions:
        lock.verify_ownership()
        _remove_version_files(get_version_directory(lock.directory, version))


def _remove_version_files(version_directory: StoragePath) -> None:
    """Remove the manifest first and the reservation file last, so that a kill leaves an unfinished version."""
    remove_files([version_directory / MANIFEST_FILE_NAME])
    remove_own_files(version_directory, {re.escape(REPORT_FILE_NAME): None, **VERSION_SUBDIRECTORIES_LAYOUT})
    remove_own_files(version_directory, VERSION_LAYOUT)
