"""Conversion of a backbone for OpenVINO, with quantization to int8."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from viewgraph.backbones.calibration_images import load_calibration_images
from viewgraph.backbones.networks import load_network
from viewgraph.backbones.openvino_runner import openvino
from viewgraph.backbones.quantization import quantize_linear_layers
from viewgraph.backbones.registry import Backbone

SMOOTHING_IMAGE_STRIDE = 9  # four calibration images have enough tokens for the statistics of each channel


def convert_backbone(backbone: Backbone, source_path: Path, torch_weights_path: Path, graph_path: Path) -> None:
    """Write the used tensors of `source_path` to `torch_weights_path`, and the int8 graph to `graph_path`.

    OpenVINO writes the graph's weights beside `graph_path`, with the suffix .bin.
    """
    used_tensors = {
        name: tensor for name, tensor in load_file(source_path).items() if not name.startswith(backbone.unused_prefixes)
    }
    save_file(used_tensors, torch_weights_path)
    network = load_network(backbone, torch_weights_path)
    images = load_calibration_images(backbone.image_size)
    if not backbone.is_calibrated:
        quantize_linear_layers(network, torch.tensor(np.stack(images[::SMOOTHING_IMAGE_STRIDE])))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model = openvino.convert_model(torch.export.export(network, (torch.tensor(images[0][None]),)))
        if backbone.is_calibrated:
            with contextlib.redirect_stdout(io.StringIO()):  # NNCF prints progress bars
                model = _quantize_with_fixed_ranges(model, images)
    openvino.save_model(model, graph_path, compress_to_fp16=False)


def _quantize_with_fixed_ranges(model: openvino.Model, images: list[np.ndarray]) -> openvino.Model:
    # NNCF must be imported after openvino_runner, which disables its telemetry.
    import nncf
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    nncf.set_log_level(logging.ERROR)
    options = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE,  # 7-bit weights: CPUs without VNNI saturate on 8 bits
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
        disable_bias_correction=True,
    )
    batches = [image[None] for image in images]
    return nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), advanced_parameters=options)
