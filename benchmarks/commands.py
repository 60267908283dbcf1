"""Time every command through every interface: python -m benchmarks.commands DATASET CATEGORY SCULPTURES --out SCRATCH

DATASET is a labelled dataset of CATEGORY, and SCULPTURES holds `gallery/`, `queries/` and `queries.csv`. Each cell of
the output is seconds and peak GB. The command line and spark-submit start a new process for each command. Python is
one process with a running Spark session, as in a notebook, so its memory includes what earlier calls allocated.
`flickr` and `fetch` are omitted, since they are bound by the network.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil

import viewgraph
from benchmarks import sets
from benchmarks.measure import (
    VIEWGRAPH_COMMAND,
    Measurement,
    measure_command,
    time_call,
    track_peak_memory,
    warm_up_caches,
)
from benchmarks.targets import check_target
from viewgraph.cli.arguments import parse_arguments
from viewgraph.cli.submit import JOB_NAMES
from viewgraph.spark.session import open_session

SUBMIT_SCRIPT = Path(__file__).parents[1] / "spark-submit.sh"
INTERFACES = ["command", "spark-submit", "python"]
METHOD_OPTIONS = ["--method=auto", "--method=sift-ransac"]
SMALL_BUILD_IMAGE_COUNT = 200


@dataclass(frozen=True)
class InputSize:
    image_count: int  # `assign` and `refresh` get a fifth as many new images
    object_count: int
    views_per_object: int
    clip_count: int


INPUT_SIZES = {
    "small": InputSize(image_count=50, object_count=2, views_per_object=12, clip_count=2),
    "large": InputSize(image_count=600, object_count=5, views_per_object=36, clip_count=16),
}


def write_image_inputs(dataset: Path, size: InputSize, input_directory: Path) -> None:
    """Write the datasets `dataset` and `new` in `input_directory`."""
    sets.write_sampled_dataset(dataset, input_directory / "dataset", size.image_count)
    unmirrored = sets.write_sampled_dataset(dataset, input_directory / "unmirrored", size.image_count // 5)
    sets.write_mirrored_dataset(unmirrored, input_directory / "new")


def write_video_inputs(sculptures: Path, size: InputSize, input_directory: Path) -> None:
    """Write `objects/`, `clips/` and `clips.csv` in `input_directory`."""
    object_names = sorted(path.name for path in (sculptures / "gallery").iterdir())[: size.object_count]
    for name in object_names:
        object_directory = input_directory / "objects" / name
        object_directory.mkdir(parents=True)
        for file in sorted((sculptures / "gallery" / name).iterdir())[: size.views_per_object]:
            shutil.copy(file, object_directory)
    labels = pd.read_csv(sculptures / "queries.csv")
    labels = labels[labels.object.isin(object_names)].head(size.clip_count)
    (input_directory / "clips").mkdir()
    for file_name in labels.file:
        shutil.copy(sculptures / "queries" / file_name, input_directory / "clips")
    labels.to_csv(input_directory / "clips.csv", index=False)


def list_commands(input_directory: Path, output_directory: Path, category: str) -> dict[str, list[object]]:
    """Return each command's arguments, by its name. Later commands read the outputs of earlier ones."""
    dataset = input_directory / "dataset"
    images = dataset / "images"
    new_images = input_directory / "new" / "images"
    clips = input_directory / "clips"
    model = output_directory / "model"
    gallery = output_directory / "gallery"
    return {
        "ingest": [images, "--out", output_directory / "packed"],
        "build": [images, "--out", model, "--category", category],
        "label": [new_images, "--model", model],
        "assign": [model, new_images, "--out", output_directory / "result"],
        "refresh": [model, images, new_images],
        "rollback": [model],
        "export": [model, "images"],
        "evaluate": [model, "--labels", dataset / "labels.csv"],
        "pick": [model, "--group", "folder", "--azimuth", "front"],
        "report": [model],
        "compare-features": [dataset],
        "enroll": [input_directory / "objects", "--out", gallery],
        "recognize": [gallery, clips],
        "compare-methods": [gallery, clips, "--labels", input_directory / "clips.csv", *METHOD_OPTIONS],
        "demo": ["--out", output_directory / "demo"],
    }


