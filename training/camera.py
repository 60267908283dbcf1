"""Render a mesh at a given azimuth, with a random camera, crop and light."""

import ctypes
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from training.model import Z_AXIS, MeshBuilder, make_rotation_matrix
from viewgraph.examples.render import compute_camera_axes

CANVAS_SIZE = 320
PATCH_GRID_SIZE = 16
# These two must equal the constants of the same names in rasteriser.c.
SHADOW_MAP_SIZE = 128
ENVIRONMENT_MAP_SIZE = 64


@dataclass(frozen=True)
class RenderBuffers:
    colours: np.ndarray  # (CANVAS_SIZE, CANVAS_SIZE, 4) RGB and alpha of the crop, stretched to a square
    shadow: np.ndarray  # (CANVAS_SIZE, CANVAS_SIZE) mask of the shadow on the ground
    # (PATCH_GRID_SIZE, PATCH_GRID_SIZE, 6) mean position in the object's bounding box, in [-1, 1], and mean normal
    surface: np.ndarray
    aspect_ratio: float  # width / height of the crop


@dataclass(frozen=True)
class _Camera:
    target: np.ndarray  # (3,) the point on the optical axis
    axes: np.ndarray  # (3, 3) as compute_camera_axes returns them
    distance: float
    minimum_depth: float

    @property
    def position(self) -> np.ndarray:
        return self.target + self.distance * self.axes[2]

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return (x, y, inverse depth) in the image plane for each of the (n, 3) `points`."""
        x, y, z = self.axes @ (points - self.target).T
        depth = np.maximum(self.distance - z, self.minimum_depth)
        return (np.stack([x, -y, np.ones_like(z)]) / depth).T


def render_mesh(mesh: MeshBuilder, azimuth: float, environment: np.ndarray) -> RenderBuffers:
    """Render `mesh` at `azimuth` degrees. Glossy materials reflect the float RGB image `environment`."""
    rng = mesh.rng
    vertices = np.concatenate([grid.reshape(-1, 3) for grid in mesh.grids])
    object_vertex_count = sum(grid.size // 3 for grid in mesh.grids[: mesh.object_grid_count])
    object_vertices = vertices[:object_vertex_count]
    minimum = object_vertices.min(0)
    maximum = object_vertices.max(0)
    centre = (minimum + maximum) / 2
    radius = np.linalg.norm(vertices - centre, axis=1).max()

    camera = _sample_camera(mesh, azimuth, centre, radius)
    screen_vertices = camera.project_points(vertices)
    crop_origin, crop_size = _sample_crop_box(mesh, screen_vertices[:object_vertex_count, :2])
    screen_vertices[:, :2] = (screen_vertices[:, :2] - crop_origin) / crop_size * CANVAS_SIZE

    sun_axes = compute_camera_axes(azimuth + rng.normal(0, 65), rng.uniform(20, 80))
    shadow_map_vertices = ((vertices - centre) @ sun_axes.T / radius + 1.01) * SHADOW_MAP_SIZE / 2.02
    ambient_intensity = rng.uniform(0.5, 1.15)
    sun_intensity = rng.uniform(0.1, 0.9)
    lighting = [*camera.position, *sun_axes[2], ambient_intensity, sun_intensity]
    colours, surface = _run_rasteriser(mesh, vertices, screen_vertices, shadow_map_vertices, lighting, environment)

    shadow = np.zeros((CANVAS_SIZE, CANVAS_SIZE), np.float32)
    if not mesh.is_airborne:
        ground_points = object_vertices[::7] * (1, 0, 1) + (0, minimum[1], 0)
        footprint = (camera.project_points(ground_points)[:, :2] - crop_origin) / crop_size * CANVAS_SIZE
        cv2.fillConvexPoly(shadow, cv2.convexHull(footprint.astype(np.int32)), (1.0,))

    patches = _pool_patches(surface, colours)
    half_size = (maximum - minimum) / 2
    patches[..., :3] = np.clip((patches[..., :3] - centre) / half_size, -1, 1)
    return RenderBuffers(colours, shadow, patches, crop_size[0] / crop_size[1])


def _sample_camera(mesh: MeshBuilder, azimuth: float, centre: np.ndarray, radius: float) -> _Camera:
    """Return a camera that faces the bounding sphere (`centre`, `radius`), at a random distance, roll and elevation."""
    rng = mesh.rng
    distance = radius * np.exp(rng.uniform(np.log(1.7), np.log(9)))
    roll_deviation = 0.22 if mesh.is_airborne else mesh.sample_choice(0.02, 0.04, 0.12)
    roll = rng.normal(0, roll_deviation)
    elevation = rng.triangular(*mesh.elevation_distribution)
    axes = make_rotation_matrix(Z_AXIS, roll) @ compute_camera_axes(azimuth, elevation)
    return _Camera(centre, axes, distance, minimum_depth=0.05 * radius)


def _sample_crop_box(mesh: MeshBuilder, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and size of a simulated detection box around the (n, 2) `points`.

    The box has random margins, and is sometimes truncated, as by the border of an image.
    """
    rng = mesh.rng
    size = np.ptp(points, axis=0)
    margins = rng.normal(0.045, 0.03, (2, 2))  # [[left, top], [right, bottom]], as fractions of the size
    if mesh.sample_bernoulli(0.12):
        margins += rng.uniform(0, 0.3, (2, 2))
    if mesh.sample_bernoulli(0.3):
        truncations = rng.uniform(0.05, 0.38, (2, 2))
        is_truncated = rng.random((2, 2)) < [[0.35, 0.1], [0.35, 0.45]]
        margins -= truncations * is_truncated
    elif mesh.sample_bernoulli(0.06):
        margins[:, 0] -= rng.permutation([rng.uniform(0.3, 0.55), 0])
    return points.min(0) - margins[0] * size, size * (1 + margins.sum(0))


