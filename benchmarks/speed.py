"""Compare `build` and `assign` with the baseline, in one run: python -m benchmarks.speed IMAGES CATEGORY"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import viewgraph
from benchmarks.baseline import BATCH_SIZE, load_eager_vgg, time_baseline
from benchmarks.measure import VIEWGRAPH_COMMAND, Measurement, measure_command, time_call, warm_up_caches
from benchmarks.targets import check_target
from viewgraph.spark.session import open_session

EAGER_BATCH_COUNT = 4
LABELLER_WARM_UP_COUNT = 32
LABELLER_IMAGE_COUNT = 200


def write_mirrored_images(files: list[Path], output_directory: Path) -> None:
    output_directory.mkdir()
    for file in files:
        ImageOps.mirror(Image.open(file)).save(output_directory / file.name, quality=92)


def measure_job(job_arguments: list[object], output_directory: Path) -> Measurement:
    measurement = measure_command([*VIEWGRAPH_COMMAND, *job_arguments, "--out", output_directory])
    print(f"{output_directory.name}: {measurement.seconds:.0f} s, peak {measurement.peak_gb:.1f} GB", flush=True)
    return measurement


def measure_eager_throughput() -> float:
    """Return the images per second of eager VGG16 on every core, with no decoding."""
    embed_images = load_eager_vgg(os.process_cpu_count() or 1)
    batch = np.zeros((BATCH_SIZE, 224, 224, 3), np.uint8)
    embed_images(batch)
    seconds = sum(time_call(embed_images, batch) for _ in range(EAGER_BATCH_COUNT))
    return EAGER_BATCH_COUNT * BATCH_SIZE / seconds


def measure_labeller_throughput(model_directory: Path, files: list[Path]) -> float:
    """Return the images per second of `Labeller.label_all`, after a warm-up."""
    labeller = viewgraph.Labeller(model_directory)
    labeller.label_all(files[-LABELLER_WARM_UP_COUNT:])
    timed_files = files[:LABELLER_IMAGE_COUNT]
    return len(timed_files) / time_call(labeller.label_all, timed_files)


def run_benchmark(image_directory: Path, category: str, scratch_directory: Path) -> bool:
    """Return whether every target is met."""
    files = sorted(image_directory.iterdir())
    new_image_directory = scratch_directory / "mirrored"  # images that are not in the model
    write_mirrored_images(files, new_image_directory)
    warm_up_caches(category)

    graph_model = scratch_directory / "build"
    azimuth_model = scratch_directory / "build-with-category"
    graph_build = measure_job(["build", image_directory], graph_model)
    azimuth_build = measure_job(["build", image_directory, "--category", category], azimuth_model)
    assign = measure_job(["assign", azimuth_model, new_image_directory], scratch_directory / "assign")
    manifest = viewgraph.Model(graph_model).manifest
    feature_seconds = manifest["stages"]["features"]["seconds"]
    print(f"build: features {feature_seconds:.0f} s, {manifest['counts']['warps']} warps")

    with open_session(viewgraph.Settings(), scratch_directory / "spark.log") as spark:
        baseline = time_baseline(spark, files, manifest["counts"]["nodes"])
    print(f"baseline, extrapolated: features {baseline.feature_seconds:.0f} s, build {baseline.build_seconds:.0f} s")
    eager_rate = measure_eager_throughput()
    labeller_rate = measure_labeller_throughput(azimuth_model, sorted(new_image_directory.iterdir()))
    print(f"images per second: eager VGG16 {eager_rate:.1f}, Labeller {labeller_rate:.1f}")
    results = [
        check_target("features, speedup", baseline.feature_seconds / feature_seconds, at_least=6),
        check_target("build, speedup", baseline.build_seconds / graph_build.seconds, at_least=40),
        check_target("build, peak GB", graph_build.peak_gb, at_most=8),
        check_target("build with a category, speedup", baseline.build_seconds / azimuth_build.seconds, at_least=15),
        check_target("assign, speedup over eager VGG16", len(files) / assign.seconds / eager_rate, at_least=2),
    ]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of JPEG files, with no subdirectories")
    parser.add_argument("category", help="the category of the objects in the images")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the models in this new directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = arguments.keep or Path(temporary_directory, "work")
        scratch_directory.mkdir(parents=True)
        return 0 if run_benchmark(arguments.images, arguments.category, scratch_directory) else 1


if __name__ == "__main__":
    sys.exit(main())
