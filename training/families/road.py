"""Meshes of cars, buses, trains, lorries and tractors, in metres. The rear is at x = 0."""

from training.model import MeshBuilder

# (rear window start, roof start, roof end, windscreen end), as fractions of the length from the rear.
SALOON = (0.12, 0.29, 0.56, 0.75)
HATCHBACK = (0.02, 0.17, 0.56, 0.78)
ESTATE = (0.01, 0.07, 0.59, 0.74)
COUPE = (0.07, 0.33, 0.52, 0.7)
PICKUP = (0.35, 0.38, 0.62, 0.75)
VAN = (0.01, 0.04, 0.7, 0.88)

COACH_HALF_WIDTH = 1.25


def make_car(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    style = mesh.sample_choice(SALOON, SALOON, HATCHBACK, HATCHBACK, ESTATE, ESTATE, COUPE, COUPE, PICKUP, VAN)
    is_tall = style in (PICKUP, VAN) or (style is ESTATE and mesh.sample_bernoulli(0.7))
    length = rng.uniform(3.4, 4.3) if style is HATCHBACK else rng.uniform(4.1, 5)
    half_width = rng.uniform(0.8, 0.96)
    wheel_radius = rng.uniform(0.3, 0.36) + 0.05 * is_tall
    sill_y = rng.uniform(0.15, 0.24) + 0.12 * is_tall
    belt_y = rng.uniform(0.82, 1) + 0.2 * is_tall
    roof_y = belt_y + rng.uniform(0.4, 0.55) + 0.1 * is_tall
    bonnet_y = belt_y - rng.uniform(0.08, 0.26) + 0.05 * is_tall
    cabin_profile = tuple((fraction + rng.uniform(-0.01, 0.025)) * length for fraction in style)
    _, _, roof_end, cabin_end = cabin_profile
    body_paint = mesh.make_paint()
    cabin_paint = mesh.make_paint()
    front_width_fraction = rng.uniform(0.6, 0.88)
    if mesh.sample_bernoulli(0.9):
        mesh.materials[cabin_paint] = mesh.materials[body_paint]
    boot_drop = rng.uniform(0.05, 0.3) if style in (SALOON, COUPE) and mesh.sample_bernoulli(0.4) else 0

    sections = [
        (0, sill_y + 0.15, belt_y - 0.08 - boot_drop, half_width * 0.78),
        (0.1, sill_y + 0.08, belt_y + 0.02 - boot_drop, half_width * 0.93),
        (0.7, sill_y, belt_y + 0.05, half_width),
        (cabin_end, sill_y, belt_y + 0.01, half_width),
        (length - 0.5, sill_y, bonnet_y + 0.08, half_width),
        (length - 0.14, sill_y, bonnet_y, half_width * 0.9),
        (length, sill_y + 0.05, bonnet_y - 0.1, half_width * front_width_fraction),
    ]
    mesh.add_loft(sections, body_paint, roundness=rng.uniform(0.18, 0.45), taper=rng.uniform(0, 0.1), ring_count=25)
    mesh.add_box((length / 2, sill_y + 0.02, 0), (length * 0.42, 0.08, half_width * 0.85), mesh.black)
    cabin_taper = rng.uniform(0.16, 0.3)
    if mesh.sample_bernoulli(0.92):
        _add_cabin(mesh, cabin_paint, cabin_profile, belt_y, roof_y, half_width, cabin_taper)
    else:  # a convertible: windscreen, interior and seats
        mesh.add_box((cabin_end - 0.25, belt_y + 0.17, 0), (0.02, 0.28, half_width * 0.78), mesh.glass, tilt=0.9)
        mesh.add_decal(body_paint, (cabin_end - 1.1, belt_y, 0), (0.8, 0.15, half_width * 0.78), mesh.black)
        mesh.add_ellipsoid(
            (cabin_end - 1.4, belt_y, 0.36), (0.09, 0.3, 0.22), mesh.make_cloth(), roundness=0.6, tilt=0.3, mirror=True
        )
    wing_mirror_centre = (cabin_end - 0.42, belt_y + 0.09, half_width + 0.05)
    wing_mirror_material = mesh.sample_choice(body_paint, mesh.black)
    mesh.add_ellipsoid(wing_mirror_centre, (0.06, 0.06, 0.11), wing_mirror_material, roundness=0.7, mirror=True)
    for x in (cabin_end - 0.2, roof_end - 0.62):  # door seams and handles
        mesh.add_decal(body_paint, (x, belt_y - 0.3, half_width), (0.008, 0.35, 0.2), mesh.black)
        handle_material = mesh.sample_choice(mesh.metal, mesh.black)
        mesh.add_decal(body_paint, (x - 0.8, belt_y - 0.13, half_width), (0.09, 0.017, 0.2), handle_material)
    if mesh.sample_bernoulli(0.4):
        stripe_centre = (length / 2, rng.uniform(0.3, 0.6), half_width)
        stripe_half_size = (length, rng.uniform(0.015, 0.06), 0.2)
        mesh.add_decal(body_paint, stripe_centre, stripe_half_size, mesh.sample_choice(mesh.black, mesh.metal))
    if mesh.sample_bernoulli(0.15):
        lettering_centre = (length / 2, 0.62, half_width)
        mesh.add_decal(
            body_paint, lettering_centre, (0.8, 0.13, 0.2), mesh.make_paint(), x_period=-rng.uniform(0.1, 0.4)
        )
    if mesh.sample_bernoulli(0.25):
        for x in (0.1, length - 0.12):
            bumper_radii = (0.18, rng.uniform(0.05, 0.1), half_width)
            bumper_material = mesh.sample_choice(mesh.metal, mesh.black)
            mesh.add_ellipsoid((x, sill_y + 0.17, 0), bumper_radii, bumper_material, roundness=0.4)
    if style is COUPE and mesh.sample_bernoulli(0.4):  # spoiler
        mesh.add_box((0.15, belt_y + 0.17, 0), (0.13, 0.015, half_width * 0.85), body_paint)
    _add_front_details(mesh, body_paint, length, bonnet_y - 0.13, half_width, depth=0.33)
    _add_rear_details(mesh, body_paint, belt_y - 0.16 - boot_drop * 0.8, half_width, depth=0.33)
    if is_tall and mesh.sample_bernoulli(0.2):  # spare wheel
        mesh.add_ellipsoid((-0.08, belt_y - 0.15, 0), (0.12, 0.34, 0.34), mesh.black, roundness=0.9)
    axle_positions = [length * rng.uniform(0.16, 0.22), length * rng.uniform(0.79, 0.83)]
    _add_axles(mesh, body_paint, axle_positions, wheel_radius, half_width)


def make_bus(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    mesh.elevation_distribution = (-4, 1, 22)
    is_double_decker = mesh.sample_bernoulli(0.35)
    length = rng.uniform(7, 12)
    window_y = rng.uniform(1.85, 2.2)
    height = window_y + (2.3 if is_double_decker else rng.uniform(0.9, 1.15))
    window_heights = [window_y, window_y + 1.6] if is_double_decker else [window_y]
    body_paint = _add_coach_body(mesh, length, height, rng.uniform(0.1, 0.6), window_heights)
    door_count = mesh.sample_choice(0, 1, 2)
    for x in (length - 0.95, length / 2)[:door_count]:
        mesh.add_decal(body_paint, (x, 1.4, COACH_HALF_WIDTH), (0.5, 0.95, 0.2), mesh.glass, x_period=0.5)
    wing_mirror_arm = [(length - 0.3, window_y + 0.5, 1.2), (length + 0.1, window_y + 0.4, 1.5)]
    mesh.add_tube(wing_mirror_arm, 0.025, mesh.black, mirror=True)
    mesh.add_box((length + 0.1, window_y + 0.15, 1.5), (0.04, 0.2, 0.1), mesh.black, mirror=True)
    if mesh.sample_bernoulli(0.5):  # engine vent
        mesh.add_decal(body_paint, (0, rng.uniform(0.9, 1.5), 0), (0.2, 0.3, 0.7), mesh.black, y_period=0.08)
    else:  # advertisement
        mesh.add_decal(body_paint, (0, 1.35, 0), (0.2, 0.35, 0.8), mesh.make_paint())
        mesh.add_decal(body_paint, (0, 1.35, 0), (0.2, 0.25, 0.7), mesh.make_paint(), x_period=-0.15, y_period=0.2)
    if mesh.sample_bernoulli(0.5):  # route number
        mesh.add_decal(body_paint, (0, window_y + 0.75, 0), (0.2, 0.14, rng.uniform(0.25, 0.7)), mesh.black)
        mesh.add_decal(body_paint, (0, window_y + 0.75, 0), (0.2, 0.09, 0.22), mesh.amber, x_period=-0.1)
    _add_rear_details(mesh, body_paint, rng.uniform(1, 1.4), COACH_HALF_WIDTH, depth=0.15)
    front_axle_x = length - rng.uniform(1.9, 2.6)
    if mesh.sample_bernoulli(0.2):
        bonnet_length = rng.uniform(0.6, 1.4)
        mesh.add_ellipsoid((length, 0.98, 0), (bonnet_length, 0.55, 1.05), body_paint, roundness=0.3)
        front_axle_x = length - 0.1
        length += bonnet_length
    _add_front_details(mesh, body_paint, length, rng.uniform(0.8, 1), half_width=1.2, depth=0.22)
    axle_positions = [length * rng.uniform(0.22, 0.3), front_axle_x]
    _add_axles(mesh, body_paint, axle_positions, wheel_radius=0.5, half_width=COACH_HALF_WIDTH)


def make_train(mesh: MeshBuilder) -> None:
    """Add a train's leading carriage. A real train's two ends look the same, so the rear gets no details."""
    rng = mesh.rng
    length = rng.uniform(10, 20)
    height = rng.uniform(3.2, 3.8)
    rake = mesh.sample_choice(0.2, 0.5, 1, 2.5)
    body_paint = _add_coach_body(mesh, length, height, rake, [rng.uniform(2.1, 2.5)])
    panel_half_size = (rng.uniform(0.2, 1), 0.55, 2)
    mesh.add_decal(body_paint, (length, 1, 0), panel_half_size, mesh.sample_choice(mesh.amber, mesh.make_paint()))
    mesh.add_decal(body_paint, (length, 1.2, 0.75), (0.5, 0.12, 0.14), mesh.lamp, roundness=1)
    mesh.add_box((length / 2, 0.3, 0), (length / 2, 0.3, 1.15), mesh.black)  # underframe
    mesh.add_ellipsoid((length + 0.1, 0.6, 0.8), (0.2, 0.16, 0.18), mesh.black, roundness=0.5, mirror=True)  # buffers
    for x in (1.5, 3, length - 3, length - 1.5):
        mesh.add_wheel((x, 0.2, 1.1), radius=0.42, half_width=0.08)
    mesh.start_context()
    mesh.add_box((length / 2, -0.28, 0.8), (length * 0.65, 0.06, 0.05), mesh.metal, mirror=True)  # rails


def make_lorry(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    length = rng.uniform(5.5, 10)
    height = rng.uniform(2.4, 3.2)
    bonnet_length = mesh.sample_choice(0.05, 0.05, rng.uniform(0.8, 1.6))
    cab_paint = mesh.make_paint()
    windscreen_x = length - bonnet_length
    cab_centre = (windscreen_x - 0.95, height / 2 + 0.25, 0)
    mesh.add_ellipsoid(cab_centre, (0.95, height / 2 - 0.25, 1.18), cab_paint, roundness=rng.uniform(0.12, 0.3))
    mesh.add_ellipsoid((length - 1, 1.05, 0), (1, 0.6, 1.1), cab_paint, roundness=0.2)  # bonnet
    mesh.add_decal(cab_paint, (windscreen_x, height - 0.65, 0), (0.3, 0.38, 1), mesh.glass, roundness=0.38)
    mesh.add_decal(cab_paint, (windscreen_x - 0.75, height - 0.7, 1.2), (0.45, 0.35, 0.2), mesh.glass, roundness=0.4)
    mesh.add_box((windscreen_x - 0.2, height - 0.65, 1.4), (0.04, 0.22, 0.1), mesh.black, mirror=True)  # wing mirrors
    mesh.add_decal(cab_paint, (length, 1.3, 0), (0.2, 0.3, 0.7), mesh.black, y_period=0.12)  # grille

    cargo_paint = mesh.make_paint()
    cargo_half_height = mesh.sample_choice(0.3, 0.7, rng.uniform(1, 1.4), rng.uniform(1, 1.4))
    cargo_half_length = windscreen_x / 2 - 1
    cargo_centre = (cargo_half_length, 1.05 + cargo_half_height, 0)
    cargo_radii = (cargo_half_length, cargo_half_height, 1.22)
    mesh.add_ellipsoid(cargo_centre, cargo_radii, cargo_paint, roundness=mesh.sample_choice(0.05, 0.05, 0.6))
    lettering_centre = (cargo_half_length, 1.1 + cargo_half_height, 1.2)
    mesh.add_decal(cargo_paint, lettering_centre, (windscreen_x / 4, 0.3, 0.2), mesh.make_paint(), x_period=-0.5)
    mesh.add_decal(cargo_paint, (0, 2, 0), (0.1, 2, 0.02), mesh.black)  # seam of the rear doors
    mesh.add_box((length / 2 - 0.2, 0.8, 0), (length / 2 - 0.2, 0.22, 0.9), mesh.black)  # chassis
    mesh.add_box((0, 0.85, 0.95), (0.04, 0.08, 0.18), mesh.red, mirror=True)
    _add_front_details(mesh, cab_paint, length, y=0.95, half_width=1.15, depth=0.25)
    axle_count = mesh.sample_choice(2, 3)
    _add_axles(mesh, cab_paint, [1.3, length - 1.1, 2.4][:axle_count], wheel_radius=0.5, half_width=1.2)


def make_tractor(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_paint = mesh.make_paint()
    rear_radius = rng.uniform(0.6, 0.9)
    front_radius = rng.uniform(0.35, 0.55)
    length = rng.uniform(2.5, 3.1)
    mesh.add_ellipsoid((length - 0.9, 1.2, 0), (0.9, 0.3, rng.uniform(0.3, 0.45)), body_paint, roundness=0.3)  # bonnet
    mesh.add_box((length / 2 - 0.2, 0.75, 0), (length / 2, 0.22, 0.28), mesh.black)  # chassis
    mesh.add_decal(body_paint, (length, 1.15, 0), (0.1, 0.22, 0.25), mesh.black, y_period=0.07)  # grille
    mesh.add_ellipsoid((length - 0.1, 1.3, 0.45), (0.07, 0.08, 0.08), mesh.lamp, mirror=True)
    mesh.add_tube([(length - 0.9, 1.4, 0.25), (length - 0.9, 2.3, 0.25)], 0.045, mesh.black)  # exhaust
    mesh.add_wheel((0.1, rear_radius, 0.8), rear_radius, half_width=0.22, rim_fraction=0.55, spoke_count=8)
    mesh.add_wheel((length - 0.5, front_radius, 0.7), front_radius, half_width=0.13, rim_fraction=0.55, spoke_count=8)
    mesh.add_ellipsoid((0.1, 2 * rear_radius, 0.75), (0.55, 0.08, 0.25), body_paint, roundness=0.5, mirror=True)
    mesh.add_ellipsoid((-0.1, 1.5, 0), (0.07, 0.3, 0.25), mesh.black, roundness=0.5)  # seat
    mesh.add_ellipsoid((0.7, 1.7, 0), (0.02, 0.2, 0.2), mesh.black, tilt=-0.7)  # steering wheel
    if mesh.sample_bernoulli(0.6):  # cab
        mesh.add_ellipsoid((0.3, 1.9, 0), (0.65, 0.55, 0.6), mesh.glass, roundness=0.2)
        mesh.add_ellipsoid((0.3, 2.47, 0), (0.75, 0.07, 0.68), body_paint, roundness=0.3)


def _add_cabin(
    mesh: MeshBuilder,
    cabin_paint: int,
    profile: tuple[float, ...],
    belt_y: float,
    roof_y: float,
    half_width: float,
    taper: float,
) -> None:
    """Add a car's roof, pillars and windows. `profile` is in metres."""
    cabin_start, roof_start, roof_end, cabin_end = profile
    base_y = belt_y - 0.15
    roof_middle = (roof_start + roof_end) / 2
    sections = [
        (cabin_start, base_y, belt_y, half_width * 0.85),
        (roof_start, base_y, roof_y - 0.03, half_width),
        (roof_middle, base_y, roof_y + 0.02, half_width),
        (roof_end, base_y, roof_y - 0.02, half_width),
        (cabin_end, base_y, belt_y - 0.02, half_width * 0.9),
    ]
    mesh.add_loft(sections, cabin_paint, roundness=0.25, taper=taper)

    window_y = (belt_y + roof_y) / 2
    half_height = (roof_y - belt_y) / 2 - 0.05
    for bottom_x, top_x in ((cabin_start, roof_start), (cabin_end, roof_end)):  # rear window and windscreen
        centre = ((bottom_x + top_x) / 2, window_y, 0.0)
        half_size = (0.35, half_height, half_width * (0.88 - taper * 0.8))
        shear = (top_x - bottom_x) / (2 * half_height)
        mesh.add_decal(cabin_paint, centre, half_size, mesh.glass, roundness=0.42, shear=shear)
    half_depth = half_width * 0.36
    for bottom_x, top_x, offset in ((cabin_start, roof_start, 0.65), (cabin_end, roof_end, -0.52)):  # side windows
        centre = ((bottom_x + top_x) / 2 + offset, window_y - 0.01, half_width)
        shear = (top_x - bottom_x) / (roof_y - belt_y)
        mesh.add_decal(cabin_paint, centre, (0.4, half_height - 0.01, half_depth), mesh.glass, shear=shear)
    half_size = ((roof_end - roof_start) * 0.42, half_height - 0.01, half_depth)
    mesh.add_decal(cabin_paint, (roof_middle, window_y - 0.01, half_width), half_size, mesh.glass)
    pillar_centre = (roof_end - 0.65, window_y, half_width)
    pillar_material = mesh.sample_choice(cabin_paint, mesh.black)
    mesh.add_decal(cabin_paint, pillar_centre, (0.045, half_height, half_depth), pillar_material, shear=-0.15)


def _add_coach_body(mesh: MeshBuilder, length: float, height: float, rake: float, window_heights: list[float]) -> int:
    """Add the body of a bus or a carriage, with a row of windows at each of `window_heights`, and return its paint.

    `rake` is the horizontal distance between the windscreen's bottom and its top.
    """
    rng = mesh.rng
    body_paint = mesh.make_paint()
    window_half_height = rng.uniform(0.36, 0.55)
    lower_window_y = window_heights[0]
    sections = [
        (0, 0.45, height - 0.12, 1.12),
        (0.15, 0.35, height, COACH_HALF_WIDTH),
        (length - rake - 0.3, 0.3, height, COACH_HALF_WIDTH),
        (length - rake, 0.3, height - 0.08, 1.22),
        (length - 0.04, 0.3, 1.5, 1.17),
        (length, 0.35, 1.2, 1.1),
    ]
    mesh.add_loft(sections, body_paint, roundness=rng.uniform(0.1, 0.3), taper=rng.uniform(0, 0.07), ring_count=31)
    for _ in range(mesh.sample_choice(0, 1, 2, 3)):
        stripe_centre = (length / 2, rng.uniform(0.3, height), 0)
        mesh.add_decal(body_paint, stripe_centre, (length, rng.uniform(0.05, 0.5), 2), mesh.make_paint())
    for y in (1.05, lower_window_y + window_half_height + 0.3):  # advertisements
        half_size = (length * rng.uniform(0.1, 0.35), rng.uniform(0.08, 0.25), 0.3)
        centre = (length * rng.uniform(0.3, 0.6), y, COACH_HALF_WIDTH)
        mesh.add_decal(body_paint, centre, half_size, mesh.make_paint(), x_period=-rng.uniform(0.15, 0.6))

    front_depth = rake + 0.2
    for y in window_heights:
        half_size = (length / 2 - 0.35, window_half_height, 0.22)
        centre = (length / 2, y, COACH_HALF_WIDTH)
        mesh.add_decal(body_paint, centre, half_size, mesh.glass, x_period=rng.uniform(0.9, 1.7))
        extra_height = 0.2 if y == lower_window_y else 0
        windscreen_half_size = (front_depth, window_half_height + extra_height, 1.08)
        mesh.add_decal(body_paint, (length, y - extra_height / 2, 0), windscreen_half_size, mesh.glass, roundness=0.36)
        if mesh.sample_bernoulli(0.65):
            rear_window_half_size = (0.3, rng.uniform(0.2, 0.4), rng.uniform(0.7, 1))
            mesh.add_decal(body_paint, (0, y + 0.25, 0), rear_window_half_size, mesh.glass, roundness=0.4)
    if mesh.sample_bernoulli(0.5):
        divider_half_size = (front_depth, window_half_height + 0.3, 0.025)
        divider_material = mesh.sample_choice(body_paint, mesh.black)
        mesh.add_decal(body_paint, (length, lower_window_y, 0), divider_half_size, divider_material)
    sign_centre = (length, lower_window_y + window_half_height + 0.2, 0)
    mesh.add_decal(body_paint, sign_centre, (front_depth, 0.17, rng.uniform(0.6, 1)), mesh.black)
    lettering_material = mesh.sample_choice(mesh.amber, mesh.white)
    mesh.add_decal(body_paint, sign_centre, (front_depth, 0.09, 0.58), lettering_material, x_period=-0.1)
    wiper = [(length, lower_window_y - window_half_height - 0.25, 0.7), (length - rake / 3, lower_window_y - 0.1, 0.25)]
    mesh.add_tube(wiper, 0.015, mesh.black, mirror=True)
    return body_paint


def _add_axles(
    mesh: MeshBuilder, body_paint: int, positions: list[float], wheel_radius: float, half_width: float
) -> None:
    """Add a pair of wheels and wheel arches at each x in `positions`."""
    rim_fraction = mesh.rng.uniform(0.5, 0.75)
    spoke_count = mesh.sample_choice(5, 5, 6, 8, 12)
    arch_radius = wheel_radius * 1.18
    for x in positions:
        mesh.add_decal(
            body_paint, (x, wheel_radius, half_width), (arch_radius, arch_radius, 2), mesh.black, roundness=1
        )
        mesh.add_wheel((x, wheel_radius, half_width - 0.1), wheel_radius, 0.13, rim_fraction, spoke_count)


def _add_front_details(mesh: MeshBuilder, body_paint: int, x: float, y: float, half_width: float, depth: float) -> None:
    """Add a grille and headlamps at height `y`, and a bumper and a number plate. Decals reach `depth` behind `x`."""
    rng = mesh.rng
    grille_half_height = rng.uniform(0.05, 0.19)
    grille_half_width = half_width * rng.uniform(0.3, 0.55)
    intake_half_size = (depth, rng.uniform(0.04, 0.1), half_width * rng.uniform(0.4, 0.95))
    mesh.add_decal(body_paint, (x, y - 0.32, 0), intake_half_size, mesh.black, roundness=0.5)
    if mesh.sample_bernoulli(0.85):
        centre = (x, y - grille_half_height / 2, 0.0)
        border_half_size = (depth, grille_half_height + 0.02, grille_half_width + 0.02)
        mesh.add_decal(body_paint, centre, border_half_size, mesh.sample_choice(mesh.metal, mesh.black), roundness=0.55)
        half_size = (depth, grille_half_height, grille_half_width)
        mesh.add_decal(body_paint, centre, half_size, mesh.black, roundness=0.55)
        slat_material = mesh.sample_choice(mesh.metal, mesh.black, body_paint)
        mesh.add_decal(body_paint, centre, half_size, slat_material, roundness=0.55, y_period=rng.uniform(0.04, 0.09))
        mesh.add_decal(body_paint, centre, (depth, 0.05, 0.055), mesh.metal, roundness=1)  # badge
    if mesh.sample_bernoulli(0.3):  # round headlamps
        radius = rng.uniform(0.08, 0.12)
        for z_fraction in (0.76, 0.53)[: mesh.sample_choice(1, 2)]:
            z = half_width * z_fraction
            mesh.add_ellipsoid((x - 0.1, y, z), (0.1, radius, radius), mesh.metal, mirror=True)
            mesh.add_ellipsoid((x - 0.05, y, z), (0.07, radius * 0.85, radius * 0.85), mesh.lamp, mirror=True)
    else:
        centre = (x, y + 0.02, half_width * 0.76)
        roundness = rng.uniform(0.4, 1)
        half_height = rng.uniform(0.06, 0.11)
        border_half_size = (depth * 1.4, half_height + 0.015, half_width * 0.24)
        mesh.add_decal(body_paint, centre, border_half_size, mesh.black, roundness, shear=-1)
        half_size = (depth * 1.35, half_height, half_width * 0.22)
        mesh.add_decal(body_paint, centre, half_size, mesh.lamp, roundness, shear=-1)
    fog_lamp_half_size = (depth, 0.045, rng.uniform(0.04, 0.1))
    fog_lamp_material = mesh.sample_choice(mesh.lamp, mesh.amber, mesh.black)
    mesh.add_decal(body_paint, (x, y - 0.3, half_width * 0.72), fog_lamp_half_size, fog_lamp_material, roundness=0.8)
    _add_number_plate(mesh, x, y - 0.25)


def _add_rear_details(mesh: MeshBuilder, body_paint: int, y: float, half_width: float, depth: float) -> None:
    """Add a boot lid and tail lamps at height `y`, and a bumper, an exhaust and a number plate."""
    rng = mesh.rng
    wide_lamp = (rng.uniform(0.05, 0.1), rng.uniform(0.2, 0.33))
    tall_lamp = (rng.uniform(0.1, 0.22), rng.uniform(0.12, 0.18))
    lamp_half_height, lamp_width_fraction = mesh.sample_choice(wide_lamp, tall_lamp)
    mesh.add_decal(body_paint, (0, y - 0.05, 0), (depth, 0.21, half_width * 0.66), mesh.black, roundness=0.4)
    mesh.add_decal(body_paint, (0, y - 0.04, 0), (depth * 1.1, 0.205, half_width * 0.65), body_paint, roundness=0.4)
    if mesh.sample_bernoulli(0.25):  # round tail lamps
        radius = rng.uniform(0.04, 0.09)
        for z_fraction in (0.74, 0.52)[: mesh.sample_choice(1, 2)]:
            z = half_width * z_fraction
            mesh.add_ellipsoid((0.03, y, z), (0.05, radius + 0.015, radius + 0.015), mesh.metal, mirror=True)
            mesh.add_ellipsoid((0, y, z), (0.05, radius, radius), mesh.red, mirror=True)
    else:
        centre = (0, y, half_width * (0.95 - lamp_width_fraction))
        half_size = (depth, lamp_half_height, half_width * lamp_width_fraction)
        mesh.add_decal(body_paint, centre, half_size, mesh.red, roundness=rng.uniform(0.3, 0.9))
    if mesh.sample_bernoulli(0.25):  # a vent, so that a grille alone does not identify the front
        half_size = (depth, rng.uniform(0.04, 0.12), half_width * rng.uniform(0.4, 0.9))
        mesh.add_decal(body_paint, (0, y, 0), half_size, mesh.black, y_period=mesh.sample_choice(0, 0.05))
    badge_half_size = (depth / 2, 0.02, rng.uniform(0.04, 0.4))
    mesh.add_decal(body_paint, (0, y + 0.07, 0), badge_half_size, mesh.metal, x_period=-0.05)
    indicator_centre = (0, y - 0.03, half_width * (0.9 - lamp_width_fraction))
    indicator_material = mesh.sample_choice(mesh.white, mesh.amber, mesh.red)
    mesh.add_decal(body_paint, indicator_centre, (depth / 2, 0.02, 0.07), indicator_material)
    mesh.add_decal(body_paint, (0, y - 0.5, 0), (depth, rng.uniform(0.04, 0.12), half_width), mesh.black)  # bumper
    exhaust = [(0.3, 0.28, half_width * 0.6), (-0.02, 0.28, half_width * 0.6)]
    mesh.add_tube(exhaust, 0.04, mesh.metal, mirror=mesh.sample_bernoulli(0.4))
    _add_number_plate(mesh, 0, y - mesh.sample_choice(0.05, 0.33))


def _add_number_plate(mesh: MeshBuilder, x: float, y: float) -> None:
    """Add a white or yellow number plate, with probability 0.8."""
    plate_material = mesh.add_material(mesh.sample_choice((0.9, 0.9, 0.9), (0.9, 0.9, 0.9), (0.9, 0.75, 0.1)))
    half_width = mesh.sample_choice(0.16, 0.25)
    if mesh.sample_bernoulli(0.8):
        mesh.add_box((x, y, 0), (0.02, 0.06, half_width), plate_material)
        mesh.add_decal(plate_material, (x, y, 0), (1, 0.035, half_width * 0.85), mesh.black, x_period=-0.04)
