"""Vector indexes, the count sketch and PCA."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from viewgraph.core.settings import SearchSettings, Settings
from viewgraph.core.vectors import (
    PCA,
    compute_count_sketch,
    decode_float16,
    encode_float16,
    l2_normalize,
    quantize_to_grid,
)
from viewgraph.search.index import CODE_BYTES, ID_BYTES, VectorIndex, plan_index
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.session import open_session
from viewgraph.spark.shared_index import SharedIndex


def generate_clustered_vectors(count):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(40, 128))
    return quantize_to_grid(centers[rng.integers(40, size=count)] + 0.7 * rng.normal(size=(count, 128)))


def test_search_results_are_independent_of_batching_and_pickling():
    vectors = generate_clustered_vectors(3000)
    assert (decode_float16(encode_float16(vectors)) == vectors).all()
    index = VectorIndex.from_vectors(vectors, np.arange(3000))
    batch_scores, batch_positions = index.search(vectors[:300], 20, excluded_ids=np.arange(300))
    unpickled_index = pickle.loads(pickle.dumps(index))
    for row in range(0, 300, 30):
        scores, positions = unpickled_index.search(vectors[row : row + 1], 20, excluded_ids=np.array([row]))
        assert (scores[0] == batch_scores[row]).all()
        assert (positions[0] == batch_positions[row]).all()
        assert row not in positions


@given(st.integers(1000, 200_000_000), st.floats(1, 4096))
def test_index_plan_fits_budget(vector_count, budget_mb):
    plan = plan_index(vector_count, 128, SearchSettings(budget_mb=budget_mb))
    assert vector_count / plan.shard_count * (128 * CODE_BYTES[plan.encoding] + ID_BYTES) <= budget_mb * 2**20
    assert plan.cell_count <= plan.training_point_count <= vector_count


@pytest.mark.parametrize(("budget_mb", "encoding", "shard_count"), [(9, "SQfp16", 1), (1, "SQ8", 1), (0.4, "SQ8", 3)])
def test_compressed_and_sharded_indexes_keep_top_20_recall(spark, tmp_path, budget_mb, encoding, shard_count):
    ids = np.arange(6000)
    vectors = generate_clustered_vectors(len(ids))
    embeddings = spark.createDataFrame(pd.DataFrame({"id": ids, "digest": ids, "vector": encode_float16(vectors)}))
    queries = embeddings.where("id < 200")
    schema = "id long, neighbor_ids array<long>"

    def list_neighbors(query_rows, scores, neighbor_ids):
        return query_rows[["id"]].assign(neighbor_ids=list(neighbor_ids))

    with TaskRunner(open_session(Settings(), None, spark)) as runner:
        index = SharedIndex(runner, embeddings, len(ids), SearchSettings(budget_mb=budget_mb, exact_up_to=1000))
        results = index.search("", queries, 200, 20, list_neighbors, schema, tmp_path / "results")
        assert (index.plan.encoding, index.plan.shard_count) == (encoding, shard_count)
        single_index = index.single_index.value
        assert len(pickle.dumps(single_index)) < 1.3 * budget_mb * 2**20
        assert np.abs(single_index.reconstruct_vectors(np.arange(50)) - vectors[single_index.ids[:50]]).max() < 0.1

    _, expected_ids = VectorIndex.from_vectors(vectors, ids).search(vectors[:200], 20, excluded_ids=ids[:200])
    recalls = [np.isin(expected_ids[row.id], row.neighbor_ids).mean() for row in results.collect()]
    assert np.mean(recalls) > 0.95


def test_count_sketch_preserves_inner_products():
    feature_maps = np.random.default_rng(0).exponential(size=(20, 512, 7, 7)).astype("f4") ** 3
    vectors = l2_normalize(feature_maps.reshape(20, -1))
    sketches = compute_count_sketch(feature_maps)
    assert sketches @ sketches.T == pytest.approx(vectors @ vectors.T, abs=0.06)


def test_pca_axes_are_leading_singular_vectors():
    sample = np.random.default_rng(0).normal(size=(50, 80)) * np.linspace(5, 0.1, 80)
    expected_axes = np.linalg.svd(sample - sample.mean(0)).Vh[:5]
    assert np.abs(expected_axes @ PCA.fit(sample, 5).axes) == pytest.approx(np.eye(5), abs=1e-6)
