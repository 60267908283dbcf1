"""An object's point cloud: structure from motion with COLMAP on RootSIFT features, with the background removed."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np

from viewgraph.core.isolation import call_isolated
from viewgraph.core.stored_names import tensor_field
from viewgraph.core.vectors import l2_normalize
from viewgraph.instances.colmap import has_pycolmap
from viewgraph.instances.foreground import is_inside_mask
from viewgraph.instances.sift import SiftFeatures
from viewgraph.instances.view_matching import MAX_EPIPOLAR_ERROR_PIXELS, MIN_MATCH_COUNT, find_epipolar_inliers

FOCAL_LENGTH_FACTOR = 1.2  # times the longer image side: COLMAP's prior for an unknown lens
MIN_POINT_COUNT = 30  # per component
MIN_VIEW_COUNT = 3  # per component
MAX_COMPONENT_COUNT = 4
MAX_RELATIVE_DISTANCE = 4  # of a point from the object's center, as a multiple of the median distance
MIN_INSIDE_MASK_FRACTION = 0.7  # of the views whose image bounds contain a point
BACKGROUND = -2  # the point id of a keypoint that was triangulated, but not on the object
ImageSize = tuple[int, int]  # width and height in pixels


@dataclass(frozen=True)
class PointCloud:
    """An object's 3D points. COLMAP can split them into components, of which component 0 has the most views.

    Each component has its own coordinate system. The origin is the object's center, y is the cameras' mean down
    direction, and the radius is about 1.
    """

    FILE_NAME: ClassVar[str] = "cloud.safetensors"

    positions: np.ndarray = tensor_field("positions")  # (points, 3)
    patch_sizes: np.ndarray = tensor_field("sizes")  # (points,): the 3D size of the patch that the descriptors cover
    component_ids: np.ndarray = tensor_field("parts")  # (points,)
    point_ids: np.ndarray = tensor_field("seen")  # (keypoints,): the point that each observes, -1 or BACKGROUND
    camera_positions: np.ndarray = tensor_field("cameras")  # (views, 3) in component 0, or NaN if not registered there


def reconstruct_point_cloud(
    features: Sequence[SiftFeatures],
    image_sizes: Sequence[ImageSize],
    view_pairs: Iterable[tuple[int, int]],
    masks: np.ndarray | None = None,
    seed: int = 0,
    min_angle_degrees: float = 8,
) -> PointCloud:
    """Return the point cloud of the views with these `features`, matched along `view_pairs`.

    It is empty on failure, or if pycolmap is not installed.
    Background keypoints help to register the cameras, and the (views, 64, 64) `masks` then remove their points.
    `min_angle_degrees` is the minimum triangulation angle of the initial pair of views.
    """
    if len(features) < MIN_VIEW_COUNT or not has_pycolmap():
        return _PointCloudBuilder(features, masks).build_point_cloud()
    arguments = features, image_sizes, list(view_pairs), masks, seed, min_angle_degrees
    return call_isolated("pycolmap", _reconstruct_with_colmap, *arguments)


def _reconstruct_with_colmap(
    features: Sequence[SiftFeatures],
    image_sizes: Sequence[ImageSize],
    view_pairs: Iterable[tuple[int, int]],
    masks: np.ndarray | None,
    seed: int,
    min_angle_degrees: float,
) -> PointCloud:
    builder = _PointCloudBuilder(features, masks)
    models = _run_incremental_mapping(features, image_sizes, view_pairs, seed, min_angle_degrees)
    for model in sorted(models, key=lambda model: -model.num_reg_images()):
        builder.add_model(model)
    return builder.build_point_cloud()


class _PointCloudBuilder:
    """Collects COLMAP models as the components of one `PointCloud`. A COLMAP image id is the view index plus 1."""

    def __init__(self, features: Sequence[SiftFeatures], masks: np.ndarray | None) -> None:
        self._features = features
        self._masks = masks
        self._keypoint_offsets = np.cumsum([0, *map(len, features)])
        self._point_ids = np.full(self._keypoint_offsets[-1], -1, np.int32)
        self._camera_positions = np.full((len(features), 3), np.nan)
        # One array per component.
        self._positions: list[np.ndarray] = []
        self._patch_sizes: list[np.ndarray] = []

    def add_model(self, model: Any) -> None:
        """Add the foreground points of `model` whose keypoints no earlier component uses, if there are enough."""
        points = [point for _, point in sorted(model.points3D.items())]
        images = [model.images[image_id] for image_id in sorted(model.reg_image_ids())]
        positions = np.array([point.xyz for point in points]).reshape(-1, 3)
        keypoint_rows = [self._list_keypoint_rows(point) for point in points]
        is_new = np.array([(self._point_ids[rows] == -1).all() for rows in keypoint_rows], bool)
        is_selected = is_new if self._masks is None else is_new & _is_inside_silhouettes(positions, images, self._masks)
        selected = np.flatnonzero(is_selected)
        if len(selected) < MIN_POINT_COUNT:
            return

        center = np.median(positions[selected], 0)
        distances = np.linalg.norm(positions[selected] - center, axis=1)
        selected = selected[distances <= MAX_RELATIVE_DISTANCE * np.median(distances)]
        radius = np.quantile(distances, 0.9)
        scaled_axes = _compute_upright_axes(images, center) / radius

        for point_index in np.flatnonzero(is_new):
            self._point_ids[keypoint_rows[point_index]] = BACKGROUND
        for point_id, point_index in enumerate(selected, start=sum(map(len, self._positions))):
            self._point_ids[keypoint_rows[point_index]] = point_id
        if not self._positions:
            for image in images:
                self._camera_positions[image.image_id - 1] = scaled_axes @ (image.projection_center() - center)
        patch_sizes = [_compute_patch_size(model, points[point_index], self._features) for point_index in selected]
        self._patch_sizes.append(np.array(patch_sizes) / radius)
        self._positions.append((positions[selected] - center) @ scaled_axes.T)

    def build_point_cloud(self) -> PointCloud:
        point_counts = np.array([len(positions) for positions in self._positions], int)
        return PointCloud(
            positions=np.concatenate([np.zeros((0, 3)), *self._positions], dtype=np.float32),
            patch_sizes=np.concatenate([np.zeros(0), *self._patch_sizes], dtype=np.float32),
            component_ids=np.repeat(np.arange(len(point_counts)), point_counts),
            point_ids=self._point_ids,
            camera_positions=self._camera_positions,
        )

    def _list_keypoint_rows(self, point: Any) -> list[int]:
        """Return the rows of the keypoints that observe `point`, among the keypoints of all views."""
        return [self._keypoint_offsets[element.image_id - 1] + element.point2D_idx for element in point.track.elements]


def _is_inside_silhouettes(positions: np.ndarray, images: list[Any], masks: np.ndarray) -> np.ndarray:
    """Return whether each of the (n, 3) `positions` belongs to the object.

    An object point projects into most of the registered `images`, and inside the mask of each. A point of a
    neighboring object does so in only a few.
    """
    in_bounds_counts = np.zeros(len(positions))
    in_mask_counts = np.zeros(len(positions))
    for image in images:
        image_size = (image.camera.width, image.camera.height)
        dilated_mask = cv2.dilate(masks[image.image_id - 1].astype(np.uint8), None)
        projections = np.nan_to_num(image.camera.img_from_cam(image.cam_from_world() * positions), nan=-1)
        is_in_bounds = ((projections >= 0) & (projections < image_size)).all(1)
        in_bounds_counts += is_in_bounds
        in_mask_counts[is_in_bounds] += is_inside_mask(dilated_mask, projections[is_in_bounds], image_size)
    is_inside = in_mask_counts > MIN_INSIDE_MASK_FRACTION * in_bounds_counts
    if not is_inside.any():
        return is_inside
    return is_inside & (in_bounds_counts >= np.median(in_bounds_counts[is_inside]) / 2)


def _compute_patch_size(model: Any, point: Any, features: Sequence[SiftFeatures]) -> float:
    """Return the size of the first keypoint that observes `point`, back-projected into the units of `model`."""
    observation = point.track.elements[0]
    image = model.images[observation.image_id]
    size_pixels = features[observation.image_id - 1].keypoints[observation.point2D_idx, 2]
    return size_pixels * np.linalg.norm(point.xyz - image.projection_center()) / image.camera.mean_focal_length()


def _compute_upright_axes(images: list[Any], center: np.ndarray) -> np.ndarray:
    """Return the x, y and z axes as rows: y is the cameras' mean down direction, and the first camera faces along z."""
    down = l2_normalize(np.mean([image.cam_from_world().rotation.matrix()[1] for image in images], 0))
    right = l2_normalize(np.cross(down, center - images[0].projection_center()))
    return np.stack([right, down, np.cross(right, down)])


