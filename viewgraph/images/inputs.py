"""Build the image index, one table with the location of each image, from directories, Parquet files and shards.

The index holds no image bytes. Workers read those one at a time (see `reading`), so a batch of rows fits in memory.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from viewgraph.core.errors import Busy, UserError
from viewgraph.core.settings import InputSettings
from viewgraph.core.stored_names import compute_cache_key
from viewgraph.images.columns import PassthroughColumns, merge_columns
from viewgraph.images.files import (
    NO_EXTENSION,
    InputFile,
    get_extension,
    has_image_suffix,
    has_parquet_suffix,
    has_shard_suffix,
    is_hidden,
    is_image_file,
    make_parent_resolver,
    resolve_symlinks,
    walk_files,
)
from viewgraph.images.notes import InputNotes, format_counts
from viewgraph.images.table_inputs import TableLayout, find_tables, map_concurrently
from viewgraph.storage.paths import StoragePath, get_path_type, to_storage_path, wrap_io_errors

MAX_IMAGE_COUNT = 200_000_000
BATCH_ROW_COUNT = 50_000
SPOOL_BYTES = 2**20
ORIGINAL_SIZE_COLUMNS = "original_width", "original_height"  # written by img2dataset
LOCATION_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "source": pa.string(),
        "file": pa.binary(),  # the path of the image file, Parquet file or shard, from `os.fsencode`
        "column": pa.string(),  # the Parquet column or the shard's member; null for an image file
        "row": pa.int64(),  # the Parquet row index, or the byte offset of the member's header
        "unpadded": pa.float64(),  # width / height before img2dataset made the image square
    }
)
# `_stamp` changes whenever the file does. It is also the `id`, until a refresh finds the same bytes under a new
# `_stamp`, so results stored under an `id` are never stale. `_fitted` is false for images added after the last fit.
IMAGE_INDEX_SCHEMA = pa.schema([*LOCATION_SCHEMA, ("_stamp", pa.int64()), ("_fitted", pa.bool_())])


@dataclass
class Inputs:
    """A job's image files and tables. Of the tables, only the footers and a sample have been read."""

    spool: IO[bytes]  # a temporary Arrow stream with a LOCATION_SCHEMA row for each image file
    image_file_count: int
    file_fingerprint_sum: int  # over the image files; a sum does not depend on the listing order
    tables: dict[InputFile, TableLayout]
    passthrough_columns: PassthroughColumns
    notes: InputNotes

    @cached_property
    def image_count(self) -> int:
        """The number of images, which is an estimate for large shards."""
        return self.image_file_count + sum(layout.row_count for layout in self.tables.values())

    @cached_property
    def fingerprint(self) -> str:
        """A cache key that changes whenever an input file, or an image file that a table links, does."""
        with wrap_io_errors("read the input"):
            fingerprints = map_concurrently(lambda layout: layout.compute_fingerprint(), self.tables.values())
        table_fingerprints = dict(zip(self.tables, fingerprints, strict=True))
        return compute_cache_key(self.image_file_count, self.file_fingerprint_sum, table_fingerprints)

    @property
    def schema(self) -> pa.Schema:
        return make_index_schema(self.passthrough_columns)

    def require_unchanged_tables(self) -> None:
        """Raise Busy if a table changed after it was listed: its images are read by row index, so they may be wrong."""
        with wrap_io_errors("read the input"):
            current_files = map_concurrently(InputFile.from_path, [file.path for file in self.tables])
        for file, current_file in zip(self.tables, current_files, strict=True):
            if current_file != file:
                raise Busy(f"{file.printable_path} changed during the job. Run the same command to resume.")

    def read_image_file_rows(self) -> Iterator[pa.Table]:
        """Return the index rows of the image files, in batches with `schema`."""
        self.spool.seek(0)
        return (
            _make_index_table(dict(zip(batch.column_names, batch.columns, strict=True)), self.schema)
            for batch in pa.ipc.open_stream(self.spool)
        )

    def read_locations(self) -> Iterator[pd.DataFrame]:
        """Yield the LOCATION_SCHEMA rows of the image files and then of the tables, in batches, with no Spark."""
        tables = (
            read_table_rows(file, layout, self.passthrough_columns, self.notes) for file, layout in self.tables.items()
        )
        for rows in chain(self.read_image_file_rows(), chain.from_iterable(tables)):
            yield rows.select(LOCATION_SCHEMA.names).to_pandas()


def make_index_schema(passthrough_columns: PassthroughColumns) -> pa.Schema:
    return pa.schema([*IMAGE_INDEX_SCHEMA, *passthrough_columns.fields])


def list_input_paths(paths: str | StoragePath | Iterable[str | StoragePath]) -> list[StoragePath]:
    """Return the distinct `paths`, sorted so that a directory precedes its contents, which are not listed twice."""
    if isinstance(paths, str | StoragePath):
        paths = [paths]
    return sorted(set(map(to_storage_path, paths)), key=str)


