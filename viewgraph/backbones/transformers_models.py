"""The image towers of the transformers library's models, as modules that return one tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.utils import logging as transformers_logging

OWLVIT_TRAINING_GRID_SIZE = 24
# The fraction of the change in the prior on a box's size that the head does not compensate for on another grid. It was
# measured on rendered vehicles, against the network's own boxes on the training grid.
OWLVIT_SIZE_BIAS_FRACTION = 0.7


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress progress bars and warnings, which would list the weights that are omitted on purpose."""
    verbosity = transformers_logging.get_verbosity()
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bar:
            transformers_logging.enable_progress_bar()


class SiglipImageEncoder(nn.Module):
    def __init__(self, weights_path: Path) -> None:
        from transformers import SiglipVisionConfig, SiglipVisionModel  # each model's code is slow to import

        super().__init__()
        with silence_transformers():
            self.model = SiglipVisionModel.from_pretrained(
                None, config=SiglipVisionConfig(), state_dict=load_file(weights_path)
            )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (n, 768) embeddings in the space of SigLIP's text embeddings."""
        return self.model(images).pooler_output


class OwlVitDetector(nn.Module):
    def __init__(self, weights_path: Path) -> None:
        from transformers import OwlViTConfig, OwlViTForObjectDetection  # each model's code is slow to import

        super().__init__()
        with silence_transformers():
            self.model = OwlViTForObjectDetection.from_pretrained(
                None, config=OwlViTConfig(), state_dict=load_file(weights_path)
            )
        del self.model.owlvit.text_model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (n, box_count, 4 + 513): each box's center and size, then its class vector.

        The inner product of a class vector with a unit text embedding, with 1 appended, is that text's logit.
        """
        feature_map = self.model.image_embedder(images, interpolate_pos_encoding=True)[0]
        patches = feature_map.flatten(1, 2)
        boxes = self.model.box_predictor(patches, feature_map, interpolate_pos_encoding=True)
        # A box is predicted relative to its patch's size and bottom right corner, so larger patches bias it.
        grid_size = int(feature_map.shape[1])
        centers = boxes[..., :2] - (1 / grid_size - 1 / OWLVIT_TRAINING_GRID_SIZE) / 2
        size_odds = (OWLVIT_TRAINING_GRID_SIZE / grid_size) ** OWLVIT_SIZE_BIAS_FRACTION
        sizes = boxes[..., 2:] / (boxes[..., 2:] + size_odds * (1 - boxes[..., 2:]))
        head = self.model.class_head
        class_embeddings = nn.functional.normalize(head.dense0(patches), dim=-1)
        class_vectors = torch.cat([class_embeddings, head.logit_shift(patches)], -1)
        logit_scales = head.elu(head.logit_scale(patches)) + 1
        return torch.cat([centers, sizes, class_vectors * logit_scales], -1)
