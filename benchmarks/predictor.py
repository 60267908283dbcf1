"""Time the predictor through each interface: python -m benchmarks.predictor MODEL IMAGES

MODEL has a category, and IMAGES is a directory of JPEG files of that category which it was not built from.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import Column, SparkSession
from pyspark.sql.types import DoubleType

import viewgraph
from benchmarks.measure import VIEWGRAPH_COMMAND, measure_command, time_call, warm_up_caches
from benchmarks.targets import check_target
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.loading import LocalBackboneLoader
from viewgraph.backbones.openvino_runner import OpenVinoRunner
from viewgraph.images.reading import load_image_record
from viewgraph.inference.labels import predict_labels
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.predictor import CPU_BATCH_SIZE, Predictor, map_batches
from viewgraph.ml import make_label_udf
from viewgraph.spark.session import open_session
from viewgraph.spark.worker import limit_threads

CORE_COUNT = os.process_cpu_count() or 1
WARM_UP_IMAGE_COUNT = 48  # for each core
EAGER_IMAGE_COUNT = 160
OVERHEAD_SIZES = [(500, 375), (1024, 768), (4032, 3024)]
REPETITION_COUNT = 3


def create_predictor(model_directory: Path, precision: str = "auto", has_student: bool = True) -> Predictor:
    """Return the model's predictor for one core."""
    limit_threads(1)
    pose_model = PoseModel.from_model(viewgraph.Model(model_directory))
    load_backbone = LocalBackboneLoader(precision, None, TaskResources(thread_count=1, device="cpu"))
    return Predictor(load_backbone, pose_model if has_student else replace(pose_model, student=None))


def label_jpegs(predictor: Predictor, jpegs: list[bytes]) -> list[float]:
    """Return the azimuth of each of `jpegs`."""
    records = (load_image_record(SimpleNamespace(id=0, source=None), jpeg) for jpeg in jpegs)
    batches = map_batches(partial(predict_labels, predictor), records, predictor.load_backbone)
    return [label["azimuth"] for batch in batches for label in batch]


def time_bare_worker(model_directory: Path, warm_up_jpegs: list[bytes], jpegs: list[bytes]) -> float:
    predictor = create_predictor(model_directory)
    label_jpegs(predictor, warm_up_jpegs)
    return time_call(label_jpegs, predictor, jpegs)


def measure_bare_rate(model_directory: Path, jpegs: list[bytes]) -> float:
    """Return the images per second of the predictor with no Spark, in a process for each core."""
    time_worker = partial(time_bare_worker, model_directory, jpegs[:WARM_UP_IMAGE_COUNT])
    with multiprocessing.get_context("spawn").Pool(CORE_COUNT) as pool:
        return len(jpegs) / max(pool.map(time_worker, [jpegs[start::CORE_COUNT] for start in range(CORE_COUNT)], 1))


def measure_udf_rate(
    spark: SparkSession, udf: Callable[[str], Column], jpegs: list[bytes], warm_up_count: int
) -> float:
    """Return the images per second of `udf` on a cached DataFrame with a partition for each core, after a warm-up."""

    def time_rows(rows: list[bytes]) -> float:
        images = spark.createDataFrame(pd.DataFrame({"content": rows})).repartition(CORE_COUNT).cache()
        images.count()
        return time_call(images.select(udf("content")).write.format("noop").mode("overwrite").save)

    time_rows(jpegs[: warm_up_count * CORE_COUNT])
    return len(jpegs) / time_rows(jpegs)


