"""Read and write a table, which is a directory of Parquet part files, without a JVM."""

from collections.abc import Iterable

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from viewgraph.storage.ownership import list_parts, record_parts
from viewgraph.storage.paths import StoragePath, atomic_write

ROW_GROUP_BYTES = 8 * 2**20
SINGLE_PART_NAME = "part-0.parquet"


def format_part_name(prefix: str, index: int) -> str:
    """Return the file name of the part that task `index` writes, such as `part-00007.parquet`."""
    return f"{prefix}-{index:05}.parquet"


def open_dataset(table_directory: StoragePath) -> ds.Dataset:
    """Open the part files in `table_directory`, ignoring any other file in it."""
    part_paths = [table_directory / name for name in list_parts(table_directory)]
    filesystem_paths = [getattr(path, "path", None) or str(path) for path in part_paths]  # without the S3 scheme
    return ds.dataset(filesystem_paths, format="parquet", filesystem=getattr(table_directory, "fs", None))


def read_pandas_table(table_directory: StoragePath, columns: list[str] | None = None) -> pd.DataFrame:
    return open_dataset(table_directory).to_table(columns).to_pandas()


def write_pandas_table(rows: pd.DataFrame, table_directory: StoragePath) -> None:
    """Write `rows`, without their index, as the only part of the table in `table_directory`."""
    record_parts(table_directory, [SINGLE_PART_NAME])
    with atomic_write(table_directory / SINGLE_PART_NAME) as temporary_path:
        rows.to_parquet(temporary_path, index=False)


def write_part(batches: Iterable[pd.DataFrame | pa.Table], schema: pa.Schema, path: StoragePath) -> None:
    """Write `batches` atomically to the file `path`, starting a new row group after every ROW_GROUP_BYTES."""
    with atomic_write(path) as temporary_path, pq.ParquetWriter(temporary_path, schema, use_dictionary=False) as writer:
        empty_table = schema.empty_table()  # concatenating with it checks each batch's schema
        buffered_tables: list[pa.Table] = []
        buffered_bytes = 0
        for batch in filter(len, batches):
            table = _to_arrow_table(batch, schema)
            buffered_tables.append(table)
            buffered_bytes += table.nbytes
            if buffered_bytes >= ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables([empty_table, *buffered_tables]))
                buffered_tables = []
                buffered_bytes = 0
        if buffered_tables:
            writer.write_table(pa.concat_tables([empty_table, *buffered_tables]))


def _to_arrow_table(batch: pd.DataFrame | pa.Table, schema: pa.Schema) -> pa.Table:
    if isinstance(batch, pa.Table):
        return batch
    return pa.Table.from_pandas(batch, schema, preserve_index=False, nthreads=1)


def read_row_groups(path: StoragePath, columns: list[str] | None = None) -> Iterable[pa.Table]:
    """Yield each row group of the Parquet file `path`, with only `columns` if given."""
    with path.open("rb") as stream:
        parquet_file = pq.ParquetFile(stream)
        for index in range(parquet_file.num_row_groups):
            yield parquet_file.read_row_group(index, columns, use_threads=False)
