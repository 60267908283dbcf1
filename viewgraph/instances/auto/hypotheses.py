"""Hypotheses for the affine transform from an enrolled view to a frame, from as few as one or two SIFT matches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from viewgraph.instances.descriptor_databases import DescriptorDatabase
from viewgraph.instances.sift import SiftFeatures

NEIGHBOR_COUNT = 10  # the farthest neighbor estimates the distance of a chance match
MATCHED_NEIGHBOR_COUNT = 6
MAX_MATCHES_PER_FRAME = 6000
MAX_MATCHES_PER_VIEW = 60
MAX_VIEWS_PER_OBJECT = 3
MIN_AFFINE_MATCH_COUNT = 6
SIMILARITY_PRIOR_WEIGHT = 100  # in squared pixels


@dataclass(frozen=True)
class AffineHypothesis:
    view_id: int
    support: float  # the weighted count of the matches that are consistent with it
    affine: np.ndarray  # (2, 3), from view pixels to frame pixels


def generate_hypotheses(
    database: DescriptorDatabase, features: SiftFeatures, excluded_object_id: int | None = None
) -> Iterator[AffineHypothesis]:
    """Yield at most one hypothesis per view for a frame's `features`, in order of decreasing support.

    A SIFT match has a position, a size and an angle, so it defines a similarity transform. The other matches in the
    same view support it if their positions are consistent with that transform.
    """
    query_rows, database_rows, weights = _match_descriptors(database, features, excluded_object_id)
    view_ids = database.view_ids[database_rows]
    frame_points, frame_orientations = _to_complex(features.keypoints[query_rows])
    view_points, view_orientations = _to_complex(database.keypoints[database_rows])
    rotation_scales = frame_orientations / view_orientations
    seeds, supporters = _find_consistent_pairs(view_ids, view_points, frame_points, rotation_scales)
    supporter_weights = np.bincount(seeds, weights[supporters] + 0.05, len(view_ids))
    support = _compute_scale_rarity(rotation_scales) * (weights + supporter_weights)

    order = np.argsort(-support, kind="stable")
    best_seeds = order[np.sort(np.unique(view_ids[order], return_index=True)[1])]  # one per view
    view_counts: Counter[int] = Counter()
    for seed in best_seeds:
        object_id = database.object_ids[database_rows[seed]]
        view_counts[object_id] += 1
        if view_counts[object_id] <= MAX_VIEWS_PER_OBJECT:
            inliers = np.append(supporters[seeds == seed], seed)
            affine = _fit_affine(view_points[inliers], frame_points[inliers], rotation_scales[inliers].mean())
            yield AffineHypothesis(int(view_ids[seed]), support[seed], affine)


def _match_descriptors(
    database: DescriptorDatabase, features: SiftFeatures, excluded_object_id: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matches' rows in `features`, rows in `database` and weights, by view and then by decreasing weight."""
    if excluded_object_id is None:
        distances, neighbors = database.search(features.descriptors, NEIGHBOR_COUNT)
    else:
        distances, neighbors = database.search(features.descriptors, 4 * NEIGHBOR_COUNT)
        is_excluded = database.object_ids[neighbors] == excluded_object_id
        columns = np.argsort(is_excluded, 1, kind="stable")[:, :NEIGHBOR_COUNT]
        distances = np.take_along_axis(distances, columns, 1)
        neighbors = np.take_along_axis(neighbors, columns, 1)
    weights = (1 - np.sqrt(distances[:, :MATCHED_NEIGHBOR_COUNT] / distances.max(1, keepdims=True))).ravel()
    database_rows = neighbors[:, :MATCHED_NEIGHBOR_COUNT].ravel()

    selected = np.flatnonzero(database.object_ids[database_rows] != excluded_object_id)
    selected = selected[np.argsort(-weights[selected], kind="stable")[:MAX_MATCHES_PER_FRAME]]
    selected = selected[np.argsort(database.view_ids[database_rows[selected]], kind="stable")]
    view_ids = database.view_ids[database_rows[selected]]
    ranks_in_view = np.arange(len(selected)) - np.searchsorted(view_ids, view_ids)
    selected = selected[ranks_in_view < MAX_MATCHES_PER_VIEW]
    return selected // MATCHED_NEIGHBOR_COUNT, database_rows[selected], weights[selected]