def _run_incremental_mapping(
    features: Sequence[SiftFeatures],
    image_sizes: Sequence[ImageSize],
    view_pairs: Iterable[tuple[int, int]],
    seed: int,
    min_angle_degrees: float,
) -> list[Any]:
    """Return the `pycolmap.Reconstruction` models that COLMAP finds."""
    import pycolmap  # slow to import, and most recognition methods do not need it

    pycolmap.logging.minloglevel = int(pycolmap.logging.Level.FATAL)
    pycolmap.logging.logtostderr = True  # otherwise it leaves log files in the temporary directory
    pycolmap.set_random_seed(seed)
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=1,  # more threads make the result nondeterministic
        random_seed=seed,
        extract_colors=False,
        min_model_size=MIN_VIEW_COUNT,
        max_num_models=MAX_COMPONENT_COUNT,
        init_num_trials=20,
        structure_less_registration_fallback=False,  # it can spend minutes on views that it then fails to register
        ba_refine_extra_params=False,
        ba_local_max_num_iterations=10,
        ba_local_max_refinements=1,
        ba_global_max_num_iterations=15,
        ba_global_max_refinements=2,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        mapper={"init_min_num_inliers": 60, "init_min_tri_angle": min_angle_degrees, "abs_pose_min_num_inliers": 15},
        triangulation={"ignore_two_view_tracks": False},
    )
    with tempfile.TemporaryDirectory() as directory:
        database_path = Path(directory, "matches.db")
        _write_database(database_path, features, image_sizes, view_pairs, seed)
        try:
            return list(pycolmap.incremental_mapping(database_path, directory, directory, options).values())
        except ValueError, RuntimeError, IndexError:  # COLMAP's internal checks fail on degenerate views
            return []


