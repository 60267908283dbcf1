"""The job `rollback`."""

from __future__ import annotations  # or inspect.signature fails on names that only type checkers import

import os
from typing import TYPE_CHECKING, overload

from viewgraph.core.errors import UserError
from viewgraph.storage.locks import DirectoryLock
from viewgraph.storage.manifests import GALLERY_KIND, read_manifest
from viewgraph.storage.model import Model, get_version_directory
from viewgraph.storage.paths import StoragePath, to_storage_path
from viewgraph.storage.versions import list_kept_versions, lock_output_directory, switch_version

if TYPE_CHECKING:
    from viewgraph.instances.gallery import Gallery


@overload
def rollback(model: Model, to: int | None = None) -> Model: ...
@overload
def rollback(model: Gallery, to: int | None = None) -> Gallery: ...
@overload
def rollback(model: str | StoragePath, to: int | None = None) -> Model | Gallery: ...
def rollback(model: Model | Gallery | str | StoragePath, to: int | None = None) -> Model | Gallery:
    """Make the kept version `to` of `model`, which may be a model, a result or a gallery, the current one.

    By default, `to` is the version that the current one replaced. Returns the `Model` or `Gallery` at that version.
    """
    directory = to_storage_path(model) if isinstance(model, str | os.PathLike | StoragePath) else model.path
    kind = read_manifest(directory)["kind"]
    with lock_output_directory(directory, kind) as lock:
        version = _select_version(directory, to)
        if kind == GALLERY_KIND:
            return _roll_back_gallery(lock, version)
        switch_version(lock, version)
        return Model(directory)


def _select_version(directory: StoragePath, requested_version: int | None) -> int:
    """Return `requested_version`, or the previous version if it is None. Raises UserError if that one is not kept."""
    version = read_manifest(directory).get("previous") if requested_version is None else requested_version
    kept_versions = list_kept_versions(directory)
    if version is None or version not in kept_versions:
        description = "earlier version" if requested_version is None else f"version {requested_version}"
        kept_text = ", ".join(map(str, kept_versions)) or "none"
        raise UserError(f"{directory} has no {description} to roll back to. Kept versions: {kept_text}.")
    return version


def _roll_back_gallery(lock: DirectoryLock, version: int) -> Gallery:
    # These import OpenCV and PyAV, which the rollback of a model does not need.
    from viewgraph.instances.gallery import Gallery
    from viewgraph.instances.gallery_files import update_clouds

    gallery = Gallery(lock.directory, manifest=read_manifest(get_version_directory(lock.directory, version)))
    lock.verify_ownership()
    update_clouds(gallery)  # before the switch, so that the same command completes an interrupted rollback
    switch_version(lock, version)
    return gallery
