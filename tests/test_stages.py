"""Stages called as plain functions, and the cache that runs them."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from viewgraph.core.settings import PathSettings
from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import PCA, encode_float16, quantize_to_grid
from viewgraph.graph.nodes import NodeSelection
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.stage import LazyArgument, StageContext, StageResult, declare_stage
from viewgraph.spark.stage_cache import StageCache
from viewgraph.stages.duplicates import remove_duplicates
from viewgraph.stages.graph import trace_paths
from viewgraph.stages.nodes import assign_nearest_nodes, extend_nodes, select_nodes
from viewgraph.storage.parquet import read_pandas_table


@pytest.fixture
def make_cache(tmp_path):
    """A factory of caches in one directory, as successive jobs have. Their runner has no Spark session."""
    return lambda: StageCache(tmp_path, TaskRunner(nullcontext()))


@pytest.fixture
def embeddings():
    vectors = quantize_to_grid(np.random.default_rng(0).normal(size=(20, 16)))
    return pd.DataFrame({"id": range(20), "digest": range(20), "vector": encode_float16(vectors)})


@declare_stage(StageName.NODES)
def make_range(row_count: int) -> pd.DataFrame:
    return pd.DataFrame({"id": range(row_count)})


@declare_stage(StageName.EDGES)
def scale_ids(rows: pd.DataFrame, factor: int) -> pd.DataFrame:
    return rows * factor


def list_computed_stages(cache):
    return {name for name, timing in cache.timings.items() if not timing["reused"]}


@pytest.mark.parametrize(
    ("row_count", "factor", "expected_stages"), [(3, 2, set()), (3, 5, {"edges"}), (4, 2, {"nodes", "edges"})]
)
def test_changed_argument_recomputes_its_stage_and_later_ones(make_cache, row_count, factor, expected_stages):
    first_cache = make_cache()
    first_cache.run_stage(scale_ids, first_cache.run_stage(make_range, 3), 2)

    cache = make_cache()
    output = cache.run_stage(scale_ids, cache.run_stage(make_range, row_count), factor)

    assert list_computed_stages(cache) == expected_stages
    assert read_pandas_table(output.table_directory).id.tolist() == [index * factor for index in range(row_count)]
    assert output.metadata == {"count": row_count}


def test_renamed_function_reuses_output_of_same_stored_name(make_cache):
    @declare_stage(StageName.NODES)
    def make_renamed_range(renamed_parameter: int) -> pd.DataFrame:
        pytest.fail("the stored output was not reused")

    assert make_cache().run_stage(make_range, 3) == make_cache().run_stage(make_renamed_range, 3)


def test_lazy_argument_is_loaded_only_when_stage_runs(make_cache):
    output = make_cache().run_stage(make_range, LazyArgument("three", lambda: 3))

    assert make_cache().run_stage(make_range, LazyArgument("three", pytest.fail)) == output
    assert output.metadata["count"] == 3


def test_stored_arrays_are_loaded_as_annotated_type(make_cache):
    @declare_stage(StageName.PCA)
    def fit_mean(value: float) -> StageResult:
        return StageResult(arrays=[PCA(np.array([value]), np.zeros((1, 0)))])

    @declare_stage(StageName.DENSITY)
    def read_mean(pca: PCA | None) -> StageResult:
        return StageResult(metadata={"mean": pca and pca.mean.item()})

    cache = make_cache()
    assert cache.run_stage(read_mean, cache.run_stage(fit_mean, 2.5)).metadata == {"mean": 2.5}
    assert cache.run_stage(read_mean, None).metadata == {"mean": None}


def test_incremental_stage_keeps_its_directory_under_new_key(make_cache):
    @declare_stage(StageName.FEATURES, incremental="name")
    def add_file(name: str, *, context: StageContext) -> None:
        (context.directory / name).touch()

    first_output = make_cache().run_stage(add_file, "a")
    second_output = make_cache().run_stage(add_file, "b")

    assert first_output.key != second_output.key
    assert (second_output.directory / "a").exists() and (second_output.directory / "b").exists()


def test_unused_outputs_are_removed(make_cache, tmp_path):
    make_cache().run_stage(make_range, 3)
    cache = make_cache()
    output = cache.run_stage(make_range, 4)

    cache.remove_unused_outputs()

    assert list(tmp_path.iterdir()) == [output.directory]


def test_remove_duplicates_keeps_only_originals(spark):
    remaining = remove_duplicates(spark.range(5), spark.createDataFrame(pd.DataFrame({"id": [1, 3]})))
    assert sorted(remaining.toPandas().id) == [0, 2, 4]


def test_nodes_come_from_dense_pool_and_keep_their_numbers_when_extended(spark, embeddings):
    rows = spark.createDataFrame(embeddings)
    density = rows.selectExpr("id", "digest", "double(id) AS density")
    selection = NodeSelection(skip_count=2, pool_size=8, node_count=4)

    result = select_nodes(rows, density, selection, 0)
    nodes = result.table
    assert set(nodes.id) < set(range(10, 18)) and nodes.node.tolist() == [0, 1, 2, 3]

    image_index = rows.selectExpr("id", "true AS _fitted")
    remaining_rows = rows.where(rows.id != int(nodes.id[0]))
    extended = extend_nodes(image_index, remaining_rows, density, nodes, result.metadata["next"], selection, 0.0, 0)
    assert extended.table.node.tolist() == [1, 2, 3, 4]
    assert extended.table.id.tolist()[:3] == nodes.id.tolist()[1:]


def test_each_node_is_its_own_nearest_node(spark, embeddings, tmp_path):
    nodes = embeddings.assign(node=embeddings.id + 100)
    with TaskRunner(nullcontext(spark)) as runner:
        context = StageContext(runner, "nearest", tmp_path)
        result = assign_nearest_nodes(spark.createDataFrame(embeddings), 20, nodes, 0.5, context=context)

    assert dict(result.table.select("id", "node").collect()) == dict(zip(nodes.id, nodes.node, strict=True))
    assert result.metadata["far_share"] == 0


def test_paths_shorter_than_minimum_are_dropped(spark):
    edges = pd.DataFrame({"src": [0, 1, 5], "dst": [1, 2, 6]}).assign(
        affinity=1.5, turn="left", sure=True, in_tree=True
    )

    paths = trace_paths(spark.createDataFrame(edges), edges, PathSettings(min_photos=3))

    assert paths.groupby("method").node.agg(list).to_dict() == {"tree": [0, 1, 2], "greedy": [0, 1, 2]}


def test_map_items_returns_results_in_order_across_chunks(spark, monkeypatch):
    monkeypatch.setattr("viewgraph.spark.runner.MAX_COLLECTED_ITEM_COUNT", 4)
    with TaskRunner(nullcontext(spark)) as runner:
        assert list(runner.map_items("", "", range(6), lambda item: {item})) == [{item} for item in range(6)]
