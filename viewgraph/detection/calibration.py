"""Fit a cheap ObjectDetector to the outputs of the expensive networks on a sample of the images.

A `sample` is a structured array with CALIBRATION_FIELDS.
"""

from collections import Counter

import numpy as np

from viewgraph.core.angles import decode_azimuth
from viewgraph.core.vectors import l2_normalize
from viewgraph.detection.box_regressor import fit_box_regressor
from viewgraph.detection.boxes import compute_iou
from viewgraph.detection.categories import COMMON_CATEGORIES
from viewgraph.detection.detector import ObjectDetector
from viewgraph.detection.outlier_filter import NEGATIVE_MARGIN_THRESHOLD, fit_outlier_filter
from viewgraph.detection.prompts import PromptEmbeddings
from viewgraph.pose.consistency import SIGNIFICANT_Z_SCORE, compute_front_rear_correlation

INITIAL_SAMPLE_SIZE = 40
FULL_SAMPLE_SIZE = 200
MAX_EXHAUSTIVE_IMAGE_COUNT = 320  # the full sample of a collection up to this size is the whole collection
MIN_RECOGNIZED_FRACTION = 0.2
MIN_IOU = 0.8
MIN_LOCATED_FRACTION = 0.85  # of the images, whose regressed box must reach MIN_IOU
MAX_OUTLIER_FRACTION = 0.03


def compute_sample_sizes(image_count: int) -> tuple[int, int]:
    """Return the size of the initial sample, and that of the full sample for when `is_sample_sufficient` is false."""
    full_size = image_count if image_count <= MAX_EXHAUSTIVE_IMAGE_COUNT else FULL_SAMPLE_SIZE
    initial_size = min(max(INITIAL_SAMPLE_SIZE, image_count // 15), full_size)
    return initial_size, full_size


def is_sample_sufficient(sample: np.ndarray, prompts: PromptEmbeddings) -> bool:
    """Return whether `sample` needs no more rows: its boxes are predictable, outliers rare and the front confirmed."""
    sample = _deduplicate_sample(sample)
    if len(sample) < INITIAL_SAMPLE_SIZE / 2:
        return False
    scores = prompts.compute_scores(sample["siglip_embedding"])
    outlier_fraction = (scores.negative_margin > NEGATIVE_MARGIN_THRESHOLD).mean()
    azimuths, _ = decode_azimuth(np.exp(sample["log_prior"]))
    _, front_z_score = compute_front_rear_correlation(azimuths, scores.front_rear_logit)
    return bool(
        _count_located_objects(sample) >= MIN_LOCATED_FRACTION * len(sample)
        and outlier_fraction <= MAX_OUTLIER_FRACTION
        and front_z_score >= SIGNIFICANT_Z_SCORE + 1
    )


def guess_category(image_embeddings: np.ndarray, negative_prompts: np.ndarray) -> str:
    """Return the common category whose prompt is most similar to the mean of (n, 768) SigLIP `image_embeddings`."""
    return COMMON_CATEGORIES[(negative_prompts @ l2_normalize(image_embeddings).mean(0)).argmax()]


def find_mismatched_category(sample: np.ndarray, prompts: PromptEmbeddings) -> str | None:
    """Return the commonest negative category if few images of `sample` match `prompts`, and otherwise None."""
    scores = prompts.compute_scores(sample["siglip_embedding"])
    recognized_fraction = (scores.negative_margin < NEGATIVE_MARGIN_THRESHOLD).mean()
    [(commonest_category, _)] = Counter(scores.negative_category).most_common(1)
    return commonest_category if recognized_fraction < MIN_RECOGNIZED_FRACTION else None


def fit_detector(sample: np.ndarray, prompts: PromptEmbeddings, filters_outliers: bool) -> ObjectDetector:
    """Fit a detector to `sample`.

    Pass a false `filters_outliers` for a guessed or unrecognized category: the detector then excludes no image.
    """
    has_close_up = ~np.isnan(sample["close_up_embedding"][:, 0])
    close_ups = _deduplicate_sample(sample[has_close_up])["close_up_embedding"]
    sample = _deduplicate_sample(sample)
    prompts = prompts.fit_logit_bias(sample["siglip_embedding"])
    scores = prompts.compute_scores(sample["siglip_embedding"])
    outlier_scores = np.maximum(scores.negative_margin, scores.part_margin + 0.5)
    # At least half of the sample counts as inliers, so that the training set is never empty.
    inliers = sample[outlier_scores <= max(0, np.median(outlier_scores))]
    box_regressor = fit_box_regressor(inliers["coarse_tokens"].astype(np.float32), inliers["box"])
    close_ups = np.resize(close_ups, inliers["image_embedding"].shape)  # repeats them, to balance the two classes
    outlier_filter = fit_outlier_filter(inliers["image_embedding"], close_ups, inliers["crop_embedding"].copy())
    return ObjectDetector(
        **vars(box_regressor),
        **vars(prompts),
        **vars(outlier_filter),
        filters_outliers=np.array(filters_outliers),
        calibration_digests=sample["digest"].copy(),
        calibration_boxes=np.column_stack([sample["box"], sample["detection_score"]]),
        front_rear_logits=scores.front_rear_logit,
    )


def _deduplicate_sample(sample: np.ndarray) -> np.ndarray:
    """Return one row for each digest, sorted by digest."""
    return sample[np.unique(sample["digest"], return_index=True)[1]]


def _count_located_objects(sample: np.ndarray) -> int:
    """Count the images whose box the regressor predicts with at least MIN_IOU, in two-fold cross-validation."""
    tokens = sample["coarse_tokens"].astype(np.float32)
    boxes = sample["box"]
    located_count = 0
    for held_out in (slice(0, None, 2), slice(1, None, 2)):
        regressor = fit_box_regressor(np.delete(tokens, held_out, 0), np.delete(boxes, held_out, 0))
        located_count += int((compute_iou(regressor.predict_boxes(tokens[held_out]), boxes[held_out]) >= MIN_IOU).sum())
    return located_count
