import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from viewgraph.stages import components, spanning_tree
from viewgraph.stages.components import use_small_graph_settings
from viewgraph.stages.spanning_tree import collect_tree_paths, find_spanning_forest


def make_random_edges(rng, nodes, count, levels, first=0):
    endpoints = np.sort(rng.integers(0, nodes, (count, 2)), axis=1) + first
    edges = pd.DataFrame(
        {"src": endpoints[:, 0], "dst": endpoints[:, 1], "affinity": rng.integers(levels, size=count) / levels}
    )
    return edges[edges.src != edges.dst].drop_duplicates(["src", "dst"])


def make_chain(rng, length, affinity, first=0):
    order = rng.permutation(length) + first
    return pd.DataFrame({"src": order[:-1], "dst": order[1:], "affinity": affinity})


def make_adjacency_matrix(edges, size):
    return scipy.sparse.coo_array((2 - edges.affinity, (edges.src, edges.dst)), shape=(size, size))


@pytest.mark.parametrize("seed", range(2))
def test_spanning_forest_weight_matches_scipy(spark, seed, monkeypatch):
    if seed:  # Spark runs every round, with both algorithms for components; otherwise the driver finishes
        monkeypatch.setattr(spanning_tree, "MAX_DRIVER_EDGES", 0)
        monkeypatch.setattr(components, "MAX_GRAPHX_VERTICES", 300)
    rng = np.random.default_rng(seed)
    edges = pd.concat(
        [
            make_random_edges(rng, 80, 400, levels=10**6),
            make_random_edges(rng, 80, 300, levels=3, first=100),
            make_random_edges(rng, 40, 200, levels=1, first=200),
            make_random_edges(rng, 100, 60, levels=5, first=300),
            make_chain(rng, 150, np.linspace(0, 1, 149), first=400),
            make_chain(rng, 150, rng.random(149), first=600),
        ]
    )
    with use_small_graph_settings(spark, edge_count=1_000_000 * seed):
        forest = find_spanning_forest(spark.createDataFrame(edges)).merge(edges)

    reference = minimum_spanning_tree(make_adjacency_matrix(edges, 800))
    assert len(forest) == reference.nnz
    assert (2 - forest.affinity).sum() == pytest.approx(reference.sum())
    assert (
        connected_components(make_adjacency_matrix(forest, 800))[1]
        == connected_components(make_adjacency_matrix(edges, 800))[1]
    ).all()


def test_long_tree_path_is_complete_and_ends_at_unsure_edge(spark):
    edges = make_chain(np.random.default_rng(0), 140, 1.0).assign(turn="left", sure=lambda e: e.index != 129)
    order = [*edges.src, edges.dst.iloc[-1]]
    edges.loc[::2, ["src", "dst", "turn"]] = edges.assign(turn="right").loc[::2, ["dst", "src", "turn"]].to_numpy()
    with use_small_graph_settings(spark, edge_count=140):
        assert collect_tree_paths(spark.createDataFrame(edges), 4) == sorted([order[:130], order[130:]])
