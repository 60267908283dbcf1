"""The command `compare-methods`."""

from __future__ import annotations  # or inspect.signature fails on names that only type checkers import

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from viewgraph.core.settings import Settings
from viewgraph.evaluation.clips import read_clip_labels
from viewgraph.evaluation.method_comparison import load_recognizers, run_methods, summarize_comparison
from viewgraph.images.labels import match_labels
from viewgraph.instances.catalogue import ClipPaths, find_clips
from viewgraph.instances.gallery import Gallery, to_gallery
from viewgraph.instances.methods import METHODS, resolve_method_name
from viewgraph.report.html import check_page_path
from viewgraph.report.methods_page import write_methods_page
from viewgraph.spark.deferred import map_clips, use_job_s3_options
from viewgraph.storage.paths import StoragePath

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

MIN_SPARK_CLIP_COUNT = 8


def compare_methods(
    gallery: Gallery | str | StoragePath,
    clips: ClipPaths,
    labels: str | StoragePath,
    settings: Settings | None = None,
    *,
    methods: Iterable[str] | None = None,
    report: str | StoragePath | None = None,
    spark: SparkSession | None = None,
) -> dict[str, Any]:
    """Measure the accuracy and speed of `methods` (by default, all) on the `clips` that have a row in `labels`.

    `labels` is a CSV file with the columns `file`, `object` and, optionally, `nuisance`. `report` is the path of an
    HTML page to write. Returns the dict that `compare-methods --json` prints.
    """
    settings = settings or Settings()
    with use_job_s3_options(settings, spark):
        method_names = list(dict.fromkeys(map(resolve_method_name, methods or METHODS)))
        gallery = to_gallery(gallery)
        page_path = check_page_path(report) if report else None
        clip_paths = [file.path for file in find_clips(clips)]
        labels_by_name = read_clip_labels(labels, gallery.names)
        labels_by_path = match_labels(labels_by_name, clip_paths, require_all=True, source_kind="clips")
        labelled_paths = [path for path in clip_paths if path in labels_by_path]
        recognizers, skip_reasons = load_recognizers(gallery, method_names)
        clip_results = list(map_clips(recognizers, run_methods, labelled_paths, settings, spark, MIN_SPARK_CLIP_COUNT))
        clip_labels = [labels_by_path[path] for path in labelled_paths]
        comparison = summarize_comparison(gallery, clip_labels, clip_results, list(recognizers), skip_reasons)
        if page_path:
            write_methods_page(page_path, gallery, comparison)
    return comparison
