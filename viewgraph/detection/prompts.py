"""The text prompts for a category, and zero-shot scores of images against them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from viewgraph.core.vectors import l2_normalize
from viewgraph.detection.categories import COMMON_CATEGORIES, find_hyponyms
from viewgraph.detection.text_embeddings import OWLVIT_TEXT_ENCODER, SIGLIP_TEXT_ENCODER

LOGIT_SCALE = 117.3  # SigLIP's learned value
OBJECT_TEMPLATE = "a photo of a {}."
# Stored detectors have a row for each template, in this order.
CATEGORY_TEMPLATES = [
    OBJECT_TEMPLATE,
    "a close-up of a part of a {}.",
    "a detail of a {}.",
    "the interior of a {}.",
    "a photo of a {} seen from the front.",
    "front view of a {}, facing the camera.",
    "a photo of a {} seen from behind.",
    "rear view of a {}, facing away from the camera.",
]
OBJECT_ROW = 0
PART_ROWS = slice(1, 3)
INTERIOR_ROW = 3
FRONT_ROWS = slice(4, 6)
REAR_ROWS = slice(6, 8)


@dataclass(frozen=True)
class ZeroShotScores:
    """SigLIP's scores, each of shape (n,). A margin is a prompt's logit minus the category's logit."""

    negative_margin: np.ndarray  # of the best negative prompt
    negative_category: np.ndarray  # that prompt's category
    part_margin: np.ndarray
    interior_margin: np.ndarray
    front_rear_logit: np.ndarray  # the mean logit of the front prompts minus that of the rear prompts


@dataclass(frozen=True)
class PromptEmbeddings:
    detection_query: np.ndarray  # (512,) for OWL-ViT
    category_prompts: np.ndarray  # (len(CATEGORY_TEMPLATES), 768)
    negative_prompts: np.ndarray  # (len(COMMON_CATEGORIES), 768)
    logit_bias: np.ndarray  # (len(COMMON_CATEGORIES),) subtracted from each negative logit; infinite for a hyponym

    @classmethod
    def from_category(cls, category: str, weights_directory: Path | None) -> PromptEmbeddings:
        hyponyms = find_hyponyms(category)
        query_texts = [OBJECT_TEMPLATE.format(noun) for noun in (category, *hyponyms)]
        category_texts = [template.format(category) for template in CATEGORY_TEMPLATES]
        return cls(
            detection_query=l2_normalize(OWLVIT_TEXT_ENCODER.embed_texts(query_texts, weights_directory).mean(0)),
            category_prompts=SIGLIP_TEXT_ENCODER.embed_texts(category_texts, weights_directory),
            negative_prompts=embed_negative_prompts(weights_directory),
            logit_bias=np.where(np.isin(COMMON_CATEGORIES, hyponyms), np.inf, 0),
        )

    def fit_logit_bias(self, image_embeddings: np.ndarray) -> PromptEmbeddings:
        """Return a copy whose `logit_bias` cancels each positive median margin on (n, 768) `image_embeddings`.

        A negative prompt that outscores the category on most of a collection, as "car" does "vehicle", is a synonym.
        """
        scaled_embeddings = LOGIT_SCALE * l2_normalize(image_embeddings)
        object_logits = scaled_embeddings @ self.category_prompts[OBJECT_ROW]
        negative_logits = scaled_embeddings @ self.negative_prompts.T
        margins = negative_logits - self._compute_category_logit(object_logits, negative_logits)[:, None]
        return replace(self, logit_bias=np.maximum(np.median(margins, 0), self.logit_bias))

    def compute_scores(self, image_embeddings: np.ndarray) -> ZeroShotScores:
        """Score (n, 768) SigLIP `image_embeddings`."""
        scaled_embeddings = LOGIT_SCALE * l2_normalize(image_embeddings.astype(float))
        logits = scaled_embeddings @ self.category_prompts.T
        negative_logits = scaled_embeddings @ self.negative_prompts.T
        category_logits = self._compute_category_logit(logits[:, OBJECT_ROW], negative_logits)
        biased_logits = negative_logits - self.logit_bias
        return ZeroShotScores(
            negative_margin=biased_logits.max(1) - category_logits,
            negative_category=np.array(COMMON_CATEGORIES, object)[biased_logits.argmax(1)],
            part_margin=logits[:, PART_ROWS].max(1) - category_logits,
            interior_margin=logits[:, INTERIOR_ROW] - category_logits,
            front_rear_logit=logits[:, FRONT_ROWS].mean(1) - logits[:, REAR_ROWS].mean(1),
        )

    def _compute_category_logit(self, object_logits: np.ndarray, negative_logits: np.ndarray) -> np.ndarray:
        """Return the maximum of (...) `object_logits` and the hyponyms' entries in (..., k) `negative_logits`."""
        hyponym_logits = negative_logits[..., np.isinf(self.logit_bias)]
        return np.maximum(object_logits, hyponym_logits.max(-1, initial=-np.inf))


def embed_negative_prompts(weights_directory: Path | None) -> np.ndarray:
    """Return SigLIP's (len(COMMON_CATEGORIES), 768) text embeddings."""
    texts = [OBJECT_TEMPLATE.format(category) for category in COMMON_CATEGORIES]
    return SIGLIP_TEXT_ENCODER.embed_texts(texts, weights_directory)
