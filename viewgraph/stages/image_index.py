"""The stage that lists the input's images, with one row of IMAGE_INDEX_SCHEMA for each."""

import json
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from viewgraph.core.stored_names import StageName, compute_cache_key
from viewgraph.images.columns import SPARK_SCHEMA_KEY, SPARK_TYPE_KEY, PassthroughColumns
from viewgraph.images.files import InputFile
from viewgraph.images.inputs import IMAGE_INDEX_SCHEMA, LOCATION_SCHEMA, Inputs, read_table_rows
from viewgraph.images.notes import InputNotes
from viewgraph.images.table_inputs import TableLayout
from viewgraph.spark.incremental import FILES_PER_TASK
from viewgraph.spark.stage import StageContext, StageResult, declare_stage
from viewgraph.spark.tables import quote_name, write_table
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.ownership import list_parts, remove_parts, reserve_part_prefix
from viewgraph.storage.parquet import format_part_name, open_dataset, write_part
from viewgraph.storage.paths import StoragePath


@declare_stage(StageName.IMAGE_INDEX)
def index_files(inputs: Inputs, *, context: StageContext) -> StageResult:
    """Index image files, Parquet files and shards. Image files need no Spark, so input errors are reported early.

    The metadata has the number of `photos`, the input's `fingerprint`, and the tables' `skipped` and `warnings`.
    """
    return StageResult(metadata=_write_index(inputs, False, context) | {"fingerprint": inputs.fingerprint})


@declare_stage(StageName.IMAGE_INDEX)
def index_dataframe_copy(inputs: Inputs, *, context: StageContext) -> StageResult:
    """Index a DataFrame's temporary copy, as `index_files` does. Its `fingerprint` depends only on the rows."""
    metadata = _write_index(inputs, True, context)
    rows = read_table(context.runner.spark, context.table_directory)
    row_hash = F.xxhash64(F.to_json(F.struct("id", "source", *list_passthrough_columns(rows))))
    hash_sum = rows.agg(F.sum(row_hash.cast("decimal(38)"))).collect()[0][0]
    return StageResult(metadata=metadata | {"fingerprint": compute_cache_key(rows.schema.json(), int(hash_sum))})


def select_locations(image_index: DataFrame) -> DataFrame:
    """Return the columns that `read_image_records` needs."""
    return image_index.select(LOCATION_SCHEMA.names)


def make_table_file_column(is_dataframe: bool) -> Column:
    """Return the column `table_file` of an image index: the Parquet file or shard that holds each image, if any."""
    is_in_table = F.lit(False) if is_dataframe else F.col("column").isNotNull()
    return F.when(is_in_table, F.col("file")).alias("table_file")


def list_passthrough_columns(image_index: DataFrame) -> list[str]:
    return [quote_name(name) for name in image_index.columns if name not in IMAGE_INDEX_SCHEMA.names]


def _write_index(inputs: Inputs, is_dataframe: bool, context: StageContext) -> dict[str, Any]:
    directory = context.table_directory
    prefix = reserve_part_prefix(directory)
    schema = _add_spark_schema(inputs.schema)
    write_part(inputs.read_image_file_rows(), schema, directory / format_part_name(prefix, 0))
    notes = InputNotes()
    if inputs.tables:
        tasks = [
            (file, layout, directory / format_part_name(prefix, index))
            for index, (file, layout) in enumerate(inputs.tables.items(), start=1)
        ]
        index_table = partial(_index_table, inputs.passthrough_columns, schema)
        for file_notes in context.runner.map_items(context.label, "files", tasks, index_table, FILES_PER_TASK):
            notes.update(file_notes)
        _make_sources_unique(context.runner.spark, directory, is_dataframe, notes)
    return {"photos": open_dataset(directory).count_rows(), **notes.to_dict()}


def _index_table(
    columns: PassthroughColumns, schema: pa.Schema, task: tuple[InputFile, TableLayout, StoragePath]
) -> InputNotes:
    input_file, layout, output_file = task
    notes = InputNotes()
    write_part(read_table_rows(input_file, layout, columns, notes), schema, output_file)
    return notes


def _add_spark_schema(schema: pa.Schema) -> pa.Schema:
    """Add the metadata by which Spark reads a column with its original type, such as an interval or an ML vector."""
    spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True).jsonValue()
    for field, spark_field in zip(schema, spark_schema["fields"], strict=True):
        if spark_type := (field.metadata or {}).get(SPARK_TYPE_KEY):
            spark_field["type"] = json.loads(spark_type)
    return schema.with_metadata({SPARK_SCHEMA_KEY: json.dumps(spark_schema)})


def _make_sources_unique(spark: SparkSession, directory: StoragePath, is_dataframe: bool, notes: InputNotes) -> None:
    """Rewrite each repeated key as `<file>/<key>`, or as `<file>#<n>/<key>` where it is repeated within a file."""
    rows = read_table(spark, directory)
    repeated = rows.groupBy("source").count().where("count > 1").agg(F.sum("count"), F.min("source"))
    row_count, example = repeated.collect()[0]
    if not row_count:
        return
    file = F.lit("") if is_dataframe else F.make_valid_utf8(F.col("file").cast("string"))
    same_file = Window.partitionBy("source", file)
    occurrence = F.row_number().over(same_file.orderBy(["id", "file", "row"] if is_dataframe else ["row", "id"]))
    suffix = F.when(F.count("*").over(same_file) > 1, F.concat(F.lit("#"), occurrence)).otherwise("")
    is_repeated = (F.count("*").over(Window.partitionBy("source")) > 1) & F.col("row").isNotNull()
    changes = {"source": F.when(is_repeated, F.concat(file, suffix, F.lit("/"), "source")).otherwise(F.col("source"))}
    if is_dataframe:  # identical rows have the same id
        unique_id = F.when(is_repeated, F.xxhash64("id", occurrence)).otherwise(F.col("id"))
        changes |= {"id": unique_id, "_stamp": unique_id}
    old_parts = list_parts(directory)
    write_table(rows.withColumns(changes), directory)
    remove_parts(directory, old_parts)
    notes.add_warning(f"{row_count:,} rows share a key, such as {example!r}, so each has a prefix in its `source`.")
