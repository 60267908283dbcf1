"""RootSIFT feature extraction, which every recognition method shares."""

from dataclasses import dataclass

import cv2
import numpy as np

MIN_CONTRAST = 0.02
QUERY_KEYPOINT_COUNT = 4000  # per frame
DESCRIPTOR_NORM = 512  # the L2 norm of a uint8 descriptor


@dataclass(frozen=True)
class SiftFeatures:
    """The keypoints and descriptors of one image, in order of decreasing strength."""

    keypoints: np.ndarray  # (n, 4) float32: x, y and size in pixels, and angle in degrees
    descriptors: np.ndarray  # (n, 128) uint8

    @classmethod
    def create_empty(cls) -> SiftFeatures:
        return cls(np.zeros((0, 4), np.float32), np.zeros((0, 128), np.uint8))

    def __len__(self) -> int:
        return len(self.keypoints)

    def __getitem__(self, rows: np.ndarray | slice) -> SiftFeatures:
        return SiftFeatures(self.keypoints[rows], self.descriptors[rows])


def normalize_local_contrast(image: np.ndarray, sigma: float = 12, contrast_floor: float = 6) -> np.ndarray:
    """Return an RGB or grayscale `image` as (height, width) uint8 with uniform local contrast.

    Low-contrast regions, such as marble or an object behind glare, then yield as many keypoints as the rest. `sigma` is
    the neighborhood's standard deviation in pixels. `contrast_floor`, in gray levels, limits the gain on flat regions.
    """
    gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image).astype(np.float32)
    high_pass = gray - _apply_gaussian_blur(gray, sigma)
    local_contrast = _apply_gaussian_blur(np.abs(high_pass), sigma)
    return cv2.add(cv2.divide(high_pass, local_contrast + contrast_floor, scale=40), 128, dtype=cv2.CV_8U)


def _apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return `image` blurred by `sigma` pixels. The blur runs at a quarter of the resolution, for speed."""
    height, width = image.shape
    downsampled = cv2.resize(image, (max(width // 4, 1), max(height // 4, 1)), interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(downsampled, (0, 0), sigma / 4), (width, height))


def extract_sift_features(normalized_image: np.ndarray, max_count: int = 0, scale: float = 1) -> SiftFeatures:
    """Return the features of an output of `normalize_local_contrast`. A `max_count` of 0 sets no limit.

    Detection runs on the image resized by `scale`, which multiplies the cost by its square and loses the finest
    keypoints. The keypoints are in the pixel coordinates of `normalized_image`.
    """
    resized = cv2.resize(normalized_image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    detector = cv2.SIFT.create(
        nfeatures=max_count,
        nOctaveLayers=3,
        contrastThreshold=MIN_CONTRAST,
        edgeThreshold=10,
        sigma=1.6,
        descriptorType=cv2.CV_8U,
        enable_precise_upscale=True,
    )
    detections, histograms = detector.detectAndCompute(resized, None)
    if not detections:
        return SiftFeatures.create_empty()
    keypoints = np.array([(*point.pt, point.size, point.angle, point.response) for point in detections], np.float32)
    keypoints[:, :3] = (keypoints[:, :3] + (0.5, 0.5, 0)) / scale - (0.5, 0.5, 0)
    strengths = keypoints[:, 4] * np.sqrt(keypoints[:, 2])  # larger keypoints are more robust to blur and distance
    root_sift = np.sqrt(histograms / np.maximum(histograms.sum(1, keepdims=True, dtype=np.float32), 1))
    return SiftFeatures(keypoints[:, :4], quantize_descriptors(root_sift))[np.argsort(-strengths, kind="stable")]


def quantize_descriptors(vectors: np.ndarray) -> np.ndarray:
    """Return non-negative (n, 128) `vectors` as uint8 descriptors whose L2 norm is `DESCRIPTOR_NORM`."""
    norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return np.minimum(vectors * (DESCRIPTOR_NORM / norms) + 0.5, 255).astype(np.uint8)


def dequantize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return uint8 `descriptors` as float32 unit vectors."""
    return descriptors.astype(np.float32) / DESCRIPTOR_NORM


def average_descriptors(descriptors: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the mean of each group of (n, 128) `descriptors`. The (n,) `group_ids` are consecutive from 0."""
    if not len(group_ids):
        return descriptors
    order = np.argsort(group_ids, kind="stable")
    group_starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    return quantize_descriptors(np.add.reduceat(descriptors[order], group_starts, dtype=np.float32))
