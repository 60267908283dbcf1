"""Time the stages that read no images, on a million vectors: python -m benchmarks.million MODEL --out SCRATCH

MODEL is a local model with azimuths, from whose features the synthetic ones are mixed. It must have more images than
features.dims (128), so that its embeddings have that many dimensions. SCRATCH needs 20 GB.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from pyspark.sql import DataFrame

import viewgraph
from benchmarks import synthetic
from benchmarks.measure import enable_progress_logging, format_stage_timings, track_peak_memory
from benchmarks.targets import check_target
from viewgraph.core.settings import SearchSettings
from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import decode_float16
from viewgraph.graph.nodes import MATCH_COUNT
from viewgraph.images.notes import InputNotes
from viewgraph.jobs.context import JobContext, open_job
from viewgraph.jobs.indexing import ImageIndex
from viewgraph.jobs.pipeline import Pipeline
from viewgraph.jobs.publishing import publish_pipeline
from viewgraph.search.index import VectorIndex
from viewgraph.spark.shared_index import SharedIndex
from viewgraph.spark.stage import StageContext, StageResult, declare_stage
from viewgraph.spark.tables import write_table
from viewgraph.stages.duplicates import PAIRS_TABLE_NAME, find_candidate_pairs
from viewgraph.stages.graph import mark_tree_edges, trace_paths
from viewgraph.storage.parquet import read_pandas_table
from viewgraph.storage.stage_output import StageOutput
from viewgraph.storage.versions import lock_output_directory

SETTING_OVERRIDES = {"spark.driver.memory": "4g"}
QUERY_COUNT = 1000
EDGES_PER_NODE = 12
# The memory budgets at which the index is compressed, and at which it is sharded.
REDUCED_BYTES_PER_VECTOR = [200, 50]


@contextmanager
def open_model_job(output_directory: Path, overrides: dict[str, object] | None = None) -> Iterator[JobContext]:
    """Yield a job that writes a model in `output_directory`. `overrides` are settings, by dotted name."""
    settings = viewgraph.load_settings(overrides=SETTING_OVERRIDES | (overrides or {}))
    with lock_output_directory(output_directory, "model") as lock, open_job(lock, settings) as job:
        yield job


def prepare_inputs(model: viewgraph.Model, image_count: int, directory: Path) -> tuple[ImageIndex, StageOutput]:
    """Return a synthetic image index and its features. They are written in `directory` once for each `image_count`."""
    index_output = StageOutput("image index", directory / f"image-index-{image_count}", {})
    feature_metadata = {"ok": image_count, "devices": {"synthetic": image_count}}
    features = StageOutput("features", directory / f"features-{image_count}", feature_metadata)
    if not index_output.table_directory.exists():
        synthetic.write_features(synthetic.read_real_features(model), image_count, features.table_directory)
        synthetic.write_image_index(image_count, index_output.directory)
    image_index = ImageIndex(
        index_output,
        image_count,
        fingerprint="synthetic",
        notes=InputNotes().to_dict(),
        is_dataframe=False,
        require_unchanged=lambda: None,
    )
    return image_index, features


@declare_stage(StageName.DUPLICATES)
def search_duplicate_candidates(
    embeddings: DataFrame, embedding_count: int, settings: SearchSettings, *, context: StageContext
) -> StageResult:
    """Run the search of `find_duplicates`, and return no duplicates, since confirming a pair needs its images."""
    pairs = find_candidate_pairs(embeddings, embeddings, embedding_count, settings, context)
    write_table(pairs.limit(0), context.directory / PAIRS_TABLE_NAME)
    no_duplicates = pairs.selectExpr("src AS id", "string(dst) AS duplicate_of").limit(0)
    return StageResult(no_duplicates, metadata={"candidates": pairs.count()})


def run_pipeline(
    job: JobContext, model: viewgraph.Model, image_index: ImageIndex, features: StageOutput
) -> StageOutput:
    """Run a build from `features` on, with substitutes for the stages that read images. Return the embeddings."""
    reused = {StageName.CALIBRATION: model.get_fitted_stage(StageName.CALIBRATION), StageName.FEATURES: features}
    # Each substitute needs an earlier output. The job's cache runs each stage once, across these pipelines.
    embeddings = Pipeline(job, image_index, reused=reused).get_output(StageName.EMBEDDINGS)
    reused[StageName.DUPLICATES] = job.cache.run_stage(
        search_duplicate_candidates, embeddings, embeddings.metadata["count"], job.settings.search
    )
    nodes = Pipeline(job, image_index, reused=reused).get_output(StageName.NODES)
    real_nodes = model.get_fitted_stage(StageName.NODES)
    real_planes = model.get_fitted_stage(StageName.PLANES)
    reused[StageName.PLANES] = job.cache.run_stage(synthetic.copy_nearest_planes, nodes, real_nodes, real_planes)
    pipeline = Pipeline(job, image_index, reused=reused)
    publish_pipeline(pipeline)
    return pipeline.get_output(StageName.UNIQUE)


def measure_recall(embeddings: StageOutput, budget_mb: float, output_directory: Path) -> float:
    """Return the fraction of the true MATCH_COUNT nearest neighbours that a SharedIndex of `budget_mb` finds."""
    rows = read_pandas_table(embeddings.table_directory)
    queries = rows.sample(QUERY_COUNT, random_state=0)
    exact_index = VectorIndex.from_vectors(decode_float16(rows.vector), rows.id.to_numpy())
    query_ids = queries.id.to_numpy()
    scores, positions = exact_index.search(decode_float16(queries.vector), MATCH_COUNT, excluded_ids=query_ids)
    expected_ids = dict(zip(query_ids, exact_index.ids[positions], strict=True))

    shutil.rmtree(output_directory, ignore_errors=True)
    with open_model_job(output_directory, {"search.budget_mb": budget_mb}) as job:
        index = SharedIndex(job.runner, job.cache.read_output(embeddings), len(rows), job.settings.search)
        results = index.search(
            "recall",
            job.runner.spark.createDataFrame(queries),
            QUERY_COUNT,
            MATCH_COUNT,
            _select_neighbour_ids,
            "id long, neighbour_ids array<long>",
            output_directory / "neighbours",
        )
        recalls = [np.isin(expected_ids[row.id], row.neighbour_ids).mean() for row in results.collect()]
        last_similarity = np.median(scores[:, -1])
        print(f"{budget_mb:.0f} MB: {index.plan}; median similarity at rank {MATCH_COUNT}: {last_similarity:.2f}")
    return float(np.mean(recalls))


def _select_neighbour_ids(queries: pd.DataFrame, _scores: np.ndarray, ids: np.ndarray) -> pd.DataFrame:
    return queries[["id"]].assign(neighbour_ids=list(ids))


def time_graph_stages(node_count: int, output_directory: Path) -> None:
    """Print the times of the spanning tree and of the paths, on a synthetic graph of `node_count` nodes."""
    shutil.rmtree(output_directory, ignore_errors=True)
    with open_model_job(output_directory) as job:
        _ = job.runner.spark  # started here, so that the tree's time excludes it
        edges = job.cache.run_stage(synthetic.generate_ring_edges, node_count, EDGES_PER_NODE)
        tree = job.cache.run_stage(mark_tree_edges, edges, edges, node_count)
        paths = job.cache.run_stage(trace_paths, tree, tree, job.settings.paths)
    timings = format_stage_timings({name: job.cache.timings[name] for name in (StageName.TREE, StageName.PATHS)})
    path_counts = read_pandas_table(paths.table_directory).groupby("method").path.nunique().to_dict()
    print(f"{node_count:,} nodes, {edges.metadata['count']:,} edges: seconds ({timings}), path counts {path_counts}")
    tree_edge_count = read_pandas_table(tree.table_directory).in_tree.sum()
    assert tree_edge_count == node_count - 1, f"The tree of {node_count} nodes has {tree_edge_count} edges."


def run_benchmark(model: viewgraph.Model, image_count: int, graph_node_count: int, scratch_directory: Path) -> bool:
    """Return whether every target is met."""
    image_index, features = prepare_inputs(model, image_count, scratch_directory)
    shutil.rmtree(scratch_directory / "model", ignore_errors=True)
    start_time = time.monotonic()
    with track_peak_memory(psutil.Process()) as get_peak_gb, open_model_job(scratch_directory / "model") as job:
        embeddings = run_pipeline(job, model, image_index, features)
    seconds = time.monotonic() - start_time
    timings = format_stage_timings(job.cache.timings)
    print(f"{image_count:,} vectors: {seconds:.0f} s, peak {get_peak_gb():.1f} GB ({timings})")
    results = [check_target("minutes for all stages", seconds / 60, at_most=15)]

    reduced_budgets_mb = [image_count * bytes_per_vector / 2**20 for bytes_per_vector in REDUCED_BYTES_PER_VECTOR]
    for budget_mb in [viewgraph.Settings().search.budget_mb, *reduced_budgets_mb]:
        recall = measure_recall(embeddings, budget_mb, scratch_directory / "recall")
        results.append(check_target(f"top-{MATCH_COUNT} recall", recall, at_least=0.9))
    time_graph_stages(graph_node_count, scratch_directory / "graph")
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=viewgraph.Model)
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    parser.add_argument("--count", type=int, default=1_000_000, help=f"the number of vectors, at least {QUERY_COUNT}")
    parser.add_argument("--graph-nodes", type=int, default=100_000, help="the number of nodes in the synthetic graph")
    arguments = parser.parse_args()
    enable_progress_logging()
    return 0 if run_benchmark(arguments.model, arguments.count, arguments.graph_nodes, arguments.out.absolute()) else 1


if __name__ == "__main__":
    sys.exit(main())
