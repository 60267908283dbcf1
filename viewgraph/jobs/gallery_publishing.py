"""Publishing of a gallery's versions, and the migration of a gallery from stored format 1."""

import time
from functools import partial
from typing import Any

from viewgraph.core.stored_names import compute_cache_key
from viewgraph.instances.gallery import Gallery, ObjectRecord
from viewgraph.instances.gallery_files import remove_unused_outputs, update_clouds
from viewgraph.report.gallery_page import write_gallery_page
from viewgraph.storage.locks import DirectoryLock
from viewgraph.storage.manifests import MANIFEST_FILE_NAME, is_published, read_manifest, serialize_manifest
from viewgraph.storage.paths import StoragePath, get_path_type, write_atomically
from viewgraph.storage.versions import (
    REPORT_FILE_NAME,
    TIMESTAMP_FORMAT,
    can_replace_page,
    migrate_to_versions,
    publish_version,
)


def publish_gallery(
    lock: DirectoryLock, objects: list[ObjectRecord], run_fields: dict[str, Any], keep_count: int
) -> Gallery:
    """Publish `objects` as a new version unless the current one has the same, and keep the last `keep_count`.

    `run_fields` are the manifest's fields that describe this run: `failed`, `changes`, `skipped` and `warnings`.
    """
    manifest = read_manifest(lock.directory)
    if is_published(manifest) and "version" not in manifest:
        write_format_1_version = partial(_write_format_1_version, Gallery(lock.directory))
        migrate_to_versions(lock, _compute_version_key(manifest["objects"]), write_format_1_version)

    write_version = partial(_write_version, lock.directory, {"objects": objects} | run_fields)
    is_new_version = publish_version(lock, _compute_version_key(objects), write_version, keep_count)
    if not is_new_version:
        _record_unchanged_run(lock, run_fields)

    gallery = Gallery(lock.directory)
    lock.verify_ownership()
    update_clouds(gallery)
    if is_new_version:  # otherwise the outputs of a failed object stay, so that the next run need not compute them
        remove_unused_outputs(lock.directory)
    return gallery


def _compute_version_key(objects: list[ObjectRecord]) -> str:
    return compute_cache_key(sorted((record["name"], record["key"]) for record in objects))


def _write_version(
    gallery_path: StoragePath, fields: dict[str, Any], version_directory: StoragePath, header: dict[str, Any]
) -> dict[str, Any]:
    manifest = header | fields
    write_gallery_page(Gallery(gallery_path, manifest=manifest), version_directory)
    return manifest


def _write_format_1_version(gallery: Gallery, version_directory: StoragePath, header: dict[str, Any]) -> dict[str, Any]:
    """Store the report and the manifest of `gallery`, which is in stored format 1, as a version."""
    report_path = gallery.path / REPORT_FILE_NAME
    if get_path_type(report_path) == "file" and can_replace_page(report_path):
        write_atomically(version_directory / REPORT_FILE_NAME, report_path.read_bytes())
    else:
        write_gallery_page(gallery, version_directory)
    enrollment_time = time.gmtime((gallery.path / MANIFEST_FILE_NAME).stat().st_mtime)
    return header | {"written": time.strftime(TIMESTAMP_FORMAT, enrollment_time)} | gallery.manifest


def _record_unchanged_run(lock: DirectoryLock, run_fields: dict[str, Any]) -> None:
    """Put `run_fields` in the gallery's top-level manifest and report. The copies in its version never change."""
    manifest = read_manifest(lock.directory) | run_fields
    lock.verify_ownership()
    write_atomically(lock.directory / MANIFEST_FILE_NAME, serialize_manifest(manifest))
    if can_replace_page(lock.directory / REPORT_FILE_NAME):
        write_gallery_page(Gallery(lock.directory, manifest=manifest), lock.directory)
