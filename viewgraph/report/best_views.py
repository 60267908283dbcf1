"""The table that `pick` returns: each group's best image for a target azimuth, and the sides that the group lacks."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa

from viewgraph.core.angles import SECTOR_NAMES, compute_sector_index, subtract_angles
from viewgraph.core.errors import UserError
from viewgraph.storage.model import Model

RANDOM_ERROR_DEGREES = 90  # the mean error of a uniformly random azimuth
IMAGE_COLUMNS = ["source", "azimuth", "confidence"]


def read_grouped_images(model: Model, group: str) -> pd.DataFrame:
    """Return the IMAGE_COLUMNS and the `group` of each image whose group is not null.

    The parameter `group` names a column of the table `images`, or is "folder" for each image's directory.
    """
    column_names = model.open_dataset("images").schema.names
    column = next((name for name in (f"input_{group}", group) if name in column_names), None)
    if column is None and group != "folder":
        raise UserError(f"There is no column {group!r}. Group by `folder` or one of: {', '.join(column_names)}.")
    table = model.table("images", list({*IMAGE_COLUMNS, column or "source"}))
    if column is None:
        groups = table["source"].to_pandas().map(os.path.dirname)
    elif pa.types.is_nested(table[column].type):
        raise UserError(f"Column {group!r} has the nested type {table[column].type}. Group by a scalar column.")
    else:
        groups = table[column].to_pandas(integer_object_nulls=True)
    return table.select(IMAGE_COLUMNS).to_pandas().assign(group=groups).dropna(subset="group")


def select_best_views(images: pd.DataFrame, target_azimuth: float) -> pd.DataFrame:
    """Return the row of each group of `images` with the least expected error from `target_azimuth`, in degrees.

    An image's azimuth is taken to be correct with the probability `confidence`, and otherwise no better than random.
    """
    off_by = subtract_angles(images.azimuth, target_azimuth).abs().round(1)
    expected_error = images.confidence * off_by + (1 - images.confidence) * np.maximum(RANDOM_ERROR_DEGREES, off_by)
    ranked = images.assign(off_by=off_by, expected_error=expected_error)
    best = ranked.sort_values(["group", "expected_error", "source"]).drop_duplicates("group").set_index("group")
    best["source"] = best.source.where(best.azimuth.notna())
    sectors_by_group = compute_sector_index(images.azimuth).groupby(images.group).agg(set)
    best["missing"] = [_format_missing_sectors(sector_indices) for sector_indices in sectors_by_group[best.index]]
    return best.reset_index()[["group", *IMAGE_COLUMNS, "off_by", "missing"]]


def _format_missing_sectors(sector_indices: set[float]) -> str:
    return " ".join(name for index, name in enumerate(SECTOR_NAMES) if index not in sector_indices)