def is_applicable(command_name: str, interface: str, size_name: str) -> bool:
    if interface == "spark-submit" and command_name not in JOB_NAMES:
        return False
    return command_name != "demo" or size_name == "small"  # `demo` has no input, so it runs at one size


def measure_through_interface(interface: str, command_name: str, command_arguments: list[object]) -> Measurement:
    if interface == "command":
        return measure_command([*VIEWGRAPH_COMMAND, command_name, *command_arguments])
    if interface == "spark-submit":
        return measure_command([SUBMIT_SCRIPT, command_name, "--master", "local[*]", "--", *command_arguments])
    # Parsing is not timed. What remains is one call of the command's Python function.
    parsed, settings = parse_arguments([command_name, *map(str, command_arguments)])
    with track_peak_memory(psutil.Process()) as get_peak_gb, contextlib.redirect_stdout(io.StringIO()):
        return Measurement(time_call(parsed.run, parsed, settings), get_peak_gb())


def measure_commands(interface: str, size_name: str, arguments: argparse.Namespace) -> dict[str, str]:
    """Run the commands through `interface` on the inputs of `size_name`, and return a table cell for each."""
    output_directory = arguments.out / f"{size_name}-{interface}"
    commands = list_commands(arguments.out / size_name, output_directory, arguments.category)
    cells = {}
    for name, command_arguments in commands.items():
        if is_applicable(name, interface, size_name) and name not in arguments.skip:
            seconds, peak_gb = measure_through_interface(interface, name, command_arguments)
            cells[name] = f"{seconds:.1f} s, {peak_gb:.1f}"
            print(f"{name}, {interface}, {size_name}: {cells[name]}", flush=True)
    return cells


def print_command_table(arguments: argparse.Namespace) -> None:
    for size_name in arguments.sizes:
        write_image_inputs(arguments.dataset, INPUT_SIZES[size_name], arguments.out / size_name)
        write_video_inputs(arguments.sculptures, INPUT_SIZES[size_name], arguments.out / size_name)
    columns = {}
    for interface in arguments.interfaces:
        with contextlib.ExitStack() as stack:
            if interface == "python":
                stack.enter_context(open_session(viewgraph.Settings(), arguments.out / "spark.log"))
            for size_name in arguments.sizes:
                columns[f"{interface}, {size_name}"] = measure_commands(interface, size_name, arguments)
    print(pd.DataFrame(columns).fillna("").to_string())


def check_latency_targets(dataset: Path, category: str, scratch_directory: Path) -> bool:
    """Return whether a small build, `--help` and a usage error all meet their targets."""
    sample = sets.write_sampled_dataset(dataset, scratch_directory / "sample", SMALL_BUILD_IMAGE_COUNT)
    results = []
    for variant, options in {"without a category": [], "with a category": ["--category", category]}.items():
        model_directory = scratch_directory / f"sample {variant}"
        build = measure_command([*VIEWGRAPH_COMMAND, "build", sample / "images", "--out", model_directory, *options])
        label = f"seconds to build {SMALL_BUILD_IMAGE_COUNT} images {variant}"
        results.append(check_target(label, build.seconds, at_most=60))
    for label, argument in {"--help": "--help", "a usage error": "build"}.items():
        seconds = time_call(subprocess.run, [*VIEWGRAPH_COMMAND, argument], capture_output=True)
        results.append(check_target(f"seconds for {label}", seconds, at_most=0.3))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("category")
    parser.add_argument("sculptures", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH", help="a new directory")
    parser.add_argument("--sizes", nargs="+", choices=INPUT_SIZES, default=list(INPUT_SIZES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--skip", nargs="+", default=[], metavar="COMMAND")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    warm_up_caches(arguments.category)
    print_command_table(arguments)
    return 0 if check_latency_targets(arguments.dataset, arguments.category, arguments.out) else 1


if __name__ == "__main__":
    sys.exit(main())
