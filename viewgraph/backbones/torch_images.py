"""Cropping, resizing and warping on a torch device: a CPU cannot supply these images as fast as a GPU consumes them.

A batch's decoded images are copied to the device once. Each public function returns (n, height, width, 3) pixels from
0 to 255, and a `crop_size` is (width, height). Tests compare them with their OpenCV equivalents.
"""

from functools import cache

import numpy as np
import torch
from torch.nn import functional

from viewgraph.images.batch import ImageBatch
from viewgraph.images.homography import IMAGE_CENTER, IMAGE_SIZE

TENSOR_CORE_ALIGNMENT = 8  # tensor cores need matrix dimensions that are multiples of this


def stretch_on_device(images: ImageBatch, image_size: int, device: str, dtype: torch.dtype) -> torch.Tensor:
    """Return `stretch_image(image, image_size)` for each of `images`."""
    squares, _ = _resize_regions(images, np.full_like(images.sizes, image_size), image_size, device, dtype)
    return squares.permute(0, 2, 3, 1).round().contiguous()


def letterbox_on_device(
    images: ImageBatch, crop_size: tuple[int, int], device: str, dtype: torch.dtype
) -> torch.Tensor:
    """Return the center crop of `letterbox_image(image, IMAGE_SIZE)` for each of `images`."""
    resized_sizes = np.round(images.sizes * IMAGE_SIZE / images.sizes.max(1, keepdims=True)).clip(1)
    squares, is_inside = _resize_regions(images, resized_sizes, IMAGE_SIZE, device, dtype)
    blur = _build_blur_matrix(device).to(dtype)
    squares = torch.where(is_inside, squares, blur @ squares @ blur.T)
    left, top = ((IMAGE_SIZE - length) // 2 for length in crop_size)
    crops = squares[..., top : IMAGE_SIZE - top, left : IMAGE_SIZE - left]
    return crops.permute(0, 2, 3, 1).round().contiguous()


def _resize_regions(
    images: ImageBatch, resized_sizes: np.ndarray, square_size: int, device: str, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `images` at (n, 2) `resized_sizes`, centered in (n, 3, square_size, square_size) by border replication.

    Also return a mask that is false in the padding. Cropping, mirroring, resizing and replication are all separable,
    so together they are one matrix product per axis.
    """
    width, height = _align_lengths(images.windows[:, 2:].max(0))
    pixels = _gather_sources(images, device)[:, :height, :width].to(dtype)
    geometry = np.stack([images.windows[:, :2].T, images.sizes.T, resized_sizes.T])[..., None, None]
    starts, lengths, resized_lengths = torch.tensor(geometry, dtype=torch.float32, device=device)
    x_weights, x_mask = _compute_resize_weights(starts[0], lengths[0], resized_lengths[0], square_size, width)
    y_weights, y_mask = _compute_resize_weights(starts[1], lengths[1], resized_lengths[1], square_size, height)
    if images.is_mirrored:
        x_weights = x_weights.flip(1)
        x_mask = x_mask.flip(1)
    vertically_resized = (y_weights.to(dtype) @ pixels.flatten(2)).unflatten(2, (-1, 3))
    squares = torch.einsum("nywc,nxw->ncyx", vertically_resized, x_weights.to(dtype))
    return squares, (y_mask & x_mask.mT)[:, None]


def _align_lengths(lengths: np.ndarray) -> list[int]:
    return (-(-lengths // TENSOR_CORE_ALIGNMENT) * TENSOR_CORE_ALIGNMENT).tolist()


def _gather_sources(images: ImageBatch, device: str) -> torch.Tensor:
    """Return (n, height, width, 3) uint8 with the source of each of `images` at the top left.

    The remaining pixels are uninitialized, which is safe because their resize weights are zero.
    """
    if device not in images.cache:
        shape = _align_lengths(np.max([source.shape[:2] for source in images.sources], 0))
        canvas = torch.empty(len(images.sources), *shape, 3, dtype=torch.uint8, pin_memory=device.startswith("cuda"))
        for target, source in zip(canvas.numpy(), images.sources, strict=True):
            target[: source.shape[0], : source.shape[1]] = source
        images.cache[device] = canvas.to(device, non_blocking=True)
    return images.cache[device][torch.tensor(images.source_indices, device=device)]


def _compute_resize_weights(
    starts: torch.Tensor, lengths: torch.Tensor, resized_lengths: torch.Tensor, square_size: int, source_length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (n, square_size, source_length) weights of pixels along one axis, and a (n, square_size, 1) mask.

    `starts` and the lengths are (n, 1, 1), in pixels. The mask is false in the padding.
    """
    positions = torch.arange(square_size, device=starts.device)[:, None] - (square_size - resized_lengths) // 2
    clamped_positions = positions.clamp(min=0).minimum(resized_lengths - 1)
    scales = lengths / resized_lengths
    window_centers = (clamped_positions + 0.5) * scales
    window_radii = scales.clamp(min=1) / 2  # a window of one pixel interpolates linearly
    pixel_starts = torch.arange(source_length, device=starts.device) - starts
    overlap_ends = (window_centers + window_radii).minimum(lengths).minimum(pixel_starts + 1)
    overlaps = overlap_ends - (window_centers - window_radii).clamp(min=0).maximum(pixel_starts)
    return functional.normalize(overlaps.clamp(min=0), 1, -1), positions == clamped_positions


@cache
def _build_blur_matrix(device: str) -> torch.Tensor:
    """Return the (IMAGE_SIZE, IMAGE_SIZE) matrix of the box blur that `letterbox_image` applies to its padding."""
    window_size = IMAGE_SIZE // 6
    padded_identity = functional.pad(torch.eye(IMAGE_SIZE), [window_size // 2] * 2, "reflect")
    return functional.avg_pool1d(padded_identity, window_size, 1).T.to(device)


def warp_on_device(squares: ImageBatch, warps: np.ndarray, crop_size: tuple[int, int], device: str) -> torch.Tensor:
    """Return `warp_image(square, warp, crop_size)` for the whole letterboxed `squares` and (n, 2, 3, 3) `warps`."""
    inverse_warps = torch.tensor(np.linalg.inv(warps), dtype=torch.float32, device=device)
    channels_first = _gather_sources(squares, device).permute(0, 3, 1, 2).float()
    coordinates = [torch.arange(length, dtype=torch.float32, device=device) for length in crop_size]
    x, y = torch.meshgrid(*coordinates, indexing="xy")
    target_points = torch.stack([x, y, torch.ones_like(x)], -1)
    left_points, right_points = torch.einsum("nfij,hwj->fnhwi", inverse_warps, target_points)
    is_right_face = left_points[..., :1] > IMAGE_CENTER * left_points[..., 2:]
    source_points = torch.where(is_right_face, right_points, left_points)
    # Clamping replicates the border. The "mps" device lacks that padding mode.
    grid = (source_points[..., :2] / source_points[..., 2:] / IMAGE_CENTER - 1).nan_to_num().clamp(-1, 1)
    return functional.grid_sample(channels_first, grid, align_corners=True).permute(0, 2, 3, 1)
