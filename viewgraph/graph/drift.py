"""Drift: how much a collection differs from the one that its model was fitted to."""

from typing import Any

OUTLYING_FRACTION = 0.05  # of the images at the fit: those farthest from every node
NOVELTY_WEIGHT = 5  # 5% more outlying images count as much as a turnover of 25%


def measure_drift(
    baseline: dict[str, Any], image_count: int, retained_count: int, node_count: int, outlying_fraction: float
) -> dict[str, float]:
    """Return three measures of drift from the counts in `baseline`. Each is a fraction, and is 0 right after a fit.

    `retained_count` of the current `image_count` images were present at the fit. `outlying_fraction` of the current
    images are as far from every node as the farthest OUTLYING_FRACTION were at the fit.
    """
    drift = {
        "turnover": (image_count + baseline["photos"] - 2 * retained_count) / baseline["photos"],
        "nodes_lost": 1 - node_count / baseline["nodes"],
        "novelty": NOVELTY_WEIGHT * max(0.0, outlying_fraction - OUTLYING_FRACTION),
    }
    return {name: round(fraction, 4) for name, fraction in drift.items()}
