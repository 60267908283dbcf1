"""Ray-cast procedural sculptures in one room, so that a moving camera sees true parallax. The y axis points down."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from viewgraph.core.vectors import l2_normalize

WIDTH = 480
HEIGHT = 384
FOCAL_LENGTH = 576  # pixels
ELLIPSOID_COUNT = 6
TEXTURE_HEIGHT = 320
TEXTURE_WIDTH = 640
ROOM_RADIUS = 9
FLOOR_Y = 1.3
WALL_TEXELS_PER_UNIT = 50
FLOOR_TEXELS_PER_UNIT = 40


@dataclass(frozen=True)
class Sculpture:
    """Overlapping, axis-aligned, textured ellipsoids."""

    centres: np.ndarray  # (ELLIPSOID_COUNT, 3)
    radii: np.ndarray  # (ELLIPSOID_COUNT, 3)
    textures: list[np.ndarray]  # each (TEXTURE_HEIGHT, TEXTURE_WIDTH, 3), equirectangular uint8 RGB

    @classmethod
    def from_seed(cls, seed: int) -> Sculpture:
        rng = np.random.default_rng(seed)
        x = rng.normal(0, 0.2, ELLIPSOID_COUNT)
        y = np.linspace(-0.75, 0.8, ELLIPSOID_COUNT)
        z = rng.normal(0, 0.2, ELLIPSOID_COUNT)
        base_colour = rng.permutation([rng.uniform(170, 220), rng.uniform(110, 170), rng.uniform(50, 100)])
        textures = [_make_speckled_texture(rng, base_colour) for _ in range(ELLIPSOID_COUNT)]
        radii = rng.uniform(0.4, 0.7, (ELLIPSOID_COUNT, 3))
        return cls(np.stack([x, y, z], 1).astype(np.float32), radii.astype(np.float32), textures)


def compute_camera_pose(
    azimuth: float, elevation: float, distance: float, pan: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera's (3,) position and its (3, 3) axes, whose rows are right, down and forward.

    Angles are in degrees. The camera faces the origin when `pan` is 0.
    """
    yaw, pitch, pan_radians = np.radians([azimuth, elevation, pan])
    position = distance * _compute_direction(yaw, pitch)
    forward = -_compute_direction(yaw - pan_radians, pitch)
    right = l2_normalize(np.cross((0, 1, 0), forward))
    axes = np.stack([right, np.cross(forward, right), forward])
    return position.astype(np.float32), axes.astype(np.float32)


