"""Write CSV that is safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Iterable
from itertools import chain
from typing import Any, TextIO

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(header: Iterable[str], rows: Iterable[Iterable[Any]], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows(map(format_csv_cell, row) for row in chain([header], rows))


def format_csv_cell(value: Any) -> Any:
    """Return `value` as `csv.writer` should write it: NaN as empty, containers as JSON and bytes as hexadecimal."""
    if value != value:  # NaN
        return None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_non_json_value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES):
        return f"'{value}"  # the apostrophe stops a spreadsheet from evaluating the text as a formula
    return value


def _format_non_json_value(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
