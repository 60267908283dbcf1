"""Time the predictor, the plane search and a whole build on a GPU: python -m benchmarks.gpu DATASET CATEGORY --out DIR

The photos are augmented copies of DATASET, as JPEGs of 1,024 pixels. A Spark build runs first. Its model then labels
JPEG bytes, and searches for planes, in as many processes as the build had workers. The targets are for one H100 with
16 cores, and are checked only there.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace
from typing import NamedTuple

import pandas as pd

import viewgraph
from benchmarks import sets
from benchmarks.measure import enable_progress_logging, format_stage_timings, warm_up_caches
from benchmarks.targets import check_target
from viewgraph.backbones.device import TaskResources, choose_device, get_max_worker_count
from viewgraph.backbones.loading import LocalBackboneLoader
from viewgraph.core.vectors import decode_float16
from viewgraph.graph.planes import get_turns
from viewgraph.images.reading import ImageRecord, load_image_record
from viewgraph.inference.embedding import EmbeddingSpace
from viewgraph.inference.labels import predict_labels
from viewgraph.inference.plane_search import search_node_planes
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.predictor import GPU_BATCH_SIZE, Predictor, map_batches
from viewgraph.search.index import VectorIndex
from viewgraph.spark.worker import limit_threads
from viewgraph.stages.graph import NODES_PER_TASK
from viewgraph.storage.parquet import read_pandas_table

IMAGE_SIZE = 1024
LABELLED_BATCH_COUNT = 4  # in each call, so that decoding overlaps inference


class NodeRow(NamedTuple):
    id: int
    source: str
    box: list[float]
    look: None = None
    prior: None = None


def create_workloads(model: viewgraph.Model, jpegs: list[bytes], node_count: int) -> dict[str, Callable[[], int]]:
    """Return functions that each do some work, and return the number of its units."""
    settings = viewgraph.Settings().merge_with_stored(model.manifest["settings"])
    load_backbone = LocalBackboneLoader(settings.features.precision, None, TaskResources(thread_count=1))
    label_batch = partial(predict_labels, Predictor(load_backbone, PoseModel.from_model(model)))
    pca = EmbeddingSpace.from_model(model).pca
    vectors = read_pandas_table(model.version_directory / "vectors")
    index = VectorIndex.from_vectors(decode_float16(vectors.vector), vectors.id.to_numpy())
    nodes = [load_node_record(row) for row in read_node_rows(model).head(node_count).itertuples()]

    def label_jpegs() -> int:
        records = (load_image_record(SimpleNamespace(id=0, source=None), jpeg) for jpeg in jpegs)
        return sum(map(len, map_batches(label_batch, records, load_backbone)))

    def search_planes() -> int:
        planes = search_node_planes(nodes, load_backbone, pca, index, settings.features, settings.planes)
        return len(get_turns(settings.planes)) * int(planes.planes_tried.sum())

    return {"photos labelled": label_jpegs, "warps scored": search_planes}


def read_node_rows(model: viewgraph.Model) -> pd.DataFrame:
    return model.table("images").to_pandas().merge(model.table("nodes", ["photo"]).to_pandas())


def load_node_record(row: NamedTuple) -> ImageRecord:
    box = [row.box_left, row.box_top, row.box_right, row.box_bottom]
    return load_image_record(NodeRow(row.photo, row.source, box), row.source)


def measure_rate(workload: Callable[[], int], duration_seconds: float, barrier: Barrier) -> float:
    """Return units per second. Timing starts after one warm-up call, when every worker has reached `barrier`."""
    workload()
    barrier.wait()
    start_time = time.monotonic()
    unit_count = workload()
    while time.monotonic() - start_time < duration_seconds:
        unit_count += workload()
    return unit_count / (time.monotonic() - start_time)


def measure_worker(model_directory: Path, files: list[Path], seconds: float, barrier: Barrier) -> dict[str, float]:
    try:
        limit_threads(1)
        jpegs = [file.read_bytes() for file in files]
        workloads = create_workloads(viewgraph.Model(model_directory), jpegs, min(NODES_PER_TASK[0], len(files)))
        return {name: measure_rate(workload, seconds, barrier) for name, workload in workloads.items()}
    except BaseException:
        barrier.abort()  # otherwise the other workers would block on it forever
        raise


def measure_workers(model_directory: Path, files: list[Path], seconds: float, worker_count: int) -> dict[str, float]:
    """Return the total rate of each workload in `worker_count` concurrent processes."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(worker_count) as pool:
        barriers = [manager.Barrier(worker_count)] * worker_count
        worker_rates = pool.map(partial(measure_worker, model_directory, files, seconds), barriers, chunksize=1)
    return {name: sum(rates[name] for rates in worker_rates) for name in worker_rates[0]}


def run_benchmark(arguments: argparse.Namespace) -> bool:
    """Print the measurements, and return whether every target is met."""
    new_indices = range(arguments.count, arguments.count + LABELLED_BATCH_COUNT * GPU_BATCH_SIZE)
    for name, indices in (("collection", range(arguments.count)), ("new", new_indices)):
        if not (arguments.out / name / "labels.csv").exists():
            sets.append_augmented_images(arguments.dataset, arguments.out / name, indices, IMAGE_SIZE)
    warm_up_caches(arguments.category)
    settings = viewgraph.load_settings(overrides={"duplicates.set_aside": False})
    model = viewgraph.build(
        arguments.out / "collection" / "images", arguments.out / "model", settings, category=arguments.category
    )
    timings = model.manifest["stages"]
    print(f"Build, on {model.manifest['devices']}: {format_stage_timings(timings)}")

    core_count = os.process_cpu_count() or 1
    files = sorted((arguments.out / "new").rglob("*.jpg"))
    rates = measure_workers(
        model.path, files, arguments.seconds, min(core_count, get_max_worker_count(core_count, "auto"))
    )
    rates["photos built"] = arguments.count / sum(timing["seconds"] for timing in timings.values())
    device_name = choose_device().name
    if device_name.startswith("cuda"):
        import torch  # only on a machine with a GPU

        device_name = torch.cuda.get_device_name(device_name)
    print(f"{device_name}, {core_count} cores. Per second:", *(f"{name} {rate:,.1f};" for name, rate in rates.items()))
    targets = {"photos labelled": 5000, "photos built": 1000} if "H100" in device_name else {}
    results = [check_target(f"{name} per second", rates[name], at_least=target) for name, target in targets.items()]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a directory with images/ and labels.csv")
    parser.add_argument("category")
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    parser.add_argument("--count", type=int, default=30_000, help="the number of photos in the build")
    parser.add_argument("--seconds", type=float, default=20, help="the duration of each rate's measurement")
    enable_progress_logging()
    return 0 if run_benchmark(parser.parse_args()) else 1


if __name__ == "__main__":
    sys.exit(main())