def render_sculpture(sculpture: Sculpture | None, position: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return a (HEIGHT, WIDTH, 3) uint8 RGB image of `sculpture`, or of the empty room if it is None.

    `position` and `axes` are the camera's, as `compute_camera_pose` returns them.
    """
    rays = _compute_camera_rays() @ axes
    image = _render_room(position, rays)
    if sculpture is not None:
        depth_buffer = np.full((HEIGHT, WIDTH), np.inf, np.float32)
        for centre, radii, texture in zip(sculpture.centres, sculpture.radii, sculpture.textures, strict=True):
            bounds = _compute_pixel_bounds(axes @ (centre - position), radii.max())
            if bounds is not None:
                origin = (position - centre) / radii
                _draw_unit_sphere(image[bounds], depth_buffer[bounds], origin, rays[bounds] / radii, texture)
    return cv2.GaussianBlur(image, (0, 0), 0.6)


def _compute_direction(yaw: float, pitch: float) -> np.ndarray:
    """Return the unit vector from the origin to a camera at `yaw` and `pitch`, in radians."""
    return np.array([np.sin(yaw) * np.cos(pitch), -np.sin(pitch), -np.cos(yaw) * np.cos(pitch)])


def _draw_unit_sphere(
    image: np.ndarray, depth_buffer: np.ndarray, origin: np.ndarray, rays: np.ndarray, texture: np.ndarray
) -> None:
    """Update `image` and `depth_buffer` where the (h, w, 3) `rays` from `origin` first hit the unit sphere."""
    quadratic = np.einsum("hwd,hwd->hw", rays, rays)
    half_linear = rays @ origin
    discriminant = half_linear * half_linear - quadratic * (origin @ origin - 1)
    depth = (-half_linear - np.sqrt(abs(discriminant))) / quadratic
    is_hit = (discriminant > 0) & (depth > 0) & (depth < depth_buffer)
    if not is_hit.any():
        return
    depth_buffer[is_hit] = depth[is_hit]
    x, y, z = (origin + depth[is_hit, None] * rays[is_hit]).T
    u = np.arctan2(x, z) / (2 * np.pi) + 0.5
    v = np.arccos(y.clip(-1, 1)) / np.pi
    texels = texture[(v * (TEXTURE_HEIGHT - 1)).astype(int), (u * (TEXTURE_WIDTH - 1)).astype(int)]
    image[is_hit] = texels * (0.75 - 0.25 * y)[:, None]


def _compute_pixel_bounds(centre: np.ndarray, radius: float) -> tuple[slice, slice] | None:
    """Return the rows and columns that a sphere may cover, or None unless it is wholly in front of the camera.

    `centre` is in camera coordinates.
    """
    if centre[2] <= radius:
        return None
    corners = (centre[:2, None, None] + [[-radius], [radius]]) / (centre[2] + np.array([-radius, radius]))
    x, y = (FOCAL_LENGTH * corners.reshape(2, -1) + [[WIDTH / 2], [HEIGHT / 2]]).clip(0).astype(int)
    return slice(y.min(), y.max() + 1), slice(x.min(), x.max() + 1)


@cache
def _compute_camera_rays() -> np.ndarray:
    """Return each pixel's ray in camera coordinates, as (HEIGHT, WIDTH, 3) with z = 1."""
    x, y = np.meshgrid(np.arange(WIDTH) - WIDTH / 2, np.arange(HEIGHT) - HEIGHT / 2)
    return (np.dstack([x, y, np.full_like(x, FOCAL_LENGTH)]) / FOCAL_LENGTH).astype(np.float32)


def _render_room(position: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return the RGB image of the cylindrical wall and the floor, along the (h, w, 3) `rays` from `position`."""
    x, y, z = position
    dx, dy, dz = rays.transpose(2, 0, 1)
    wall_texture, floor_texture = _make_room_textures()
    quadratic = dx * dx + dz * dz
    half_linear = dx * x + dz * z
    discriminant = half_linear * half_linear - quadratic * (x * x + z * z - ROOM_RADIUS**2)
    wall_depth = (-half_linear + np.sqrt(discriminant)) / quadratic
    floor_depth = (FLOOR_Y - y) / np.maximum(dy, 1e-3)

    wall_columns = np.arctan2(x + wall_depth * dx, z + wall_depth * dz) * (wall_texture.shape[1] / (2 * np.pi))
    wall_rows = WALL_TEXELS_PER_UNIT * (y + wall_depth * dy)
    wall_image = cv2.remap(wall_texture, wall_columns, wall_rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)

    depth = np.minimum(floor_depth, wall_depth)
    floor_columns = FLOOR_TEXELS_PER_UNIT * (x + depth * dx + ROOM_RADIUS)
    floor_rows = FLOOR_TEXELS_PER_UNIT * (z + depth * dz + ROOM_RADIUS)
    floor_image = cv2.remap(floor_texture, floor_columns, floor_rows, cv2.INTER_LINEAR)
    return np.where((floor_depth < wall_depth)[..., None], floor_image, wall_image)


@cache
def _make_room_textures() -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 RGB textures of the wall (rectangles, like frames and labels) and of the floor (boards)."""
    rng = np.random.default_rng(0)
    wall_texture = np.full((512, 2800, 3), 205, np.uint8)
    for _ in range(500):
        top_left = rng.integers(0, wall_texture.shape[1::-1])
        bottom_right = top_left + rng.integers(8, 70, 2)
        colour = rng.uniform(90, 240) + rng.normal(0, 8, 3)
        cv2.rectangle(wall_texture, top_left.tolist(), bottom_right.tolist(), colour.tolist(), cv2.FILLED)
    board_brightness = cv2.resize(rng.normal(0, 14, (16, 60, 1)), (720, 720), interpolation=cv2.INTER_NEAREST)
    floor_texture = (board_brightness[..., None] + (120, 112, 105)).clip(0, 255).astype(np.uint8)
    return wall_texture, floor_texture


def _make_speckled_texture(rng: np.random.Generator, base_colour: np.ndarray) -> np.ndarray:
    """Return a texture of random ellipses in shades of `base_colour`, drawn from the largest to the smallest."""
    texture = np.full((TEXTURE_HEIGHT, TEXTURE_WIDTH, 3), base_colour, np.uint8)
    for size in np.sort(rng.uniform(0.03, 0.3, 1500) ** -1)[::-1]:
        colour = base_colour + rng.normal(0, 30) + rng.normal(0, 6, 3)
        centre = rng.uniform(0, (TEXTURE_WIDTH, TEXTURE_HEIGHT))
        diameters = size * rng.uniform(1, 3, 2)
        angle = rng.uniform(0, 180)
        cv2.ellipse(texture, (centre.tolist(), diameters.tolist(), angle), colour.tolist(), cv2.FILLED, cv2.LINE_AA)
    return texture
