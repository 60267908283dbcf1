"""Plane homographies, checked against an independent camera model, and the hill climb over hypotheses."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from viewgraph.examples.render import compute_camera_axes
from viewgraph.graph.planes import CORNER_FOLD_DEGREES, GRID_DEGREES, hill_climb, list_hypotheses
from viewgraph.images.homography import (
    PlaneHypothesis,
    Turn,
    compute_homographies,
    compute_outline,
    compute_turn_homographies,
    transform_points,
    warp_image,
)

IMAGE_SIZE = 224
FOCAL_LENGTH = 1.5 * IMAGE_SIZE
HYPOTHESES = st.sampled_from(list_hypotheses(0) + list_hypotheses(CORNER_FOLD_DEGREES))
TURNS = st.sampled_from([Turn(30), Turn(-30), Turn(0, 15), Turn(0, -15)])


def project_points(points, azimuth, elevation=0):
    """Project (n, 3) object coordinates with the example renderer's camera, which shares no code with the warps."""
    right, up, forward = (points @ compute_camera_axes(azimuth, elevation).T).T
    return np.column_stack([right, -up]) * FOCAL_LENGTH / (1 - forward)[:, None] + (IMAGE_SIZE - 1) / 2


def test_front_points_to_image_left_at_azimuth_90():
    assert project_points(np.array([[0.3, 0, 0]]), 90)[0, 0] < 20


@given(HYPOTHESES, TURNS, st.floats(0, 360))
def test_turn_homography_equals_projection_at_increased_azimuth_or_elevation(plane, turn, azimuth):
    yaw, pitch, fold = np.radians(plane)
    right, up = np.random.default_rng(0).uniform(-0.2, 0.2, (2, 20))
    # A face oriented left is nearer to the camera on its right, and one oriented up is farther at its top.
    forward = right * np.tan(yaw - np.sign(right) * fold) - up * np.tan(pitch) / np.cos(yaw)
    points = np.column_stack([right, up, forward]) @ compute_camera_axes(azimuth, 0)

    actual = transform_points(project_points(points, azimuth), compute_turn_homographies(plane, turn))

    assert actual == pytest.approx(project_points(points, azimuth + turn.left_degrees, turn.up_degrees), abs=1e-6)


@given(HYPOTHESES, TURNS, st.floats(0.3, 3))
def test_warped_outline_is_centered_and_fills_letterbox(plane, turn, aspect_ratio):
    outline = compute_outline(aspect_ratio, compute_homographies(plane, turn, aspect_ratio))
    assert outline.min(0) + outline.max(0) == pytest.approx([IMAGE_SIZE - 1, IMAGE_SIZE - 1])
    assert np.ptp(outline, axis=0).max() == pytest.approx(IMAGE_SIZE - 1)


@pytest.mark.parametrize("turn", [Turn(30), Turn(-30), Turn(0, 15)])
def test_warp_image_maps_each_half_by_its_own_face(turn):
    x_coordinates, y_coordinates = np.meshgrid(np.arange(IMAGE_SIZE), np.arange(IMAGE_SIZE))
    coordinate_image = np.dstack([x_coordinates, y_coordinates, np.zeros_like(x_coordinates)]).astype(np.uint8)
    warp = compute_homographies(PlaneHypothesis(12, 12, CORNER_FOLD_DEGREES), turn, 1)
    points = np.random.default_rng(0).uniform(20, 200, (50, 2))
    x, y = transform_points(points, warp).round().astype(int).T
    assert warp_image(coordinate_image, warp)[y, x, :2] == pytest.approx(points, abs=3)


def test_grid_has_81_planes():
    assert len(set(list_hypotheses(0))) == 81


@given(st.sampled_from(GRID_DEGREES), st.sampled_from(GRID_DEGREES))
def test_hill_climb_finds_single_peak_in_few_distinct_evaluations(yaw, pitch):
    evaluated = []

    def compute_realism(plane):
        evaluated.append(plane)
        return -np.hypot(plane.yaw - yaw, plane.pitch - pitch)

    search = hill_climb(0, ["yaw", "pitch"])
    realisms = {}
    with contextlib.suppress(StopIteration):
        (hypothesis,) = next(search)
        while True:
            realisms[hypothesis] = compute_realism(hypothesis)
            (hypothesis,) = search.send(realisms[hypothesis])

    assert max(realisms, key=realisms.get) == PlaneHypothesis(yaw, pitch)
    assert len(evaluated) == len(set(evaluated)) <= 11
