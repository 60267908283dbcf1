"""The stages from the images' embeddings to the nodes, and to each image's nearest node.

A table of nodes has (id, vector, node), sorted by `node`. Its metadata `next` is the lowest number never used.
"""

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from viewgraph.core.stored_names import StageName
from viewgraph.graph.drift import OUTLYING_FRACTION
from viewgraph.graph.nodes import MATCH_COUNT, NodeSelection
from viewgraph.inference.embedding import build_node_index, find_nearest_nodes
from viewgraph.spark.shared_index import SharedIndex
from viewgraph.spark.stage import StageContext, StageResult, declare_stage
from viewgraph.spark.tables import collect_by_ids, collect_shuffled, make_shuffle_order, semi_join_ids


@declare_stage(StageName.DENSITY)
def compute_density(
    embeddings: DataFrame, embedding_count: int, index: SharedIndex, *, context: StageContext
) -> DataFrame:
    """Return (id, digest, density), where density is the sum of an image's MATCH_COUNT best similarities."""
    schema = "id long, digest long, density double"
    return index.search(
        context.label, embeddings, embedding_count, MATCH_COUNT, _sum_similarities, schema, context.table_directory
    )


@declare_stage(StageName.NODES)
def select_nodes(embeddings: DataFrame, density: DataFrame, selection: NodeSelection, seed: int) -> StageResult:
    """Draw the nodes at random from the dense images."""
    drawn = _select_pool(density, selection).orderBy(*make_shuffle_order(seed)).limit(selection.node_count)
    return _make_result(_number_nodes(embeddings, drawn, selection.node_count, 0, seed), 0)


@declare_stage(StageName.NODES)
def select_remaining_nodes(embeddings: DataFrame, previous_nodes: pd.DataFrame, next_node: int) -> StageResult:
    """Keep those of `previous_nodes` that are still in `embeddings`, under their numbers."""
    return _make_result(_collect_remaining_nodes(embeddings, previous_nodes), next_node)


@declare_stage(StageName.NODES)
def extend_nodes(
    image_index: DataFrame,
    embeddings: DataFrame,
    density: DataFrame,
    previous_nodes: pd.DataFrame,
    next_node: int,
    selection: NodeSelection,
    new_fraction: float,
    seed: int,
) -> StageResult:
    """Keep the remaining `previous_nodes` and add more, preferring images that came after the last fit.

    It adds `new_fraction` of the selection's node count, or enough to reach that count if that is more.
    """
    remaining = _collect_remaining_nodes(embeddings, previous_nodes)
    new_count = max(selection.node_count - len(remaining), round(selection.node_count * new_fraction))
    previous_ids = density.sparkSession.createDataFrame(previous_nodes[["id"]], "id long")
    pool = _select_pool(density, selection).join(previous_ids, "id", "left_anti")
    pool = pool.join(image_index.select("id", "_fitted"), "id")
    drawn = pool.orderBy("_fitted", *make_shuffle_order(seed)).limit(new_count)
    new_nodes = _number_nodes(embeddings, drawn, new_count, next_node, seed)
    return _make_result(pd.concat([remaining, new_nodes]).astype(remaining.dtypes), next_node)


@declare_stage(StageName.NEAREST)
def assign_nearest_nodes(
    embeddings: DataFrame,
    embedding_count: int,
    nodes: pd.DataFrame,
    outlying_similarity: float | None,
    *,
    context: StageContext,
) -> StageResult:
    """Return (id, node, similarity) for each image.

    The metadata has `far`, the similarity that OUTLYING_FRACTION of the images fall below, and `far_share`, the
    fraction that fall below the given `outlying_similarity`.
    """
    node_index = context.runner.broadcast_value(build_node_index(nodes))
    schema = "id long, node long, similarity float"
    nearest = context.map_batches(
        embeddings, embedding_count, lambda rows: find_nearest_nodes(node_index.value, rows), schema
    )
    statistics = nearest.selectExpr(
        f"approx_percentile(similarity, {OUTLYING_FRACTION}) AS far",
        f"avg(int(similarity < {outlying_similarity or 0})) AS far_share",
    )
    return StageResult(nearest, metadata=statistics.collect()[0].asDict())


def _sum_similarities(queries: pd.DataFrame, scores: np.ndarray, _ids: np.ndarray) -> pd.DataFrame:
    return queries[["id", "digest"]].assign(density=scores.sum(1, dtype=np.float64))


def _select_pool(density: DataFrame, selection: NodeSelection) -> DataFrame:
    ranked = density.orderBy(["density", "digest", "id"], ascending=False)
    return ranked.offset(selection.skip_count).limit(selection.pool_size)


def _collect_remaining_nodes(embeddings: DataFrame, previous_nodes: pd.DataFrame) -> pd.DataFrame:
    """Return those of `previous_nodes` that are in `embeddings`, with their vectors from `embeddings`."""
    remaining = collect_by_ids(embeddings.select("id", "vector"), previous_nodes.id)
    return remaining.merge(previous_nodes[["id", "node"]]).sort_values("node")


def _number_nodes(embeddings: DataFrame, drawn: DataFrame, count: int, first_node: int, seed: int) -> pd.DataFrame:
    nodes = collect_shuffled(semi_join_ids(embeddings, drawn, count), seed)[["id", "vector"]]
    return nodes.assign(node=first_node + np.arange(len(nodes)))


def _make_result(nodes: pd.DataFrame, min_next_node: int) -> StageResult:
    return StageResult(nodes, metadata={"next": int(max([min_next_node, *(nodes.node + 1)]))})
