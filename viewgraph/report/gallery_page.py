"""A gallery's report.html: the views, the point cloud and the warnings of each object."""

import cv2
import numpy as np

from viewgraph.images.decoding import encode_jpeg, resize_longer_side
from viewgraph.instances.enrollment import PLY_FILE_NAME
from viewgraph.instances.gallery import Gallery, get_object_directory
from viewgraph.instances.ply import CHANNEL_NAMES, COORDINATE_NAMES, decode_ply
from viewgraph.report.html import write_html
from viewgraph.report.video_text import format_enrollment_failures
from viewgraph.storage.paths import StoragePath, wrap_io_errors
from viewgraph.storage.versions import REPORT_FILE_NAME

MAX_OBJECT_COUNT = 200  # that get a section with thumbnails and a point cloud
THUMBNAIL_COUNT = 6  # per object
THUMBNAIL_SIZE = 200  # pixels on the longer side
MAX_POINT_COUNT = 5000  # per object


def write_gallery_page(gallery: Gallery, output_directory: StoragePath) -> None:
    """Write the report of `gallery` in `output_directory`. Objects with warnings are the first to get a section."""

    def has_no_warnings(object_id: int) -> bool:
        record = gallery.objects[object_id]
        return not (record["doubts"] or record["confused_with"])

    ids_by_priority = sorted(range(len(gallery.objects)), key=has_no_warnings)
    sections = []
    for object_id in sorted(ids_by_priority[:MAX_OBJECT_COUNT]):
        thumbnails = _render_thumbnails(gallery, object_id)
        cloud = encode_point_cloud(gallery, object_id)
        sections.append(gallery.objects[object_id] | {"thumbnails": thumbnails, "cloud": cloud})
    write_html(
        output_directory / REPORT_FILE_NAME,
        "gallery.html",
        "cloud.js",
        name=gallery.path.name,
        objects=gallery.objects,
        sections=sections,
        failures=format_enrollment_failures(gallery),
    )


def encode_point_cloud(gallery: Gallery, object_id: int) -> bytes:
    """Return an object's points for cloud.js, six bytes each: x, y and z as 128 + 64 times their value, then RGB."""
    ply_path = get_object_directory(gallery.path, gallery.objects[object_id]["key"]) / PLY_FILE_NAME
    with wrap_io_errors(f"read the gallery {gallery.path}"):
        points = decode_ply(ply_path.read_bytes())
    points = points[:: 1 + len(points) // MAX_POINT_COUNT]
    columns = [128 + 64 * points[name] for name in COORDINATE_NAMES] + [points[name] for name in CHANNEL_NAMES]
    return np.stack(columns, 1).clip(0, 255).astype(np.uint8).tobytes()


def _render_thumbnails(gallery: Gallery, object_id: int) -> list[bytes]:
    """Return JPEG files of evenly spaced views of the object, with the background dimmed."""
    images = gallery.reference_images
    start, stop = gallery.view_offsets[object_id : object_id + 2]
    thumbnails = []
    for view_id in np.unique(np.linspace(start, stop, THUMBNAIL_COUNT, endpoint=False, dtype=int)):
        image = resize_longer_side(images.decode_image(view_id), THUMBNAIL_SIZE)
        foreground_mask = cv2.resize(images.masks[view_id].astype(np.float32), image.shape[1::-1])[..., None]
        thumbnails.append(encode_jpeg((image * (0.3 + 0.7 * foreground_mask)).astype(np.uint8)))
    return thumbnails
