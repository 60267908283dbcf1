"""The stage that selects spins: full turns in even steps, through images of similar appearance."""

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import decode_float16
from viewgraph.detection.boxes import crop_to_box
from viewgraph.images.decoding import decode_image, encode_jpeg, limit_image_size
from viewgraph.images.reading import read_image_records
from viewgraph.pose.spin import STEP_DEGREES, TARGET_AZIMUTHS, compute_appearance_descriptors, find_spins
from viewgraph.spark.stage import declare_stage
from viewgraph.spark.tables import collect_by_ids, collect_shuffled, make_shuffle_order
from viewgraph.stages.image_index import select_locations

CANDIDATES_PER_STEP = 150
CROP_SIZE = 420  # pixels on the longer side, for the report's viewer


@declare_stage(StageName.SPINS)
def select_spins(
    image_index: DataFrame, features: DataFrame, embeddings: DataFrame, azimuths: DataFrame
) -> pd.DataFrame:
    """Return (path, position, id, azimuth, picture) from the images in `embeddings`. `picture` is a JPEG crop."""
    images = azimuths.join(embeddings.select("id", "digest"), "id")
    step = F.round(F.col("azimuth") / STEP_DEGREES) % len(TARGET_AZIMUTHS)
    by_confidence = Window.partitionBy(step).orderBy(F.desc(F.round("confidence", 1)), *make_shuffle_order(0))
    ranked = images.withColumn("rank", F.row_number().over(by_confidence))
    rows = collect_shuffled(ranked.where(F.col("rank") <= CANDIDATES_PER_STEP), 0)
    rows = rows.merge(collect_by_ids(features.select("id", "crop", "summary", "box"), rows.id), how="left")
    rows = rows[rows.confidence >= rows.confidence.max() / 3].reset_index(drop=True)

    row_azimuths = rows.azimuth.to_numpy()
    thumbnails = [decode_image(bytes(jpeg), min_size=1) for jpeg in rows.crop]
    appearance = compute_appearance_descriptors(thumbnails, decode_float16(rows.summary), row_azimuths)
    spins = find_spins(row_azimuths, rows.confidence.to_numpy() + 1e-9, appearance)

    steps = [(path, position, row) for path, spin in enumerate(spins) for position, row in enumerate(spin)]
    table = pd.DataFrame(steps, columns=["path", "position", "row"], dtype="int64")
    table = table.join(rows[["id", "azimuth", "box", "crop"]], on="row")
    crops = _read_crops(select_locations(image_index), dict(zip(table.id, table.box, strict=True)))
    table["picture"] = [crops.get(row.id, row.crop) for row in table.itertuples()]
    return table[["path", "position", "id", "azimuth", "picture"]]


def _read_crops(locations: DataFrame, boxes: dict[int, np.ndarray]) -> dict[int, bytes]:
    """Return a JPEG of each of about a hundred `boxes`, by id, from the images that can still be read."""
    crops = {}
    for record in read_image_records(collect_by_ids(locations, boxes)):
        if record.image is not None:
            crop = crop_to_box(record.image, boxes[record.index_row.id])
            crops[record.index_row.id] = encode_jpeg(limit_image_size(crop, CROP_SIZE))
    return crops
