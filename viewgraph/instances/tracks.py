"""Trajectories: SIFT keypoints linked across frames by KLT tracks that pass a forward-backward check."""

from collections.abc import Iterable, Mapping

import cv2
import numpy as np
from scipy.spatial import KDTree

from viewgraph.instances.frames import Frame
from viewgraph.instances.sift import SiftFeatures, dequantize_descriptors, normalize_local_contrast

MAX_ROUND_TRIP_ERROR_PIXELS = 1.0  # between a point and its position after forward and backward tracking
MAX_LINK_DISTANCE_PIXELS = 2.5  # between a tracked position and the keypoint that continues the track
LINK_CANDIDATE_COUNT = 3  # SIFT can detect several keypoints, of different sizes or angles, at one position
MIN_COSINE_SIMILARITY = 0.8  # between consecutive descriptors of a track
KLT_OPTIONS = {
    "winSize": (15, 15),
    "maxLevel": 3,
    "criteria": (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
}


def track_points(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Track (n, 2) `points` from the grayscale image `source` to `target`.

    Return their (n, 2) positions in `target`, and an (n,) mask of those that pass the forward-backward check.
    """
    forward_points, forward_status, _ = cv2.calcOpticalFlowPyrLK(source, target, points, None, **KLT_OPTIONS)
    backward_points, backward_status, _ = cv2.calcOpticalFlowPyrLK(target, source, forward_points, None, **KLT_OPTIONS)
    is_tracked = (forward_status & backward_status).ravel().astype(bool)
    round_trip_errors = np.linalg.norm(backward_points - points, axis=1)
    return forward_points, is_tracked & (round_trip_errors < MAX_ROUND_TRIP_ERROR_PIXELS)


class KeypointTracker:
    """Assigns track ids, starting at `first_track_id`, to the keypoints of one continuous shot."""

    def __init__(self, first_track_id: int = 0) -> None:
        self.next_track_id = first_track_id
        self._previous_image = np.zeros((0, 0), np.uint8)
        # One row per active track: its current position, the descriptor of its last keypoint, and its id.
        self._features = SiftFeatures.create_empty()
        self._track_ids = np.zeros(0, np.int32)

    def track_frames(
        self, frames: Iterable[tuple[int, Frame]], features_by_frame: Mapping[int, SiftFeatures]
    ) -> list[np.ndarray]:
        """Return the keypoints' track ids for each of the (index, frame) `frames` that is in `features_by_frame`.

        The other frames only advance the tracks.
        """
        track_ids = []
        for frame_index, frame in frames:
            self.advance_tracks(normalize_local_contrast(frame.image))
            if frame_index in features_by_frame:
                track_ids.append(self.link_keypoints(features_by_frame[frame_index]))
        return track_ids

    def advance_tracks(self, normalized_image: np.ndarray) -> None:
        """Move the active tracks to the next frame, and end those that fail the forward-backward check."""
        if normalized_image.shape != self._previous_image.shape:  # a change of resolution ends every track
            self._features = self._features[:0]
            self._track_ids = self._track_ids[:0]
        if len(self._features):
            previous_points = self._features.keypoints[:, :2].copy()
            points, is_valid = track_points(self._previous_image, normalized_image, previous_points)
            self._features = SiftFeatures(points, self._features.descriptors)[is_valid]
            self._track_ids = self._track_ids[is_valid]
        self._previous_image = normalized_image

    def link_keypoints(self, features: SiftFeatures) -> np.ndarray:
        """Return the (n,) track ids of the current frame's `features`. An unmatched keypoint starts a new track."""
        track_ids = np.full(len(features), -1, np.int32)
        if len(self._features) and len(features):
            track_rows, keypoint_rows = self._match_tracks(features)
            track_ids[keypoint_rows] = self._track_ids[track_rows]
        unmatched_rows = np.flatnonzero(track_ids < 0)
        track_ids[unmatched_rows] = self.next_track_id + np.arange(len(unmatched_rows))
        self.next_track_id += len(unmatched_rows)
        self._features = features
        self._track_ids = track_ids
        return track_ids

    def _match_tracks(self, features: SiftFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of the active tracks, and the rows of `features` that continue them, one to one."""
        distances, candidates = KDTree(features.keypoints[:, :2]).query(
            self._features.keypoints, LINK_CANDIDATE_COUNT, distance_upper_bound=MAX_LINK_DISTANCE_PIXELS
        )
        candidates = candidates.clip(max=len(features) - 1)  # a missing neighbor has an infinite distance
        track_descriptors = dequantize_descriptors(self._features.descriptors)
        candidate_descriptors = dequantize_descriptors(features.descriptors[candidates])
        similarities = np.einsum("nd,nkd->nk", track_descriptors, candidate_descriptors)
        similarities *= np.isfinite(distances)
        best_similarities = similarities.max(1)
        best_candidates = candidates[np.arange(len(candidates)), similarities.argmax(1)]
        match_count = (best_similarities > MIN_COSINE_SIMILARITY).sum()
        track_rows = np.argsort(-best_similarities, kind="stable")[:match_count]
        keypoint_rows, first_indices = np.unique(best_candidates[track_rows], return_index=True)
        return track_rows[first_indices], keypoint_rows


def filter_stable_tracks(track_ids: np.ndarray, is_single_frame: np.ndarray) -> np.ndarray:
    """Return the (n,) `track_ids` renumbered from 0, with -1 for each track of only one keypoint.

    Keypoints where `is_single_frame` is true are kept, since there was no other frame to track them to.
    """
    is_stable = (np.bincount(track_ids)[track_ids] > 1) | is_single_frame
    stable_ids = np.full(len(track_ids), -1, np.int32)
    stable_ids[is_stable] = np.unique(track_ids[is_stable], return_inverse=True)[1]
    return stable_ids
