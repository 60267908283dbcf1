"""Photometric verification: align an enrolled view with a frame, and measure the correlation of their fine texture."""

from dataclasses import dataclass

import cv2
import numpy as np

from viewgraph.instances.motion import compute_optical_flow, warp_by_flow
from viewgraph.instances.sift import normalize_local_contrast

# Sizes are in pixels of the canvas, the image plane into which both the view and the frame are warped.
CANVAS_SIZE = 224  # the canvas's area, without the margin, is at most the square of this
CANVAS_MARGIN = 8
MIN_FLOW_SIZE = 64  # a smaller canvas is not refined by optical flow
WINDOW_SIZE = 21  # of the local correlation
CELL_SIZE = 10
CHANCE_CORRELATION = 0.25  # what unrelated textures reach after alignment
ENERGY_REGULARIZER = 200  # windows with less gradient energy than this are down-weighted


@dataclass(frozen=True)
class PhotometricVerification:
    score: float  # the area in cells, weighted by the correlation above chance
    frame_points: np.ndarray  # (n, 2): the centers of the correlated cells, in frame pixels
    view_points: np.ndarray  # (n, 2): the same, in view pixels


FAILED_VERIFICATION = PhotometricVerification(0, np.zeros((0, 2)), np.zeros((0, 2)))


