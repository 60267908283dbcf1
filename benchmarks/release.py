"""Compare builds and labelling with release 0.1.0: python -m benchmarks.release DATA --out SCRATCH

DATA holds `cars` and `pascal-chair`. The release is extracted from git, and runs in this environment. Each finished
measurement is stored in SCRATCH, so an interrupted run resumes.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import sets
from benchmarks.measure import VIEWGRAPH_COMMAND, measure_command, warm_up_caches
from benchmarks.targets import check_target

REPOSITORY_ROOT = Path(__file__).parents[1]
RELEASE_COMMIT = "8cf2e80"
NEW_IMAGE_COUNT = 3000
LARGE_IMAGE_COUNT = 30_000
RELEASE_WARM_UP_CODE = "from benchmarks.measure import warm_caches; warm_caches('car'); warm_caches('chair')"


class Comparison:
    """Runs commands with the release or with this checkout, each once."""

    def __init__(self, data_directory: Path, scratch_directory: Path, sample_size: int) -> None:
        self.cars = data_directory / "cars"
        self.chairs = data_directory / "pascal-chair"
        self.scratch_directory = scratch_directory
        self.sample_size = sample_size
        self.checkouts = {"release": scratch_directory / "checkout", "current": REPOSITORY_ROOT}

    def time_command(self, version: str, name: str, *arguments: object) -> float:
        """Return the seconds that `version` takes for the command. A job writes to the directory `version`-`name`."""
        output_directory = self.scratch_directory / f"{version}-{name}"
        result_file = output_directory.with_suffix(".json")
        if not result_file.exists():
            shutil.rmtree(output_directory, ignore_errors=True)
            output_options = [] if arguments[0] == "label" else ["--out", output_directory]
            with contextlib.chdir(self.checkouts[version]):  # `python -m` imports from the working directory
                measurement = measure_command([*VIEWGRAPH_COMMAND, *arguments, *output_options])
            result_file.write_text(json.dumps(measurement._asdict()))
        result = json.loads(result_file.read_text())
        print(f"{version} {name}: {result['seconds']:.0f} s, peak {result['peak_gb']:.1f} GB", flush=True)
        return result["seconds"]

    def read_stage_seconds(self, version: str, name: str, stage: str) -> float:
        manifest = json.loads((self.scratch_directory / f"{version}-{name}" / "manifest.json").read_text())
        return manifest["stages"][stage]["seconds"]

    def write_new_cars(self, image_count: int) -> Path:
        """Return a directory of `image_count` augmented copies of the cars."""
        directory = self.scratch_directory / f"new-cars-{image_count}"
        if not (directory / "labels.csv").exists():
            sets.append_augmented_images(self.cars, directory, range(image_count))
        return directory / "images"

    def time_chair_build(self, version: str) -> float:
        return self.time_command(version, "chairs", "build", self.chairs / "images", "--category", "chair")

    def time_car_build(self, version: str) -> float:
        return self.time_command(version, "cars", "build", self.cars / "images", "--category", "car")

    def time_assign(self, version: str, image_count: int) -> float:
        """Return the seconds of `assign` on `image_count` new cars. The feature stage is scaled from a sample."""
        self.time_car_build(version)
        model = self.scratch_directory / f"{version}-cars"
        seconds = self.time_command(version, "assign", "assign", model, self.write_new_cars(self.sample_size))
        feature_seconds = self.read_stage_seconds(version, "assign", "features")
        return seconds + feature_seconds * (image_count / self.sample_size - 1)

    def time_labelling(self, version: str) -> float:
        if version == "release":
            return self.time_assign(version, NEW_IMAGE_COUNT)
        self.time_car_build(version)
        model = self.scratch_directory / f"{version}-cars"
        return self.time_command(version, "label", "label", self.write_new_cars(NEW_IMAGE_COUNT), "--model", model)

    def time_large_build(self, version: str) -> float:
        """Return the seconds to build 30,000 cars. The release's are those of 3,000, with `assign` of the others."""
        if version == "release":
            return self.time_car_build(version) + self.time_assign(version, LARGE_IMAGE_COUNT - NEW_IMAGE_COUNT)
        images = self.write_new_cars(LARGE_IMAGE_COUNT)
        return self.time_command(version, "large", "build", images, "--category", "car", "--set=duplicates.set_aside=0")

    def prepare_version(self, version: str) -> None:
        """Extract the release, and fill the caches of `version`, so that no measurement includes a conversion."""
        if version == "current":
            warm_up_caches("car")
            warm_up_caches("chair")
            return
        if not self.checkouts[version].exists():
            archive = self.scratch_directory / "release.tar"
            subprocess.run(["git", "archive", "--output", archive, RELEASE_COMMIT], cwd=REPOSITORY_ROOT, check=True)
            shutil.unpack_archive(archive, self.checkouts[version])
        with contextlib.chdir(self.checkouts[version]):
            subprocess.run([sys.executable, "-c", RELEASE_WARM_UP_CODE], check=True)


# The measurement and the target speedup of each workload.
WORKLOADS = {
    "chairs": (Comparison.time_chair_build, 2),
    "cars": (Comparison.time_car_build, 2),
    "label": (Comparison.time_labelling, 6),
    "large": (Comparison.time_large_build, 2.5),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the datasets")
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sample", type=int, default=500, help="the number of images in the release's `assign`")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(arguments.data.resolve(), arguments.out.resolve(), arguments.sample)
    for version in comparison.checkouts:
        comparison.prepare_version(version)
    results = []
    for name in arguments.workloads:
        time_workload, target = WORKLOADS[name]
        speedup = time_workload(comparison, "release") / time_workload(comparison, "current")
        results.append(check_target(f"{name}, speedup over the release", speedup, at_least=target))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
