"""Decide whether a user's anchors are evidence about the whole model, or only about their own images.

Users often label the images that a model got wrong, and sometimes mislabel one. Anchors therefore change the azimuths
of other images only if enough of them agree with each other, and if they are not just the least confident images.
"""

from dataclasses import dataclass

import numpy as np

from viewgraph.core.angles import subtract_angles
from viewgraph.pose.estimator import PoseFeatures, SymmetryTransform, fit_azimuth_estimator

SYMMETRY_TRANSFORMS = [
    SymmetryTransform(),
    SymmetryTransform(is_swapped=True),
    SymmetryTransform(is_mirrored=True),
    SymmetryTransform(is_mirrored=True, is_swapped=True),
]
IDENTITY_INDEX = 0
ANCHOR_TOLERANCE_DEGREES = 45  # labels such as front-left are coarse
MIN_VOTE_GAIN_DEGREES = 20  # an anchor votes only if one transform fits it this much better than the other
MIN_AGREEING_FRACTION = 0.6
MIN_CONFIRMING_FRACTION = 0.7
MIN_CONFIRMING_ANCHOR_COUNT = 3  # to correct or confirm a model that has doubts
MIN_OVERRIDING_VOTE_COUNT = 5  # to correct a model that has no doubts
MIN_REPLACING_ANCHOR_COUNT = 8  # to fit a model to the anchors alone
FOLD_COUNT = 4
HIGH_CONFIDENCE = 0.9
MIN_MEAN_RANK = 0.25
RANK_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class AnchorEvaluation:
    correction: SymmetryTransform  # to apply after the model's own transform
    fits_no_transform: bool  # if true, a model fitted to the anchors alone may be better
    confirms_model: bool  # after the correction
    is_agreeing: np.ndarray  # (a,) whether each anchor agrees with the corrected model


def is_representative(anchor_confidences: np.ndarray, collection_confidences: np.ndarray) -> bool:
    """Return whether the anchors could be a random sample of the collection, given the ranks of their confidences."""
    ranks = (collection_confidences <= anchor_confidences[:, None]).mean(1)
    ranks = np.where(anchor_confidences >= HIGH_CONFIDENCE, np.maximum(ranks, 0.5), ranks)
    standard_error = (12 * len(ranks)) ** -0.5  # of the mean of uniform ranks
    lower_bound = max(0.5 - RANK_STANDARD_ERRORS * standard_error, 0.05)
    return bool(ranks.mean() >= min(MIN_MEAN_RANK, lower_bound))


def passes_cross_validation(features: PoseFeatures, anchor_rows: np.ndarray, anchor_azimuths: np.ndarray) -> bool:
    """Return whether estimators fitted to subsets of the anchors predict the held-out `anchor_azimuths`.

    A list of a good model's errors fails this test, because those images do not resemble their true azimuths.
    """
    folds = np.argsort(np.argsort(anchor_azimuths, kind="stable")) % FOLD_COUNT  # stratified by azimuth
    agreeing_count = 0
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        is_training = ~is_held_out
        estimator = fit_azimuth_estimator(
            features, anchor_rows[is_training], anchor_azimuths[is_training], uses_prior=False
        )
        azimuths, _ = estimator.predict(features)
        errors = subtract_angles(azimuths[anchor_rows[is_held_out]], anchor_azimuths[is_held_out])
        agreeing_count += int((np.abs(errors) <= ANCHOR_TOLERANCE_DEGREES).sum())
    return agreeing_count >= MIN_CONFIRMING_FRACTION * len(anchor_rows)


def evaluate_anchors(
    predicted_azimuths: np.ndarray, anchor_azimuths: np.ndarray, has_doubts: bool, may_change_model: bool
) -> AnchorEvaluation:
    """Compare (a,) `anchor_azimuths` with the `predicted_azimuths` of a model that was fitted without them."""
    anchor_count = len(anchor_azimuths)
    candidates = np.array([transform(predicted_azimuths) for transform in SYMMETRY_TRANSFORMS])  # (4, a)
    errors = np.abs(subtract_angles(candidates, anchor_azimuths))
    is_agreeing = errors <= ANCHOR_TOLERANCE_DEGREES
    agreeing_counts = is_agreeing.sum(1)
    fits_transform = agreeing_counts >= MIN_AGREEING_FRACTION * anchor_count  # (4,)

    index = _find_best_transform(errors)
    if not (may_change_model and fits_transform[index] and _has_enough_votes(errors, index, has_doubts)):
        index = IDENTITY_INDEX

    min_confirming_count = max(MIN_CONFIRMING_ANCHOR_COUNT, MIN_CONFIRMING_FRACTION * anchor_count)
    is_off_axis = np.abs(np.sin(np.radians(anchor_azimuths))) > 0.5  # only these distinguish left from right
    confirms_model = agreeing_counts[index] >= min_confirming_count and (is_agreeing[index] & is_off_axis).any()
    return AnchorEvaluation(
        correction=SYMMETRY_TRANSFORMS[index],
        fits_no_transform=anchor_count >= MIN_REPLACING_ANCHOR_COUNT and not fits_transform.any(),
        confirms_model=bool(confirms_model),
        is_agreeing=is_agreeing[index],
    )


def _find_best_transform(errors: np.ndarray) -> int:
    """Return the index of the transform with the least truncated error, from (4, a) absolute `errors` in degrees."""
    # Anchors on the front-rear axis fit a transform and its mirror image equally well, so mirroring is penalized.
    penalties = [MIN_VOTE_GAIN_DEGREES * transform.is_mirrored for transform in SYMMETRY_TRANSFORMS]
    costs = np.minimum(errors, ANCHOR_TOLERANCE_DEGREES + MIN_VOTE_GAIN_DEGREES).sum(1) + penalties
    return int(costs.argmin())


def _has_enough_votes(errors: np.ndarray, transform_index: int, has_doubts: bool) -> bool:
    """Return whether enough anchors prefer the transform at `transform_index` to the identity, by (4, a) `errors`."""
    anchor_count = errors.shape[1]
    votes_for = _count_votes(errors[transform_index], errors[IDENTITY_INDEX])
    votes_against = _count_votes(errors[IDENTITY_INDEX], errors[transform_index])
    margin = votes_for - votes_against
    if has_doubts:
        return anchor_count >= MIN_CONFIRMING_ANCHOR_COUNT and margin >= 1
    if margin >= MIN_OVERRIDING_VOTE_COUNT:
        return True
    # Among many anchors, a smaller margin suffices, because those on the transform's axis cannot vote.
    # Three mislabelled anchors are still outvoted.
    is_unanimous = margin >= 2 and votes_against == 0
    is_clear_majority = margin >= 3 and votes_for > MIN_CONFIRMING_ANCHOR_COUNT
    return anchor_count >= MIN_REPLACING_ANCHOR_COUNT and (is_unanimous or is_clear_majority)


def _count_votes(errors: np.ndarray, alternative_errors: np.ndarray) -> int:
    """Count the anchors whose `errors` are within tolerance and clearly below their `alternative_errors`."""
    is_vote = (errors <= ANCHOR_TOLERANCE_DEGREES) & (alternative_errors - errors > MIN_VOTE_GAIN_DEGREES)
    return int(is_vote.sum())