def verify_hypothesis(
    frame_image: np.ndarray, view_image: np.ndarray, mask: np.ndarray, affine: np.ndarray
) -> PhotometricVerification:
    """Score the (2, 3) transform `affine` from `view_image` to `frame_image`, within the view's foreground `mask`.

    Both images are outputs of `normalize_local_contrast`.
    """
    view_to_frame = np.vstack([affine, (0, 0, 1)])
    mask_to_view = _create_resize_matrix(view_image.shape[1] / mask.shape[1], view_image.shape[0] / mask.shape[0])
    mask_to_frame = view_to_frame @ mask_to_view
    object_points = _transform_points(np.argwhere(mask)[:, ::-1], mask_to_frame)
    object_points = object_points[((object_points >= 0) & (object_points < frame_image.shape[::-1])).all(1)]
    view_scale = _compute_scale(affine[:, :2])
    if len(object_points) < 4 or not 0.03 < view_scale < 30:
        return FAILED_VERIFICATION
    frame_to_canvas, canvas_size = _fit_canvas(object_points, view_scale)
    if min(canvas_size) < WINDOW_SIZE + 2 * CANVAS_MARGIN:
        return FAILED_VERIFICATION

    warped_view = _warp_to_canvas(view_image, frame_to_canvas @ view_to_frame, canvas_size)
    warped_frame = _warp_to_canvas(frame_image, frame_to_canvas, canvas_size)
    warped_mask = cv2.warpAffine(mask.astype(np.uint8), (frame_to_canvas @ mask_to_frame)[:2], canvas_size)
    flow = _compute_smooth_flow(warped_view, warped_frame)
    correlation = _compute_gradient_correlation(warped_view, warp_by_flow(warped_frame, flow))
    excess_correlation = np.maximum(correlation - CHANCE_CORRELATION, 0) * warped_mask

    is_correlated_cell = excess_correlation[CELL_SIZE // 2 :: CELL_SIZE, CELL_SIZE // 2 :: CELL_SIZE] > 0
    y, x = (CELL_SIZE * np.argwhere(is_correlated_cell) + CELL_SIZE // 2).T
    cell_centers = np.stack([x, y], 1)
    canvas_to_frame = np.linalg.inv(frame_to_canvas)
    return PhotometricVerification(
        score=float(excess_correlation.sum()) / CELL_SIZE**2,
        frame_points=_transform_points(cell_centers + flow[y, x], canvas_to_frame),
        view_points=_transform_points(cell_centers, np.linalg.inv(view_to_frame) @ canvas_to_frame),
    )


def compute_chroma_distance(
    frame_image: np.ndarray, view_image: np.ndarray, verification: PhotometricVerification
) -> float:
    """Return the mean CIELAB (a, b) distance between the two RGB images, at the points of `verification`."""
    frame_chroma = _sample_chroma(frame_image, verification.frame_points)
    view_chroma = _sample_chroma(view_image, verification.view_points)
    return float(np.linalg.norm(frame_chroma - view_chroma, axis=1).mean())


def _sample_chroma(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    colors = cv2.remap(cv2.blur(image, (5, 5)), points[None].astype(np.float32), None, cv2.INTER_NEAREST)
    return cv2.cvtColor(colors, cv2.COLOR_RGB2LAB)[0, :, 1:].astype(float)


def _fit_canvas(frame_points: np.ndarray, view_scale: float) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the (3, 3) frame-to-canvas transform and the (width, height) of a canvas that contains `frame_points`.

    `view_scale` is frame pixels per view pixel. Neither image is upsampled, which would count its texture twice.
    """
    left, top = frame_points.min(0)
    extent = np.ptp(frame_points, axis=0) + 1
    scale = min(1, 1 / view_scale, CANVAS_SIZE / np.sqrt(extent.prod()))
    frame_to_canvas = np.array(
        [[scale, 0, CANVAS_MARGIN - scale * left], [0, scale, CANVAS_MARGIN - scale * top], [0, 0, 1]]
    )
    canvas_size = (extent * scale + 2 * CANVAS_MARGIN).astype(int)
    return frame_to_canvas, tuple(canvas_size.tolist())


def _warp_to_canvas(image: np.ndarray, image_to_canvas: np.ndarray, canvas_size: tuple[int, ...]) -> np.ndarray:
    scale = _compute_scale(image_to_canvas)
    if scale < 0.8:  # anti-aliasing
        image = cv2.GaussianBlur(image, (0, 0), 0.4 / scale)
    warped = cv2.warpAffine(image, image_to_canvas[:2], canvas_size, borderValue=128)
    return normalize_local_contrast(warped, sigma=5, contrast_floor=4)


def _compute_smooth_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return an optical flow that compensates for parallax, but is too smooth to deform one texture into another."""
    if min(target.shape) < MIN_FLOW_SIZE:
        return np.zeros((*target.shape, 2), np.float32)
    return cv2.blur(compute_optical_flow(source, target, patch_size=12), (11, 11))


def _compute_gradient_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the local correlation of two images' gradients, along the direction in which it is lowest.

    Any two parallel edges correlate in the direction across them, so the highest correlation would be uninformative.
    """
    first_dx, first_dy = (gradient.astype(np.float32) for gradient in cv2.spatialGradient(first))
    second_dx, second_dy = (gradient.astype(np.float32) for gradient in cv2.spatialGradient(second))
    window = (WINDOW_SIZE, WINDOW_SIZE)
    cross_xx = cv2.blur(first_dx * second_dx, window)
    cross_yy = cv2.blur(first_dy * second_dy, window)
    cross_xy = cv2.blur(first_dx * second_dy + first_dy * second_dx, window)
    first_energy = cv2.blur(first_dx * first_dx + first_dy * first_dy, window)
    second_energy = cv2.blur(second_dx * second_dx + second_dy * second_dy, window)
    # Twice the smaller eigenvalue of the symmetrized cross structure tensor.
    min_covariance = cross_xx + cross_yy - cv2.magnitude(cross_xx - cross_yy, cross_xy)
    return min_covariance / (np.sqrt(abs(first_energy * second_energy)) + ENERGY_REGULARIZER)


def _compute_scale(matrix: np.ndarray) -> float:
    """Return the linear scale factor of a (2, 2) linear or a (3, 3) affine `matrix`."""
    return np.sqrt(abs(np.linalg.det(matrix)))


def _create_resize_matrix(x_scale: float, y_scale: float) -> np.ndarray:
    """Return the (3, 3) transform of pixel centers when an image is resized by these factors."""
    return np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])


def _transform_points(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:2, :2].T + affine[:2, 2]
