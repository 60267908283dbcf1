"""Read stored tables as Spark DataFrames."""

import re
from typing import TYPE_CHECKING

from viewgraph.storage.ownership import select_parts
from viewgraph.storage.paths import StoragePath, list_entries
from viewgraph.storage.s3 import is_s3_path

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType


def to_spark_uri(path: StoragePath) -> str:
    return str(path) if is_s3_path(path) else f"file:{path.as_posix()}"


def read_table(spark: SparkSession, table_directory: StoragePath, schema: StructType | None = None) -> DataFrame:
    """Read the part files in `table_directory`, ignoring any other file in it."""
    entries = list_entries(table_directory)
    parts = select_parts(table_directory, entries)
    uri = to_spark_uri(table_directory)
    reader = spark.read.schema(schema) if schema else spark.read
    # Pass one path with globbing disabled: Hadoop cannot glob a path that contains a colon, and Spark duplicates the
    # entries of a list of paths that contain `[`.
    reader = reader.option("__globPaths__", "false")
    if all(map(_is_ignored_by_spark, entries.keys() - parts.keys())):
        return reader.parquet(uri)
    # Without the recursive lookup, Spark treats subdirectories as partitions. With it, Spark also reads any copies of
    # the parts in subdirectories, so the rows are filtered by the depth of their file.
    reader = reader.options(pathGlobFilter="{" + ",".join(parts) + "}", recursiveFileLookup=True)
    part_depth = len(re.findall("[^/]+", uri)) + 1
    return reader.parquet(uri).where(f"regexp_count(_metadata.file_path, '[^/]+') = {part_depth}")


def _is_ignored_by_spark(name: str) -> bool:
    return name[0] in "._" and "=" not in name
