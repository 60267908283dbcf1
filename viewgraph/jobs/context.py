"""The resources of a job that runs Spark stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import SparkSession

from viewgraph.core.settings import Settings
from viewgraph.spark.job_session import open_job_session
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.stage_cache import StageCache
from viewgraph.storage.locks import DirectoryLock

WORKER_MODULE = "viewgraph.jobs.pipeline"  # imports all that the stages' tasks need


@dataclass(frozen=True)
class JobContext:
    """Only jobs see this. A stage gets its own arguments and a StageContext."""

    lock: DirectoryLock
    settings: Settings
    runner: TaskRunner
    cache: StageCache


@contextmanager
def open_job(
    lock: DirectoryLock,
    settings: Settings,
    spark: SparkSession | None = None,
    *,
    image_count: int | None = None,
    reads_s3: bool = False,
    work_directory_name: str = "work",
) -> Iterator[JobContext]:
    """Yield the context of a job that writes the directory of `lock`. Spark starts on first use.

    `image_count` is the most rows that a query will see, if known. `reads_s3` says that Spark must read from S3 even
    if the output is elsewhere.
    """
    work_directory = lock.directory / work_directory_name
    session = open_job_session(
        settings, work_directory, spark, reads_s3=reads_s3, image_count=image_count, worker_module=WORKER_MODULE
    )
    with TaskRunner(session) as runner:
        cache = StageCache(work_directory, runner, lock.verify_ownership, settings.weights, settings.device)
        yield JobContext(lock, settings, runner, cache)
