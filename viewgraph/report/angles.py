"""Template variables for the azimuth sections of a model's report: spins, coverage plot and image browser."""

from typing import Any

import numpy as np

from viewgraph.core.angles import HISTOGRAM_BIN_DEGREES, SECTOR_NAMES
from viewgraph.core.stored_names import StageName
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import read_pandas_table

SPARSE_FRACTION = 0.1  # a bin or sector with at most this fraction of the mean image count is flagged
PLOT_RADIUS = 100  # in SVG units
LABEL_RADIUS = 122
SECTOR_DEGREES = 360 // len(SECTOR_NAMES)


def build_azimuth_context(model: Model, overview_rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the variables of angles.html. `overview_rows` is the table `overview` of `model`."""
    bin_counts = np.array(model.manifest["counts"]["wedges"])
    sector_counts = np.array(model.manifest["counts"]["sectors"])
    is_sparse_sector = sector_counts <= SPARSE_FRACTION * sector_counts.mean()
    sampled_rows = [row for row in overview_rows if row["drawn"] and row["status"] == "ok"]
    return {
        "spins": _read_spins(model) if model.has_graph else [],
        "wedges": [_build_wedge(bin_index, bin_counts) for bin_index in range(len(bin_counts))],
        "sector_labels": {
            name: _compute_plot_point(SECTOR_DEGREES * index, LABEL_RADIUS) for index, name in enumerate(SECTOR_NAMES)
        },
        "sparse_sectors": [name for name, is_sparse in zip(SECTOR_NAMES, is_sparse_sector, strict=True) if is_sparse],
        "sampled_rows": sorted(sampled_rows, key=lambda row: row["azimuth"]),
    }


def _read_spins(model: Model) -> list[list[dict]]:
    """Return the frames of each spin, as rows."""
    frames = read_pandas_table(model.get_fitted_stage(StageName.SPINS).table_directory)
    return [spin.to_dict("records") for _, spin in frames.groupby("path")]


def _build_wedge(bin_index: int, bin_counts: np.ndarray) -> dict[str, Any]:
    """Return one wedge of the polar histogram. Its bar's area is proportional to the bin's image count."""
    azimuth = bin_index * HISTOGRAM_BIN_DEGREES
    image_count = bin_counts[bin_index]
    return {
        "azimuth": azimuth,
        "image_count": image_count,
        "bar_path": _format_wedge_path(azimuth, PLOT_RADIUS * np.sqrt(image_count / max(bin_counts.max(), 1))),
        "outline_path": _format_wedge_path(azimuth, PLOT_RADIUS),
        "is_sparse": image_count <= SPARSE_FRACTION * bin_counts.mean(),
    }


def _format_wedge_path(azimuth: float, radius: float) -> str:
    """Return the SVG path of a triangle from the origin that spans the bin centered on `azimuth`."""
    start_x, start_y = _compute_plot_point(azimuth - HISTOGRAM_BIN_DEGREES / 2, radius)
    end_x, end_y = _compute_plot_point(azimuth + HISTOGRAM_BIN_DEGREES / 2, radius)
    return f"M0 0L{start_x} {start_y}L{end_x} {end_y}Z"


def _compute_plot_point(azimuth: float, radius: float) -> tuple[float, float]:
    """Return SVG coordinates in a top view with the object's front up, so a camera at 90° is on the left."""
    radians = np.radians(azimuth)
    return round(-radius * np.sin(radians), 1), round(-radius * np.cos(radians), 1)
