"""Find the live Parquet files and rows of Hive-partitioned and Delta Lake tables, and their partition values."""

import os
import re
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from viewgraph.core.errors import TransientIOError, UserError
from viewgraph.images.files import DELTA_LOG_DIRECTORY, make_parent_resolver
from viewgraph.images.notes import InputNotes
from viewgraph.storage.paths import StoragePath, get_path_type, is_inside, list_entries, to_storage_path
from viewgraph.storage.s3 import get_s3_filesystem, get_s3_options, is_s3_path

DATAFRAME_ADVICE = "Read it with Spark, and pass the DataFrame to the Python function."
# The name of each s3fs option in the library `deltalake`.
DELTA_S3_OPTIONS = {
    "endpoint_url": "aws_endpoint_url",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}


@dataclass(frozen=True)
class DataFile:
    """A live Parquet file of a table."""

    path: str
    root: str  # the table's directory
    partition: dict[str, pa.Scalar] = field(default_factory=dict)
    deleted_rows: bytes = b""  # a bitmap with one bit per row, from `np.packbits`

    def get_key_parts(self) -> tuple:
        return self.path, self.root, {name: str(value) for name, value in self.partition.items()}, self.deleted_rows

    def get_live_mask(self, row_count: int) -> np.ndarray:
        """Return a (row_count,) mask of the rows that are not deleted."""
        bits = np.unpackbits(np.frombuffer(self.deleted_rows, np.uint8))[:row_count]
        return np.pad(bits, (0, row_count - len(bits))) == 0


def find_data_files(input_path: StoragePath, paths: list[str], notes: InputNotes) -> list[DataFile]:
    """Return the live files among `paths`, the Parquet files under `input_path`. The others are counted in `notes`."""
    resolve_parent = make_parent_resolver()

    @cache
    def find_delta_root(directory: str) -> str | None:
        if _has_delta_log(directory):
            return directory
        parent = os.path.dirname(directory)
        return None if parent == directory or parent.endswith(":") else find_delta_root(parent)

    def find_table_root(path: str) -> tuple[str, bool]:
        delta_root = find_delta_root(os.path.dirname(resolve_parent(path)))
        return delta_root or _get_hive_root(os.path.dirname(path)), delta_root is not None

    files: list[DataFile] = []
    sorted_paths = sorted(paths, key=lambda path: (find_table_root(path), path))
    for (root, is_delta), table_paths in groupby(sorted_paths, find_table_root):
        if is_delta:
            files += _find_delta_files(input_path, root, list(table_paths), notes)
        else:
            _reject_unsupported_formats(root)
            files += _find_hive_files(root, list(table_paths))
    return files


def _has_delta_log(directory: str) -> bool:
    try:
        return get_path_type(to_storage_path(directory) / DELTA_LOG_DIRECTORY) == "directory"
    except PermissionError:  # the user may have access only below this directory
        return False


def _get_hive_root(directory: str) -> str:
    while "=" in os.path.basename(directory):
        directory = os.path.dirname(directory)
    return directory


def _reject_unsupported_formats(root: str) -> None:
    """Raise UserError for a Hudi or Iceberg table, whose directory also holds the files of deleted and updated rows."""
    if get_path_type(to_storage_path(root) / ".hoodie"):
        raise UserError(f"{root} is an Apache Hudi table, which viewgraph cannot read. {DATAFRAME_ADVICE}")
    if os.path.basename(root) == "data":
        iceberg_root = to_storage_path(root).parent
        if any(name.endswith(".metadata.json") for name in list_entries(iceberg_root / "metadata")):
            raise UserError(
                f"{iceberg_root} is an Apache Iceberg table, which viewgraph cannot read. {DATAFRAME_ADVICE}"
            )


