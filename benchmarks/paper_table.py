"""Reproduce the paper's table of path ordering (equation 7): python -m benchmarks.paper_table DATA --out SCRATCH

DATA holds a labelled dataset `pascal-CATEGORY` for each of the paper's five categories. Each is built twice: with
conf/paper.toml and no category, as in the paper, and with the default settings and its category. Models stay in
SCRATCH, so an interrupted run resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import viewgraph
from benchmarks.measure import enable_progress_logging
from viewgraph.evaluation.ordering import compute_wilson_interval
from viewgraph.spark.session import open_session

CATEGORIES = ["aeroplane", "bicycle", "chair", "bus", "car"]
PUBLISHED_PERCENTAGES = {  # by path method, in the order of CATEGORIES
    "tree": [86.2, 87.5, 61.5, 77.8, 74.1],
    "greedy": [81.8, 84.9, 70.6, 77.2, 74.5],
}
SETTINGS_FILES = {"paper": Path(__file__).parents[1] / "conf" / "paper.toml", "defaults": None}  # by profile

type Metrics = dict[str, Any]  # from `compute_ordering_metrics`
type Orderings = list[dict[str, Metrics]]  # for each of CATEGORIES, by path method


def evaluate_profile(profile: str, arguments: argparse.Namespace) -> Orderings:
    """Build a model of each category with the settings of `profile`, and return the ordering metrics."""
    overrides = dict(assignment.split("=", 1) for assignment in arguments.set)
    settings = viewgraph.load_settings(SETTINGS_FILES[profile], overrides)
    orderings = []
    for category in CATEGORIES:
        dataset = arguments.data / f"pascal-{category}"
        model_directory = arguments.out / profile / dataset.name
        given_category = None if profile == "paper" else category
        model = viewgraph.build(dataset / "images", model_directory, settings, category=given_category)
        orderings.append(viewgraph.evaluate(model, dataset / "labels.csv")["ordering"])
    return orderings


def format_cell(dataset_metrics: list[Metrics]) -> str:
    """Format the percentage of correctly ordered pairs, its 95% interval and the pair count, pooled over datasets."""
    pair_count = sum(metrics["pairs"] for metrics in dataset_metrics)
    if not pair_count:
        return "no pairs"
    correct_count = sum(metrics["pairs"] * (metrics["accuracy"] or 0) for metrics in dataset_metrics)
    low, high = compute_wilson_interval(round(correct_count), pair_count)
    return f"{100 * correct_count / pair_count:.1f} ({100 * low:.0f}–{100 * high:.0f}), {pair_count}"


def format_table(orderings_by_profile: dict[str, Orderings]) -> str:
    """Format the published and the measured results as a Markdown table."""
    header = ["", *CATEGORIES, "All five"]
    rows = [header, ["---"] * len(header)]
    for method, percentages in PUBLISHED_PERCENTAGES.items():
        rows.append([f"`{method}`, published", *map(str, percentages), ""])
        for profile, orderings in orderings_by_profile.items():
            dataset_metrics = [ordering[method] for ordering in orderings]
            cells = [format_cell([metrics]) for metrics in dataset_metrics]
            rows.append([f"`{method}`, {profile}", *cells, format_cell(dataset_metrics)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    parser.add_argument("--only", action="append", choices=SETTINGS_FILES, help="run only this profile")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting; features.precision=auto is 3.5 times as fast",
    )
    arguments = parser.parse_args()
    enable_progress_logging()
    arguments.out.mkdir(parents=True, exist_ok=True)
    profiles = arguments.only or list(SETTINGS_FILES)
    with open_session(viewgraph.Settings(), arguments.out / "spark.log"):  # one JVM for all the builds
        print(format_table({profile: evaluate_profile(profile, arguments) for profile in profiles}))


if __name__ == "__main__":
    main()
