"""The text encoders of SigLIP and OWL-ViT."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, OwlViTForObjectDetection, SiglipTextModel

from viewgraph.backbones.registry import OWLVIT, SIGLIP
from viewgraph.backbones.transformers_models import silence_transformers
from viewgraph.core.vectors import l2_normalize

# The sequence lengths that the models were trained with.
SIGLIP_TOKEN_COUNT = 64
OWLVIT_TOKEN_COUNT = 16


@silence_transformers()
@torch.inference_mode()
def encode_siglip_texts(texts: list[str], weights_directory: Path | None) -> np.ndarray:
    """Return (len(texts), 768) unit embeddings."""
    model_directory = SIGLIP.checkpoint.fetch_directory(weights_directory)
    tokens = _tokenize_texts(model_directory, texts, SIGLIP_TOKEN_COUNT)
    model = SiglipTextModel.from_pretrained(model_directory)
    return l2_normalize(model(tokens["input_ids"]).pooler_output.numpy())


@silence_transformers()
@torch.inference_mode()
def encode_owlvit_texts(texts: list[str], weights_directory: Path | None) -> np.ndarray:
    """Return (len(texts), 512) unit embeddings."""
    model_directory = OWLVIT.checkpoint.fetch_directory(weights_directory)
    tokens = _tokenize_texts(model_directory, texts, OWLVIT_TOKEN_COUNT)
    model = OwlViTForObjectDetection.from_pretrained(model_directory).owlvit
    return l2_normalize(model.text_projection(model.text_model(**tokens).pooler_output).numpy())


def _tokenize_texts(model_directory: Path, texts: list[str], token_count: int) -> dict[str, torch.Tensor]:
    """Return the tokens of `texts`, each padded or truncated to `token_count`."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    return tokenizer(texts, padding="max_length", max_length=token_count, truncation=True, return_tensors="pt")
