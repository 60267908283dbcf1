"""Separate an input's Parquet files and WebDataset shards that hold images from those that hold only metadata."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from viewgraph.core.errors import UserError
from viewgraph.core.settings import InputSettings
from viewgraph.images.column_choice import IMAGE_COLUMN_NAMES, NoImageColumnError, choose_layouts
from viewgraph.images.files import InputFile, has_parquet_suffix, has_shard_suffix
from viewgraph.images.notes import InputNotes
from viewgraph.images.parquet import ParquetLayout
from viewgraph.images.parquet_files import Footer, read_footer, sample_column
from viewgraph.images.table_formats import find_data_files
from viewgraph.images.webdataset import ShardLayout, inspect_shard
from viewgraph.storage.paths import StoragePath, get_path_type, is_inside, to_storage_path
from viewgraph.storage.s3 import get_s3_options, set_s3_options

CONCURRENT_REQUEST_COUNT = 16
SKIPPED_METADATA = "Parquet file of metadata"

type TableLayout = ParquetLayout | ShardLayout


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` in threads that have the calling thread's S3 options."""
    with ThreadPoolExecutor(CONCURRENT_REQUEST_COUNT, initializer=set_s3_options, initargs=(get_s3_options(),)) as pool:
        return list(pool.map(function, items))


def find_tables(
    input_path: StoragePath,
    files: list[InputFile],
    has_image_files: bool,
    settings: InputSettings,
    notes: InputNotes,
    is_dataframe: bool,
) -> dict[InputFile, TableLayout]:
    """Return the layout of each of `files`, the Parquet files and shards under `input_path`, that holds images.

    If `input_path` also `has_image_files`, an unusable table is counted in `notes`. Otherwise it raises UserError,
    unless it has no column that could hold images and another table has one.
    """
    error_policy = _ErrorPolicy(notes, skips_errors=has_image_files)
    data_files = find_data_files(input_path, [file.path for file in files if has_parquet_suffix(file.path)], notes)
    footers = {file.path: footer for file, footer in error_policy.read_items(read_footer, data_files)}
    shard_metadata = {
        file.path: _pop_shard_metadata(file.path, footers) for file in files if has_shard_suffix(file.path)
    }
    layouts: dict[str, TableLayout] = dict(
        error_policy.read_items(lambda path: inspect_shard(path, shard_metadata[path]), list(shard_metadata))
    )

    no_image_errors: list[NoImageColumnError] = []
    for table_footers in _group_footers_by_table(footers.values()):
        table_notes = InputNotes()
        try:
            table_layouts = choose_layouts(table_footers, settings, table_notes, is_dataframe)
        except NoImageColumnError as error:
            no_image_errors.append(error)
            notes.skipped[SKIPPED_METADATA] += len(table_footers)
        except UserError as error:
            error_policy.handle_error(error, len(table_footers))
        else:
            if has_image_files and _is_metadata_of_image_files(input_path, table_layouts, settings):
                notes.skipped[SKIPPED_METADATA] += len(table_footers)
            else:
                notes.update(table_notes)
                layouts |= {layout.footer.file.path: layout for layout in table_layouts}
    if no_image_errors and not layouts and not has_image_files:
        raise no_image_errors[0]
    files_by_path = {file.path: file for file in files}
    return {files_by_path[path]: layout for path, layout in sorted(layouts.items())}


@dataclass(frozen=True)
class _ErrorPolicy:
    """Records the UserError of an unusable table in `notes` if `skips_errors`, and raises it otherwise."""

    notes: InputNotes
    skips_errors: bool

    def handle_error(self, error: UserError, file_count: int = 1) -> None:
        if not self.skips_errors:
            raise error
        self.notes.skipped["unusable table or shard"] += file_count
        self.notes.add_warning(" ".join(str(error).splitlines()))

    def read_items[T, R](self, read_item: Callable[[T], R], items: list[T]) -> list[tuple[T, R]]:
        """Apply `read_item` to `items` concurrently. Return each item that raised no UserError, with its result."""

        def try_read_item(item: T) -> R | UserError:
            try:
                return read_item(item)
            except UserError as error:
                return error

        results = []
        for item, result in zip(items, map_concurrently(try_read_item, items), strict=True):
            if isinstance(result, UserError):
                self.handle_error(result)
            else:
                results.append((item, result))
        return results


def _group_footers_by_table(footers: Iterable[Footer]) -> list[list[Footer]]:
    """Group `footers` by root directory, schema and partition columns."""
    groups: dict[tuple[str, str], list[Footer]] = {}
    for footer in footers:
        schema_text = repr([*footer.schema, *footer.file.partition])
        groups.setdefault((footer.file.root, schema_text), []).append(footer)
    return list(groups.values())


def _pop_shard_metadata(shard_path: str, footers: dict[str, Footer]) -> Footer | None:
    """Remove and return the entry of `footers` that is img2dataset's metadata for the shard, if there is one."""
    metadata_path = f"{os.path.splitext(shard_path)[0]}.parquet"
    if metadata_path not in footers:
        return None
    column_names = set(footers[metadata_path].schema.names)
    return footers.pop(metadata_path) if "key" in column_names and column_names.isdisjoint(IMAGE_COLUMN_NAMES) else None


def _is_metadata_of_image_files(input_path: StoragePath, layouts: list[ParquetLayout], settings: InputSettings) -> bool:
    """Return whether a table describes the image files under `input_path`, as a file list or `ingest` output does."""
    layout = layouts[0]
    has_known_image_column = settings.image_column or layout.image_column[0].lower() in IMAGE_COLUMN_NAMES
    if not layout.path_column and not has_known_image_column:
        return True  # its only binary column holds something else, such as hashes or embeddings
    name_column = layout.path_column or layout.key_column
    if not name_column:
        return False
    cells = sample_column([file_layout.footer for file_layout in layouts], name_column, 20)
    paths = [to_storage_path(path) for path in map(layout.resolve_path, cells) if path]
    existing_paths = [path for path in paths if get_path_type(path)]
    if not existing_paths:  # the file names in a metadata table are often relative to another directory
        return layout.path_column == layout.image_column
    return any(is_inside(path, input_path) for path in existing_paths)
