"""GIST and the Fisher vector: the paper's two features that need no network. Each takes one square uint8 RGB image."""

from functools import cache
from importlib.resources import files
from itertools import product

import cv2
import numpy as np
import scipy  # its submodules, which are slow to import, load on first use
from safetensors.numpy import load

from viewgraph.core.vectors import l2_normalize
from viewgraph.images.decoding import resize_image

GIST_IMAGE_SIZE = 128
GIST_SCALE_COUNT = 4
GIST_ORIENTATION_COUNT = 8
GIST_GRID_SIZE = 4  # cells along each axis
SIFT_STRIDE_PIXELS = 8
SIFT_KEYPOINT_SIZES = (3, 6)
MIXTURE_FILE = files("viewgraph.features") / "fisher.safetensors"  # written by `python -m training.fit_fisher`


def compute_gist(image: np.ndarray) -> np.ndarray:
    """Return Oliva and Torralba's GIST, (512,): each Gabor filter's mean energy in each cell of a grid."""
    gray = resize_image(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), GIST_IMAGE_SIZE, GIST_IMAGE_SIZE)
    log_intensity = np.log1p(gray.astype(np.float32) + 1)
    high_pass = log_intensity - cv2.GaussianBlur(log_intensity, (0, 0), 6)
    high_pass /= 0.2 + np.sqrt(cv2.GaussianBlur(high_pass**2, (0, 0), 6))  # local contrast normalization
    energy = abs(scipy.fft.ifft2(scipy.fft.fft2(high_pass) * _build_gabor_bank()))
    cell_size = GIST_IMAGE_SIZE // GIST_GRID_SIZE
    return energy.reshape(len(energy), GIST_GRID_SIZE, cell_size, GIST_GRID_SIZE, cell_size).mean((2, 4)).ravel()


@cache
def _build_gabor_bank() -> np.ndarray:
    """Return the filters' frequency responses, (scales * orientations, GIST_IMAGE_SIZE, GIST_IMAGE_SIZE)."""
    frequencies = scipy.fft.fftfreq(GIST_IMAGE_SIZE)
    x, y = np.meshgrid(frequencies, frequencies)
    center_frequencies = 0.3 / 1.85 ** np.arange(GIST_SCALE_COUNT)[:, None, None, None]
    rotations = np.exp(1j * np.pi * np.arange(GIST_ORIENTATION_COUNT) / GIST_ORIENTATION_COUNT)
    angle_offsets = np.angle((x + 1j * y) * rotations[:, None, None])
    responses = np.exp(-3.5 * (np.hypot(x, y) / center_frequencies - 1) ** 2 - 2 * np.pi * angle_offsets**2)
    return responses.reshape(-1, GIST_IMAGE_SIZE, GIST_IMAGE_SIZE).astype(np.float32)


def compute_dense_sift(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 128) upright RootSIFT descriptors on a grid, and their (n, 2) positions from -0.5 to 0.5."""
    coordinates = range(SIFT_STRIDE_PIXELS, len(image), SIFT_STRIDE_PIXELS)
    keypoints = [cv2.KeyPoint(x, y, size, 0) for size, y, x in product(SIFT_KEYPOINT_SIZES, coordinates, coordinates)]
    _, descriptors = cv2.SIFT.create().compute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), keypoints)
    return l2_normalize(np.sqrt(descriptors)), cv2.KeyPoint.convert(keypoints) / len(image) - 0.5


def compute_local_vectors(
    descriptors: np.ndarray, positions: np.ndarray, mean: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Project `descriptors` on the principal `axes`, and append `positions` so that the mixture models the layout."""
    return np.hstack([(descriptors - mean) @ axes, positions], dtype=np.float32)


def compute_fisher_vector(image: np.ndarray) -> np.ndarray:
    """Return Perronnin's improved Fisher vector, (4096,), before L2 normalization.

    It is the signed square root of the log-likelihood's gradient in each Gaussian's mean and standard deviation.
    """
    mixture = load_mixture()
    weights = mixture["weights"][:, None]
    means = mixture["means"]
    variances = mixture["variances"]
    descriptors, positions = compute_dense_sift(image)
    vectors = compute_local_vectors(descriptors, positions, mixture["mean"], mixture["axes"])

    constant_terms = (np.log(variances) + means**2 / variances).sum(1) - 2 * np.log(weights[:, 0])
    logits = vectors @ (means / variances).T - (vectors**2 @ (1 / variances).T + constant_terms) / 2
    posteriors = scipy.special.softmax(logits, 1)
    zeroth_moments = posteriors.sum(0)[:, None]
    first_moments = posteriors.T @ vectors
    second_moments = posteriors.T @ vectors**2

    mean_gradient = (first_moments - zeroth_moments * means) / np.sqrt(variances * weights)
    squared_deviations = second_moments - 2 * means * first_moments + zeroth_moments * means**2
    std_gradient = (squared_deviations / variances - zeroth_moments) / np.sqrt(2 * weights)
    gradient = np.stack([mean_gradient, std_gradient]).ravel()
    return np.sign(gradient) * np.sqrt(abs(gradient))


@cache
def load_mixture() -> dict[str, np.ndarray]:
    """Return the PCA's `mean` and `axes`, and the Gaussian mixture's `weights`, `means` and `variances`."""
    return load(MIXTURE_FILE.read_bytes())
