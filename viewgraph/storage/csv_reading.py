"""Read a CSV with a row for each file, in the dialects that people and spreadsheets write."""

import csv
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from viewgraph.core.errors import UserError
from viewgraph.storage.paths import StoragePath, wrap_io_errors

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ",;\t|"
FILE_COLUMN_NAMES = ("file", "source", "filename", "file name", "path", "image", "clip")  # in order of preference
MAX_CSV_BYTES = 2**30
MAX_PREAMBLE_LINE_COUNT = 50  # the lines that may precede the header row
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


class CsvRow(NamedTuple):
    line_number: int
    file_name: str
    value: str  # of the requested column
    cells: dict[str, str]  # by lowercase column name


def read_csv_rows(path: StoragePath, column: str) -> Iterator[CsvRow]:
    """Yield the data rows of the CSV at `path`, whose header must have `column` and one of FILE_COLUMN_NAMES."""
    text = _read_text(path)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            if header := _find_header(reader, column):
                yield from _parse_data_rows(reader, header, column, path)
                return
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
    raise UserError(f"{path} needs a header row with the columns `file` and `{column}`.")


def _read_text(path: StoragePath) -> str:
    try:
        with wrap_io_errors(f"read {path}"):
            size_bytes = path.stat().st_size
            if size_bytes > MAX_CSV_BYTES:
                raise UserError(f"{path} has {size_bytes:,} bytes, over the limit of 1 GiB for a CSV of labels.")
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None


def _find_header(reader: Reader, column: str) -> list[str] | None:
    """Advance `reader` past the header row and return its lowercase column names, or None if there is no header."""
    for row in reader:
        names = [cell.strip().lower() for cell in row]
        if column in names and any(name in names for name in FILE_COLUMN_NAMES):
            return names
        if reader.line_num > MAX_PREAMBLE_LINE_COUNT:
            break
    return None


def _parse_data_rows(reader: Reader, header: list[str], column: str, path: StoragePath) -> Iterator[CsvRow]:
    """Yield the remaining rows of `reader`, padding short rows and skipping repetitions of `header`."""
    if header.count(column) > 1:
        raise UserError(f"{path} has two `{column}` columns.")
    file_index = next(header.index(name) for name in FILE_COLUMN_NAMES if name in header)
    value_index = header.index(column)
    column_count = len(header)
    for row in reader:
        cells = [cell.strip() for cell in row] + [""] * column_count
        if any(cells[column_count:]):
            raise UserError(f"{path}, line {reader.line_num}: more cells than the header's {column_count}.")
        cells = cells[:column_count]
        if [cell.lower() for cell in cells] != header:
            yield CsvRow(reader.line_num, cells[file_index], cells[value_index], dict(zip(header, cells, strict=True)))
