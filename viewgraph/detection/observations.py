"""What the teacher's networks have computed for a batch of images, as rows of a structured array."""

from collections.abc import Sequence

import numpy as np

from viewgraph.core.angles import BIN_CENTRES_DEGREES
from viewgraph.core.vectors import SKETCH_DIMENSION_COUNT

TOKEN_WIDTH = 384
COARSE_TOKEN_COUNT = 145
OBSERVATION_FIELDS: list[tuple] = [
    ("digest", np.int64),
    ("box", np.float64, 4),
    ("detection_score", np.float64),  # OWL-ViT's
    ("image_embedding", np.float32, TOKEN_WIDTH),  # the unit class token of the whole image
    ("crop_embedding", np.float32, TOKEN_WIDTH),  # and that of the crop
    ("patch_embedding", np.float32, SKETCH_DIMENSION_COUNT),  # of the crop, as are the fields below
    ("log_prior", np.float64, len(BIN_CENTRES_DEGREES)),
    ("siglip_embedding", np.float32, 768),
]
CALIBRATION_FIELDS = [
    *OBSERVATION_FIELDS,
    ("position", np.int64),  # in the sample
    ("coarse_tokens", np.float16, (COARSE_TOKEN_COUNT, TOKEN_WIDTH)),  # of the whole image
    ("close_up_embedding", np.float32, TOKEN_WIDTH),  # the unit class token of a random part of the crop, if computed
]


def create_observations(digests: Sequence[int] | np.ndarray, fields: list = OBSERVATION_FIELDS) -> np.ndarray:
    """Return a row for each of `digests`. A field is NaN until the network that gives it has run."""
    observations = np.zeros(len(digests), fields)
    observations["digest"] = digests
    for name, dtype, *_ in fields:
        if dtype is not np.int64:
            observations[name] = np.nan
    return observations


def drop_calibration_fields(sample: np.ndarray) -> np.ndarray:
    """Return a compact copy of `sample` with only OBSERVATION_FIELDS."""
    return np.array(sample[[field[0] for field in OBSERVATION_FIELDS]], OBSERVATION_FIELDS)
