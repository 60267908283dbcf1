"""A batch of images of different sizes, which is selected from, cropped and mirrored without copying any pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ImageBatch:
    """Regions of decoded images. A runner resamples them on its own device."""

    sources: Sequence[np.ndarray]  # (height, width, 3) uint8 RGB
    source_indices: np.ndarray  # (n,)
    windows: np.ndarray  # (n, 4) left, top, right and bottom, in pixels of the source
    is_mirrored: bool = False
    # The runners' copies of `sources` on a device, or of resized regions. Every derived batch shares it.
    cache: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray]) -> ImageBatch:
        windows = np.array([(0, 0, image.shape[1], image.shape[0]) for image in images], int).reshape(-1, 4)
        return cls(images, np.arange(len(images)), windows)

    def __len__(self) -> int:
        return len(self.source_indices)

    @property
    def sizes(self) -> np.ndarray:
        """The (n, 2) widths and heights."""
        return self.windows[:, 2:] - self.windows[:, :2]

    @property
    def aspect_ratios(self) -> np.ndarray:
        """The (n,) widths divided by the heights."""
        return self.sizes[:, 0] / self.sizes[:, 1]

    def select_rows(self, rows: np.ndarray | slice) -> ImageBatch:
        return replace(self, source_indices=self.source_indices[rows], windows=self.windows[rows])

    def crop_to_windows(self, windows: np.ndarray) -> ImageBatch:
        """Return the (n, 4) `windows` of these regions, which are in pixels of each region before any mirroring."""
        return replace(self, windows=windows + np.tile(self.windows[:, :2], 2))

    def mirror_images(self) -> ImageBatch:
        return replace(self, is_mirrored=not self.is_mirrored)

    def list_views(self) -> list[np.ndarray]:
        """Return each region as a view of its source."""
        column_step = -1 if self.is_mirrored else 1
        return [
            self.sources[index][top:bottom, left:right][:, ::column_step]
            for index, (left, top, right, bottom) in zip(self.source_indices, self.windows.tolist(), strict=True)
        ]
