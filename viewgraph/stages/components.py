"""Connected components, with GraphFrames."""

from contextlib import AbstractContextManager
from typing import Any

from graphframes import GraphFrame
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from scipy.cluster.hierarchy import DisjointSet

from viewgraph.spark.session import SMALL_QUERY_SETTINGS, use_sql_settings
from viewgraph.spark.tables import has_checkpoints, materialize_frame

EDGES_PER_PARTITION = 500_000
MAX_GRAPHX_VERTICES = 10_000
GRAPHX_ITERATION_COUNT = 4


def use_small_graph_settings(spark: SparkSession, edge_count: int) -> AbstractContextManager[None]:
    """Cut the planning, compilation and extra partitions that would dominate GraphFrames' many small queries."""
    graph_settings = {
        "spark.sql.shuffle.partitions": str(1 + edge_count // EDGES_PER_PARTITION),
        "spark.sql.codegen.factoryMode": "NO_CODEGEN" if edge_count < EDGES_PER_PARTITION else "FALLBACK",
        "spark.sql.autoBroadcastJoinThreshold": "-1",
    }
    return use_sql_settings(spark, SMALL_QUERY_SETTINGS | graph_settings)


def select_endpoints(edges: DataFrame) -> DataFrame:
    """Return the `src` and the `dst` of each of `edges`, as rows with the column `id`."""
    return edges.select(F.explode(F.array("src", "dst")).alias("id"))


def find_components(edges: DataFrame) -> DataFrame:
    """Return (id, component) for every endpoint. `edges` must be materialized: GraphFrames reads them many times."""
    graph = GraphFrame(materialize_frame(select_endpoints(edges).distinct()), edges.select("src", "dst"))
    if graph.vertices.count() > MAX_GRAPHX_VERTICES:
        # This algorithm runs until it converges, in a number of rounds that is logarithmic in a chain's length.
        return _label_vertices(graph, algorithm="two_phase", broadcastThreshold=-1, checkpointInterval=1)

    # GraphX plans no queries, which is most of a small graph's time. But it needs an iteration for each link of a
    # chain and stops silently at max_iter, so the labels that an edge still joins are merged on the driver.
    labels = _label_vertices(graph, algorithm="graphx", max_iter=GRAPHX_ITERATION_COUNT)
    label_pairs = GraphFrame(labels, graph.edges).triplets.selectExpr("src.component AS a", "dst.component AS b")
    unmerged_pairs = label_pairs.where("a != b").toPandas()
    if unmerged_pairs.empty:
        return labels
    label_table = labels.toPandas()
    merged_labels = DisjointSet(label_table.component)
    for first_label, second_label in unmerged_pairs.to_numpy():
        merged_labels.merge(first_label, second_label)
    label_table["component"] = [merged_labels[label] for label in label_table.component]
    return edges.sparkSession.createDataFrame(label_table, labels.schema)


def _label_vertices(graph: GraphFrame, **options: Any) -> DataFrame:
    persisted = graph.connectedComponents(use_local_checkpoints=not has_checkpoints(graph.edges), **options)
    labels = materialize_frame(persisted.select("id", "component"))
    persisted.unpersist()
    return labels
