"""Choose a table's image column, key column and passthrough columns."""

import os
from dataclasses import dataclass

import pyarrow as pa

from viewgraph.core.errors import UserError
from viewgraph.core.settings import InputSettings
from viewgraph.images.columns import get_logical_type, is_list_type
from viewgraph.images.files import has_image_suffix, is_linkable_path
from viewgraph.images.notes import InputNotes
from viewgraph.images.parquet import ParquetLayout
from viewgraph.images.parquet_files import ColumnPath, Footer, count_bytes, sample_column

IMAGE_COLUMN_NAMES = ["image", "jpg", "content", "bytes", "png", "webp"]
PATH_COLUMN_NAMES = ["image", "image_path", "path", "file_path", "filepath", "file", "filename", "file_name", "source"]
KEY_COLUMN_NAMES = ["source", "key", "file", "path", "filename", "file_name", "id", "url"]
MAX_HASH_BYTES = 64
MAX_BINARY_BYTES = 4096  # the mean per row of a passthrough column; a larger column is probably a mask or an image
MIN_DISTINCT_KEY_FRACTION = 0.49  # exclusive


class NoImageColumnError(UserError):
    """A table has no column that could hold images. It may be metadata for other inputs."""


@dataclass(frozen=True)
class _Table:
    name: str  # for error messages
    footers: list[Footer]
    column_types: dict[str, pa.DataType]  # logical types, by column name


def choose_layouts(
    footers: list[Footer], settings: InputSettings, notes: InputNotes, is_dataframe: bool = False
) -> list[ParquetLayout]:
    """Return a layout for each of `footers`, the files of one table, which have the same schema.

    Raises NoImageColumnError, or UserError if the choice is ambiguous or `settings` names an unusable column.
    """
    column_types = {field.name: get_logical_type(field.type) for field in footers[0].schema}
    table = _Table("The DataFrame" if is_dataframe else footers[0].file.path, footers, column_types)
    image_column = _choose_image_column(table, settings.image_column)
    image_name_column = _get_image_name_column(table, image_column)
    key_column = _choose_key_column(table, settings.key_column, image_name_column)
    passthrough_fields = _choose_passthrough_fields(table, image_column, key_column, notes)

    holds_only_paths = image_name_column == image_column
    has_path_field = image_name_column[1:] == ("path",)
    layouts = []
    for footer in footers:
        may_link_files = holds_only_paths or (has_path_field and ".".join(image_column) in footer.nullable_paths)
        layout = ParquetLayout(
            footer,
            image_column,
            key_column,
            passthrough_fields,
            path_column=image_name_column if may_link_files else (),
            base_directory=os.getcwd() if is_dataframe else footer.file.root,
            is_dataframe=is_dataframe,
        )
        layouts.append(layout)
    return layouts


def _choose_image_column(table: _Table, configured_name: str | None) -> ColumnPath:
    """Return the column of image bytes or image paths. `configured_name` is the setting `input.image_column`."""
    if configured_name:
        return _get_configured_image_column(table, configured_name)
    bytes_columns = {
        name: column
        for name, data_type in table.column_types.items()
        if (column := _get_image_bytes_path(name, data_type))
    }
    for name in _find_column_names(table, IMAGE_COLUMN_NAMES):
        if name in bytes_columns:
            return bytes_columns[name]
    if all(_is_hash_column(table, column) for column in bytes_columns.values()):
        for name in _find_column_names(table, PATH_COLUMN_NAMES):
            if _is_path_column(table, name):
                return (name,)
    if len(bytes_columns) > 1:
        raise UserError(
            f"{table.name} has several binary columns ({', '.join(bytes_columns)}). "
            "Choose the image column with --set input.image_column=NAME."
        )
    if bytes_columns:
        return next(iter(bytes_columns.values()))
    list_column_names = [name for name in table.column_types if _is_image_list_column(table, name)]
    if unsupported_names := list_column_names or _find_column_names(table, ["image", "images"]):
        raise _make_unsupported_column_error(table, unsupported_names[0])
    raise NoImageColumnError(
        f"{table.name} has no column of image bytes or paths. Its columns are: {', '.join(table.column_types)}.\n"
        "Choose a column of paths with --set input.image_column=NAME. URLs are never followed."
    )


def _get_configured_image_column(table: _Table, configured_name: str) -> ColumnPath:
    matching_names = _find_column_names(table, [configured_name.lower()])
    if not matching_names:
        raise NoImageColumnError(
            f"{table.name} has no column {configured_name!r} for input.image_column. "
            f"Its columns are: {', '.join(table.column_types)}."
        )
    name = matching_names[0]
    if column := _get_image_bytes_path(name, table.column_types[name]):
        return column
    if _is_path_column(table, name):
        return (name,)
    raise _make_unsupported_column_error(table, name)