def _pool_patches(surface: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Average the per-pixel `surface` over the covered pixels of each patch, given by the alpha of `colours`."""
    coverage = cv2.resize(colours, (PATCH_GRID_SIZE, PATCH_GRID_SIZE), interpolation=cv2.INTER_AREA)[..., 3:]
    patch_rows = surface.reshape(PATCH_GRID_SIZE, CANVAS_SIZE // PATCH_GRID_SIZE, -1).mean(1)
    patches = patch_rows.reshape(PATCH_GRID_SIZE, PATCH_GRID_SIZE, -1, 6).mean(2)
    return patches / np.maximum(coverage, 1e-6)


def _run_rasteriser(
    mesh: MeshBuilder,
    vertices: np.ndarray,
    screen_vertices: np.ndarray,
    shadow_map_vertices: np.ndarray,
    lighting: list[float],
    environment: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the per-pixel `colours` and `surface` buffers that `render_triangles` in rasteriser.c fills."""
    triangles = mesh.compute_triangles()
    environment_map = cv2.resize(environment, (ENVIRONMENT_MAP_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    colours = np.zeros((CANVAS_SIZE, CANVAS_SIZE, 4), np.float32)
    surface = np.zeros((CANVAS_SIZE, CANVAS_SIZE, 6), np.float32)
    _load_rasteriser().render_triangles(
        _to_float_pointer(vertices),
        _to_float_pointer(screen_vertices),
        _to_float_pointer(shadow_map_vertices),
        len(vertices),
        triangles.ctypes,
        len(triangles),
        _to_float_pointer(mesh.materials),
        _to_float_pointer(mesh.decals),
        len(mesh.decals),
        _to_float_pointer(lighting),
        _to_float_pointer(environment_map),
        CANVAS_SIZE,
        colours.ctypes,
        surface.ctypes,
    )
    return colours, surface


def _to_float_pointer(values: ArrayLike) -> ctypes.c_void_p:
    """Return a pointer to `values` as contiguous float32. The pointer keeps the array alive."""
    return np.ascontiguousarray(values, np.float32).ctypes.data_as(ctypes.c_void_p)


@cache
def _load_rasteriser() -> ctypes.CDLL:
    """Compile rasteriser.c for this CPU, and load it."""
    source_path = Path(__file__).with_name("rasteriser.c")
    flags = ["-O3", "-march=native", "-ffinite-math-only", "-fno-math-errno", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as build_directory:
        library_path = Path(build_directory, "rasteriser.so")
        subprocess.run(["cc", *flags, source_path, "-o", library_path, "-lm"], check=True)
        return ctypes.CDLL(str(library_path))
