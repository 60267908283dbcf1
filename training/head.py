"""The parameters, regularizers and auxiliary output that train the forward pass in `viewgraph.pose.head`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from training.camera import PATCH_GRID_SIZE
from viewgraph.core.angles import BIN_CENTRES_DEGREES
from viewgraph.pose.head import run_head

TOKEN_WIDTH = 384
PATCH_COUNT = PATCH_GRID_SIZE**2
POSITION_BASIS_WIDTH = 6
PART_WIDTH = 128
HIDDEN_WIDTH = 256
SURFACE_WIDTH = 6  # the auxiliary targets of a patch: its position on the object, and its normal
HARMONIC_COUNT = 4
TOKEN_NOISE_SCALE = 0.3
DROPOUT_PROBABILITY = 0.2


def _compute_position_basis() -> Tensor:
    """Return (256, 6) polynomials of each patch's position, up to degree two, scaled to about unit variance."""
    coordinates = torch.linspace(-1, 1, PATCH_GRID_SIZE)
    y, x = torch.cartesian_prod(coordinates, coordinates).T
    return torch.stack([torch.ones_like(x), 1.6 * x, 1.6 * y, 2.6 * x * y, 3 * (x * x - 0.38), 3 * (y * y - 0.38)], 1)


class OrientationHead(nn.Module):
    def __init__(self, sample_tokens: Tensor) -> None:
        """Initialize the layers. The statistics of (n, 384) `sample_tokens` standardize the input."""
        super().__init__()
        self.token_mean = sample_tokens.mean(0)
        self.token_std = (sample_tokens - self.token_mean).std()
        self.position_basis = _compute_position_basis()
        # The keys are the layers' names in prior.safetensors.
        self.layers = nn.ModuleDict(
            {
                "embed": nn.Linear(TOKEN_WIDTH, PART_WIDTH),
                "place": nn.Linear(POSITION_BASIS_WIDTH, PART_WIDTH),
                "parts": nn.Linear(PART_WIDTH, PART_WIDTH),
                "mask": nn.Linear(PART_WIDTH, 1),
                "hidden": nn.Linear(POSITION_BASIS_WIDTH * PART_WIDTH, HIDDEN_WIDTH),
                "aspect": nn.Linear(1, HIDDEN_WIDTH),
                "bins": nn.Linear(HIDDEN_WIDTH, len(BIN_CENTRES_DEGREES)),
            }
        )
        self.auxiliary_layer = nn.Linear(PART_WIDTH, SURFACE_WIDTH + 2 * HARMONIC_COUNT)

    def forward(self, patch_tokens: Tensor, patch_indices: Tensor, log_aspect: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return (n, 72) azimuth logits, (n, k) mask logits and (n, k, 14) auxiliary outputs.

        `patch_tokens` is (n, k, 384), for the patches at the (k,) `patch_indices`. `log_aspect` is (n,).
        """
        output = run_head(
            functional,
            self._compute_weights(),
            patch_tokens,
            self.position_basis[patch_indices],
            log_aspect,
            embedding_noise=self._sample_embedding_noise(len(patch_tokens)) if self.training else None,
            apply_dropout=partial(functional.dropout, p=DROPOUT_PROBABILITY, training=self.training),
        )
        auxiliary_outputs = self.auxiliary_layer(output.part_features)
        return output.azimuth_logits.float(), output.mask_logits[..., 0].float(), auxiliary_outputs.float()

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the tensors of prior.safetensors, in float32."""
        return {name: tensor.detach().numpy() for name, tensor in self._compute_weights().items()}

    def _compute_weights(self) -> dict[str, Tensor]:
        """Return the differentiable weights by stored name, with the standardization folded into the first layer."""
        weights = {"moments": self.position_basis, **dict(self.layers.named_parameters())}
        weights["embed.weight"] = weights["embed.weight"] / self.token_std
        weights["embed.bias"] = weights["embed.bias"] - (weights["embed.weight"] * self.token_mean).sum(1)
        return weights

    def _sample_embedding_noise(self, image_count: int) -> Tensor:
        """Return (image_count, 1, 128): one offset for all patches of an image, as a change of style would give."""
        return TOKEN_NOISE_SCALE * torch.randn(image_count, 1, TOKEN_WIDTH) @ self.layers["embed"].weight.T
