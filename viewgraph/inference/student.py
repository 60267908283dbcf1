"""The student: linear maps on a small frozen network, which give the teacher's answers for one collection's images.

One pass over the image gives the box. Two more, over the crop and its mirror image, give the azimuth and correct the
box. The student only accepts images: it leaves to the teacher each one that is unfamiliar, or on which the two are not
expected to agree.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from viewgraph.backbones.loading import BackboneLoader, run_stretched
from viewgraph.backbones.registry import STUDENT_TRUNK
from viewgraph.core.angles import (
    BIN_CENTRES_DEGREES,
    BIN_CENTRES_RADIANS,
    compute_probabilities,
    compute_von_mises_logits,
    decode_azimuth,
    subtract_angles,
)
from viewgraph.core.stored_names import tensor_field
from viewgraph.core.tensors import Array, apply_affine, compute_sigmoid, convert_like, to_numpy
from viewgraph.core.vectors import encode_float16, l2_normalize
from viewgraph.detection.boxes import crop_to_boxes
from viewgraph.detection.outlier_filter import compute_knn_similarity
from viewgraph.images.batch import ImageBatch
from viewgraph.inference.teacher import PoseAnswer

LAYOUT_SIZE = 224 * 5 * 5  # the trunk's first outputs; the others are its pooled embedding
HARMONIC_ORDERS = np.arange(1, 7)
_PHASES = np.outer(BIN_CENTRES_RADIANS, HARMONIC_ORDERS)
HARMONIC_BASIS = np.hstack([np.cos(_PHASES), np.sin(_PHASES)])  # (72, 12): the azimuth is regressed in this basis
_DAMPING = np.tile(np.exp(-0.5 * (0.3 * HARMONIC_ORDERS) ** 2), 2)  # smooths over about 17°
DENSITY_BASIS = (2 * _DAMPING / _DAMPING.sum() * HARMONIC_BASIS).T  # to a density whose peak is 1 if it is certain
DENSITY_SHARPNESS = 8
MIN_RIVAL_DEGREES = 45  # between the best azimuth and those that it is compared with
ANSWER_CONCENTRATION = 60  # of the distribution that the student stores, a standard deviation of about 7°
MIN_BOX_SIZE = 0.05


class CropReading(NamedTuple):
    """The student's decoded outputs for n crops."""

    boxes: np.ndarray  # (n, 4)
    azimuths: np.ndarray  # (n,) degrees
    evidence: np.ndarray  # (n, 2): the best azimuth's margin over its rivals, and the on-topic score

    @property
    def on_topic_scores(self) -> np.ndarray:
        return self.evidence[:, 1]


