"""Load an image file's bytes as a Pillow image, leaving the host's Pillow pixel limit and warning filters unchanged."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from viewgraph.core.host_state import override_attributes

MAX_PIXEL_COUNT = 250_000_000
# An explicit list, because Pillow would otherwise run an external program on PostScript.
IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM"]
# A marker that cannot occur within or between a JPEG's scans. In a file without EOI, it is part of the trailing data.
END_OF_SCANS_PATTERN = re.compile(rb"\xff[^\x00\xc4\xd0-\xd7\xda\xdd\xff]")

pillow_heif.register_heif_opener()
_warning_filters_lock = threading.RLock()


@contextmanager
def _ignore_warnings() -> Iterator[None]:
    """Suppress Pillow's warnings about metadata. Without the lock, two threads would restore each other's filters."""
    with _warning_filters_lock, warnings.catch_warnings(action="ignore"):
        yield


def is_image(stream: BinaryIO) -> bool:
    """Return whether Pillow identifies `stream` as one of IMAGE_FORMATS, from its header alone."""
    try:
        with _ignore_warnings():
            Image.open(stream, formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        return False
    except ValueError, Image.DecompressionBombError:  # the format is known; decoding reports the error as a `reason`
        pass
    return True


def load_image(content: bytes, draft_size: tuple[int, int], strict: bool = False) -> tuple[Image.Image, int]:
    """Return the image in `content` and its original pixel count.

    A codec that can downscale while decoding does so, to no less than `draft_size`: its shorter and longer sides.
    Unless `strict`, a file that Pillow rejects is accepted if FFmpeg decodes all of its pixels without an error.
    """
    try:
        return _load_within_limit(content, draft_size)
    except MemoryError, Image.DecompressionBombError:
        raise
    except Exception as error:  # Pillow's decoders raise many unrelated types on damaged files.
        if "out of memory" in str(error):
            raise MemoryError(str(error)) from error
        if imagecodecs.jpegxl_check(content):
            image: Image.Image | None = _load_jpeg_xl(content)
        else:
            image = None if strict else _load_with_ffmpeg(content)
        if image is None:
            raise
    return image, image.width * image.height


def _load_within_limit(content: bytes, draft_size: tuple[int, int]) -> tuple[Image.Image, int]:
    try:
        return _load_with_pillow(content, draft_size)
    except Image.DecompressionBombError:  # Pillow's limit is global, and may be below MAX_PIXEL_COUNT
        with override_attributes(Image, MAX_IMAGE_PIXELS=MAX_PIXEL_COUNT):
            return _load_with_pillow(content, draft_size)


def _load_with_pillow(content: bytes, draft_size: tuple[int, int]) -> tuple[Image.Image, int]:
    with _ignore_warnings():
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        pixel_count = image.width * image.height
        if pixel_count > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        image.draft("RGB", draft_size[::-1] if image.width > image.height else draft_size)
        if image.format == "TIFF":  # its loader also warns: it reads metadata and checks the pixel limit again
            image.load()
    image.load()
    return image, pixel_count


def _load_jpeg_xl(content: bytes) -> Image.Image:
    buffer = np.empty(3 * MAX_PIXEL_COUNT, np.uint8)  # limits the decoded size; only pages that are written use memory
    try:
        samples = imagecodecs.jpegxl_decode(content, index=0, out=buffer.data)  # type: ignore[arg-type]
    except ValueError:
        raise Image.DecompressionBombError from None
    return Image.fromarray(scale_to_uint8(samples))


def _load_with_ffmpeg(content: bytes) -> Image.Image | None:
    """Decode a JPEG that lacks its EOI marker, or a JPEG or PNG with invalid metadata. Return None on failure."""
    import av  # slow to import, and only damaged files need it

    stream = io.BytesIO(_remove_jpeg_trailer(content))
    options = {"format_whitelist": "jpeg_pipe,png_pipe", "protocol_whitelist": "none"}
    try:
        with av.open(stream, container_options=options) as container:
            codec = container.streams.video[0].cctx
            codec.options = {"err_detect": "explode+bitstream+buffer", "max_pixels": str(MAX_PIXEL_COUNT)}
            frame = next(container.decode(video=0))
            return Image.fromarray(apply_display_matrix(frame.to_ndarray(format="rgba"), frame))
    except MemoryError:
        raise
    except av.FFmpegError, IndexError, StopIteration:
        return None


def _remove_jpeg_trailer(content: bytes) -> bytes:
    """Return `content` up to the end of its scans if it is a JPEG, and unchanged otherwise."""
    with suppress(Exception), _ignore_warnings():
        stream = io.BytesIO(content)
        Image.open(stream, formats=["JPEG"])  # leaves `stream` at the first scan
        if end_marker := END_OF_SCANS_PATTERN.search(content, stream.tell()):
            return content[: end_marker.start()]
    return content


def apply_exif_orientation(image: Image.Image) -> None:
    """Rotate and mirror `image` in place as its EXIF orientation specifies."""
    with _ignore_warnings():
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:
            # Pillow transposes first and then serializes the other tags, which fails if one has the wrong type.
            if isinstance(error, MemoryError):
                raise


def apply_display_matrix(image: np.ndarray, frame: Any) -> np.ndarray:
    """Return `image`, the (height, width, ...) array of the PyAV `frame`, rotated and mirrored for display."""
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return image
    # FFmpeg's matrix maps the pixel (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(display_matrix, np.int32)[:5]
    if abs(b) > abs(a):
        image = image.swapaxes(0, 1)
        x_scale, y_scale = c, b
    else:
        x_scale, y_scale = a, d
    return np.ascontiguousarray(image[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1])


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` of any dtype to uint8.

    Integers are scaled by the bit depth that they use, such as 12 bits of 16, and floats from [0, 1]. Negative samples,
    and floats whose maximum is outside (0.5, 1], are scaled by their own range.
    """
    if samples.dtype == np.uint8:
        return samples
    is_float = samples.dtype.kind == "f"
    samples = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    minimum = min(float(samples.min()), 0)
    maximum = float(samples.max())
    if minimum < 0 or (is_float and not 0.5 < maximum <= 1):
        full_range = maximum - minimum
    else:
        full_range = 1 if is_float else 2 ** int(maximum).bit_length() - 1
    return np.round((samples - minimum) * (255 / (full_range or 1))).astype(np.uint8)
