"""Euclidean nearest-neighbor search among millions of local descriptors."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import faiss
import numpy as np

from viewgraph.core.stored_names import tensor_field

MAX_EXACT_ROW_COUNT = 4000
BATCH_ROW_COUNT = 200_000
PROBE_COUNT = 10
TRAINING_POINTS_PER_CELL = 64
KMEANS_ITERATION_COUNT = 6
CANDIDATES_PER_NEIGHBOR = 2
MAX_SQUARED_DISTANCE = 2**20


@dataclass(frozen=True)
class DescriptorIndex:
    """A FAISS index, held in serialized form so that it can be stored and broadcast."""

    FILE_NAME: ClassVar[str] = "descriptorindex.safetensors"

    index_bytes: np.ndarray = tensor_field("index_bytes")

    @staticmethod
    def build_index_bytes(descriptors: np.ndarray) -> np.ndarray:
        """Return the serialized index of (n, 128) uint8 `descriptors`. It is exact up to MAX_EXACT_ROW_COUNT rows."""
        if len(descriptors) <= MAX_EXACT_ROW_COUNT:
            index = faiss.IndexFlatL2(descriptors.shape[1])
        else:
            index = _train_approximate_index(descriptors)
        for start in range(0, len(descriptors), BATCH_ROW_COUNT):
            index.add(descriptors[start : start + BATCH_ROW_COUNT].astype(np.float32))
        return faiss.serialize_index(index)

    @classmethod
    def from_descriptors(cls, descriptors: np.ndarray) -> DescriptorIndex:
        return DescriptorIndex(cls.build_index_bytes(descriptors))

    @cached_property
    def _faiss_index(self) -> faiss.Index:
        # The index refers to the descriptors inside `index_bytes`, and does not copy them.
        return faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(self.index_bytes), len(self.index_bytes)))

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "_faiss_index"}

    def search(self, descriptors: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, k) squared distances and row indices of the nearest neighbors of (n, 128) `descriptors`.

        Distances are clipped to [1, MAX_SQUARED_DISTANCE]. Where fewer than `k` are found, the last one is repeated.
        """
        distances, row_indices = self._faiss_index.search(descriptors.astype(np.float32), k)
        found_counts = (row_indices >= 0).sum(1, keepdims=True)
        ranks = np.minimum(np.arange(k), found_counts - 1)
        distances = np.take_along_axis(distances, ranks, 1).clip(1, MAX_SQUARED_DISTANCE)
        return distances, np.take_along_axis(row_indices, ranks, 1).clip(0)


def _train_approximate_index(descriptors: np.ndarray) -> faiss.Index:
    """Return an empty index whose inverted file of 4-bit codes finds candidates, which full descriptors rank."""
    cell_count = int(len(descriptors) ** 0.5)
    index = faiss.index_factory(descriptors.shape[1], f"PCAR64,IVF{cell_count},PQ32x4fs,Refine(SQ8_direct)")
    index.k_factor = CANDIDATES_PER_NEIGHBOR
    inverted_file = faiss.extract_index_ivf(index)
    inverted_file.cp.niter = KMEANS_ITERATION_COUNT
    inverted_file.nprobe = PROBE_COUNT
    sampling_stride = max(1, cell_count // TRAINING_POINTS_PER_CELL)
    index.train(descriptors[::sampling_stride].astype(np.float32))
    return index
