"""Define and parse the commands and options of the command line."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import viewgraph
from viewgraph.cli import commands
from viewgraph.core.errors import UserError
from viewgraph.storage.tables import TABLE_SORT_COLUMNS

if TYPE_CHECKING:
    from viewgraph.core.settings import Settings

type CommandHandler = Callable[[argparse.Namespace, Settings], None]
type Subparsers = argparse._SubParsersAction[Parser]


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UserError instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    """Return the arguments, whose attribute `run` is the command's handler, and the settings that they specify."""
    arguments = build_parser().parse_args(argv)
    overrides = {}
    for assignment in arguments.set:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, not {assignment!r}.")
        overrides[key.strip()] = value.strip()
    return arguments, viewgraph.load_settings(arguments.conf, overrides)


def build_parser() -> Parser:
    parser = Parser(
        prog="viewgraph", description="Estimate the viewpoint of photos, and recognize objects in video clips."
    )
    parser.add_argument("--version", action="version", version=f"viewgraph {viewgraph.__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    _add_model_commands(subparsers)
    _add_analysis_commands(subparsers)
    _add_input_commands(subparsers)
    _add_video_commands(subparsers)
    _add_setup_commands(subparsers)
    return parser


def _add_command(subparsers: Subparsers, name: str, handler: CommandHandler, summary: str) -> Parser:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.add_argument("--conf", metavar="FILE", help="a TOML file of settings")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="one setting; may be repeated")
    parser.set_defaults(run=handler)
    return parser


def _add_model_commands(subparsers: Subparsers) -> None:
    summary = "Render example photos and videos, and run build, enroll and recognize on them."
    parser = _add_command(subparsers, "demo", commands.run_demo, summary)
    parser.add_argument("--out", default="viewgraph-demo", metavar="DIR", help="the output directory")

    summary = "Print the azimuth of each photo as CSV, with no build and no JVM."
    parser = _add_command(subparsers, "label", commands.run_label, summary)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="photos, directories, Parquet, Delta or WebDataset")
    parser.add_argument("--category", action="append", metavar="NOUN", help="the object category, such as car")
    parser.add_argument("--model", metavar="MODEL", help="a model built from similar photos, which is faster")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")

    summary = "Build the view graph and azimuths of photos of one object category."
    parser = _add_command(subparsers, "build", commands.run_build, summary)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="photo directories, Parquet, Delta or WebDataset")
    parser.add_argument("--out", required=True, metavar="MODEL", help="a new directory, or a model to rebuild")
    parser.add_argument(
        "--category", action="append", metavar="NOUN", help="the object category, such as car; enables azimuths"
    )
    parser.add_argument("--anchors", metavar="CSV", help="a few known azimuths, with the columns file and azimuth")

    summary = "Label new photos with a model, without modifying it."
    parser = _add_command(subparsers, "assign", commands.run_assign, summary)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="photos, photo directories or Parquet")
    parser.add_argument("--out", required=True, metavar="RESULT", help="the output directory")

    summary = "Update a model to match its photo collection, and print a JSON summary."
    parser = _add_command(subparsers, "refresh", commands.run_refresh, summary)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="the whole collection, not only the new photos")
    parser.add_argument("--refit", action="store_true", help="refit even if the collection has not drifted")
    parser.add_argument("--anchors", metavar="CSV", help="refit to these known azimuths instead of the stored ones")

    summary = "Make an earlier version of a model or a gallery the current one."
    parser = _add_command(subparsers, "rollback", commands.run_rollback, summary)
    parser.add_argument("model", metavar="MODEL|GALLERY")
    parser.add_argument("--to", type=int, metavar="VERSION", help="by default, the one that the current one replaced")


