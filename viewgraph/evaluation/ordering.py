"""The paper's equation 7: the fraction of adjacent images on a path that are in the correct azimuth order."""

import math
from typing import Any

import numpy as np
import pandas as pd

from viewgraph.core.angles import subtract_angles
from viewgraph.storage.model import Model

CONFIDENCE_LEVEL = math.erf(1.96 / math.sqrt(2))  # 95%, with the conventional z of 1.96


def compute_wilson_interval(success_count: int, trial_count: int) -> list[float]:
    """Return the bounds of the 95% confidence interval of a proportion, assuming independent trials."""
    from scipy.stats import binomtest  # takes half a second to import

    interval = binomtest(success_count, trial_count).proportion_ci(CONFIDENCE_LEVEL, method="wilson")
    return [float(interval.low), float(interval.high)]


def compute_model_ordering(model: Model, true_azimuths: dict[str, float]) -> dict[str, dict[str, Any]]:
    """Return `compute_ordering_metrics` for each path method of `model`, which must have a graph."""
    steps = model.table("paths").to_pandas()
    node_count = model.manifest["counts"]["nodes"]
    methods = ["tree", "greedy", "spin"] if model.has_angles else ["tree", "greedy"]
    return {
        method: compute_ordering_metrics(steps[steps.method == method], true_azimuths, node_count) for method in methods
    }


def compute_ordering_metrics(steps: pd.DataFrame, true_azimuths: dict[str, float], node_count: int) -> dict[str, Any]:
    """Return the ordering accuracy and path statistics of `steps`, one method's rows of the table `paths`.

    `true_azimuths` maps sources to degrees. A pair with equal labels or a missing label is not counted.
    """
    steps = steps.sort_values(["path", "position"])
    azimuths = steps.source.map(true_azimuths).astype(float)
    previous_azimuths = azimuths.groupby(steps.path).shift()
    # Positive where the true azimuth changes in the direction that the path claims.
    step_degrees = subtract_angles(azimuths, previous_azimuths) * np.where(steps.turn == "left", 1, -1)
    step_degrees = step_degrees[step_degrees.abs() > 1e-9]
    is_correct = step_degrees > 0
    pair_count = len(step_degrees)
    path_lengths = steps.groupby("path").size()
    path_count = len(path_lengths)
    return {
        "accuracy": float(is_correct.mean()) if pair_count else None,
        "interval": compute_wilson_interval(int(is_correct.sum()), pair_count) if pair_count else None,
        "pairs": pair_count,
        "median_step": float(step_degrees.abs().median()) if pair_count else None,
        "paths": path_count,
        "shortest": int(path_lengths.min()) if path_count else None,
        "median_length": float(path_lengths.median()) if path_count else None,
        "longest": int(path_lengths.max()) if path_count else None,
        "node_coverage": steps.node.nunique() / node_count,
    }
