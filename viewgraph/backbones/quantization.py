"""Linear layers in int8, with a range for each token.

OpenVINO quantizes activations at run time only on CPUs with VNNI, and fixed ranges clip a transformer's outliers. Here
the graph itself scales each token to a fixed range, so every x86 CPU runs the products in int8.
"""

import re

import torch
from torch import nn

MAX_WEIGHT_LEVEL = 63  # 7 bits: CPUs without VNNI saturate on 8
MAX_ACTIVATION_LEVEL = 255
MAX_RELATIVE_ERROR = 0.06  # a layer with a greater error on the calibration images stays in floating point
BLOCK_NAME_PATTERN = re.compile(r"\.\d+\.")  # a layer of a repeated block, as opposed to an output head


class Int8Linear(nn.Module):
    """`layer`, quantized for inputs whose mean absolute value in each channel is `input_magnitudes`."""

    input_scales: torch.Tensor
    levels: torch.Tensor
    level_scales: torch.Tensor
    weight_sums: torch.Tensor
    bias: torch.Tensor

    def __init__(self, layer: nn.Linear, input_magnitudes: torch.Tensor) -> None:
        super().__init__()
        # SmoothQuant (Xiao et al. 2023): half of each input channel's magnitude moves into the weights.
        smoothing = (input_magnitudes.clamp(min=1e-3) / layer.weight.abs().amax(0).clamp(min=1e-4)).sqrt()
        weights = (layer.weight * smoothing)[..., None, None]
        level_scales = weights.abs().amax(1, keepdim=True).clamp(min=1e-8) / MAX_WEIGHT_LEVEL
        levels = (weights / level_scales).round()
        self.register_buffer("input_scales", 1 / smoothing)
        self.register_buffer("levels", levels.to(torch.int8))
        self.register_buffer("level_scales", level_scales)
        self.register_buffer("weight_sums", (levels * level_scales).sum((1, 2, 3)))
        self.register_buffer("bias", torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = inputs * self.input_scales
        minimums = tokens.amin(-1, keepdim=True)
        ranges = tokens.amax(-1, keepdim=True) - minimums + 1e-6
        unit_tokens = (tokens - minimums) * (1 / ranges)
        # OpenVINO's int8 convolution is twice as fast as its int8 matrix product on AMD's CPUs.
        feature_map = unit_tokens.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
        quantized = torch.fake_quantize_per_tensor_affine(
            feature_map, 1 / MAX_ACTIVATION_LEVEL, 0, 0, MAX_ACTIVATION_LEVEL
        )
        products = nn.functional.conv2d(quantized, self.levels.float() * self.level_scales)
        products = products.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
        return products * ranges + (minimums * self.weight_sums + self.bias)


@torch.no_grad()
def quantize_linear_layers(network: nn.Module, images: torch.Tensor) -> None:
    """Replace the linear layers in the blocks of `network` that are accurate in int8 on (n, h, w, 3) `images`."""
    replacements: dict[str, Int8Linear] = {}
    names = {layer: name for name, layer in network.named_modules()}

    def propose_replacement(layer: nn.Linear, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        tokens = inputs[0].flatten(0, -2)
        expected = outputs.flatten(0, -2)
        quantized = Int8Linear(layer, tokens.abs().mean(0))
        errors = (quantized(tokens) - expected).norm(dim=1) / (expected - expected.median(0).values).norm(dim=1)
        if errors.mean() <= MAX_RELATIVE_ERROR:
            replacements[names[layer]] = quantized

    hooks = [
        layer.register_forward_hook(propose_replacement)
        for layer, name in names.items()
        if isinstance(layer, nn.Linear) and BLOCK_NAME_PATTERN.search(name)
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    for name, replacement in replacements.items():
        network.set_submodule(name, replacement)
