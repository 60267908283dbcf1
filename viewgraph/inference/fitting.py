"""Fit a collection's detector and student to the teacher's outputs on a random sample of its images.

The networks run wherever an ImageSample sends them, so a build and the Spark ML estimator share this code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from viewgraph.backbones.loading import BackboneLoader, run_stretched
from viewgraph.backbones.registry import AZIMUTH_BACKBONES, COARSE_DINOV2, SIGLIP, STUDENT_TRUNK, Backbone
from viewgraph.core.errors import UserError
from viewgraph.core.tensors import to_numpy
from viewgraph.core.vectors import decode_float16, l2_normalize
from viewgraph.detection import calibration
from viewgraph.detection.boxes import crop_to_boxes, sample_close_ups
from viewgraph.detection.categories import find_hyponyms
from viewgraph.detection.detector import ObjectDetector
from viewgraph.detection.observations import CALIBRATION_FIELDS, create_observations, drop_calibration_fields
from viewgraph.detection.prompts import PromptEmbeddings, embed_negative_prompts
from viewgraph.images.batch import ImageBatch
from viewgraph.images.reading import ImageRecord
from viewgraph.inference.distillation import TeacherLabels, fit_box_regression, fit_student
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.student import Student
from viewgraph.inference.teacher import Teacher

CATEGORY_SAMPLE_SIZE = 24  # images from which a missing category is guessed
CANDIDATES_PER_IMAGE = 10  # for each image of the calibration sample, in case most are unreadable
MIN_SAMPLE_FRACTION = 0.8  # unreadable images are replaced only until the sample is this full
MIN_CLOSE_UP_COUNT = 32  # a sample is extended without close-ups once it has this many
MIN_STUDENT_IMAGE_COUNT = 1000  # in a smaller collection, most images would be the student's training sample
STUDENT_SAMPLE_SIZES = 500, 1500  # a fifth of the collection, within these limits
MIN_STUDENT_PHOTO_COUNT = 300  # of the sample, that are readable, distinct and on topic


class SampleBatch(NamedTuple):
    """The readable images of a batch, on a worker."""

    images: ImageBatch
    positions: np.ndarray  # (n,) in the sample
    digests: np.ndarray  # (n,)
    load_backbone: BackboneLoader


class ImageSample(Protocol):
    """At most `count_candidates(image_count)` images of a collection, in random order."""

    def __len__(self) -> int: ...

    def map_batches[R](self, positions: Sequence[int], function: Callable[[SampleBatch], R]) -> list[R]:
        """Return the results of `apply_to_records` on batches of the images at `positions`, in any order."""


@dataclass(frozen=True)
class PoseFit:
    pose_model: PoseModel
    answers: pd.DataFrame  # the teacher's, with `digest`, in the sample's order
    # The `category`, the `noun` that was used, its hyponyms as `kinds`, the calibration sample's size as `surveyed`,
    # `mistaken_for` if the images resemble another category, and `student` if there is one.
    metadata: dict[str, Any]


def count_candidates(image_count: int) -> int:
    return CANDIDATES_PER_IMAGE * calibration.compute_sample_sizes(image_count)[-1]


def list_fitting_backbones(image_count: int) -> list[Backbone]:
    return [*AZIMUTH_BACKBONES, *([STUDENT_TRUNK] if image_count >= MIN_STUDENT_IMAGE_COUNT else [])]


def apply_to_records[R](
    function: Callable[[SampleBatch], R], records: Sequence[ImageRecord], load_backbone: BackboneLoader
) -> list[R]:
    """Return `[function(batch)]` for `records`, whose index rows have `position`, or `[]` if none is readable."""
    readable = [record for record in records if record.image is not None]
    if not readable:
        return []
    images = ImageBatch.from_images([record.image for record in readable if record.image is not None])
    positions = np.array([record.index_row.position for record in readable])
    return [function(SampleBatch(images, positions, np.array([record.digest for record in readable]), load_backbone))]


def fit_pose_model(sample: ImageSample, image_count: int, category: str | None, weights: Path | None) -> PoseFit:
    """Fit to `sample`, of `image_count` images. With no `category`, use the nearest common one and exclude nothing."""
    noun = category or _guess_category(sample, weights)
    prompts = PromptEmbeddings.from_category(noun, weights)
    observations = _observe_calibration_sample(sample, image_count, prompts, may_stop_early=bool(category))
    mismatched_category = calibration.find_mismatched_category(observations, prompts) if category else None
    is_recognized = bool(category and not mismatched_category)
    detector = calibration.fit_detector(observations, prompts, filters_outliers=is_recognized)
    metadata: dict[str, Any] = {
        "category": category,
        "noun": noun,
        "kinds": find_hyponyms(category or ""),
        "mistaken_for": mismatched_category,
        "surveyed": len(observations),
    }

    positions = observations["position"]
    small_observations = drop_calibration_fields(observations)
    answers = sample.map_batches(
        positions.tolist(), partial(_complete_answers, detector, small_observations, positions)
    )
    needs_student = is_recognized and image_count >= MIN_STUDENT_IMAGE_COUNT
    if needs_student:
        sample_size = min(int(np.clip(image_count // 5, *STUDENT_SAMPLE_SIZES)), len(sample))
        answers += sample.map_batches(range(positions[-1] + 1, sample_size), partial(_answer_images, detector))
    answer_table = pd.concat(answers).sort_index().drop_duplicates("digest")

    student = None
    if needs_student and answer_table.reason.isna().sum() >= MIN_STUDENT_PHOTO_COUNT:
        student, student_metadata = _distill_student(sample, answer_table)
        metadata |= {"student": student_metadata} if student else {}
    return PoseFit(PoseModel(category, detector, student), answer_table.reset_index(drop=True), metadata)


def format_mismatch(category: str | None, mismatched_category: str) -> str:
    return f"Few of these photos look like {category!r}; most look like {mismatched_category!r}."


def _guess_category(sample: ImageSample, weights: Path | None) -> str:
    embeddings = sample.map_batches(range(min(CATEGORY_SAMPLE_SIZE, len(sample))), _embed_with_siglip)
    return calibration.guess_category(np.vstack(embeddings), embed_negative_prompts(weights)) if embeddings else "thing"


def _embed_with_siglip(batch: SampleBatch) -> np.ndarray:
    return to_numpy(run_stretched(batch.load_backbone, SIGLIP, batch.images))


def _observe_calibration_sample(
    sample: ImageSample, image_count: int, prompts: PromptEmbeddings, may_stop_early: bool
) -> np.ndarray:
    """Return CALIBRATION_FIELDS for the first readable images of `sample`, in its order."""
    detector = ObjectDetector.from_prompts(prompts)
    sample_sizes = calibration.compute_sample_sizes(image_count)
    observations = create_observations([], CALIBRATION_FIELDS)
    tried_count = 0
    for size in sample_sizes:
        min_size = size if tried_count else MIN_SAMPLE_FRACTION * size
        while len(observations) < min_size and tried_count < len(sample):
            positions = range(tried_count, min(tried_count + size - len(observations), len(sample)))
            observe_batch = partial(_observe_calibration_batch, detector, len(observations) < MIN_CLOSE_UP_COUNT)
            observations = np.concatenate([observations, *sample.map_batches(positions, observe_batch)])
            tried_count = positions.stop
            min_size = MIN_SAMPLE_FRACTION * size
        if not len(observations):
            raise UserError(f"None of the {tried_count} photos that were tried could be read.")
        observations = observations[observations["position"].argsort()]
        if size == sample_sizes[-1] or (may_stop_early and calibration.is_sample_sufficient(observations, prompts)):
            break
    return observations


def _observe_calibration_batch(
    uncalibrated_detector: ObjectDetector, needs_close_ups: bool, batch: SampleBatch
) -> np.ndarray:
    observations = create_observations(batch.digests, CALIBRATION_FIELDS)
    observations["position"] = batch.positions
    teacher = Teacher(uncalibrated_detector, batch.load_backbone)
    teacher.observe_objects(batch.images, observations)
    teacher.score_crops(batch.images, observations, np.arange(len(observations)))
    tokens = to_numpy(run_stretched(batch.load_backbone, COARSE_DINOV2, batch.images))
    observations["coarse_tokens"] = tokens
    observations["image_embedding"] = l2_normalize(tokens[:, 0])
    if needs_close_ups:
        close_ups = sample_close_ups(crop_to_boxes(batch.images, observations["box"]), batch.digests)
        close_up_tokens = run_stretched(batch.load_backbone, COARSE_DINOV2, close_ups)
        observations["close_up_embedding"] = to_numpy(l2_normalize(close_up_tokens[:, 0]))
    return observations


def _complete_answers(
    detector: ObjectDetector, observations: np.ndarray, sorted_positions: np.ndarray, batch: SampleBatch
) -> pd.DataFrame:
    own_observations = observations[np.searchsorted(sorted_positions, batch.positions)]
    answers = Teacher(detector, batch.load_backbone).complete_answers(batch.images, own_observations)
    # An image that has changed since it was observed must not get this answer.
    return pd.DataFrame(answers, batch.positions).assign(digest=own_observations["digest"])


def _answer_images(detector: ObjectDetector, batch: SampleBatch) -> pd.DataFrame:
    answers = Teacher(detector, batch.load_backbone).answer_images(batch.images, batch.digests)
    return pd.DataFrame(answers, batch.positions).assign(digest=batch.digests)


def _distill_student(sample: ImageSample, answers: pd.DataFrame) -> tuple[Student | None, dict[str, Any]]:
    """Fit a student to `answers`, which are indexed by position."""
    probabilities = np.exp(decode_float16(answers.prior).astype(float))
    probabilities /= probabilities.sum(1, keepdims=True)
    labels = TeacherLabels(answers.reason.isna().to_numpy(), np.stack(answers.box), probabilities)

    def collect_features(function: Callable[[SampleBatch], dict[int, np.ndarray]]) -> np.ndarray:
        results = sample.map_batches(answers.index.tolist(), function)
        features = {position: rows for result in results for position, rows in result.items()}
        if len(features) < len(answers):
            raise UserError("Some photos changed while the model was being fitted. Run the same command again.")
        return np.stack([features[position] for position in answers.index])

    box_regression, boxes = fit_box_regression(collect_features(_embed_whole_images), labels)
    crop_features = collect_features(partial(_embed_crops, dict(zip(answers.index, boxes, strict=True))))
    return fit_student(box_regression, boxes, crop_features, labels)


def _embed_whole_images(batch: SampleBatch) -> dict[int, np.ndarray]:
    return _embed_views(batch, [batch.images, batch.images.mirror_images()])


def _embed_crops(boxes: dict[int, np.ndarray], batch: SampleBatch) -> dict[int, np.ndarray]:
    crops = crop_to_boxes(batch.images, np.stack([boxes[position] for position in batch.positions]))
    return _embed_views(batch, [crops, crops.mirror_images(), sample_close_ups(crops, batch.digests)])


def _embed_views(batch: SampleBatch, views: list[ImageBatch]) -> dict[int, np.ndarray]:
    """Return the student trunk's (len(views), d) features of each image, by position."""
    features = np.stack([to_numpy(run_stretched(batch.load_backbone, STUDENT_TRUNK, view)) for view in views], 1)
    return dict(zip(batch.positions.tolist(), features.astype(np.float16), strict=True))
