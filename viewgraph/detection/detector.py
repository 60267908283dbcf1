"""The stored parameters with which the teacher finds and screens objects."""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.detection.box_regressor import PatchBoxRegressor
from viewgraph.detection.outlier_filter import OutlierFilter
from viewgraph.detection.prompts import PromptEmbeddings


@dataclass(frozen=True)
class ObjectDetector:
    """Everything that calibration fits. The fields are flat, as the file is; the properties group them by component."""

    FILE_NAME: ClassVar[str] = "finder.safetensors"

    # The fields of PatchBoxRegressor.
    foreground_weights: np.ndarray = tensor_field("inside")
    foreground_subspace: np.ndarray = tensor_field("usual")
    min_foreground_score: np.ndarray = tensor_field("min_evidence")
    # The fields of PromptEmbeddings.
    detection_query: np.ndarray = tensor_field("detector")
    category_prompts: np.ndarray = tensor_field("own")
    negative_prompts: np.ndarray = tensor_field("rivals")
    logit_bias: np.ndarray = tensor_field("handicaps")
    # The arrays of OutlierFilter.
    close_up_weights: np.ndarray = tensor_field("closeness")
    reference_embeddings: np.ndarray = tensor_field("exemplars")
    min_knn_similarity: np.ndarray = tensor_field("familiar")

    filters_outliers: np.ndarray = tensor_field("screens")  # () whether any image is excluded as off topic
    calibration_digests: np.ndarray = tensor_field("surveyed")  # (s,) sorted digests of the calibration images
    calibration_boxes: np.ndarray = tensor_field("surveyed_boxes")  # (s, 5) OWL-ViT's box and score for each
    front_rear_logits: np.ndarray = tensor_field("frontness")  # (s,) for the consistency checks

    @classmethod
    def from_prompts(cls, prompts: PromptEmbeddings) -> ObjectDetector:
        """Return a detector with no calibration, for which OWL-ViT and SigLIP run on every image."""
        empty_arrays = {field.name: np.zeros(0) for field in fields(cls)}
        return cls(**empty_arrays | vars(prompts) | {"filters_outliers": np.array(True)})

    @property
    def is_calibrated(self) -> bool:
        return len(self.calibration_digests) > 0

    @property
    def prompts(self) -> PromptEmbeddings:
        return PromptEmbeddings(self.detection_query, self.category_prompts, self.negative_prompts, self.logit_bias)

    @property
    def box_regressor(self) -> PatchBoxRegressor:
        return PatchBoxRegressor(self.foreground_weights, self.foreground_subspace, self.min_foreground_score)

    @property
    def outlier_filter(self) -> OutlierFilter:
        return OutlierFilter(self.close_up_weights, self.reference_embeddings, self.min_knn_similarity)

    def find_front_rear_logits(self, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the calibration images among `digests`, and their `front_rear_logits`."""
        rows = np.flatnonzero(np.isin(digests, self.calibration_digests))
        return rows, self.front_rear_logits[np.searchsorted(self.calibration_digests, digests[rows])]

    def get_calibration_boxes(self, digests: np.ndarray) -> np.ndarray:
        """Return the rows of `calibration_boxes` for `digests`, which must be among `calibration_digests`."""
        return self.calibration_boxes[np.searchsorted(self.calibration_digests, digests)]
