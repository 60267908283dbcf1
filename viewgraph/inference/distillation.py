"""Fit a Student to the teacher's answers, in closed form, and check it on photos that each fit has left out.

Ridge regression gives every photo's leave-one-out prediction for the cost of one fit. The box regression is fitted
first, and the crop regression is then fitted to the crops of the held-out boxes, so the check covers both passes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from viewgraph.core.angles import sum_probability_near
from viewgraph.core.tensors import apply_affine
from viewgraph.detection.boxes import compute_iou
from viewgraph.detection.outlier_filter import compute_knn_similarity
from viewgraph.inference.student import (
    HARMONIC_BASIS,
    LAYOUT_SIZE,
    Student,
    clip_boxes,
    decode_crop_outputs,
    get_box_scales,
    get_pooled_embeddings,
    mirror_crop_outputs,
    predict_agreements,
    standardize_layouts,
)

RIDGE_PENALTY = 0.3
CELL_COUNT = 25  # of the layout, whose channels share one scale
MIN_IOU = 0.6  # of a box that agrees with the teacher's
MIN_AGREEMENT = 0.9  # the predicted probability from which the student answers, unless the check needs a higher one
MIN_ON_TOPIC_SCORE = 0.7  # likewise, for its box alone; the training targets are 1, and 0 for a close-up
MAX_DISAGREEMENT_FRACTION = 0.01  # of the held-out photos that the student would answer
MIN_ANSWERED_FRACTION = 0.25  # below this, the student's passes cost more than they save
MIN_TEACHER_CONFIDENCE = 0.9  # a less certain prior needs the estimator, which the student's answers skip
MAX_REFERENCE_COUNT = 512
KNN_SIMILARITY_PERCENTILE = 1  # of the on-topic crops' own similarities
AGREEMENT_PENALTY = 1e-3


@dataclass(frozen=True)
class TeacherLabels:
    """The teacher's answers for n photos."""

    is_on_topic: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4)
    probabilities: np.ndarray  # (n, 72) of the azimuth


class Regression(NamedTuple):
    statistics: np.ndarray  # (2, LAYOUT_SIZE)
    weights: np.ndarray  # (LAYOUT_SIZE + 1, k)
    held_out_outputs: np.ndarray  # (n, views, k), each from a fit without any view of that photo


def fit_box_regression(image_features: np.ndarray, labels: TeacherLabels) -> tuple[Regression, np.ndarray]:
    """Fit the boxes to the trunk's (n, 2, d) features of each photo and its mirror. Also return held-out boxes."""
    mirrored_boxes = labels.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    regression = _fit_regression(image_features, np.stack([labels.boxes, mirrored_boxes], 1))
    return regression, clip_boxes(regression.held_out_outputs[:, 0])


def fit_student(
    box_regression: Regression, boxes: np.ndarray, crop_features: np.ndarray, labels: TeacherLabels
) -> tuple[Student | None, dict[str, Any]]:
    """Return the student, or None if it would answer too few photos, and the metadata of its check.

    `crop_features` is (n, 3, d): the trunk's features of the crop of each held-out box in `boxes`, of its mirror
    image, and of a close-up of it.
    """
    regression = _fit_regression(crop_features, _make_crop_targets(boxes, labels))
    outputs, mirrored_outputs, close_up_outputs = regression.held_out_outputs.swapaxes(0, 1)
    reading = decode_crop_outputs((outputs + mirror_crop_outputs(mirrored_outputs)) / 2, boxes)
    teacher_confidences = sum_probability_near(labels.probabilities, reading.azimuths)
    has_same_box = compute_iou(reading.boxes, labels.boxes) >= MIN_IOU
    has_same_object = labels.is_on_topic & has_same_box
    is_agreeing = has_same_object & (teacher_confidences > 0.5)
    close_up_evidence = decode_crop_outputs(close_up_outputs, boxes).evidence
    agreement_weights = _fit_logistic_regression(
        np.vstack([reading.evidence, close_up_evidence]), np.r_[is_agreeing, np.zeros(len(boxes))]
    )

    embeddings = get_pooled_embeddings(crop_features[:, 0])
    reference_rows = np.flatnonzero(labels.is_on_topic)[:MAX_REFERENCE_COUNT]
    references = embeddings[reference_rows].astype(float)
    similarities = compute_knn_similarity(embeddings, references)
    similarities[reference_rows] = compute_knn_similarity(references, references, skip_count=1)
    min_similarity = np.percentile(similarities[labels.is_on_topic], KNN_SIMILARITY_PERCENTILE)

    is_familiar = similarities >= min_similarity
    predicted = predict_agreements(reading.evidence, agreement_weights) * is_familiar
    min_agreement = choose_threshold(predicted, is_agreeing, MIN_AGREEMENT)
    min_on_topic_score = choose_threshold(reading.on_topic_scores * is_familiar, has_same_object, MIN_ON_TOPIC_SCORE)
    is_answered = predicted >= min_agreement
    metadata = {
        "photos": len(boxes),
        "answered": round(float(is_answered.mean()), 3),
        "agreeing": round(float(is_agreeing[is_answered].mean()), 3) if is_answered.any() else None,
    }
    if is_answered.mean() < MIN_ANSWERED_FRACTION:
        return None, metadata
    teacher_confidence = teacher_confidences[is_answered & is_agreeing].mean()
    if teacher_confidence < MIN_TEACHER_CONFIDENCE:
        return None, metadata
    student = Student(
        image_statistics=box_regression.statistics,
        box_weights=box_regression.weights,
        crop_statistics=regression.statistics,
        crop_weights=regression.weights,
        agreement_weights=agreement_weights,
        min_agreement=np.array(min_agreement),
        min_on_topic_score=np.array(min_on_topic_score),
        teacher_confidence=np.array(teacher_confidence),
        reference_embeddings=references,
        min_knn_similarity=np.array(min_similarity),
    )
    return student, metadata