def find_inputs(
    paths: str | StoragePath | Sequence[str | StoragePath], settings: InputSettings, is_dataframe: bool = False
) -> Inputs:
    """List the image files and tables under `paths`. With `is_dataframe`, they are a temporary copy of a DataFrame."""
    notes = InputNotes()
    listed_paths: set[str] = set()
    tables_by_real_path: dict[str, tuple[InputFile, TableLayout]] = {}
    spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
    image_file_count = 0
    file_fingerprint_sum = 0
    with pa.ipc.new_stream(spool, LOCATION_SCHEMA) as writer:
        for input_path in list_input_paths(paths):
            with wrap_io_errors(f"list {input_path}"):
                scan = DirectoryScan(input_path, listed_paths, notes)
                for files in batched(scan.find_image_files(), BATCH_ROW_COUNT):
                    writer.write_table(_make_location_table(files))
                    image_file_count += len(files)
                    file_fingerprint_sum += sum(file.fingerprint for file in files)
                    _check_image_count(image_file_count)
                layouts = find_tables(input_path, scan.table_files, scan.has_image_files, settings, notes, is_dataframe)
            if not layouts and not scan.has_image_files:
                skipped = f" Skipped: {format_counts(notes.skipped)}." if notes.skipped else ""
                raise UserError(
                    f"{input_path} holds no photos (.jpg, .png, .heic, ...), .parquet or .tar files.{skipped}"
                )
            for file, layout in layouts.items():
                tables_by_real_path.setdefault(resolve_symlinks(file.path), (file, layout))
    tables = dict(tables_by_real_path.values())
    passthrough_columns = merge_columns((layout.passthrough_fields for layout in tables.values()), notes)
    inputs = Inputs(spool, image_file_count, file_fingerprint_sum, tables, passthrough_columns, notes)
    if not inputs.image_count:
        raise UserError("The input has no rows.")
    _check_image_count(inputs.image_count)
    return inputs


class DirectoryScan:
    """One pass over `input_path`.

    `listed_paths` holds the real paths of the directories and single files that earlier scans listed. This scan adds
    its own.
    """

    def __init__(self, input_path: StoragePath, listed_paths: set[str], notes: InputNotes) -> None:
        self._input_path = input_path
        self._listed_paths = listed_paths
        self._notes = notes
        self.has_image_files = False
        self.table_files: list[InputFile] = []

    def find_image_files(self) -> Iterator[InputFile]:
        """Yield the image files that no earlier scan yielded, and set `has_image_files` and `table_files`."""
        is_directory = get_path_type(self._input_path) == "directory"
        resolve_parent = make_parent_resolver()
        scanned_paths = set()
        for file in walk_files(self._input_path, self._notes):
            real_path = resolve_parent(file.path)
            real_directory, name = os.path.split(real_path)
            scanned_paths.add(real_directory if is_directory else real_path)
            is_new_directory = real_directory not in self._listed_paths
            if has_parquet_suffix(name) or has_shard_suffix(name):
                self.table_files.append(file)
            elif _is_input_image(file.path, is_explicit=not is_directory):
                self.has_image_files = True
                if (is_new_directory or _is_skipped_in_directory(name)) and real_path not in self._listed_paths:
                    yield file
            elif is_new_directory:
                self._notes.skipped[get_extension(name)] += 1
        self._listed_paths.update(scanned_paths)


def _is_input_image(path: str, is_explicit: bool) -> bool:
    """Return whether `path` is an image. Its header decides if it has no extension, or `is_explicit` as an input."""
    return has_image_suffix(path) or ((is_explicit or get_extension(path) == NO_EXTENSION) and is_image_file(path))


def _is_skipped_in_directory(name: str) -> bool:
    """Return whether the scan of a directory skips an image with this `name`, which only an explicit input lists."""
    return is_hidden(name) or not (has_image_suffix(name) or get_extension(name) == NO_EXTENSION)


def _check_image_count(image_count: int) -> None:
    if image_count > MAX_IMAGE_COUNT:
        raise UserError(f"The input has at least {image_count:,} photos, and the limit is {MAX_IMAGE_COUNT:,}.")


def read_table_rows(
    file: InputFile, layout: TableLayout, passthrough_columns: PassthroughColumns, notes: InputNotes
) -> Iterator[pa.Table]:
    """Yield the index rows of `file`, a Parquet file or a shard with `layout`, in batches."""
    schema = make_index_schema(passthrough_columns)
    for batch in layout.read_rows(file, notes):
        aspect_ratios = _compute_original_aspect_ratios(batch.passthrough, len(batch.locations["id"]))
        columns = batch.locations | {"unpadded": aspect_ratios} | passthrough_columns.select_columns(batch.passthrough)
        yield _make_index_table(columns, schema)


def _compute_original_aspect_ratios(columns: dict[str, pa.Array], row_count: int) -> pa.Array:
    """Return width / height from ORIGINAL_SIZE_COLUMNS, or `row_count` nulls unless both are numeric `columns`."""
    sizes = [columns[name] for name in ORIGINAL_SIZE_COLUMNS if name in columns]
    if len(sizes) < 2 or not all(pa.types.is_integer(size.type) or pa.types.is_floating(size.type) for size in sizes):
        return pa.nulls(row_count)
    width, height = (size.cast(pa.float64()) for size in sizes)
    return pc.divide(width, pc.max_element_wise(height, 1, skip_nulls=False))


def _make_location_table(image_files: Sequence[InputFile]) -> pa.Table:
    columns = {
        "id": [file.fingerprint for file in image_files],
        "source": [file.printable_path for file in image_files],
        "file": [os.fsencode(file.path) for file in image_files],
    }
    return _make_index_table(columns, LOCATION_SCHEMA)


def _make_index_table(columns: dict, schema: pa.Schema) -> pa.Table:
    """Return `columns` as a table with `schema`, with `_stamp` and `_fitted` set and any other missing column null."""
    row_count = len(columns["id"])
    nulls = pa.nulls(row_count)
    columns = columns | {"_stamp": columns["id"], "_fitted": np.ones(row_count, bool)}
    table = pa.table({name: columns.get(name, nulls) for name in schema.names})
    return table.cast(schema, safe=False)  # `merge_columns` has warned of each lossy conversion
