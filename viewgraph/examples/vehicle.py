"""Generate random vehicles as meshes of coloured quads. Units are metres: x points forward, y up and z sideways."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

type Colour = tuple[float, float, float]

GLASS = (38.0, 52.0, 66.0)
RUBBER = (24.0, 24.0, 26.0)
CHROME = (190.0, 192.0, 198.0)
HEADLIGHT = (255.0, 252.0, 225.0)
TAILLIGHT = (215.0, 18.0, 18.0)
PLATE = (240.0, 240.0, 235.0)
PAINT_COLOURS = [
    (190, 30, 35),
    (30, 70, 160),
    (225, 225, 228),
    (70, 72, 78),
    (160, 165, 170),
    (30, 110, 70),
    (235, 180, 40),
]
# (rear window start, roof start, roof end, windscreen end), as fractions of the length from the rear.
CABIN_PROFILES = [
    (0.14, 0.28, 0.56, 0.71),
    (0.03, 0.16, 0.56, 0.73),
    (0.02, 0.08, 0.60, 0.73),
    (0.34, 0.37, 0.62, 0.74),
]
# (inner z, outer z, bottom y, top y, colour): z as a fraction of the half width, and y of the belt line's height.
FRONT_DETAILS = [
    (0.52, 0.86, 0.74, 0.92, HEADLIGHT),
    (0, 0.44, 0.62, 0.92, RUBBER),
    (0, 0.7, 0.36, 0.5, RUBBER),
    *[(0, 0.42, y, y + 0.025, CHROME) for y in (0.68, 0.76, 0.84)],
]
REAR_DETAILS = [(0.5, 0.93, 0.72, 0.9, TAILLIGHT), (0, 0.3, 0.58, 0.72, PLATE), (0, 0.95, 0.26, 0.38, RUBBER)]

SECTION_EDGE_COUNT = 6  # in half a cross-section of the body
SIDE_WINDOW_EDGE = 3
ROOF_EDGE = 5


@dataclass(frozen=True)
class Mesh:
    quads: np.ndarray  # (n, 4, 3) vertices
    colours: np.ndarray  # (n, 3) RGB, from 0 to 255
    depth_bias: np.ndarray  # (n,) metres towards the camera in the depth sort, so that details cover their panel


class _Quad(NamedTuple):
    vertices: list
    colour: Colour
    depth_bias: float = 0.0


@dataclass(frozen=True)
class _VehicleParameters:
    length: float
    half_width: float
    belt_height: float
    wheel_radius: float
    roof_height: float
    cabin_profile: np.ndarray  # (4,) as in CABIN_PROFILES
    paint_colour: Colour


def make_random_vehicle(rng: np.random.Generator) -> Mesh:
    """Return a vehicle with random proportions and colour, symmetric about z = 0."""
    vehicle = _sample_parameters(rng)
    half_quads = chain(_generate_body_quads(vehicle), _generate_end_quads(vehicle), _generate_wheel_quads(vehicle))
    quads = []
    colours = []
    depth_biases = []
    for quad in half_quads:
        vertices = np.array(quad.vertices, float)
        mirrored_vertices = vertices[::-1] * (1, 1, -1)
        quads += [vertices, mirrored_vertices]
        colours += [quad.colour] * 2
        depth_biases += [quad.depth_bias] * 2
    return Mesh(np.array(quads), np.array(colours), np.array(depth_biases))


def _sample_parameters(rng: np.random.Generator) -> _VehicleParameters:
    length = rng.uniform(3.9, 4.8)
    half_width = rng.uniform(0.85, 0.95)
    belt_height = rng.uniform(0.88, 1.05)
    wheel_radius = rng.uniform(0.32, 0.38)
    roof_height = belt_height + rng.uniform(0.42, 0.58)
    base_profile = np.array(CABIN_PROFILES[rng.integers(len(CABIN_PROFILES))])
    cabin_profile = base_profile + rng.uniform(-0.012, 0.012, 4)
    base_colour = np.array(PAINT_COLOURS[rng.integers(len(PAINT_COLOURS))])
    paint_colour = tuple(np.clip(base_colour + rng.normal(0, 12, 3), 0, 255))
    return _VehicleParameters(length, half_width, belt_height, wheel_radius, roof_height, cabin_profile, paint_colour)


def _compute_cross_section(vehicle: _VehicleParameters, position: float) -> np.ndarray:
    """Return the (7, 3) vertices of half the body's cross-section, from the sill to the middle of the roof.

    `position` is a fraction of the length from the rear.
    """
    belt_y = vehicle.belt_height * np.interp(position, [0, 0.04, 0.72, 0.94, 1], [0.94, 1, 1, 0.9, 0.8])
    cabin_fraction = np.interp(position, vehicle.cabin_profile, [0, 1, 1, 0])
    top_y = belt_y + 0.03 + cabin_fraction * (vehicle.roof_height - vehicle.belt_height)
    side_z = vehicle.half_width * np.interp(position, [0, 0.05, 0.92, 1], [0.9, 1, 1, 0.88])
    roof_z = side_z * (0.9 - 0.16 * cabin_fraction)
    x = np.full(SECTION_EDGE_COUNT + 1, (position - 0.5) * vehicle.length)
    y = [0.22, 0.32, 0.7 * belt_y, belt_y, top_y - 0.03, top_y + 0.01, top_y + 0.04]
    z = [0.95 * side_z, side_z, 1.02 * side_z, 0.95 * side_z, roof_z, roof_z - 0.08, 0]
    return np.column_stack([x, y, z])


def _generate_body_quads(vehicle: _VehicleParameters) -> Iterator[_Quad]:
    """Yield one side's panels and windows, between consecutive cross-sections."""
    cabin_start, roof_start, roof_end, cabin_end = vehicle.cabin_profile
    pillar_start = roof_end - 0.13
    pillar_end = pillar_start + 0.02
    positions = np.unique(np.r_[np.linspace(0, 1, 26), vehicle.cabin_profile, pillar_start, pillar_end])
    for start, end in pairwise(positions):
        rear = _compute_cross_section(vehicle, start)
        front = _compute_cross_section(vehicle, end)
        midpoint = (start + end) / 2
        is_cabin = cabin_start < midpoint < cabin_end
        has_side_window = is_cabin and midpoint > roof_start - 0.04 and not pillar_start < midpoint < pillar_end
        has_end_window = is_cabin and not roof_start < midpoint < roof_end
        for edge in range(SECTION_EDGE_COUNT):
            is_glass = (edge == SIDE_WINDOW_EDGE and has_side_window) or (edge == ROOF_EDGE and has_end_window)
            colour = GLASS if is_glass else vehicle.paint_colour
            yield _Quad([rear[edge], front[edge], front[edge + 1], rear[edge + 1]], colour)


