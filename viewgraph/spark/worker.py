"""The setup of a Python worker process before it runs a task."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import cv2
import pandas as pd
from pyspark import TaskContext
from pyspark.sql.functions import pandas_udf
from pyspark.sql.types import DataType
from threadpoolctl import threadpool_limits

from viewgraph.backbones.device import TaskResources
from viewgraph.storage.s3 import get_s3_options, set_s3_options


def get_task_context() -> TaskContext:
    task = TaskContext.get()
    assert task is not None, "This function runs only inside a Spark task."
    return task


def get_task_resources() -> TaskResources:
    """Return the cores and the GPU that Spark assigned to the running task."""
    task = get_task_context()
    gpus = task.resources().get("gpu")
    return TaskResources(task.cpus(), gpus.addresses[0] if gpus else None)


def limit_task_threads[T, R](function: Callable[[T], R]) -> Callable[[T], R]:
    """Return `function` for use on executors, with the task's thread limit."""

    def run_task(argument: T) -> R:
        limit_threads(get_task_resources().thread_count)
        return function(argument)

    return run_task


def wrap_task[T, R](function: Callable[[T], R]) -> Callable[[T], R]:
    """Return `limit_task_threads(function)` with the driver's current S3 options, which may include its keys."""
    s3_options = get_s3_options()

    def run_task(argument: T) -> R:
        set_s3_options(s3_options)
        return function(argument)

    return limit_task_threads(run_task)


def make_iterator_udf(function: Callable[[Iterator[Any]], Iterator[Any]], return_type: DataType | str) -> Any:
    """Return `function` as a pandas UDF from an iterator of batches to an iterator of as many rows.

    It is marked as nondeterministic, since Spark would otherwise evaluate it again for a filter on its result.
    """

    # Spark infers the kind of UDF from these annotations. A struct's batch is a DataFrame all the same.
    def map_batches(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return function(batches)

    return pandas_udf(map_batches, return_type).asNondeterministic()  # type: ignore[call-overload]


def warm_up_worker(module_name: str, batches: Iterable[Any]) -> Iterator[Any]:
    """Import `module_name` in this worker, and pass `batches` through."""
    importlib.import_module(module_name)
    return iter(batches)


@cache
def limit_threads(thread_count: int) -> None:
    """Limit the numerical libraries to `thread_count`. By default each would start a thread for every core."""
    cv2.setNumThreads(thread_count)
    threadpool_limits(thread_count)  # a library that loads later reads OMP_NUM_THREADS, which Spark sets
