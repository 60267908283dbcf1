"""Meshes of seats, screens, shoes and appliances, in metres."""

import numpy as np

from training.families.creatures import add_human_figure
from training.model import MeshBuilder, make_superellipse


def make_chair(mesh: MeshBuilder) -> None:
    seat_y = _add_frame_seat(mesh, half_width=mesh.rng.uniform(0.19, 0.27))
    _add_seat_occluders(mesh, seat_y)


def make_office_chair(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    cushion_material = mesh.sample_choice(mesh.black, mesh.make_cloth())
    seat_y = rng.uniform(0.45, 0.53)
    backrest_half_height = rng.uniform(0.17, 0.36)
    mesh.add_ellipsoid((0, seat_y, 0), (0.25, 0.05, 0.25), cushion_material, roundness=0.55)
    mesh.add_ellipsoid(
        centre=(-0.28, seat_y + backrest_half_height + rng.uniform(0.04, 0.14), 0),
        radii=(0.045, backrest_half_height, rng.uniform(0.19, 0.26)),
        material=cushion_material,
        roundness=rng.uniform(0.4, 0.8),
        tilt=rng.uniform(0.03, 0.25),
    )
    backrest_support = [(0, seat_y - 0.06, 0), (-0.3, seat_y - 0.05, 0), (-0.34, seat_y + 0.3, 0)]
    mesh.add_tube(backrest_support, 0.016, mesh.black, z_scale=2)
    mesh.add_tube([(0, seat_y, 0), (0, 0.1, 0)], 0.028, mesh.black)  # column
    for x, z in make_superellipse(5) * 0.3:  # legs and castors
        mesh.add_tube([(0, 0.13, 0), (x, 0.07, z)], 0.02, mesh.black)
        mesh.add_ellipsoid((x, 0.03, z), (0.03, 0.03, 0.025), mesh.black)
    if mesh.sample_bernoulli(0.7):
        armrest_y = seat_y + 0.22
        armrest = [(0.08, seat_y, 0.26), (0.14, seat_y + 0.2, 0.29), (0.05, armrest_y, 0.29), (-0.26, armrest_y, 0.26)]
        mesh.add_tube(armrest, 0.018, mesh.black, mirror=True, z_scale=1.6)
    _add_seat_occluders(mesh, seat_y)


def make_armchair(mesh: MeshBuilder) -> None:
    seat_y = _add_upholstered_seat(mesh, seat_count=1)
    _add_seat_occluders(mesh, seat_y)


def make_sofa(mesh: MeshBuilder) -> None:
    if mesh.sample_bernoulli(0.25):  # a bench
        seat_y = _add_frame_seat(mesh, half_width=mesh.rng.uniform(0.5, 0.9))
    else:
        seat_y = _add_upholstered_seat(mesh, seat_count=mesh.sample_choice(2, 3))
    _add_seat_occluders(mesh, seat_y)


def make_screen(mesh: MeshBuilder) -> None:
    """Add a laptop, a flat-panel monitor or a CRT television."""
    rng = mesh.rng
    mesh.elevation_distribution = (-3, 15, 40)
    case_material = mesh.sample_choice(mesh.black, mesh.metal, mesh.make_paint())
    half_width = rng.uniform(0.25, 0.36)
    style = mesh.sample_choice("laptop", "flat_panel", "crt")
    lit_material = mesh.add_material(
        mesh.sample_colour() * 1.3,
        gloss=0.4,
        noise=0.2,
        frequency=rng.uniform(2, 8),
        pattern_colour=mesh.sample_colour(),
    )
    display_material = mesh.sample_choice(mesh.glass, lit_material)
    tilt = rng.uniform(0.1, 0.45) if style == "laptop" else 0
    x = -0.2 * np.sin(tilt)
    y = 0.2 if style == "laptop" else 0.33
    bezel_width = rng.uniform(0.012, 0.04)
    mesh.add_box((x, y, 0), (0.014, 0.21, half_width), case_material, tilt)
    mesh.add_box(
        (x + 0.012, y + 0.004, 0), (0.006, 0.21 - bezel_width, half_width - bezel_width), display_material, tilt
    )
    if style == "laptop":  # base, keys and touchpad
        mesh.add_box((0.21, 0, 0), (0.21, 0.012, half_width), case_material)
        for row in range(5):
            for z in np.linspace(0.025, half_width - 0.05, 5):
                mesh.add_box((0.06 + 0.042 * row, 0.012, z), (0.016, 0.005, half_width / 14), mesh.black, mirror=True)
        mesh.add_box((0.34, 0.01, 0), (0.04, 0.004, 0.07), mesh.metal)
    else:  # housing, vent and stand
        half_depth = 0.2 if style == "crt" else 0.025
        sections = [(-2 * half_depth, 0.17, 0.42, half_width * 0.55), (0, 0.13, 0.53, half_width * 0.95)]
        mesh.add_loft(sections, case_material, roundness=0.2, ring_count=4)
        vent_half_size = (half_depth, 0.04, half_width / 2)
        mesh.add_decal(case_material, (-2 * half_depth, 0.36, 0), vent_half_size, mesh.black, y_period=0.015)
        mesh.add_box((-0.06, 0.15, 0), (0.015, 0.15, 0.04), case_material)
        mesh.add_ellipsoid((-0.03, 0, 0), (0.11, 0.012, 0.15), case_material, roundness=0.6)


def make_shoe(mesh: MeshBuilder) -> None:
    mesh.elevation_distribution = (0, 20, 50)
    upper_material = mesh.sample_choice(mesh.make_cloth(), mesh.make_brown(), mesh.make_paint())
    sole_material = mesh.sample_choice(mesh.white, mesh.black)
    collar_y = mesh.sample_choice(0.35, 0.4, 0.55, 0.9)
    profile = [  # (x, top y, half width)
        (0, 0.25, 0.06),
        (0.08, collar_y, 0.13),
        (0.36, collar_y, 0.15),
        (0.46, 0.33, 0.16),
        (0.72, 0.21, 0.19),
        (0.93, 0.16, 0.13),
        (1, 0.11, 0.04),
    ]
    upper_sections = [(x, 0.03, top, half_width) for x, top, half_width in profile]
    mesh.add_loft(upper_sections, upper_material, roundness=0.6, taper=0.3)
    sole_sections = [(x * 1.03 - 0.015, 0, 0.09 - 0.03 * x, half_width + 0.01) for x, _, half_width in profile]
    mesh.add_loft(sole_sections, sole_material, roundness=0.3)
    mesh.add_decal(upper_material, (0.22, collar_y, 0), (0.16, 0.1, 0.085), mesh.black, roundness=0.8)  # opening
    logo_paint = mesh.make_paint()
    stripe_period = mesh.sample_choice(0, 0.08)
    mesh.add_decal(upper_material, (0.42, 0.17, 0.15), (0.14, 0.07, 0.1), logo_paint, shear=0.6, x_period=stripe_period)
    lace_count = mesh.sample_choice(0, 4, 6)
    for x in np.linspace(0.44, 0.7, lace_count):
        y = np.interp(x, [0.36, 0.46, 0.72], [collar_y, 0.33, 0.21])
        mesh.add_tube([(x, y - 0.02, -0.07), (x + 0.01, y + 0.01, 0), (x, y - 0.02, 0.07)], 0.009, sole_material)


def make_appliance(mesh: MeshBuilder) -> None:
    """Add a case with drawers, a window and knobs, a lens or a keyboard at the front, and at most a vent behind."""
    rng = mesh.rng
    mesh.elevation_distribution = (-3, 15, 40)
    case_material = mesh.sample_choice(mesh.make_paint(), mesh.make_brown(), mesh.white)
    half_depth = rng.uniform(0.15, 0.4)
    half_height = rng.uniform(0.25, 0.7)
    half_width = rng.uniform(0.3, 0.6)
    case_radii = (half_depth, half_height, half_width)
    mesh.add_ellipsoid((0, half_height, 0), case_radii, case_material, roundness=rng.uniform(0.06, 0.2))
    vent_half_size = (0.03, half_height * 0.2, half_width * 0.6)
    vent_material = mesh.sample_choice(case_material, mesh.black)
    mesh.add_decal(case_material, (-half_depth, half_height * 0.6, 0), vent_half_size, vent_material, y_period=0.04)
    style = mesh.sample_choice("drawers", "window", "lens", "keyboard")
    knob_material = mesh.sample_choice(mesh.metal, mesh.black)
    match style:
        case "drawers":
            drawer_count = mesh.sample_choice(2, 3, 4)
            drawer_half_size = (0.015, half_height / drawer_count * 0.85, half_width * 0.9)
            for y in (np.arange(drawer_count) * 2 + 1) * half_height / drawer_count:
                mesh.add_box((half_depth, y, 0), drawer_half_size, case_material)
                handle_centre = (half_depth + 0.03, y, half_width * 0.45)
                mesh.add_ellipsoid(handle_centre, (0.02, 0.018, 0.05), knob_material, mirror=True)
        case "window":
            window_centre = (half_depth, half_height * 0.8, 0)
            window_radii = (0.02, half_height * 0.6, half_width * 0.75)
            mesh.add_ellipsoid(window_centre, window_radii, mesh.glass, roundness=mesh.sample_choice(0.15, 1))
            for z_fraction in (0.25, 0.7):
                knob_centre = (half_depth, half_height * 1.7, half_width * z_fraction)
                mesh.add_ellipsoid(knob_centre, (0.04, 0.035, 0.035), knob_material, mirror=True)
        case "lens":
            radius = min(half_height, half_width) * rng.uniform(0.5, 0.8)
            lens_centre = (half_depth + rng.uniform(0.03, 0.5), half_height, 0)
            mesh.add_tube([(0, half_height, 0), lens_centre], radius, knob_material, side_count=16)
            mesh.add_ellipsoid(lens_centre, (0.03, radius * 0.75, radius * 0.75), mesh.glass)
        case "keyboard":
            mesh.add_box((half_depth + 0.1, half_height, 0), (0.13, 0.04, half_width), case_material)
            mesh.add_box((half_depth + 0.12, half_height + 0.04, 0), (0.1, 0.01, half_width * 0.92), mesh.white)
            for z in np.linspace(0.03, half_width * 0.85, 8):
                mesh.add_box((half_depth + 0.08, half_height + 0.055, z), (0.06, 0.008, 0.01), mesh.black, mirror=True)


def _add_frame_seat(mesh: MeshBuilder, half_width: float) -> float:
    """Add a four-legged chair or bench, and return the height of its seat."""
    rng = mesh.rng
    frame_material = mesh.sample_choice(mesh.make_brown(), mesh.make_brown(), mesh.make_paint(), mesh.metal, mesh.black)
    seat_y = rng.uniform(0.4, 0.48)
    leg_splay = rng.uniform(0, 0.06)
    cushion_material = mesh.sample_choice(frame_material, mesh.make_cloth())
    leg_radius = rng.uniform(0.012, 0.026)
    mesh.add_box((0, seat_y - 0.03, 0), (0.21, rng.uniform(0.01, 0.035), half_width), frame_material)
    cushion_radii = (0.23, rng.uniform(0.012, 0.04), half_width + 0.01)
    mesh.add_ellipsoid((0.01, seat_y, 0), cushion_radii, cushion_material, roundness=rng.uniform(0.2, 0.6))
    is_folding = mesh.sample_bernoulli(0.12)
    rung_y = rng.uniform(0.12, 0.28)
    for x in (-0.2, 0.19):
        foot_x = -x * 1.2 if is_folding else x + np.sign(x) * leg_splay
        leg = [(x, seat_y, half_width - 0.02), (foot_x, 0, half_width - 0.02 + leg_splay / 2)]
        mesh.add_tube(leg, [leg_radius, leg_radius * 0.75], frame_material, mirror=True)
    if mesh.sample_bernoulli(0.55):
        mesh.add_tube([(-0.21, rung_y, half_width), (0.2, rung_y, half_width)], 0.01, frame_material, mirror=True)
        mesh.add_tube([(0.2, rung_y + 0.05, -half_width), (0.2, rung_y + 0.05, half_width)], 0.01, frame_material)
    if mesh.sample_bernoulli(0.35):
        armrest = [(-0.25, seat_y + 0.23, half_width), (0.21, seat_y + 0.22, half_width + 0.03)]
        mesh.add_tube(armrest, 0.016, frame_material, mirror=True, z_scale=1.6)
        armrest_support = [(0.17, seat_y + 0.22, half_width + 0.03), (0.17, seat_y, half_width)]
        mesh.add_tube(armrest_support, leg_radius * 0.8, frame_material, mirror=True)
    backrest_height = rng.uniform(0.35, 0.62)
    backrest_slope = rng.uniform(0.05, 0.3)
    _add_backrest(mesh, seat_y, backrest_height, half_width - 0.015, backrest_slope, frame_material, cushion_material)
    return seat_y


def _add_backrest(
    mesh: MeshBuilder,
    seat_y: float,
    height: float,
    half_width: float,
    slope: float,
    frame_material: int,
    cushion_material: int,
) -> None:
    """Add a curved backrest in a random style. It leans back by `slope` per unit of height."""
    rng = mesh.rng
    curve_depth = rng.uniform(0, 0.06)
    arch_height = mesh.sample_choice(0, 0.02, rng.uniform(0, 0.1))

    def compute_point(y_fraction: float, z_fraction: float) -> tuple[float, float, float]:
        """Return the point of the backrest at fractions of `height` and of `half_width`."""
        parabola = 1 - z_fraction**2
        x = -0.21 - slope * y_fraction * height - curve_depth * parabola
        y = seat_y + y_fraction * (height + arch_height * parabola)
        return x, y, z_fraction * half_width

    def add_rail(y_fraction: float, half_height: float, half_thickness: float, material: int) -> None:
        section_axes = np.array([(half_thickness, 0, 0), (-slope * half_height, half_height, 0)])
        section = make_superellipse(8, roundness=0.4) @ section_axes
        centres = np.array([compute_point(y_fraction, z) for z in (-1.02, -1, -0.5, 0, 0.5, 1, 1.02)])
        section_scales = np.array([0, 1, 1, 1, 1, 1, 0])  # the end rings collapse into caps
        mesh.add_grid(centres[:, None] + section * section_scales[:, None, None], material)

    style = mesh.sample_choice("ladder", "spindles", "spindles", "splat", "panel", "panel")
    post = [compute_point(0, 1), compute_point(rng.uniform(1, 1.08), 1)]
    mesh.add_tube(post, rng.uniform(0.013, 0.023), frame_material, mirror=True)
    if style == "panel":
        height_fraction = rng.uniform(0.2, 0.48)
        add_rail(1.02 - height_fraction, height_fraction * height, rng.uniform(0.012, 0.04), cushion_material)
        return
    add_rail(0.95, rng.uniform(0.018, 0.05), 0.012, frame_material)
    if style == "ladder":
        for y_fraction in np.linspace(0.3, 0.95, mesh.sample_choice(2, 3, 4))[:-1]:
            add_rail(y_fraction, rng.uniform(0.018, 0.03), 0.009, frame_material)
        return
    bottom_fraction = mesh.sample_choice(0, 0.2)
    add_rail(bottom_fraction, 0.016, 0.01, frame_material)
    z_fractions = np.linspace(-1, 1, mesh.sample_choice(5, 6, 8))[1:-1] if style == "spindles" else [0]
    for z_fraction in z_fractions:
        path = [compute_point(bottom_fraction, z_fraction), compute_point(0.95, z_fraction)]
        mesh.add_tube(path, 0.009, frame_material, z_scale=rng.uniform(1, 2) if style == "spindles" else 7)


def _add_upholstered_seat(mesh: MeshBuilder, seat_count: int) -> float:
    """Add an armchair or a sofa for `seat_count` people, and return the height of its seat."""
    rng = mesh.rng
    fabric = mesh.sample_choice(mesh.make_cloth(), mesh.make_cloth(), mesh.make_brown())
    roundness = rng.uniform(0.2, 0.6)
    cushion_half_width = rng.uniform(0.24, 0.32)
    half_width = cushion_half_width * seat_count
    base_y = mesh.sample_choice(0.03, 0.08, 0.22)
    height = rng.uniform(0.75, 1.1)
    arm_half_width = rng.uniform(0.05, 0.13)
    arm_z = half_width + arm_half_width
    backrest_tilt = rng.uniform(0.05, 0.28)
    armrest_y = rng.uniform(0.53, 0.68)
    mesh.add_ellipsoid((0, (base_y + 0.35) / 2, 0), (0.38, (0.35 - base_y) / 2, arm_z), fabric, roundness=0.2)
    backrest_radii = (rng.uniform(0.06, 0.12), (height - 0.2) / 2, arm_z)
    mesh.add_ellipsoid((-0.38, (height + 0.2) / 2, 0), backrest_radii, fabric, roundness, backrest_tilt)
    for z in (np.arange(seat_count) * 2 + 1 - seat_count) * cushion_half_width:
        mesh.add_ellipsoid((0.08, 0.41, z), (0.34, 0.08, cushion_half_width), fabric, roundness)
        if seat_count > 1 or mesh.sample_bernoulli(0.4):
            back_cushion_centre = (-0.27, (height + 0.48) / 2, z)
            back_cushion_radii = (0.1, (height - 0.44) / 2, cushion_half_width)
            mesh.add_ellipsoid(back_cushion_centre, back_cushion_radii, fabric, roundness=0.55, tilt=backrest_tilt)
    if mesh.sample_bernoulli(0.9):
        arm_radii = (0.39, (armrest_y - base_y) / 2, arm_half_width)
        mesh.add_ellipsoid((0, (armrest_y + base_y) / 2, arm_z), arm_radii, fabric, roundness * 0.7, mirror=True)
        if mesh.sample_bernoulli(0.5):
            rolled_arm = [(-0.35, armrest_y, arm_z), (0.39, armrest_y - 0.03, arm_z)]
            mesh.add_tube(rolled_arm, arm_half_width * 1.15, fabric, mirror=True, side_count=12)
    if mesh.sample_bernoulli(0.35):
        pillow_centre = (-0.12, 0.62, rng.uniform(-0.6, 0.6) * half_width)
        mesh.add_ellipsoid(pillow_centre, (0.07, 0.18, 0.19), mesh.make_cloth(), roundness=0.6, tilt=0.4)
    for x in (-0.33, 0.32):  # legs
        mesh.add_tube([(x, 0.25, half_width), (x, 0, half_width)], [0.035, 0.02], mesh.make_brown(), mirror=True)
    return 0.47


def _add_seat_occluders(mesh: MeshBuilder, seat_y: float) -> None:
    """Set a seat's camera elevations, and randomly add a person or a cushion at `seat_y` and a table in front."""
    rng = mesh.rng
    mesh.elevation_distribution = (0, 18, 45)
    mesh.start_context()
    if mesh.sample_bernoulli(0.22):
        add_human_figure(
            mesh,
            hip=(-0.08, seat_y + 0.12),
            lean=rng.uniform(-0.15, 0.2),
            hand=(0.25, seat_y + 0.22, 0.17),
            foot=(0.42, 0.07, 0.12),
        )
    elif mesh.sample_bernoulli(0.15):
        cushion_radii = (rng.uniform(0.1, 0.2), rng.uniform(0.06, 0.2), rng.uniform(0.1, 0.22))
        mesh.add_ellipsoid((0.03, seat_y + 0.1, 0), cushion_radii, mesh.make_cloth(), roundness=rng.uniform(0.5, 1))
    if mesh.sample_bernoulli(0.25):
        table_material = mesh.sample_choice(mesh.make_brown(), mesh.make_cloth())
        table_x = rng.uniform(0.55, 0.85)
        half_width = rng.uniform(0.4, 0.7)
        mesh.add_box((table_x, 0.74, 0), (0.42, mesh.sample_choice(0.02, 0.04), half_width), table_material)
        for leg_offset in (-0.35, 0.35):
            leg_centre = (table_x + leg_offset, 0.37, half_width - 0.06)
            mesh.add_box(leg_centre, (0.025, 0.37, 0.025), table_material, mirror=True)
