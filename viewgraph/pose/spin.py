"""Spins: sequences of similar images that cover a full rotation in equal azimuth steps."""

import cv2
import numpy as np

from viewgraph.core.angles import subtract_angles
from viewgraph.core.vectors import l2_normalize

STEP_DEGREES = 20
TARGET_AZIMUTHS = np.arange(0, 360, STEP_DEGREES)
MAX_OFFSET_DEGREES = 8  # between an image's azimuth and its step's target
OFFSET_COST_WEIGHT = 0.15
MIN_FILLED_FRACTION = 0.75  # of a spin's steps
MAX_SPIN_COUNT = 6
MAX_SEED_COUNT = 150
REFINEMENT_ITERATION_COUNT = 3


def compute_appearance_descriptors(
    crops: list[np.ndarray], cls_embeddings: np.ndarray, azimuths: np.ndarray
) -> np.ndarray:
    """Return a unit vector for each crop, from its colours and its class token, with the azimuth regressed out."""
    histograms = l2_normalize(np.array([_compute_color_histogram(crop) for crop in crops]))
    phases = np.radians(azimuths)[:, None] * np.arange(3)
    harmonics = np.hstack([np.cos(phases), np.sin(phases[:, 1:])])
    residuals = [block - harmonics @ np.linalg.lstsq(harmonics, block)[0] for block in (histograms, cls_embeddings)]
    return l2_normalize(np.hstack([l2_normalize(residual) for residual in residuals]))


def _compute_color_histogram(crop: np.ndarray) -> np.ndarray:
    """Return the square root of the CIELAB histogram of the central three fifths of an RGB `crop`."""
    height, width = crop.shape[:2]
    center = crop[height // 5 : height - height // 5, width // 5 : width - width // 5]
    lab_image = cv2.cvtColor(center, cv2.COLOR_RGB2LAB)
    return cv2.calcHist([lab_image], [0, 1, 2], None, [5, 9, 9], [0, 256, 38, 218, 38, 218]).ravel() ** 0.5


def find_spins(azimuths: np.ndarray, confidences: np.ndarray, descriptors: np.ndarray) -> list[list[int]]:
    """Return disjoint spins, each as row indices in order of azimuth, from (n, d) appearance `descriptors`.

    A spin may omit steps, but never two consecutive ones.
    """
    offsets = np.abs(subtract_angles(azimuths, TARGET_AZIMUTHS[:, None]))
    # (steps, n): the cost of each image at each step, regardless of its appearance
    costs = OFFSET_COST_WEIGHT * (offsets / MAX_OFFSET_DEGREES) ** 2 + (1 - confidences / confidences.max())
    costs = np.where(offsets <= MAX_OFFSET_DEGREES, costs, np.inf)
    spins: list[list[int]] = []
    while len(spins) < MAX_SPIN_COUNT:
        is_filled = np.isfinite(costs).any(1)
        has_consecutive_gaps = (~is_filled & np.roll(~is_filled, 1)).any()
        if has_consecutive_gaps or is_filled.mean() < MIN_FILLED_FRACTION:
            break
        available_rows = np.flatnonzero(np.isfinite(costs).any(0))
        seed_rows = available_rows[:: 1 + len(available_rows) // MAX_SEED_COUNT]
        candidates = [_select_similar_images(costs[is_filled], descriptors, descriptors[row]) for row in seed_rows]
        _, spin_rows = min(candidates, key=lambda candidate: candidate[0])
        spins.append(spin_rows.tolist())
        costs[:, spin_rows] = np.inf
    return spins


def _select_similar_images(
    costs: np.ndarray, descriptors: np.ndarray, centroid: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the total cost and the row for each step that best trades (steps, n) `costs` against similarity.

    Similarity is measured to `centroid`, which each iteration moves to the mean of the selected rows.
    """
    for _ in range(REFINEMENT_ITERATION_COUNT):
        total_costs = costs - descriptors @ centroid
        selected_rows = total_costs.argmin(1)
        centroid = l2_normalize(descriptors[selected_rows].mean(0))
    return float(total_costs.min(1).sum()), selected_rows