def choose_threshold(scores: np.ndarray, is_agreeing: np.ndarray, min_threshold: float) -> float:
    """Return the lowest threshold on the (n,) `scores`, from `min_threshold`, at which the held-out photos pass."""
    for threshold in [min_threshold, *np.sort(scores[scores > min_threshold])]:
        is_answered = scores >= threshold
        if (is_answered & ~is_agreeing).sum() <= MAX_DISAGREEMENT_FRACTION * is_answered.sum():
            return float(threshold)
    return np.inf


def _make_crop_targets(boxes: np.ndarray, labels: TeacherLabels) -> np.ndarray:
    """Return the (n, 3, 17) targets of `decode_crop_outputs`. They are zero for close-ups and off-topic photos."""
    offsets = ((labels.boxes - boxes) / get_box_scales(boxes)).clip(-1, 1)
    targets = np.column_stack([labels.probabilities @ HARMONIC_BASIS, offsets, np.ones(len(boxes))])
    targets *= labels.is_on_topic[:, None]
    return np.stack([targets, mirror_crop_outputs(targets), np.zeros_like(targets)], 1)


def _fit_regression(features: np.ndarray, targets: np.ndarray) -> Regression:
    """Fit a ridge regression, in its dual form, from (n, views, d) trunk `features` to (n, views, k) `targets`."""
    photo_count, view_count, _ = features.shape
    flat_features = features.reshape(photo_count * view_count, -1).astype(np.float32)
    flat_targets = targets.reshape(len(flat_features), -1)
    layouts = flat_features[:, :LAYOUT_SIZE]
    channel_scales = np.sqrt(layouts.var(0).reshape(-1, CELL_COUNT).mean(1)) + 1e-3
    statistics = np.stack([layouts.mean(0), channel_scales.repeat(CELL_COUNT)])
    inputs = standardize_layouts(flat_features, statistics).astype(float)

    gram_matrix = inputs @ inputs.T + 1
    gram_matrix[np.diag_indices(len(inputs))] += RIDGE_PENALTY
    inverse = np.linalg.inv(gram_matrix)
    coefficients = inverse @ flat_targets
    photos = np.arange(photo_count)
    diagonal_blocks = inverse.reshape(photo_count, view_count, photo_count, view_count)[photos, :, photos]
    held_out_residuals = np.linalg.solve(diagonal_blocks, coefficients.reshape(targets.shape))
    weights = np.vstack([inputs.T @ coefficients, coefficients.sum(0)])
    return Regression(statistics, weights, targets - held_out_residuals)


def _fit_logistic_regression(evidence: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights of `predict_agreements` for `targets` of 0 and 1."""

    def compute_loss(weights: np.ndarray) -> float:
        logits = apply_affine(evidence, weights)
        return float((np.logaddexp(0, logits) - targets * logits).sum() + AGREEMENT_PENALTY * weights @ weights)

    return minimize(compute_loss, np.zeros(evidence.shape[1] + 1)).x
