"""Meshes of aircraft and boats, about 10 units long. The rear is at x = 0."""

import numpy as np

from training.model import MeshBuilder


def make_airliner(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint, trim_paint = _initialize_aircraft(mesh)
    radius = rng.uniform(0.4, 0.62)
    half_span = rng.uniform(4, 5.2)
    sweep = rng.uniform(1, 2.6)
    wing_material = mesh.sample_choice(body_paint, mesh.metal)
    sections = [
        (0, 0.4 * radius, 0.7 * radius, 0.1 * radius),
        (1.5, -0.3 * radius, 0.95 * radius, 0.65 * radius),
        (3.2, -radius, radius, radius),
        (8.5, -radius, radius, radius),
        (9.3, -0.9 * radius, 0.8 * radius, 0.8 * radius),
        (9.75, -0.65 * radius, 0.15 * radius, 0.45 * radius),
        (10, -0.35 * radius, -0.25 * radius, 0.03),
    ]
    mesh.add_loft(sections, body_paint)
    if mesh.sample_bernoulli(0.6):
        stripe_centre = (5, -radius * rng.uniform(0, 1), 0)
        mesh.add_decal(body_paint, stripe_centre, (6, radius * rng.uniform(0.1, 0.5), 1), trim_paint)
    mesh.add_decal(body_paint, (5.4, 0.22 * radius, radius), (3.4, 0.035, radius / 2), mesh.glass, x_period=0.12)
    lettering_half_size = (rng.uniform(0.5, 1.3), 0.1, radius / 2)
    mesh.add_decal(body_paint, (7.3, 0.55 * radius, radius), lettering_half_size, trim_paint, x_period=-0.15)
    mesh.add_decal(body_paint, (9.55, 0.38 * radius, 0), (0.25, 0.06, radius), mesh.glass)  # cockpit

    has_propellers = mesh.sample_bernoulli(0.22)
    if has_propellers and mesh.sample_bernoulli(0.6):
        root_y = radius * 0.85
        tip_rise = 0.05
    else:
        root_y = -radius / 2
        tip_rise = rng.uniform(0.2, 0.55)
    if has_propellers:
        sweep *= 0.2
    wing_tip = (6 - sweep, root_y + tip_rise, half_span)
    mesh.add_wing((6.2, root_y, 0), wing_tip, (rng.uniform(1.5, 2.4), 0.45), wing_material)
    if mesh.sample_bernoulli(0.4):
        winglet_tip = (5.6 - sweep, root_y + tip_rise + 0.4, half_span + 0.1)
        mesh.add_wing(wing_tip, winglet_tip, (0.45, 0.15), trim_paint)

    fin_height = rng.uniform(1.7, 2.4)
    has_t_tail = mesh.sample_bernoulli(0.3)
    fin_tip = (rng.uniform(0.4, 0.9), fin_height, 0)
    mesh.add_wing((2.2, radius / 2, 0), fin_tip, (1.8, 0.65), mesh.sample_choice(trim_paint, trim_paint, body_paint))
    logo_centre = (0.8, fin_height * 0.65, 0)
    mesh.add_decal(
        trim_paint, logo_centre, (0.35, 0.35, 0.2), mesh.make_paint(), roundness=1, x_period=mesh.sample_choice(0, -0.3)
    )
    tail_x, tail_y = (0.8, fin_height) if has_t_tail else (1.4, radius / 2)
    mesh.add_wing((tail_x, tail_y, 0), (tail_x - 0.9, tail_y + 0.1, 1.8), (1, 0.35), wing_material)

    engine_offsets = (1.6, 2.9)[: mesh.sample_choice(1, 1, 2)]
    if has_t_tail and not has_propellers:
        intakes = [(3.0, 0.25, radius + 0.25)]
    else:
        intakes = [(6.8 - sweep * z / half_span, root_y - 0.3 + tip_rise * z / half_span, z) for z in engine_offsets]
    engine_radius = rng.uniform(0.2, 0.33)
    engine_paint = mesh.sample_choice(body_paint, trim_paint)
    for x, y, z in intakes:
        path = [(x - offset, y, z) for offset in (0, 0.3, 0.8, 1.2)]
        mesh.add_tube(path, np.array([0.9, 1, 0.85, 0.35]) * engine_radius, engine_paint, mirror=True, side_count=12)
        mesh.add_ellipsoid((x, y, z), (0.03, engine_radius * 0.75, engine_radius * 0.75), mesh.black, mirror=True)
        if has_propellers:
            _add_propeller(mesh, x + 0.05, y, z, radius=0.7)
    _add_landing_gear(mesh, nose_x=8.8, main_x=4.6, main_z=0.9, axle_y=-radius - 0.4, wheel_radius=0.15)


def make_light_aircraft(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint, trim_paint = _initialize_aircraft(mesh)
    radius = rng.uniform(0.55, 0.8)
    half_span = rng.uniform(5, 7)
    wing_layout = mesh.sample_choice("high", "low", "low", "biplane")
    nose_radius = radius * rng.uniform(0.45, 0.95)
    sections = [
        (0, 0.05, 0.35, 0.05),
        (3, -0.5 * radius, 0.75 * radius, 0.5 * radius),
        (6, -radius, radius, 0.9 * radius),
        (8, -radius, radius, 0.9 * radius),
        (9.4, -radius * 0.85, radius * 0.85, radius * 0.8),
        (9.8, -nose_radius, nose_radius, nose_radius),
    ]
    mesh.add_loft(sections, body_paint, roundness=rng.uniform(0.6, 1))
    stripe_centre = (mesh.sample_choice(5, 14), 0, 0)
    mesh.add_decal(body_paint, stripe_centre, (5, mesh.sample_choice(0.08, 0.2, 1), 1), trim_paint)
    logo_paint = mesh.make_paint()
    mesh.add_decal(
        body_paint, (3.3, 0.1, 0), (0.7, 0.22, 1), logo_paint, roundness=1, x_period=mesh.sample_choice(0, -0.3)
    )
    mesh.add_decal(body_paint, (9.8, 0, 0), (0.03, nose_radius * 0.8, nose_radius * 0.8), mesh.black, roundness=1)
    canopy_centre = (rng.uniform(6, 6.8), radius * 0.8, 0)
    canopy_radii = (rng.uniform(1, 1.7), 0.62, radius * 0.75)
    mesh.add_ellipsoid(canopy_centre, canopy_radii, mesh.glass, roundness=rng.uniform(0.6, 1))

    wing_paint = mesh.sample_choice(body_paint, body_paint, trim_paint)
    chord = rng.uniform(1.6, 2.3)
    wing_heights = {"high": [radius + 0.55], "low": [-radius * 0.7], "biplane": [-radius * 0.8, radius + 0.9]}
    for y in wing_heights[wing_layout]:
        wing_tip = (rng.uniform(7.2, 7.7), y + rng.uniform(0.1, 0.5), half_span)
        mesh.add_wing((7.7, y, 0), wing_tip, (chord, chord * rng.uniform(0.5, 0.95)), wing_paint)
    if wing_layout != "low":
        strut_z = 3.5 if wing_layout == "biplane" else 0.5
        for x in (6.4, 7.3):
            mesh.add_tube([(x, -radius * 0.6, strut_z), (x, radius + 0.8, 3.5)], 0.045, body_paint, mirror=True)
    mesh.add_decal(wing_paint, (6.8, 0, half_span * 0.75), (0.45, 5, 0.45), mesh.make_paint(), roundness=1)  # roundel
    fin_tip = (rng.uniform(0.5, 1), rng.uniform(1.6, 2.3), 0)
    mesh.add_wing((1.9, 0.2, 0), fin_tip, (1.9, 0.8), mesh.sample_choice(body_paint, trim_paint))
    mesh.add_wing((1.4, 0.3, 0), (1, 0.3, 2), (1.2, 0.7), wing_paint)  # tailplane
    _add_propeller(mesh, 9.9, 0, 0, radius=rng.uniform(1.1, 1.6))
    if mesh.sample_bernoulli(0.5):
        _add_landing_gear(mesh, nose_x=9, main_x=6.4, main_z=1.4, axle_y=-radius - 0.7, wheel_radius=0.32)
    else:
        _add_landing_gear(mesh, nose_x=7.5, main_x=7.5, main_z=1.4, axle_y=-radius - 0.8, wheel_radius=0.38)


def make_fighter(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint, trim_paint = _initialize_aircraft(mesh)
    radius = rng.uniform(0.36, 0.55)
    half_span = rng.uniform(2.6, 3.8)
    fin_z = mesh.sample_choice(0, 0, 0.6)  # not 0 for twin fins on a wider fuselage
    sections = [
        (0.2, -0.3, 0.3, 0.3 + fin_z / 2),
        (2, -radius, radius, radius + fin_z / 2),
        (6, -radius, radius, radius + fin_z / 2),
        (8, -radius * 0.8, radius, 0.4),
        (9.1, -0.35, 0.12, 0.24),
        (10, -0.2, -0.19, 0.01),
    ]
    mesh.add_loft(sections, body_paint, roundness=0.85)
    radome_half_size = (rng.uniform(0.1, 0.9), 1, 1)
    mesh.add_decal(body_paint, (10, 0, 0), radome_half_size, mesh.sample_choice(mesh.black, trim_paint))
    mesh.add_decal(body_paint, (0.2, 0, 0), (0.5, 0.35, 1), mesh.black)  # nozzle
    mesh.add_ellipsoid((7.6, radius * 0.85, 0), (rng.uniform(0.8, 1.2), 0.34, 0.27), mesh.glass)
    intake_z = radius + 0.15
    mesh.add_loft([(3, -0.3, 0.2, 0.2), (6.5, -0.4, 0.2, 0.24)], body_paint, roundness=0.5, z=intake_z, ring_count=4)
    mesh.add_ellipsoid((6.5, -0.1, intake_z), (0.03, 0.25, 0.19), mesh.black, roundness=0.5, mirror=True)
    chord = rng.uniform(2.2, 4.5)
    mesh.add_wing((6, -0.1, 0), (6 - chord * rng.uniform(0.5, 0.85), -0.1, half_span), (chord, 0.6), body_paint)
    mesh.add_wing((1.9, 0, 0), (0.6, 0, 1.8), (1.5, 0.5), body_paint)  # tailplane
    fin_tip = (rng.uniform(0.7, 1.3), rng.uniform(1.6, 2.2), fin_z * 1.5)
    mesh.add_wing((2.9, 0.2, fin_z), fin_tip, (2.3, 0.6), mesh.sample_choice(body_paint, trim_paint))
    if mesh.sample_bernoulli(0.5):
        tank_material = mesh.sample_choice(body_paint, mesh.white)
        mesh.add_ellipsoid((4.3, -0.42, half_span * 0.55), (1.2, 0.16, 0.16), tank_material, mirror=True)
    _add_landing_gear(mesh, nose_x=7.8, main_x=3.9, main_z=1, axle_y=-radius - 0.6, wheel_radius=0.21)


def make_helicopter(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint, trim_paint = _initialize_aircraft(mesh)
    radius = rng.uniform(0.7, 1.1)
    sections = [
        (0, 0.4, 0.6, 0.08),
        (4.2, 0.1, 0.7, 0.28),
        (5.5, -radius, radius, radius * 0.8),
        (8.3, -radius, radius, radius * 0.85),
        (9.5, -radius * 0.85, 0.1, radius * 0.55),
        (9.9, -radius * 0.55, -radius * 0.35, 0.1),
    ]
    mesh.add_loft(sections, body_paint, roundness=0.75)
    mesh.add_decal(body_paint, (5, -0.4, 0), (5, rng.uniform(0.1, 0.3), 2), trim_paint)
    window_half_size = (rng.uniform(1, 1.8), radius * 0.42, 2)
    mesh.add_decal(body_paint, (8.6, radius * 0.35, 0), window_half_size, mesh.glass, x_period=1.1)
    mesh.add_ellipsoid((6.4, radius, 0), (1.3, 0.45, 0.5), body_paint, roundness=0.6)  # engine
    mesh.add_wing((0.9, 0.4, 0), (0.2, 1.8, 0), (0.8, 0.4), trim_paint)  # fin
    mesh.add_wing((2, 0.5, 0), (1.9, 0.5, 1), (0.5, 0.4), trim_paint)  # tailplane
    mesh.add_tube([(6.8, radius, 0), (6.8, radius + 0.9, 0)], 0.1, mesh.black)  # rotor mast
    blade_count = mesh.sample_choice(2, 4, 5)
    rotor_hub = np.array([6.8, radius + 0.85, 0])
    for angle in rng.uniform(0, 6) + np.arange(blade_count) * 2 * np.pi / blade_count:
        blade_tip = rotor_hub + 4.6 * np.array([np.cos(angle), 0, np.sin(angle)])
        mesh.add_tube([rotor_hub, blade_tip], 0.06, mesh.black)
    mesh.add_tube([(-0.2, 0.5, 0.2), (0.6, 1.8, 0.2)], 0.05, mesh.black)  # tail rotor
    skid_y = -radius - 0.5
    mesh.add_tube([(5.4, skid_y, 1), (8.6, skid_y, 1), (9.1, -radius - 0.3, 1)], 0.06, mesh.black, mirror=True)
    for x in (6, 8):
        mesh.add_tube([(x, -radius + 0.2, 0.5), (x, skid_y, 1)], 0.05, mesh.black, mirror=True)


def make_boat(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    hull_paint = mesh.make_paint()
    cabin_paint = mesh.sample_choice(mesh.white, mesh.make_paint())
    half_width = rng.uniform(0.9, 1.7)
    hull_height = rng.uniform(0.7, 1.3)
    sections = [
        (0, 0, hull_height, half_width * 0.85),
        (4, 0, hull_height, half_width),
        (7, 0, hull_height * 1.2, half_width * 0.8),
        (9, 0, hull_height * 1.4, half_width * 0.3),
        (10, hull_height * 1.35, hull_height * 1.55, 0.03),
    ]
    mesh.add_loft(sections, hull_paint, roundness=0.3, taper=-0.35)
    stripe_y = mesh.sample_choice(0.1, hull_height * 0.8)
    mesh.add_decal(hull_paint, (5, stripe_y, 0), (6, 0.12, 3), mesh.make_paint())
    if mesh.sample_bernoulli(0.3):  # mast and sails
        mesh.add_tube([(5.8, hull_height, 0), (5.8, 11, 0)], 0.06, mesh.metal)
        mesh.add_wing((5.7, hull_height + 0.9, 0), (5.7, 10.8, 0), (4.6, 0.2), mesh.white)
        mesh.add_wing((9.8, hull_height + 0.7, 0), (6, 10, 0), (3.6, 0.1), mesh.white)
    else:
        _add_superstructure(mesh, cabin_paint, hull_height, half_width)
        railing = [
            (6, hull_height * 1.2 + 0.4, 1.1),
            (9, hull_height * 1.4 + 0.4, 0.5),
            (10, hull_height * 1.5 + 0.4, 0),
        ]
        mesh.add_tube(railing, 0.025, mesh.metal, mirror=True)
        mesh.add_ellipsoid((-0.15, hull_height * 0.8, 0), (0.3, 0.45, 0.25), mesh.black, roundness=0.5)  # motor


def _add_superstructure(mesh: MeshBuilder, cabin_paint: int, deck_y: float, half_width: float) -> None:
    """Add one to three decks of decreasing size above `deck_y`, and a mast or a funnel."""
    rng = mesh.rng
    rear_x = rng.uniform(1, 3.5)
    front_x = rng.uniform(6, 7.5)
    for _ in range(mesh.sample_choice(1, 1, 2, 3)):
        sections = [
            (rear_x, deck_y, deck_y + 0.9, half_width * 0.75),
            (front_x - 0.7, deck_y, deck_y + 0.9, half_width * 0.7),
            (front_x, deck_y, deck_y + 0.3, half_width * 0.6),
        ]
        mesh.add_loft(sections, cabin_paint, roundness=0.2, taper=0.1)
        window_half_size = (front_x - rear_x - 0.3, 0.16, 2)
        mesh.add_decal(cabin_paint, (front_x, deck_y + 0.58, 0), window_half_size, mesh.glass, x_period=0.7)
        rear_x += 0.4
        front_x -= 0.7
        deck_y += 0.85
        half_width *= 0.85
    mast = [(rear_x + 0.7, deck_y, 0), (rear_x + 0.5, deck_y + rng.uniform(0.5, 2), 0)]
    mesh.add_tube(mast, mesh.sample_choice(0.04, 0.3), mesh.make_paint())


def _initialize_aircraft(mesh: MeshBuilder) -> tuple[int, int]:
    """Sample whether the aircraft is airborne, set the camera's elevations, and return the body and trim materials."""
    rng = mesh.rng
    mesh.is_airborne = mesh.sample_bernoulli(0.5)
    mesh.elevation_distribution = (-45, -6, 35) if mesh.is_airborne else (-4, 3, 25)
    if mesh.sample_bernoulli(0.6):
        body_paint = mesh.add_material(np.full(3, rng.uniform(0.5, 1)), gloss=rng.uniform(0.2, 0.8))
    else:
        body_paint = mesh.make_paint()
    return body_paint, mesh.make_paint()


def _add_landing_gear(
    mesh: MeshBuilder, nose_x: float, main_x: float, main_z: float, axle_y: float, wheel_radius: float
) -> None:
    """Add the nose wheels and the main wheels. In flight, they are retracted with probability 0.5."""
    if mesh.is_airborne and mesh.sample_bernoulli(0.5):
        return
    for x, z, scale in ((nose_x, 0, 0.75), (main_x, main_z, 1)):
        mesh.add_tube([(x, -0.2, z * 0.7), (x, axle_y, z)], wheel_radius / 4, mesh.metal, mirror=True)
        mesh.add_wheel((x, axle_y, z + wheel_radius / 3), wheel_radius * scale, wheel_radius / 3, rim_fraction=0.45)


def _add_propeller(mesh: MeshBuilder, x: float, y: float, z: float, radius: float) -> None:
    """Add a spinner at (`x`, `y`, `z`) and up to four blades, mirrored if `z` is not 0."""
    spinner_material = mesh.sample_choice(mesh.metal, mesh.red, mesh.black)
    mesh.add_ellipsoid((x, y, z), (radius / 4, radius / 7, radius / 7), spinner_material, mirror=True)
    blade_count = mesh.sample_choice(0, 2, 2, 3, 4)
    phase = mesh.rng.uniform(0, 6)
    for blade_index in range(blade_count):
        angle = phase + blade_index * 2 * np.pi / blade_count
        path = np.outer([0, 0.6, 1], (0, np.cos(angle), np.sin(angle))) * radius + (x + 0.05, y, z)
        mesh.add_tube(path, np.array([0.03, 0.065, 0.03]) * radius, mesh.black, mirror=z != 0)
