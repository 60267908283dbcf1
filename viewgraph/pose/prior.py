"""The category-agnostic azimuth prior, computed from DINOv2-S tokens.

The weights come from `python -m training.fit_prior`, which trains on rendered objects only.
"""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import numpy as np
from safetensors.numpy import load

from viewgraph.core.angles import normalize_logits
from viewgraph.core.tensors import Array, convert_like, to_numpy
from viewgraph.pose.head import ArrayLayerFunctions, run_head

PATCH_LAYER_PREFIXES = "embed.", "place.", "parts.", "moments"
WEIGHTS_FILE = files("viewgraph.pose") / "prior.safetensors"  # inside a zip archive under spark-submit


@cache
def _load_packaged_weights() -> dict[str, np.ndarray]:
    # NumPy multiplies each image's patches by themselves. The later layers multiply a whole batch, whose size would
    # change a stored probability in float32.
    return {
        name: tensor.astype(np.float32 if name.startswith(PATCH_LAYER_PREFIXES) else np.float64)
        for name, tensor in load(WEIGHTS_FILE.read_bytes()).items()
    }


def compute_log_priors(tokens: Array, aspect_ratios: np.ndarray) -> np.ndarray:
    """Return (n, 72) log probabilities of the azimuth bins, from crops' (n, 257, 384) `tokens` and `aspect_ratios`."""
    return normalize_logits(compute_orientation_logits(tokens, np.log(aspect_ratios)))


def compute_orientation_logits(
    tokens: Array, log_aspect: np.ndarray, weights: Mapping[str, np.ndarray] | None = None
) -> np.ndarray:
    """Return (n, 72) logits of the azimuth bins, from (n, 257, 384) `tokens` and (n,) log(width / height).

    The tokens are those of the object's box, with a 5% margin, resized to 224 x 224. Reversing the logits of a
    mirrored image negates their azimuth. `weights` defaults to the packaged weights.
    """
    if weights is None:
        weights = _load_packaged_weights()
    weights = {name: convert_like(tensor, tokens) for name, tensor in weights.items()}
    log_aspect = convert_like(log_aspect, tokens)
    output = run_head(ArrayLayerFunctions(), weights, tokens[:, 1:], weights["moments"], log_aspect)
    return to_numpy(output.azimuth_logits)
