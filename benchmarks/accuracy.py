"""Measure accuracy on labelled datasets: python -m benchmarks.accuracy DATASET[=CATEGORY]... --out SCRATCH

A dataset is a directory with `images/` and `labels.csv`. Models stay in SCRATCH, so an interrupted run resumes.
"""

import argparse
from pathlib import Path

import viewgraph
from benchmarks import sets
from benchmarks.measure import enable_progress_logging
from viewgraph.report.evaluation_text import format_evaluation
from viewgraph.spark.session import open_session


def format_exclusion_rates(model: viewgraph.Model) -> str:
    """Format how many images of each kind that `sets.write_noisy_dataset` writes were excluded from `model`."""
    images = model.table("images").to_pandas()
    names = images.source.str.rpartition("/")[2]
    original_names = images.duplicate_of.str.rpartition("/")[2]
    # Of two near-duplicates the larger is kept, so either may be the excluded one.
    is_paired = names.str.removeprefix(sets.DUPLICATE_PREFIX) == original_names.str.removeprefix(sets.DUPLICATE_PREFIX)
    is_excluded = images.status != "ok"
    is_duplicate = names.str.startswith(sets.DUPLICATE_PREFIX)
    is_unrelated = names.str.startswith(sets.UNRELATED_PREFIX)
    is_close_up = names.str.startswith(sets.CLOSE_UP_PREFIX)
    is_outlier = is_unrelated | is_close_up
    is_original = ~(is_outlier | is_duplicate)
    return (
        f"excluded: {is_excluded[is_outlier].mean():.1%} of {is_outlier.sum()} outliers "
        f"(unrelated {is_excluded[is_unrelated].mean():.1%}, close-ups {is_excluded[is_close_up].mean():.1%}), "
        f"{is_paired.sum() / is_duplicate.sum():.1%} of {is_duplicate.sum()} near-duplicates, "
        f"{(is_excluded & ~is_paired)[is_original].mean():.1%} of {is_original.sum()} original images"
    )


def prepare_dataset(dataset: Path, arguments: argparse.Namespace) -> Path:
    """Return the directory of `dataset` after applying the options --sample, --mirrored and --junk, in that order."""
    parent = arguments.out / "sets"
    if arguments.sample:
        dataset = sets.write_sampled_dataset(dataset, parent / f"{dataset.name}-{arguments.sample}", arguments.sample)
    if arguments.mirrored:
        dataset = sets.write_mirrored_dataset(dataset, parent / f"{dataset.name}-mirrored")
    if arguments.junk:
        dataset = sets.write_noisy_dataset(dataset, parent / f"{dataset.name}-noisy", arguments.junk)
    return dataset


def evaluate_dataset(dataset: Path, category: str | None, arguments: argparse.Namespace) -> None:
    """Build a model of `dataset` with each seed, and print its metrics."""
    overrides = dict(assignment.split("=", 1) for assignment in arguments.set)
    for seed in range(arguments.seeds):
        settings = viewgraph.load_settings(arguments.conf, overrides | {"seed": seed})
        model = viewgraph.build(dataset / "images", arguments.out / dataset.name, settings, category=category)
        print(f"{dataset.name}, seed {seed}:", format_evaluation(viewgraph.evaluate(model, dataset / "labels.csv")))
        print("consistency checks:", model.manifest["angles"], flush=True)
        if arguments.junk:
            print(format_exclusion_rates(model), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="DATASET[=CATEGORY]")
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    parser.add_argument("--seeds", type=int, default=1, metavar="COUNT", help="build with this many seeds")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="use this many images of each dataset")
    parser.add_argument("--mirrored", action="store_true", help="flip every image horizontally")
    parser.add_argument(
        "--junk",
        nargs="+",
        type=Path,
        metavar="DIRECTORY",
        help="add close-ups, near-duplicates, and unrelated images from these directories",
    )
    parser.add_argument("--conf", metavar="FILE", help="a settings file")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    arguments = parser.parse_args()
    enable_progress_logging()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with open_session(viewgraph.Settings(), arguments.out / "spark.log"):  # one JVM for all the builds
        for dataset_argument in arguments.datasets:
            path, _, category = dataset_argument.partition("=")
            evaluate_dataset(prepare_dataset(Path(path), arguments), category or None, arguments)


if __name__ == "__main__":
    main()
