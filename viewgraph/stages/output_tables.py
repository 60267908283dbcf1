"""The tables of a version, joined from the stages' outputs. docs/tables.md describes those that users read."""

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from viewgraph.spark.tables import collect_by_ids
from viewgraph.stages.image_index import list_passthrough_columns, make_table_file_column
from viewgraph.storage.tables import IMAGE_COLUMNS, TABLE_SORT_COLUMNS

DUPLICATE_REASON = "a re-post"
BOX_COLUMNS = ["box_left", "box_top", "box_right", "box_bottom"]
PLANE_COLUMNS = ["plane_yaw", "plane_pitch", "plane_fold", "realism", "planes_tried", "id"]
EDGE_COLUMNS = ["src", "dst", "affinity", "turn", "in_tree", "sure", "tilt"]


def make_image_table(
    image_index: DataFrame,
    features: DataFrame,
    duplicates: DataFrame,
    nearest_nodes: DataFrame,
    azimuths: DataFrame | None,
    excludes_duplicates: bool,
) -> DataFrame:
    """Return the table `images`. With `excludes_duplicates`, a near-duplicate has the status `duplicate`."""
    rows = features.selectExpr("id", "status", "IF(status = 'ok', NULL, reason) AS reason", "box")
    rows = rows.join(duplicates, "id", "left")
    rows = rows.join(nearest_nodes.select("id", "node"), "id", "left")
    if azimuths is None:
        rows = rows.withColumns(dict.fromkeys(["azimuth", "confidence"], F.lit(None).cast("double")))
    else:
        rows = rows.join(azimuths, "id", "left")
    rows = rows.withColumns(
        {name: F.expr(f"IF(status = 'ok', round(box[{index}], 4), NULL)") for index, name in enumerate(BOX_COLUMNS)}
    )
    if excludes_duplicates:
        rows = rows.withColumn("status", F.expr("IF(duplicate_of IS NULL, status, 'duplicate')"))
        rows = rows.withColumn("reason", F.expr(f"IF(duplicate_of IS NULL, reason, '{DUPLICATE_REASON}')"))
    rows = image_index.join(rows.drop("box"), "id").withColumnRenamed("id", "photo")
    return rows.select(*IMAGE_COLUMNS, *list_passthrough_columns(image_index)).orderBy(*TABLE_SORT_COLUMNS["images"])


def make_fingerprint_table(image_index: DataFrame, features: DataFrame, is_dataframe: bool, is_fit: bool) -> DataFrame:
    """Return the table `stamps`, by which later jobs recognize images. `is_fit` marks them all as `_fitted`."""
    is_fitted = (F.col("_fitted") | is_fit).alias("_fitted")
    files = image_index.select("id", "source", "_stamp", is_fitted, make_table_file_column(is_dataframe))
    return files.join(features.select("id", "digest"), "id")


def make_graph_tables(
    image_index: DataFrame,
    nodes: pd.DataFrame,
    planes: pd.DataFrame,
    edges: pd.DataFrame,
    paths: pd.DataFrame,
    spins: pd.DataFrame | None,
) -> dict[str, pd.DataFrame]:
    """Return the tables `nodes`, `edges` and `paths`. `planes` has PLANE_COLUMNS, and `spins` path, position and id."""
    nodes = nodes[["node", "id"]].merge(planes)
    steps = paths.merge(nodes[["node", "id"]], how="left").astype({"node": "Int64"})
    if spins is not None:
        steps = pd.concat([steps, spins.assign(method="spin").astype({"method": "string"})])
    sources = collect_by_ids(image_index.select("id", "source"), {*nodes.id, *steps.id})
    nodes = nodes.merge(sources, how="left")
    steps = steps.merge(sources, how="left").assign(turn="left")
    steps = steps.astype({"method": "string", "source": "string", "turn": "string", "node": "Int64"})
    tables = {
        "nodes": nodes[["node", "source", *PLANE_COLUMNS]],
        "edges": edges[EDGE_COLUMNS],
        "paths": steps[["method", "path", "position", "source", "turn", "node", "id"]],
    }
    return {name: table.rename(columns={"id": "photo"}) for name, table in tables.items()}
