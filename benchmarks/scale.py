"""Measure how a build scales, and the cost of a refresh: python -m benchmarks.scale DATASET CATEGORY --out SCRATCH"""

import argparse
import sys
from pathlib import Path

import viewgraph
from benchmarks import sets
from benchmarks.measure import VIEWGRAPH_COMMAND, Measurement, format_stage_timings, measure_command, warm_up_caches
from benchmarks.targets import check_target
from viewgraph.core.angles import subtract_angles

SMALL_IMAGE_COUNT = 3_000
LARGE_IMAGE_COUNT = 30_000
MAX_REFRESH_PERCENTAGES = {SMALL_IMAGE_COUNT: 15, LARGE_IMAGE_COUNT: 5}  # of the build's time
ADDED_FRACTION = 0.01  # of the images, that a refresh adds


def measure_job(label: str, job_arguments: list[object], model_directory: Path) -> Measurement:
    """Run a job that writes `model_directory`, and print its time, its memory and the time of each stage."""
    measurement = measure_command([*VIEWGRAPH_COMMAND, *job_arguments])
    timings = format_stage_timings(viewgraph.Model(model_directory).manifest["stages"])
    print(f"{label}: {measurement.seconds:.0f} s, peak {measurement.peak_gb:.2f} GB ({timings})", flush=True)
    return measurement


def measure_build(label: str, image_directory: Path, category: str, model_directory: Path) -> Measurement:
    # The augmented copies would otherwise be excluded as near-duplicates. Their search still runs, and is timed.
    options = ["--category", category, "--set", "duplicates.set_aside=false", "--out", model_directory]
    return measure_job(label, ["build", image_directory, *options], model_directory)


def check_azimuth_agreement(refreshed_directory: Path, rebuilt_directory: Path) -> bool:
    """Return whether the refreshed model's azimuths are close to those of a new build of the same images."""
    refreshed_azimuths = viewgraph.Model(refreshed_directory).table("images").to_pandas().azimuth
    rebuilt_azimuths = viewgraph.Model(rebuilt_directory).table("images").to_pandas().azimuth
    differences = subtract_angles(refreshed_azimuths, rebuilt_azimuths).abs().dropna()
    print(f"within 10° of the rebuild: {(differences < 10).mean():.1%} of {len(differences):,}")
    return check_target("median difference from the rebuild, in degrees", differences.median(), at_most=2)


def measure_size(image_count: int, arguments: argparse.Namespace) -> tuple[Measurement, bool]:
    """Build and refresh `image_count` images. Return the build's cost, and whether the refresh meets its targets."""
    directory = arguments.out / str(image_count)
    image_directory = directory / "images"
    model_directory = directory / "model"
    sets.append_augmented_images(arguments.dataset, directory, range(image_count))
    build = measure_build(f"build of {image_count:,}", image_directory, arguments.category, model_directory)

    new_indices = range(image_count, round(image_count * (1 + ADDED_FRACTION)))
    sets.append_augmented_images(arguments.dataset, directory, new_indices)
    refresh = measure_job(f"refresh of {image_count:,}", ["refresh", model_directory, image_directory], model_directory)
    percentage = 100 * refresh.seconds / build.seconds
    results = [check_target("refresh time, % of the build", percentage, at_most=MAX_REFRESH_PERCENTAGES[image_count])]
    print(f"within 30°: {viewgraph.evaluate(model_directory, directory / 'labels.csv')['azimuth']['within_30']:.1%}")

    if image_count <= arguments.rebuild_up_to:
        measure_build(f"rebuild of {image_count:,}", image_directory, arguments.category, directory / "rebuilt")
        results.append(check_azimuth_agreement(model_directory, directory / "rebuilt"))
    return build, all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a directory with images/ and labels.csv")
    parser.add_argument("category")
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH", help="a new directory")
    parser.add_argument(
        "--rebuild-up-to",
        type=int,
        default=LARGE_IMAGE_COUNT,
        metavar="COUNT",
        help="compare the refresh with a rebuild only up to this many images",
    )
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    warm_up_caches(arguments.category)
    small_build, is_small_refresh_ok = measure_size(SMALL_IMAGE_COUNT, arguments)
    large_build, is_large_refresh_ok = measure_size(LARGE_IMAGE_COUNT, arguments)
    results = [
        is_small_refresh_ok,
        is_large_refresh_ok,
        check_target("time ratio for ten times the images", large_build.seconds / small_build.seconds, at_most=11),
        check_target("memory ratio for ten times the images", large_build.peak_gb / small_build.peak_gb, at_most=1.5),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