def _find_column_names(table: _Table, lowercase_names: list[str]) -> list[str]:
    """Return the table's own spelling of each of `lowercase_names` that it has, in that order."""
    names_by_lowercase = {name.lower(): name for name in table.column_types}
    return [names_by_lowercase[name] for name in lowercase_names if name in names_by_lowercase]


def _make_unsupported_column_error(table: _Table, name: str) -> UserError:
    if _is_image_list_column(table, name):
        advice = "Explode it to one image per row."
    else:
        advice = "Decode base64, or download URLs, beforehand."
    return UserError(
        f"{table.name}: column {name!r} has the type {table.column_types[name]}, "
        f"and holds neither image bytes nor image paths.\n{advice}"
    )


def _is_hash_column(table: _Table, column: ColumnPath) -> bool:
    lengths = [len(value) for value in sample_column(table.footers, column, 20) if value]
    return 0 < max(lengths, default=0) <= MAX_HASH_BYTES


def _is_path_column(table: _Table, name: str) -> bool:
    if table.column_types[name] != pa.string():
        return False
    root = table.footers[0].file.root
    paths = (value for value in sample_column(table.footers, (name,), 100) if value and is_linkable_path(value))
    return any(has_image_suffix(path) or os.path.isfile(os.path.join(root, path)) for path in paths)


def _is_image_list_column(table: _Table, name: str) -> bool:
    data_type = table.column_types[name]
    return is_list_type(data_type) and bool(_get_image_bytes_path(name, data_type.value_type))


def _get_image_bytes_path(name: str, data_type: pa.DataType) -> ColumnPath:
    """Return the leaf that holds the bytes of a binary column or a Hugging Face or Spark image struct, or else ()."""
    if data_type == pa.binary():
        return (name,)
    if _has_field(data_type, "bytes"):
        return name, "bytes"
    if all(_has_field(data_type, field_name) for field_name in ("data", "height", "nChannels")):
        return name, "data"
    return ()


def _get_image_name_column(table: _Table, image_column: ColumnPath) -> ColumnPath:
    """Return the leaf of `image_column` that holds each image's file name, or () if it has none."""
    data_type = table.column_types[image_column[0]]
    for field_name in ("path", "origin"):
        if _has_field(data_type, field_name):
            return image_column[0], field_name
    return image_column if data_type == pa.string() else ()


def _choose_key_column(table: _Table, configured_name: str | None, image_name_column: ColumnPath) -> ColumnPath:
    """Return the column that names the rows, or (). `configured_name` is the setting `input.key_column`.

    By default it is the first of KEY_COLUMN_NAMES and `image_name_column` whose sampled values are unique, or else the
    one with the largest fraction of distinct values.
    """
    scalar_names = {
        name.lower(): name
        for name, data_type in table.column_types.items()
        if not pa.types.is_nested(data_type) and data_type != pa.binary()
    }
    if configured_name:
        if configured_name.lower() not in scalar_names:
            raise UserError(
                f"{table.name} has no usable column {configured_name!r} for input.key_column. "
                f"Its usable columns are: {', '.join(scalar_names.values())}."
            )
        return (scalar_names[configured_name.lower()],)
    candidates: list[ColumnPath] = [(scalar_names[name],) for name in KEY_COLUMN_NAMES if name in scalar_names]
    if image_name_column:
        candidates.append(image_name_column)
    best_column: ColumnPath = ()
    best_fraction = MIN_DISTINCT_KEY_FRACTION
    for column in candidates:
        values = sample_column(table.footers, column)
        distinct_fraction = len(set(values) - {None, ""}) / max(len(values), 1)
        if distinct_fraction == 1:
            return column
        if distinct_fraction > best_fraction:
            best_column = column
            best_fraction = distinct_fraction
    return best_column


def _choose_passthrough_fields(
    table: _Table, image_column: ColumnPath, key_column: ColumnPath, notes: InputNotes
) -> dict[str, pa.Field]:
    """Return the columns and partition values to copy to the output, by name."""
    first_footer = table.footers[0]
    fields = {field.name: field for field in first_footer.schema}
    fields |= {name: pa.field(name, value.type) for name, value in first_footer.file.partition.items()}
    max_column_bytes = MAX_BINARY_BYTES * sum(footer.row_count for footer in table.footers)
    for name, data_type in table.column_types.items():
        is_internal = name == "_stamp" or key_column == (name,) == ("source",)
        holds_image_bytes = name == image_column[0] and data_type != pa.string()
        is_binary = "binary" in str(data_type)
        if is_internal or holds_image_bytes:
            del fields[name]
        elif is_binary and sum(count_bytes(footer, name) for footer in table.footers) > max_column_bytes:
            notes.add_warning(
                f"Column {name!r} is dropped, since it holds over {MAX_BINARY_BYTES:,} binary bytes a row."
            )
            del fields[name]
    return fields


def _has_field(data_type: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(data_type) and data_type.get_field_index(name) >= 0
