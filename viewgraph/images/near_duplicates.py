"""Decide whether two thumbnails are the same image, resized, recompressed or slightly cropped.

Descriptors cannot distinguish a near-duplicate from the next frame of a turntable sequence, but pixels can. After
alignment, a near-duplicate differs in no patch, whereas a rotated object always differs in some patch.
"""

import cv2
import numpy as np

# The limits apply to the patch that differs most.
MAX_NORMALIZED_DIFFERENCE = 0.3  # in standard deviations of the image's intensity
MAX_LIGHTNESS_DIFFERENCE = 4  # in CIELAB units; recompression gave up to 2
MAX_CHROMA_DIFFERENCE = 6.5  # in CIELAB units; recompression gave up to 4.6
STRUCTURE_PATCH_SIZE = 9
COLOR_PATCH_SIZE = 15
BLUR_SIGMA = 1.2

MIN_IMAGE_SIZE = 16
MIN_CORRELATION = 0.9
MIN_OVERLAP_FRACTION = 0.55
ALIGNMENT_LEVELS = [(4, 25), (2, 8), (1, 6)]  # (downscale factor, iteration count)


def is_near_duplicate(first_jpeg: bytes, second_jpeg: bytes) -> bool:
    if first_jpeg == second_jpeg:
        return True
    first = _decode_bgr(first_jpeg)
    second = _decode_bgr(second_jpeg)
    height, width = first.shape[:2]
    if min(height, width) < MIN_IMAGE_SIZE:
        return False
    size = (width, height)
    second = cv2.resize(second, size, interpolation=cv2.INTER_AREA)
    affine = _estimate_alignment(first.mean(2), second.mean(2))
    if affine is None:
        return False

    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    coverage = cv2.warpAffine(np.ones((height, width), np.float32), affine, size, flags=flags)
    is_shared = cv2.erode(coverage, np.ones((5, 5))) > 0.99
    if is_shared.mean() < MIN_OVERLAP_FRACTION:
        return False
    second = cv2.warpAffine(second, affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    first, second = (cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA) for image in (first, second))
    return _has_same_colors(first, second, is_shared) and _has_same_structure(first, second, is_shared)


def _decode_bgr(jpeg: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).astype(np.float32)


def _has_same_colors(first: np.ndarray, second: np.ndarray, is_shared: np.ndarray) -> bool:
    """Compare aligned BGR images in absolute CIELAB units, within the (height, width) mask `is_shared`.

    Relative to the contrast of a white background, dark colours such as black and navy barely differ.
    """
    first_lab, second_lab = (cv2.cvtColor(image / 255, cv2.COLOR_BGR2LAB) for image in (first, second))
    differences = cv2.blur((first_lab - second_lab) * is_shared[..., None], (COLOR_PATCH_SIZE, COLOR_PATCH_SIZE))
    lightness_difference = np.abs(differences[..., 0]).max()
    chroma_difference = np.linalg.norm(differences[..., 1:], axis=2).max()
    return bool(lightness_difference < MAX_LIGHTNESS_DIFFERENCE and chroma_difference < MAX_CHROMA_DIFFERENCE)


def _has_same_structure(first: np.ndarray, second: np.ndarray, is_shared: np.ndarray) -> bool:
    """Compare aligned images after standardizing their intensities, within the (height, width) mask `is_shared`."""
    first, second = ((image - image[is_shared].mean()) / (image[is_shared].std() + 1) for image in (first, second))
    squared_differences = ((first - second) ** 2).mean(2) * is_shared
    patch_means = cv2.blur(squared_differences, (STRUCTURE_PATCH_SIZE, STRUCTURE_PATCH_SIZE))
    return bool(patch_means.max() < MAX_NORMALIZED_DIFFERENCE**2)


def _estimate_alignment(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the (2, 3) affine map from the pixels of grayscale `first` to those of `second`, estimated coarse to fine.

    Return None at the first level where the estimate does not converge or the correlation is below MIN_CORRELATION.
    """
    affine = np.eye(2, 3, dtype=np.float32)
    for factor, iteration_count in ALIGNMENT_LEVELS:
        scale = 1 / factor
        images = [cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for gray in (first, second)]
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, iteration_count, 1e-4)
        affine[:, 2] /= factor
        try:
            correlation, affine = cv2.findTransformECC(*images, affine, cv2.MOTION_AFFINE, criteria, None, 3)
        except cv2.error:  # OpenCV reports non-convergence with this exception
            return None
        if correlation < MIN_CORRELATION:
            return None
        affine[:, 2] *= factor
    return affine
