"""Time `evaluate` on images that all have the same file name: python -m benchmarks.label_matching

The baseline is a tenth as many images in the same run. Each time is that of the whole command.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import VIEWGRAPH_COMMAND, measure_command
from benchmarks.targets import check_target
from viewgraph.storage.parquet import write_pandas_table
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.versions import REPORT_FILE_NAME, lock_output_directory, publish_version


def write_result(images: pd.DataFrame, output_directory: Path) -> None:
    """Write a result of `assign` that has only the table `images` and a minimal manifest."""

    def write_version(version_directory: StoragePath, header: dict[str, Any]) -> dict[str, Any]:
        write_pandas_table(images, version_directory / "images")
        (version_directory / REPORT_FILE_NAME).touch()
        return header | {
            "inputs": "synthetic",
            "settings": {},
            "versions": {},
            "angles": {"category": None, "doubts": [], "to_label": []},
            "devices": {},
            "stages": {},
            "counts": {"photos": len(images), "status": {"ok": len(images)}},
        }

    with lock_output_directory(output_directory, "result") as lock:
        publish_version(lock, "synthetic", write_version, keep_count=1)


def time_evaluate(image_count: int) -> float:
    """Return the seconds that `evaluate` takes on a result whose images are named `listing-N/01.jpg`."""
    files = [f"listing-{index}/01.jpg" for index in range(image_count)]
    azimuths = np.random.default_rng(0).uniform(0, 360, image_count)
    images = pd.DataFrame({"source": [f"/photos/{file}" for file in files], "azimuth": azimuths, "confidence": 0.9})
    with tempfile.TemporaryDirectory() as directory:
        result_directory = Path(directory, "result")
        labels_file = Path(directory, "labels.csv")
        write_result(images, result_directory)
        pd.DataFrame({"file": files, "azimuth": azimuths}).to_csv(labels_file, index=False)
        return measure_command([*VIEWGRAPH_COMMAND, "evaluate", result_directory, "--labels", labels_file]).seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="the number of images")
    image_count = parser.parse_args().count
    baseline_seconds = time_evaluate(image_count // 10)
    seconds = time_evaluate(image_count)
    results = [
        check_target("time ratio for ten times the images", seconds / baseline_seconds, at_most=10),
        check_target(f"seconds for {image_count:,} images", seconds, at_most=10),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
