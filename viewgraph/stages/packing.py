"""The update of an `ingest` table from an image index."""

import os
from collections.abc import Iterable, Iterator

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from viewgraph.images.decoding import UnreadableImageError, decode_image_with_pixel_count
from viewgraph.images.files import InputFile, make_parent_resolver
from viewgraph.images.reading import RETRYABLE_REASONS, read_image_contents
from viewgraph.spark.incremental import IncrementalTable
from viewgraph.spark.tables import materialize_frame
from viewgraph.stages.image_index import select_locations

PACKED_SCHEMA = pa.schema({"source": pa.string(), "image": pa.binary(), "error": pa.string(), "_stamp": pa.int64()})
IMAGES_PER_FILE = 500, 2000


def pack_images(image_index: DataFrame, table: IncrementalTable) -> dict[str, int]:
    """Add the files that `table` lacks, and replace those that changed and can be decoded.

    Returns the number of `photos` in `table`, how many were `packed` now, and how many files have an `error`.
    """
    locations = select_locations(image_index)
    if table.has_parts():
        table.drop_rows(table.read_columns("_stamp", "error").where(F.col("error").isin(RETRYABLE_REASONS)), "_stamp")
    missing = locations.withColumn("has_stored_image", F.lit(False))
    if table.has_parts():
        stored = materialize_frame(table.read_columns("source", "error", "_stamp").drop("part"))
        locations = materialize_frame(_use_stored_paths(locations, stored))
        with_images = stored.where("error IS NULL").selectExpr("source", "true AS has_stored_image").distinct()
        missing = locations.join(stored.selectExpr("_stamp AS id"), "id", "left_anti")
        missing = missing.join(with_images, "source", "left").fillna(False, "has_stored_image")
    attempted_count = table.append_rows(missing, _read_packed_rows, IMAGES_PER_FILE)

    # Each source keeps its best row: one with an image before one with an error, and then the file's current version.
    rows = table.read_columns("source", "error", "_stamp").join(locations, "source", "left_semi")
    rows = rows.join(locations.selectExpr("id AS _stamp", "true AS is_current"), "_stamp", "left")
    order = F.col("error").isNotNull(), F.col("is_current").isNull(), F.col("_stamp"), F.col("part")
    rows = rows.withColumn("rank", F.row_number().over(Window.partitionBy("source").orderBy(*order)))
    rejected_count = locations.join(rows.selectExpr("_stamp AS id"), "id", "left_anti").count()
    table.drop_rows(rows.where("rank > 1"), "_stamp")

    row_count, error_count = table.read_columns("error").selectExpr("count(*)", "count(error)").collect()[0]
    return {"photos": row_count, "packed": attempted_count - rejected_count, "error": error_count + rejected_count}


def _use_stored_paths(locations: DataFrame, stored: DataFrame) -> DataFrame:
    """Give a file that is stored under another path, through a symbolic link, that path and its id."""
    unmatched_files = locations.join(stored, "source", "left_anti").where("column IS NULL")
    unmatched_rows = stored.join(locations, "source", "left_anti").select("source")
    if unmatched_files.isEmpty() or unmatched_rows.isEmpty():
        return locations
    schema = "source string, real_path string"
    listed_paths = unmatched_files.select("source").mapInPandas(_add_real_paths, schema)
    stored_paths = unmatched_rows.mapInPandas(_add_real_paths, schema)
    stored_paths = stored_paths.groupBy("real_path").agg(F.min("source").alias("stored_source"))
    aliases = listed_paths.join(stored_paths, "real_path").select("source", "stored_source")
    aliases = aliases.mapInPandas(_add_stored_ids, "source string, stored_source string, stored_id long")
    rows = locations.join(aliases, "source", "left")
    rows = rows.withColumns({"id": F.coalesce("stored_id", "id"), "source": F.coalesce("stored_source", "source")})
    return select_locations(rows)


def _add_real_paths(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    resolve_path = make_parent_resolver()
    for rows in batches:
        rows = rows[rows.source.map(os.path.isabs) & rows.source.map(os.path.lexists)]
        yield rows.assign(real_path=pd.Series(map(resolve_path, rows.source), rows.index, dtype=object))


def _add_stored_ids(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    for rows in batches:
        yield rows.assign(stored_id=[InputFile.from_path(path).fingerprint for path in rows.stored_source])


def _read_packed_rows(locations: pd.DataFrame) -> Iterator[pa.Table]:
    for row, content in read_image_contents(locations):
        image = content if isinstance(content, bytes) else None
        error = None if isinstance(content, bytes) else str(content)
        if not row.has_stored_image or _can_decode(image):
            yield pa.table([[row.source], [image], [error], [row.id]], PACKED_SCHEMA)


def _can_decode(content: bytes | None) -> bool:
    try:
        decode_image_with_pixel_count(content or b"", strict=True)
    except UnreadableImageError:
        return False
    return True
