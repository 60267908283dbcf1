"""Anchors: images whose azimuths the user supplied."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field


@dataclass(frozen=True)
class Anchors:
    FILE_NAME: ClassVar[str] = "anchors.safetensors"

    ids: np.ndarray = tensor_field("ids")  # (a,) image ids, sorted
    azimuths: np.ndarray = tensor_field("azimuths")  # (a,) degrees

    @classmethod
    def from_mapping(cls, azimuths_by_id: dict[int, float]) -> Anchors:
        image_ids = sorted(azimuths_by_id)
        azimuths = [azimuths_by_id[image_id] for image_id in image_ids]
        return cls(np.array(image_ids, np.int64), np.array(azimuths, float))

    @property
    def azimuths_by_id(self) -> dict[int, float]:
        return dict(zip(self.ids.tolist(), self.azimuths.tolist(), strict=True))
