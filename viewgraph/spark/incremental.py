"""Tables of large rows, which are updated in place.

Workers write and rewrite whole files themselves. Each file appears atomically, so a kill or a full disk leaves a valid
table, and no large row passes through the JVM.
"""

from collections.abc import Callable, Iterable

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.worker import get_task_context
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.ownership import (
    list_parts,
    record_parts,
    remove_parts,
    remove_temporary_files,
    reserve_part_prefix,
)
from viewgraph.storage.parquet import format_part_name, read_row_groups, write_part
from viewgraph.storage.paths import StoragePath, remove_files

# From a partition of an image index to batches of a table's rows.
type RowFunction = Callable[[pd.DataFrame], Iterable[pd.DataFrame | pa.Table]]

FILES_PER_TASK = 8


class IncrementalTable:
    """The table in `directory`, with `schema`. Its updates report progress under `label`."""

    def __init__(self, runner: TaskRunner, label: str, directory: StoragePath, schema: pa.Schema) -> None:
        self._runner = runner
        self._label = label
        self._directory = directory
        self._schema = schema

    def has_parts(self) -> bool:
        return bool(list_parts(self._directory))

    def read_columns(self, *columns: str) -> DataFrame:
        """Return `columns`, and the name of each row's file as `part`."""
        return read_table(self._runner.spark, self._directory).selectExpr(*columns, "_metadata.file_name AS part")

    def upsert_missing_rows(
        self,
        image_index: DataFrame,
        function: RowFunction,
        rows_per_task: tuple[int, int],
        stale_ids: Iterable[int] = (),
    ) -> int:
        """Make the table hold exactly one row for each `id` of `image_index`, and return how many were computed.

        The rows with `stale_ids` are computed again.
        """
        if self.has_parts():
            current_ids = image_index.select("id")
            if stale_ids := list(stale_ids):
                stale_rows = self._runner.spark.createDataFrame(pd.DataFrame({"id": stale_ids}))
                current_ids = current_ids.join(stale_rows, "id", "left_anti")
            # A job that outlived its lock may have added a row twice.
            occurrence = F.row_number().over(Window.partitionBy("id").orderBy("part"))
            stored = self.read_columns("id").withColumn("occurrence", occurrence)
            stored = stored.join(current_ids.withColumn("is_current", F.lit(True)), "id", "left")
            self.drop_rows(stored.where("is_current IS NULL OR occurrence > 1"), "id")
        if self.has_parts():
            image_index = image_index.join(read_table(self._runner.spark, self._directory), "id", "left_anti")
        return self.append_rows(image_index, function, rows_per_task)

    def append_rows(self, image_index: DataFrame, function: RowFunction, rows_per_task: tuple[int, int]) -> int:
        """Append `function` of each partition of `image_index`, and return the number of rows in `image_index`."""
        directory = self._directory  # local names keep `self`, and so the session, out of the task's closure
        schema = self._schema
        remove_temporary_files(directory)
        row_count = image_index.count()
        if not row_count:
            return 0
        prefix = reserve_part_prefix(directory)

        def write_partition(rows: pd.DataFrame) -> None:
            write_part(function(rows), schema, directory / format_part_name(prefix, get_task_context().partitionId()))

        partitions = self._runner.repartition_rows(image_index, row_count, rows_per_task)
        self._runner.process_partitions(self._label, partitions, row_count, write_partition)
        return row_count

    def drop_rows(self, rows: DataFrame, key_column: str) -> None:
        """Remove `rows`, which have the columns `key_column` and `part`, by rewriting their files."""
        directory = self._directory

        def rewrite_files(files: pd.DataFrame) -> None:
            for part_name, keys in zip(files.part, files["keys"], strict=True):
                _drop_keys(directory / part_name, key_column, keys)

        keys_by_file = rows.groupBy("part").agg(F.collect_list(key_column).alias("keys"))
        keys_by_file = keys_by_file.repartition(self._runner.slot_count)
        self._runner.process_partitions(self._label, keys_by_file, len(list_parts(directory)), rewrite_files, "files")

    def map_parquet_files(
        self, features_directory: StoragePath, columns: list[str], function: Callable[[pd.DataFrame], pd.DataFrame]
    ) -> None:
        """Make the table hold `function` of the `columns` of the feature rows whose status is ok, file for file."""
        directory = self._directory
        schema = self._schema

        def map_file(names: tuple[str, str]) -> None:
            output_name, input_name = names
            groups = read_row_groups(features_directory / input_name, [*columns, "status"])
            batches = (group.filter(pc.equal(group["status"], "ok")).to_pandas(use_threads=False) for group in groups)
            write_part(map(function, filter(len, batches)), schema, directory / output_name)

        # An input file keeps its name when it loses rows, so its size is part of the output's name.
        input_names = {f"{size}-{name}": name for name, size in list_parts(features_directory).items()}
        existing_names = list_parts(directory).keys()
        remove_temporary_files(directory)
        remove_parts(directory, existing_names - input_names.keys())
        record_parts(directory, input_names)
        missing = [names for names in input_names.items() if names[0] not in existing_names]
        list(self._runner.map_items(self._label, "files", missing, map_file, FILES_PER_TASK))


def _drop_keys(file: StoragePath, key_column: str, keys: Iterable[object]) -> None:
    """Rewrite `file` without the rows whose `key_column` is in `keys`, or remove it if no row remains."""
    if not file.exists():  # an earlier attempt of this task removed it
        return
    is_kept = ~pc.field(key_column).isin(keys)
    if not any(group.filter(is_kept).num_rows for group in read_row_groups(file, [key_column])):
        remove_files([file])
        return
    with file.open("rb") as stream:
        schema = pq.read_schema(stream)
    write_part((group.filter(is_kept) for group in read_row_groups(file)), schema, file)
