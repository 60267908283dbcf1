"""Geometric verification: RANSAC fits that keep only the matches of a frame that agree with one rigid model."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from viewgraph.core.isolation import call_isolated
from viewgraph.core.tensors import apply_affine
from viewgraph.instances.colmap import estimate_similarity_transform
from viewgraph.instances.descriptor_databases import DescriptorDatabase
from viewgraph.instances.frames import Frame
from viewgraph.instances.reconstruction import FOCAL_LENGTH_FACTOR, MAX_COMPONENT_COUNT
from viewgraph.instances.results import Pose

MAX_REPROJECTION_ERROR_PIXELS = 5
MAX_3D_ERROR = 0.05  # between aligned point clouds, whose radius is about 1
MIN_INLIER_COUNT = 5  # for a model's inliers to vote
ACCEPTANCE_INLIER_COUNT = 9  # for the model's object to be accepted
# The largest differences between two correct matches, in their change of orientation and of log scale.
ORIENTATION_TOLERANCE_RADIANS = 0.6
LOG_SCALE_TOLERANCE = 0.35
VERIFIED_VIEW_COUNT = 8
VERIFIED_COMPONENT_COUNT = 4
SCORED_COMPONENT_COUNT = 8 * VERIFIED_COMPONENT_COUNT
MAX_SCORED_MATCH_COUNT = 1000  # per component
SUPPORT_NEIGHBOR_COUNT = 12
MAX_SEED_COUNT = 16  # the matches of a component from which RANSAC draws its samples
RANSAC_ITERATION_COUNT = 300


@dataclass(frozen=True)
class CandidateMatches:
    """The n unverified matches between one frame and a `DescriptorDatabase`."""

    frame: Frame
    database_rows: np.ndarray  # (n,)
    weights: np.ndarray  # (n,)
    keypoints: np.ndarray  # (n, 4) in the frame, as in `SiftFeatures`
    positions: np.ndarray  # (n, 3) in the query's point cloud, or (n, 0)

    @property
    def coordinates(self) -> np.ndarray:
        """The (n, 2) pixel coordinates in the frame."""
        return self.keypoints[:, :2]

    def __len__(self) -> int:
        return len(self.database_rows)

    def __getitem__(self, indices: np.ndarray) -> CandidateMatches:
        return CandidateMatches(
            self.frame,
            self.database_rows[indices],
            self.weights[indices],
            self.keypoints[indices],
            self.positions[indices],
        )


# For each fitted model: the indices of its inliers among the candidate matches, and the camera pose if it gives one.
VerifiedModels = Iterator[tuple[np.ndarray, Pose | None]]


def verify_homography(database: DescriptorDatabase, matches: CandidateMatches) -> VerifiedModels:
    """Fit a homography from each of the best-matched enrolled views to the frame."""
    view_ids = database.view_ids[matches.database_rows]
    for view_id in _rank_groups(view_ids, matches.weights)[:VERIFIED_VIEW_COUNT]:
        indices = _select_one_to_one(matches, np.flatnonzero(view_ids == view_id))
        if len(indices) <= MIN_INLIER_COUNT:
            continue
        homography, inlier_mask = cv2.findHomography(
            database.keypoints[matches.database_rows[indices], :2],
            matches.coordinates[indices],
            cv2.USAC_DEFAULT,
            MAX_REPROJECTION_ERROR_PIXELS,
            maxIters=RANSAC_ITERATION_COUNT,
        )
        if homography is None or inlier_mask.sum() <= MIN_INLIER_COUNT:
            continue
        inliers = indices[inlier_mask.ravel() > 0]
        if _is_well_distributed(matches.coordinates[inliers]):
            yield inliers, None


def verify_epnp(database: DescriptorDatabase, matches: CandidateMatches) -> VerifiedModels:
    """Fit a camera to each candidate point cloud, so that its points project onto their keypoints, at their scale."""
    positions = database.positions[matches.database_rows]
    camera_matrix = compute_camera_matrix(matches.frame)
    for indices, seed_indices in _select_components(database, matches):
        # With this flag OpenCV samples three points at a time, and then solves ePnP over the inliers.
        is_solved, rotation_vector, translation, _ = cv2.solvePnPRansac(
            positions[seed_indices],
            matches.coordinates[seed_indices],
            camera_matrix,
            None,
            iterationsCount=RANSAC_ITERATION_COUNT,
            reprojectionError=MAX_REPROJECTION_ERROR_PIXELS,
            flags=cv2.SOLVEPNP_AP3P,
        )
        if not is_solved:
            continue
        component_matches = matches[indices]
        seeds = matches[seed_indices]
        inliers = indices[_compute_inlier_mask(database, component_matches, seeds, rotation_vector, translation)]
        if len(inliers) > MAX_SEED_COUNT:
            rotation_vector, translation = _solve_epnp(database, matches[inliers])
            refined_mask = _compute_inlier_mask(database, component_matches, seeds, rotation_vector, translation)
            inliers = max(inliers, indices[refined_mask], key=len)
        if _is_well_distributed(matches.coordinates[inliers]):
            yield inliers, _build_pose(database, matches[inliers], rotation_vector, translation)


def verify_similarity_3d(database: DescriptorDatabase, matches: CandidateMatches) -> VerifiedModels:
    """Fit a 3D similarity transform from the query's point cloud to each candidate enrolled one."""
    positions = database.positions[matches.database_rows]
    for indices, seed_indices in _select_components(database, matches):
        seed_positions = matches.positions[seed_indices], positions[seed_indices]
        transform = call_isolated(
            "pycolmap", estimate_similarity_transform, *seed_positions, MAX_3D_ERROR, RANSAC_ITERATION_COUNT
        )
        if transform is None:
            continue
        aligned_positions = apply_affine(matches.positions[indices].astype(float), transform.T)
        inliers = indices[np.linalg.norm(aligned_positions - positions[indices], axis=1) < MAX_3D_ERROR]
        if _is_well_distributed(matches.coordinates[inliers]) and positions[inliers].std(0).max() > MAX_3D_ERROR:
            rotation_vector, translation = _solve_epnp(database, matches[inliers])
            yield inliers, _build_pose(database, matches[inliers], rotation_vector, translation)


