"""Meshes of people, quadrupeds, birds and fish."""

from typing import NamedTuple

import numpy as np

from training.model import Y_AXIS, Z_AXIS, MeshBuilder, Vector3, make_rotation_matrix


class QuadrupedProportions(NamedTuple):
    leg_length: float
    trunk_radius: float
    neck_length: float
    neck_angle: float  # radians above the horizontal
    head_length: float
    muzzle_fraction: float  # of the skull's radius
    ear_length: float
    tail_length: float


HORSE = QuadrupedProportions(0.66, 0.25, 0.55, 0.85, 0.44, 0.6, 0.08, 0.6)
COW = QuadrupedProportions(0.48, 0.3, 0.3, 0.35, 0.38, 0.65, 0.09, 0.6)
DOG = QuadrupedProportions(0.5, 0.22, 0.3, 0.8, 0.36, 0.42, 0.11, 0.45)
CAT = QuadrupedProportions(0.42, 0.2, 0.2, 0.6, 0.23, 0.5, 0.09, 0.7)
SHEEP = QuadrupedProportions(0.38, 0.32, 0.28, 0.6, 0.32, 0.5, 0.08, 0.15)
PETS = (DOG, CAT)


def add_human_figure(
    mesh: MeshBuilder, hip: tuple[float, float], lean: float, hand: Vector3, foot: Vector3, has_helmet: bool = False
) -> None:
    """Add a person, in metres, with the hip at (x, y) and the torso leaning forward by `lean` radians.

    `hand` and `foot` are positions on the side z > 0, which are reflected for the other side.
    """
    rng = mesh.rng
    skin = mesh.add_material(np.array([0.95, 0.7, 0.57]) * rng.uniform(0.35, 1), gloss=0.1)
    shirt = mesh.make_cloth()
    trousers = mesh.make_cloth()
    hair = mesh.sample_choice(mesh.black, mesh.make_brown(gloss=0.1))
    girth_scale = rng.uniform(0.9, 1.2)
    pelvis = np.array([*hip, 0])
    spine_direction = np.array([np.sin(lean), np.cos(lean), 0])
    spine = pelvis + np.outer([0, 0.2, 0.4, 0.5, 0.55], spine_direction)
    mesh.add_tube(spine, np.array([0.115, 0.105, 0.12, 0.105, 0.04]) * girth_scale, shirt, z_scale=1.55, side_count=12)
    mesh.add_ellipsoid(pelvis - (0.01, 0.02, 0), (0.13 * girth_scale, 0.13, 0.18 * girth_scale), trousers)
    mesh.add_tube(pelvis + np.outer([0.5, 0.65], spine_direction), 0.05, skin)  # neck

    forearm_material = mesh.sample_choice(shirt, skin)
    shin_material = mesh.sample_choice(trousers, trousers, skin)
    stride = rng.uniform(-0.18, 0.18)
    for side in (-1, 1):
        shoulder = spine[3] + (0, -0.02, side * 0.19)
        wrist = np.multiply(hand, (1, 1, side)) + rng.normal(0, 0.03, 3)
        elbow = (shoulder + wrist) / 2 + (-0.06, -0.05, side * 0.04)
        mesh.add_tube([spine[3], shoulder, elbow], [0.06, 0.058, 0.045], shirt)
        mesh.add_tube([elbow, wrist], [0.045, 0.03], forearm_material)
        mesh.add_ellipsoid(wrist, (0.045, 0.055, 0.03), skin)

        hip_joint = pelvis + np.array([0, 0, side * 0.09])
        ankle = np.multiply(foot, (1, 1, side)) + np.array([side * stride, 0, 0])
        knee_offset = np.sqrt(max(0.43**2 - ((ankle - hip_joint) ** 2).sum() / 4, 0.001))
        perpendicular = np.array([hip_joint[1] - ankle[1], ankle[0] - hip_joint[0], 0])
        knee = (hip_joint + ankle) / 2 + knee_offset * perpendicular / 0.7
        mesh.add_tube([hip_joint, knee], [0.09 * girth_scale, 0.062], trousers)
        mesh.add_tube([knee, (2 * knee + ankle) / 3, ankle], [0.06, 0.06, 0.04], shin_material)
        mesh.add_ellipsoid(np.add(ankle, (0.06, -0.03, 0)), (0.13, 0.045, 0.05), mesh.black, roundness=0.7)
    _add_human_head(mesh, pelvis + 0.7 * spine_direction + (0.02, 0, 0), skin, hair, has_helmet)


