"""A Spark session: the caller's, spark-submit's, or a local one sized to this machine."""

import math
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import platformdirs
import psutil
from py4j.protocol import Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from viewgraph.backbones.device import get_max_worker_count
from viewgraph.core.errors import UserError
from viewgraph.core.host_state import restore_environment
from viewgraph.core.settings import Settings
from viewgraph.spark.java import LOCAL_MASTER_PATTERN, is_under_spark_submit, require_java
from viewgraph.spark.s3 import use_s3_defaults
from viewgraph.storage.downloads import get_jar_uris

LOG_FILE_NAME = "spark.log"
WORKER_MEMORY_BYTES = 2 * 2**30

SQL_SETTINGS = {
    "spark.sql.execution.arrow.maxRecordsPerBatch": "256",
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    "spark.sql.ui.explainMode": "simple",  # Spark formats every query's plan, even with the UI disabled
    "spark.sql.parquet.columnarReaderBatchSize": "512",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # other readers find no time zone in INT96
}
# On few rows, replanning and compiling a query take longer than running it.
SMALL_QUERY_SETTINGS = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.constraintPropagation.enabled": "false",
}


@contextmanager
def open_session(
    settings: Settings, log_file: Path | None, spark: SparkSession | None = None, uses_s3: bool = False
) -> Iterator[SparkSession]:
    """Yield `spark`, or else the active session or a new one, with viewgraph's SQL settings.

    A session that was started here is stopped afterwards. Any other gets its settings back. A new local session
    writes its output to `log_file`, or to the user's log directory.
    """
    with ExitStack() as stack:
        spark = spark or SparkSession.getActiveSession() or SparkSession._instantiatedSession
        if spark is None and is_under_spark_submit():
            with _restore_interrupt_handler():
                spark = SparkSession.builder.config(map=dict(settings.spark)).getOrCreate()
            stack.callback(spark.stop)
        elif spark is None:
            if SparkContext._gateway is None:
                stack.callback(_stop_jvm)
            log_file = log_file or platformdirs.user_log_path("viewgraph", ensure_exists=True) / LOG_FILE_NAME
            spark = start_local_session(settings, log_file, uses_s3)
            stack.callback(spark.stop)
        _require_graphframes(spark)
        if uses_s3:
            stack.enter_context(use_s3_defaults(spark))
        sql_settings = dict(SQL_SETTINGS)
        if is_local(spark):  # a cluster's executors may not have registered yet, so there Spark sizes its own shuffles
            sql_settings["spark.sql.shuffle.partitions"] = str(spark.sparkContext.defaultParallelism)
        with use_sql_defaults(spark, sql_settings):
            yield spark


def start_local_session(settings: Settings, log_file: Path, uses_s3: bool = False) -> SparkSession:
    """Start a session on this machine, whose JVM and workers append their output to `log_file`."""
    require_java()
    conf = SparkConf().setAll(list((_make_local_conf(settings, uses_s3) | settings.spark).items()))
    with _restore_interrupt_handler(), restore_environment(), open(log_file, "ab") as log_stream:
        os.environ["PYSPARK_PYTHON"] = sys.executable  # an interpreter that is set for a cluster may lack the packages
        gateway = SparkContext._gateway or launch_gateway(conf, {"stdout": log_stream, "stderr": log_stream})
        return SparkSession(SparkContext(conf=conf, gateway=gateway))


def _make_local_conf(settings: Settings, uses_s3: bool) -> dict[str, str]:
    core_count = os.process_cpu_count() or 1
    memory_bytes = psutil.virtual_memory().total
    max_worker_count = get_max_worker_count(core_count, settings.device)
    worker_count = max(1, min(core_count, memory_bytes // WORKER_MEMORY_BYTES, max_worker_count))
    return {
        "spark.app.name": "viewgraph",
        "spark.master": f"local[{core_count}]",
        "spark.task.cpus": str(math.ceil(core_count / worker_count)),
        "spark.driver.memory": f"{max(1, min(8, memory_bytes // 2**33))}g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.maxResultSize": "0",
        "spark.sql.artifact.isolation.enabled": "false",  # a class loader for each session serves only Spark Connect
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # The JVM only moves data here, and its optimizing compiler would take cores from the networks.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseParallelGC",
        "spark.jars": get_jar_uris(settings.weights, uses_s3),
    }


@contextmanager
def _restore_interrupt_handler() -> Iterator[None]:
    """Remove PySpark's SIGINT handler, which calls the JVM and so fails if the signal arrives during another call."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _stop_jvm() -> None:
    """Stop the JVM, whose first session's settings, JARs and S3 clients would leak into the next session."""
    if gateway := SparkContext._gateway:
        SparkContext._gateway = None
        SparkContext._jvm = None
        gateway.shutdown()
        gateway.proc.stdin.close()  # the JVM exits when its standard input closes
        threading.Thread(target=gateway.proc.wait, daemon=True).start()


def is_local(spark: SparkSession) -> bool:
    return bool(re.fullmatch(LOCAL_MASTER_PATTERN, str(spark.sparkContext.master)))


def use_sql_defaults(spark: SparkSession, values: dict[str, str]) -> AbstractContextManager[None]:
    """Apply, inside the block, those of `values` that the user did not set when starting `spark`."""
    user_conf = dict(spark.sparkContext.getConf().getAll())
    return use_sql_settings(spark, {key: value for key, value in values.items() if key not in user_conf})


@contextmanager
def use_sql_settings(spark: SparkSession, values: dict[str, str]) -> Iterator[None]:
    """Apply `values` to `spark` inside the block."""
    previous_values = {key: spark.conf.get(key, None) for key in values}
    for key, value in values.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key, previous_value in previous_values.items():
            if previous_value is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, previous_value)


def _require_graphframes(spark: SparkSession) -> None:
    from graphframes import GraphFrame  # it imports pyspark.ml, which workers do not need

    try:
        GraphFrame(spark.range(0), spark.range(0).selectExpr("id AS src", "id AS dst"))
    except Py4JJavaError as error:
        raise UserError(
            "This Spark session lacks GraphFrames. Give spark.jars what `viewgraph jars` prints."
        ) from error
