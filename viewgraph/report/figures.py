"""A node's plane hypothesis, drawn as a grid over its image and its warps (the paper's figures 2 to 4)."""

import cv2
import numpy as np

from viewgraph.images.homography import (
    CAMERA_MATRIX,
    PlaneHypothesis,
    compute_face_normals,
    transform_points,
    warp_image,
)

BLUE = (40, 130, 255)  # RGB
RED = (255, 70, 50)
GRID_TICKS = np.linspace(-0.2, 0.2, 7)  # on the plane, in units of the object's distance from the camera
SUBPIXEL_BITS = 4


def compute_plane_grid(hypothesis: PlaneHypothesis) -> np.ndarray:
    """Return the (14, 7, 2) pixel coordinates of the rows and columns of a square grid on `hypothesis`."""
    surface_x, y = np.meshgrid(GRID_TICKS, GRID_TICKS)
    normals = compute_face_normals(hypothesis)[(surface_x > 0).astype(int)]
    x = surface_x / np.hypot(1, normals[..., 0])
    z = 1 - normals[..., 0] * x - normals[..., 1] * y
    projected = np.stack([x, y, z], -1) @ CAMERA_MATRIX.T
    rows = projected[..., :2] / projected[..., 2:]
    return np.concatenate([rows, rows.swapaxes(0, 1)])


def draw_plane_grid(
    image: np.ndarray, hypothesis: PlaneHypothesis, warp: np.ndarray, color: tuple[int, int, int]
) -> np.ndarray:
    """Return `image` with the grid of `hypothesis` on it, both transformed by the (2, 3, 3) `warp`."""
    lines = np.round(2**SUBPIXEL_BITS * transform_points(compute_plane_grid(hypothesis), warp)).astype(np.int32)
    return cv2.polylines(warp_image(image, warp), list(lines), False, color, 1, cv2.LINE_AA, shift=SUBPIXEL_BITS)
