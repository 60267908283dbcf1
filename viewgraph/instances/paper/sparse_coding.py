"""Sparse coding of descriptors over a learned dictionary (Yang et al., 2009)."""

import numpy as np
from scipy import sparse

from viewgraph.core.vectors import l2_normalize

L1_WEIGHT = 0.15  # relative to the squared error
ACTIVE_ATOM_COUNT = 12  # a code uses only the atoms most similar to its vector; its other entries stay 0
SWEEP_COUNT = 12  # passes of coordinate descent over the active atoms
BATCH_SIZE = 5000
RIDGE_WEIGHT = 0.01  # pulls each atom towards its previous value, so an unused atom stays defined


def compute_sparse_codes(vectors: np.ndarray, atoms: np.ndarray) -> sparse.csr_array:
    """Return (n, k) codes that minimize |vector - code @ atoms|² + L1_WEIGHT |code|₁.

    `vectors` is (n, d), and `atoms` is (k, d) with unit rows.
    """
    gram = atoms @ atoms.T
    active_count = min(ACTIVE_ATOM_COUNT, len(atoms))
    atom_ids = np.zeros((len(vectors), active_count), int)
    coefficients = np.zeros((len(vectors), active_count), np.float32)
    for start in range(0, len(vectors), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        correlations = vectors[batch] @ atoms.T
        active_ids = np.argpartition(correlations, -active_count, 1)[:, -active_count:]
        active_correlations = np.take_along_axis(correlations, active_ids, 1).T
        active_gram = gram[active_ids.T[:, None], active_ids.T]
        atom_ids[batch] = active_ids
        coefficients[batch] = _solve_lasso(active_correlations, active_gram).T
    row_offsets = active_count * np.arange(len(vectors) + 1)
    return sparse.csr_array((coefficients.ravel(), atom_ids.ravel(), row_offsets), (len(vectors), len(atoms)))


def learn_dictionary(vectors: np.ndarray, initial_atoms: np.ndarray, iteration_count: int = 4) -> np.ndarray:
    """Return (k, d) unit atoms for the (n, d) `vectors`, by alternating sparse coding and least squares."""
    atoms = l2_normalize(initial_atoms)
    for _ in range(iteration_count):
        codes = compute_sparse_codes(vectors, atoms)
        code_gram = (codes.T @ codes).toarray() + RIDGE_WEIGHT * np.eye(len(atoms))
        atoms = l2_normalize(np.linalg.solve(code_gram, codes.T @ vectors + RIDGE_WEIGHT * atoms)).astype(np.float32)
    return atoms


def _solve_lasso(correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Return the (k, n) coefficients of n lasso problems, by coordinate descent.

    `correlations` is (k, n): each vector's inner products with its k atoms. `gram` is (k, k, n): those among the atoms.
    """
    residual_correlations = correlations.copy()
    coefficients = np.zeros_like(residual_correlations)
    for _ in range(SWEEP_COUNT):
        for atom in range(len(coefficients)):
            unpenalized = residual_correlations[atom] + coefficients[atom]
            soft_thresholded = unpenalized - unpenalized.clip(-L1_WEIGHT / 2, L1_WEIGHT / 2)
            step = soft_thresholded - coefficients[atom]
            residual_correlations -= gram[atom] * step
            coefficients[atom] += step
    return coefficients
