"""The homographies that a rotation of the object induces on a plane, or a corner of two planes, through its centre.

The camera's x axis points right, y down and z into the scene. A warp is (2, 3, 3): a homography for each face. The
faces are the left and right halves of the image.
"""

from typing import NamedTuple

import cv2
import numpy as np

IMAGE_SIZE = 224  # the width and height of the letterboxed image, in pixels
IMAGE_CENTER = (IMAGE_SIZE - 1) / 2
FOCAL_LENGTH = 1.5 * IMAGE_SIZE  # assumed, since few images record theirs
CAMERA_MATRIX = np.array([[FOCAL_LENGTH, 0, IMAGE_CENTER], [0, FOCAL_LENGTH, IMAGE_CENTER], [0, 0, 1]])
OBJECT_CENTER = np.array([0.0, 0.0, 1.0])
IDENTITY_WARP = np.stack([np.eye(3)] * 2)


class PlaneHypothesis(NamedTuple):
    """An orientation in degrees. With positive yaw the plane faces the image's left, and with positive pitch, up."""

    yaw: int
    pitch: int
    fold: int = 0  # the angle by which each face recedes from a vertical ridge; 0 for a single plane


class Turn(NamedTuple):
    """A rotation of the object."""

    left_degrees: float  # if positive, the side that faces the camera moves to the image's left
    up_degrees: float = 0  # if positive, more of the top becomes visible


def compute_face_normals(hypothesis: PlaneHypothesis) -> np.ndarray:
    """Return the (2, 3) normals of the left and right faces, each scaled to a z component of 1."""
    yaw, pitch, fold = np.radians(hypothesis)
    return np.array([[np.tan(yaw + offset), np.tan(pitch) / np.cos(yaw), 1] for offset in (fold, -fold)])


def compute_turn_homographies(hypothesis: PlaneHypothesis, turn: Turn) -> np.ndarray:
    """Return the warp from the pixel coordinates of points on `hypothesis` to their coordinates after `turn`."""
    angles = np.radians(turn)
    cos_left, cos_up = np.cos(angles)
    sin_left, sin_up = np.sin(angles)
    rotation_about_x = np.array([[1, 0, 0], [0, cos_up, -sin_up], [0, sin_up, cos_up]])
    rotation_about_y = np.array([[cos_left, 0, sin_left], [0, 1, 0], [-sin_left, 0, cos_left]])
    rotation = rotation_about_x @ rotation_about_y
    translation = OBJECT_CENTER - rotation @ OBJECT_CENTER
    normalized_homographies = rotation + translation[:, None] * compute_face_normals(hypothesis)[:, None]
    return CAMERA_MATRIX @ normalized_homographies @ np.linalg.inv(CAMERA_MATRIX)


def transform_points(points: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Map (..., 2) pixel coordinates, each by the homography of its own face."""
    face_indices = (points[..., 0] > IMAGE_CENTER).astype(int)
    homographies = warp[face_indices]
    homogeneous_points = (homographies[..., :2] * points[..., None, :]).sum(-1) + homographies[..., 2]
    return homogeneous_points[..., :2] / homogeneous_points[..., 2:]


def compute_outline(aspect_ratio: float, warp: np.ndarray = IDENTITY_WARP) -> np.ndarray:
    """Return the (6, 2) warped corners and ridge ends of a letterboxed image. `aspect_ratio` is width over height."""
    half_size = np.array([min(aspect_ratio, 1), min(1 / aspect_ratio, 1)]) * IMAGE_CENTER
    points = IMAGE_CENTER + half_size * [[-1, -1], [0, -1], [1, -1], [1, 1], [0, 1], [-1, 1]]
    return transform_points(points, warp)


def compute_homographies(hypothesis: PlaneHypothesis, turn: Turn, aspect_ratio: float) -> np.ndarray:
    """Return the warp of `turn`, followed by the scaling and translation that letterbox the result like a real image.

    Without them, the near edge grows and shifts the image against the turn, which hides the turn's direction.
    """
    warp = compute_turn_homographies(hypothesis, turn)
    outline = compute_outline(aspect_ratio, warp)
    top_left = outline.min(0)
    bottom_right = outline.max(0)
    scale = (IMAGE_SIZE - 1) / (bottom_right - top_left).max()
    x_offset, y_offset = IMAGE_CENTER - scale * (top_left + bottom_right) / 2
    return np.array([[scale, 0, x_offset], [0, scale, y_offset], [0, 0, 1]]) @ warp


def warp_image(image: np.ndarray, warp: np.ndarray, size: tuple[int, int] = (IMAGE_SIZE, IMAGE_SIZE)) -> np.ndarray:
    """Apply `warp` to the square `image`, and crop the result to `size`, a width and a height."""
    left_face, right_face = (
        cv2.warpPerspective(image, homography, size, borderMode=cv2.BORDER_REPLICATE) for homography in warp
    )
    width, height = size
    x_coefficient, y_coefficient, constant = (1, 0, -IMAGE_CENTER) @ np.linalg.inv(warp[0])  # the ridge's line equation
    is_right_of_ridge = x_coefficient * np.arange(width) + y_coefficient * np.arange(height)[:, None] + constant > 0
    return cv2.copyTo(right_face, is_right_of_ridge.view(np.uint8), left_face)
