"""The image column that the UDFs read, and the structs that they return."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql.types import (
    ArrayType,
    BinaryType,
    DoubleType,
    FloatType,
    IntegerType,
    LongType,
    StringType,
    StructField,
    StructType,
)

from viewgraph.core.errors import UserError
from viewgraph.images.reading import ImageRecord, load_cell_record

_STATUS_FIELDS = [StructField(name, StringType()) for name in ("source", "status", "reason")]
_OBJECT_FIELDS = [
    StructField("category", StringType()),
    *(StructField(name, DoubleType()) for name in ("azimuth", "elevation", "roll", "confidence")),
    StructField("symmetry", IntegerType()),
    StructField("box", ArrayType(DoubleType())),
]
LABEL_TYPE = StructType(
    [*_STATUS_FIELDS, *_OBJECT_FIELDS, StructField("objects", ArrayType(StructType(_OBJECT_FIELDS)))]
)
EMBEDDING_TYPE = StructType(
    [*_STATUS_FIELDS, StructField("embedding", ArrayType(FloatType())), StructField("node", LongType())]
)
IMAGE_STRUCT_FIELDS = [{"bytes", "path"}, {"data", "height", "width", "nChannels"}]  # the Hub's, and Spark's


def require_image_column(dataset: DataFrame, column_name: str) -> None:
    """Raise UserError unless the column `column_name` of `dataset` has a type that can hold images."""
    data_type = dataset.select(column_name).schema[0].dataType
    field_names = set(data_type.names) if isinstance(data_type, StructType) else set()
    is_image_struct = any(names <= field_names for names in IMAGE_STRUCT_FIELDS)
    if not (is_image_struct or isinstance(data_type, BinaryType | StringType)):
        raise UserError(
            f"inputCol={column_name!r} has the type {data_type.simpleString()}. "
            "It must hold each file's bytes, its path, or an image struct."
        )


def read_column_records(batches: Iterable[pd.Series | pd.DataFrame]) -> Iterator[ImageRecord]:
    """Yield a record for each cell of a UDF's input."""
    for batch in batches:
        for cell in batch.to_dict("records") if isinstance(batch, pd.DataFrame) else batch:
            yield load_column_record(cell)


def load_column_record(cell: Any, position: int = 0) -> ImageRecord:
    """Return the record of one `cell`. Its index row has `position`, and the cell's path as `source`."""
    if isinstance(cell, dict) and "nChannels" in cell:  # a null row turns the batch's integers into floats
        cell = cell | {name: int(cell[name]) for name in ("height", "width", "nChannels") if pd.notna(cell[name])}
    source = cell.get("path") or cell.get("origin") if isinstance(cell, dict) else cell
    row = SimpleNamespace(id=position, position=position, source=source if isinstance(source, str) else None)
    return load_cell_record(row, cell if isinstance(cell, bytes | bytearray | str | dict) else None)
