"""Inner-product search over a collection's vectors, with an index type chosen by their count."""

import math
from dataclasses import dataclass

import faiss
import numpy as np

from viewgraph.core.settings import SearchSettings

DEFAULT_PROBE_COUNT = 32
TRAINING_POINTS_PER_CELL = 48
CODE_BYTES = {"Flat": 4, "SQfp16": 2, "SQ8": 1}  # per dimension, for each FAISS encoding
ID_BYTES = 24  # per vector
SHARD_IMBALANCE_RATIO = 1.1  # the size of the largest shard divided by the mean size


@dataclass(frozen=True)
class IndexPlan:
    encoding: str = "Flat"  # a key of CODE_BYTES
    cell_count: int = 0  # of the inverted file; 0 selects exact search
    shard_count: int = 1
    capacity: int = 0  # the number of vectors that fit in search.budget_mb

    @property
    def training_point_count(self) -> int:
        return min(self.cell_count * TRAINING_POINTS_PER_CELL, self.capacity)


def plan_index(vector_count: int, dimension_count: int, settings: SearchSettings) -> IndexPlan:
    """Return the first plan that `settings` allow: exact, an inverted file of 16-bit codes, of 8-bit codes, sharded."""
    budget_bytes = settings.budget_mb * 2**20
    capacities = {
        encoding: int(budget_bytes / (dimension_count * code_bytes + ID_BYTES))
        for encoding, code_bytes in CODE_BYTES.items()
    }
    if vector_count <= min(settings.exact_up_to, capacities["Flat"]):
        return IndexPlan(capacity=capacities["Flat"])
    encoding = "SQfp16" if vector_count <= capacities["SQfp16"] else "SQ8"
    capacity = max(capacities[encoding], TRAINING_POINTS_PER_CELL)
    cell_count = max(1, min(int(2 * vector_count**0.5), vector_count // TRAINING_POINTS_PER_CELL, capacity))
    shard_count = 1 if vector_count <= capacity else math.ceil(SHARD_IMBALANCE_RATIO * vector_count / capacity)
    return IndexPlan(encoding, cell_count, shard_count, capacity)


class VectorIndex:
    """A FAISS index of (n, d) float32 vectors with ids, which can be pickled and broadcast.

    A position is a vector's index in order of insertion, and `ids[position]` is its id. A shard holds all the vectors
    of some cells of an inverted file, and none of the other cells.
    """

    def __init__(self, plan: IndexPlan, training_vectors: np.ndarray) -> None:
        """Create an empty index. `training_vectors` is a random sample of the vectors that will be added."""
        self.ids = np.zeros(0, np.int64)
        factory_string = f"IVF{plan.cell_count},{plan.encoding}" if plan.cell_count else plan.encoding
        self._faiss_index = faiss.index_factory(training_vectors.shape[1], factory_string, faiss.METRIC_INNER_PRODUCT)
        if plan.cell_count:
            inverted_file = faiss.extract_index_ivf(self._faiss_index)
            inverted_file.by_residual = False  # the vectors are exact in float16, and their residuals are not
            inverted_file.cp.min_points_per_centroid = 1
            self._faiss_index.train(training_vectors)
            inverted_file.make_direct_map()

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, ids: np.ndarray) -> VectorIndex:
        """Return an exact index of `vectors`."""
        index = cls(IndexPlan(), vectors)
        index.add_vectors(vectors, ids)
        return index

    def add_vectors(self, vectors: np.ndarray, ids: np.ndarray) -> None:
        self._faiss_index.add(vectors)
        self.ids = np.concatenate([self.ids, ids])

    def __getstate__(self) -> tuple[np.ndarray, np.ndarray]:
        return self.ids, faiss.serialize_index(self._faiss_index)

    def __setstate__(self, state: tuple[np.ndarray, np.ndarray]) -> None:
        self.ids, index_bytes = state
        self._faiss_index = faiss.deserialize_index(index_bytes)

    def assign_cells(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (n,) index of each vector's cell in the inverted file."""
        return faiss.extract_index_ivf(self._faiss_index).quantizer.assign(vectors, 1)[:, 0]

    def search(
        self,
        queries: np.ndarray,
        k: int,
        excluded_ids: np.ndarray | None = None,
        probe_count: int = DEFAULT_PROBE_COUNT,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, k) highest inner products with (n, d) `queries`, and the positions of those vectors.

        `excluded_ids` has one id per query to omit from its results. `k` is limited to the size of the index. Where
        the `probe_count` probed cells hold too few vectors, the remaining results have a score of 0.
        """
        extra_count = 0 if excluded_ids is None else 1
        k = min(k, len(self.ids) - extra_count)
        is_exact = isinstance(self._faiss_index, faiss.IndexFlat)
        parameters = None if is_exact else faiss.SearchParametersIVF(nprobe=probe_count)
        scores, positions = self._faiss_index.search(queries, k + extra_count, params=parameters)
        is_missing = positions < 0
        scores[is_missing] = 0
        positions = np.where(is_missing, positions[:, :1].clip(0), positions)
        if excluded_ids is None:
            return scores, positions
        is_excluded = self.ids[positions] == excluded_ids[:, None]
        kept_ranks = np.argsort(is_excluded, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(scores * ~is_excluded, kept_ranks, 1), np.take_along_axis(positions, kept_ranks, 1)

    def find_nearest(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's highest inner product, and the id of that vector."""
        scores, positions = self.search(queries, 1)
        return scores[:, 0], self.ids[positions[:, 0]]

    def reconstruct_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return the decoded vectors at `positions`, with the shape (*positions.shape, d)."""
        return self._faiss_index.reconstruct_batch(positions.ravel()).reshape(*positions.shape, -1)
