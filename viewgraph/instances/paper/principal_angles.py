"""Kernel principal angles between sets of vectors (Wolf and Shashua), batched over pairs of sets."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.instances.sift import dequantize_descriptors

KERNEL_GAMMA = 1.0
MIN_EIGENVALUE_FRACTION = 1e-3  # of the largest; a direction with a smaller eigenvalue is dropped as noise
SAMPLES_PER_TRAJECTORY = 4
BATCH_SIZE = 2000  # trajectories


def compute_gaussian_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (..., n, m) kernel matrix of the unit vectors `first`, (..., n, d), and `second`, (..., m, d)."""
    return np.exp(2 * KERNEL_GAMMA * (first @ second.swapaxes(-1, -2) - 1))


def compute_basis(vectors: np.ndarray, rank: int) -> np.ndarray:
    """Return an orthonormal basis of the span of the (..., n, d) `vectors` in the kernel's feature space.

    The result is (..., n, rank): the coefficients of each basis vector on the n `vectors`.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gaussian_kernel(vectors, vectors))
    eigenvalues = eigenvalues[..., ::-1][..., :rank]
    eigenvectors = eigenvectors[..., ::-1][..., :rank]
    is_significant = eigenvalues > MIN_EIGENVALUE_FRACTION * eigenvalues[..., :1]
    return eigenvectors * (is_significant / np.sqrt(abs(eigenvalues) + 1e-9))[..., None, :]


def compute_cosines(
    first: np.ndarray, first_basis: np.ndarray, second: np.ndarray, second_basis: np.ndarray
) -> np.ndarray:
    """Return the cosines of the principal angles between two sets, largest first. Bases are from `compute_basis`."""
    cross_products = first_basis.swapaxes(-1, -2) @ compute_gaussian_kernel(first, second) @ second_basis
    return np.linalg.svd(cross_products, compute_uv=False)


@dataclass(frozen=True)
class TrajectorySets:
    """Trajectories, each represented by a set of its descriptors."""

    FILE_NAME: ClassVar[str] = "trajectories.safetensors"

    descriptors: np.ndarray = tensor_field("members")  # (n, 128) uint8
    # (trajectories, SAMPLES_PER_TRAJECTORY): rows of `descriptors`, evenly spaced along each trajectory
    sample_rows: np.ndarray = tensor_field("samples")

    @classmethod
    def from_descriptors(cls, descriptors: np.ndarray, track_ids: np.ndarray) -> TrajectorySets:
        """Group (n, 128) `descriptors` by their (n,) `track_ids`, which run from 0 with no gaps."""
        order = np.argsort(track_ids, kind="stable")
        lengths = np.bincount(track_ids)
        starts = np.cumsum(lengths) - lengths
        offsets = np.linspace(0, lengths - 1, SAMPLES_PER_TRAJECTORY, axis=1).round().astype(int)
        return cls(descriptors, order[starts[:, None] + offsets].astype(np.int32))

    def compute_subspaces(self, track_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, SAMPLES_PER_TRAJECTORY, 128) unit vectors of the (n,) `track_ids`, and their bases."""
        vectors = dequantize_descriptors(self.descriptors[self.sample_rows[track_ids]])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
        return vectors, compute_basis(vectors, SAMPLES_PER_TRAJECTORY)

    def compute_distances(self, other: TrajectorySets, candidate_ids: np.ndarray) -> np.ndarray:
        """Return the squared sine of the smallest principal angle between each trajectory and each of its candidates.

        `candidate_ids` and the result are (trajectories, k). The ids refer to the trajectories of `other`.
        """
        distances = np.zeros(candidate_ids.shape, np.float32)
        for start in range(0, len(candidate_ids), BATCH_SIZE):
            track_ids = np.arange(start, min(start + BATCH_SIZE, len(candidate_ids)))
            vectors, bases = self.compute_subspaces(track_ids)
            unique_ids, inverse = np.unique(candidate_ids[track_ids], return_inverse=True)
            other_vectors, other_bases = other.compute_subspaces(unique_ids)
            cosines = compute_cosines(vectors[:, None], bases[:, None], other_vectors[inverse], other_bases[inverse])
            distances[track_ids] = 1 - cosines[..., 0] ** 2
        return distances
