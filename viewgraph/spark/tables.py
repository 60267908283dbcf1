"""DataFrame operations that several stages share."""

from collections.abc import Iterable

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from viewgraph.storage.dataframes import to_spark_uri
from viewgraph.storage.ownership import reserve_part_prefix
from viewgraph.storage.paths import StoragePath

MAX_BROADCAST_IDS = 200_000  # up to this many ids, a broadcast join is cheaper than a shuffle


def write_table(rows: DataFrame, directory: StoragePath) -> None:
    """Append `rows` to the table in `directory`."""
    options = {
        "mapreduce.output.basename": reserve_part_prefix(directory),
        # Each task commits its own file. On S3 a rename is a copy, which is too slow for the driver alone.
        "mapreduce.fileoutputcommitter.algorithm.version": "2",
    }
    rows.write.options(**options).mode("append").parquet(to_spark_uri(directory))


def quote_name(column_name: str) -> str:
    return "`" + column_name.replace("`", "``") + "`"


def has_checkpoints(rows: DataFrame) -> bool:
    return rows.sparkSession.sparkContext.getCheckpointDir() is not None


def materialize_frame(rows: DataFrame) -> DataFrame:
    """Checkpoint `rows`: in storage if the session has a checkpoint directory, and otherwise on the executors."""
    return rows.checkpoint() if has_checkpoints(rows) else rows.localCheckpoint()


def semi_join_ids(rows: DataFrame, ids: DataFrame, max_id_count: int) -> DataFrame:
    """Return the `rows` whose `id` is in `ids`. For a small `max_id_count`, `rows` are not shuffled."""
    if max_id_count <= MAX_BROADCAST_IDS:
        ids = F.broadcast(ids.select("id"))
    return rows.join(ids, "id", "left_semi")


def filter_by_ids(rows: DataFrame, ids: Iterable[int]) -> DataFrame:
    """Return the `rows` whose `id` is one of `ids`."""
    id_table = pd.DataFrame({"id": pd.Series(list(ids), dtype="int64")})
    return semi_join_ids(rows, rows.sparkSession.createDataFrame(id_table, "id long"), len(id_table))


def collect_by_ids(rows: DataFrame, ids: Iterable[int]) -> pd.DataFrame:
    """Collect the `rows` whose `id` is one of `ids`."""
    return filter_by_ids(rows, ids).toPandas()


def make_shuffle_order(seed: int) -> list[Column]:
    """Return sort columns for a random order that depends on the images' content, not on names or partitions."""
    return [F.xxhash64("digest", F.lit(seed)), F.col("id")]


def collect_shuffled(rows: DataFrame, seed: int) -> pd.DataFrame:
    """Collect `rows` in the shuffle order of `seed`. They are sorted on the driver: Spark would compute them twice."""
    collected = rows.withColumn("order", make_shuffle_order(seed)[0]).toPandas()
    return collected.sort_values(["order", "id"], ignore_index=True).drop(columns="order")