def _add_analysis_commands(subparsers: Subparsers) -> None:
    summary = "Print each group's best photo for an azimuth, and its missing views, as CSV."
    parser = _add_command(subparsers, "pick", commands.run_pick, summary)
    parser.add_argument("model", metavar="MODEL|RESULT")
    parser.add_argument("--group", required=True, metavar="COLUMN", help="a column of the input, or `folder`")
    parser.add_argument("--azimuth", required=True, metavar="ANGLE", help="degrees, or a sector such as front-left")

    parser = _add_command(subparsers, "export", commands.run_export, "Print a table as CSV.")
    parser.add_argument("model", metavar="MODEL|RESULT")
    parser.add_argument("table", choices=TABLE_SORT_COLUMNS)

    parser = _add_command(subparsers, "report", commands.run_report, "Regenerate report.html.")
    parser.add_argument("model", metavar="MODEL|RESULT")

    parser = _add_command(subparsers, "evaluate", commands.run_evaluate, "Score a model against ground-truth azimuths.")
    parser.add_argument("model", metavar="MODEL|RESULT")
    ground_truth = parser.add_mutually_exclusive_group(required=True)
    ground_truth.add_argument("--labels", metavar="CSV", help="with the columns file and azimuth")
    ground_truth.add_argument(
        "--reference", metavar="SET", help="estimate the scores from other photos: a directory with a labels.csv"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")

    summary = "Score each kind of feature at retrieving photos with the same viewpoint."
    parser = _add_command(subparsers, "compare-features", commands.run_compare_features, summary)
    parser.add_argument("sets", nargs="+", metavar="SET", help="for each category, a photo directory with a labels.csv")
    parser.add_argument("--background", metavar="INPUT", help="photos of other categories, to add as distractors")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--report", metavar="PAGE", help="also write an HTML page with the plot")


def _add_input_commands(subparsers: Subparsers) -> None:
    parser = _add_command(subparsers, "ingest", commands.run_ingest, "Pack photo files into a Parquet table.")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="photos or photo directories")
    parser.add_argument("--out", required=True, metavar="PARQUET", help="a new directory, or a table to add to")

    summary = "Download the results of a Flickr search as Parquet. The API key is read from FLICKR_API_KEY."
    parser = _add_command(subparsers, "flickr", commands.run_flickr, summary)
    parser.add_argument("text", metavar="TEXT", help="the search text")
    parser.add_argument("--out", required=True, metavar="PARQUET", help="a new directory, or a download to resume")


def _add_video_commands(subparsers: Subparsers) -> None:
    summary = "Enroll object instances in a gallery, from walk-around videos or photos."
    parser = _add_command(subparsers, "enroll", commands.run_enroll, summary)
    parser.add_argument(
        "directory", metavar="FOLDER", help="with a video, or a subdirectory of photos or videos, for each object"
    )
    parser.add_argument("--out", required=True, metavar="GALLERY", help="a new directory, or a gallery to update")
    parser.add_argument(
        "--remove", action="append", default=[], metavar="NAME", help="remove this object; may be repeated"
    )
    parser.add_argument("--prune", action="store_true", help="remove every object that has no files in FOLDER")

    summary = "Print which enrolled object each clip shows, if any."
    parser = _add_command(subparsers, "recognize", commands.run_recognize, summary)
    parser.add_argument("gallery", metavar="GALLERY")
    parser.add_argument("clips", nargs="+", metavar="CLIP|FOLDER", help="videos or photos, or directories of them")
    parser.add_argument(
        "--method", default="auto", metavar="NAME", help="auto, or one of the paper's methods, such as hybrid"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    parser.add_argument("--report", metavar="PAGE", help="also write an HTML page with each result's keypoint matches")

    summary = "Score every recognition method on labelled clips."
    parser = _add_command(subparsers, "compare-methods", commands.run_compare_methods, summary)
    parser.add_argument("gallery", metavar="GALLERY")
    parser.add_argument("directory", metavar="FOLDER", help="the directory of clips")
    parser.add_argument(
        "--labels", required=True, metavar="CSV", help="with the columns file, object and optionally nuisance"
    )
    parser.add_argument("--method", action="append", metavar="NAME", help="score only this method; may be repeated")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--report", metavar="PAGE", help="also write an HTML page with the curves")


def _add_setup_commands(subparsers: Subparsers) -> None:
    summary = "Download the weights and the GraphFrames JARs in advance."
    parser = _add_command(subparsers, "fetch", commands.run_fetch, summary)
    parser.add_argument("--out", metavar="DIR", help="also copy them to this directory, for an offline machine")
    parser.add_argument("--s3", action="store_true", help="include the JARs for S3 (690 MB)")

    summary = "Print the paths of the GraphFrames JARs, for spark.jars."
    parser = _add_command(subparsers, "jars", commands.run_jars, summary)
    parser.add_argument("--s3", action="store_true", help="include the JARs for S3")
