"""Read an input Parquet file's footer, and its columns in batches of bounded size without its deleted rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from viewgraph.core.errors import UserError
from viewgraph.images.columns import add_spark_types
from viewgraph.images.files import open_file
from viewgraph.images.table_formats import DataFile
from viewgraph.storage.paths import is_transient

# The size of the sample from which a table's key column is chosen.
SAMPLE_ROW_COUNT = 10_000
SAMPLE_FILE_COUNT = 32
MAX_BATCH_ROW_COUNT = 50_000
MAX_BATCH_BYTES = 16 * 2**20

type ColumnPath = tuple[str, ...]  # a column's name and, for a struct, the name of one field


@dataclass(frozen=True)
class Footer:
    file: DataFile
    schema: pa.Schema
    row_count: int
    byte_counts: dict[str, int]  # uncompressed, by the dotted path of each leaf column
    nullable_paths: list[str]  # the dotted paths of the leaf columns that may hold a null in this file


def get_leaf(batch: pa.RecordBatch, column: ColumnPath) -> pa.Array:
    return pc.struct_field(batch[column[0]], column[1]) if len(column) > 1 else batch[column[0]]


def open_parquet(stream: BinaryIO) -> pq.ParquetFile:
    """Open `stream` so that a column chunk is read through a 1 MB buffer, and never as a whole."""
    return pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us")


def read_footer(file: DataFile) -> Footer:
    try:
        with open_file(file.path, read_ahead=False) as stream:
            parquet_file = open_parquet(stream)
    except (OSError, pa.ArrowException) as error:
        if is_transient(error):
            raise
        raise UserError(f"Cannot read {file.path} as Parquet: {error}") from None
    schema = add_spark_types(parquet_file.schema_arrow)
    for column in parquet_file.schema:
        if column.physical_type == "INT96" and column.path in schema.names:  # Spark's timestamps, which are in UTC
            index = schema.get_field_index(column.path)
            schema = schema.set(index, schema.field(index).with_type(pa.timestamp("us", "UTC")))
    byte_counts = {column.path: 0 for column in parquet_file.schema}
    nullable_paths = set()
    for row_group in map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups)):
        for chunk in map(row_group.column, range(row_group.num_columns)):
            byte_counts[chunk.path_in_schema] += chunk.total_uncompressed_size
            if _is_nullable_chunk(chunk):
                nullable_paths.add(chunk.path_in_schema)
    return Footer(file, schema, parquet_file.metadata.num_rows, byte_counts, sorted(nullable_paths))


def _is_nullable_chunk(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.statistics is None or chunk.statistics.null_count != 0


def count_bytes(footer: Footer, column_name: str) -> int:
    """Return the uncompressed size of a column or, for a dotted `column_name`, of one of its fields."""
    return sum(count for path, count in footer.byte_counts.items() if f"{path}.".startswith(f"{column_name}."))


def compute_batch_size(row_count: int, byte_count: int, max_row_count: int = MAX_BATCH_ROW_COUNT) -> int:
    """Return how many rows fit in MAX_BATCH_BYTES, given that `row_count` rows take `byte_count` bytes."""
    return int(np.clip(MAX_BATCH_BYTES * row_count // max(byte_count, 1), 1, max_row_count))


def read_batches(footer: Footer, columns: list[ColumnPath]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """Yield the row indices and the `columns` of the file's live rows, in batches of about MAX_BATCH_BYTES at most."""
    whole_column_names = {column[0] for column in columns if len(column) == 1}
    field_names = {".".join(column) for column in columns if column[0] not in whole_column_names}
    names = sorted(whole_column_names | field_names)
    byte_count = sum(count_bytes(footer, name) for name in names)
    batch_size = compute_batch_size(footer.row_count, byte_count)
    live_mask = footer.file.get_live_mask(footer.row_count)
    start = 0
    with open_file(footer.file.path, read_ahead=byte_count > MAX_BATCH_BYTES) as stream:
        for batch in open_parquet(stream).iter_batches(batch_size, columns=names):
            batch_mask = live_mask[start : start + batch.num_rows]
            live_batch = batch if batch_mask.all() else batch.filter(batch_mask)
            yield start + np.flatnonzero(batch_mask), live_batch
            start += batch.num_rows


def read_columns(footer: Footer, columns: list[ColumnPath]) -> Iterator[list[pa.Array]]:
    """Yield an array for each of `columns`, for each batch of the file's live rows."""
    for _, batch in read_batches(footer, columns):
        yield [get_leaf(batch, column) for column in columns]


def read_null_mask(footer: Footer, column: ColumnPath) -> np.ndarray:
    """Return a (row_count,) mask of the rows where the leaf `column` is null, deleted rows included.

    A row group is read only if its statistics do not rule out nulls.
    """
    name = ".".join(column)
    byte_count = count_bytes(footer, name)
    batch_size = compute_batch_size(footer.row_count, byte_count)
    null_mask = np.zeros(footer.row_count, bool)
    start = 0
    with open_file(footer.file.path, read_ahead=byte_count > MAX_BATCH_BYTES) as stream:
        parquet_file = open_parquet(stream)
        leaf_index = [leaf.path for leaf in parquet_file.schema].index(name)
        for group_index in range(parquet_file.num_row_groups):
            row_group = parquet_file.metadata.row_group(group_index)
            if not _is_nullable_chunk(row_group.column(leaf_index)):
                start += row_group.num_rows
                continue
            for batch in parquet_file.iter_batches(batch_size, row_groups=[group_index], columns=[name]):
                null_mask[start : start + batch.num_rows] = get_leaf(batch, column).is_null()
                start += batch.num_rows
    return null_mask


def sample_column(footers: list[Footer], column: ColumnPath, row_count: int = SAMPLE_ROW_COUNT) -> list[Any]:
    """Return the first `row_count` values of `column` in the table whose files are `footers`."""
    arrays = (array for footer in footers[:SAMPLE_FILE_COUNT] for (array,) in read_columns(footer, [column]))
    values = (value for array in arrays for value in array[:row_count].to_pylist())
    return list(islice(values, row_count))