def _write_database(
    path: Path,
    features: Sequence[SiftFeatures],
    image_sizes: Sequence[ImageSize],
    view_pairs: Iterable[tuple[int, int]],
    seed: int,
) -> None:
    """Write a COLMAP database with one camera per image size, and the verified matches of `view_pairs`."""
    import pycolmap  # slow to import

    geometry_options = pycolmap.TwoViewGeometryOptions(
        ransac={"random_seed": seed, "max_error": MAX_EPIPOLAR_ERROR_PIXELS, "min_num_trials": 10, "max_num_trials": 50}
    )
    points = [view.keypoints[:, :2] + 0.5 for view in features]  # COLMAP's origin is the corner of the first pixel
    with pycolmap.Database.open(path) as database:
        cameras_by_size = {}
        for camera_id, size in enumerate(sorted(set(image_sizes)), start=1):
            focal_length = FOCAL_LENGTH_FACTOR * max(size)
            camera = pycolmap.Camera.create_from_model_name(camera_id, "SIMPLE_PINHOLE", focal_length, *size)
            database.write_camera(camera, use_camera_id=True)
            cameras_by_size[size] = camera
        cameras = [cameras_by_size[size] for size in image_sizes]
        for image_id, (camera, view_points) in enumerate(zip(cameras, points, strict=True), start=1):
            image = pycolmap.Image(name=str(image_id), camera_id=camera.camera_id, image_id=image_id)
            database.write_image(image, use_image_id=True)
            database.write_keypoints(image_id, view_points)
        for first, second in view_pairs:
            matches = find_epipolar_inliers(features[first], features[second])
            if len(matches) >= MIN_MATCH_COUNT:
                database.write_matches(first + 1, second + 1, matches)
                geometry = pycolmap.estimate_two_view_geometry(
                    cameras[first], points[first], cameras[second], points[second], matches, geometry_options
                )
                database.write_two_view_geometry(first + 1, second + 1, geometry)