def make_person(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    hand = (rng.uniform(0, 0.35), rng.uniform(0.8, 1.2), rng.uniform(0.15, 0.3))
    lean = rng.uniform(-0.03, 0.15)
    foot = (rng.uniform(-0.03, 0.03), 0.07, rng.uniform(0.08, 0.17))
    add_human_figure(mesh, hip=(0, 0.92), lean=lean, hand=hand, foot=foot)


def add_bystanders(mesh: MeshBuilder) -> None:
    """Add one to three people around a complete object, at random yaws. People are the most frequent occluders."""
    rng = mesh.rng
    vertices = np.concatenate([grid.reshape(-1, 3) for grid in mesh.grids[: mesh.object_grid_count]])
    minimum = vertices.min(0)
    maximum = vertices.max(0)
    centre = (minimum + maximum) / 2
    radii = (maximum - minimum) * 0.6 + 0.25
    mesh.start_context()
    for _ in range(mesh.sample_choice(1, 2, 3)):
        first_grid = len(mesh.grids)
        angle = rng.uniform(0, 2 * np.pi)
        make_person(mesh)
        x, _, z = centre + radii * (np.cos(angle), 0, np.sin(angle))
        _transform_grids(mesh, first_grid, pitch=0, yaw=rng.uniform(0, 2 * np.pi), position=(x, minimum[1], z))


def make_quadruped(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    mesh.elevation_distribution = (-3, 8, 50)
    species = mesh.sample_choice(HORSE, HORSE, COW, DOG, DOG, CAT, SHEEP)
    is_pet = species in PETS
    proportions = QuadrupedProportions(*(np.array(species) * rng.uniform(0.85, 1.15, len(species))))
    radius = proportions.trunk_radius
    grey_coat = mesh.add_material(
        np.full(3, rng.uniform(0.1, 0.9)),
        gloss=0.1,
        noise=0.15,
        frequency=rng.uniform(1, 4),
        pattern_colour=mesh.sample_choice(None, (0.12, 0.08, 0.05)),
    )
    coat = mesh.sample_choice(mesh.make_brown(gloss=rng.uniform(0, 0.4)), grey_coat)
    hair = mesh.sample_choice(coat, mesh.black, mesh.make_brown(gloss=0))
    trunk_y = proportions.leg_length + radius * 0.6
    trunk = [
        (-0.62, trunk_y + 0.04, 0),
        (-0.55, trunk_y + 0.03, 0),
        (-0.38, trunk_y + 0.02, 0),
        (-0.1, trunk_y - 0.01, 0),
        (0.3, trunk_y, 0),
        (0.48, trunk_y + 0.01, 0),
        (0.57, trunk_y + 0.02, 0),
    ]
    mesh.add_tube(trunk, radius * np.array([0.3, 0.72, 0.97, 0.92, 1.05, 0.8, 0.35]), coat, z_scale=0.85, side_count=12)
    _add_quadruped_legs(mesh, proportions, trunk_y, coat, is_pet)

    tail_slope = rng.uniform(-0.4, 0.9) if is_pet else rng.uniform(-1, -0.8)
    tail_rise = tail_slope * proportions.tail_length
    tail = [(-0.58, trunk_y + radius * 0.55, 0.0), (-0.72, trunk_y + radius * 0.5 + tail_rise * 0.15, 0.0)]
    for fraction in (0.55, 1.1):
        tail.append((-0.78 - 0.1 * is_pet, trunk_y + radius / 2 + tail_rise * fraction, rng.uniform(-0.06, 0.06)))
    mesh.add_tube(tail, np.array([0.03, 0.04, 0.055, 0.02]) * (1.5 if species is HORSE else 0.7), hair)

    is_grazing = not is_pet and mesh.sample_bernoulli(0.15)
    neck_angle = -0.7 if is_grazing else proportions.neck_angle + rng.uniform(-0.3, 0.2)
    head_yaw = rng.normal(0, 0.35)
    neck_start = np.array([0.38, trunk_y + radius * 0.2, 0])
    neck_direction = np.array([np.cos(neck_angle), np.sin(neck_angle), -0.3 * head_yaw])
    neck_end = neck_start + (proportions.neck_length + 0.08) * neck_direction
    neck_middle = (neck_start + neck_end) / 2
    skull_radius = rng.uniform(0.1, 0.125) + 0.035 * is_pet
    neck_radii = [radius * 0.85, radius * 0.6, skull_radius * 0.9]
    mesh.add_tube([neck_start, neck_middle, neck_end], neck_radii, coat, z_scale=0.75, side_count=10)
    if species is HORSE:
        mane_offsets = [(-0.14, radius * 0.65, 0), (-0.1, 0.11, 0), (-0.03, 0.1, 0)]
        mesh.add_tube(np.add([neck_start, neck_middle, neck_end], mane_offsets), 0.05, hair)
    first_head_grid = len(mesh.grids)
    _add_quadruped_head(mesh, species, proportions, skull_radius, coat, hair)
    head_pitch = rng.uniform(-0.4, 0.1) if is_pet else rng.uniform(-1.1, -0.5)
    _transform_grids(mesh, first_head_grid, head_pitch, head_yaw, neck_end)


def make_bird(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    body_material = mesh.sample_choice(mesh.make_cloth(), mesh.make_brown(gloss=0))
    wing_material = mesh.sample_choice(mesh.make_cloth(), mesh.make_brown(gloss=0))
    beak_material = mesh.sample_choice(mesh.amber, mesh.black)
    radius = rng.uniform(0.22, 0.33)
    neck_length = mesh.sample_choice(0.15, 0.2, rng.uniform(0.3, 0.8))
    pitch = rng.uniform(0, 0.8)
    leg_length = mesh.sample_choice(0.2, 0.25, 0.7)
    sections = [
        (-0.6, 0, 0.06, 0.06),
        (-0.1, -radius, radius * 0.85, radius * 0.9),
        (0.3, -radius, radius, radius * 0.9),
        (0.5, -0.05, 0.1, 0.08),
    ]
    mesh.add_loft(sections, body_material)
    mesh.add_ellipsoid((-0.7, 0.03, 0), (rng.uniform(0.15, 0.45), 0.025, 0.11), wing_material, roundness=0.7)  # tail
    mesh.is_airborne = mesh.sample_bernoulli(0.25)
    if mesh.is_airborne:
        mesh.elevation_distribution = (-45, 0, 30)
        pitch = 0.1
        wing_tip = (rng.uniform(-0.1, 0.3), rng.uniform(-0.3, 0.9), 1.3)
        mesh.add_wing((0.35, 0.1, 0.1), wing_tip, (0.6, 0.2), wing_material)
    else:
        folded_wing_radii = (0.48, radius * 0.62, 0.09)
        mesh.add_ellipsoid((-0.15, 0.05, radius * 0.7), folded_wing_radii, wing_material, tilt=0.12, mirror=True)
    _transform_grids(mesh, first_grid=0, pitch=pitch, yaw=0, position=(0, 0, 0))

    neck_start = 0.32 * np.array([np.cos(pitch), np.sin(pitch), 0])
    neck_end = np.add(neck_start, (0.14, neck_length * (0.3 if mesh.is_airborne else 1), 0))
    neck_radii = [radius * 0.75, 0.16 - 0.12 * neck_length, 0.1]
    mesh.add_tube([neck_start, (neck_start + neck_end) / 2, neck_end], neck_radii, body_material)
    if not mesh.is_airborne:
        foot_y = -radius - leg_length
        leg = [(0, -radius * 0.6, 0.08), (-0.06, -radius - leg_length / 2, 0.08), (0, foot_y, 0.08)]
        mesh.add_tube(leg, 0.016, beak_material, mirror=True)
        mesh.add_ellipsoid((0.05, foot_y, 0.08), (0.1, 0.012, 0.04), beak_material, mirror=True)
    first_head_grid = len(mesh.grids)
    mesh.add_ellipsoid((0, 0, 0), (0.17, 0.145, 0.135), mesh.sample_choice(body_material, wing_material))
    mesh.add_tube([(0.12, 0, 0), (rng.uniform(0.25, 0.45), -0.03, 0)], [0.055, 0.006], beak_material)
    mesh.add_ellipsoid((0.07, 0.04, 0.11), (0.024, 0.024, 0.02), mesh.black, mirror=True)  # eyes
    _transform_grids(mesh, first_head_grid, pitch=rng.uniform(-0.3, 0.2), yaw=rng.normal(0, 0.35), position=neck_end)


def make_fish(mesh: MeshBuilder) -> None:
    rng = mesh.rng
    mesh.is_airborne = True
    mesh.elevation_distribution = (-25, 5, 40)
    body_material = mesh.make_paint()
    fin_material = mesh.make_paint()
    half_height = rng.uniform(0.2, 0.55)
    half_width = rng.uniform(0.12, 0.22)
    sections = [
        (0.25, -0.06, 0.06, 0.02),
        (0.8, -half_height * 0.8, half_height * 0.8, half_width * 0.7),
        (1.4, -half_height, half_height, half_width),
        (1.8, -half_height * 0.6, half_height * 0.55, half_width * 0.8),
        (2, -0.05, 0.01, 0.03),
    ]
    mesh.add_loft(sections, body_material)
    for sign in (-1, 1):  # the lower, then the upper fins of the tail and of the body
        mesh.add_wing((0.4, 0, 0), (0, sign * rng.uniform(0.25, 0.45), 0), (0.3, 0.1), fin_material)
        fin_tip = (0.8, sign * (half_height + rng.uniform(0.1, 0.3)), 0)
        mesh.add_wing((1.2 + 0.15 * sign, 0, 0), fin_tip, (0.6, 0.2), fin_material)
    pectoral_root = (1.55, -half_height * 0.3, half_width * 0.8)
    pectoral_tip = (1.25, -half_height * 0.6, half_width + 0.3)
    mesh.add_wing(pectoral_root, pectoral_tip, (0.15, 0.15), fin_material)
    eye_centre = (1.77, half_height * 0.15, half_width)
    mesh.add_decal(body_material, eye_centre, (0.06, 0.06, half_width * 0.9), mesh.white, roundness=0.9)
    mesh.add_decal(body_material, eye_centre, (0.04, 0.04, half_width * 0.9), mesh.black, roundness=0.9)
    mesh.add_decal(body_material, (2, -0.03, 0), (0.13, 0.01, 1), mesh.black)  # mouth


def _add_human_head(mesh: MeshBuilder, position: Vector3, skin: int, hair: int, has_helmet: bool) -> None:
    """Add a head centred on `position`, with a random pitch and yaw."""
    rng = mesh.rng
    first_grid = len(mesh.grids)
    mesh.add_ellipsoid((0, 0, 0), (0.095, 0.118, 0.08), skin, roundness=0.9)
    mesh.add_ellipsoid((0.092, -0.012, 0), (0.022, 0.028, 0.016), skin)  # nose
    mesh.add_ellipsoid((0, -0.005, 0.08), (0.016, 0.028, 0.01), skin, mirror=True)  # ears
    mesh.add_ellipsoid((0.083, 0.018, 0.033), (0.01, 0.008, 0.015), mesh.black, mirror=True)  # eyes
    mesh.add_ellipsoid((0.082, 0.04, 0.035), (0.01, 0.004, 0.021), hair, mirror=True)  # eyebrows
    mesh.add_ellipsoid((0.08, -0.058, 0), (0.01, 0.007, 0.025), mesh.add_material((0.5, 0.2, 0.2)))  # mouth
    scalp_radii = np.array([0.103, 0.095, 0.089]) * (1 + 0.2 * has_helmet)
    mesh.add_ellipsoid((-0.022, 0.04, 0), scalp_radii, mesh.make_paint() if has_helmet else hair)
    if mesh.sample_bernoulli(0.35):  # long hair
        mesh.add_ellipsoid((-0.06, -0.06, 0), (0.07, 0.17, 0.1), hair)
    _transform_grids(mesh, first_grid, pitch=rng.uniform(-0.2, 0.1), yaw=rng.normal(0, 0.25), position=position)


def _add_quadruped_legs(
    mesh: MeshBuilder, proportions: QuadrupedProportions, trunk_y: float, coat: int, is_pet: bool
) -> None:
    """Add four legs, each with a random stride, and paws if `is_pet` or hooves otherwise."""
    rng = mesh.rng
    trunk_radius = proportions.trunk_radius
    shin_radius = rng.uniform(0.035, 0.05) + 0.012 * is_pet
    foot_material = coat if is_pet else mesh.black
    for side in (-1, 1):
        z = side * trunk_radius * 0.48
        for x, thigh_fraction, joint_offset in ((0.36, 0.5, 0.02), (-0.42, 0.72, -0.13)):  # foreleg, hind leg
            stride = rng.normal(0, 0.08)
            path = [
                (x, trunk_y + 0.05, z * 0.7),
                (x + 0.01, trunk_y - trunk_radius * 0.6, z),
                (x + joint_offset + stride / 2, proportions.leg_length * 0.55, z),
                (x + joint_offset + stride * 0.7, proportions.leg_length * 0.42, z),
                (x + joint_offset * 0.7 + stride, 0.04, z),
            ]
            thigh_radius = trunk_radius * thigh_fraction
            radii = [thigh_radius, thigh_radius * 0.75, shin_radius * 1.25, shin_radius, shin_radius * 0.85]
            mesh.add_tube(path, radii, coat, z_scale=0.8)
            foot_centre = np.add(path[-1], (0.02, -0.01, 0))
            mesh.add_ellipsoid(foot_centre, (shin_radius * 1.4, 0.04, shin_radius), foot_material, roundness=0.7)


def _add_quadruped_head(
    mesh: MeshBuilder,
    species: QuadrupedProportions,
    proportions: QuadrupedProportions,
    skull_radius: float,
    coat: int,
    hair: int,
) -> None:
    """Add a head at the origin. `proportions` is this animal's random variation of `species`."""
    is_pet = species in PETS
    length = proportions.head_length
    muzzle_fraction = proportions.muzzle_fraction
    mesh.add_ellipsoid((0.03, 0, 0), (skull_radius * 1.2, skull_radius, skull_radius * 0.9), coat)
    muzzle = [(0.05, 0, 0), (length * 0.6, -0.025, 0), (length * 0.88, -0.035, 0), (length * 0.96, -0.035, 0)]
    muzzle_radii = skull_radius * np.array([0.9, muzzle_fraction * 1.1, muzzle_fraction, muzzle_fraction * 0.6])
    mesh.add_tube(muzzle, muzzle_radii, coat, z_scale=0.9, side_count=10)
    nose_radius = skull_radius * muzzle_fraction * (0.5 if is_pet else 0.75)
    mesh.add_ellipsoid((length * 0.93, -0.02, 0), np.full(3, nose_radius), mesh.black)
    eye_centre = (0.03 + skull_radius * 0.72, skull_radius * 0.45, skull_radius * 0.56)
    mesh.add_ellipsoid(eye_centre, (0.02, 0.02, 0.02), mesh.black, mirror=True)

    ear_root = np.array([-0.02, skull_radius * 0.65, skull_radius * 0.55])
    has_drooping_ears = species in (COW, SHEEP) or (species is DOG and mesh.sample_bernoulli(0.5))
    ear_direction = (0, mesh.rng.uniform(-1.2, 0.3), 1.2) if has_drooping_ears else (-0.4, 1.3, 0.35)
    ear = ear_root + np.outer([0, 0.8, 1.4], ear_direction) * proportions.ear_length
    mesh.add_tube(ear, [0.04 + 0.02 * is_pet, 0.035, 0.005], mesh.sample_choice(coat, hair), mirror=True)
    if species is COW and mesh.sample_bernoulli(0.5):
        horn = np.add(ear_root, [(0, 0, 0), (0, 0.06, 0.1), (0.04, 0.16, 0.11)])
        mesh.add_tube(horn, [0.025, 0.02, 0.004], mesh.white, mirror=True)


def _transform_grids(mesh: MeshBuilder, first_grid: int, pitch: float, yaw: float, position: Vector3) -> None:
    """Rotate the grids from index `first_grid` onward about the origin, in radians, then translate by `position`."""
    rotation = make_rotation_matrix(Z_AXIS, pitch) @ make_rotation_matrix(Y_AXIS, yaw)
    mesh.grids[first_grid:] = [grid @ rotation + position for grid in mesh.grids[first_grid:]]