def compute_camera_matrix(frame: Frame) -> np.ndarray:
    """Return the assumed (3, 3) intrinsic matrix of `frame`, with the principal point at its center."""
    width, height = frame.size
    focal_length = FOCAL_LENGTH_FACTOR * max(width, height)
    return np.array([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])


def _compute_inlier_mask(
    database: DescriptorDatabase,
    matches: CandidateMatches,
    seeds: CandidateMatches,
    rotation_vector: np.ndarray,
    translation: np.ndarray,
) -> np.ndarray:
    """Return which `matches` agree with the camera in position and scale, and with the `seeds` in orientation."""
    camera_matrix = compute_camera_matrix(matches.frame)
    rotation, _ = cv2.Rodrigues(rotation_vector)
    projected = (database.positions[matches.database_rows] @ rotation.T + translation.T) @ camera_matrix.T
    depths = projected[:, 2].clip(1e-6)
    reprojection_errors = np.linalg.norm(projected[:, :2] / depths[:, None] - matches.coordinates, axis=1)
    orientation_errors = abs(_compute_orientations(database, matches) - _compute_orientations(database, seeds).mean())
    log_scale_errors = abs(_compute_log_scales(database, matches) - np.log(camera_matrix[0, 0] / depths))
    return (
        (reprojection_errors < MAX_REPROJECTION_ERROR_PIXELS)
        & (orientation_errors < ORIENTATION_TOLERANCE_RADIANS)
        & (log_scale_errors < LOG_SCALE_TOLERANCE)
    )


def _solve_epnp(database: DescriptorDatabase, matches: CandidateMatches) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, 1) rotation vector and (3, 1) translation of the camera that best fits all `matches`."""
    _, rotation_vector, translation = cv2.solvePnP(
        database.positions[matches.database_rows],
        matches.coordinates.copy(),
        compute_camera_matrix(matches.frame),
        None,
        flags=cv2.SOLVEPNP_EPNP,
    )
    return rotation_vector, translation


def _select_components(database: DescriptorDatabase, matches: CandidateMatches) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices of the matches, and of the seed matches, of the best-supported point cloud components.

    RANSAC samples only the seeds, because nearest-neighbor matching leaves too many outliers for it.
    """
    rows = matches.database_rows
    component_keys = database.object_ids[rows] * MAX_COMPONENT_COUNT + database.component_ids[rows]
    scored_components = []
    for key in _rank_groups(component_keys, matches.weights)[:SCORED_COMPONENT_COUNT]:
        indices = _select_one_to_one(matches, np.flatnonzero(component_keys == key))
        if len(indices) < MIN_INLIER_COUNT:
            continue
        seed_indices, score = _select_seeds(database, matches[indices[:MAX_SCORED_MATCH_COUNT]])
        if len(seed_indices) >= MIN_INLIER_COUNT:
            scored_components.append((score, indices, indices[seed_indices]))
    scored_components.sort(key=lambda component: -component[0])
    return [(indices, seed_indices) for _, indices, seed_indices in scored_components[:VERIFIED_COMPONENT_COUNT]]


