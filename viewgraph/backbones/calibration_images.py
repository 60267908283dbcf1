"""The images on which int8 activation ranges are calibrated.

They are synthetic, not the user's images, so that every collection gets the same network. Vehicles activate the late
layers as objects do, and random discs activate the early layers as clutter does.

calibration_vehicles.webp holds `letterbox_image(image, 224)` of the 24 images of the demo's
`render_random_vehicles(24, seed=0)`, stacked from top to bottom and saved with Pillow's options `lossless=True,
exact=True, quality=100, method=6`. The file is fixed, so that a change to the demo cannot change a network. Replacing
it changes every stored VGG16 feature, and requires raising CONVERSION_VERSION and CACHE_VERSION.
"""

from importlib.resources import files

import cv2
import numpy as np

from viewgraph.images.decoding import resize_image

VEHICLES_FILE = files("viewgraph") / "backbones/calibration_vehicles.webp"
VEHICLE_COUNT = 24
CLUTTER_IMAGE_COUNT = 8
DISC_COUNT = 3000


def load_calibration_images(image_size: int) -> list[np.ndarray]:
    """Return (image_size, image_size, 3) uint8 RGB images: the vehicles, then the clutter."""
    strip = cv2.imdecode(np.frombuffer(VEHICLES_FILE.read_bytes(), np.uint8), cv2.IMREAD_COLOR_RGB)
    vehicles = np.split(strip, VEHICLE_COUNT)
    rng = np.random.default_rng(0)
    clutter = [_render_clutter(2 * image_size, rng) for _ in range(CLUTTER_IMAGE_COUNT)]
    return [resize_image(image, image_size, image_size) for image in vehicles + clutter]


def _render_clutter(image_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a dead-leaves image: discs of random color, with power-law radii, drawn from largest to smallest."""
    image = np.zeros((image_size, image_size, 3), np.uint8)
    radii = np.sort(3 / np.sqrt(rng.uniform(1e-4, 1, DISC_COUNT)))[::-1]
    for radius in radii:
        center = rng.integers(0, image_size, 2).tolist()
        color = rng.uniform(0, 255, 3).tolist()
        cv2.circle(image, center, int(radius), color, cv2.FILLED)
    return image
