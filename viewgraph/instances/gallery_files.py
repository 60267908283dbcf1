"""The files of a gallery that are outside its versions: the shared `objects/` and `models/`, and `clouds/`."""

import json
import logging
import re
from collections.abc import Iterable

from viewgraph.instances.enrollment import METADATA_FILE_NAME, PLY_FILE_NAME
from viewgraph.instances.gallery import Gallery, get_object_directory
from viewgraph.storage.manifests import read_manifest
from viewgraph.storage.model import get_version_directory
from viewgraph.storage.ownership import (
    CACHE_KEY_PATTERN,
    GALLERY_MODELS_LAYOUT,
    GALLERY_OBJECT_LAYOUT,
    remove_own_files,
    remove_temporary_files,
)
from viewgraph.storage.paths import StoragePath, get_path_type, list_entries, remove_files, write_atomically
from viewgraph.storage.versions import list_kept_versions

logger = logging.getLogger(__name__)

CLOUDS_DIRECTORY_NAME = "clouds"
CLOUDS_RECORD_FILE_NAME = "_clouds.json"

# Maps a file name in `clouds/` to the keys of the objects whose PLY file viewgraph may have copied there. A name has
# two keys while its file is being replaced, and none while a user's file has that name.
type CloudsRecord = dict[str, list[str]]


def remove_unused_outputs(gallery_path: StoragePath) -> None:
    """Remove the directories in `objects/` and `models/` that no kept version uses."""
    galleries = [Gallery(gallery_path), *_open_kept_versions(gallery_path)]
    object_keys = {record["key"] for gallery in galleries for record in gallery.objects}
    for directory in _list_keyed_directories(gallery_path / "objects", object_keys):
        remove_files([directory / METADATA_FILE_NAME])  # first, so that a kill leaves nothing that looks finished
        remove_own_files(directory, GALLERY_OBJECT_LAYOUT)
    model_keys = {gallery.models_directory.name for gallery in galleries}
    for directory in _list_keyed_directories(gallery_path / "models", model_keys):
        remove_own_files(directory, GALLERY_MODELS_LAYOUT)


def update_clouds(gallery: Gallery) -> None:
    """Make `clouds/` hold the PLY file of each object of `gallery`, and of no other object.

    A file is replaced or removed only if it equals the stored PLY file that it was copied from. A file that is
    recorded as up to date is not read.
    """
    directory = gallery.path / CLOUDS_DIRECTORY_NAME
    remove_temporary_files(directory)
    target_keys = _get_keys_by_cloud_name(gallery)
    record = _read_clouds_record(gallery.path)
    if record is None:  # the gallery is new or was in stored format 1, so every file is checked
        record = _infer_clouds_record(gallery.path)
        outdated_names = record.keys() | target_keys.keys()
    else:
        existing_names = list_entries(directory)
        current_names = {name for name in existing_names if record.get(name) == [target_keys.get(name)]}
        outdated_names = (record.keys() | target_keys.keys()) - current_names
    if not outdated_names:
        return

    # Recorded before any file changes, so that the next job can identify each file after a kill.
    for name in outdated_names & target_keys.keys():
        record[name] = sorted({*record.get(name, []), target_keys[name]})
    _write_clouds_record(gallery.path, record)
    for name in sorted(outdated_names - target_keys.keys()):
        source_keys = record.pop(name)
        if _is_own_cloud(gallery.path, directory / name, source_keys):
            remove_files([directory / name])
    for name in sorted(outdated_names & target_keys.keys()):
        is_copied = _copy_cloud(gallery.path, target_keys[name], directory / name, record[name])
        record[name] = [target_keys[name]] if is_copied else []
    _write_clouds_record(gallery.path, record)


def _open_kept_versions(gallery_path: StoragePath) -> list[Gallery]:
    directories = [get_version_directory(gallery_path, version) for version in list_kept_versions(gallery_path)]
    return [Gallery(gallery_path, manifest=read_manifest(directory)) for directory in directories]


def _list_keyed_directories(parent: StoragePath, excluded_keys: Iterable[str]) -> list[StoragePath]:
    entries = list_entries(parent)
    keys = {name for name, size in entries.items() if size is None and re.fullmatch(CACHE_KEY_PATTERN, name)}
    return [parent / key for key in sorted(keys - set(excluded_keys))]


def _get_keys_by_cloud_name(gallery: Gallery) -> dict[str, str]:
    return {f"{record['name']}.ply": record["key"] for record in gallery.objects if record["points"]}


def _read_clouds_record(gallery_path: StoragePath) -> CloudsRecord | None:
    try:
        return json.loads((gallery_path / CLOUDS_RECORD_FILE_NAME).read_bytes())
    except FileNotFoundError, ValueError:
        return None


def _write_clouds_record(gallery_path: StoragePath, record: CloudsRecord) -> None:
    write_atomically(gallery_path / CLOUDS_RECORD_FILE_NAME, json.dumps(record, sort_keys=True))


def _infer_clouds_record(gallery_path: StoragePath) -> CloudsRecord:
    """Return a record by which each file may be from any kept version."""
    record: CloudsRecord = {}
    for gallery in _open_kept_versions(gallery_path):
        for name, key in _get_keys_by_cloud_name(gallery).items():
            record.setdefault(name, []).append(key)
    return record


def _copy_cloud(gallery_path: StoragePath, object_key: str, path: StoragePath, source_keys: list[str]) -> bool:
    """Copy the PLY file of `object_key` to `path`. Returns False, with a warning, if a user's file is there."""
    if get_path_type(path) is not None and not _is_own_cloud(gallery_path, path, source_keys):
        logger.warning("%s is not the file that viewgraph wrote, so it is left alone.", path)
        return False
    write_atomically(path, (get_object_directory(gallery_path, object_key) / PLY_FILE_NAME).read_bytes())
    return True


def _is_own_cloud(gallery_path: StoragePath, path: StoragePath, source_keys: list[str]) -> bool:
    """Return whether `path` is a file that equals the stored PLY file of an object in `source_keys`."""
    if get_path_type(path) != "file":
        return False
    content = path.read_bytes()
    sources = (get_object_directory(gallery_path, key) / PLY_FILE_NAME for key in source_keys)
    return any(get_path_type(source) == "file" and source.read_bytes() == content for source in sources)
