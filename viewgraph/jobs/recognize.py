"""The job `recognize`."""

from __future__ import annotations  # otherwise inspect.signature fails on the TYPE_CHECKING imports

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.instances.catalogue import ClipPaths, find_clips
from viewgraph.instances.gallery import Gallery, to_gallery
from viewgraph.instances.methods import resolve_method_name
from viewgraph.instances.recognizer import Recognizer
from viewgraph.instances.results import Recognition
from viewgraph.report.clips_page import MAX_REPORTED_CLIP_COUNT, write_clips_page
from viewgraph.report.html import check_page_path
from viewgraph.spark.deferred import map_clips, use_job_s3_options
from viewgraph.storage.paths import StoragePath

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row, SparkSession

MIN_SPARK_CLIP_COUNT = 50  # for fewer clips, starting a JVM takes longer than it saves
CLIPS_PER_TASK = 4
RECOGNITION_SCHEMA = """clip string, object string, best string, score double,
    runners_up array<struct<object: string, score: double>>,
    sightings array<struct<object: string, start: double, end: double, score: double,
        pose: struct<time: double, position: array<double>, rotation: array<array<double>>>>>,
    error string"""


def recognize(
    gallery: Gallery | str | StoragePath,
    clips: ClipPaths,
    settings: Settings | None = None,
    *,
    method: str = "auto",
    report: str | StoragePath | None = None,
    spark: SparkSession | None = None,
    on_result: Callable[[Recognition], None] | None = None,
) -> list[Recognition]:
    """Return one result for each video or photo in `clips`, in order. A directory is expanded to its files.

    `report` is the path of an HTML page to write, which shows the matches. If `on_result` is given, it receives each
    result as soon as it is ready, and only the first results, those that a report would show, are returned.
    """
    settings = settings or Settings()
    with use_job_s3_options(settings, spark):
        method = resolve_method_name(method)
        gallery = to_gallery(gallery)
        report_path = check_page_path(report) if report else None
        reported_count = MAX_REPORTED_CLIP_COUNT if report_path else 0
        tasks = [(file.path, index < reported_count) for index, file in enumerate(find_clips(clips))]
        recognizer = Recognizer(gallery, method)
        results: list[Recognition] = []
        for result in map_clips(
            recognizer, _recognize_clip, tasks, settings, spark, MIN_SPARK_CLIP_COUNT, CLIPS_PER_TASK
        ):
            if on_result:
                on_result(result)
            if not on_result or len(results) < MAX_REPORTED_CLIP_COUNT:
                results.append(result)
        if report_path:
            write_clips_page(report_path, gallery, method, results[:MAX_REPORTED_CLIP_COUNT], len(tasks))
    return results


def recognize_table(gallery: Gallery | str | StoragePath, clips: DataFrame, method: str = "auto") -> DataFrame:
    """Return a lazy DataFrame with the result of `recognize` for each path in the column `clip` of `clips`."""
    from viewgraph.spark.worker import wrap_task  # imports PySpark, which `recognize` does not need for a few clips

    if dict(clips.dtypes).get("clip") != "string":
        raise UserError(f"`clips` needs a string column `clip` of paths. Its schema is {clips.schema.simpleString()}.")
    spark = clips.sparkSession
    with use_job_s3_options(Settings(), spark):
        broadcast = spark.sparkContext.broadcast(Recognizer(gallery, method))

        def recognize_row(row: Row) -> dict[str, Any]:
            (path,) = row
            return broadcast.value.recognize(path or "").as_dict() | {"clip": path}

        rows = clips.select("clip").rdd.map(wrap_task(recognize_row))
    return spark.createDataFrame(rows, RECOGNITION_SCHEMA)


def _recognize_clip(recognizer: Recognizer, task: tuple[str, bool]) -> Recognition:
    """Recognize one clip. Its correspondences hold a whole frame, so they are kept only if the report shows them."""
    path, is_reported = task
    result = recognizer.recognize(path)
    return result if is_reported else replace(result, correspondences=None)
