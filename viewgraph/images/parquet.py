"""Convert a Parquet file's rows to image index rows: each image's location, name and passthrough columns."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from viewgraph.images.columns import describe_fields
from viewgraph.images.files import InputFile, decode_file_uri, is_linkable_path
from viewgraph.images.notes import InputNotes
from viewgraph.images.parquet_files import ColumnPath, Footer, get_leaf, read_batches, read_columns, read_null_mask
from viewgraph.images.reading import compute_cell_digest
from viewgraph.storage.paths import is_transient
from viewgraph.storage.s3 import is_s3_path


@dataclass(frozen=True)
class RowBatch:
    """Rows of a table or shard, as columns."""

    locations: dict[str, Any]  # columns of `inputs.LOCATION_SCHEMA`
    passthrough: dict[str, pa.Array]  # by name in the input


@dataclass(frozen=True)
class ParquetLayout:
    """The role of each column of one Parquet file."""

    footer: Footer
    image_column: ColumnPath
    key_column: ColumnPath  # empty if the rows have no names
    passthrough_fields: dict[str, pa.Field]  # by name in the input
    path_column: ColumnPath = ()  # the linked file of each row without image bytes; empty if no row can link one
    base_directory: str = ""  # of relative paths in `path_column`
    is_dataframe: bool = False  # a temporary copy of a DataFrame, whose rows are identified by content, not by location

    @property
    def row_count(self) -> int:
        return int(self.footer.file.get_live_mask(self.footer.row_count).sum())

    def compute_fingerprint(self) -> tuple:
        """Return all that the index rows depend on besides the Parquet file, including each linked file's version."""
        fingerprint_sum = sum(file.fingerprint for file in self._list_linked_files())
        fields = describe_fields(self.passthrough_fields)
        return self.footer.file, self.image_column, self.key_column, fields, self.path_column, fingerprint_sum

    def read_rows(self, file: InputFile, notes: InputNotes) -> Iterator[RowBatch]:
        """Yield the live rows of `file`, the Parquet file that this layout describes."""
        first_id = InputFile.from_version(file.path, file.fingerprint, self.image_column).fingerprint
        link_mask = self._read_link_mask()
        for row_indices, batch in read_batches(self.footer, self._list_required_columns()):
            keys = self._get_keys(batch, len(row_indices))
            locations = {
                "id": (first_id + row_indices).tolist(),
                "source": [key or f"{file.printable_path}#{row}" for key, row in zip(keys, row_indices, strict=True)],
                "file": [os.fsencode(file.path)] * len(row_indices),
                "column": [".".join(self.image_column)] * len(row_indices),
                "row": row_indices,
            }
            if self.is_dataframe:
                _identify_rows_by_content(locations, batch[self.image_column[0]].to_pylist(), keys)
            if self.path_column:
                self._link_rows(locations, get_leaf(batch, self.path_column).to_pylist(), link_mask[row_indices])
            yield RowBatch(locations, self._get_passthrough_columns(batch, len(row_indices)))

    def resolve_path(self, cell: object) -> str | None:
        """Return the absolute path that `cell` names. A URL gives None, as does a local path in a table on S3."""
        if not isinstance(cell, str) or not is_linkable_path(cell):
            return None
        path = decode_file_uri(cell)
        if is_s3_path(self.base_directory):
            return None if path.startswith("/") or ".." in path.split("/") else f"{self.base_directory}/{path}"
        return os.path.join(self.base_directory, path)

    def _list_required_columns(self) -> list[ColumnPath]:
        partition = self.footer.file.partition
        columns: list[ColumnPath] = [(name,) for name in self.passthrough_fields if name not in partition]
        columns += [column for column in (self.key_column, self.path_column) if column]
        if self.is_dataframe:
            columns.append(self.image_column[:1])
        return columns

    def _get_keys(self, batch: pa.RecordBatch, row_count: int) -> list[str | None]:
        if not self.key_column:
            return [None] * row_count
        return get_leaf(batch, self.key_column).cast(pa.string()).to_pylist()

    def _get_passthrough_columns(self, batch: pa.RecordBatch, row_count: int) -> dict[str, pa.Array]:
        partition = self.footer.file.partition
        return {
            name: pa.repeat(partition[name], row_count) if name in partition else batch[name]
            for name in self.passthrough_fields
        }

    def _read_link_mask(self) -> np.ndarray:
        """Return a mask of the file's rows whose image is the file that `path_column` names."""
        if self.path_column in ((), self.image_column):
            return np.full(self.footer.row_count, bool(self.path_column))
        return read_null_mask(self.footer, self.image_column)

    def _link_rows(self, locations: dict[str, Any], paths: list[str | None], link_mask: np.ndarray) -> None:
        """Point each row of `locations` that `link_mask` selects at the file in `paths`, unless it is missing."""
        for index in np.flatnonzero(link_mask):
            if file := self._find_linked_file(paths[index]):
                linked_row = InputFile.from_version(file.path, file.fingerprint, locations["id"][index])
                locations["id"][index] = linked_row.fingerprint
                locations["file"][index] = os.fsencode(file.path)
                locations["column"][index] = None

    def _list_linked_files(self) -> Iterator[InputFile]:
        if not self.path_column:
            return
        for (paths,) in read_columns(self.footer, [self.path_column]):
            yield from filter(None, map(self._find_linked_file, paths.to_pylist()))

    def _find_linked_file(self, cell: object) -> InputFile | None:
        """Return the file that `cell` names, or None if it names none or the file does not exist.

        Other errors are handled as when an image file is read: an S3 error or a transient error is raised, and a local
        file that is inaccessible is returned, so that reading it gives its row the actual `reason`.
        """
        path = self.resolve_path(cell)
        if path is None:
            return None
        try:
            return InputFile.from_path(path)
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError as error:
            if is_s3_path(path) or is_transient(error):
                raise
            return InputFile.from_version(path, error.errno)


def _identify_rows_by_content(locations: dict[str, Any], cells: list[Any], keys: list[str | None]) -> None:
    """Derive the `id` of each row of `locations`, and its `source` if it has no key, from its image cell's digest."""
    for index, (cell, key) in enumerate(zip(cells, keys, strict=True)):
        digest = f"sha256:{compute_cell_digest(cell) % 2**64:016x}"
        locations["id"][index] = InputFile.from_version(digest, key).fingerprint
        locations["source"][index] = key or digest
