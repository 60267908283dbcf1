"""The page of `recognize --report`: each clip's result, with the keypoint matches that support it."""

import cv2
import numpy as np

from viewgraph.images.decoding import encode_jpeg, resize_image
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.results import Recognition
from viewgraph.report.gallery_page import encode_point_cloud
from viewgraph.report.html import write_html
from viewgraph.report.video_text import format_sightings
from viewgraph.storage.paths import StoragePath

MAX_REPORTED_CLIP_COUNT = 200
IMAGE_HEIGHT = 300  # pixels
MAX_LINE_COUNT = 40
ACCEPTED_COLOR = (40, 230, 110)  # RGB
REJECTED_COLOR = (255, 150, 40)


def write_clips_page(
    page_path: StoragePath, gallery: Gallery, method: str, results: list[Recognition], clip_count: int
) -> None:
    """Write a page with `results`, which are the first of `clip_count` clips that `method` recognized."""
    object_names = sorted({result.object for result in results if result.object})
    write_html(
        page_path,
        "clips.html",
        "cloud.js",
        name=gallery.path.name,
        method=method,
        clip_count=clip_count,
        rows=[(result, _draw_correspondences(gallery, result)) for result in results],
        clouds={name: encode_point_cloud(gallery, gallery.names.index(name)) for name in object_names},
        format_sightings=format_sightings,
    )


def _draw_correspondences(gallery: Gallery, result: Recognition) -> bytes | None:
    """Return a JPEG file of the best frame beside its enrolled view, with a line for each match, if there is one."""
    correspondences = result.correspondences
    if not correspondences:
        return None
    frame_image, frame_scale = _resize_to_height(correspondences.frame.image)
    view_image, view_scale = _resize_to_height(gallery.reference_images.decode_image(correspondences.view_id))
    stride = 1 + len(correspondences.frame_points) // MAX_LINE_COUNT
    frame_points = correspondences.frame_points[::stride] * frame_scale
    view_points = correspondences.view_points[::stride] * view_scale + (frame_image.shape[1], 0)
    lines = np.stack([frame_points, view_points], 1).round().astype(np.int32)
    color = ACCEPTED_COLOR if result.object else REJECTED_COLOR
    canvas = np.hstack([frame_image, view_image])
    overlay = cv2.polylines(canvas.copy(), list(lines), False, color, 1, cv2.LINE_AA)
    canvas = cv2.addWeighted(canvas, 0.5, overlay, 0.5, 0)
    for endpoint in lines.reshape(-1, 2).tolist():
        cv2.circle(canvas, endpoint, 2, color, -1, cv2.LINE_AA)
    return encode_jpeg(canvas)


def _resize_to_height(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `image` resized to IMAGE_HEIGHT, and the scale factor."""
    scale = IMAGE_HEIGHT / len(image)
    return resize_image(image, round(image.shape[1] * scale), IMAGE_HEIGHT), scale