def _to_complex(keypoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of (n, 4) `keypoints` as x + iy, and their orientations as size · exp(i · angle).

    A rotation with a scaling is then one complex multiplication.
    """
    positions = keypoints[:, 0] + 1j * keypoints[:, 1]
    orientations = keypoints[:, 2] * np.exp(1j * np.radians(keypoints[:, 3]))
    return positions, orientations


def _find_consistent_pairs(
    view_ids: np.ndarray, view_points: np.ndarray, frame_points: np.ndarray, rotation_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of each ordered pair of matches in one view that fit the same similarity transform.

    The position tolerance is proportional to the distance between the two matches, since the object is not planar.
    """
    first, second = _list_pairs_within_groups(view_ids)
    is_similar = abs(rotation_scales[first] - rotation_scales[second]) < 0.4 * abs(rotation_scales[first])
    first, second = first[is_similar], second[is_similar]
    frame_offsets = frame_points[second] - frame_points[first]
    view_offsets = view_points[second] - view_points[first]
    expected_offsets = view_offsets * (rotation_scales[first] + rotation_scales[second]) / 2
    is_consistent = abs(frame_offsets - expected_offsets) < 0.3 * abs(expected_offsets)
    is_consistent &= (abs(frame_offsets) > 3) & (abs(view_offsets) > 3)
    return first[is_consistent], second[is_consistent]


def _list_pairs_within_groups(group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of every ordered pair with the same value in the sorted `group_ids`."""
    group_starts = np.searchsorted(group_ids, group_ids)
    group_sizes = np.searchsorted(group_ids, group_ids, "right") - group_starts
    first = np.repeat(np.arange(len(group_ids)), group_sizes)
    second = group_starts[first] + np.arange(len(first)) - np.repeat(np.cumsum(group_sizes) - group_sizes, group_sizes)
    return first, second


def _compute_scale_rarity(rotation_scales: np.ndarray) -> np.ndarray:
    """Return a factor from 1 to 2 for each match, which is higher where few matches have the same scale.

    Chance matches join keypoints of typical size, so a distant or close object needs fewer matches to be significant.
    """
    half_octaves = np.round(2 * np.log2(abs(rotation_scales)))
    _, bin_indices, bin_counts = np.unique(half_octaves, return_inverse=True, return_counts=True)
    return np.minimum((bin_counts.max(initial=0) / bin_counts[bin_indices]) ** 0.2, 2)


def _fit_affine(source: np.ndarray, target: np.ndarray, prior_rotation_scale: complex) -> np.ndarray:
    """Return the (2, 3) transform from the complex points `source` to `target`.

    It is a full affine transform if enough matches give one of plausible scale. Otherwise it is a similarity transform,
    regularized towards `prior_rotation_scale`.
    """
    if len(source) >= MIN_AFFINE_MATCH_COUNT:
        source_xy = np.stack([source.real, source.imag], 1)
        target_xy = np.stack([target.real, target.imag], 1)
        affine, _ = cv2.estimateAffine2D(source_xy, target_xy, ransacReprojThreshold=6, maxIters=100)
        if affine is not None and 0.4 < np.linalg.det(affine[:, :2]) / abs(prior_rotation_scale) ** 2 < 2.5:
            return affine
    centered_source = source - source.mean()
    covariance = (target - target.mean()) @ centered_source.conj() + SIMILARITY_PRIOR_WEIGHT * prior_rotation_scale
    variance = centered_source @ centered_source.conj() + SIMILARITY_PRIOR_WEIGHT
    rotation_scale = covariance / variance
    translation = target.mean() - rotation_scale * source.mean()
    return np.array(
        [
            [rotation_scale.real, -rotation_scale.imag, translation.real],
            [rotation_scale.imag, rotation_scale.real, translation.imag],
        ],
        np.float64,
    )