def _generate_end_quads(vehicle: _VehicleParameters) -> Iterator[_Quad]:
    """Yield one side's half of the front and rear panels, with their lights, grille, plate and bumpers."""
    for position, winding, details in ((1, 1, FRONT_DETAILS), (0, -1, REAR_DETAILS)):
        outline = _compute_cross_section(vehicle, position)
        centre_line = outline * (1, 1, 0)
        for edge in range(SECTION_EDGE_COUNT):
            vertices = [centre_line[edge], centre_line[edge + 1], outline[edge + 1], outline[edge]]
            yield _Quad(vertices[::winding], vehicle.paint_colour, 0.1)
        x, belt_y, belt_z = outline[SIDE_WINDOW_EDGE]
        for layer, (inner, outer, bottom, top, colour) in enumerate(details):
            corners = [(bottom, inner), (top, inner), (top, outer), (bottom, outer)]
            vertices = [(x, y * belt_y, z * belt_z) for y, z in corners]
            yield _Quad(vertices[::winding], colour, 1 + 0.1 * layer)


def _generate_wheel_quads(vehicle: _VehicleParameters) -> Iterator[_Quad]:
    """Yield one side's two wheels: the tread, the inner face, the outer face and the hubcap of each sector."""
    angles = np.linspace(0, 2 * np.pi, 21)
    rim = vehicle.wheel_radius * np.column_stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    thickness = (0, 0, 0.26)
    for axle_x in (-0.3 * vehicle.length, 0.31 * vehicle.length):
        hub = np.array([axle_x, vehicle.wheel_radius, vehicle.half_width + 0.03])
        inner_hub = hub - thickness
        for sector, (start_offset, end_offset) in enumerate(pairwise(rim)):
            start = hub + start_offset
            end = hub + end_offset
            yield _Quad([start, start - thickness, end - thickness, end], RUBBER, -0.6)
            yield _Quad([inner_hub, end - thickness, start - thickness, inner_hub], RUBBER, -0.6)
            yield _Quad([hub, start, end, hub], RUBBER, 0.5)
            cap_fraction = 0.66 if sector % 4 else 0.25
            yield _Quad([hub, hub + cap_fraction * start_offset, hub + cap_fraction * end_offset, hub], CHROME, 0.8)
