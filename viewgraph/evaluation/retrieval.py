"""The paper's figure 1: how often an image's nearest neighbors have its category and azimuth bin."""

from typing import Any

import numpy as np

from viewgraph.core.errors import UserError
from viewgraph.search.index import VectorIndex

NEIGHBOR_COUNT = 20
AZIMUTH_BIN_COUNTS = [1, 4, 8, 16, 24]


def compute_retrieval_metrics(
    labels: np.ndarray, vectors_by_kind: dict[str, np.ndarray], category_count: int
) -> dict[str, Any]:
    """Return the dict that `compare-features --json` prints.

    `labels` is (n, 2): category index, and azimuth in degrees. Each feature kind's vectors are those of the n labelled
    images, followed by those of the background images.
    """
    query_count = len(labels)
    if query_count <= NEIGHBOR_COUNT:
        raise UserError(
            f"A comparison needs more than {NEIGHBOR_COUNT} readable labelled photos, and the sets have {query_count}."
        )
    image_count = len(next(iter(vectors_by_kind.values())))
    background_count = image_count - query_count
    return {
        "top": NEIGHBOR_COUNT,
        "bins": AZIMUTH_BIN_COUNTS,
        "photos": query_count,
        "categories": category_count,
        "background": background_count,
        "alone": _compute_precisions(labels, vectors_by_kind, query_count),
        "with_background": _compute_precisions(labels, vectors_by_kind, image_count) if background_count else {},
    }


def compute_retrieval_precision(labels: np.ndarray, neighbor_indices: np.ndarray) -> list[float]:
    """Return, for each of AZIMUTH_BIN_COUNTS, the fraction of the (n, k) `neighbor_indices` in their query's class.

    `labels` is (n, 2): category index, and azimuth in degrees. An index of n or more is a background image.
    """
    precisions = []
    for bin_count in AZIMUTH_BIN_COUNTS:
        query_classes = _assign_classes(labels, bin_count)
        neighbor_classes = np.append(query_classes, -1)[neighbor_indices.clip(max=len(labels))]
        precisions.append(round(float((neighbor_classes == query_classes[:, None]).mean()), 4))
    return precisions


def _compute_precisions(
    labels: np.ndarray, vectors_by_kind: dict[str, np.ndarray], searched_count: int
) -> dict[str, list[float]]:
    """Return the precisions of each feature kind, and of chance, in a search of the first `searched_count` images."""
    precisions = {}
    query_ids = np.arange(len(labels))
    for kind, vectors in vectors_by_kind.items():
        index = VectorIndex.from_vectors(vectors[:searched_count], np.arange(searched_count))
        _, neighbor_indices = index.search(vectors[: len(labels)], NEIGHBOR_COUNT, excluded_ids=query_ids)
        precisions[kind] = compute_retrieval_precision(labels, neighbor_indices)
    return precisions | {"chance": _compute_chance_precision(labels, searched_count)}


def _compute_chance_precision(labels: np.ndarray, searched_count: int) -> list[float]:
    """Return the expected precision of random neighbors among `searched_count` images, for each bin count."""
    precisions = []
    for bin_count in AZIMUTH_BIN_COUNTS:
        class_sizes = np.bincount(_assign_classes(labels, bin_count))
        precisions.append(round(float(class_sizes @ (class_sizes - 1) / len(labels) / (searched_count - 1)), 4))
    return precisions


def _assign_classes(labels: np.ndarray, bin_count: int) -> np.ndarray:
    """Return (n,) class ids, one for each combination of category and azimuth bin. Bin 0 is centered on the front."""
    categories, azimuths = labels.T
    bin_indices = np.floor(azimuths * bin_count / 360 + 0.5) % bin_count
    return (categories * bin_count + bin_indices).astype(int)
