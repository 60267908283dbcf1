"""Normalize, encode, sketch and project feature vectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.core.tensors import Array, convert_like, get_array_module, take_columns

SKETCH_DIMENSION_COUNT = 4096
QUANTIZATION_SCALE = 2**11


def l2_normalize(vectors: Array) -> Array:
    """Return `vectors` (..., d) scaled to unit length. A zero vector stays zero."""
    return vectors / get_array_module(vectors).linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def quantize_to_grid(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` (..., d) normalized and rounded to multiples of 1 / QUANTIZATION_SCALE, as float32.

    Their inner products are exact in float32, so no score depends on the order of summation or on the batching.
    """
    return (np.round(l2_normalize(vectors) * QUANTIZATION_SCALE) / QUANTIZATION_SCALE).astype(np.float32)


def append_bias(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` (..., d) with a last component of 1, as (..., d + 1)."""
    return np.concatenate([vectors, np.ones_like(vectors[..., :1])], -1)


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Return the (d, ...) weights of the ridge regression from `inputs` (n, d) to `targets` (n, ...)."""
    inputs = inputs.astype(np.float64)
    return np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ targets)


def encode_float16(vectors: np.ndarray) -> list[bytes]:
    """Return each row of `vectors` (n, ...) as little-endian float16 bytes, for a binary column."""
    return [row.tobytes() for row in vectors.astype("<f2")]


def decode_float16(encoded_rows: Iterable[bytes]) -> np.ndarray:
    """Return the (n, d) float32 array of the `encoded_rows` that `encode_float16` made."""
    encoded_rows = list(encoded_rows)
    return np.frombuffer(b"".join(encoded_rows), "<f2").reshape(len(encoded_rows), -1).astype(np.float32)


@cache
def _build_sketch_hashes(input_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input indices and the signs that each sketch component sums, both (k, SKETCH_DIMENSION_COUNT).

    The sign is 0 for the slots that pad `input_size` to a multiple of SKETCH_DIMENSION_COUNT.
    """
    # Stored features rely on the stream of RandomState, which is the same in every NumPy version.
    random_state = np.random.RandomState(input_size)
    slot_count = -(-input_size // SKETCH_DIMENSION_COUNT) * SKETCH_DIMENSION_COUNT
    slots = random_state.permutation(slot_count).reshape(-1, SKETCH_DIMENSION_COUNT)
    signs = random_state.choice([-1, 1], slots.shape) * (slots < input_size)
    return slots % input_size, signs.astype(np.float32)


def compute_count_sketch(feature_maps: Array) -> Array:
    """Return (n, 4096) unit vectors whose inner products approximate the cosines between `feature_maps` (n, ...).

    The sketch does not depend on the collection, so stored features stay valid when images are added or removed.
    """
    flat_maps = feature_maps.reshape(len(feature_maps), -1)
    indices, signs = _build_sketch_hashes(flat_maps.shape[1])
    return l2_normalize((take_columns(flat_maps, indices) * convert_like(signs, flat_maps)).sum(1))


@dataclass(frozen=True)
class PCA:
    """A projection onto principal axes, in order of decreasing variance. With no axes it is the identity."""

    FILE_NAME: ClassVar[str] = "projection.safetensors"

    mean: np.ndarray = tensor_field("mean")  # (d,)
    axes: np.ndarray = tensor_field("axes")  # (d, k)

    @classmethod
    def fit(cls, sample: np.ndarray, dimension_count: int) -> PCA:
        """Fit `min(dimension_count, n - 1)` axes to `sample` (n, d), from its (n, n) Gram matrix."""
        import scipy.linalg  # deferred: it is slow to import

        sample_count = len(sample)
        axis_count = min(dimension_count, sample_count - 1)
        mean = sample.mean(0, dtype=np.float64)
        if axis_count == 0:
            return cls(mean, np.zeros((len(mean), 0)))
        centred = sample - mean
        index_range = (sample_count - axis_count, sample_count - 1)
        eigenvalues, eigenvectors = scipy.linalg.eigh(centred @ centred.T, subset_by_index=index_range)
        axes = centred.T @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-9)))
        return cls(mean, np.ascontiguousarray(axes[:, ::-1]))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Project `vectors` (n, d) to (n, k)."""
        return (vectors - self.mean) @ self.axes if self.axes.size else vectors
