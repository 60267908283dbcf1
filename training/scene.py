"""Composite a rendered object into a simulated detection crop, with clutter, occluders and camera artifacts."""

from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from training.camera import PATCH_GRID_SIZE, render_mesh
from training.model import MeshBuilder

IMAGE_SIZE = 224


@dataclass(frozen=True)
class TrainingExample:
    image: np.ndarray  # (IMAGE_SIZE, IMAGE_SIZE, 3) uint8 RGB
    log_aspect: float  # log(width / height) of the crop
    patches: np.ndarray  # (PATCH_GRID_SIZE ** 2, 7) the fraction that shows the object, then RenderBuffers.surface


class SceneRenderer:
    """Renders a sequence of meshes, and reuses earlier renders as distractors behind and in front of later ones."""

    def __init__(self) -> None:
        self._distractor_sprites: deque[np.ndarray] = deque(maxlen=40)

    def render_example(self, mesh: MeshBuilder, azimuth: float) -> TrainingExample:
        """Render `mesh` at `azimuth` degrees in a random scene."""
        image = _render_background(mesh)
        buffers = render_mesh(mesh, azimuth, environment=image)
        has_distractors = bool(self._distractor_sprites) and not mesh.is_airborne
        if has_distractors:
            self._paste_background_distractors(image, mesh)
        _apply_ground_shadow(image, buffers.shadow, mesh.rng)
        sprite = cv2.resize(cv2.GaussianBlur(buffers.colours, (3, 3), 0.6), (IMAGE_SIZE, IMAGE_SIZE))
        object_mask = 1 - _paste_sprite(image, sprite, scale=1, x=0.5, y=0.5)
        if has_distractors and mesh.sample_bernoulli(0.25):
            object_mask *= self._paste_occluder(image, mesh)
        self._distractor_sprites.append(sprite)
        patches = np.dstack([_resize_square(object_mask, PATCH_GRID_SIZE), buffers.surface])
        return TrainingExample(
            image=_apply_camera_artifacts(image, mesh),
            log_aspect=float(np.log(buffers.aspect_ratio)),
            patches=patches.reshape(PATCH_GRID_SIZE**2, -1),
        )

    def _paste_background_distractors(self, image: np.ndarray, mesh: MeshBuilder) -> None:
        rng = mesh.rng
        for _ in range(mesh.sample_choice(0, 0, 1, 2, 3)):
            sprite = mesh.sample_choice(*self._distractor_sprites)
            _paste_sprite(image, sprite, scale=rng.uniform(0.25, 0.7), x=rng.uniform(-0.1, 1.1), y=rng.uniform(0, 0.55))

    def _paste_occluder(self, image: np.ndarray, mesh: MeshBuilder) -> np.ndarray:
        """Paste a distractor at the left, right or bottom edge of `image`, and return its per-pixel transparency."""
        rng = mesh.rng
        x, y = mesh.sample_choice((rng.uniform(-0.1, 0.15), 0.7), (rng.uniform(0.85, 1.1), 0.7), (rng.uniform(0, 1), 1))
        sprite = mesh.sample_choice(*self._distractor_sprites)
        return _paste_sprite(image, sprite, scale=rng.uniform(0.4, 0.8), x=x, y=y)


def _resize_square(image: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)


def _sample_fractal_noise(rng: np.random.Generator) -> np.ndarray:
    """Return (IMAGE_SIZE, IMAGE_SIZE, 1) zero-mean noise, summed over six octaves."""
    noise = np.zeros((2, 2), np.float32)
    persistence = rng.uniform(0.55, 1.05)
    for octave, size in enumerate((4, 9, 20, 45, 100, IMAGE_SIZE)):
        noise = cv2.resize(noise, (size, size)) + persistence**octave * (rng.random((size, size), np.float32) - 0.5)
    return noise[..., None]


def _render_background(mesh: MeshBuilder) -> np.ndarray:
    """Return an (IMAGE_SIZE, IMAGE_SIZE, 3) float RGB image: a sky or a wall, usually with ground and clutter."""
    rng = mesh.rng
    if mesh.is_airborne or mesh.sample_bernoulli(0.55):
        upper_colour = np.array([0.5, 0.68, 0.95]) + rng.uniform(0, 1) * np.array([0.4, 0.22, 0])
    else:
        upper_colour = mesh.sample_colour()
    image = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), upper_colour, np.float32)
    if mesh.sample_bernoulli(0.75 if mesh.is_airborne else 0.1):
        return image * (1 + rng.uniform(0, 0.25) * _sample_fractal_noise(rng))

    horizon_row = int(rng.uniform(0.1, 0.8) * IMAGE_SIZE)
    random_colour = mesh.sample_colour()
    road_colour = np.full(3, rng.uniform(0.2, 0.6))
    grass_colour = (0.3, rng.uniform(0.3, 0.5), 0.15)
    image[horizon_row:] = mesh.sample_choice(random_colour, road_colour, grass_colour)
    for _ in range(mesh.sample_choice(2, 8, 20, 40)):
        _draw_random_shape(image, mesh, horizon_row)
    image *= 1 + rng.uniform(0.1, 0.6) * _sample_fractal_noise(rng)
    return cv2.GaussianBlur(image, (0, 0), mesh.sample_choice(0.4, 0.6, 1.5))


