"""A model's report.html, whose size is bounded, and the template for anchors to which it refers."""

import io
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from viewgraph.core.settings import PlaneSettings
from viewgraph.core.stored_names import StageName
from viewgraph.graph.planes import get_turns
from viewgraph.images.decoding import decode_image, encode_jpeg
from viewgraph.images.homography import IDENTITY_WARP, PlaneHypothesis, compute_homographies
from viewgraph.images.notes import format_notes
from viewgraph.report.angles import build_azimuth_context
from viewgraph.report.figures import BLUE, RED, draw_plane_grid
from viewgraph.report.html import write_html
from viewgraph.storage.csv_writing import write_csv
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import open_dataset
from viewgraph.storage.paths import StoragePath, write_atomically
from viewgraph.storage.versions import REPORT_FILE_NAME

MAX_PATHS_PER_METHOD = 6
MAX_IMAGES_PER_PATH = 20
MAX_PLANE_COUNT = 6
MAX_MATCHES_PER_WARP = 7
ANCHOR_TEMPLATE_FILE_NAME = "to-label.csv"
# Matches exactly what `write_anchor_template` writes: the header, then rows of one cell, possibly quoted, and an
# empty one.
BLANK_TEMPLATE_PATTERN = re.compile(rb'file,azimuth\n(?:(?:[^",\n]+|"(?:[^"]|"")*"),\n)*')


def get_displayed_image_ids(model: Model) -> set[int]:
    """Return the ids of the images that the page needs in addition to its random sample."""
    if not model.has_graph:
        return set()
    image_ids = set(_get_ids_to_label(model))
    for paths in _read_paths(model).values():
        image_ids.update(step["photo"] for path in paths for step in path)
    for node in _read_example_nodes(model):
        image_ids.update(image_id for match_ids in node["matches"] for image_id in match_ids)
    return image_ids


def write_model_page(model: Model, output_directory: StoragePath) -> None:
    """Write the report of `model`, which can also be the result of `assign`, in `output_directory`."""
    overview_rows = model.table("overview").to_pylist()
    readable_rows = [row for row in overview_rows if row["thumbnail"]]
    context: dict[str, Any] = {
        "name": model.path.name,
        "manifest": model.manifest,
        "stage_labels": {stage.value: stage.label for stage in StageName},
        "has_graph": model.has_graph,
        "notes": [*format_notes(model.manifest), *model.manifest.get("anchor_warnings", [])],
        "excluded_groups": _group_excluded_images(model, overview_rows),
        "rows_to_label": read_images_to_label(model),
        "crops": {row["photo"]: row["crop"] or row["thumbnail"] for row in readable_rows},
        "thumbnails": {row["photo"]: row["thumbnail"] for row in readable_rows},
    }
    if model.has_graph:
        plane_settings = PlaneSettings(**model.manifest["settings"]["planes"])
        context["paths_by_method"] = _read_paths(model)
        context["planes"] = [_render_plane(node, plane_settings) for node in _read_example_nodes(model)]
    if model.has_angles:
        context |= build_azimuth_context(model, overview_rows)
    write_html(output_directory / REPORT_FILE_NAME, "report.html", "report.js", **context)


def write_anchor_template(model: Model) -> None:
    """Write a CSV file for `--anchors` that lists the images to label, unless the user has edited the existing one."""
    path = model.path / ANCHOR_TEMPLATE_FILE_NAME
    rows = read_images_to_label(model)
    if rows and (not path.exists() or BLANK_TEMPLATE_PATTERN.fullmatch(path.read_bytes())):
        buffer = io.StringIO()
        write_csv(["file", "azimuth"], [(row["source"], None) for row in rows], buffer)
        write_atomically(path, buffer.getvalue())


def read_images_to_label(model: Model) -> list[dict[str, Any]]:
    """Return the `photo` id and `source` of each image that `model` asks the user to label as an anchor."""
    image_ids = _get_ids_to_label(model)
    if not image_ids:
        return []
    overview = model.open_dataset("overview")
    return overview.to_table(["photo", "source"], filter=pc.field("photo").isin(image_ids)).to_pylist()


def _get_ids_to_label(model: Model) -> list[int]:
    return model.manifest["angles"]["to_label"] if model.has_angles else []


def _group_excluded_images(model: Model, overview_rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the total image count and the sampled rows of each status other than `ok`."""
    sampled_rows = [row for row in overview_rows if row["drawn"]]
    return [
        {"status": status, "image_count": image_count, "rows": [row for row in sampled_rows if row["status"] == status]}
        for status, image_count in model.manifest["counts"]["status"].items()
        if status != "ok"
    ]


def _read_paths(model: Model) -> dict[str, list[list[dict]]]:
    """Return the first steps of the first paths of each method, as rows of the table `paths`."""
    steps = model.open_dataset("paths").to_table(filter=pc.field("path") < MAX_PATHS_PER_METHOD).to_pandas()
    steps = steps[steps.position < MAX_IMAGES_PER_PATH]
    return {
        method: [path.to_dict("records") for _, path in steps[steps.method == method].groupby("path")]
        for method in ("tree", "greedy")
    }


def _read_example_nodes(model: Model) -> list[dict[str, Any]]:
    """Return a few nodes, each joined with its row of the stage `planes`.

    They are evenly spaced over the half with the higher realism, because the top few all show the same view.
    """
    nodes = model.table("nodes").to_pandas().sort_values("realism", ascending=False)
    nodes = nodes.iloc[np.unique(np.linspace(0, len(nodes) // 2, MAX_PLANE_COUNT).astype(int))]
    planes_dataset = open_dataset(model.get_fitted_stage(StageName.PLANES).table_directory)
    planes = planes_dataset.to_table(filter=pc.field("id").isin(nodes.photo)).to_pandas()
    planes["matches"] = [[ids[:MAX_MATCHES_PER_WARP] for ids in ids_by_warp] for ids_by_warp in planes["matches"]]
    return pd.merge(nodes[["node", "source", "photo"]], planes, left_on="photo", right_on="id").to_dict("records")


def _render_plane(node: dict[str, Any], settings: PlaneSettings) -> dict[str, Any]:
    """Return `node` with a JPEG `image` of its plane's grid, and with `warps`: each turn's image and best matches."""
    image = decode_image(node["picture"])
    hypothesis = PlaneHypothesis(yaw=node["plane_yaw"], pitch=node["plane_pitch"], fold=node["plane_fold"])
    warps = []
    for (direction, turn), match_ids in zip(get_turns(settings).items(), node["matches"], strict=True):
        warped_image = draw_plane_grid(image, hypothesis, compute_homographies(hypothesis, turn, node["aspect"]), RED)
        warps.append({"direction": direction, "image": encode_jpeg(warped_image), "match_ids": match_ids})
    return node | {"image": encode_jpeg(draw_plane_grid(image, hypothesis, IDENTITY_WARP, BLUE)), "warps": warps}
