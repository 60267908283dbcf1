"""The stage that recognizes the images that a model already has, even under another name or modification time."""

from collections.abc import Iterator
from functools import reduce

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from viewgraph.core.stored_names import StageName
from viewgraph.images.inputs import LOCATION_SCHEMA
from viewgraph.images.reading import compute_content_digest, read_image_contents
from viewgraph.spark.stage import StageContext, StageResult, declare_stage
from viewgraph.spark.tables import materialize_frame, write_table
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.model import Model

DIGEST_SCHEMA = pa.schema({"_stamp": pa.int64(), "source": pa.string(), "digest": pa.int64()})
IMAGES_PER_TASK = 200, 10_000


@declare_stage(StageName.CHANGES)
def inherit_ids(image_index: DataFrame, model: Model, *, context: StageContext) -> StageResult:
    """Return `image_index` with the id in `model` of every image whose content it has, and a new id for the others.

    The metadata counts the images that were `added` and `removed`, those that were present at the last fit as
    `fitted`, and the model's readable images that remain as `readable_kept`.
    """
    spark = image_index.sparkSession
    previous = model.dataframe(spark, "stamps")
    known = previous.select("_stamp", "id", "_fitted")
    new_files = image_index.select(*LOCATION_SCHEMA.names, "_stamp").join(previous, "_stamp", "left_anti")
    missing_files = previous.join(image_index, "_stamp", "left_anti")
    # With both new and missing files, some may only have been touched, moved or repacked. Their digests tell.
    digests = context.open_table(DIGEST_SCHEMA, "digests")
    if not missing_files.isEmpty() and digests.append_rows(new_files, _compute_digests, IMAGES_PER_TASK):
        moved_files = _match_moved_files(digests.read_columns(*DIGEST_SCHEMA.names), missing_files)
        known = known.join(missing_files, "_stamp", "left_anti").unionByName(moved_files)

    # A new id is not the file fingerprint itself: a file may come back after its id has passed to a copy.
    new_id = F.xxhash64("_stamp", F.lit(model.manifest["key"]))
    rows = image_index.drop("id", "_fitted").join(known, "_stamp", "left")
    rows = rows.withColumns({"id": F.coalesce("id", new_id), "_fitted": F.expr("nvl(_fitted, false)")})
    write_table(rows, context.table_directory)
    rows = read_table(spark, context.table_directory)
    return StageResult(rows, metadata=_count_changes(rows, previous, model))


def _count_changes(image_index: DataFrame, previous: DataFrame, model: Model) -> dict[str, int]:
    current = image_index.select("id", "_fitted")
    joined = current.join(previous.selectExpr("id", "true AS is_kept"), "id", "left")
    counts = joined.selectExpr("count(*)", "count(is_kept)", "count_if(_fitted)")
    image_count, kept_count, fitted_count = counts.collect()[0]
    readable = model.dataframe(current.sparkSession, "images").where("status != 'unreadable'")
    return {
        "added": image_count - kept_count,
        "removed": model.manifest["counts"]["photos"] - kept_count,
        "fitted": fitted_count,
        "readable_kept": readable.selectExpr("photo AS id").join(current, "id", "left_semi").count(),
    }


def _compute_digests(locations: pd.DataFrame) -> Iterator[pd.DataFrame]:
    rows = (
        (row.id, row.source, compute_content_digest(content))
        for row, content in read_image_contents(locations)
        if isinstance(content, bytes)
    )
    yield pd.DataFrame(rows, columns=DIGEST_SCHEMA.names)


def _match_moved_files(new_files: DataFrame, missing_files: DataFrame) -> DataFrame:
    """Return (_stamp, id, _fitted), matched one to one: by digest and source, then base name, then digest alone."""
    base_name = F.substring_index("source", "/", -1)
    new_files = new_files.withColumn("name", base_name)
    missing_files = missing_files.withColumn("name", base_name)
    matches = []
    for keys in (["digest", "source"], ["digest", "name"], ["digest"]):
        rank = F.row_number().over(Window.partitionBy(*keys).orderBy("source", "_stamp")).alias("rank")
        ranked_missing = missing_files.select(*keys, "id", "_fitted", rank)
        pairs = new_files.select(*keys, "_stamp", rank).join(ranked_missing, [*keys, "rank"])
        matched = materialize_frame(pairs.select("_stamp", "id", "_fitted"))
        matches.append(matched)
        new_files = new_files.join(matched, "_stamp", "left_anti")
        missing_files = missing_files.join(matched, "id", "left_anti")
    return reduce(DataFrame.union, matches)
