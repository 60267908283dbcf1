"""Torch modules that wrap a backbone's body."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from viewgraph.backbones.registry import Backbone


class NormalizedNetwork(nn.Module):
    """`body`, preceded by the normalization of its input. `mean` and `std` are per RGB channel, for values 0 to 1."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, body: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the features of (n, height, width, 3) RGB `images` with values from 0 to 255."""
        channels_first = images.permute(0, 3, 1, 2).to(self.mean.dtype)
        return self.body((channels_first - self.mean) / self.std)


class FusedVgg(nn.Sequential):
    """VGG16's layers for an NVIDIA GPU, where separate bias, ReLU and pooling kernels take over half of the time."""

    @staticmethod
    def is_applicable(body: nn.Module) -> bool:
        """Return whether `body` consists only of convolutions that are each followed by a ReLU, and 2 by 2 pooling."""
        if not isinstance(body, nn.Sequential):
            return False
        layers = iter(body)
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                is_supported = isinstance(next(layers, None), nn.ReLU)
            else:
                is_supported = isinstance(layer, nn.MaxPool2d) and layer.kernel_size == layer.stride == 2
            if not is_supported:
                return False
        return True

    def forward(self, feature_maps: torch.Tensor) -> torch.Tensor:
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                feature_maps = torch.cudnn_convolution_relu(
                    feature_maps, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
                )
            elif isinstance(layer, nn.MaxPool2d):
                windows = feature_maps.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
                feature_maps = windows.amax((2, 4)).permute(0, 3, 1, 2)
        return feature_maps


def load_network(backbone: Backbone, weights_path: Path) -> NormalizedNetwork:
    """Build `backbone` in evaluation mode, with the weights at `weights_path`."""
    # A new module draws random initial weights, which must not advance the caller's random state.
    with torch.random.fork_rng(devices=[]):
        body = backbone.build_body(backbone.checkpoint.repository, weights_path, backbone.image_size)
    mean, std = backbone.normalization or (body.pretrained_cfg["mean"], body.pretrained_cfg["std"])
    return NormalizedNetwork(body, mean, std).eval()
