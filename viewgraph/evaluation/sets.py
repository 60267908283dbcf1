"""Labelled sets: directories of images with a `labels.csv` that has the columns `file` and `azimuth`."""

import logging

from viewgraph.core.errors import UserError
from viewgraph.images.files import has_image_suffix, walk_files
from viewgraph.images.labels import match_labels, read_labels
from viewgraph.images.notes import InputNotes
from viewgraph.storage.paths import StoragePath, to_storage_path, wrap_io_errors

logger = logging.getLogger(__name__)

MAX_IMAGE_COUNT = 50_000


def read_labelled_set(directory: str | StoragePath) -> dict[str, float]:
    """Return the azimuth in degrees of each labelled image in `directory`, keyed and sorted by path."""
    with wrap_io_errors(f"read {directory}"):
        root = to_storage_path(directory)
        labels_path = root / "labels.csv"
        if not labels_path.is_file():
            raise UserError(
                f"{directory} is not a labelled set: it needs a labels.csv with the columns file and azimuth."
            )
        labels = read_labels(labels_path)
        if len(labels) > MAX_IMAGE_COUNT:
            raise UserError(f"{labels_path} has {len(labels):,} labels. The limit for a set is {MAX_IMAGE_COUNT:,}.")
        image_paths = (file.path for file in walk_files(root, InputNotes()) if has_image_suffix(file.path))
        azimuths = match_labels(labels, image_paths)
    if unmatched_count := len(labels) - len(azimuths):
        logger.warning("%s: labels that match no photo or repeat another label: %d.", labels_path, unmatched_count)
    return dict(sorted(azimuths.items()))
