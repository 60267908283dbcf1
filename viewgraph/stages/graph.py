"""The stages from the nodes to their planes, the edges, the spanning tree and the paths."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from viewgraph.backbones.registry import DINOV2
from viewgraph.backbones.weights import PRIOR_WEIGHTS, make_weights_key
from viewgraph.core.progress import report_progress
from viewgraph.core.settings import EdgeSettings, FeatureSettings, PathSettings, PlaneSettings
from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import PCA, decode_float16
from viewgraph.features.kinds import FEATURE_KINDS
from viewgraph.graph.edges import NodeFeatures, find_edges
from viewgraph.graph.paths import find_greedy_paths
from viewgraph.images.reading import read_image_records
from viewgraph.inference.plane_search import PLANE_SCHEMA, search_node_planes
from viewgraph.spark.shared_index import SharedIndex
from viewgraph.spark.stage import StageContext, declare_stage
from viewgraph.spark.tables import filter_by_ids
from viewgraph.stages.components import use_small_graph_settings
from viewgraph.stages.image_index import select_locations
from viewgraph.stages.spanning_tree import collect_tree_paths, find_spanning_forest
from viewgraph.storage.ownership import reserve_part_prefix
from viewgraph.storage.parquet import format_part_name, open_dataset, read_pandas_table, write_part
from viewgraph.storage.stage_output import StageOutput

NODES_PER_TASK = 24, 64  # whose warps are embedded together


@declare_stage(StageName.PLANES, incremental="nodes", extra_key=lambda _: make_weights_key([DINOV2, PRIOR_WEIGHTS]))
def search_planes(
    nodes: pd.DataFrame,
    image_index: DataFrame,
    features: DataFrame,
    pca: PCA,
    index: SharedIndex,
    feature_settings: FeatureSettings,
    plane_settings: PlaneSettings,
    *,
    context: StageContext,
) -> None:
    """Store a row of PLANE_SCHEMA for each node."""
    backbones = [*FEATURE_KINDS[feature_settings.kind].backbones, DINOV2]
    load_backbone = context.distribute_weights(backbones, feature_settings.precision)
    shared_index = index.single_index
    shared_pca = context.runner.broadcast_value(pca)

    def search_partition(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
        records = list(read_image_records(rows))
        yield search_node_planes(
            records, load_backbone, shared_pca.value, shared_index.value, feature_settings, plane_settings
        )

    node_features = filter_by_ids(features, nodes.id).select("id", "box", "look", "prior")
    node_rows = filter_by_ids(select_locations(image_index), nodes.id).join(node_features, "id")
    context.open_table(PLANE_SCHEMA).upsert_missing_rows(node_rows, search_partition, NODES_PER_TASK)


@declare_stage(StageName.PLANES)
def select_remaining_planes(nodes: pd.DataFrame, previous_planes: StageOutput, *, context: StageContext) -> None:
    """Store the rows of `previous_planes` that belong to `nodes`."""
    rows = open_dataset(previous_planes.table_directory).to_table(filter=pc.field("id").isin(nodes.id))
    part_name = format_part_name(reserve_part_prefix(context.table_directory), 0)
    write_part([rows], PLANE_SCHEMA, context.table_directory / part_name)


@declare_stage(StageName.EDGES)
def link_nodes(nodes: pd.DataFrame, planes: StageOutput, turn_count: int, settings: EdgeSettings) -> pd.DataFrame:
    """Return the edges of `find_edges` between node numbers. Each node's planes row has `turn_count` warps."""
    vector_columns = read_pandas_table(planes.table_directory, ["id", "warps", "matched", "look", "prior"])
    rows = nodes.merge(vector_columns, on="id").sort_values("node")
    node_features = NodeFeatures(
        decode_float16(rows.vector),
        decode_float16(rows.warps).reshape(len(rows), turn_count, -1),
        decode_float16(rows.matched).reshape(len(rows), turn_count, -1),
        decode_float16(rows.look),
        np.exp(decode_float16(rows.prior)),
    )
    edges = find_edges(node_features, settings)
    node_numbers = rows.node.to_numpy()
    return edges.assign(src=node_numbers[edges.src], dst=node_numbers[edges.dst])


@declare_stage(StageName.TREE)
def mark_tree_edges(edges: DataFrame, edge_table: pd.DataFrame, node_count: int) -> pd.DataFrame:
    """Return `edge_table`, which is `edges` on the driver, with `in_tree` for the maximum spanning forest."""
    round_sizes: list[int] = []
    with (
        use_small_graph_settings(edges.sparkSession, len(edge_table)),
        report_progress("tree", node_count - 1, "edges", lambda: sum(round_sizes)),
    ):
        forest = find_spanning_forest(edges, round_sizes.append)
    marked = edge_table.merge(forest, how="left", indicator="in_tree")
    return marked.assign(in_tree=marked.in_tree == "both")


@declare_stage(StageName.PATHS)
def trace_paths(edges: DataFrame, edge_table: pd.DataFrame, settings: PathSettings) -> pd.DataFrame:
    """Return (method, path, position, node), longest paths first. `edge_table` is `edges` on the driver."""
    with use_small_graph_settings(edges.sparkSession, len(edge_table)):
        tree_paths = collect_tree_paths(edges.where("in_tree"), settings.min_photos)
    paths_by_method = {"tree": tree_paths, "greedy": find_greedy_paths(edge_table, settings.min_photos)}
    rows = [
        (method, path_index, position, node)
        for method, paths in paths_by_method.items()
        for path_index, path in enumerate(sorted(paths, key=len, reverse=True))
        for position, node in enumerate(path)
    ]
    dtypes = {"method": "string", "path": "int64", "position": "int64", "node": "int64"}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
