"""Spark operations that import PySpark only when it is needed, since the import takes as long as one clip does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from viewgraph.core.progress import iterate_with_progress
from viewgraph.core.settings import Settings
from viewgraph.spark.java import is_under_spark_submit
from viewgraph.storage.s3 import get_session_conf, make_s3_options, use_s3_options

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def use_job_s3_options(settings: Settings, spark: SparkSession | None) -> AbstractContextManager[None]:
    """Give Python, inside the block, the S3 endpoint and keys that Spark has or will have, without starting Spark."""
    conf = get_session_conf(spark)
    if not conf and is_under_spark_submit():
        from pyspark import SparkConf, SparkContext

        SparkContext._ensure_initialized()
        conf = dict(SparkConf().getAll())
    return use_s3_options(make_s3_options(conf | settings.spark))


def map_clips[M, T, R](
    model: M,
    function: Callable[[M, T], R],
    clips: Sequence[T],
    settings: Settings,
    spark: SparkSession | None,
    min_spark_count: int,
    clips_per_task: int = 1,
) -> Iterator[R]:
    """Yield `function(model, clip)` for each of `clips`, in order.

    They run on Spark, with `model` broadcast, if the user configured Spark or there are at least `min_spark_count`.
    Otherwise they run in this process.
    """
    is_spark_configured = spark or is_under_spark_submit() or (len(clips) > 1 and settings.spark)
    if not is_spark_configured and len(clips) < min_spark_count:
        for clip in iterate_with_progress("clips", clips, len(clips), "clips"):
            yield function(model, clip)
        return

    from viewgraph.spark.runner import TaskRunner
    from viewgraph.spark.session import open_session

    with TaskRunner(open_session(settings, None, spark)) as runner:
        broadcast = runner.broadcast_value(model)
        yield from runner.map_items(
            "clips", "clips", clips, lambda clip: function(broadcast.value, clip), clips_per_task
        )
