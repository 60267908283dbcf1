"""Unsupervised foreground segmentation of an object's views."""

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from viewgraph.core.vectors import append_bias, fit_ridge, l2_normalize

MASK_SIZE = 64
NEIGHBOR_COUNT = 5  # reconstructed points that vote on each mask cell
# Distances from the center of a view, whose edges are at 1.
CENTER_RADIUS = 0.35
BORDER_DISTANCE = 0.9
SELF_TRAINING_ROUND_COUNT = 2


def compute_foreground_masks(patch_tokens: np.ndarray) -> np.ndarray:
    """Return (views, 64, 64) boolean masks of the object, from DINOv2's (views, grid_size², 384) `patch_tokens`.

    The camera keeps the object near the center while the background changes. A linear classifier that separates center
    patches from border patches, over all views, therefore learns the object's appearance and finds it at any position.
    """
    view_count = len(patch_tokens)
    grid_size = round(patch_tokens.shape[1] ** 0.5)
    inputs = append_bias(l2_normalize(patch_tokens)).reshape(view_count * grid_size**2, -1)
    coordinates = _compute_cell_centers(grid_size)
    is_center = np.hypot(coordinates, coordinates[:, None]) < CENTER_RADIUS
    is_border = np.maximum(abs(coordinates), abs(coordinates[:, None])) > BORDER_DISTANCE
    weights = np.tile(5 * np.sqrt(is_center / is_center.sum() + is_border / is_border.sum()).ravel(), view_count)
    targets = np.tile(2.0 * is_center.ravel() - 1, view_count)
    scores = inputs @ fit_ridge(inputs * weights[:, None], targets * weights, view_count / 10)
    for _ in range(SELF_TRAINING_ROUND_COUNT):
        scores = inputs @ fit_ridge(inputs, np.sign(scores), view_count / 5)
    score_maps = scores.reshape(view_count, grid_size, grid_size)
    return np.stack([_select_central_region(score_map) for score_map in score_maps])


def is_inside_mask(mask: np.ndarray, points: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return whether `mask` covers each of the (n, 2 or more) `points` of an image of `image_size` (width, height)."""
    x, y = ((points[:, :2] + 0.5) * MASK_SIZE / image_size).astype(int).clip(0, MASK_SIZE - 1).T
    return mask[y, x]


def remove_background_cells(
    mask: np.ndarray, points: np.ndarray, is_background: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray:
    """Return `mask` without the cells whose nearest reconstructed `points` are mostly background.

    This removes a similar object that stood behind the enrolled one. If most points inside the mask are background,
    the reconstruction is assumed to be wrong and `mask` is returned unchanged.
    """
    is_covered = is_inside_mask(mask, points, image_size)
    if is_covered.sum() < 4 * NEIGHBOR_COUNT or is_background[is_covered].mean() > 0.5:
        return mask
    cells = np.argwhere(mask)
    tree = KDTree(points[is_covered, :2] * MASK_SIZE / image_size)
    _, neighbors = tree.query(cells[:, ::-1] + 0.5, NEIGHBOR_COUNT)
    refined_mask = mask.copy()
    refined_mask[*cells.T] = is_background[is_covered][neighbors].mean(1) < 0.5
    return _select_central_region(refined_mask - 0.5)


def _compute_cell_centers(grid_size: int) -> np.ndarray:
    """Return the centers of `grid_size` equal cells that span [-1, 1]."""
    return (2 * np.arange(grid_size) + 1) / grid_size - 1


def _select_central_region(score_map: np.ndarray) -> np.ndarray:
    """Return a mask of the connected region of positive `score_map` with the largest center-weighted area.

    A neighboring object of the same material also has positive scores, but forms a separate region.
    """
    labels, region_count = ndimage.label(cv2.resize(score_map, (MASK_SIZE, MASK_SIZE)) > 0)
    if not region_count:
        return labels > 0
    coordinates = _compute_cell_centers(MASK_SIZE)
    center_weights = np.exp(-(coordinates**2 + coordinates[:, None] ** 2) / 0.3)
    weighted_areas = ndimage.sum(center_weights, labels, range(1, region_count + 1))
    return ndimage.binary_fill_holes(labels == 1 + np.argmax(weighted_areas))
