"""Enrollment of one object: its views, its point cloud, and the warnings about them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgraph.backbones.loading import BackboneLoader
from viewgraph.instances.colmap import has_pycolmap
from viewgraph.instances.foreground import is_inside_mask, remove_background_cells
from viewgraph.instances.ply import encode_ply
from viewgraph.instances.reconstruction import BACKGROUND, PointCloud, reconstruct_point_cloud
from viewgraph.instances.views import KeypointTable, ReferenceImages, extract_views, select_frames
from viewgraph.storage.arrays import save_arrays
from viewgraph.storage.paths import StoragePath, write_atomically

METADATA_FILE_NAME = "facts.json"
PLY_FILE_NAME = "cloud.ply"
# An object gets a warning beyond these limits.
MIN_VIEW_COUNT = 12
MIN_KEYPOINT_COUNT = 100  # in the foreground of the median view
MAX_GAP_DEGREES = 90


def enroll_object(
    file_paths: Sequence[str],
    output_directory: StoragePath,
    max_view_count: int,
    seed: int,
    load_backbone: BackboneLoader,
) -> None:
    """Write the views, keypoints and point cloud of the object in the images and videos at `file_paths`.

    The metadata file is written last, and so marks `output_directory` as finished. It is the only file if no frame
    could be read.
    """
    selected_frames, damaged_files = select_frames(file_paths, max_view_count)
    metadata: dict[str, Any] = {"views": 0, "damaged": damaged_files}
    if selected_frames:
        images, keypoints, view_pairs = extract_views(selected_frames, load_backbone)
        image_sizes = [(width, height) for width, height in images.sizes.tolist()]
        features = keypoints.split_by_view(len(images))
        cloud = reconstruct_point_cloud(features, image_sizes, view_pairs, images.masks, seed)
        _trim_masks(images, keypoints, cloud)
        for arrays in (images, keypoints, cloud):
            save_arrays(arrays, output_directory)
        positions, colors = _compute_colored_points(images, keypoints, cloud)
        write_atomically(output_directory / PLY_FILE_NAME, encode_ply(positions, colors))
        metadata |= _compute_metadata(images, keypoints, cloud)
        if not has_pycolmap():
            metadata["lacks_pycolmap"] = True
    write_atomically(output_directory / METADATA_FILE_NAME, json.dumps(metadata))


def list_object_warnings(metadata: dict[str, Any]) -> list[str]:
    """Return the `doubts` of the object with this `metadata`, as its gallery's manifest stores them."""
    warnings = []
    view_count = metadata["views"]
    if view_count < MIN_VIEW_COUNT:
        warnings.append(f"thin coverage: only {view_count} different view{'s' * (view_count > 1)}")
    elif metadata.get("lacks_pycolmap"):
        warnings.append("no point cloud, so the 3D methods cannot find it: pycolmap was not installed")
    elif not metadata["placed"]:
        warnings.append("no point cloud, so the 3D methods cannot find it: take views that overlap more")
    elif metadata["widest_gap"] > MAX_GAP_DEGREES:
        registered_text = f"{metadata['placed']} of {view_count} views could be placed"
        warnings.append(f"thin coverage: {registered_text}, and they leave a gap of {metadata['widest_gap']:.0f}°")
    if metadata["detail"] < MIN_KEYPOINT_COUNT:
        warnings.append("little detail on its surface: move closer, or light it from the side")
    return warnings + [f"{file_path}: {reason}" for file_path, reason in metadata["damaged"].items()]


def _trim_masks(images: ReferenceImages, keypoints: KeypointTable, cloud: PointCloud) -> None:
    """Remove what `cloud` shows to be background from `images.masks` and `keypoints.is_foreground`, in place."""
    for view_id, image_size in enumerate(images.sizes.tolist()):
        is_in_view = keypoints.view_ids == view_id
        is_triangulated = is_in_view & (cloud.point_ids != -1)
        is_background = cloud.point_ids[is_triangulated] == BACKGROUND
        images.masks[view_id] = remove_background_cells(
            images.masks[view_id], keypoints.keypoints[is_triangulated], is_background, image_size
        )
        is_in_mask = is_inside_mask(images.masks[view_id], keypoints.keypoints[is_in_view], image_size)
        keypoints.is_foreground[is_in_view] &= is_in_mask


def _compute_colored_points(
    images: ReferenceImages, keypoints: KeypointTable, cloud: PointCloud
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (points, 3) and the RGB colors (points, 3) of the main component of `cloud`."""
    colors = np.zeros((len(cloud.positions), 3), np.uint8)
    has_point = cloud.point_ids >= 0
    for view_id in np.unique(keypoints.view_ids[has_point]):
        is_selected = (keypoints.view_ids == view_id) & has_point
        x, y = keypoints.keypoints[is_selected, :2].astype(int).T
        colors[cloud.point_ids[is_selected]] = images.decode_image(view_id)[y, x]
    is_in_main_component = cloud.component_ids == 0
    return cloud.positions[is_in_main_component], colors[is_in_main_component]


def _compute_metadata(images: ReferenceImages, keypoints: KeypointTable, cloud: PointCloud) -> dict[str, Any]:
    is_registered = np.isfinite(cloud.camera_positions[:, 0])
    x, _, z = cloud.camera_positions[is_registered].T
    azimuths = np.sort(np.degrees(np.arctan2(x, -z)) % 360)
    max_gap_degrees = round(float(np.diff(azimuths, append=azimuths[0] + 360).max())) if len(azimuths) else None
    foreground_counts = np.bincount(keypoints.view_ids, keypoints.is_foreground, len(images))
    return {
        "views": len(images),
        "placed": len(azimuths),
        "directions": azimuths.round().tolist(),
        "widest_gap": max_gap_degrees,
        "detail": int(np.median(foreground_counts)),
        "descriptors": len(keypoints.view_ids),
        "points": len(cloud.positions),
    }
