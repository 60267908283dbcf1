"""The Spark session of a job that writes an output directory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from pyspark.sql import SparkSession

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.spark.s3 import require_fresh_reads
from viewgraph.spark.session import LOG_FILE_NAME, SMALL_QUERY_SETTINGS, is_local, open_session, use_sql_defaults
from viewgraph.spark.worker import warm_up_worker
from viewgraph.storage.dataframes import to_spark_uri
from viewgraph.storage.ownership import CHECKPOINTS_LAYOUT, remove_own_files
from viewgraph.storage.paths import StoragePath, write_atomically
from viewgraph.storage.s3 import is_s3_path

MAX_SMALL_JOB_IMAGE_COUNT = 10_000


@contextmanager
def open_job_session(
    settings: Settings,
    work_directory: StoragePath,
    spark: SparkSession | None,
    *,
    reads_s3: bool,
    image_count: int | None,
    worker_module: str,
) -> Iterator[SparkSession]:
    """Yield `spark`, or else the active session or a new local one, set up to write under `work_directory`.

    `image_count` is the most rows that a query will see, if known. A small local job runs without query compilation,
    and its workers import `worker_module` while the JVM warms up.
    """
    writes_s3 = is_s3_path(work_directory)
    log_file = work_directory / LOG_FILE_NAME if isinstance(work_directory, Path) else None
    is_new_session = not (spark or SparkSession.getActiveSession())
    with ExitStack() as stack:
        spark = stack.enter_context(open_session(settings, log_file, spark, reads_s3 or writes_s3))
        if writes_s3:
            require_fresh_reads(spark, to_spark_uri(work_directory.parent))
        if not is_local(spark):
            stack.enter_context(_use_checkpoint_directory(spark, work_directory))
        elif image_count is not None and image_count <= MAX_SMALL_JOB_IMAGE_COUNT:
            stack.enter_context(use_sql_defaults(spark, SMALL_QUERY_SETTINGS))
            if is_new_session:
                one_row_per_core = spark.range(spark.sparkContext.defaultParallelism)
                warm_up = one_row_per_core.mapInPandas(partial(warm_up_worker, worker_module), "id long")
                stack.enter_context(ThreadPoolExecutor(1)).submit(warm_up.write.format("noop").mode("overwrite").save)
        yield spark


@contextmanager
def _use_checkpoint_directory(spark: SparkSession, work_directory: StoragePath) -> Iterator[None]:
    """Give a cluster's session a checkpoint directory, after checking that the executors can reach it."""
    context = spark.sparkContext
    directory = work_directory / "checkpoints"
    remove_own_files(directory, CHECKPOINTS_LAYOUT)
    with ExitStack() as stack:
        stack.callback(remove_own_files, directory, CHECKPOINTS_LAYOUT)
        if not is_s3_path(directory):
            probe_file = directory / "probe"
            write_atomically(probe_file, "")
            if not all(context.range(0, context.defaultParallelism).map(lambda _: probe_file.exists()).collect()):
                raise UserError(f"The executors cannot see {work_directory.parent}. Write to S3 or to a shared mount.")
        if context.getCheckpointDir() is None:
            context.setCheckpointDir(to_spark_uri(directory))
            stack.callback(context.setCheckpointDir, None)  # type: ignore[arg-type]
        yield