def _select_seeds(database: DescriptorDatabase, matches: CandidateMatches) -> tuple[np.ndarray, float]:
    """Return the indices and total support of the best-supported `matches` that agree with the very best one."""
    orientations = _compute_orientations(database, matches)
    log_scales = _compute_log_scales(database, matches)
    support = _compute_support(matches, database.positions[matches.database_rows], orientations, log_scales)
    order = np.argsort(-support, kind="stable")
    is_consistent = abs(orientations - orientations[order[0]]) < ORIENTATION_TOLERANCE_RADIANS
    is_consistent &= abs(log_scales - log_scales[order[0]]) < 1.5 * LOG_SCALE_TOLERANCE
    seed_indices = order[is_consistent[order]][:MAX_SEED_COUNT]
    return seed_indices, support[seed_indices].sum()


def _compute_support(
    matches: CandidateMatches, positions: np.ndarray, orientations: np.ndarray, log_scales: np.ndarray
) -> np.ndarray:
    """Return an (n,) score of how well each match agrees with its neighbors. `positions` is (n, 3), as enrolled.

    The neighbors of a correct match have a similar orientation and scale, and their distance from it in the frame
    is the one that their distance in the point cloud predicts.
    """
    embedding = np.column_stack(
        [
            orientations.real / ORIENTATION_TOLERANCE_RADIANS,
            orientations.imag / ORIENTATION_TOLERANCE_RADIANS,
            log_scales / LOG_SCALE_TOLERANCE,
            2 * positions,
            matches.coordinates / 100,
        ]
    )
    _, neighbors = KDTree(embedding).query(embedding, min(SUPPORT_NEIGHBOR_COUNT, len(embedding)))
    distances = np.linalg.norm(matches.coordinates[neighbors] - matches.coordinates[:, None], axis=2)
    expected_distances = np.linalg.norm(positions[neighbors] - positions[:, None], axis=2) * np.exp(log_scales)[:, None]
    is_consistent = abs(orientations[neighbors] - orientations[:, None]) < ORIENTATION_TOLERANCE_RADIANS
    is_consistent &= abs(log_scales[neighbors] - log_scales[:, None]) < LOG_SCALE_TOLERANCE
    is_consistent &= distances > MAX_REPROJECTION_ERROR_PIXELS
    is_consistent &= (distances > 0.6 * expected_distances) & (distances < 1.25 * expected_distances)
    sqrt_weights = np.sqrt(matches.weights)
    return sqrt_weights * (0.1 + (is_consistent * sqrt_weights[neighbors]).sum(1))


def _compute_orientations(database: DescriptorDatabase, matches: CandidateMatches) -> np.ndarray:
    """Return each frame keypoint's orientation relative to its enrolled keypoint, as (n,) unit complex numbers."""
    return np.exp(1j * np.radians(matches.keypoints[:, 3] - database.keypoints[matches.database_rows, 3]))


def _compute_log_scales(database: DescriptorDatabase, matches: CandidateMatches) -> np.ndarray:
    """Return the (n,) logarithm of the pixels per point cloud unit that each match implies."""
    return np.log(matches.keypoints[:, 2] / database.patch_sizes[matches.database_rows])


def _rank_groups(group_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return all group ids up to the largest in `group_ids`, by descending sum of squared `weights`."""
    return np.argsort(-np.bincount(group_ids, weights**2), kind="stable")


def _select_one_to_one(matches: CandidateMatches, indices: np.ndarray) -> np.ndarray:
    """Return `indices` by descending weight, keeping only the first match of each frame position and database row."""
    indices = indices[np.argsort(-matches.weights[indices], kind="stable")]
    complex_coordinates = matches.coordinates @ (1, 1j)
    for keys in (complex_coordinates, matches.database_rows):
        _, first_occurrences = np.unique(keys[indices], return_index=True)
        indices = indices[np.sort(first_occurrences)]
    return indices


def _is_well_distributed(coordinates: np.ndarray) -> bool:
    """Return whether there are enough (n, 2) inlier `coordinates`, and they do not collapse to a point or a line."""
    if len(coordinates) < MIN_INLIER_COUNT:
        return False
    return np.linalg.eigvalsh(np.cov(coordinates.T))[0] > MAX_REPROJECTION_ERROR_PIXELS**2


def _build_pose(
    database: DescriptorDatabase, inliers: CandidateMatches, rotation_vector: np.ndarray, translation: np.ndarray
) -> Pose | None:
    """Return the camera pose, or None outside component 0: only its axes are those of the exported point cloud."""
    if database.component_ids[inliers.database_rows[0]]:
        return None
    rotation, _ = cv2.Rodrigues(rotation_vector)
    position = (-rotation.T @ translation).ravel()
    return Pose(round(inliers.frame.time, 3), position.round(4).tolist(), rotation.round(4).tolist())
