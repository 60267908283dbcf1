"""Read access to a gallery's directory: each object's arrays, and the models that methods build from all of them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np

from viewgraph.core.errors import UserError
from viewgraph.core.stored_names import compute_cache_key
from viewgraph.instances.views import ReferenceImages
from viewgraph.storage.arrays import StoredArrays, load_arrays, save_arrays
from viewgraph.storage.manifests import GALLERY_KIND, is_published, read_manifest
from viewgraph.storage.paths import StoragePath, to_storage_path, wrap_io_errors

logger = logging.getLogger(__name__)

type ObjectRecord = dict[str, Any]  # an item of a manifest's `objects`: see `manifests.GalleryObject`

# Increment it with any change to the stored arrays of an object or of a method's model.
MODELS_VERSION = 1


class MethodUnavailableError(UserError):
    """The gallery has none of the data that a method needs."""

    def __init__(self, gallery_path: StoragePath, data_name: str) -> None:
        super().__init__(f"{gallery_path} has no {data_name}, which this method needs. Its report says why.")


class Gallery:
    """A gallery, at the version that was current when it was opened.

    View ids count through the views of all objects, in the order of `objects`. Pass `manifest` to open another
    version, or `objects` to use any list of the objects that are stored in `path`.
    """

    def __init__(
        self,
        path: str | StoragePath,
        objects: list[ObjectRecord] | None = None,
        *,
        manifest: dict[str, Any] | None = None,
    ) -> None:
        self.path = to_storage_path(path)
        if manifest is None:
            manifest = {"objects": objects} if objects else _read_gallery_manifest(self.path)
        self.manifest = manifest
        self.version: int = manifest.get("version", 1)  # a gallery in stored format 1 becomes version 1
        self.objects: list[ObjectRecord] = manifest["objects"]
        self.names: list[str] = [record["name"] for record in self.objects]
        # These three describe the last enrollment.
        self.failed: dict[str, str] = manifest.get("failed", {})  # the reason, by object name
        self.changes: dict[str, list[str]] = manifest.get("changes", {})  # `added`, `changed` and `removed` names
        self.notes: dict[str, Any] = {name: manifest[name] for name in ("skipped", "warnings") if name in manifest}

        view_counts = [record["views"] for record in self.objects]
        self.view_offsets = np.cumsum([0, *view_counts])  # (objects + 1,): the id of each object's first view
        self.view_object_ids = np.repeat(np.arange(len(view_counts)), view_counts)  # (views,)
        object_keys = [record["key"] for record in self.objects]
        self.models_directory = self.path / "models" / compute_cache_key(MODELS_VERSION, object_keys)
        self._model_cache: dict[tuple[type, str], Any] = {}

    @property
    def reference_images(self) -> ReferenceImages:
        """The views of all objects, indexed by view id."""
        return self.load_or_build_model(ReferenceImages, "pictures", self._concatenate_reference_images)

    def load_object_arrays[T: StoredArrays](self, array_type: type[T], object_id: int) -> T:
        """Load the `ReferenceImages`, `KeypointTable` or `PointCloud` of `objects[object_id]`."""
        with wrap_io_errors(f"read the gallery {self.path}"):
            return load_arrays(array_type, get_object_directory(self.path, self.objects[object_id]["key"]))

    def iterate_object_arrays[T: StoredArrays](self, array_type: type[T]) -> Iterator[T]:
        return (self.load_object_arrays(array_type, object_id) for object_id in range(len(self.objects)))

    def load_or_build_model[T: StoredArrays](self, array_type: type[T], name: str, build: Callable[[], T]) -> T:
        """Load the model `name` of this list of objects. On first use, create it with `build` and store it."""

        def log_and_build() -> T:
            logger.info("Building the gallery's model of %s, once.", name)
            return build()

        return self._load_or_build_arrays(array_type, self.models_directory / name, log_and_build)

    def load_or_build_object_model[T: StoredArrays](
        self, array_type: type[T], object_id: int, build: Callable[[], T]
    ) -> T:
        """Load or build a model of `objects[object_id]` alone, which stays valid when other objects change."""
        directory = get_object_directory(self.path, self.objects[object_id]["key"])
        return self._load_or_build_arrays(array_type, directory, build)

    def _load_or_build_arrays[T: StoredArrays](
        self, array_type: type[T], directory: StoragePath, build: Callable[[], T]
    ) -> T:
        cache_key = (array_type, str(directory))
        if cache_key not in self._model_cache:
            try:
                self._model_cache[cache_key] = load_arrays(array_type, directory)
            except FileNotFoundError:
                self._model_cache[cache_key] = build()
                with suppress(OSError):  # a read-only gallery can still be queried
                    save_arrays(self._model_cache[cache_key], directory)
        return self._model_cache[cache_key]

    def _concatenate_reference_images(self) -> ReferenceImages:
        images_by_object = list(self.iterate_object_arrays(ReferenceImages))
        arrays = {}
        for field in fields(ReferenceImages):
            arrays[field.name] = np.concatenate([getattr(images, field.name) for images in images_by_object])
        return ReferenceImages(**arrays)


def to_gallery(gallery: Gallery | str | StoragePath) -> Gallery:
    return gallery if isinstance(gallery, Gallery) else Gallery(gallery)


def get_object_directory(gallery_path: StoragePath, object_key: str) -> StoragePath:
    return gallery_path / "objects" / object_key


def _read_gallery_manifest(gallery_path: StoragePath) -> dict[str, Any]:
    manifest = read_manifest(gallery_path, [GALLERY_KIND], "`viewgraph enroll` makes one.")
    if not is_published(manifest):
        raise UserError(f"The enrollment of {gallery_path} has not finished. Run the same command to resume it.")
    return manifest
