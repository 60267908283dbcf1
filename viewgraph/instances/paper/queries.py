"""Query builders: each represents a segment by its keypoints, its trajectories or its own point cloud."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from viewgraph.instances.colmap import require_pycolmap
from viewgraph.instances.descriptor_databases import assign_singleton_groups
from viewgraph.instances.paper.segments import Segment
from viewgraph.instances.reconstruction import reconstruct_point_cloud
from viewgraph.instances.sift import average_descriptors
from viewgraph.instances.tracks import KeypointTracker, filter_stable_tracks

MAX_PAIR_DISTANCE = 3  # in keyframes, between two that are matched for reconstruction
MIN_PARALLAX_DEGREES = 2  # one second of a hand-held clip may have no more


@dataclass(frozen=True)
class Query:
    """The m descriptors to search for, and their n observations: the keypoints that they were computed from."""

    descriptors: np.ndarray  # (m, 128)
    descriptor_ids: np.ndarray  # (n,): each observation's row of `descriptors`
    keyframe_indices: np.ndarray  # (n,)
    keypoints: np.ndarray  # (n, 4), as in `SiftFeatures`
    observed_descriptors: np.ndarray  # (n, 128), before averaging
    positions: np.ndarray | None = None  # (m, 3), in the segment's own point cloud


def build_keypoint_query(segment: Segment) -> Query:
    """Return a query with a descriptor for every keypoint."""
    keypoint_count = sum(len(features) for features in segment.features)
    return _build_query(segment, np.arange(keypoint_count), average=False)


def build_stable_keypoint_query(segment: Segment) -> Query:
    """Return a query with a descriptor for each keypoint that is part of a trajectory."""
    return _build_query(segment, assign_singleton_groups(get_track_ids(segment) >= 0), average=False)


def build_trajectory_query(segment: Segment) -> Query:
    """Return a query with the mean descriptor of each trajectory."""
    return _build_query(segment, get_track_ids(segment))


def build_hybrid_query(segment: Segment) -> Query:
    """Return a trajectory query in which each untracked keypoint is a trajectory of length 1.

    Glare breaks tracks, and geometric verification removes the outliers that this admits.
    """
    track_ids = get_track_ids(segment)
    is_untracked = track_ids < 0
    new_ids = track_ids.max(initial=-1) + np.cumsum(is_untracked)
    return _build_query(segment, np.where(is_untracked, new_ids, track_ids))


def build_point_cloud_query(segment: Segment) -> Query:
    """Reconstruct the segment in 3D, and return a query with the mean descriptor and position of each point."""
    require_pycolmap()
    keyframe_count = len(segment.features)
    pairs = [
        (first, second)
        for first, second in combinations(range(keyframe_count), 2)
        if second - first <= MAX_PAIR_DISTANCE or (first, second) == (0, keyframe_count - 1)
    ]
    image_sizes = [segment.frames[0].size] * keyframe_count
    cloud = reconstruct_point_cloud(segment.features, image_sizes, pairs, min_angle_degrees=MIN_PARALLAX_DEGREES)
    return _build_query(segment, cloud.point_ids, positions=cloud.positions)


def get_track_ids(segment: Segment) -> np.ndarray:
    """Return the trajectory id, or -1, of every keypoint of every keyframe. `segment` caches the result."""
    return segment.get_or_compute("tracks", lambda: _track_keypoints(segment))


def _track_keypoints(segment: Segment) -> np.ndarray:
    features_by_frame = dict(zip(segment.keyframe_indices, segment.features, strict=True))
    frames = segment.frames[: segment.keyframe_indices[-1] + 1]
    track_ids = KeypointTracker().track_frames(enumerate(frames), features_by_frame)
    is_still_image = np.array(len(track_ids) == 1)
    return filter_stable_tracks(np.concatenate(track_ids), is_still_image)


def _build_query(
    segment: Segment, group_ids: np.ndarray, average: bool = True, positions: np.ndarray | None = None
) -> Query:
    """Return a query with one descriptor per group. `group_ids` has each keypoint's group, or -1 to omit it.

    `average=False` skips the averaging, and requires groups of one keypoint each, in order.
    """
    is_used = group_ids >= 0
    descriptor_ids = group_ids[is_used]
    observed_descriptors = np.concatenate([features.descriptors for features in segment.features])[is_used]
    keypoint_counts = [len(features) for features in segment.features]
    return Query(
        descriptors=average_descriptors(observed_descriptors, descriptor_ids) if average else observed_descriptors,
        descriptor_ids=descriptor_ids,
        keyframe_indices=np.repeat(np.arange(len(keypoint_counts)), keypoint_counts)[is_used],
        keypoints=np.concatenate([features.keypoints for features in segment.features])[is_used],
        observed_descriptors=observed_descriptors,
        positions=positions,
    )
