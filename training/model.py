"""Build meshes from primitives. In the object's frame, x points forward, y up and z sideways."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type Vector3 = Sequence[float] | np.ndarray

Y_AXIS = 1
Z_AXIS = 2


@cache
def _triangulate_grid(ring_count: int, ring_size: int) -> np.ndarray:
    """Return the (n, 4) triangles that join consecutive closed rings: three vertex indices, and material 0."""
    indices = np.arange(ring_count * ring_size, dtype=np.int32).reshape(ring_count, ring_size)
    next_indices = np.roll(indices, -1, 1)
    material = np.zeros_like(indices[1:])
    first_triangles = np.stack([indices[:-1], next_indices[:-1], next_indices[1:], material], -1)
    second_triangles = np.stack([indices[:-1], next_indices[1:], indices[1:], material], -1)
    return np.concatenate([first_triangles, second_triangles]).reshape(-1, 4)


def _compute_signed_power(values: np.ndarray, exponent: float) -> np.ndarray:
    return np.sign(values) * np.abs(values.round(9)) ** exponent


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.sqrt((vectors**2).sum(1, keepdims=True)) + 1e-9)


@cache
def make_superellipse(point_count: int, roundness: float = 1) -> np.ndarray:
    """Return (point_count, 2) points on the unit circle, which tends to a square as `roundness` falls from 1 to 0."""
    angles = (np.arange(point_count) + 0.5) * 2 * np.pi / point_count
    return _compute_signed_power(np.column_stack([np.cos(angles), np.sin(angles)]), roundness)


@cache
def _make_superellipsoid(roundness: float) -> np.ndarray:
    """Return a (10, 12, 3) grid on the unit sphere, which tends to a cube as `roundness` falls from 1 to 0."""
    latitudes = np.linspace(-np.pi / 2, np.pi / 2, 10)
    xy = _compute_signed_power(np.cos(latitudes), roundness)[:, None, None] * make_superellipse(12, roundness)
    z = np.repeat(_compute_signed_power(np.sin(latitudes), roundness)[:, None], 12, 1)
    return np.dstack([xy, z])


def make_rotation_matrix(axis: int, angle: float) -> np.ndarray:
    """Return the (3, 3) matrix that rotates row vectors by `angle` radians about the coordinate axis `axis`."""
    i = (axis + 1) % 3
    j = (axis + 2) % 3
    matrix = np.eye(3)
    matrix[i, i] = matrix[j, j] = np.cos(angle)
    matrix[i, j] = np.sin(angle)
    matrix[j, i] = -np.sin(angle)
    return matrix


class MeshBuilder:
    """Accumulates the surfaces, materials and decals of one object, and holds the generator that randomises it.

    Each surface is a grid of vertices: a sequence of closed rings. A material is an index into `materials`.
    With `mirror`, a method also adds the part's reflection in the plane z = 0.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.grids: list[np.ndarray] = []
        self.grid_materials: list[int] = []
        self.materials: list[list[float]] = []  # rows in the layout of Material in rasteriser.c
        self.decals: list[list[float]] = []  # rows in the layout of Decal in rasteriser.c
        self.object_grid_count: int | None = None  # None until start_context: all grids belong to the object
        self.elevation_distribution = (-2.0, 7.0, 35.0)  # the camera's minimum, mode and maximum, in degrees
        self.is_airborne = False

        self.black = self.add_material(np.full(3, rng.uniform(0.02, 0.13)), gloss=0.15)
        glass_colour = np.array([0.8, 1, 1.1]) * rng.uniform(0.02, 0.2)
        self.glass = self.add_material(glass_colour, gloss=rng.uniform(0.4, 1.4), noise=0.3, frequency=0.3)
        self.metal = self.add_material(np.full(3, rng.uniform(0.45, 0.9)), gloss=0.9)
        self.white = self.add_material((0.95, 0.95, rng.uniform(0.7, 0.95)), gloss=0.3)
        lamp_colour = (1.1, 1.1, rng.uniform(0.9, 1.2))
        self.lamp = self.add_material(
            lamp_colour, gloss=1, noise=0.2, frequency=rng.uniform(4, 9), pattern_colour=(0.4, 0.42, 0.45)
        )
        self.red = self.add_material((rng.uniform(0.5, 1), 0.04, 0.04), gloss=0.6, noise=0.2, frequency=4)
        self.amber = self.add_material((1, rng.uniform(0.5, 0.85), 0.1), gloss=0.3)

    def sample_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_choice(self, *options: Any) -> Any:
        """Return one of `options`, uniformly. Repeat an option to raise its probability."""
        return options[self.rng.integers(len(options))]

    def sample_colour(self) -> np.ndarray:
        """Return a (3,) RGB colour in [0, 1]."""
        saturation = self.sample_choice(0.03, 0.15, 0.6, 0.95)
        return saturation * self.rng.random(3) ** 2 + (1 - saturation) * self.rng.uniform(0.02, 1)

    def start_context(self) -> None:
        """Exclude the parts that are added after this call, such as a rider, from the object's bounding box."""
        self.object_grid_count = self.object_grid_count or len(self.grids)

    def add_material(
        self,
        colour: Vector3,
        gloss: float = 0,
        noise: float = 0.04,
        frequency: float = 1,
        pattern_colour: Vector3 | None = None,
    ) -> int:
        """Add a material and return its index.

        `gloss` scales reflections, and `noise` is the relative amplitude of the brightness noise. `frequency` is the
        spatial frequency of the patches of `pattern_colour`; that of the noise is proportional to it.
        """
        if pattern_colour is None:
            pattern_colour = colour
        self.materials.append([*colour, *pattern_colour, gloss, noise, frequency])
        return len(self.materials) - 1

    def make_paint(self) -> int:
        """Add a glossy material of a random colour, and return its index."""
        pattern_colour = self.sample_colour() if self.sample_bernoulli(0.12) else None
        return self.add_material(
            self.sample_colour(),
            gloss=self.rng.uniform(0.2, 1.1),
            noise=self.rng.uniform(0, 0.08),
            frequency=self.rng.uniform(0.3, 1.5),
            pattern_colour=pattern_colour,
        )

    def make_cloth(self) -> int:
        """Add a mostly matte, finely textured material of a random colour, and return its index."""
        pattern_colour = self.sample_colour() if self.sample_bernoulli(0.3) else None
        return self.add_material(
            self.sample_colour(),
            gloss=self.sample_choice(0, 0, 0.3),
            noise=self.rng.uniform(0, 0.2),
            frequency=self.rng.uniform(2, 16),
            pattern_colour=pattern_colour,
        )

    def make_brown(self, gloss: float = 0.3) -> int:
        """Add a material of a random brown, for wood, leather or hair, and return its index."""
        rng = self.rng
        colour = np.array([1, rng.uniform(0.5, 0.75), rng.uniform(0.25, 0.45)]) * rng.uniform(0.15, 0.9)
        return self.add_material(colour, gloss, noise=rng.uniform(0.03, 0.15), frequency=rng.uniform(1, 6))

    def add_grid(self, vertices: np.ndarray, material: int, mirror: bool = False) -> None:
        """Add the surface through `vertices`, of shape (ring count, vertices per ring, 3)."""
        self.grids.append(vertices)
        self.grid_materials.append(material)
        if mirror:
            self.add_grid(vertices * (1, 1, -1), material)

    def add_ellipsoid(
        self,
        centre: Vector3,
        radii: Vector3,
        material: int,
        roundness: float = 1,
        tilt: float = 0,
        mirror: bool = False,
    ) -> None:
        """Add an ellipsoid, which tends to a box as `roundness` falls to 0. `tilt` raises its front, in radians."""
        vertices = _make_superellipsoid(round(roundness, 2)) * radii
        if tilt:
            vertices = vertices @ make_rotation_matrix(Z_AXIS, tilt)
        self.add_grid(vertices + centre, material, mirror)

    def add_box(
        self, centre: Vector3, half_size: Vector3, material: int, tilt: float = 0, mirror: bool = False
    ) -> None:
        self.add_ellipsoid(centre, half_size, material, roundness=0.1, tilt=tilt, mirror=mirror)

    def add_tube(
        self,
        path: ArrayLike,
        radii: ArrayLike,
        material: int,
        mirror: bool = False,
        z_scale: float = 1,
        side_count: int = 8,
    ) -> None:
        """Add a capped tube along the (n, 3) `path`, with one radius or n `radii`, widened in z by `z_scale`."""
        centres = np.array(path, float)
        padded_indices = [0, *range(len(centres)), len(centres) - 1]  # the repeated ends become the caps
        tangents = _normalize_rows(centres[padded_indices[2:]] - centres[padded_indices[:-2]])
        # The coordinate axis that is least parallel to the path; the last one on a tie.
        axis = 2 - int(np.abs(tangents).max(0)[::-1].argmin())
        normals = _normalize_rows(np.eye(3)[axis] - tangents * tangents[:, axis, None])
        binormals = tangents[:, [1, 2, 0]] * normals[:, [2, 0, 1]] - tangents[:, [2, 0, 1]] * normals[:, [1, 2, 0]]
        unit_rings = make_superellipse(side_count) @ np.stack([normals, binormals], 1)
        offsets = (unit_rings * np.reshape(radii, (-1, 1, 1)) * (1, 1, z_scale))[padded_indices]
        offsets[[0, -1]] = 0
        self.add_grid(centres[padded_indices, None] + offsets, material, mirror)

    def add_loft(
        self,
        sections: ArrayLike,
        material: int,
        roundness: float = 1,
        taper: float = 0,
        z: float = 0,
        ring_count: int = 24,
    ) -> None:
        """Add a smooth, capped surface through `sections`, whose rows are (x, bottom y, top y, half width).

        The top is narrower than the bottom by the fraction `taper`. The part is mirrored if `z` is not 0.
        """
        rows = np.array(sections, float)
        positions = np.linspace(0, len(rows) - 1, ring_count)
        rows = np.column_stack([np.interp(positions, np.arange(len(rows)), column) for column in rows.T])
        rows[1:-1] = (rows[:-2] + 2 * rows[1:-1] + rows[2:]) / 4
        x, bottom, top, half_width = rows[[0, 0, *range(ring_count), -1, -1]].T[..., None]
        cap_scale = np.r_[0, 0.93, np.ones(ring_count), 0.93, 0][:, None]
        unit_z, unit_y = make_superellipse(20, round(roundness, 2)).T
        y = (top + bottom) / 2 + (top - bottom) / 2 * unit_y * cap_scale
        z_offsets = half_width * cap_scale * unit_z * (1 - taper * (unit_y + 1) / 2)
        self.add_grid(np.dstack([np.broadcast_to(x, y.shape), y, z + z_offsets]), material, mirror=z != 0)

    def add_wing(self, root: Vector3, tip: Vector3, chords: tuple[float, float], material: int) -> None:
        """Add an aerofoil behind the leading edge from `root` to `tip`, whose chord lengths there are `chords`.

        The part is mirrored unless `tip` lies in the plane z = 0.
        """
        root_chord, tip_chord = chords
        is_vertical = abs(tip[1] - root[1]) > abs(tip[2] - root[2])
        thickness = (0, 0, 0.08) if is_vertical else (0, 0.1, 0)
        section = (make_superellipse(10) - (1, 0)) / 2 @ np.array([(1, 0, 0), thickness])
        rings = [root + section * root_chord, tip + section * tip_chord, tip + section * tip_chord * (1, 0, 0)]
        self.add_grid(np.array(rings), material, mirror=tip[2] != 0)

    def add_wheel(
        self,
        centre: Vector3,
        radius: float,
        half_width: float,
        rim_fraction: float = 0.65,
        spoke_count: int = 5,
        mirror: bool = True,
    ) -> None:
        """Add a tyre, a rim at `rim_fraction` of `radius`, and spokes.

        With `rim_fraction` above 0.75, it is a bicycle wheel: thin spokes and no opaque disc behind them.
        """

        def add_revolved_profile(profile: list[tuple[float, float]], material: int) -> None:
            """Revolve `profile`, whose points are (fraction of `radius`, fraction of `half_width`), about the axle."""
            radial, axial = np.array(profile).T[..., None]
            x, y = make_superellipse(24).T * radius
            coordinates = np.broadcast_arrays(radial * x, radial * y, axial * half_width)
            self.add_grid(np.dstack(coordinates) + centre, material, mirror)

        tyre_profile = [(rim_fraction, -0.8), (0.94, -1), (1, -0.6), (1, 0.6), (0.94, 1), (rim_fraction, 0.9)]
        add_revolved_profile(tyre_profile, self.black)
        inner_fraction = rim_fraction - 0.06
        rim_profile = [(rim_fraction, -0.8), (inner_fraction, -0.5), (inner_fraction, 0.7), (rim_fraction, 0.95)]
        add_revolved_profile(rim_profile, self.metal)
        has_disc = rim_fraction <= 0.75
        if has_disc:
            add_revolved_profile([(0, -0.7), (rim_fraction, -0.7), (rim_fraction, 0.5), (0, 0.5)], self.black)

        hub_fraction = 0.2 if has_disc else 0.05
        spoke_width = 0.42 if has_disc else 0.03  # as a fraction of the angle between spokes
        radii = np.tile([rim_fraction, rim_fraction, hub_fraction, hub_fraction], spoke_count) * radius
        angles = (np.arange(spoke_count)[:, None] + (0, spoke_width, spoke_width, 1)).ravel() * 2 * np.pi / spoke_count
        z = np.full_like(radii, 0.85 * half_width)
        outline = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), z])
        self.add_grid(np.array([outline * (0, 0, 1.2), outline]) + centre, self.metal, mirror)

    def add_decal(
        self,
        base_material: int,
        centre: Vector3,
        half_size: Vector3,
        material: int,
        roundness: float = 0,
        shear: float = 0,
        x_period: float = 0,
        y_period: float = 0,
    ) -> None:
        """Replace `base_material` by `material` inside a box and inside its reflection in z = 0.

        The box tends to an ellipsoid as `roundness` rises to 1, and `shear` shifts it in x per unit of y.
        A positive `x_period` divides it into panes, and a negative one into a text-like pattern of that scale.
        A positive `y_period` divides it into horizontal stripes.
        """
        self.decals.append([*centre, *half_size, roundness, shear, x_period, y_period, base_material, material])

    def compute_triangles(self) -> np.ndarray:
        """Return (n, 4) int32 rows: three indices into the concatenated vertices of `grids`, and a material."""
        grid_triangles = [_triangulate_grid(*grid.shape[:2]) for grid in self.grids]
        start_indices = np.cumsum([0] + [grid.size // 3 for grid in self.grids[:-1]])
        offsets = np.column_stack([start_indices, start_indices, start_indices, self.grid_materials]).astype(np.int32)
        triangle_counts = [len(triangles) for triangles in grid_triangles]
        return np.concatenate(grid_triangles) + np.repeat(offsets, triangle_counts, 0)
