"""The job `enroll`."""

import json
import os
import unicodedata
from collections.abc import Iterable
from functools import partial

from pyspark.sql import SparkSession

from viewgraph.backbones.loading import BackboneLoader
from viewgraph.backbones.registry import DINOV2
from viewgraph.backbones.weights import make_weights_key
from viewgraph.core.errors import UserError, find_nearest_name
from viewgraph.core.progress import iterate_with_progress
from viewgraph.core.settings import Settings
from viewgraph.core.stored_names import compute_cache_key
from viewgraph.images.files import InputFile
from viewgraph.images.notes import InputNotes
from viewgraph.instances.auto.confusions import find_confusable_objects
from viewgraph.instances.auto.method import AutoMethod
from viewgraph.instances.catalogue import MAX_OBJECT_COUNT, find_objects
from viewgraph.instances.colmap import has_pycolmap
from viewgraph.instances.enrollment import METADATA_FILE_NAME, enroll_object, list_object_warnings
from viewgraph.instances.frames import SKIPPED_PACKETS_MESSAGE
from viewgraph.instances.gallery import MODELS_VERSION, Gallery, ObjectRecord, get_object_directory
from viewgraph.jobs.context import JobContext, open_job
from viewgraph.jobs.gallery_publishing import publish_gallery
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.spark.weights import distribute_weights
from viewgraph.storage.locks import require_inputs_outside
from viewgraph.storage.manifests import GALLERY_KIND, has_manifest, read_manifest
from viewgraph.storage.paths import StoragePath, to_storage_path, wrap_io_errors
from viewgraph.storage.versions import lock_output_directory

type EnrollmentTask = tuple[list[str], StoragePath]  # an object's file paths and its output directory


def enroll(
    folder: str | StoragePath,
    out: str | StoragePath,
    settings: Settings | None = None,
    *,
    remove: str | Iterable[str] = (),
    prune: bool = False,
    spark: SparkSession | None = None,
) -> Gallery:
    """Add the objects in `folder` to the gallery `out`, as a new version if any object is added, changed or removed.

    Only objects whose files have changed are computed. An object with no files in `folder` stays, unless `prune` is
    true. The objects named in `remove` are removed in any case.
    """
    settings = settings or Settings()
    notes = InputNotes()
    with use_job_s3_options(settings, spark):
        require_inputs_outside([to_storage_path(folder)], out)
        with wrap_io_errors(f"read {out}"):
            allows_empty_input = has_manifest(to_storage_path(out)) and not prune
        files_by_name = find_objects(folder, notes, allows_empty_input)
        with lock_output_directory(out, GALLERY_KIND) as lock, open_job(lock, settings, spark) as job:
            previous_objects = read_manifest(lock.directory).get("objects", [])
            removed_names = _check_removed_names(remove, previous_objects)
            requested_names = removed_names | files_by_name.keys()
            retained_objects = [record for record in previous_objects if record["name"] not in requested_names]
            for name in sorted(removed_names & files_by_name.keys()):
                notes.add_warning(
                    f"{name} still has files in {folder}, so the next run without --remove enrolls it again."
                )
                del files_by_name[name]
            if prune:
                _check_pruned_fraction(len(retained_objects), len(previous_objects), folder, settings)
                retained_objects = []
            _check_object_count(len(files_by_name) + len(retained_objects), out)

            enrolled_objects = _enroll_objects(job, files_by_name)
            objects, failures = _select_usable_objects(enrolled_objects, previous_objects, retained_objects)
            changes = _list_changes(objects, previous_objects)
            objects = _add_confusions(lock.directory, objects) if any(changes.values()) else previous_objects
            run_fields = {"failed": failures, "changes": changes, **notes.to_dict()}
            return publish_gallery(lock, objects, run_fields, settings.keep_versions)


def _check_removed_names(names: str | Iterable[str], previous_objects: list[ObjectRecord]) -> set[str]:
    """Return `names` in Unicode form NFC. Raises UserError if one is not the name of an object."""
    if isinstance(names, str):
        names = [names]
    normalized_names = {unicodedata.normalize("NFC", name) for name in names}
    known_names = [record["name"] for record in previous_objects]
    if unknown_names := normalized_names - set(known_names):
        name = min(unknown_names)
        suggestion = f" The nearest is {find_nearest_name(name, known_names)!r}." if known_names else ""
        raise UserError(f"The gallery has no object {name!r} to remove.{suggestion}")
    return normalized_names


def _check_pruned_fraction(
    pruned_count: int, previous_count: int, input_directory: str | StoragePath, settings: Settings
) -> None:
    if pruned_count > settings.refresh.max_loss * previous_count:
        raise UserError(
            f"{input_directory} lacks {pruned_count} of the gallery's {previous_count} objects, a larger fraction "
            f"than refresh.max_loss={settings.refresh.max_loss}, so the gallery is left alone.\n"
            "Give the directory that holds all the objects, or prune these with --set refresh.max_loss=1."
        )


