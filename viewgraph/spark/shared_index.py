"""A table of embeddings as a FAISS index on every executor.

The driver and each worker hold at most search.budget_mb of it at a time. A larger index is searched shard by shard.
"""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import batched, chain, islice

import numpy as np
import pandas as pd
from pyspark import Broadcast
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from viewgraph.core.settings import SearchSettings
from viewgraph.core.vectors import decode_float16
from viewgraph.search.index import DEFAULT_PROBE_COUNT, IndexPlan, VectorIndex, plan_index
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.tables import make_shuffle_order
from viewgraph.storage.ownership import SHARDS_LAYOUT, TABLE_LAYOUT, remove_own_files
from viewgraph.storage.paths import StoragePath

BATCH_ROW_COUNT = 50_000
EMBEDDING_COLUMNS = ["id", "digest", "vector"]
EMBEDDING_DDL = "id long, digest long, vector binary"
PARTIAL_RESULT_DDL = f"{EMBEDDING_DDL}, scores array<float>, ids array<long>"

# From a batch of n queries, their (n, k) best scores and the (n, k) ids of those neighbours, to output rows.
type ResultFunction = Callable[[pd.DataFrame, np.ndarray, np.ndarray], pd.DataFrame]


class SharedIndex:
    """An index of `embeddings`, which has about `row_count` rows of EMBEDDING_COLUMNS. It is built on first use."""

    def __init__(self, runner: TaskRunner, embeddings: DataFrame, row_count: int, settings: SearchSettings) -> None:
        self._runner = runner
        self._embeddings = embeddings
        self._row_count = row_count
        self._settings = settings

    @cached_property
    def plan(self) -> IndexPlan:
        first_row = self._embeddings.select("vector").head(1)[0]
        return plan_index(self._row_count, decode_float16([first_row.vector]).shape[1], self._settings)

    @cached_property
    def single_index(self) -> Broadcast[VectorIndex]:
        """An index of every embedding or, if they exceed the budget, of a uniform sample."""
        empty_index, rows = self._trained_index_and_rows
        return self._runner.broadcast_value(_fill_index(empty_index, islice(rows, self.plan.capacity)))

    def search(
        self,
        label: str,
        queries: DataFrame,
        query_count: int,
        k: int,
        make_result: ResultFunction,
        schema: str,
        output_directory: StoragePath,
        probe_count: int = DEFAULT_PROBE_COUNT,
    ) -> DataFrame:
        """Write and return `make_result` of the `k` nearest neighbours of each of `queries`, other than itself."""
        scratch_directory = output_directory.parent / "shards"
        last_index = self.plan.shard_count - 1
        shards = self._iterate_shards(scratch_directory) if last_index else [self.single_index]
        for index, shard in enumerate(shards):
            if index == last_index:
                search_batch = partial(_search_shard, shard, k, probe_count, make_result)
                queries = self._runner.map_batches(label, queries, query_count, search_batch, schema, output_directory)
            else:
                search_batch = partial(_search_shard, shard, k, probe_count, _make_partial_result)
                queries = self._runner.map_batches(
                    label, queries, query_count, search_batch, PARTIAL_RESULT_DDL, scratch_directory / str(index)
                )
                remove_own_files(scratch_directory / str(index - 1), TABLE_LAYOUT)
        remove_own_files(scratch_directory, SHARDS_LAYOUT)
        return queries

    @cached_property
    def _trained_index_and_rows(self) -> tuple[VectorIndex, Iterator[Row]]:
        """An empty index that is trained on the first rows, and an iterator over all the rows."""
        rows = _stream_rows(self._embeddings, self._row_count)
        sample = list(islice(rows, self.plan.training_point_count or 1))
        return VectorIndex(self.plan, decode_float16(row.vector for row in sample)), chain(sample, rows)

    def _iterate_shards(self, scratch_directory: StoragePath) -> Iterator[Broadcast[VectorIndex]]:
        """Yield each shard. They split the index by cell, so together they scan no more codes than one index."""
        shard_count = self.plan.shard_count
        empty_index = self._trained_index_and_rows[0]
        quantizer = self._runner.broadcast_value(empty_index)

        def assign_shards(rows: pd.DataFrame) -> pd.DataFrame:
            cells = quantizer.value.assign_cells(decode_float16(rows.vector))
            return rows[EMBEDDING_COLUMNS].assign(shard=cells % shard_count)

        schema = f"{EMBEDDING_DDL}, shard long"
        assigned = self._runner.map_batches(
            "shards", self._embeddings, self._row_count, assign_shards, schema, scratch_directory / "placed"
        )
        for index in range(shard_count):
            rows = _stream_rows(assigned.where(F.col("shard") == index), self._row_count // shard_count)
            shard = self._runner.spark.sparkContext.broadcast(_fill_index(empty_index, rows))
            yield shard
            shard.destroy()


def _fill_index(empty_index: VectorIndex, rows: Iterator[Row]) -> VectorIndex:
    index = copy.deepcopy(empty_index)
    for batch in batched(rows, BATCH_ROW_COUNT):
        index.add_vectors(decode_float16(row.vector for row in batch), np.array([row.id for row in batch]))
    return index


def _stream_rows(embeddings: DataFrame, row_count: int) -> Iterator[Row]:
    """Yield rows a partition at a time. Their order breaks ties, so it is random but the same for any partitioning."""
    order = make_shuffle_order(0)
    ordered = embeddings.repartitionByRange(1 + row_count // BATCH_ROW_COUNT, *order).sortWithinPartitions(*order)
    return ordered.select("id", "vector").toLocalIterator(prefetchPartitions=True)


def _search_shard(
    shard: Broadcast[VectorIndex], k: int, probe_count: int, make_result: ResultFunction, queries: pd.DataFrame
) -> pd.DataFrame:
    """Search one shard, and merge its neighbours with those that `queries` carry from earlier shards."""
    index = shard.value
    scores = np.zeros((len(queries), 0), np.float32)
    ids = np.zeros((len(queries), 0), np.int64)
    if len(index.ids):
        vectors = decode_float16(queries.vector)
        scores, positions = index.search(vectors, k, excluded_ids=queries.id.to_numpy(), probe_count=probe_count)
        ids = index.ids[positions]
    if "scores" in queries:
        scores = np.hstack([np.stack(queries.scores), scores])
        ids = np.hstack([np.stack(queries.ids), ids])
        best_columns = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        scores = np.take_along_axis(scores, best_columns, 1)
        ids = np.take_along_axis(ids, best_columns, 1)
    return make_result(queries, scores, ids)


def _make_partial_result(queries: pd.DataFrame, scores: np.ndarray, ids: np.ndarray) -> pd.DataFrame:
    return queries[EMBEDDING_COLUMNS].assign(scores=list(scores), ids=list(ids))
