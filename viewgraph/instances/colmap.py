"""pycolmap, which has no wheel for Linux on ARM. Only point clouds and the method `3d-3d` need it."""

import importlib.util
from functools import cache

import numpy as np

from viewgraph.core.errors import UserError


@cache
def has_pycolmap() -> bool:
    return importlib.util.find_spec("pycolmap") is not None


def require_pycolmap() -> None:
    if not has_pycolmap():
        raise UserError("The method 3d-3d needs pycolmap, which is not installed. The method auto works without it.")


def estimate_similarity_transform(
    sources: np.ndarray, targets: np.ndarray, max_error: float, iteration_count: int
) -> np.ndarray | None:
    """Return the (3, 4) similarity transform that RANSAC finds from (n, 3) `sources` to `targets`, or None."""
    import pycolmap  # slow to import

    options = pycolmap.RANSACOptions(
        max_error=max_error, max_num_trials=iteration_count, min_num_trials=30, random_seed=0
    )
    estimate = pycolmap.estimate_sim3d_robust(sources, targets, options)
    return estimate["tgt_from_src"].matrix() if estimate else None
