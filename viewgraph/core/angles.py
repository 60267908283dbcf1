"""Azimuth arithmetic, and azimuth distributions.

A distribution is a row of 72 probabilities, one for each 5° bin. Reversing it gives that of the mirrored image.
"""

from typing import Any

import numpy as np

HISTOGRAM_BIN_DEGREES = 15

BIN_CENTRES_DEGREES = np.arange(72) * 5 + 2.5
BIN_CENTRES_RADIANS = np.radians(BIN_CENTRES_DEGREES)
TOLERANCE_DEGREES = 30  # the largest error at which an azimuth counts as correct
SECTOR_NAMES = ["front", "front-left", "left", "rear-left", "rear", "rear-right", "right", "front-right"]


def subtract_angles(first: Any, second: Any) -> Any:
    """Return `first - second` in degrees, wrapped to [-180, 180)."""
    return (first - second + 180) % 360 - 180


def compute_sector_index(azimuth: Any) -> Any:
    """Return the index in SECTOR_NAMES of `azimuth` in degrees, which is a number, an array or a column."""
    return (azimuth + 22.5) // 45 % 8


def sum_probability_near(probabilities: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """Return the (n,) mass of `probabilities` (n, 72) within TOLERANCE_DEGREES of `azimuths` (n,) in degrees."""
    is_near = np.abs(subtract_angles(BIN_CENTRES_DEGREES, azimuths[:, None])) <= TOLERANCE_DEGREES
    return (probabilities * is_near).sum(1)


def compute_von_mises_logits(azimuths: np.ndarray, concentration: Any) -> np.ndarray:
    """Return (n, 72) unnormalized log probabilities of von Mises distributions centred on `azimuths` in degrees."""
    return concentration * (np.cos(BIN_CENTRES_RADIANS - np.radians(azimuths)[:, None]) - 1)


def normalize_logits(logits: np.ndarray) -> np.ndarray:
    """Return the log probabilities of (n, 72) `logits`. SciPy's `log_softmax` takes too long to import for `label`."""
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(normalize_logits(logits))


def decode_azimuth(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an azimuth in degrees and a confidence for each row of `probabilities` (n, 72).

    The azimuth is the circular mean of the strongest mode. The confidence is the mass within TOLERANCE_DEGREES of it.
    """
    smoothed = probabilities @ np.exp(compute_von_mises_logits(BIN_CENTRES_DEGREES, 10))
    peak_radians = BIN_CENTRES_RADIANS[smoothed.argmax(1)]
    is_in_mode = np.cos(BIN_CENTRES_RADIANS - peak_radians[:, None]) > np.cos(np.radians(TOLERANCE_DEGREES + 1))
    resultants = (probabilities * is_in_mode) @ np.exp(1j * BIN_CENTRES_RADIANS)
    azimuths = np.degrees(np.angle(resultants)) % 360
    return azimuths, sum_probability_near(probabilities, azimuths)
