"""The descriptor databases that methods search: a gallery's descriptors, each with its own selection or averaging."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.instances.gallery import Gallery, MethodUnavailableError
from viewgraph.instances.reconstruction import PointCloud
from viewgraph.instances.sift import average_descriptors
from viewgraph.instances.views import KeypointTable
from viewgraph.search.descriptors import DescriptorIndex

COMPRESSION_RATIO = 10  # baseline keypoints per averaged 3D point
# Returns a group id for each of an object's keypoints, or -1 to omit it. Each group is averaged into one descriptor.
GroupingFunction = Callable[[KeypointTable, PointCloud], np.ndarray]


@dataclass(frozen=True)
class DescriptorDatabase(DescriptorIndex):
    """A search index with one row per descriptor. An average has the view and keypoint of its group's first member."""

    FILE_NAME: ClassVar[str] = "bank.safetensors"

    object_ids: np.ndarray = tensor_field("owners")  # (n,)
    view_ids: np.ndarray = tensor_field("views")  # (n,), numbered across all objects
    keypoints: np.ndarray = tensor_field("points")  # (n, 4), as in `SiftFeatures`
    # The rest are from the object's `PointCloud`, and are empty in a database with no 3D points.
    positions: np.ndarray = tensor_field("positions")  # (n, 3) or (n, 0)
    patch_sizes: np.ndarray = tensor_field("sizes")  # (n,) or (0,)
    component_ids: np.ndarray = tensor_field("parts")  # (n,) or (0,)


def assign_singleton_groups(is_selected: np.ndarray) -> np.ndarray:
    """Return consecutive group ids for the rows where the (n,) `is_selected` is true, and -1 for the others."""
    return np.where(is_selected, np.cumsum(is_selected) - 1, -1)


def load_baseline_database(gallery: Gallery) -> DescriptorDatabase:
    """Return each view's strongest keypoints, background included."""
    return _load_database(gallery, "plain points", lambda table, _: assign_singleton_groups(table.is_baseline))


def load_foreground_database(gallery: Gallery) -> DescriptorDatabase:
    """Return the keypoints inside the foreground masks."""
    return _load_database(gallery, "object points", lambda table, _: assign_singleton_groups(table.is_foreground))


def load_tracked_database(gallery: Gallery) -> DescriptorDatabase:
    """Return the keypoints that belong to a trajectory."""
    return _load_database(gallery, "stable points", lambda table, _: assign_singleton_groups(table.track_ids >= 0))


def load_trajectory_database(gallery: Gallery) -> DescriptorDatabase:
    """Return one averaged descriptor per trajectory."""
    return _load_database(gallery, "trajectories", lambda table, _: table.track_ids)


def load_observation_database(gallery: Gallery) -> DescriptorDatabase:
    """Return the keypoints that observe a 3D point."""
    return _load_database(
        gallery, "observations", lambda _, cloud: assign_singleton_groups(cloud.point_ids >= 0), has_3d_points=True
    )


def load_3d_point_database(gallery: Gallery) -> DescriptorDatabase:
    """Return one averaged descriptor per 3D point that `select_compact_points` selects."""
    return _load_database(gallery, "3D points", select_compact_points, has_3d_points=True)


def select_compact_points(table: KeypointTable, cloud: PointCloud) -> np.ndarray:
    """Group the keypoints of `table` by 3D point, for at most one point per `COMPRESSION_RATIO` baseline keypoints.

    Points are ranked by observation count times patch size, since a large patch is still detected from a distance.
    """
    is_observation = cloud.point_ids >= 0
    observed_ids = cloud.point_ids[is_observation]
    ranked_ids = np.argsort(-np.bincount(observed_ids) * cloud.patch_sizes, kind="stable")
    max_point_count = table.is_baseline.sum() // COMPRESSION_RATIO
    is_selected = np.zeros(len(cloud.positions), bool)
    is_selected[ranked_ids[:max_point_count]] = True
    group_ids = np.full(len(cloud.point_ids), -1)
    group_ids[is_observation] = assign_singleton_groups(is_selected)[observed_ids]
    return group_ids


def _load_database(
    gallery: Gallery, stored_name: str, assign_groups: GroupingFunction, has_3d_points: bool = False
) -> DescriptorDatabase:
    """Return the database in the gallery's model directory `stored_name`, which is built on first use."""
    build_database = partial(_build_database, gallery, stored_name, assign_groups, has_3d_points)
    return gallery.load_or_build_model(DescriptorDatabase, stored_name, build_database)


def _build_database(
    gallery: Gallery, stored_name: str, assign_groups: GroupingFunction, has_3d_points: bool
) -> DescriptorDatabase:
    tables = gallery.iterate_object_arrays(KeypointTable)
    clouds = gallery.iterate_object_arrays(PointCloud)
    columns_by_object = []
    for object_id, (table, cloud) in enumerate(zip(tables, clouds, strict=True)):
        group_ids = assign_groups(table, cloud)
        member_rows = np.flatnonzero(group_ids >= 0)
        first_rows = member_rows[np.unique(group_ids[member_rows], return_index=True)[1]]
        if has_3d_points:
            point_ids = cloud.point_ids[first_rows]
            point_columns = (cloud.positions[point_ids], cloud.patch_sizes[point_ids], cloud.component_ids[point_ids])
        else:
            point_columns = (np.zeros((len(first_rows), 0), np.float32), np.zeros(0, np.float32), np.zeros(0, int))
        descriptors = average_descriptors(table.descriptors[member_rows], group_ids[member_rows])
        object_ids = np.full(len(first_rows), object_id, np.int32)
        view_ids = (table.view_ids[first_rows] + gallery.view_offsets[object_id]).astype(np.int32)
        columns_by_object.append((descriptors, object_ids, view_ids, table.keypoints[first_rows], *point_columns))
    all_descriptors, *columns = map(np.concatenate, zip(*columns_by_object, strict=True))
    if not len(all_descriptors):
        raise MethodUnavailableError(gallery.path, stored_name)
    return DescriptorDatabase(DescriptorDatabase.build_index_bytes(all_descriptors), *columns)
