"""Render images of random vehicles at known azimuths."""

import csv
from pathlib import Path

import cv2
import numpy as np

from viewgraph.examples.vehicle import Mesh, make_random_vehicle

WIDTH = 320
HEIGHT = 224
OVERSAMPLING = 2  # per axis, for anti-aliasing
CANVAS_WIDTH = WIDTH * OVERSAMPLING
CANVAS_HEIGHT = HEIGHT * OVERSAMPLING
CAMERA_TARGET = (0, 0.7, 0)  # metres, in the vehicle's frame
SHADOW_COLOUR = (48, 48, 50)


def compute_camera_axes(azimuth: float, elevation: float) -> np.ndarray:
    """Return the (3, 3) camera axes in the object's frame, for `azimuth` and `elevation` in degrees.

    The rows are the image's right, the image's up, and the direction from the object to the camera.
    """
    yaw, pitch = np.radians([azimuth, elevation])
    to_camera = np.array([np.cos(yaw) * np.cos(pitch), np.sin(pitch), -np.sin(yaw) * np.cos(pitch)])
    right = np.array([-np.sin(yaw), 0, -np.cos(yaw)])
    return np.stack([right, np.cross(to_camera, right), to_camera])


def render_vehicle(mesh: Mesh, azimuth: float, rng: np.random.Generator, elevation: float | None = None) -> np.ndarray:
    """Return a (HEIGHT, WIDTH, 3) uint8 RGB image of `mesh`, with a random light, background and camera distance.

    `azimuth` and `elevation` are in degrees. The elevation is random if it is None.
    """
    if elevation is None:
        elevation = rng.uniform(8, 16)
    axes = compute_camera_axes(azimuth, elevation)
    distance = rng.uniform(7, 9)
    quads = np.concatenate([_make_shadow_quad(mesh), mesh.quads])
    camera_quads = (quads - CAMERA_TARGET) @ axes.T - (0, 0, distance)
    screen_quads = _project_to_canvas(camera_quads, fill_fraction=rng.uniform(0.84, 0.94))

    canvas = _render_background(rng)
    cv2.fillConvexPoly(canvas, screen_quads[0], SHADOW_COLOUR)
    canvas = cv2.blur(canvas, (13, 13))
    light_direction = np.array([rng.uniform(-0.4, 0.4), 0.75, 0.55])
    _draw_quads(canvas, mesh, camera_quads[1:], screen_quads[1:], light_direction)
    return cv2.resize(canvas, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)


def render_random_vehicles(count: int, seed: int = 0) -> list[tuple[np.ndarray, float]]:
    """Return (image, azimuth in degrees) for `count` different vehicles."""
    rng = np.random.default_rng(seed)
    azimuths = rng.uniform(0, 360, count)
    return [(render_vehicle(make_random_vehicle(rng), azimuth, rng), azimuth) for azimuth in azimuths]


def write_vehicle_dataset(output_directory: Path, count: int, seed: int = 0) -> None:
    """Write `count` JPEG files to `images/` and their azimuths to `labels.csv`, both in `output_directory`."""
    image_directory = output_directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    with open(output_directory / "labels.csv", "w", newline="") as labels_file:
        writer = csv.writer(labels_file)
        writer.writerow(["file", "azimuth"])
        for index, (image, azimuth) in enumerate(render_random_vehicles(count, seed)):
            file_name = f"vehicle-{index:04}.jpg"
            _, jpeg = cv2.imencode(".jpg", image[..., ::-1])
            (image_directory / file_name).write_bytes(jpeg.tobytes())
            writer.writerow([file_name, f"{azimuth:.1f}"])


def _make_shadow_quad(mesh: Mesh) -> np.ndarray:
    """Return the (1, 4, 3) rectangle on the ground under `mesh`."""
    x, _, z = mesh.quads.max((0, 1))
    return np.array([[[x, 0, z], [x, 0, -z], [-x, 0, -z], [-x, 0, z]]]) * 0.97


def _project_to_canvas(camera_quads: np.ndarray, fill_fraction: float) -> np.ndarray:
    """Return the (n, 4, 2) pixel coordinates of `camera_quads`, centred and spanning `fill_fraction` of the canvas."""
    projected = camera_quads[..., :2] / camera_quads[..., 2:] * (-1, 1)
    minimum = projected.min((0, 1))
    maximum = projected.max((0, 1))
    scale = fill_fraction * min((CANVAS_WIDTH, CANVAS_HEIGHT) / (maximum - minimum))
    centred = projected - (minimum + maximum) / 2
    return np.round(centred * scale + (CANVAS_WIDTH / 2, CANVAS_HEIGHT / 2)).astype(np.int32)


def _render_background(rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 RGB canvas of sky and ground, with low-frequency noise."""
    sky_colour = rng.uniform((150, 175, 200), (215, 225, 250))
    ground_colour = rng.uniform(105, 165) + rng.normal(0, 6, 3)
    horizon_fraction = rng.uniform(0.2, 0.4)
    row_fractions = np.linspace(0, 1, CANVAS_HEIGHT)
    channels = [
        np.interp(row_fractions, [horizon_fraction, horizon_fraction + 0.05], [sky_value, ground_value])
        for sky_value, ground_value in zip(sky_colour, ground_colour, strict=True)
    ]
    noise = cv2.resize(rng.normal(0, 6, (6, 8)), (CANVAS_WIDTH, CANVAS_HEIGHT), interpolation=cv2.INTER_CUBIC)
    return np.clip(np.stack(channels, -1)[:, None] + noise[..., None], 0, 255).astype(np.uint8)


def _draw_quads(
    canvas: np.ndarray, mesh: Mesh, camera_quads: np.ndarray, screen_quads: np.ndarray, light_direction: np.ndarray
) -> None:
    """Draw the front-facing quads of `mesh` on `canvas`, flat-shaded and from back to front."""
    normals = np.cross(camera_quads[:, 2] - camera_quads[:, 0], camera_quads[:, 3] - camera_quads[:, 1])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    brightness = 0.62 + 0.42 * normals @ light_direction
    colours = np.clip(mesh.colours * brightness[:, None] + 22 * normals[:, 1:2], 0, 255)
    centres = camera_quads.mean(1)
    for index in np.argsort(centres[:, 2] + mesh.depth_bias):
        if normals[index] @ centres[index] < 0:
            cv2.fillConvexPoly(canvas, screen_quads[index], colours[index].tolist())
