"""The command handlers. Each one calls the library and prints the result on standard output.

Handlers import their formatters when they run, so that `--help` and usage errors import no third-party package.
"""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import viewgraph
from viewgraph.core.errors import Busy, TransientIOError, UserError

if TYPE_CHECKING:
    from viewgraph.core.settings import Settings


def run_demo(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.evaluation_text import format_evaluation
    from viewgraph.report.summary import format_model_summary
    from viewgraph.report.video_text import format_recognition

    model = viewgraph.demo(arguments.out, settings)
    scores = viewgraph.evaluate(model, model.path.parent / "labels.csv")
    print(format_evaluation(scores), format_model_summary(model), sep="\n\n")
    video_directory = Path(arguments.out, "video")
    recognitions = viewgraph.video_demo(video_directory, settings)
    print("", *map(format_recognition, recognitions), sep="\n")
    print(f"Keypoint matches: {video_directory / 'clips.html'}")


def run_label(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.inference.labels import LABEL_FIELDS
    from viewgraph.storage.csv_writing import write_csv

    labels = viewgraph.label(arguments.inputs, settings, category=_join_categories(arguments), model=arguments.model)
    if arguments.json:
        for label in labels:
            print(json.dumps(label))
    else:
        write_csv(LABEL_FIELDS, map(dict.values, labels), sys.stdout)


def _join_categories(arguments: Namespace) -> str | None:
    return ", ".join(arguments.category) if arguments.category else None


def run_build(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.summary import format_model_summary

    category = _join_categories(arguments)
    model = viewgraph.build(arguments.inputs, arguments.out, settings, category=category, anchors=arguments.anchors)
    print(format_model_summary(model))


def run_assign(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.summary import format_model_summary

    result = viewgraph.assign(arguments.model, arguments.inputs, arguments.out, settings)
    print(format_model_summary(result))


def run_refresh(arguments: Namespace, settings: Settings) -> None:
    """Print one JSON object for a scheduler to parse, even if the refresh fails."""
    try:
        summary = viewgraph.refresh(
            arguments.model, arguments.inputs, settings, refit=arguments.refit, anchors=arguments.anchors
        )
    except Exception as error:
        status = "busy" if isinstance(error, Busy) else "failed"
        is_expected = isinstance(error, UserError | TransientIOError)
        message = str(error) if is_expected else f"{type(error).__name__}; see standard error"
        print(json.dumps({"status": status, "model": arguments.model, "error": message}))
        raise
    print(json.dumps(summary))


def run_rollback(arguments: Namespace, settings: Settings) -> None:
    restored = viewgraph.rollback(arguments.model, arguments.to)
    print(f"{restored.path} is at version {restored.version}, written {restored.manifest['written']}.")


def run_pick(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.storage.csv_writing import write_csv

    rows = viewgraph.pick(arguments.model, arguments.group, arguments.azimuth)
    write_csv(rows.columns, rows.itertuples(index=False), sys.stdout)


def run_export(arguments: Namespace, settings: Settings) -> None:
    viewgraph.export(arguments.model, arguments.table, sys.stdout)


def run_report(arguments: Namespace, settings: Settings) -> None:
    print(viewgraph.write_report(arguments.model))


def run_evaluate(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.evaluation_text import format_evaluation

    scores = viewgraph.evaluate(arguments.model, arguments.labels, settings, reference=arguments.reference)
    print(json.dumps(scores, indent=2) if arguments.json else format_evaluation(scores))


def run_compare_features(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.features_page import format_feature_comparison

    comparison = viewgraph.compare_features(
        arguments.sets, settings, background=arguments.background, report=arguments.report
    )
    print(json.dumps(comparison) if arguments.json else format_feature_comparison(comparison))


def run_ingest(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.images.notes import format_notes

    counts = viewgraph.ingest(arguments.inputs, arguments.out, settings)
    summary = "{photos:,} photos, {packed:,} of them packed now. {error:,} could not be read.".format(**counts)
    print(summary, *format_notes(counts), sep="\n")


def run_flickr(arguments: Namespace, settings: Settings) -> None:
    counts = viewgraph.flickr(arguments.text, arguments.out, settings)
    print("{photos:,} photos, {added:,} of them new. {gone:,} were no longer on Flickr.".format(**counts))
    if counts["failed"]:
        print(f"{counts['failed']:,} could not be downloaded. The same command retries them.")


def run_enroll(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.video_text import format_gallery_summary

    gallery = viewgraph.enroll(
        arguments.directory, arguments.out, settings, remove=arguments.remove, prune=arguments.prune
    )
    print(format_gallery_summary(gallery))


def run_recognize(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.video_text import format_recognition

    def print_recognition(recognition: viewgraph.Recognition) -> None:
        print(json.dumps(recognition.as_dict()) if arguments.json else format_recognition(recognition), flush=True)

    viewgraph.recognize(
        arguments.gallery,
        arguments.clips,
        settings,
        method=arguments.method,
        report=arguments.report,
        on_result=print_recognition,
    )


def run_compare_methods(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.report.video_text import format_method_comparison

    comparison = viewgraph.compare_methods(
        arguments.gallery,
        arguments.directory,
        arguments.labels,
        settings,
        methods=arguments.method,
        report=arguments.report,
    )
    print(json.dumps(comparison) if arguments.json else format_method_comparison(comparison))


def run_fetch(arguments: Namespace, settings: Settings) -> None:
    viewgraph.fetch(arguments.out, arguments.s3)


def run_jars(arguments: Namespace, settings: Settings) -> None:
    from viewgraph.storage.downloads import get_jar_uris

    print(get_jar_uris(settings.weights, arguments.s3))
