"""The maximum spanning tree and its one-direction paths, with GraphFrames."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from graphframes import GraphFrame
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy.cluster.hierarchy import DisjointSet

from viewgraph.graph.paths import find_tree_paths
from viewgraph.spark.tables import materialize_frame
from viewgraph.stages.components import find_components

MAX_DRIVER_EDGES = 100_000  # once no more edges join different components, the driver finishes faster than a query


def find_spanning_forest(edges: DataFrame, on_round: Callable[[int], None] = lambda edge_count: None) -> pd.DataFrame:
    """Return the (src, dst) of a maximum spanning tree of each component, by Borůvka's algorithm.

    `edges` has src, dst and affinity. `on_round` is called with the number of edges that each round adds.
    """
    # The endpoints break ties: under a total order, the edges that the components select cannot form a cycle.
    edge = F.struct("affinity", F.col("src").alias("first"), F.col("dst").alias("second")).alias("edge")
    cross_edges = materialize_frame(edges.where("src != dst").select("src", "dst", edge))
    selected: list[pd.DataFrame] = []
    while not selected or cross_edges.count() > MAX_DRIVER_EDGES:
        component = F.explode(F.array("src", "dst")).alias("id")
        incident = cross_edges.select(component, F.struct("edge", "src", "dst").alias("link"))
        heaviest = incident.groupBy("id").agg(F.max("link").alias("link"))
        heaviest = materialize_frame(heaviest.select("link.*").distinct())
        selected.append(heaviest.select("edge.*").toPandas())
        on_round(len(selected[-1]))
        triplets = GraphFrame(find_components(heaviest), cross_edges).triplets
        contracted = triplets.selectExpr("src.component AS src", "dst.component AS dst", "edge.edge")
        cross_edges = materialize_frame(contracted.where("src != dst"))
    selected.append(_run_kruskal(cross_edges.select("src", "dst", "edge.*").toPandas()))
    return pd.concat(selected)[["first", "second"]].set_axis(["src", "dst"], axis=1)


def collect_tree_paths(tree_edges: DataFrame, min_length: int) -> list[list[int]]:
    """Split the tree at its unsure edges, and find the one-direction paths of each component on the executors."""
    sure_edges = materialize_frame(tree_edges.where("sure"))
    if sure_edges.isEmpty():
        return []

    def find_component_paths(component_edges: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"nodes": pd.Series(find_tree_paths(component_edges, min_length), dtype=object)})

    components = find_components(sure_edges).withColumnRenamed("id", "src")
    edges_by_component = sure_edges.join(components, "src").groupBy("component")
    paths = edges_by_component.applyInPandas(find_component_paths, "nodes array<long>")
    return sorted(row.nodes for row in paths.collect())


def _run_kruskal(cross_edges: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that join the remaining components, under the same total order as the Borůvka rounds."""
    rows = cross_edges.sort_values(["affinity", "first", "second"], ascending=False)
    components = DisjointSet(np.unique(rows[["src", "dst"]]))
    return rows.loc[[components.merge(src, dst) for src, dst in zip(rows.src, rows.dst, strict=True)]]
