"""Decide whether an image is off topic: an interior, a close-up or an object of another category.

A cheap test on DINOv2 embeddings accepts most images. Only the remaining candidates are scored by SigLIP.
"""

from dataclasses import dataclass

import numpy as np

from viewgraph.core.tensors import apply_affine
from viewgraph.core.vectors import append_bias, fit_ridge
from viewgraph.detection.boxes import compute_box_area
from viewgraph.detection.prompts import ZeroShotScores

NEGATIVE_MARGIN_THRESHOLD = 4.5  # in SigLIP logits; a crop with a greater margin shows another category
STRICT_NEGATIVE_MARGIN_THRESHOLD = 6.5  # for a confident detection, and for the full image around a small box
CONFIDENT_DETECTION_SCORE = 0.1
CLOSE_UP_SCORE_THRESHOLD = 0.3
NEUTRAL_CLOSE_UP_SCORE = 0.5
SMALL_BOX_AREA_FRACTION = 0.04  # a smaller object may be part of the background
NEIGHBOR_COUNT = 3
MIN_KNN_SIMILARITY = 0.4
KNN_SIMILARITY_PERCENTILE = 4  # of the reference embeddings' own similarities


@dataclass(frozen=True)
class OutlierFilter:
    """The cheap tests. With no calibration its arrays are empty, and every image is a candidate."""

    close_up_weights: np.ndarray  # (385,) from an image's class token to 0 for a whole object and 1 for a close-up
    reference_embeddings: np.ndarray  # (m, 384) class tokens of crops that are clearly on topic
    min_knn_similarity: np.ndarray  # () a crop that is less similar to the references is a candidate

    def find_candidates(self, observations: np.ndarray) -> np.ndarray:
        """Return whether each image may be an outlier, so that SigLIP must score it."""
        if not len(self.reference_embeddings):
            return np.ones(len(observations), bool)
        similarities = compute_knn_similarity(observations["crop_embedding"].astype(float), self.reference_embeddings)
        is_close_up = apply_affine(observations["image_embedding"], self.close_up_weights) > CLOSE_UP_SCORE_THRESHOLD
        return (similarities < self.min_knn_similarity) | is_close_up | _is_small_box(observations["box"])

    def compute_close_up_scores(self, observations: np.ndarray, crop_scores: ZeroShotScores) -> np.ndarray:
        """Return (n,) scores from 0 for a whole object to 1 for a close-up."""
        if not len(self.close_up_weights):
            return np.where(crop_scores.part_margin > 0, NEUTRAL_CLOSE_UP_SCORE, 0)
        return apply_affine(observations["image_embedding"], self.close_up_weights)


@dataclass(frozen=True)
class OutlierEvidence:
    """What is known about n candidates once SigLIP has scored their crops."""

    observations: np.ndarray
    crop_scores: ZeroShotScores
    close_up_scores: np.ndarray

    @property
    def is_other_category(self) -> np.ndarray:
        is_confident = self.observations["detection_score"] > CONFIDENT_DETECTION_SCORE
        thresholds = np.where(is_confident, STRICT_NEGATIVE_MARGIN_THRESHOLD, NEGATIVE_MARGIN_THRESHOLD)
        return self.crop_scores.negative_margin > thresholds

    @property
    def is_suspect(self) -> np.ndarray:
        """Whether SigLIP must also score the whole image."""
        may_be_part = (self.crop_scores.interior_margin > 0) | (self.close_up_scores > CLOSE_UP_SCORE_THRESHOLD)
        return self.is_other_category | _is_small_box(self.observations["box"]) | may_be_part

    def find_reasons(self, image_scores: ZeroShotScores) -> np.ndarray:
        """Return each stored `reason` for being off topic, or None. Only the suspects' `image_scores` are used."""
        other_margins = np.maximum(image_scores.negative_margin, image_scores.part_margin).clip(0)
        is_interior = (self.crop_scores.interior_margin > 0) & (image_scores.interior_margin > 1 + other_margins)
        is_other_scene = image_scores.negative_margin > STRICT_NEGATIVE_MARGIN_THRESHOLD
        is_other = self.is_other_category | (_is_small_box(self.observations["box"]) & is_other_scene)
        # Each of the two close-up signals is unreliable alone, so they are summed on the scale of the logits.
        is_close_up = image_scores.part_margin + 8 * (self.close_up_scores - NEUTRAL_CLOSE_UP_SCORE) > -1

        reasons = np.full(len(self.observations), None)
        reasons[is_close_up] = "a close-up of a part"
        reasons[is_other] = [f"something else (perhaps: {name})" for name in image_scores.negative_category[is_other]]
        reasons[is_interior] = "an interior"
        reasons[~self.is_suspect] = None
        return reasons


def fit_outlier_filter(
    image_embeddings: np.ndarray,
    close_up_embeddings: np.ndarray,
    crop_embeddings: np.ndarray,
) -> OutlierFilter:
    """Fit a filter to on-topic images, from (m, 384) unit class tokens of the images, of close-ups and of crops."""
    inputs = append_bias(np.vstack([image_embeddings, close_up_embeddings]))
    targets = np.repeat([0.0, 1.0], len(image_embeddings))
    similarities = compute_knn_similarity(crop_embeddings, crop_embeddings, skip_count=1)
    return OutlierFilter(
        close_up_weights=fit_ridge(inputs, targets, 0.5),
        reference_embeddings=crop_embeddings,
        min_knn_similarity=np.array(max(MIN_KNN_SIMILARITY, np.percentile(similarities, KNN_SIMILARITY_PERCENTILE))),
    )


def compute_knn_similarity(queries: np.ndarray, references: np.ndarray, skip_count: int = 0) -> np.ndarray:
    """Return each query's mean cosine similarity to its nearest `references`, after the first `skip_count`."""
    skip_count = min(skip_count, len(references) - 1)
    descending_similarities = -np.sort(-queries @ references.T, axis=-1)
    return descending_similarities[..., skip_count : skip_count + NEIGHBOR_COUNT].mean(-1)


def _is_small_box(boxes: np.ndarray) -> np.ndarray:
    return compute_box_area(boxes) < SMALL_BOX_AREA_FRACTION
