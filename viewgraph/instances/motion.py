"""Frame selection by optical flow on thumbnails: keyframes for recognition, and views for enrollment."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from viewgraph.instances.frames import TIMESTAMP_TOLERANCE_SECONDS, Frame

THUMBNAIL_SIZE = 96
MAX_KEYFRAME_INTERVAL_SECONDS = 1 / 3
EARLY_KEYFRAME_RATE = 1.5  # per second, on average
MAX_EARLY_KEYFRAME_BURST = 2
MIN_CHANGED_FRACTION = 0.06  # of a thumbnail's pixels, for an early keyframe
MIN_GRAY_DIFFERENCE = 24  # gray levels, for a pixel to count as changed
VIEW_STEP_FRACTION = 0.04  # the motion between enrolled views, relative to the frame size


def create_thumbnail(frame: Frame) -> np.ndarray:
    """Return `frame` as a grayscale square of `THUMBNAIL_SIZE` pixels."""
    gray = cv2.resize(cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY), (4 * THUMBNAIL_SIZE, 4 * THUMBNAIL_SIZE))
    return cv2.resize(gray, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)


def compute_optical_flow(source: np.ndarray, target: np.ndarray, patch_size: int = 8) -> np.ndarray:
    """Return the (height, width, 2) displacement of each pixel from the grayscale image `source` to `target`."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    estimator.setPatchSize(patch_size)
    estimator.setPatchStride(patch_size // 2)
    return estimator.calc(source, target, None)


def warp_by_flow(target: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return `target` aligned with the source image of `flow`."""
    return cv2.remap(target, flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, borderMode=cv2.BORDER_REPLICATE)


class KeyframeSelector:
    """Selects three keyframes per second, and early ones after a change that camera motion does not explain."""

    def __init__(self) -> None:
        self._keyframe_thumbnail: np.ndarray | None = None
        self._keyframe_time = 0.0
        self._previous_time = 0.0
        # A token bucket limits early keyframes, so that rapid camera motion cannot stall the stream.
        self._token_count = EARLY_KEYFRAME_RATE

    def accept_frame(self, frame: Frame) -> bool:
        """Return whether `frame`, the next of the stream, is a keyframe."""
        thumbnail = create_thumbnail(frame)
        frame_interval = frame.time - self._previous_time
        self._previous_time = frame.time
        self._token_count = min(MAX_EARLY_KEYFRAME_BURST, self._token_count + EARLY_KEYFRAME_RATE * frame_interval)
        # A keyframe is due if the next frame would be too late. Containers round timestamps to milliseconds.
        next_keyframe_interval = frame.time + frame_interval - self._keyframe_time
        is_early = next_keyframe_interval <= MAX_KEYFRAME_INTERVAL_SECONDS + TIMESTAMP_TOLERANCE_SECONDS
        if self._keyframe_thumbnail is not None and is_early:
            if self._token_count < 1:
                return False
            if _compute_changed_fraction(thumbnail, self._keyframe_thumbnail) < MIN_CHANGED_FRACTION:
                return False
            self._token_count -= 1
        self._keyframe_thumbnail = thumbnail
        self._keyframe_time = frame.time
        return True


def _compute_changed_fraction(current: np.ndarray, previous: np.ndarray) -> float:
    """Return the fraction of pixels that differ between two thumbnails, after motion and brightness compensation."""
    residual = current.astype(np.float32) - warp_by_flow(previous, compute_optical_flow(current, previous))
    smoothed_residual = cv2.blur(residual - residual.mean(), (3, 3))
    return float((abs(smoothed_residual) > MIN_GRAY_DIFFERENCE).mean())


def measure_motion_and_sharpness(frames: Iterable[Frame]) -> Iterator[tuple[float, float]]:
    """Yield each frame's motion since the previous frame, and the standard deviation of its Laplacian.

    Motion is in units of `VIEW_STEP_FRACTION`, and at most 1. That of the first frame is 1.
    """
    previous_thumbnail = None
    for frame in frames:
        thumbnail = create_thumbnail(frame)
        motion = 1.0 if previous_thumbnail is None else _measure_motion(previous_thumbnail, thumbnail)
        laplacian = cv2.Laplacian(cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY), cv2.CV_16S)
        yield motion, cv2.meanStdDev(laplacian)[1].item()
        previous_thumbnail = thumbnail


def _measure_motion(previous: np.ndarray, current: np.ndarray) -> float:
    displacement = np.quantile(np.linalg.norm(compute_optical_flow(previous, current), axis=-1), 0.9)
    return min(1, displacement / THUMBNAIL_SIZE / VIEW_STEP_FRACTION)


def select_view_indices(motion: np.ndarray, sharpness: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` frame indices: the sharpest in each equal interval of the cumulative `motion`.

    Both arrays are (frames,), from `measure_motion_and_sharpness`. A stationary camera adds no views.
    """
    interval_ids = np.ceil(np.cumsum(motion) * min(1, max_count / motion.sum()) - 1e-6)
    order = np.lexsort((-sharpness, interval_ids))
    return order[np.unique(interval_ids[order], return_index=True)[1]]
