"""Fit a collection's AzimuthEstimator, and validate it against signals that it was not fitted to.

A model that is mirrored, or has front and rear swapped, is still self-consistent. SigLIP's front-rear logits and the
view graph's turns must therefore confirm the prior. A failed check is a doubt: it lowers every confidence, and its
text is reported to the user.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2, vq
from scipy.special import softmax

from viewgraph.core.angles import TOLERANCE_DEGREES, decode_azimuth, subtract_angles
from viewgraph.core.vectors import PCA
from viewgraph.pose.anchor_evidence import (
    MIN_CONFIRMING_ANCHOR_COUNT,
    MIN_CONFIRMING_FRACTION,
    MIN_REPLACING_ANCHOR_COUNT,
    evaluate_anchors,
    is_representative,
    passes_cross_validation,
)
from viewgraph.pose.estimator import AzimuthEstimator, PoseFeatures, SymmetryTransform, fit_azimuth_estimator

MAX_CONFIDENCE_WITH_DOUBTS = 0.5
SIGNIFICANT_Z_SCORE = 2.5
SWAP_CORRELATION = -0.5  # below this front-rear correlation, the prior's front and rear are exchanged
MIN_MEAN_PRIOR_CONFIDENCE = 0.6
MIN_TURN_DEGREES = 5  # the sign of a smaller azimuth difference is noise
ONE_SIDE_RADIUS_DEGREES = 45
ONE_SIDE_FRACTION = 0.95
SUFFICIENT_ANCHOR_COUNT = 12  # for a model fitted to anchors alone
MIN_REMAINING_CALIBRATION_COUNT = 8  # calibration images that a refit needs to check the front again
SUGGESTED_ANCHOR_COUNT = 16

# The doubts. Manifests store these texts and a refit compares them, so they must not change.
ONE_SIDE = "the photos show one side only, or the thing looks the same from all sides"
NO_FRONT = "the thing has no clear front"
FRONT_UNCONFIRMED = "the text model cannot confirm which end is the front"
LEFT_UNCONFIRMED = "the view graph's turns do not confirm which side is left"
ANCHORS_DISAGREE = "the anchors disagree with the angles"
FEW_ANCHORS = "there are few anchors to learn this thing from"
TURNS_CONTRADICT = "the view graph's turns contradict the angles"


@dataclass(frozen=True)
class ValidationData:
    """The inputs of the consistency checks. Row indices refer to the PoseFeatures."""

    calibration_rows: np.ndarray  # (r,) the rows that SigLIP scored
    front_rear_logits: np.ndarray  # (r,)
    left_turns: np.ndarray  # (t, 2) the start and end rows of the graph's clear left turns
    anchor_rows: np.ndarray  # (a,)
    anchor_azimuths: np.ndarray  # (a,) degrees
    sample_size: int | None = None  # any later rows are present only because they are anchors


@dataclass(frozen=True)
class PreviousFit:
    """The fit that a refit follows. Its symmetry transform is kept, unless new anchors override it."""

    estimator: AzimuthEstimator
    metadata: dict[str, Any]
    calibration_sample_size: int  # at the build; some of those images may have been deleted since
    has_new_anchors: bool = False

    def get_overruled_doubts(self) -> set[str]:
        """Return the doubts that anchors resolved. Deleting those anchors does not raise them again."""
        if "overruled" in self.metadata:
            return set(self.metadata["overruled"])
        was_confirmed = self.metadata["anchors_agreeing"] >= MIN_CONFIRMING_ANCHOR_COUNT and not self.metadata["doubts"]
        return {ONE_SIDE, NO_FRONT, FRONT_UNCONFIRMED, LEFT_UNCONFIRMED} if was_confirmed else set()


def fit_and_validate(
    features: PoseFeatures, validation: ValidationData, previous: PreviousFit | None = None
) -> tuple[AzimuthEstimator, dict[str, Any]]:
    """Return the estimator and the metadata of its checks, with `doubts` as texts and `disagreeing_anchors` as rows."""
    anchor_rows = validation.anchor_rows
    anchor_azimuths = validation.anchor_azimuths
    sample = features.take_first_rows(validation.sample_size or features.row_count)
    estimator = _fit_initial_estimator(features, sample, validation, previous)
    overruled_doubts = previous.get_overruled_doubts() if previous else set()
    doubts, statistics = _run_consistency_checks(estimator, sample, validation, previous)
    has_doubts = bool(set(doubts) - overruled_doubts)

    azimuths, confidences = estimator.predict(features)
    has_new_anchors = len(anchor_rows) > 0 and (not previous or previous.has_new_anchors)
    may_change_model = has_new_anchors and is_representative(confidences[anchor_rows], confidences[: sample.row_count])
    evaluation = evaluate_anchors(azimuths[anchor_rows], anchor_azimuths, has_doubts, may_change_model)
    if not may_change_model or len(anchor_rows) < MIN_REPLACING_ANCHOR_COUNT:
        is_replaced = False
    elif evaluation.fits_no_transform:
        is_replaced = has_doubts or passes_cross_validation(features, anchor_rows, anchor_azimuths)
    else:
        is_replaced = not estimator.uses_prior  # new anchors for a model that was fitted to anchors

    if is_replaced:
        estimator = fit_azimuth_estimator(features, anchor_rows, anchor_azimuths, uses_prior=False)
        doubts, statistics = _run_consistency_checks(estimator, sample, validation, None)
        overruled_doubts = set()
    else:
        is_corrected = evaluation.correction != SymmetryTransform()
        if is_corrected:
            estimator = estimator.replace_postprocessing(estimator.symmetry.compose(evaluation.correction))
            doubts, statistics = _run_consistency_checks(estimator, sample, validation, previous)
        if (evaluation.confirms_model and estimator.uses_prior) or (is_corrected and not has_doubts):
            overruled_doubts |= set(doubts)

    doubts = [doubt for doubt in doubts if doubt not in overruled_doubts]
    has_enough_anchors = len(anchor_rows) >= MIN_CONFIRMING_ANCHOR_COUNT
    if doubts and not is_replaced and has_enough_anchors and evaluation.is_agreeing.mean() < MIN_CONFIRMING_FRACTION:
        doubts.append(ANCHORS_DISAGREE)

    metadata = {
        "doubts": doubts,
        "overruled": sorted(overruled_doubts),
        "from": "prior" if estimator.uses_prior else "anchors",
        "mirrored": estimator.symmetry.is_mirrored,
        "swapped": estimator.symmetry.is_swapped,
        **statistics,
        "anchors": len(anchor_rows),
        "anchors_agreeing": int(evaluation.is_agreeing.sum()),
        "disagreeing_anchors": [] if is_replaced else anchor_rows[~evaluation.is_agreeing].tolist(),
    }
    max_confidence = MAX_CONFIDENCE_WITH_DOUBTS if doubts else 1.0
    return estimator.replace_postprocessing(estimator.symmetry, max_confidence), metadata


def _fit_initial_estimator(
    features: PoseFeatures, sample: PoseFeatures, validation: ValidationData, previous: PreviousFit | None
) -> AzimuthEstimator:
    """Return the estimator that the collection gives without any new anchor, with a `max_confidence` of 1."""
    symmetry = previous.estimator.symmetry if previous else _estimate_symmetry(sample, validation)
    if not previous or previous.estimator.uses_prior:
        estimator = fit_azimuth_estimator(sample, anchor_rows=np.empty(0, int), anchor_azimuths=np.empty(0))
    elif previous.has_new_anchors:
        estimator = previous.estimator
    else:
        anchor_azimuths = symmetry(validation.anchor_azimuths)
        estimator = fit_azimuth_estimator(
            features, validation.anchor_rows, anchor_azimuths, uses_prior=False, previous=previous.estimator
        )
    return estimator.replace_postprocessing(symmetry)


def _estimate_symmetry(sample: PoseFeatures, validation: ValidationData) -> SymmetryTransform:
    """Return the front-rear swap if SigLIP significantly contradicts the prior, and otherwise the identity."""
    prior_azimuths, _ = decode_azimuth(softmax(sample.log_prior, axis=1))
    correlation, z_score = compute_front_rear_correlation(
        prior_azimuths[validation.calibration_rows], validation.front_rear_logits
    )
    return SymmetryTransform(is_swapped=correlation < SWAP_CORRELATION and z_score < -SIGNIFICANT_Z_SCORE)


def _run_consistency_checks(
    estimator: AzimuthEstimator, sample: PoseFeatures, validation: ValidationData, previous: PreviousFit | None
) -> tuple[list[str], dict[str, float]]:
    """Return the doubts about `estimator`, and the statistics that the checks measured."""
    azimuths, _ = estimator.predict(sample)
    _, prior_confidences = decode_azimuth(softmax(sample.log_prior, axis=1))
    mean_prior_confidence = float(prior_confidences.mean())
    turn_agreement, turn_z_score = _compute_turn_agreement(azimuths, validation.left_turns)
    front_correlation, front_z_score = compute_front_rear_correlation(
        azimuths[validation.calibration_rows], validation.front_rear_logits
    )
    if previous and FRONT_UNCONFIRMED not in previous.metadata["doubts"]:
        # Deleted calibration images are not evidence against a front that was confirmed.
        if len(validation.calibration_rows) >= MIN_REMAINING_CALIBRATION_COUNT:
            front_z_score = front_correlation * previous.calibration_sample_size**0.5
        else:
            front_z_score = SIGNIFICANT_Z_SCORE

    if estimator.uses_prior:
        is_one_sided = _is_one_sided(azimuths)
        is_raised = {
            ONE_SIDE: is_one_sided,
            NO_FRONT: mean_prior_confidence < MIN_MEAN_PRIOR_CONFIDENCE,
            FRONT_UNCONFIRMED: front_z_score < SIGNIFICANT_Z_SCORE and not is_one_sided,
            LEFT_UNCONFIRMED: turn_z_score < -1,
        }
    else:
        if previous:
            has_few_anchors = FEW_ANCHORS in previous.metadata["doubts"]
        else:
            has_few_anchors = len(validation.anchor_rows) < SUFFICIENT_ANCHOR_COUNT
        is_raised = {FEW_ANCHORS: has_few_anchors, TURNS_CONTRADICT: turn_z_score < -SIGNIFICANT_Z_SCORE}
    statistics = {
        "clarity": round(mean_prior_confidence, 3),
        "text_correlation": round(front_correlation, 3),
        "turns_agreeing": round(turn_agreement, 3),
    }
    return [doubt for doubt in is_raised if is_raised[doubt]], statistics


def _is_one_sided(azimuths: np.ndarray) -> bool:
    """Return whether nearly all `azimuths` are close to their circular mean."""
    circular_mean = np.degrees(np.angle(np.exp(1j * np.radians(azimuths)).sum()))
    is_near_mean = np.abs(subtract_angles(azimuths, circular_mean)) < ONE_SIDE_RADIUS_DEGREES
    return bool(is_near_mean.mean() > ONE_SIDE_FRACTION)


def compute_front_rear_correlation(azimuths: np.ndarray, front_rear_logits: np.ndarray) -> tuple[float, float]:
    """Return the correlation of the cosines of `azimuths`, in degrees, with `front_rear_logits`, and its z-score."""
    cosines = np.cos(np.radians(azimuths))
    if len(cosines) < 4 or cosines.std() * front_rear_logits.std() == 0:
        return 0.0, 0.0
    correlation = float(np.corrcoef(cosines, front_rear_logits)[0, 1])
    return correlation, correlation * len(cosines) ** 0.5


def _compute_turn_agreement(azimuths: np.ndarray, left_turns: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the (t, 2) `left_turns` that increase the azimuth, and its z-score against 0.5."""
    differences = subtract_angles(azimuths[left_turns[:, 1]], azimuths[left_turns[:, 0]])
    is_informative = (np.abs(differences) > MIN_TURN_DEGREES) & (np.abs(differences) < 2 * TOLERANCE_DEGREES)
    if not is_informative.any():
        return 0.5, 0.0
    agreeing_fraction = float((differences[is_informative] > 0).mean())
    # The errors of edges that share a node are correlated, so the sample size is the number of nodes.
    node_count = len(np.unique(left_turns[is_informative, 0]))
    return agreeing_fraction, (2 * agreeing_fraction - 1) * node_count**0.5


def suggest_anchor_rows(patch_embeddings: np.ndarray) -> np.ndarray:
    """Return the rows of (n, d) `patch_embeddings` nearest to their k-means centroids, for the user to label."""
    points = PCA.fit(patch_embeddings[:1000], 8)(patch_embeddings)
    unique_points = np.unique(points, axis=0)
    cluster_count = min(SUGGESTED_ANCHOR_COUNT, len(unique_points))
    centroids, _ = kmeans2(unique_points, cluster_count, minit="++", seed=0, missing="warn")
    nearest_rows, _ = vq(centroids, points)
    return np.unique(nearest_rows)