def _check_object_count(object_count: int, gallery_path: str | StoragePath) -> None:
    if not 0 < object_count <= MAX_OBJECT_COUNT:
        raise UserError(
            f"{gallery_path} would have {object_count:,} objects. A gallery holds from 1 to {MAX_OBJECT_COUNT:,}."
        )


def _enroll_objects(job: JobContext, files_by_name: dict[str, list[InputFile]]) -> list[ObjectRecord]:
    """Return a record of each object, after computing those whose outputs are not stored yet."""
    settings = job.settings
    keys = _compute_object_keys(files_by_name, settings)
    directories = {name: get_object_directory(job.lock.directory, key) for name, key in keys.items()}
    tasks = []
    for name, files in files_by_name.items():
        if _needs_enrollment(directories[name]):
            tasks.append(([file.path for file in files], directories[name]))
    if tasks:
        load_backbone = distribute_weights(
            job.runner.spark, [DINOV2], settings.features.precision, settings.weights, settings.device
        )
        run_task = partial(_run_enrollment_task, settings.gallery.views, settings.seed, load_backbone)
        list(job.runner.map_items("enroll", "objects", tasks, run_task))
    return [{"name": name, "key": key, **_read_object_metadata(directories[name])} for name, key in keys.items()]


def _compute_object_keys(files_by_name: dict[str, list[InputFile]], settings: Settings) -> dict[str, str]:
    parameters = (
        MODELS_VERSION,
        settings.gallery.views,
        settings.seed,
        settings.features.precision,
        *make_weights_key([DINOV2]),
        *(() if has_pycolmap() else ["no point cloud"]),
    )
    keys = {}
    for name, files in files_by_name.items():
        keys[name] = compute_cache_key(parameters, [file.fingerprint for file in files])
    return keys


def _run_enrollment_task(max_view_count: int, seed: int, load_backbone: BackboneLoader, task: EnrollmentTask) -> None:
    file_paths, output_directory = task
    enroll_object(file_paths, output_directory, max_view_count, seed, load_backbone)


def _needs_enrollment(object_directory: StoragePath) -> bool:
    """Return whether the object is unfinished or has no views. In the second case its files may be readable now."""
    return not (object_directory / METADATA_FILE_NAME).exists() or not _read_object_metadata(object_directory)["views"]


def _read_object_metadata(object_directory: StoragePath) -> ObjectRecord:
    return json.loads((object_directory / METADATA_FILE_NAME).read_bytes())


def _select_usable_objects(
    enrolled_objects: list[ObjectRecord], previous_objects: list[ObjectRecord], retained_objects: list[ObjectRecord]
) -> tuple[list[ObjectRecord], dict[str, str]]:
    """Return the gallery's objects sorted by name, and the reason for each that could not be enrolled, by name.

    An object that could not be enrolled keeps its record from `previous_objects`, if it has one.
    """
    previous_by_name = {record["name"]: record for record in previous_objects}
    objects = list(retained_objects)
    failures = {}
    for record in enrolled_objects:
        previous_record = previous_by_name.get(record["name"])
        damaged_files = _find_new_damage(record, previous_record) if record["views"] else record["damaged"]
        if not damaged_files:
            objects.append(record | {"doubts": list_object_warnings(record)})
            continue
        file_path, reason = min(damaged_files.items())
        failures[record["name"]] = f"{file_path}: {reason}"
        if previous_record:
            objects.append(previous_record)
    if not objects:
        raise UserError(f"No object could be read. {min(failures.values())}.")
    return sorted(objects, key=lambda record: record["name"]), failures


def _find_new_damage(record: ObjectRecord, previous_record: ObjectRecord | None) -> dict[str, str]:
    """Return the reason for each file that lost frames since `previous_record`, whose views it cannot replace."""
    if previous_record is None:
        return {}
    known_names = set(map(os.path.basename, previous_record["damaged"]))
    return {
        file_path: reason
        for file_path, reason in record["damaged"].items()
        if os.path.basename(file_path) not in known_names and SKIPPED_PACKETS_MESSAGE not in reason
    }


def _list_changes(objects: list[ObjectRecord], previous_objects: list[ObjectRecord]) -> dict[str, list[str]]:
    keys = {record["name"]: record["key"] for record in objects}
    previous_keys = {record["name"]: record["key"] for record in previous_objects}
    return {
        "added": [name for name in keys if name not in previous_keys],
        "changed": [name for name, key in keys.items() if previous_keys.get(name, key) != key],
        "removed": [name for name in previous_keys if name not in keys],
    }


def _add_confusions(gallery_path: StoragePath, objects: list[ObjectRecord]) -> list[ObjectRecord]:
    """Return `objects`, each with the names of the others that it is easily confused with in `confused_with`."""
    gallery = Gallery(gallery_path, objects)
    method = AutoMethod.from_gallery(gallery)
    records = []
    for object_id in iterate_with_progress("confusions", range(len(objects)), len(objects), "objects"):
        records.append(objects[object_id] | {"confused_with": find_confusable_objects(gallery, method, object_id)})
    return records
