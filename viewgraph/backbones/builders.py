"""Functions that build a backbone's body: a torch module from normalized (n, 3, height, width) images to features.

Each takes the checkpoint's repository, the path of its weights and the input size in pixels. Each imports torch only
when called, because registry entries refer to these functions and an executor for CPUs has no torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

type BodyBuilder = Callable[[str, Path, int], nn.Module]


def build_timm_body(repository: str, weights_path: Path, image_size: int) -> nn.Module:
    """Build the timm model of `repository` ("timm/ARCHITECTURE.TAG") without pooling or classifier.

    A vision transformer returns (n, token_count, channel_count) tokens, and a convolutional network returns
    (n, channel_count, rows, columns) feature maps.
    """
    import timm

    model_name = repository.removeprefix("timm/")
    has_fixed_input_size = timm.get_pretrained_cfg_value(model_name, "fixed_input_size")
    return timm.create_model(
        model_name,
        pretrained=True,
        pretrained_cfg_overlay={"file": str(weights_path), "custom_load": False},  # custom loaders read .npz files
        img_size=image_size if has_fixed_input_size else None,
        global_pool="",
        num_classes=0,
    )


def build_vgg16_body(repository: str, weights_path: Path, image_size: int) -> nn.Module:
    """Build VGG16 up to pool5. The dense layers after it discard the viewpoint."""
    import torch
    import torchvision
    from safetensors import safe_open

    with torch.device("meta"):
        body = torchvision.models.vgg16().features
    with safe_open(weights_path, "pt") as weights_file:
        state_dict = {name: weights_file.get_tensor(f"features.{name}") for name in body.state_dict()}
    body.load_state_dict(state_dict, assign=True)
    return body


def build_layout_trunk(repository: str, weights_path: Path, image_size: int) -> nn.Module:
    from viewgraph.backbones.layout_trunk import LayoutTrunk

    return LayoutTrunk(build_timm_body(repository, weights_path, image_size))


def build_siglip_body(repository: str, weights_path: Path, image_size: int) -> nn.Module:
    from viewgraph.backbones.transformers_models import SiglipImageEncoder

    return SiglipImageEncoder(weights_path)


def build_owlvit_body(repository: str, weights_path: Path, image_size: int) -> nn.Module:
    from viewgraph.backbones.transformers_models import OwlVitDetector

    return OwlVitDetector(weights_path)
