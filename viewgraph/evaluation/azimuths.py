"""Accuracy of predicted azimuths. Predictions are never aligned to the labels."""

from typing import Any

import numpy as np
import pandas as pd

from viewgraph.core.angles import TOLERANCE_DEGREES, compute_sector_index, subtract_angles

CONFIDENCE_THRESHOLDS = [0.5, 0.7, 0.9, 0.95]
MOST_CONFIDENT_FRACTIONS = [0.5, 0.8]


def compute_azimuth_metrics(images: pd.DataFrame, true_azimuths: dict[str, float]) -> dict[str, Any]:
    """Return the accuracy and median error of the labelled `images`, overall and by confidence.

    `images` has the columns `source`, `azimuth` and `confidence`, and `true_azimuths` maps sources to degrees.
    A labelled image without an azimuth, such as one that was wrongly excluded, has an error of 180°.
    """
    rows = images.assign(true_azimuth=images.source.map(true_azimuths)).dropna(subset="true_azimuth")
    rows = rows.assign(error=subtract_angles(rows.azimuth, rows.true_azimuth).abs().fillna(180))
    rows = rows.assign(is_correct=rows.error <= TOLERANCE_DEGREES)
    rows = rows.sort_values(["confidence", "source"], ascending=False)
    sector_accuracies = rows.is_correct.groupby(compute_sector_index(rows.true_azimuth)).mean()
    return {
        **_compute_accuracy(rows),
        "balanced_within_30": float(sector_accuracies.mean()),
        "median_error": float(rows.error.median()),
        "without_azimuth": int(rows.azimuth.isna().sum()),
        "by_confidence": [
            {"above": threshold, **_compute_accuracy(rows[rows.confidence > threshold])}
            for threshold in CONFIDENCE_THRESHOLDS
        ],
        "most_confident": [
            {"share": fraction, **_compute_accuracy(rows.head(int(np.ceil(fraction * len(rows)))))}
            for fraction in MOST_CONFIDENT_FRACTIONS
        ],
    }


def _compute_accuracy(rows: pd.DataFrame) -> dict[str, Any]:
    return {"photos": len(rows), "within_30": float(rows.is_correct.mean()) if len(rows) else None}