def make_eager_function(model_directory: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return the teacher alone, in eager PyTorch and fp32, for `predict_batch_udf`."""
    predictor = create_predictor(model_directory, "fp32", has_student=False)
    for backbone in predictor.pose_model.backbones:
        predictor.load_backbone(backbone)
    return lambda jpegs: np.array(label_jpegs(predictor, list(map(bytes, jpegs))), float)


def measure_overhead_ms(predictor: Predictor, jpegs: list[bytes]) -> float:
    """Return the milliseconds per image on one core, from bytes to label, with the networks' outputs replayed."""
    outputs = []
    run_image = OpenVinoRunner._run_image

    def record_output(runner: OpenVinoRunner, image: np.ndarray) -> np.ndarray:
        outputs.append(run_image(runner, image))
        return outputs[-1]

    with patch.object(OpenVinoRunner, "_run_image", record_output):
        label_jpegs(predictor, jpegs)
    replayed_outputs = cycle(outputs)
    with patch.object(OpenVinoRunner, "_run_image", lambda *_: next(replayed_outputs)):
        seconds = statistics.median(time_call(label_jpegs, predictor, jpegs) for _ in range(REPETITION_COUNT))
    return 1000 * seconds / len(jpegs)


def resize_jpeg(jpeg: bytes, size: tuple[int, int]) -> bytes:
    stream = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(size).save(stream, "JPEG", quality=88)
    return stream.getvalue()


def check_overhead(model_directory: Path, jpegs: list[bytes]) -> list[bool]:
    predictor = create_predictor(model_directory)
    samples = {size: [resize_jpeg(jpeg, size) for jpeg in jpegs[: 2 * CPU_BATCH_SIZE]] for size in OVERHEAD_SIZES}
    overheads = {size: measure_overhead_ms(predictor, sample) for size, sample in samples.items()}
    teacher = create_predictor(model_directory, has_student=False)
    teacher_overhead = measure_overhead_ms(teacher, samples[OVERHEAD_SIZES[0]][:CPU_BATCH_SIZE])
    print("ms outside the networks:", *(f"{size} {ms:.1f};" for size, ms in overheads.items()))
    print(f"with the teacher alone, {OVERHEAD_SIZES[0]}: {teacher_overhead:.1f}")
    return [check_target("ms outside the networks", overheads[OVERHEAD_SIZES[0]], at_most=2.5)]


def check_cold_start(model_directory: Path, file: Path) -> list[bool]:
    category = viewgraph.Model(model_directory).manifest["angles"]["category"]
    results = []
    for option, value in (("--model", model_directory), ("--category", category)):
        command = [*VIEWGRAPH_COMMAND, "label", file, option, value]
        seconds = statistics.median(measure_command(command).seconds for _ in range(REPETITION_COUNT))
        results.append(check_target(f"seconds for one photo with {option}", seconds, at_most=3))
    return results


def check_udf(model_directory: Path, jpegs: list[bytes]) -> list[bool]:
    bare_rate = measure_bare_rate(model_directory, jpegs)
    with open_session(viewgraph.Settings(), None) as spark:
        udf_rate = measure_udf_rate(spark, make_label_udf(model_directory), jpegs, WARM_UP_IMAGE_COUNT)
        make_function = partial(make_eager_function, model_directory)
        eager_udf = predict_batch_udf(make_function, return_type=DoubleType(), batch_size=CPU_BATCH_SIZE)
        eager_rate = measure_udf_rate(spark, eager_udf, jpegs[:EAGER_IMAGE_COUNT], 2)
    print(f"images per second: bare predictor {bare_rate:.1f}, UDF {udf_rate:.1f}, eager teacher {eager_rate:.1f}")
    return [
        check_target("UDF, fraction of the bare predictor's rate", udf_rate / bare_rate, at_least=0.85),
        check_target("UDF, speedup over the eager teacher", udf_rate / eager_rate, at_least=10),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=3000, help="the number of images to label")
    arguments = parser.parse_args()
    model_directory = arguments.model.resolve()
    files = sorted(arguments.images.rglob("*.jpg"))[: arguments.count]
    jpegs = [file.read_bytes() for file in files]
    warm_up_caches(viewgraph.Model(model_directory).manifest["angles"]["category"])
    results = [
        *check_cold_start(model_directory, files[0]),
        *check_udf(model_directory, jpegs),
        *check_overhead(model_directory, jpegs),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
