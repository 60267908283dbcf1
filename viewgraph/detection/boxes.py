"""Bounding boxes. A box is (left, top, right, bottom) in fractions of the image's width and height."""

import numpy as np

from viewgraph.core.tensors import Array, compute_sigmoid, convert_like, to_numpy
from viewgraph.images.batch import ImageBatch

FULL_IMAGE_BOX = np.array([0.0, 0.0, 1.0, 1.0])
CROP_MARGIN_FRACTION = 0.05
MIN_FRACTION_OF_BEST_SCORE = 0.4  # for a larger box to be preferred to the one with the best score
MIN_DETECTION_SCORE = 0.01


def compute_box_area(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) `boxes`, as fractions of the image."""
    return np.prod(boxes[..., 2:] - boxes[..., :2], -1)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (...) intersections over unions of two (..., 4) arrays of boxes."""
    intersection_sizes = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersections = np.prod(intersection_sizes.clip(0), -1)
    return intersections / (compute_box_area(first) + compute_box_area(second) - intersections)


def crop_to_boxes(images: ImageBatch, boxes: np.ndarray) -> ImageBatch:
    """Return the regions of `images` that cover (n, 4) `boxes` and a margin, each at least 2 x 2 pixels."""
    sizes = images.sizes
    margins = CROP_MARGIN_FRACTION * (boxes[:, 2:] - boxes[:, :2])
    starts = np.clip((boxes[:, :2] - margins) * sizes, 0, sizes - 2).astype(int)
    ends = np.clip(np.ceil((boxes[:, 2:] + margins) * sizes).astype(int), starts + 2, sizes)
    return images.crop_to_windows(np.hstack([starts, ends]))


def crop_to_box(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the view of one `image` that `crop_to_boxes` selects."""
    return crop_to_boxes(ImageBatch.from_images([image]), box[None]).list_views()[0]


def select_boxes(detections: Array, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's largest confident box for the (512,) text `query`, and its score.

    With no such box, it is the whole image. `detections` is OWL-ViT's (n, box_count, 4 + 513) output: each box's
    centre and size, then the weights and the bias of its logit.
    """
    logits = to_numpy(detections[..., 4:-1] @ convert_like(query.astype(float), detections) + detections[..., -1])
    scores = compute_sigmoid(logits.astype(float))
    centers, sizes = np.split(to_numpy(detections[..., :4]).astype(float), 2, -1)
    boxes = np.concatenate([centers - sizes / 2, centers + sizes / 2], -1).clip(0, 1)
    best_scores = scores.max(1, keepdims=True)
    is_confident = scores >= MIN_FRACTION_OF_BEST_SCORE * best_scores
    selected = np.arange(len(boxes)), np.argmax(compute_box_area(boxes) * is_confident, 1)
    return np.where(best_scores >= MIN_DETECTION_SCORE, boxes[selected], FULL_IMAGE_BOX), scores[selected]


def sample_close_ups(crops: ImageBatch, digests: np.ndarray) -> ImageBatch:
    """Return a 4:3 region of each object's crop, seeded by its digest, which simulates a close-up of a part."""
    windows = []
    for (width, height), digest in zip(crops.sizes.tolist(), digests.tolist(), strict=True):
        rng = np.random.default_rng(abs(digest))
        region_size = rng.uniform(0.3, 0.55) * np.sqrt(height * width)
        region_height = max(1, min(height, int(region_size * 0.87)))
        region_width = max(1, min(width, int(region_size * 1.15)))
        top = rng.integers(height - region_height + 1)
        left = rng.integers(width - region_width + 1)
        windows.append((left, top, left + region_width, top + region_height))
    return crops.crop_to_windows(np.array(windows))
