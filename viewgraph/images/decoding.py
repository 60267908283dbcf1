"""Decode image files to upright RGB arrays, resize and pad those arrays, and encode them as JPEG."""

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from viewgraph.images.codecs import MAX_PIXEL_COUNT, apply_exif_orientation, load_image, scale_to_uint8

MAX_FILE_BYTES = 256 * 2**20
REASON_TOO_LARGE = f"over {MAX_FILE_BYTES // 2**20} MB"
# Each step after loading copies the image, so one with over four times this many pixels is subsampled first.
SUBSAMPLING_PIXEL_COUNT = 8_000_000
MIN_IMAGE_SIZE = 16
WORKING_IMAGE_SIZE = 640
# The least shorter and longer sides to which a JPEG is downscaled while it is decoded.
DEFAULT_DRAFT_SIZE = WORKING_IMAGE_SIZE, WORKING_IMAGE_SIZE
PHOTO_DRAFT_SIZE = 224, 500  # half of a 1024-pixel photo, or an eighth of one with 12 megapixels
MIN_WHITE_LEVEL = 252  # the mean grey level of white padding, after JPEG compression
MIN_CONTRAST = 16  # grey levels; a transparent image with less contrast on white is composited on black


class UnreadableImageError(Exception):
    """An image cannot be used. The message is stored as its `reason`."""


def decode_image(content: bytes, min_size: int = MIN_IMAGE_SIZE, max_size: int = WORKING_IMAGE_SIZE) -> np.ndarray:
    """Return the image that `decode_image_with_pixel_count` gives."""
    return decode_image_with_pixel_count(content, min_size, max_size)[0]


def decode_image_with_pixel_count(
    content: bytes | Image.Image,
    min_size: int = MIN_IMAGE_SIZE,
    max_size: int = WORKING_IMAGE_SIZE,
    strict: bool = False,
    draft_size: tuple[int, int] = DEFAULT_DRAFT_SIZE,
) -> tuple[np.ndarray, int]:
    """Return `content` as a (height, width, 3) uint8 RGB array, and its original pixel count.

    The EXIF orientation is applied, and the longer side is limited to `max_size` pixels. `strict` and `draft_size`
    are as in `load_image`. Raises UnreadableImageError if `content` cannot be decoded or a side is under `min_size`.
    """
    if content == b"":
        raise UnreadableImageError("the file is empty")
    try:
        if isinstance(content, bytes):
            pillow_image, original_pixel_count = load_image(content, draft_size, strict)
        else:
            pillow_image = content.copy()
            original_pixel_count = content.width * content.height
        pillow_image = _subsample_large_image(pillow_image)
        apply_exif_orientation(pillow_image)
        image = np.asarray(_convert_to_rgb(pillow_image))
    except MemoryError:  # not a property of the file, so it must not be stored as a `reason`
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("not a picture in a known format") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over {MAX_PIXEL_COUNT // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise many unrelated types on damaged files.
        raise UnreadableImageError(f"damaged: {error}") from None
    if min(image.shape[:2]) < min_size:
        raise UnreadableImageError(f"under {min_size} pixels on a side")
    return limit_image_size(image, max_size), original_pixel_count


def _subsample_large_image(image: Image.Image) -> Image.Image:
    stride = int((image.width * image.height / SUBSAMPLING_PIXEL_COUNT) ** 0.5)
    if stride <= 1:
        return image
    return image.resize((-(-image.width // stride), -(-image.height // stride)), Image.Resampling.NEAREST)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # greyscale of over 8 bits, which `convert` would clip
        image = Image.fromarray(scale_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground)
        is_blank = np.min(image.getextrema()) > 255 - MIN_CONTRAST
        if is_blank and np.ptp(foreground.getchannel("A").getextrema()):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), foreground)
    return image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy an RGB image


def remove_padding(image: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Crop the white padding from a square `image` whose original width / height was `aspect_ratio`.

    An image that is not square, or that was made square by cropping, is returned unchanged.
    """
    size = len(image)
    if image.shape[1] != size or not 0 < aspect_ratio < np.inf:
        return image
    padding = int(np.ceil(size * (1 - min(aspect_ratio, 1 / aspect_ratio)) / 2))
    if not 2 < padding <= (size - MIN_IMAGE_SIZE) // 2:
        return image
    landscape_image = image if aspect_ratio > 1 else image.swapaxes(0, 1)
    if min(landscape_image[: padding - 2].mean(), landscape_image[2 - padding :].mean()) < MIN_WHITE_LEVEL:
        return image
    return image[padding:-padding] if aspect_ratio > 1 else np.ascontiguousarray(image[:, padding:-padding])


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    is_downscaling = width * height < image.shape[0] * image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)


def stretch_image(image: np.ndarray, size: int) -> np.ndarray:
    """Return `image` as a (size, size) square, close to `resize_image` at a fraction of its cost."""
    if max(image.shape[:2]) > size:  # averaging is fast only at a ratio of exactly two
        image = cv2.resize(image, (2 * size, 2 * size))
    return cv2.resize(image, (size, size))


def resize_longer_side(image: np.ndarray, size: int) -> np.ndarray:
    """Resize `image` so that its longer side is `size` pixels, keeping its aspect ratio."""
    height, width = (max(1, round(length * size / max(image.shape[:2]))) for length in image.shape[:2])
    return resize_image(image, width, height)


def limit_image_size(image: np.ndarray, max_size: int) -> np.ndarray:
    """Downscale `image` if its longer side is over `max_size` pixels."""
    return resize_longer_side(image, max_size) if max(image.shape[:2]) > max_size else image


def letterbox_image(image: np.ndarray, size: int) -> np.ndarray:
    """Return `image` centred in a (size, size) square. As in the paper, the padding is its border, blurred."""
    image = resize_longer_side(image, size)
    height, width = image.shape[:2]
    top = (size - height) // 2
    left = (size - width) // 2
    square = cv2.copyMakeBorder(image, top, size - height - top, left, size - width - left, cv2.BORDER_REPLICATE)
    square = cv2.blur(square, (size // 6, size // 6))
    square[top : top + height, left : left + width] = image
    return square


def encode_jpeg(image: np.ndarray, quality: int = 80) -> bytes:
    """Encode a (height, width, 3) uint8 RGB `image`."""
    return cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
