"""The one inference pipeline. Every job, `Labeller` and the UDFs call `Predictor.predict_batch`."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from viewgraph.backbones.loading import BackboneLoader, run_stretched, uses_gpu
from viewgraph.backbones.registry import STUDENT_TRUNK
from viewgraph.core.batches import map_in_background
from viewgraph.core.settings import FeatureSettings
from viewgraph.core.vectors import encode_float16
from viewgraph.detection.boxes import FULL_IMAGE_BOX, crop_to_boxes
from viewgraph.features.kinds import create_feature_extractor
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import encode_jpeg, limit_image_size
from viewgraph.images.reading import ImageRecord
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.student import get_pooled_embeddings
from viewgraph.inference.teacher import PoseAnswer, Teacher
from viewgraph.pose.estimator import AzimuthEstimator, PoseFeatures

THUMBNAIL_SIZE = 144
CPU_BATCH_SIZE = 32
GPU_BATCH_SIZE = 128  # so that the tenth which the student leaves to the teacher is still a batch
FEATURE_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "digest": pa.int64(),  # of the file's content
        "pixels": pa.int64(),  # the original image's pixel count
        "bytes": pa.int64(),  # the file's size
        "status": pa.string(),
        "reason": pa.string(),
        "device": pa.string(),
        "box": pa.list_(pa.float64()),
        "thumbnail": pa.binary(),  # JPEG of the image
        "whole": pa.binary(),  # the crop's global descriptor, of features.kind; this and later vectors are float16
        "crop": pa.binary(),  # JPEG of the box
        "summary": pa.binary(),  # the crop's appearance: the student trunk's embedding if there is one, else DINOv2's
        "prior": pa.binary(),  # log probabilities of the azimuth
        "look": pa.binary(),  # DINOv2's patch embedding of the crop; null if the student answered
        "mirrored_look": pa.binary(),  # the same for its mirror image, where that was computed
    }
)
POSE_COLUMNS = ["id", "prior", "look", "mirrored_look"]  # those that `predict_azimuths` reads

type FeatureRow = dict[str, Any]  # the columns of FEATURE_SCHEMA


@dataclass(frozen=True)
class Predictor:
    """Inference with no Spark. It runs only the networks that its fields ask for, and is thread-safe and picklable."""

    load_backbone: BackboneLoader
    pose_model: PoseModel | None = None  # with none, each box is the whole image and no image is off topic
    feature_settings: FeatureSettings | None = None  # with them, each image that is ok gets `whole` and `device`
    is_stored: bool = False  # whether the rows also get the thumbnails and `summary` of a job's feature table
    anchor_ids: Container[int] = ()  # these images go to the teacher, and are ok even if it gives a `reason`
    known_answers: Mapping[int, PoseAnswer] = field(default_factory=dict)  # the teacher's, by digest
    uses_student: bool = True

    def predict_batches(self, records: Iterable[ImageRecord]) -> Iterator[pd.DataFrame]:
        return map_batches(self.predict_batch, records, self.load_backbone)

    def predict_batch(self, records: Sequence[ImageRecord]) -> pd.DataFrame:
        """Return a row of FEATURE_SCHEMA for each of `records`.

        If the pose model has an estimator, there are also `azimuth` and `confidence`, which are NaN unless ok.
        """
        rows = [_make_initial_row(record) for record in records]
        readable_rows = [row for row in rows if row["status"] == "ok"]
        if readable_rows:
            images = ImageBatch.from_images([record.image for record in records if record.image is not None])
            if self.pose_model:
                self._add_pose_answers(self.pose_model, images, readable_rows)
            crops = crop_to_boxes(images, np.stack([row["box"] for row in readable_rows]))
            if self.feature_settings:
                self._add_descriptors(self.feature_settings, crops, readable_rows)
            if self.is_stored:
                self._add_stored_columns(images, crops, readable_rows)
        predictions = pd.DataFrame(rows)
        if self.pose_model and self.pose_model.estimator:
            azimuths = predict_azimuths(self.pose_model.estimator, {}, predictions[predictions.status == "ok"])
            predictions[["azimuth", "confidence"]] = azimuths[["azimuth", "confidence"]]
        return predictions

    def _add_pose_answers(self, pose_model: PoseModel, images: ImageBatch, rows: list[FeatureRow]) -> None:
        """Give each row the answer of the cheapest source that has one: the cache, the student or the teacher."""
        digests = np.array([row["digest"] for row in rows])
        is_anchor = np.array([row["id"] in self.anchor_ids for row in rows])
        for row in rows:
            row |= self.known_answers.get(row["digest"], {})

        def add_answers(indices: np.ndarray, answers: Iterable[PoseAnswer]) -> None:
            for index, answer in zip(indices, answers, strict=True):
                rows[index] |= answer

        is_pending = np.array([row["prior"] is None for row in rows])
        has_box = np.zeros(len(rows), bool)
        indices = np.flatnonzero(is_pending & ~is_anchor)
        if pose_model.student and self.uses_student and len(indices):
            student_answers = pose_model.student.answer_images(images.select_rows(indices), self.load_backbone)
            add_answers(indices[list(student_answers)], student_answers.values())
            has_box[indices[list(student_answers)]] = True
            is_pending = np.array([row["prior"] is None for row in rows])

        teacher = Teacher(pose_model.detector, self.load_backbone)
        if len(indices := np.flatnonzero(is_pending & has_box)):
            boxes = np.stack([rows[index]["box"] for index in indices])
            add_answers(indices, teacher.orient_objects(images.select_rows(indices), digests[indices], boxes))
        if len(indices := np.flatnonzero(is_pending & ~has_box)):
            add_answers(indices, teacher.answer_images(images.select_rows(indices), digests[indices]))
        for row, is_exempt in zip(rows, is_anchor, strict=True):
            if row["reason"] and not is_exempt:
                row["status"] = "off_topic"

    def _add_descriptors(self, settings: FeatureSettings, crops: ImageBatch, rows: list[FeatureRow]) -> None:
        indices = np.flatnonzero([row["status"] == "ok" for row in rows])
        if len(indices):
            extractor = create_feature_extractor(settings, self.load_backbone)
            descriptors = encode_float16(extractor.extract_features(crops.select_rows(indices)))
            for index, descriptor in zip(indices, descriptors, strict=True):
                rows[index] |= {"whole": descriptor, "device": extractor.device}

    def _add_stored_columns(self, images: ImageBatch, crops: ImageBatch, rows: list[FeatureRow]) -> None:
        for row, image, crop in zip(rows, images.list_views(), crops.list_views(), strict=True):
            row["thumbnail"] = _encode_thumbnail(image)
            if self.pose_model:
                row["crop"] = row["thumbnail"] if crop.shape == image.shape else _encode_thumbnail(crop)
        # Spins compare the images of the student with those of the teacher, so both need the same kind of `summary`.
        indices = np.flatnonzero([row["look"] is not None for row in rows])
        if self.pose_model and self.pose_model.student and len(indices):
            features = run_stretched(self.load_backbone, STUDENT_TRUNK, crops.select_rows(indices))
            for index, summary in zip(indices, encode_float16(get_pooled_embeddings(features)), strict=True):
                rows[index]["summary"] = summary


def map_batches[T, R](
    function: Callable[[Sequence[T]], R], items: Iterable[T], load_backbone: BackboneLoader
) -> Iterator[R]:
    """Yield `function` of each batch of `items` in order, with a batch size and threads that suit `load_backbone`."""
    stream_count = load_backbone.resources.stream_count
    if uses_gpu(load_backbone):  # the calling thread decodes the next batch meanwhile
        return map_in_background(function, batched(items, GPU_BATCH_SIZE), stream_count)
    batches = batched(items, CPU_BATCH_SIZE)
    return map(function, batches) if stream_count == 1 else map_in_background(function, batches, stream_count)


def predict_azimuths(
    estimator: AzimuthEstimator, anchor_azimuths: Mapping[int, float], features: pd.DataFrame
) -> pd.DataFrame:
    """Return `id`, `azimuth` in degrees and `confidence`. An id in `anchor_azimuths` gets that, with confidence 1."""
    if features.empty:
        return features[["id"]].assign(azimuth=np.nan, confidence=np.nan)
    azimuths, confidences = estimator.predict(PoseFeatures.from_dataframe(features))
    given_azimuths = np.array([anchor_azimuths.get(image_id, np.nan) for image_id in features.id.tolist()])
    is_anchor = ~np.isnan(given_azimuths)
    return features[["id"]].assign(
        azimuth=np.where(is_anchor, given_azimuths, azimuths), confidence=np.where(is_anchor, 1, confidences)
    )


def _make_initial_row(record: ImageRecord) -> FeatureRow:
    """Return a row with every column, filled in as far as is possible without a network."""
    row: FeatureRow = dict.fromkeys(FEATURE_SCHEMA.names) | {
        "id": record.index_row.id,
        "digest": record.digest,
        "pixels": record.original_pixel_count,
        "bytes": record.original_byte_count,
    }
    if record.image is None:
        return row | {"status": "unreadable", "reason": record.reason}
    return row | {"status": "ok", "box": FULL_IMAGE_BOX}


def _encode_thumbnail(image: np.ndarray) -> bytes:
    return encode_jpeg(limit_image_size(image, THUMBNAIL_SIZE))
