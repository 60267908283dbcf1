"""The inputs of the retrieval metrics: every kind of feature, for labelled sets and background images."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain

import numpy as np

from viewgraph.backbones.loading import create_local_loader
from viewgraph.core.errors import UserError
from viewgraph.core.progress import iterate_with_progress
from viewgraph.core.settings import Settings
from viewgraph.evaluation.sets import MAX_IMAGE_COUNT, read_labelled_set
from viewgraph.features.kinds import FEATURE_KINDS, create_feature_extractor
from viewgraph.images.batch import ImageBatch
from viewgraph.images.inputs import Inputs, find_inputs
from viewgraph.images.notes import format_notes
from viewgraph.images.reading import ImageRecord, load_image_record, read_image_records
from viewgraph.storage.paths import StoragePath

logger = logging.getLogger(__name__)

BATCH_SIZE = 32


def extract_retrieval_features(
    set_directories: Sequence[str | StoragePath], background: str | StoragePath | None, settings: Settings
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the labels and each feature kind's vectors, as `compute_retrieval_metrics` takes them.

    Each of `set_directories` is a labelled set of one category. Unreadable images are skipped, and so is a
    `background` image with the same bytes as a labelled one.
    """
    labels: dict[str, tuple[int, float]] = {}
    for category_index, directory in enumerate(set_directories):
        labels |= {path: (category_index, azimuth) for path, azimuth in read_labelled_set(directory).items()}
    # A record carries its label in `index_row`, which is None for a background image.
    records: Iterable[ImageRecord] = (load_image_record(label, path) for path, label in labels.items())
    image_count = len(labels)
    if background:
        background_inputs = find_inputs(background, settings.input)
        records = chain(records, _read_background_records(background_inputs))
        image_count += background_inputs.image_count
    if image_count > MAX_IMAGE_COUNT:
        raise UserError(
            f"The sets and the background have {image_count:,} photos. "
            f"The limit for a comparison is {MAX_IMAGE_COUNT:,}."
        )
    return _extract_all_kinds(iterate_with_progress("features", records, image_count, "photos"), settings)


def _read_background_records(inputs: Inputs) -> Iterator[ImageRecord]:
    for locations in inputs.read_locations():
        for record in read_image_records(locations):
            yield ImageRecord(None, record.digest, record.image)
    for line in format_notes(inputs.notes.to_dict()):
        logger.info("%s", line)


def _extract_all_kinds(records: Iterable[ImageRecord], settings: Settings) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the labels and vectors of `records`, in which all labelled images precede the background images."""
    load_backbone = create_local_loader(settings)
    extractors = {
        kind: create_feature_extractor(settings.features.model_copy(update={"kind": kind}), load_backbone)
        for kind in FEATURE_KINDS
    }
    labels = []
    labelled_digests = set()
    vectors_by_kind: dict[str, list[np.ndarray]] = {kind: [] for kind in extractors}
    readable = ((record, record.image) for record in records if record.image is not None)
    for batch in batched(readable, BATCH_SIZE):
        images = []
        for record, image in batch:
            if record.index_row:
                labels.append(record.index_row)
                labelled_digests.add(record.digest)
            if record.index_row or record.digest not in labelled_digests:
                images.append(image)
        if not images:
            continue
        for kind, extractor in extractors.items():
            vectors_by_kind[kind].extend(extractor.extract_features(ImageBatch.from_images(images)).astype(np.float32))
    return np.array(labels), {kind: np.array(vectors) for kind, vectors in vectors_by_kind.items()}
