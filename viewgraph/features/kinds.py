"""The kinds of features from which a view graph can be built, behind one interface.

To add a kind, add a row to FEATURE_KINDS, and allow its name in the setting features.kind.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from viewgraph.backbones.loading import BackboneLoader, BackboneRunner
from viewgraph.backbones.registry import DINOV2, VGG16, Backbone
from viewgraph.backbones.weights import FISHER_WEIGHTS
from viewgraph.core.settings import FeatureSettings
from viewgraph.core.tensors import Array, to_numpy
from viewgraph.core.vectors import compute_count_sketch, l2_normalize
from viewgraph.features.classic import compute_fisher_vector, compute_gist
from viewgraph.features.letterboxed import VggExtractor
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import letterbox_image
from viewgraph.images.homography import IMAGE_SIZE, warp_image


class FeatureExtractor(Protocol):
    @property
    def device(self) -> str:
        """The device and precision, such as "cpu int8"."""

    def extract_features(self, images: ImageBatch) -> np.ndarray:
        """Return (n, d) unit descriptors of `images`."""

    def extract_warped_features(self, squares: ImageBatch, aspect_ratios: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """Return (n, d) unit descriptors of `squares`, each under its row of (n, 2, 3, 3) `warps`.

        `squares` are letterboxed images, whose original widths divided by their heights are `aspect_ratios`.
        """


@dataclass(frozen=True)
class ClassicExtractor:
    """A `FeatureExtractor` with no network. It describes the whole letterboxed image, including its padding."""

    compute_descriptor: Callable[[np.ndarray], np.ndarray]  # from a (IMAGE_SIZE, IMAGE_SIZE, 3) image to (d,)
    device: str = "cpu"

    def extract_features(self, images: ImageBatch) -> np.ndarray:
        return self._compute_descriptors(letterbox_image(image, IMAGE_SIZE) for image in images.list_views())

    def extract_warped_features(self, squares: ImageBatch, aspect_ratios: np.ndarray, warps: np.ndarray) -> np.ndarray:
        return self._compute_descriptors(map(warp_image, squares.list_views(), warps, strict=True))

    def _compute_descriptors(self, squares: Iterable[np.ndarray]) -> np.ndarray:
        return l2_normalize(np.stack([self.compute_descriptor(square) for square in squares]))


@dataclass(frozen=True)
class PatchExtractor:
    """A `FeatureExtractor` for DINOv2's patch embedding of the whole letterboxed image, including its padding."""

    runner: BackboneRunner

    @property
    def device(self) -> str:
        return self.runner.description

    def extract_features(self, images: ImageBatch) -> np.ndarray:
        return compute_patch_embeddings(self.runner.run_letterboxed(images, (IMAGE_SIZE, IMAGE_SIZE)))

    def extract_warped_features(self, squares: ImageBatch, aspect_ratios: np.ndarray, warps: np.ndarray) -> np.ndarray:
        return compute_patch_embeddings(self.runner.run_warped(squares, warps, (IMAGE_SIZE, IMAGE_SIZE)))


def compute_patch_embeddings(tokens: Array) -> np.ndarray:
    """Return the (n, 4096) count sketch of DINOv2's (n, 257, 384) `tokens`, with the patches averaged 2 by 2."""
    patch_tokens = l2_normalize(tokens[:, 1:])
    return to_numpy(compute_count_sketch(patch_tokens.reshape(len(tokens), 8, 2, 8, 2, -1).mean((2, 4))))


def _create_vgg_extractor(settings: FeatureSettings, runner: BackboneRunner) -> FeatureExtractor:
    return VggExtractor(runner, settings.padding)


def _create_patch_extractor(settings: FeatureSettings, runner: BackboneRunner) -> FeatureExtractor:
    return PatchExtractor(runner)


def _create_classic_extractor(
    compute_descriptor: Callable[[np.ndarray], np.ndarray], settings: FeatureSettings
) -> FeatureExtractor:
    return ClassicExtractor(compute_descriptor)


@dataclass(frozen=True)
class FeatureKind:
    create_extractor: Callable[..., FeatureExtractor]  # takes the FeatureSettings, then a runner for each backbone
    backbones: tuple[Backbone, ...] = ()
    package_weights: tuple[str, ...] = ()  # keys of `weights.PACKAGE_FILES`


FEATURE_KINDS = {
    "vgg": FeatureKind(_create_vgg_extractor, backbones=(VGG16,)),
    "dinov2": FeatureKind(_create_patch_extractor, backbones=(DINOV2,)),
    "gist": FeatureKind(partial(_create_classic_extractor, compute_gist)),
    "fisher": FeatureKind(partial(_create_classic_extractor, compute_fisher_vector), package_weights=(FISHER_WEIGHTS,)),
}


def create_feature_extractor(settings: FeatureSettings, load_backbone: BackboneLoader) -> FeatureExtractor:
    kind = FEATURE_KINDS[settings.kind]
    runners = [load_backbone(backbone) for backbone in kind.backbones]
    return kind.create_extractor(settings, *runners)
