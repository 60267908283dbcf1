"""Compare feature extraction from Parquet with Daft, on the same images and cores: python -m benchmarks.peer IMAGES

It needs `pip install '.[peer]'`. Daft first runs torchvision's VGG16 in fp32, in the way that its image classification
example runs a ResNet, and then viewgraph's optimized VGG16 with viewgraph's letterboxing. Each engine's startup is
measured on a few images and reported separately. Finally, each backbone's throughput inside Spark is compared with its
throughput on arrays in memory.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from multiprocessing.pool import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import viewgraph
from benchmarks.baseline import load_eager_vgg
from benchmarks.measure import time_call
from benchmarks.targets import check_target
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import load_runner, run_stretched
from viewgraph.backbones.registry import BACKBONES, VGG16, Backbone
from viewgraph.core.stored_names import StageName
from viewgraph.features.letterboxed import VggExtractor
from viewgraph.images.batch import ImageBatch
from viewgraph.images.reading import read_image_records
from viewgraph.inference.predictor import CPU_BATCH_SIZE
from viewgraph.jobs.context import JobContext, open_job
from viewgraph.jobs.indexing import ImageIndex, estimate_image_count, find_job_inputs, index_images
from viewgraph.jobs.pipeline import Pipeline
from viewgraph.spark.session import open_session
from viewgraph.spark.weights import distribute_weights
from viewgraph.spark.worker import limit_threads
from viewgraph.stages.features import IMAGES_PER_TASK
from viewgraph.stages.image_index import select_locations
from viewgraph.storage.versions import lock_output_directory

os.environ |= {"DO_NOT_TRACK": "1", "DAFT_PROGRESS_BAR": "0"}

CORE_COUNT = os.process_cpu_count() or 1
WARM_UP_IMAGE_COUNT = 16
DAFT_BATCH_SIZE = 16
SETTINGS = viewgraph.Settings()

type EmbeddingFunction = Callable[[list[np.ndarray]], np.ndarray]  # from n RGB images to (n, 4096) descriptors


class Throughput(NamedTuple):
    images_per_second: float
    startup_seconds: float


def write_parquet_input(files: list[Path], scratch_directory: Path) -> Path:
    """Write `files` as the rows of a Parquet file in a new subdirectory, and return its path."""
    table = pa.table({"source": list(map(str, files)), "image": [file.read_bytes() for file in files]})
    parquet_file = Path(tempfile.mkdtemp(dir=scratch_directory), "images.parquet")
    pq.write_table(table, parquet_file, row_group_size=100)
    return parquet_file


def load_eager_model() -> EmbeddingFunction:
    embed_images = load_eager_vgg(CORE_COUNT)
    return lambda images: embed_images(np.stack(images))


def load_optimized_model() -> EmbeddingFunction:
    limit_threads(1)
    runner = load_runner(prepare_backbone(VGG16), TaskResources(thread_count=1))
    extractor = VggExtractor(runner, "trimmed")
    return lambda images: extractor.extract_features(ImageBatch.from_images(images))


def extract_with_daft(parquet_file: Path, is_optimized: bool) -> None:
    import daft  # an optional dependency, which the worker processes of the other measurements do not need

    # Daft's default is one process with every core. The optimized model is fastest with a process for each core.
    @daft.cls(**{"max_concurrency": CORE_COUNT, "use_process": True} if is_optimized else {})
    class FeatureExtractor:
        def __init__(self) -> None:
            self.embed_images = load_optimized_model() if is_optimized else load_eager_model()

        @daft.method.batch(
            return_dtype=daft.DataType.embedding(daft.DataType.float32(), 4096), batch_size=DAFT_BATCH_SIZE
        )
        def __call__(self, images):
            return list(self.embed_images(images.to_pylist()).astype(np.float32))

    images = daft.functions.decode_image(daft.col("image"), mode="RGB")
    if not is_optimized:
        images = daft.functions.resize(images, VGG16.image_size, VGG16.image_size)
    rows = daft.read_parquet(str(parquet_file)).select("source", FeatureExtractor()(images).alias("features"))
    rows.write_parquet(tempfile.mkdtemp(dir=parquet_file.parent))


@contextmanager
def open_indexed_job(parquet_file: Path) -> Iterator[tuple[JobContext, ImageIndex]]:
    """Yield a job with a new output directory beside `parquet_file`, and the index of that file's images."""
    output_directory = tempfile.mkdtemp(dir=parquet_file.parent)
    inputs = find_job_inputs(parquet_file, output_directory, SETTINGS)
    with (
        lock_output_directory(output_directory, "model") as lock,
        open_job(lock, SETTINGS, image_count=estimate_image_count(inputs)) as job,
    ):
        yield job, index_images(job, inputs)


def extract_with_viewgraph(parquet_file: Path) -> None:
    with open_indexed_job(parquet_file) as (job, image_index):
        Pipeline(job, image_index).get_output(StageName.FEATURES)


def measure_engine(
    extract_features: Callable[[Path], None], files: list[Path], scratch_directory: Path, reloads_model: bool
) -> Throughput:
    """Time `extract_features` on a Parquet file of `files`, after a first call on WARM_UP_IMAGE_COUNT of them.

    With `reloads_model`, the engine loads its model in every call. That counts as startup, so the time and the images
    of a second small call are subtracted.
    """
    warm_up_input = write_parquet_input(files[:WARM_UP_IMAGE_COUNT], scratch_directory)
    first_call_seconds = time_call(extract_features, warm_up_input)
    image_count = len(files)
    overhead_seconds = 0.0
    if reloads_model:
        image_count -= WARM_UP_IMAGE_COUNT
        overhead_seconds = time_call(extract_features, warm_up_input)
    seconds = time_call(extract_features, write_parquet_input(files, scratch_directory))
    images_per_second = image_count / (seconds - overhead_seconds)
    return Throughput(images_per_second, first_call_seconds - WARM_UP_IMAGE_COUNT / images_per_second)