def _draw_random_shape(image: np.ndarray, mesh: MeshBuilder, horizon_row: int) -> None:
    """Draw one item of clutter on `image`, near `horizon_row`."""
    rng = mesh.rng
    x = int(rng.integers(-30, IMAGE_SIZE))
    y = int(horizon_row + rng.normal(0, 30))
    colour = mesh.sample_colour().tolist()
    width, height = (int(length) + 2 for length in rng.exponential(35, 2))
    shape = mesh.sample_choice("wall", "building", "line", "ellipse", "foliage")
    match shape:
        case "wall" | "building":
            top = y - 2 * height
            cv2.rectangle(image, (x, top), (x + width, y), colour, cv2.FILLED)
            window_period = int(rng.integers(5, 20))
            if shape == "building":
                _draw_windows(image, (max(x, 0), max(top, 0), max(x + width, 0), y), window_period)
        case "line":
            is_vertical = mesh.sample_bernoulli(0.5)
            end = (x, -IMAGE_SIZE) if is_vertical else (int(rng.integers(-IMAGE_SIZE, 2 * IMAGE_SIZE)), y + height)
            cv2.line(image, (x, y), end, colour, int(rng.integers(1, 5)))
        case "ellipse":
            cv2.ellipse(image, (x, y), (width // 2, height // 2), rng.uniform(0, 180), 0, 360, colour, cv2.FILLED)
        case "foliage":
            for dx, dy, brightness in rng.normal(0, 1, (25, 3)).tolist():
                leaf_centre = (int(x + dx * width / 3), int(y - height + dy * height / 3))
                leaf_colour = (0.2 + 0.06 * brightness, 0.3 + 0.09 * brightness, 0.12)
                cv2.circle(image, leaf_centre, 5, leaf_colour, cv2.FILLED)


def _draw_windows(image: np.ndarray, box: tuple[int, int, int, int], period: int) -> None:
    """Darken a grid of rectangles, `period` pixels apart, inside `box` (left, top, right, bottom)."""
    left, top, right, bottom = box
    is_wall_column = np.arange(left, min(right, IMAGE_SIZE)) % period < period / 2
    column_gains = 0.4 + 0.6 * is_wall_column[:, None]
    for row in range(top + 2, bottom, period):
        image[row : row + period // 2, left:right] *= column_gains


def _apply_ground_shadow(image: np.ndarray, shadow: np.ndarray, rng: np.random.Generator) -> None:
    """Darken `image` in place under the mask `shadow`, with a random blur and opacity."""
    blur_size = int(rng.uniform(5, 40))
    opacity = rng.uniform(0.1, 0.85)
    blurred_shadow = cv2.blur(cv2.resize(shadow, (IMAGE_SIZE, IMAGE_SIZE)), (blur_size, blur_size))
    image *= 1 - opacity * blurred_shadow[..., None]


def _paste_sprite(image: np.ndarray, sprite: np.ndarray, scale: float, x: float, y: float) -> np.ndarray:
    """Composite the premultiplied RGBA `sprite` over `image` in place, and return its per-pixel transparency.

    The sprite is centred on (`x`, `y`), which are fractions of IMAGE_SIZE.
    """
    transform = np.array([[scale, 0, (x - scale / 2) * IMAGE_SIZE], [0, scale, (y - scale / 2) * IMAGE_SIZE]])
    layer = cv2.warpAffine(sprite, transform, (IMAGE_SIZE, IMAGE_SIZE))
    image[:] = image * (1 - layer[..., 3:]) + layer[..., :3]
    return 1 - layer[..., 3]


def _apply_camera_artifacts(image: np.ndarray, mesh: MeshBuilder) -> np.ndarray:
    """Return the float `image` as uint8, after random lighting, white balance, gamma, resolution and JPEG loss."""
    rng = mesh.rng
    illumination = 1 + rng.uniform(0, 0.3) * _sample_fractal_noise(rng)
    channel_gains = rng.normal(rng.uniform(0.85, 1.2), 0.04, 3).astype(np.float32)
    image = image * illumination * channel_gains
    if mesh.sample_bernoulli(0.06):
        image = np.repeat(image.mean(2, keepdims=True), 3, 2)  # greyscale
    gamma = rng.uniform(0.7, 1.25)
    image = (np.clip(image, 0, 1) ** gamma * 255).astype(np.uint8)
    if mesh.sample_bernoulli(0.35):
        downsampled = _resize_square(image, int(rng.uniform(90, 200)))
        image = cv2.resize(downsampled, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.uniform(55, 98))])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
