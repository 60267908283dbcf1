"""The few operations that differ between NumPy arrays and torch tensors.

Code between the networks is written once for both, so that large arrays stay on a GPU and a CPU needs no torch.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

type Array = Any  # a NumPy array, or a torch tensor on any device


def get_array_module(array: Array) -> ModuleType:
    """Return `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def convert_like(values: np.ndarray, reference: Array) -> Array:
    """Return `values` as an operand of `reference`: unchanged for NumPy, and otherwise on its device.

    A tensor of floats gets the dtype of `reference`.
    """
    if isinstance(reference, np.ndarray):
        return values
    dtype = reference.dtype if values.dtype.kind == "f" else None
    return get_array_module(reference).tensor(values, dtype=dtype, device=reference.device)


def take_columns(matrix: Array, indices: np.ndarray) -> Array:
    """Return `matrix[:, indices]` in row-major order, so that a sum's rounding does not depend on the row count."""
    return matrix.take(indices, 1) if isinstance(matrix, np.ndarray) else matrix[:, convert_like(indices, matrix)]


def compute_sigmoid(logits: Array) -> Array:
    return (1 + get_array_module(logits).tanh(logits / 2)) / 2  # unlike the exponential form, this cannot overflow


def apply_affine(inputs: Array, weights: np.ndarray) -> Array:
    """Return (..., d) `inputs` times (d + 1, ...) `weights`, whose last row is the bias."""
    weights = convert_like(weights, inputs)
    return inputs @ weights[:-1] + weights[-1]