def measure_array_throughput(backbone: Backbone, duration_seconds: float) -> float:
    """Return the images per second of `backbone` on one core, with an array that is already in memory."""
    runner = load_runner(prepare_backbone(backbone), TaskResources(thread_count=1))
    shape = (backbone.image_size, backbone.image_size, 3)
    batch = ImageBatch.from_images([np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)])
    runner.run_stretched(batch, backbone.image_size)
    image_count = 0
    start_time = time.monotonic()
    while time.monotonic() - start_time < duration_seconds:
        image_count += len(runner.run_stretched(batch, backbone.image_size))
    return image_count / (time.monotonic() - start_time)


def measure_spark_throughput(backbone: Backbone, files: list[Path], scratch_directory: Path) -> float:
    """Return the images per second of `backbone` in Spark, including reading, decoding and resizing `files`.

    The tasks are as large as `files` allows, as in the feature stage of a large build.
    """
    with open_indexed_job(write_parquet_input(files, scratch_directory)) as (job, image_index):
        runner = job.runner
        locations = select_locations(job.cache.read_output(image_index.output))
        load_backbone = distribute_weights(
            runner.spark, [backbone], SETTINGS.features.precision, SETTINGS.weights, SETTINGS.device
        )

        def run_partition(rows: pd.DataFrame) -> None:
            for records in batched(read_image_records(rows), CPU_BATCH_SIZE):
                images = [record.image for record in records if record.image is not None]
                run_stretched(load_backbone, backbone, ImageBatch.from_images(images))

        warm_up_count = 8 * CORE_COUNT
        warm_up_rows = locations.limit(warm_up_count).repartition(4 * CORE_COUNT)  # so that every worker gets a task
        runner.process_partitions("warm-up", warm_up_rows, warm_up_count, run_partition)
        partitions = runner.repartition_rows(locations, len(files), (len(files) // CORE_COUNT, IMAGES_PER_TASK[1]))
        return len(files) / time_call(runner.process_partitions, backbone.name, partitions, len(files), run_partition)


def check_spark_efficiency(
    backbone: Backbone, files: list[Path], duration_seconds: float, pool: Pool, scratch_directory: Path
) -> bool:
    """Compare the throughput of `backbone` in Spark with its mean throughput on arrays, measured before and after."""
    array_tasks = [(backbone, duration_seconds / 5)] * CORE_COUNT
    rate_before = sum(pool.starmap(measure_array_throughput, array_tasks))
    spark_rate = measure_spark_throughput(backbone, files[: round(rate_before * duration_seconds)], scratch_directory)
    rate_after = sum(pool.starmap(measure_array_throughput, array_tasks))
    array_rate = (rate_before + rate_after) / 2
    label = f"{backbone.file_stem}, {spark_rate:.1f} images per second in Spark, as a fraction of its rate on arrays"
    return check_target(label, spark_rate / array_rate, at_least=0.85)


def print_throughput(engine_name: str, throughput: Throughput, image_count: int) -> None:
    images_per_second, startup_seconds = throughput
    print(
        f"{engine_name}: {images_per_second:.1f} images per second after a startup of {startup_seconds:.1f} s, "
        f"or {startup_seconds + image_count / images_per_second:.0f} s for {image_count:,} images",
        flush=True,
    )


def run_benchmark(files: list[Path], eager_sample_size: int, duration_seconds: float, scratch_directory: Path) -> bool:
    """Return whether every target is met."""
    for backbone in BACKBONES:
        prepare_backbone(backbone)
    extract_eager = partial(extract_with_daft, is_optimized=False)
    daft_eager = measure_engine(extract_eager, files[:eager_sample_size], scratch_directory, reloads_model=True)
    print_throughput("Daft, fp32", daft_eager, len(files))
    extract_optimized = partial(extract_with_daft, is_optimized=True)
    daft_optimized = measure_engine(extract_optimized, files, scratch_directory, reloads_model=True)
    print_throughput("Daft, optimized", daft_optimized, len(files))

    start_time = time.monotonic()
    with (
        open_session(SETTINGS, scratch_directory / "spark.log"),
        multiprocessing.get_context("spawn").Pool(CORE_COUNT) as pool,
    ):
        session_seconds = time.monotonic() - start_time
        rate, startup_seconds = measure_engine(extract_with_viewgraph, files, scratch_directory, reloads_model=False)
        print_throughput("viewgraph", Throughput(rate, session_seconds + startup_seconds), len(files))
        results = [
            check_spark_efficiency(backbone, files, duration_seconds, pool, scratch_directory) for backbone in BACKBONES
        ]
    results.append(check_target("speedup over Daft in fp32", rate / daft_eager.images_per_second, at_least=5))
    results.append(check_target("speedup over Daft, optimized", rate / daft_optimized.images_per_second, at_least=1))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of JPEG files, with no subdirectories")
    parser.add_argument("--count", type=int, default=3000, help="the number of images")
    parser.add_argument("--eager-sample", type=int, default=208, help="the number of images on which fp32 is timed")
    parser.add_argument("--seconds", type=float, default=20, help="the duration of each backbone's run in Spark")
    arguments = parser.parse_args()
    files = sorted(arguments.images.iterdir())[: arguments.count]
    with tempfile.TemporaryDirectory() as scratch_directory:
        return 0 if run_benchmark(files, arguments.eager_sample, arguments.seconds, Path(scratch_directory)) else 1


if __name__ == "__main__":
    sys.exit(main())
