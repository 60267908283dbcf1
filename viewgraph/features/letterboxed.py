"""VGG16 descriptors of letterboxed images and of their warps.

Up to half of a wide image's letterbox is padding. With features.padding="trimmed", the rows and columns of pool5 that
cover only padding are not computed and count as zeros, which saves a third of the work on cars.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from viewgraph.backbones.loading import BackboneRunner
from viewgraph.core.tensors import Array, get_array_module, to_numpy
from viewgraph.core.vectors import SKETCH_DIMENSION_COUNT, compute_count_sketch
from viewgraph.images.batch import ImageBatch
from viewgraph.images.homography import IMAGE_SIZE, compute_outline

CELL_SIZE = 32  # the stride of pool5, in pixels
GRID_SIZE = IMAGE_SIZE // CELL_SIZE
CHANNEL_COUNT = 512
MAX_MARGIN_CELL_COUNT = 2
EDGE_TOLERANCE_PIXELS = 4  # up to this much of an image's edge is dropped to save a row or column of cells


@dataclass(frozen=True)
class VggExtractor:
    """A `FeatureExtractor` whose descriptors are the count sketch of pool5."""

    runner: BackboneRunner
    padding: str  # the setting features.padding

    @property
    def device(self) -> str:
        return self.runner.description

    def extract_features(self, images: ImageBatch) -> np.ndarray:
        def compute_feature_maps(indices: np.ndarray, left: int, top: int) -> Array:
            return self.runner.run_letterboxed(images.select_rows(indices), _get_crop_size(left, top))

        outlines = np.array([compute_outline(aspect_ratio) for aspect_ratio in images.aspect_ratios])
        return self._compute_descriptors(outlines, compute_feature_maps)

    def extract_warped_features(self, squares: ImageBatch, aspect_ratios: np.ndarray, warps: np.ndarray) -> np.ndarray:
        def compute_feature_maps(indices: np.ndarray, left: int, top: int) -> Array:
            translated_warps = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ warps[indices]
            return self.runner.run_warped(squares.select_rows(indices), translated_warps, _get_crop_size(left, top))

        outlines = np.array(list(map(compute_outline, aspect_ratios, warps, strict=True)))
        return self._compute_descriptors(outlines, compute_feature_maps)

    def _compute_descriptors(
        self, outlines: np.ndarray, compute_feature_maps: Callable[[np.ndarray, int, int], Array]
    ) -> np.ndarray:
        """Return (n, 4096) descriptors for images whose content lies inside the centered (n, 6, 2) `outlines`.

        `compute_feature_maps` takes the indices of some images, and the left and top margins in pixels to crop from
        them. The right and bottom margins are the same.
        """
        margins = np.clip((outlines.min(1) + EDGE_TOLERANCE_PIXELS) // CELL_SIZE, 0, MAX_MARGIN_CELL_COUNT).astype(int)
        if self.padding != "trimmed":
            margins = np.zeros_like(margins)
        descriptors = np.empty((len(outlines), SKETCH_DIMENSION_COUNT), np.float32)
        for left, top in np.unique(margins, axis=0).tolist():
            indices = np.flatnonzero((margins == (left, top)).all(1))
            cropped_maps = compute_feature_maps(indices, left * CELL_SIZE, top * CELL_SIZE)
            shape = len(indices), CHANNEL_COUNT, GRID_SIZE, GRID_SIZE
            maps = get_array_module(cropped_maps).zeros(shape, dtype=cropped_maps.dtype, device=cropped_maps.device)
            maps[..., top : GRID_SIZE - top, left : GRID_SIZE - left] = cropped_maps
            descriptors[indices] = to_numpy(compute_count_sketch(maps))
        return descriptors


def _get_crop_size(left_margin: int, top_margin: int) -> tuple[int, int]:
    return IMAGE_SIZE - 2 * left_margin, IMAGE_SIZE - 2 * top_margin
