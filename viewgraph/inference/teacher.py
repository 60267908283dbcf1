"""The teacher: the large networks that find, screen and orient the object in any image.

With a calibrated detector, most images cost two small DINOv2 passes. OWL-ViT runs only where the box regressor
abstains, and before an image is excluded as showing another category. SigLIP scores only unusual crops. Each network
runs once on all the images of a batch that need it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgraph.backbones.loading import BackboneLoader, run_stretched
from viewgraph.backbones.registry import COARSE_DINOV2, DINOV2, OWLVIT, SIGLIP
from viewgraph.core.angles import decode_azimuth
from viewgraph.core.tensors import to_numpy
from viewgraph.core.vectors import encode_float16, l2_normalize
from viewgraph.detection.boxes import crop_to_boxes, select_boxes
from viewgraph.detection.detector import ObjectDetector
from viewgraph.detection.observations import create_observations
from viewgraph.detection.outlier_filter import (
    CONFIDENT_DETECTION_SCORE,
    NEGATIVE_MARGIN_THRESHOLD,
    OutlierEvidence,
)
from viewgraph.detection.prompts import ZeroShotScores
from viewgraph.features.kinds import compute_patch_embeddings
from viewgraph.images.batch import ImageBatch
from viewgraph.pose.prior import compute_log_priors

MIN_REPLACEMENT_SCORE = CONFIDENT_DETECTION_SCORE / 2  # for OWL-ViT's box to replace the regressor's
MIN_UNMIRRORED_CONFIDENCE = 0.97  # below this, the prior is averaged with that of the mirror image

# The feature columns `box`, `reason`, `summary`, `prior`, `look` and `mirrored_look` of one image.
type PoseAnswer = dict[str, Any]


@dataclass(frozen=True)
class Teacher:
    """Its methods take a batch of `images` and their `observations`, and update the observations at `rows`."""

    detector: ObjectDetector
    load_backbone: BackboneLoader

    def answer_images(self, images: ImageBatch, digests: np.ndarray) -> list[PoseAnswer]:
        """Return an answer for each of `images`. `digests` identify those of the calibration sample."""
        observations = create_observations(digests)
        self.observe_objects(images, observations)
        return self.complete_answers(images, observations)

    def orient_objects(self, images: ImageBatch, digests: np.ndarray, boxes: np.ndarray) -> list[PoseAnswer]:
        """Return an answer for each of (n, 4) `boxes`, which are neither searched for nor screened."""
        observations = create_observations(digests)
        observations["box"] = boxes
        self._embed_crops(images, observations, np.arange(len(images)))
        return self._make_answers(images, observations, np.full(len(images), None))

    def observe_objects(self, images: ImageBatch, observations: np.ndarray) -> None:
        """Find each image's box, from the cheapest source that has one, and embed its crop."""
        if self.detector.is_calibrated:
            tokens = run_stretched(self.load_backbone, COARSE_DINOV2, images)
            observations["image_embedding"] = to_numpy(l2_normalize(tokens[:, 0]))
            observations["box"] = self.detector.box_regressor.predict_boxes(tokens)
            is_known = np.isin(observations["digest"], self.detector.calibration_digests)
            known = self.detector.get_calibration_boxes(observations["digest"][is_known])
            observations["box"][is_known] = known[:, :4]
            observations["detection_score"][is_known] = known[:, 4]
        rows = np.flatnonzero(np.isnan(observations["box"][:, 0]))
        if len(rows):
            observations["box"][rows], observations["detection_score"][rows] = self._detect_boxes(images, rows)
        self._embed_crops(images, observations, np.arange(len(images)))

    def complete_answers(self, images: ImageBatch, observations: np.ndarray) -> list[PoseAnswer]:
        """Screen the observed objects, and return their answers."""
        reasons = np.full(len(images), None)
        if self.detector.filters_outliers:
            reasons = self._find_outlier_reasons(images, observations)
        return self._make_answers(images, observations, reasons)

    def _make_answers(self, images: ImageBatch, observations: np.ndarray, reasons: np.ndarray) -> list[PoseAnswer]:
        """Encode `observations`, after evaluating the mirror images of calibration images and of uncertain ones."""
        log_priors = observations["log_prior"].copy()
        is_uncertain = decode_azimuth(np.exp(log_priors))[1] < MIN_UNMIRRORED_CONFIDENCE
        is_in_calibration = np.isin(observations["digest"], self.detector.calibration_digests)
        rows = np.flatnonzero(~reasons.astype(bool) & (is_uncertain | is_in_calibration))
        mirrored_embeddings = {}
        if len(rows):
            crops = _select_crops(images, observations, rows)
            tokens = run_stretched(self.load_backbone, DINOV2, crops.mirror_images())
            mirrored_embeddings = dict(
                zip(rows.tolist(), encode_float16(compute_patch_embeddings(tokens)), strict=True)
            )
            log_priors[rows] = (log_priors[rows] + compute_log_priors(tokens, crops.aspect_ratios)[:, ::-1]) / 2

        class_embeddings = encode_float16(observations["crop_embedding"])
        patch_embeddings = encode_float16(observations["patch_embedding"])
        return [
            {
                "box": observations["box"][row].copy(),
                "reason": reasons[row],
                "summary": class_embeddings[row],
                "prior": encoded_prior,
                "look": patch_embeddings[row],
                "mirrored_look": mirrored_embeddings.get(row),
            }
            for row, encoded_prior in enumerate(encode_float16(log_priors))
        ]

    def score_crops(self, images: ImageBatch, observations: np.ndarray, rows: np.ndarray) -> ZeroShotScores:
        """Return SigLIP's scores for the crops at `rows`. It runs on those that it has not embedded."""
        new_rows = rows[np.isnan(observations["siglip_embedding"][rows, 0])]
        if len(new_rows):
            crops = _select_crops(images, observations, new_rows)
            observations["siglip_embedding"][new_rows] = to_numpy(run_stretched(self.load_backbone, SIGLIP, crops))
        return self.detector.prompts.compute_scores(observations["siglip_embedding"][rows])

    def _detect_boxes(self, images: ImageBatch, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        detections = run_stretched(self.load_backbone, OWLVIT, images.select_rows(rows))
        return select_boxes(detections, self.detector.detection_query)

    def _embed_crops(self, images: ImageBatch, observations: np.ndarray, rows: np.ndarray) -> None:
        crops = _select_crops(images, observations, rows)
        tokens = run_stretched(self.load_backbone, DINOV2, crops)
        observations["crop_embedding"][rows] = to_numpy(l2_normalize(tokens[:, 0]))
        observations["patch_embedding"][rows] = compute_patch_embeddings(tokens)
        observations["log_prior"][rows] = compute_log_priors(tokens, crops.aspect_ratios)
        observations["siglip_embedding"][rows] = np.nan

    def _find_outlier_reasons(self, images: ImageBatch, observations: np.ndarray) -> np.ndarray:
        """Return why each image is off topic, or None."""
        outlier_filter = self.detector.outlier_filter
        rows = np.flatnonzero(outlier_filter.find_candidates(observations))
        is_other_category = self.score_crops(images, observations, rows).negative_margin > NEGATIVE_MARGIN_THRESHOLD
        is_regressed = np.isnan(observations["detection_score"][rows])
        self._replace_boxes(images, observations, rows[is_other_category & is_regressed])

        crop_scores = self.score_crops(images, observations, rows)
        close_up_scores = outlier_filter.compute_close_up_scores(observations[rows], crop_scores)
        evidence = OutlierEvidence(observations[rows], crop_scores, close_up_scores)
        image_embeddings = observations["siglip_embedding"][rows]
        is_cropped = (_select_crops(images, observations, rows).sizes != images.sizes[rows]).any(1)
        needs_image = evidence.is_suspect & is_cropped
        if needs_image.any():
            whole_images = images.select_rows(rows[needs_image])
            image_embeddings[needs_image] = to_numpy(run_stretched(self.load_backbone, SIGLIP, whole_images))
        reasons = np.full(len(images), None)
        reasons[rows] = evidence.find_reasons(self.detector.prompts.compute_scores(image_embeddings))
        return reasons

    def _replace_boxes(self, images: ImageBatch, observations: np.ndarray, rows: np.ndarray) -> None:
        """Search the images at `rows` with OWL-ViT, and use its box where it finds the object."""
        if not len(rows):
            return
        boxes, scores = self._detect_boxes(images, rows)
        observations["detection_score"][rows] = scores
        is_found = scores > MIN_REPLACEMENT_SCORE
        if is_found.any():
            observations["box"][rows[is_found]] = boxes[is_found]
            self._embed_crops(images, observations, rows[is_found])


def _select_crops(images: ImageBatch, observations: np.ndarray, rows: np.ndarray) -> ImageBatch:
    return crop_to_boxes(images.select_rows(rows), observations["box"][rows])
