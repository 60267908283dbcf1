"""Pixel-level matching of near-duplicate thumbnails."""

from itertools import combinations

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.sets import make_near_duplicate
from viewgraph.examples.render import render_random_vehicles, render_vehicle
from viewgraph.examples.vehicle import Mesh, make_random_vehicle
from viewgraph.images.decoding import decode_image, encode_jpeg, limit_image_size
from viewgraph.images.near_duplicates import is_near_duplicate
from viewgraph.inference.predictor import THUMBNAIL_SIZE

PRODUCT_COLORS = [
    *((20, 20, 20), (54, 58, 62), (20, 28, 70), (80, 50, 30), (90, 22, 38), (22, 60, 35), (75, 75, 35)),
    *((128, 128, 128), (190, 30, 30), (40, 80, 180), (215, 195, 160)),
]


def encode_thumbnail(image):
    return encode_jpeg(limit_image_size(image, THUMBNAIL_SIZE))


def is_match(first, second):
    return is_near_duplicate(encode_thumbnail(first), encode_thumbnail(second))


def render_in_fixed_scene(mesh, azimuth):
    return render_vehicle(mesh, azimuth, np.random.default_rng(0))


def test_resized_recompressed_and_cropped_copies_match():
    rng = np.random.default_rng(0)
    match_count = 0
    for image, _ in render_random_vehicles(20):
        altered = np.asarray(make_near_duplicate(Image.fromarray(image), rng))
        match_count += is_match(image, decode_image(encode_jpeg(altered, 45)))
    assert match_count >= 19


@pytest.mark.parametrize("azimuth", [0, 40, 90, 200])
def test_consecutive_turntable_frames_do_not_match(azimuth):
    mesh = make_random_vehicle(np.random.default_rng(1))
    assert not is_match(render_in_fixed_scene(mesh, azimuth), render_in_fixed_scene(mesh, azimuth + 6))


def test_same_view_with_different_paint_does_not_match():
    mesh = make_random_vehicle(np.random.default_rng(1))
    red, blue = (Mesh(mesh.quads, mesh.colours * tint, mesh.depth_bias) for tint in ([1, 0.4, 0.4], [0.4, 0.4, 1]))
    assert not is_match(render_in_fixed_scene(red, 40), render_in_fixed_scene(blue, 40))


@pytest.mark.parametrize("radii", [(130, 80), (50, 30)], ids=["large", "small"])
def test_color_variants_on_white_background_do_not_match(radii):
    [(texture, _)] = render_random_vehicles(1)
    shading = 0.6 + 0.5 * texture.mean(2, keepdims=True) / 255
    mask = cv2.ellipse(np.zeros(shading.shape[:2]), (160, 112), radii, 10, 0, 360, 1, -1)[..., None]
    images = [(255 * (1 - mask) + mask * shading * color).astype(np.uint8) for color in PRODUCT_COLORS]
    thumbnails = [encode_thumbnail(image) for image in images]
    assert not any(is_near_duplicate(first, second) for first, second in combinations(thumbnails, 2))


def test_blank_images_of_different_colors_do_not_match():
    assert not is_match(np.zeros((99, 99, 3), np.uint8), np.full((99, 99, 3), 255, np.uint8))
