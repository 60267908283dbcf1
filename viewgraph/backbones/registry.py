"""The registry of pretrained backbones.

To add a backbone, add one `register_backbone` call. `viewgraph fetch`, the weights' digest in cache keys and manifests,
the conversion for OpenVINO, both runners and the distribution to executors all follow from that entry. A timm model
needs only a name, a checkpoint and an image size.

Entries are pickled to executors, which may have no torch, so this module must not import it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from viewgraph.backbones.builders import (
    BodyBuilder,
    build_layout_trunk,
    build_owlvit_body,
    build_siglip_body,
    build_timm_body,
    build_vgg16_body,
)
from viewgraph.backbones.checkpoints import Checkpoint


class Normalization(NamedTuple):
    """The input's mean and standard deviation in each RGB channel, for values from 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class Backbone:
    name: str
    checkpoint: Checkpoint
    image_size: int  # the width and height of the input, in pixels
    build_body: BodyBuilder = build_timm_body  # a module-level function, so that the entry can be pickled
    normalization: Normalization | None = None  # None selects the `pretrained_cfg` of a timm model
    # Whether the int8 ranges of activations are fixed on calibration images. Fixed ranges clip a transformer's
    # outliers, so by default the ranges are computed at run time.
    is_calibrated: bool = False
    unused_prefixes: tuple[str, ...] = ()  # tensors with these prefixes are not distributed to executors

    @property
    def file_stem(self) -> str:
        """The name of the converted files, without a suffix."""
        return f"{self.name}-{self.image_size}"


BACKBONES: list[Backbone] = []


def register_backbone(backbone: Backbone) -> Backbone:
    """Add `backbone` to BACKBONES, and return it."""
    repository = backbone.checkpoint.repository
    for registered in BACKBONES:
        # An executor receives the files of all backbones in one directory.
        if registered.file_stem == backbone.file_stem:
            raise ValueError(
                f"A backbone with name={backbone.name!r} and image_size={backbone.image_size} is already registered."
            )
        # Manifests and weights directories identify a checkpoint by its repository alone.
        if registered.checkpoint.repository == repository and registered.checkpoint != backbone.checkpoint:
            raise ValueError(f"repository={repository!r} is already registered with another revision or checksums.")
    BACKBONES.append(backbone)
    return backbone


def get_checkpoints() -> dict[str, Checkpoint]:
    """Return the checkpoints of all registered backbones, by repository."""
    return {backbone.checkpoint.repository: backbone.checkpoint for backbone in BACKBONES}


IMAGENET_NORMALIZATION = Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

# Output: pool5, (n, 512, 7, 7).
VGG16 = register_backbone(
    Backbone(
        name="vgg16",
        checkpoint=Checkpoint(
            repository="timm/vgg16.tv_in1k",
            revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
            checksums={"model.safetensors": "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"},
        ),
        image_size=224,
        build_body=build_vgg16_body,
        normalization=IMAGENET_NORMALIZATION,
        is_calibrated=True,
        unused_prefixes=("pre_logits", "head"),
    )
)
# Output: the class token and then the patch tokens, (n, 1 + (image_size / 14)², 384).
DINOV2 = register_backbone(
    Backbone(
        name="dinov2",
        checkpoint=Checkpoint(
            repository="timm/vit_small_patch14_dinov2.lvd142m",
            revision="4610ca143709d58a633b6397a74412c2c3842454",
            checksums={"model.safetensors": "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"},
        ),
        image_size=224,
    )
)
COARSE_DINOV2 = register_backbone(replace(DINOV2, image_size=168))
# Output: image embeddings, (n, 768).
SIGLIP = register_backbone(
    Backbone(
        name="siglip",
        checkpoint=Checkpoint(
            repository="google/siglip-base-patch16-224",
            revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
            checksums={
                "model.safetensors": "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
                "config.json": "cd85b3d28829722820bcb89a2cfbb4160e55fd359249a3044da724166a8d9688",
                "tokenizer_config.json": "d6423dae508cc3a129d22ea443841c111832a1a73125b8f25ea8736951698bcb",
                "spiece.model": "1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
            },
        ),
        image_size=224,
        build_body=build_siglip_body,
        normalization=Normalization(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
        unused_prefixes=("text_model", "logit"),
    )
)
# Output: boxes and their class vectors, (n, box_count, 4 + 513).
OWLVIT = register_backbone(
    Backbone(
        name="owlvit",
        checkpoint=Checkpoint(
            repository="google/owlvit-base-patch32",
            revision="cbc355fb364588351c5d51c7f74465e8e7ec6f72",
            checksums={
                "model.safetensors": "4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b",
                "config.json": "b5934e0d2933194b8a85f93674e577feaa1a1ba2dc1d143b2d5e5305ff7a9d7c",
                "tokenizer_config.json": "da35aceebeda2adf44094a5867940b09379323b9390fa9197b57044e106bfb6e",
                "vocab.json": "e089ad92ba36837a0d31433e555c8f45fe601ab5c221d4f607ded32d9f7a4349",
                "merges.txt": "9fd691f7c8039210e0fced15865466c65820d09b63988b0174bfe25de299051a",
            },
        ),
        image_size=448,
        build_body=build_owlvit_body,
        normalization=Normalization(mean=(0.4815, 0.4578, 0.4082), std=(0.2686, 0.2613, 0.2758)),
        unused_prefixes=("owlvit.text",),
    )
)
# Output: (n, 224 × 5 × 5 + 960), a spatial layout and then a pooled embedding.
STUDENT_TRUNK = register_backbone(
    Backbone(
        name="mobilenetv4",
        checkpoint=Checkpoint(
            repository="timm/mobilenetv4_conv_small.e2400_r224_in1k",
            revision="331fb803779522b685cf942e15f914fb6741c1eb",
            checksums={"model.safetensors": "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4"},
        ),
        image_size=160,
        build_body=build_layout_trunk,
        normalization=IMAGENET_NORMALIZATION,
    )
)

AZIMUTH_BACKBONES = [DINOV2, COARSE_DINOV2, SIGLIP, OWLVIT]
