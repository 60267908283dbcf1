"""Text embeddings, cached on disk because loading a text encoder takes longer than most stages."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from viewgraph.backbones.registry import OWLVIT, SIGLIP, Backbone
from viewgraph.backbones.weights import get_weights_digest
from viewgraph.core.host_state import restore_environment
from viewgraph.core.isolation import call_isolated
from viewgraph.storage.downloads import get_cache_directory
from viewgraph.storage.paths import write_atomically


@dataclass(frozen=True)
class TextEncoder:
    cache_name: str  # a part of the cache key: changing it invalidates the cached embeddings
    backbone: Backbone  # the image encoder whose checkpoint holds the text encoder
    encode_texts: Callable[[list[str], Path | None], np.ndarray]

    def embed_texts(self, texts: list[str], weights_directory: Path | None) -> np.ndarray:
        """Return (len(texts), d) unit vectors, from the cache if it has them."""
        key = (self.cache_name, get_weights_digest(self.backbone), texts)
        key_digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
        path = get_cache_directory() / f"texts-{key_digest}.safetensors"
        if not path.exists():
            with restore_environment():
                embeddings = call_isolated("torch", self.encode_texts, texts, weights_directory)
            write_atomically(path, save({"texts": embeddings}))
        return load_file(path)["texts"]


def _encode_with_siglip(texts: list[str], weights_directory: Path | None) -> np.ndarray:
    from viewgraph.backbones.text_encoders import encode_siglip_texts  # imports torch

    return encode_siglip_texts(texts, weights_directory)


def _encode_with_owlvit(texts: list[str], weights_directory: Path | None) -> np.ndarray:
    from viewgraph.backbones.text_encoders import encode_owlvit_texts  # imports torch

    return encode_owlvit_texts(texts, weights_directory)


SIGLIP_TEXT_ENCODER = TextEncoder("siglip_texts", SIGLIP, _encode_with_siglip)
OWLVIT_TEXT_ENCODER = TextEncoder("owl_texts", OWLVIT, _encode_with_owlvit)