@dataclass(frozen=True)
class Student:
    FILE_NAME: ClassVar[str] = "student.safetensors"

    # Each regression is on a layout that is standardized, normalized and given a bias.
    image_statistics: np.ndarray = tensor_field("image_statistics")  # (2, LAYOUT_SIZE) means and scales
    box_weights: np.ndarray = tensor_field("box_weights")  # (LAYOUT_SIZE + 1, 4)
    crop_statistics: np.ndarray = tensor_field("crop_statistics")
    crop_weights: np.ndarray = tensor_field("crop_weights")  # (LAYOUT_SIZE + 1, 17): see `decode_crop_outputs`
    agreement_weights: np.ndarray = tensor_field("agreement_weights")  # (3,) from the evidence to a logit
    min_agreement: np.ndarray = tensor_field("min_agreement")  # () the probability from which the student answers
    min_on_topic_score: np.ndarray = tensor_field("min_on_topic_score")  # () from which its box alone is used
    teacher_confidence: np.ndarray = tensor_field("teacher_confidence")  # () its mean on the images that agree
    reference_embeddings: np.ndarray = tensor_field("reference_embeddings")  # (m, 960) of crops that are on topic
    min_knn_similarity: np.ndarray = tensor_field("min_knn_similarity")  # () below it, a crop is unfamiliar

    def answer_images(self, images: ImageBatch, load_backbone: BackboneLoader) -> dict[int, PoseAnswer]:
        """Return the answers that the student is qualified to give, by row of `images`.

        An answer has only `box` if the image is clearly on topic, but its azimuth is uncertain.
        """
        image_features = run_stretched(load_backbone, STUDENT_TRUNK, images)
        boxes = clip_boxes(_regress_layouts(image_features, self.image_statistics, self.box_weights))
        crops = crop_to_boxes(images, boxes)
        view_features = [run_stretched(load_backbone, STUDENT_TRUNK, view) for view in (crops, crops.mirror_images())]
        outputs = [_regress_layouts(features, self.crop_statistics, self.crop_weights) for features in view_features]
        reading = decode_crop_outputs((outputs[0] + mirror_crop_outputs(outputs[1])) / 2, boxes)
        embeddings = get_pooled_embeddings(view_features[0])
        agreements = predict_agreements(reading.evidence, self.agreement_weights)
        is_familiar = compute_knn_similarity(embeddings, self.reference_embeddings) >= self.min_knn_similarity
        rows = np.flatnonzero(is_familiar & (agreements >= self.min_agreement))

        peaks = compute_probabilities(compute_von_mises_logits(reading.azimuths[rows], ANSWER_CONCENTRATION))
        confidences = self.teacher_confidence * agreements[rows, None]
        probabilities = confidences * peaks + (1 - confidences) / len(BIN_CENTRES_DEGREES)
        priors = encode_float16(np.log(probabilities + 1e-9))
        box_rows = np.flatnonzero(is_familiar & (reading.on_topic_scores >= self.min_on_topic_score))
        return {row: {"box": reading.boxes[row]} for row in box_rows.tolist()} | {
            row: {"box": reading.boxes[row], "summary": summary, "prior": prior}
            for row, summary, prior in zip(rows.tolist(), encode_float16(embeddings[rows]), priors, strict=True)
        }


def get_pooled_embeddings(trunk_features: Array) -> np.ndarray:
    return to_numpy(l2_normalize(trunk_features[:, LAYOUT_SIZE:]))


def standardize_layouts(trunk_features: Array, statistics: np.ndarray) -> Array:
    means, scales = convert_like(statistics, trunk_features)
    return l2_normalize((trunk_features[:, :LAYOUT_SIZE] - means) / scales)


def _regress_layouts(trunk_features: Array, statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return to_numpy(apply_affine(standardize_layouts(trunk_features, statistics), weights))


def clip_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return regressed (n, 4) `boxes` inside the image, and at least MIN_BOX_SIZE wide and high."""
    starts = boxes[:, :2].clip(0, 1 - MIN_BOX_SIZE)
    return np.hstack([starts, boxes[:, 2:].clip(starts + MIN_BOX_SIZE, 1)]).astype(float)


def get_box_scales(boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) width or height along which each edge of `boxes` moves."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def mirror_crop_outputs(outputs: np.ndarray) -> np.ndarray:
    """Return the (n, 17) `outputs` of `decode_crop_outputs` for the mirror images."""
    cosines, sines, offsets, on_topic_scores = np.split(outputs, [len(HARMONIC_ORDERS), len(DENSITY_BASIS), -1], 1)
    return np.hstack([cosines, -sines, offsets[:, [2, 1, 0, 3]] * [-1, 1, -1, 1], on_topic_scores])


def decode_crop_outputs(outputs: np.ndarray, boxes: np.ndarray) -> CropReading:
    """Decode the (n, 17) regression `outputs` for the crops of `boxes`.

    They are the azimuth's harmonics, the offset of each edge as a fraction of the box, and an on-topic score.
    """
    harmonics, offsets, on_topic_scores = np.split(outputs, [len(DENSITY_BASIS), -1], 1)
    densities = harmonics @ DENSITY_BASIS
    azimuths, _ = decode_azimuth(compute_probabilities(DENSITY_SHARPNESS * densities))
    is_rival = np.abs(subtract_angles(BIN_CENTRES_DEGREES, azimuths[:, None])) > MIN_RIVAL_DEGREES
    margins = densities.max(1) - densities.max(1, where=is_rival, initial=-np.inf)
    evidence = np.column_stack([margins, on_topic_scores])
    return CropReading(clip_boxes(boxes + offsets * get_box_scales(boxes)), azimuths, evidence)


def predict_agreements(evidence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n,) probabilities that the teacher accepts the image, with a similar box and azimuth."""
    return compute_sigmoid(apply_affine(evidence, weights))
