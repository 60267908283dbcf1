"""The job `label`, which needs no build and no JVM."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from functools import partial
from itertools import chain

from viewgraph.backbones.loading import create_local_loader
from viewgraph.core.progress import iterate_with_progress
from viewgraph.core.settings import Settings
from viewgraph.images.inputs import Inputs, find_inputs
from viewgraph.images.notes import format_notes
from viewgraph.images.reading import ImageRecord, defer_image_records
from viewgraph.inference.labels import LabelRecord, choose_loader, predict_labels
from viewgraph.inference.pose_model import PoseModel, load_pose_model
from viewgraph.inference.predictor import Predictor, map_batches
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.storage.model import Model
from viewgraph.storage.paths import StoragePath, wrap_io_errors

logger = logging.getLogger(__name__)

type RecordLoader = Callable[[], ImageRecord]


def label(
    photos: str | StoragePath | Sequence[str | StoragePath],
    settings: Settings | None = None,
    *,
    category: str | None = None,
    model: Model | str | StoragePath | None = None,
) -> Iterator[LabelRecord]:
    """Return an iterator of the records that `label --json` prints, with a built `model` or the noun `category`."""
    settings = settings or Settings()
    with use_job_s3_options(settings, None):
        inputs = find_inputs(photos, settings.input)
        labels = _generate_labels(inputs, load_pose_model(model, category, settings), settings)
        job_context = copy_context()  # keeps the S3 options from the caller, whose code runs between two labels
    return iter(partial(job_context.run, next, labels, None), None)


def _generate_labels(inputs: Inputs, pose_model: PoseModel, settings: Settings) -> Iterator[LabelRecord]:
    with wrap_io_errors("read the input"):
        record_loaders: Iterator[RecordLoader] = chain.from_iterable(map(defer_image_records, inputs.read_locations()))
        load_backbone, record_loaders = choose_loader(create_local_loader(settings), record_loaders)
        load_backbone.preload_backbones(pose_model.first_backbones)
        label_batch = partial(_label_batch, Predictor(load_backbone, pose_model))
        labels = chain.from_iterable(map_batches(label_batch, record_loaders, load_backbone))
        yield from iterate_with_progress("label", labels, inputs.image_count, "images")
    for note in format_notes(inputs.notes.to_dict()):
        logger.warning("%s", note)
    inputs.require_unchanged_tables()


def _label_batch(predictor: Predictor, record_loaders: Sequence[RecordLoader]) -> list[LabelRecord]:
    return predict_labels(predictor, [load_record() for load_record in record_loaders])
