"""Stage outputs, stored under a key of the stage's arguments."""

import inspect
import json
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from viewgraph.core.stored_names import StageName, compute_cache_key
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.stage import Arguments, LazyArgument, StageContext, StageResult, StageSpec
from viewgraph.spark.tables import write_table
from viewgraph.storage.arrays import load_arrays, save_arrays
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.ownership import (
    CACHE_KEY_PATTERN,
    STAGE_LAYOUT,
    STAGE_NAME_PATTERN,
    list_parts,
    remove_own_files,
)
from viewgraph.storage.parquet import open_dataset, read_pandas_table, write_pandas_table
from viewgraph.storage.paths import StoragePath, list_entries, make_directory, remove_files, write_atomically
from viewgraph.storage.stage_output import StageOutput

logger = logging.getLogger(__name__)

MARKER_FILE_NAME = "_done.json"


class StageCache:
    """Runs stages, and stores their outputs in `directory`.

    `verify_lock` raises if the job has lost its lock. `weights_directory` and `device` are settings.
    """

    def __init__(
        self,
        directory: StoragePath,
        runner: TaskRunner,
        verify_lock: Callable[[], None] = lambda: None,
        weights_directory: Path | None = None,
        device: str = "auto",
    ) -> None:
        self.directory = make_directory(directory)
        self.timings: dict[str, dict[str, Any]] = {}  # by stored name
        self._runner = runner
        self._verify_lock = verify_lock
        self._weights_directory = weights_directory
        self._device = device
        self._outputs: dict[str, StageOutput] = {}  # this job's, by key
        self._options: dict[str, dict[str, object]] = {}  # with which each of them was last requested
        self._schemas: dict[StoragePath, StructType] = {}

    def run_stage(self, function: Callable[..., Any], *arguments: object, **options: object) -> StageOutput:
        """Return the stored output of `function(*arguments, **options)`, calling it only if there is none.

        The positional `arguments` are the cache key. One that is a StageOutput is loaded as the parameter's annotated
        type: a Spark or pandas DataFrame, or stored arrays. A keyword-only parameter `context` gets a StageContext.
        `function` returns a DataFrame, a StageResult or None. A returned table's row count becomes the metadata
        `count`.
        """
        spec: StageSpec = function.stage_spec  # type: ignore[attr-defined]
        bound = inspect.signature(function).bind_partial(*arguments)
        keyed = dict(bound.arguments)
        incremental_part = keyed.pop(spec.incremental) if spec.incremental else None
        parts = (*keyed.values(), *(spec.extra_key(bound.arguments) if spec.extra_key else ()))
        key = compute_cache_key(spec.name, parts, incremental_part)
        if key not in self._outputs or options != self._options[key]:
            self._options[key] = options
            directory = self.directory / f"{spec.name}-{compute_cache_key(spec.name, parts)}"
            self._outputs[key] = self._load_or_compute(function, spec, bound.arguments | options, key, directory)
        return self._outputs[key]

    def read_output(self, output: StageOutput) -> DataFrame:
        """Return the table of `output`. Its schema is remembered, since inferring it takes a Spark job."""
        rows = read_table(self._runner.spark, output.table_directory, self._schemas.get(output.table_directory))
        self._schemas[output.table_directory] = rows.schema
        return rows

    def record_timing(self, name: StageName, seconds: float, is_reused: bool = False) -> None:
        self.timings[name.value] = {"seconds": round(seconds, 2), "reused": is_reused}
        logger.info("%-12s%s", name.label, "reused" if is_reused else f"done in {seconds:.1f} s")

    def remove_unused_outputs(self, name_pattern: str = STAGE_NAME_PATTERN) -> None:
        """Remove the stored outputs that this job has not used, among the stages that match `name_pattern`."""
        self._verify_lock()
        used_names = {output.directory.name for output in self._outputs.values()}
        for name, size in list_entries(self.directory).items():
            is_output = size is None and re.fullmatch(f"(?:{name_pattern})-{CACHE_KEY_PATTERN}", name)
            if is_output and name not in used_names:
                # The marker goes first, so that a kill leaves nothing that looks finished.
                remove_files([self.directory / name / MARKER_FILE_NAME])
                remove_own_files(self.directory / name, STAGE_LAYOUT)

    def _load_or_compute(
        self, function: Callable[..., Any], spec: StageSpec, arguments: Arguments, key: str, directory: StoragePath
    ) -> StageOutput:
        marker_file = directory / MARKER_FILE_NAME
        marker = json.loads(marker_file.read_bytes()) if marker_file.exists() else {}
        is_reused = marker.get("key") == key
        if is_reused and spec.is_stale:
            is_reused = not spec.is_stale(StageOutput(key, directory, marker["facts"]), arguments)
        if not is_reused:
            self._verify_lock()
            remove_files([marker_file])
            if not spec.incremental:
                remove_own_files(directory, STAGE_LAYOUT)
            start_time = time.monotonic()
            context = StageContext(
                self._runner, spec.name.label, make_directory(directory), self._weights_directory, self._device
            )
            metadata = _store_result(self._call_stage(function, arguments, context), context)
            marker = {"key": key, "facts": metadata, "seconds": round(time.monotonic() - start_time, 2)}
            self._verify_lock()
            write_atomically(marker_file, json.dumps(marker))
        self.record_timing(spec.name, marker["seconds"], is_reused)
        return StageOutput(key, directory, marker["facts"])

    def _call_stage(self, function: Callable[..., Any], arguments: Arguments, context: StageContext) -> Any:
        parameters = inspect.signature(function).parameters
        loaded = {name: self._load_argument(value, parameters[name].annotation) for name, value in arguments.items()}
        if "context" in parameters:
            loaded["context"] = context
        return function(**loaded)

    def _load_argument(self, value: object, annotation: Any) -> object:
        if isinstance(value, LazyArgument):
            return value.value
        if not isinstance(value, StageOutput):
            return value
        expected_type = next(iter(get_args(annotation)), annotation)  # the X of `X | None`
        if expected_type is StageOutput:
            return value
        if expected_type is DataFrame:
            return self.read_output(value)
        if expected_type is pd.DataFrame:
            return read_pandas_table(value.table_directory)
        return load_arrays(expected_type, value.directory)


def _store_result(result: StageResult | DataFrame | pd.DataFrame | None, context: StageContext) -> dict[str, Any]:
    """Write what a stage returned, and return its metadata."""
    if not isinstance(result, StageResult):
        result = StageResult(result)
    for arrays in result.arrays:
        save_arrays(arrays, context.directory)
    if result.table is None:
        return dict(result.metadata)
    if isinstance(result.table, pd.DataFrame):
        write_pandas_table(result.table, context.table_directory)
    elif not list_parts(context.table_directory):  # `StageContext.map_batches` may have written it
        write_table(result.table, context.table_directory)
    return {"count": open_dataset(context.table_directory).count_rows(), **result.metadata}
