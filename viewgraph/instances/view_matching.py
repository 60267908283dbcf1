"""Feature matching between two views, for structure from motion."""

import cv2
import numpy as np

from viewgraph.instances.sift import SiftFeatures, dequantize_descriptors

MAX_DISTANCE_RATIO = 0.9  # of the nearest descriptor to the second nearest
MIN_MATCH_COUNT = 15
MAX_EPIPOLAR_ERROR_PIXELS = 3


def find_epipolar_inliers(first: SiftFeatures, second: SiftFeatures) -> np.ndarray:
    """Return the (n, 2) rows of `first` and `second` that match and fit one fundamental matrix.

    COLMAP verifies the matches again, but its RANSAC is slow when there are many outliers.
    """
    matches = _match_one_to_one(first, second)
    first_points = first.keypoints[matches[:, 0], :2]
    second_points = second.keypoints[matches[:, 1], :2]
    # The static background of a turntable would imply that the camera did not move.
    has_moved = np.linalg.norm(first_points - second_points, axis=1) > 1
    if has_moved.sum() < MIN_MATCH_COUNT:
        return matches[:0]
    try:
        fundamental_matrix, inlier_mask = cv2.findFundamentalMat(
            first_points[has_moved], second_points[has_moved], cv2.USAC_PROSAC, MAX_EPIPOLAR_ERROR_PIXELS, 0.999, 1000
        )
    except cv2.error:  # OpenCV asserts that it found a model
        return matches[:0]
    return matches[:0] if fundamental_matrix is None else matches[has_moved][inlier_mask.ravel() > 0]


def _match_one_to_one(first: SiftFeatures, second: SiftFeatures) -> np.ndarray:
    """Return the (n, 2) rows of `first` and `second` that pass the ratio test, one to one, lowest ratio first."""
    if min(len(first), len(second)) < MIN_MATCH_COUNT:
        return np.zeros((0, 2), np.uint32)
    similarities = dequantize_descriptors(first.descriptors) @ dequantize_descriptors(second.descriptors).T
    all_rows = np.arange(len(first))
    nearest = similarities.argmax(1)
    best_similarities = similarities[all_rows, nearest]
    similarities[all_rows, nearest] = 0
    squared_ratios = (1.005 - best_similarities) / (1.005 - similarities.max(1))
    match_count = (squared_ratios < MAX_DISTANCE_RATIO**2).sum()
    rows = np.argsort(squared_ratios, kind="stable")[:match_count]
    rows = rows[np.sort(np.unique(nearest[rows], return_index=True)[1])]
    return np.stack([rows, nearest[rows]], 1).astype(np.uint32)
