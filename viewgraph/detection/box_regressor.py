"""A linear probe on DINOv2 patch tokens that predicts OWL-ViT's box at a quarter of its cost.

It abstains on images that are unlike the calibration sample.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from viewgraph.core.tensors import Array, apply_affine, convert_like, to_numpy
from viewgraph.core.vectors import append_bias, fit_ridge, l2_normalize

FOREGROUND_THRESHOLD = 0.45
SEARCH_GRID_SIZE = 36
ROW_RANGES = np.triu_indices(SEARCH_GRID_SIZE + 1, 1)  # every top and bottom of a box
SUBSPACE_DIMENSION_COUNT = 32
# The mean foreground score of a box's patches must reach this value, and this fraction of the median box's score.
MIN_FOREGROUND_SCORE = 0.66
MIN_FRACTION_OF_MEDIAN_SCORE = 0.9
# Relative to the median box. Without this test, a probe fitted only to tight crops takes any background for foreground.
MIN_SUBSPACE_ENERGY = 0.75


@dataclass(frozen=True)
class PatchBoxRegressor:
    foreground_weights: np.ndarray  # (385,) from a patch token to the fraction of the patch inside the box
    # (384, SUBSPACE_DIMENSION_COUNT) principal axes of foreground tokens, scaled to give the median box an energy of 1
    foreground_subspace: np.ndarray
    min_foreground_score: np.ndarray  # ()

    def predict_boxes(self, tokens: Array) -> np.ndarray:
        """Return (n, 4) boxes for the images' (n, 1 + patches, 384) `tokens`. An unreliable box is NaN."""
        patch_tokens = l2_normalize(tokens[:, 1:])
        grid_size = round(np.sqrt(patch_tokens.shape[1]))
        scores = _compute_foreground_scores(patch_tokens, self.foreground_weights)
        energies = _compute_subspace_energies(patch_tokens, self.foreground_subspace)
        score_maps = (cv2.resize(row.reshape(grid_size, -1), (SEARCH_GRID_SIZE, SEARCH_GRID_SIZE)) for row in scores)
        boxes = np.stack([_find_max_sum_box(score_map - FOREGROUND_THRESHOLD) for score_map in score_maps])
        coverage = _compute_patch_coverage(boxes, grid_size)
        is_foreground = _compute_box_means(scores, coverage) >= self.min_foreground_score
        is_typical = _compute_box_means(energies, coverage) >= MIN_SUBSPACE_ENERGY
        return np.where((is_foreground & is_typical)[:, None], boxes, np.nan)


def fit_box_regressor(tokens: np.ndarray, boxes: np.ndarray) -> PatchBoxRegressor:
    """Fit a regressor from (n, 1 + patches, 384) `tokens` to (n, 4) `boxes`."""
    patch_tokens = l2_normalize(tokens[:, 1:])
    coverage = _compute_patch_coverage(boxes, round(np.sqrt(patch_tokens.shape[1])))
    flat_tokens = patch_tokens.reshape(coverage.size, -1)

    _, eigenvectors = np.linalg.eigh(flat_tokens.T * coverage.ravel() @ flat_tokens)
    subspace = eigenvectors[:, -SUBSPACE_DIMENSION_COUNT:]
    median_energy = np.median(_compute_box_means(_compute_subspace_energies(patch_tokens, subspace), coverage))

    weights = fit_ridge(append_bias(flat_tokens), coverage.ravel(), 3)
    median_score = np.median(_compute_box_means(_compute_foreground_scores(patch_tokens, weights), coverage))
    return PatchBoxRegressor(
        foreground_weights=weights,
        foreground_subspace=subspace / np.sqrt(median_energy),
        min_foreground_score=np.array(max(MIN_FOREGROUND_SCORE, MIN_FRACTION_OF_MEDIAN_SCORE * median_score)),
    )


def _compute_foreground_scores(patch_tokens: Array, weights: np.ndarray) -> np.ndarray:
    return to_numpy(apply_affine(patch_tokens, weights)).clip(0, 1)


def _compute_subspace_energies(patch_tokens: Array, subspace: np.ndarray) -> np.ndarray:
    return to_numpy(((patch_tokens @ convert_like(subspace.astype(np.float32), patch_tokens)) ** 2).sum(-1))


def _compute_box_means(patch_values: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Return each image's mean of (n, patches) `patch_values`, weighted by its box's `coverage`."""
    return np.average(patch_values, axis=1, weights=coverage + 1e-9)


def _compute_patch_coverage(boxes: np.ndarray, grid_size: int) -> np.ndarray:
    """Return (n, grid_size²): the fraction of each patch that each of the (n, 4) `boxes` covers."""
    cell_starts = np.arange(grid_size)[:, None, None]
    overlap_starts = np.maximum(cell_starts, boxes[:, :2] * grid_size)
    overlap_ends = np.minimum(cell_starts + 1, boxes[:, 2:] * grid_size)
    overlaps = np.clip(overlap_ends - overlap_starts, 0, 1)  # (grid_size, n, 2) along x and y
    return np.einsum("yn,xn->nyx", overlaps[..., 1], overlaps[..., 0]).reshape(len(boxes), -1)


def _find_max_sum_box(scores: np.ndarray) -> np.ndarray:
    """Return the box with the greatest sum in a map of `scores` on the search grid, or NaN if none is positive."""
    if scores.max() <= 0:
        return np.full(4, np.nan)
    tops, bottoms = ROW_RANGES
    integral = cv2.integral(scores.T.astype(np.float32), sdepth=cv2.CV_32F)
    prefix_sums = integral.take(bottoms, 1) - integral.take(tops, 1)  # [x, range]: those rows' sum to the left of x
    max_sums = prefix_sums - np.minimum.accumulate(prefix_sums)
    right, row_range = np.unravel_index(max_sums.argmax(), max_sums.shape)
    left = prefix_sums[:right, row_range].argmin()
    return np.array([left, tops[row_range], right, bottoms[row_range]]) / SEARCH_GRID_SIZE
