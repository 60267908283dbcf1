"""The names and digests that identify pretrained and packaged weights in manifests and cache keys."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from viewgraph.backbones.checkpoints import WEIGHTS_FILE_NAME
from viewgraph.backbones.registry import Backbone, get_checkpoints

# A registry entry, or a stored name: a registered repository or a key of PACKAGE_FILES.
type Weights = Backbone | str

DIGEST_LENGTH = 16  # hexadecimal digits
# The stored names of the weights inside the package, and their paths in it.
PRIOR_WEIGHTS = "azimuth/prior.safetensors"
FISHER_WEIGHTS = "features/fisher.safetensors"
PACKAGE_FILES = {PRIOR_WEIGHTS: "pose/prior.safetensors", FISHER_WEIGHTS: "features/fisher.safetensors"}
# Stored format 1 names no weights in its manifests or cache keys. It implies these, whatever the registry now holds.
FORMAT_1_DIGESTS = {
    "timm/vgg16.tv_in1k": "57b026918159a6bf",
    "timm/vit_small_patch14_dinov2.lvd142m": "04d27f3400d059fc",
    "google/siglip-base-patch16-224": "2c63cb7d1f2e95ba",
    "google/owlvit-base-patch32": "4dbe0399f0b7d7c8",
    PRIOR_WEIGHTS: "f304592440d3e5b3",
    FISHER_WEIGHTS: "352d272f4702a0b0",
}


def get_weights_name(weights: Weights) -> str:
    """Return the stored name of `weights`, which for a backbone is its repository."""
    return weights if isinstance(weights, str) else weights.checkpoint.repository


def list_weights_names(all_weights: Iterable[Weights]) -> list[str]:
    """Return the distinct stored names of `all_weights`, sorted."""
    return sorted({get_weights_name(weights) for weights in all_weights})


def get_weights_digest(weights: Weights) -> str:
    """Return the first DIGEST_LENGTH digits of the SHA-256 of the file of `weights`."""
    if isinstance(weights, Backbone):
        checksum = weights.checkpoint.checksums[WEIGHTS_FILE_NAME]
    elif weights in PACKAGE_FILES:
        checksum = _hash_package_file(weights)
    else:
        checksum = get_checkpoints()[weights].checksums[WEIGHTS_FILE_NAME]
    return checksum[:DIGEST_LENGTH]


@cache
def _hash_package_file(name: str) -> str:
    return hashlib.sha256((files("viewgraph") / PACKAGE_FILES[name]).read_bytes()).hexdigest()


def make_weights_key(all_weights: Iterable[Weights]) -> list[tuple[str, str]]:
    """Return the (name, digest) parts to add to a cache key.

    Format 1's weights add no part, so that its cached stages stay valid.
    """
    digests = {get_weights_name(weights): get_weights_digest(weights) for weights in all_weights}
    return [(name, digest) for name, digest in sorted(digests.items()) if digest != FORMAT_1_DIGESTS.get(name)]
