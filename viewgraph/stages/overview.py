"""The counts of a table of images, and the bounded sample of it from which the report is made."""

from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from viewgraph.core.angles import HISTOGRAM_BIN_DEGREES, SECTOR_NAMES
from viewgraph.spark.tables import collect_by_ids

IMAGES_PER_BIN = 24
IMAGES_PER_EXCLUDED_STATUS = 40
COLUMNS = ["photo", "source", "status", "reason", "duplicate_of", "azimuth", "confidence"]
BIN_DEGREES = {"wedges": HISTOGRAM_BIN_DEGREES, "sectors": 360 // len(SECTOR_NAMES)}  # by name in the manifest


def sample_overview(images: DataFrame, features: DataFrame, required_ids: set[int]) -> pd.DataFrame:
    """Return the rows and thumbnails of `required_ids` and of a random sample, which is marked as `drawn`.

    The sample is drawn from each status and azimuth bin without regard to confidence, so that errors are visible.
    """
    images = images.select(COLUMNS)
    stratum = Window.partitionBy("status", _make_bin_column(HISTOGRAM_BIN_DEGREES))
    ranked = images.withColumn("rank", F.row_number().over(stratum.orderBy(F.xxhash64("source"), "photo")))
    ranked = ranked.where(F.col("rank") <= IMAGES_PER_EXCLUDED_STATUS)
    drawn_ids = ranked.where(f"status != 'ok' OR rank <= {IMAGES_PER_BIN}").select("photo").toPandas().photo

    ids = {*drawn_ids, *required_ids}
    rows = collect_by_ids(images.withColumnRenamed("photo", "id"), ids)
    rows = rows.merge(collect_by_ids(features.select("id", "thumbnail", "crop"), ids), on="id")
    rows = rows.assign(drawn=rows.id.isin(drawn_ids))
    return rows.rename(columns={"id": "photo"}).sort_values(["source", "photo"])


def count_images(images: DataFrame, has_angles: bool) -> dict[str, Any]:
    """Return the counts of `images` by `status` and, with angles, the azimuth histograms in BIN_DEGREES."""
    bins = [_make_bin_column(degrees).alias(name) for name, degrees in BIN_DEGREES.items()]
    groups = images.groupBy("status", *bins).count().toPandas()
    counts: dict[str, Any] = {"status": groups.groupby("status")["count"].sum().to_dict()}
    if has_angles:
        for name, degrees in BIN_DEGREES.items():
            counts[name] = groups.groupby(name)["count"].sum().reindex(range(360 // degrees), fill_value=0).tolist()
    return counts


def _make_bin_column(bin_degrees: int) -> Column:
    """Return the azimuth bin of each image whose status is ok. Bin 0 is centred on the front."""
    return F.expr(f"IF(status = 'ok', floor((azimuth + {bin_degrees / 2}) % 360 / {bin_degrees}), NULL)")
