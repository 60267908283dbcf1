"""Meshes of bicycles and motorbikes, in metres. The rear axle is at x = 0."""

from collections.abc import Sequence

import numpy as np

from training.families.creatures import add_human_figure
from training.model import Y_AXIS, MeshBuilder, Vector3, make_rotation_matrix, make_superellipse

CRANK_X = 0.42
# The path of each style of handlebar, from the stem to one grip.
DROP_HANDLEBAR = [(0, 0, 0.19), (0.09, -0.01, 0.21), (0.12, -0.08, 0.21), (0.06, -0.14, 0.21), (-0.04, -0.15, 0.21)]
FLAT_HANDLEBAR = [(0, 0.01, 0.15), (-0.03, 0.02, 0.31)]
SWEPT_HANDLEBAR = [(0.02, 0.05, 0.14), (-0.14, 0.07, 0.28)]


def make_bicycle(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    mesh.elevation_distribution = (-3, 12, 40)
    frame_paint = mesh.make_paint()
    component_material = mesh.sample_choice(mesh.black, mesh.metal)
    tube_radius = rng.uniform(0.014, 0.026)
    wheel_radius = mesh.sample_choice(0.34, 0.34, 0.33, 0.26)
    wheelbase = rng.uniform(1, 1.12)
    tyre_half_width = rng.uniform(0.014, 0.03)
    seat_x = rng.uniform(0.2, 0.26)
    seat_y = rng.uniform(0.86, 1.02)
    head_x = wheelbase - 0.2
    head_y = rng.uniform(0.8, 0.92)
    head_tube = (head_x, head_y, 0)
    crank_y = wheel_radius - 0.06
    crank = (CRANK_X, crank_y, 0)
    seat_cluster = (0.29, rng.uniform(0.65, 0.8), 0)
    rear_hub = (0, wheel_radius, 0.05)
    rim_fraction = max(1 - tyre_half_width * 2.2 / wheel_radius - mesh.sample_choice(0, 0, 0.04), 0.76)
    has_mudguards = mesh.sample_bernoulli(0.3)

    mesh.add_wheel((0, wheel_radius, 0), wheel_radius, tyre_half_width, rim_fraction, spoke_count=18, mirror=False)
    mesh.add_tube([crank, seat_cluster], tube_radius, frame_paint)
    mesh.add_tube([seat_cluster, (seat_x, seat_y, 0)], 0.014, component_material)
    mesh.add_tube([crank, (head_x + 0.03, head_y - 0.12, 0)], tube_radius * 1.2, frame_paint)
    top_tube_start = mesh.sample_choice(seat_cluster, seat_cluster, seat_cluster, (0.37, 0.45, 0))
    mesh.add_tube([top_tube_start, head_tube], tube_radius, frame_paint)
    mesh.add_tube([seat_cluster, rear_hub], tube_radius * 0.6, frame_paint, mirror=True)
    mesh.add_tube([crank, rear_hub], tube_radius * 0.6, frame_paint, mirror=True)
    mesh.add_decal(frame_paint, (0.62, 0.55, 0), (0.1, 0.12, 1), mesh.white, x_period=-0.04)  # logo
    saddle = np.array([(-0.13, 0, 0.04, 0.06), (-0.06, -0.02, 0.04, rng.uniform(0.07, 0.11)), (0.14, 0, 0.025, 0.018)])
    saddle_material = mesh.sample_choice(mesh.black, mesh.black, mesh.make_brown())
    mesh.add_loft(saddle + np.array([seat_x, seat_y, seat_y, 0]), saddle_material, ring_count=6)
    _add_drivetrain(mesh, crank_y, wheel_radius, component_material)
    if has_mudguards:
        _add_mudguard(mesh, 0, wheel_radius, arc=(0.3, 3.2), tube_radius=0.011, material=component_material)
    if mesh.sample_bernoulli(0.3):
        _add_luggage_rack(mesh, rear_hub, wheel_radius, component_material)
    if mesh.sample_bernoulli(0.3):  # water bottle
        mesh.add_tube([(0.52, 0.44, 0), (0.64, 0.58, 0)], 0.035, mesh.make_paint())

    first_steered_grid = len(mesh.grids)
    stem_x = head_x + rng.uniform(-0.02, 0.08)
    stem_y = head_y + rng.uniform(0.06, 0.2)
    front_axle = (wheelbase, wheel_radius, 0)
    mesh.add_wheel(front_axle, wheel_radius, tyre_half_width, rim_fraction, spoke_count=18, mirror=False)
    fork = [(wheelbase, wheel_radius, 0.05), (head_x + 0.06, 2 * wheel_radius + 0.03, 0.045), head_tube]
    mesh.add_tube(fork, tube_radius * 0.8, mesh.sample_choice(frame_paint, component_material), mirror=True)
    _add_handlebar(mesh, head_tube, stem_x, stem_y, component_material)
    if has_mudguards:
        _add_mudguard(mesh, wheelbase, wheel_radius, arc=(1, 3.3), tube_radius=0.011, material=component_material)
    if mesh.sample_bernoulli(0.15):
        basket_material = mesh.sample_choice(mesh.make_brown(), mesh.black)
        mesh.add_ellipsoid((stem_x + 0.17, stem_y - 0.12, 0), (0.12, 0.11, 0.17), basket_material, roundness=0.3)
    _apply_steering(mesh, first_steered_grid, head_tube)
    if mesh.sample_bernoulli(0.4):
        mesh.start_context()
        add_human_figure(
            mesh,
            hip=(seat_x, seat_y + 0.08),
            lean=rng.uniform(0.3, 0.9),
            hand=(stem_x, stem_y, 0.22),
            foot=(CRANK_X, 0.3, 0.13),
            has_helmet=mesh.sample_bernoulli(0.6),
        )


def make_motorbike(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint = mesh.make_paint()
    wheel_radius = rng.uniform(0.27, 0.34)
    wheelbase = rng.uniform(1.3, 1.6)
    is_scooter = mesh.sample_bernoulli(0.2)
    head_x = wheelbase - 0.33
    head_y = rng.uniform(0.92, 1.05)
    head_tube = (head_x, head_y, 0)

    mesh.add_wheel((0, wheel_radius, 0), wheel_radius, half_width=0.085, rim_fraction=0.68, spoke_count=6)
    mesh.add_ellipsoid((0.33, 0.8, 0), (0.36, 0.06, 0.15), mesh.black, roundness=0.6, tilt=-0.08)  # seat
    tail_centre = (0.05, 0.7 if is_scooter else 0.76, 0)
    tail_radii = (0.36, 0.2 if is_scooter else 0.07, 0.15)
    mesh.add_ellipsoid(tail_centre, tail_radii, body_paint, roundness=0.8, tilt=-rng.uniform(0, 0.35))
    mesh.add_box((-0.3, 0.78, 0), (0.02, 0.03, 0.07), mesh.red)
    mesh.add_box((-0.34, 0.62, 0), (0.01, 0.07, 0.09), mesh.white, tilt=-0.3)  # number plate
    exhaust = [(0.9, 0.3, 0.13), (0.3, 0.28, 0.19), (-0.2, rng.uniform(0.3, 0.6), 0.2)]
    mesh.add_tube(exhaust, [0.02, 0.04, 0.06], mesh.metal, mirror=True)
    mesh.add_tube([(0, wheel_radius, 0.11), (0.55, 0.4, 0.12), head_tube], 0.028, mesh.black, mirror=True)  # frame
    if is_scooter:  # footboard and leg shield
        mesh.add_box((0.7, 0.25, 0), (0.35, 0.04, 0.2), body_paint)
        mesh.add_ellipsoid((head_x, 0.62, 0), (0.08, 0.4, 0.23), body_paint, roundness=0.6, tilt=0.2)
    else:
        mesh.add_ellipsoid((0.83, 0.85, 0), (0.28, 0.13, 0.17), body_paint, roundness=0.85, tilt=0.15)  # fuel tank
        engine_material = mesh.add_material(
            (0.5, 0.5, 0.5), gloss=0.8, noise=0.3, frequency=9, pattern_colour=(0.03, 0.03, 0.03)
        )
        mesh.add_ellipsoid((0.7, 0.46, 0), (0.28, 0.23, 0.18), engine_material, roundness=0.5)
    if mesh.sample_bernoulli(0.45):  # fairing
        mesh.add_ellipsoid((head_x + 0.1, 0.74, 0), (0.33, 0.22, 0.23), body_paint, roundness=0.9, tilt=0.5)
        mesh.add_ellipsoid((head_x + 0.12, 1.08, 0), (0.02, 0.2, 0.17), mesh.glass, roundness=0.8, tilt=0.7)
        mesh.add_decal(body_paint, (head_x + 0.4, 0.86, 0.08), (0.15, 0.05, 0.07), mesh.lamp, roundness=1)

    first_steered_grid = len(mesh.grids)
    mesh.add_wheel((wheelbase, wheel_radius, 0), wheel_radius, half_width=0.06, rim_fraction=0.72, spoke_count=6)
    _add_mudguard(mesh, wheelbase, wheel_radius, arc=(0.8, 2.5), tube_radius=0.028, material=body_paint)
    mesh.add_tube([(wheelbase, wheel_radius, 0.09), (head_x, head_y, 0.09)], 0.026, mesh.metal, mirror=True)  # fork
    handlebar = [head_tube, (head_x - 0.03, head_y + 0.07, 0.15), (head_x - 0.1, head_y + 0.07, 0.36)]
    mesh.add_tube(handlebar, 0.018, mesh.black, mirror=True)
    mesh.add_ellipsoid((head_x + 0.17, head_y - 0.08, 0), (0.07, 0.09, 0.09), mesh.lamp)
    mesh.add_ellipsoid((head_x, head_y + 0.2, 0.3), (0.015, 0.04, 0.06), mesh.black, mirror=True)  # wing mirrors
    _apply_steering(mesh, first_steered_grid, head_tube)
    if mesh.sample_bernoulli(0.4):
        mesh.start_context()
        add_human_figure(
            mesh,
            hip=(0.4, 0.92),
            lean=rng.uniform(0.1, 0.8),
            hand=(head_x - 0.1, head_y + 0.08, 0.3),
            foot=(0.55, 0.35, 0.24),
            has_helmet=True,
        )


def _add_drivetrain(mesh: MeshBuilder, crank_y: float, hub_y: float, material: int) -> None:
    """Add the sprockets and the chain on a random side, and the pedals at a random angle."""
    chain_z = mesh.sample_choice(-0.05, 0.05)
    mesh.add_ellipsoid((CRANK_X, crank_y, chain_z), (0.095, 0.095, 0.008), material)
    mesh.add_ellipsoid((0, hub_y, chain_z), (0.055, 0.055, 0.015), material)
    for sign in (-1, 1):
        mesh.add_tube([(0, hub_y + sign * 0.05, chain_z), (CRANK_X, crank_y + sign * 0.09, chain_z)], 0.006, mesh.black)
    arm_x, arm_y = make_superellipse(12)[mesh.rng.integers(12)] * 0.17
    for sign in (-1, 1):
        pedal_centre = (CRANK_X + sign * arm_x, crank_y + sign * arm_y, sign * 0.11)
        mesh.add_tube([(CRANK_X, crank_y, sign * 0.07), pedal_centre], 0.012, material)
        mesh.add_box(pedal_centre, (0.04, 0.012, 0.05), mesh.black)


def _add_luggage_rack(mesh: MeshBuilder, rear_hub: Sequence[float], wheel_radius: float, material: int) -> None:
    """Add a rack with a reflector and, with probability 0.4, panniers."""
    rack_y = 2 * wheel_radius + 0.07
    mesh.add_box((-0.02, rack_y, 0), (0.2, 0.01, 0.07), material)
    mesh.add_tube([rear_hub, (-0.15, rack_y, 0.06)], 0.006, material, mirror=True)
    mesh.add_box((-0.24, 2 * wheel_radius + 0.03, 0), (0.01, 0.025, 0.04), mesh.red)
    if mesh.sample_bernoulli(0.4):
        mesh.add_ellipsoid((-0.05, 0.57, 0.15), (0.17, 0.17, 0.08), mesh.make_cloth(), roundness=0.5, mirror=True)


def _add_handlebar(mesh: MeshBuilder, head_tube: Sequence[float], stem_x: float, stem_y: float, material: int) -> None:
    """Add a stem from `head_tube` to (`stem_x`, `stem_y`), and a handlebar with brake levers and cables."""
    head_x = head_tube[0]
    mesh.add_tube([head_tube, (head_x - 0.03, stem_y - 0.02, 0), (stem_x, stem_y, 0)], 0.016, material)
    style = mesh.sample_choice(DROP_HANDLEBAR, FLAT_HANDLEBAR, SWEPT_HANDLEBAR)
    handlebar = np.array([(0, 0, 0), *style]) + np.array([stem_x, stem_y, 0])
    mesh.add_tube(handlebar, 0.014, mesh.sample_choice(material, mesh.black), mirror=True)
    brake_lever = [handlebar[2], handlebar[2] + (0.07, -0.03, -0.08)]
    mesh.add_tube(brake_lever, 0.008, mesh.metal, mirror=True)
    cable = [handlebar[1], (stem_x + 0.13, stem_y - 0.04, 0.05), (stem_x + 0.1, stem_y - 0.2, 0), (head_x, 0.72, 0)]
    mesh.add_tube(cable, 0.004, mesh.black, mirror=True)


def _add_mudguard(
    mesh: MeshBuilder, axle_x: float, wheel_radius: float, arc: tuple[float, float], tube_radius: float, material: int
) -> None:
    """Add a mudguard over `arc`: its start and end angles, in radians from the front of the wheel."""
    radius = 1.1 * wheel_radius
    angles = np.linspace(*arc, 8)
    path = [(axle_x + radius * np.cos(angle), wheel_radius + radius * np.sin(angle), 0) for angle in angles]
    mesh.add_tube(path, tube_radius, material, z_scale=2.5)


def _apply_steering(mesh: MeshBuilder, first_grid: int, pivot: Vector3) -> None:
    """Rotate the grids from index `first_grid` onward by a random angle about the vertical axis through `pivot`."""
    angle = mesh.rng.normal(0, mesh.sample_choice(0.05, 0.35))
    rotation = make_rotation_matrix(Y_AXIS, angle)
    mesh.grids[first_grid:] = [(grid - pivot) @ rotation + pivot for grid in mesh.grids[first_grid:]]