def _find_hive_files(root: str, paths: list[str]) -> list[DataFile]:
    if all(os.path.dirname(path) == root for path in paths):
        return [DataFile(path, root) for path in paths]
    open_dataset = partial(
        ds.dataset,
        [path.removeprefix("s3a://") for path in paths],
        format="parquet",
        partition_base_dir=root.removeprefix("s3a://"),
        filesystem=get_s3_filesystem() if is_s3_path(root) else None,
    )
    # These columns stay strings: as an integer, `code=007` would lose its leading zeros.
    zero_padded_names = {name for path in paths for name in re.findall(r"/([^/=]+)=0\w+(?=/)", path.removeprefix(root))}
    try:
        inferred_schema = open_dataset(partitioning="hive").partitioning.schema
        schema = pa.schema(
            column.with_type(pa.string()) if column.name in zero_padded_names else column for column in inferred_schema
        )
        dataset = open_dataset(partitioning=ds.partitioning(schema, flavor="hive"))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {root} as a partitioned Parquet table: {error}") from None
    files = []
    for path, fragment in zip(paths, dataset.get_fragments(), strict=True):
        values = ds.get_partition_keys(fragment.partition_expression)
        partition = {column.name: pa.scalar(values.get(column.name), column.type) for column in schema}
        files.append(DataFile(path, root, partition))
    return files


def _find_delta_files(input_path: StoragePath, root: str, paths: list[str], notes: InputNotes) -> list[DataFile]:
    resolve_parent = make_parent_resolver()
    unmatched_files = _read_delta_log(root)
    files = []
    for path in paths:
        if live_file := unmatched_files.pop(resolve_parent(path), None):
            files.append(DataFile(path, root, live_file.partition, live_file.deleted_rows))
        else:
            notes.skipped["superseded Delta file"] += 1
    for path in unmatched_files:
        if is_inside(to_storage_path(root), input_path) or is_inside(to_storage_path(path), input_path):
            raise UserError(f"The Delta Lake table {root} lists {path}, which is not among its files.")
    return files


def _read_delta_log(root: str) -> dict[str, DataFile]:
    """Return the live files of the Delta table at `root`, by path."""
    from deltalake import DeltaTable  # a large native library, which only Delta inputs need
    from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(root, storage_options=_make_delta_s3_options() if is_s3_path(root) else None)
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise UserError(f"The Delta Lake table {root} uses column mapping. {DATAFRAME_ADVICE}")
        add_actions = pa.table(table.get_add_actions(flatten=True))
        has_deletion_vectors = "deletionVectors" in (table.protocol().reader_features or [])
        deletion_vectors = pa.table(table.deletion_vectors()).to_pylist() if has_deletion_vectors else []
    except DeltaError as error:
        raise UserError(f"Cannot read the Delta Lake table {root}: {error}") from None
    except OSError as error:  # `deltalake` has already retried, and gives no HTTP status
        raise TransientIOError(f"Cannot read the Delta Lake table {root}: {error}") from None
    deleted_rows_by_name = {}
    for deletion_vector in deletion_vectors:
        file_name = os.path.basename(unquote(deletion_vector["filepath"]))
        deleted_rows_by_name[file_name] = np.packbits(~np.array(deletion_vector["selection_vector"], bool)).tobytes()
    files = {}
    for index, relative_path in enumerate(add_actions["path"].to_pylist()):
        path = os.path.join(root, unquote(relative_path))
        partition = {name: add_actions[f"partition.{name}"][index] for name in table.metadata().partition_columns}
        files[path] = DataFile(path, root, partition, deleted_rows_by_name.get(os.path.basename(path), b""))
    return files


def _make_delta_s3_options() -> dict[str, Any]:
    s3_options = get_s3_options()
    delta_options = {
        delta_name: s3_options[name] for name, delta_name in DELTA_S3_OPTIONS.items() if name in s3_options
    }
    if "client_kwargs" in s3_options:
        delta_options["aws_region"] = s3_options["client_kwargs"]["region_name"]
    delta_options["allow_http"] = str(s3_options.get("endpoint_url", "").startswith("http://")).lower()
    return delta_options
