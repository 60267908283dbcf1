"""Datasets derived from a labelled dataset, which is a directory with `images/` and `labels.csv`.

Each `write_` function replaces `output_directory`, and returns it.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from viewgraph.images.labels import read_labels

OUTLIER_FRACTION = 1 / 6  # of the original images
DUPLICATE_FRACTION = 1 / 18  # of the original images
CLOSE_UP_FRACTION = 0.2  # of the outliers
IMAGES_PER_DIRECTORY = 1000

# The file name prefixes of the images that `write_noisy_dataset` adds. A near-duplicate's prefix is followed by the
# name of its original.
UNRELATED_PREFIX = "unrelated-"
CLOSE_UP_PREFIX = "close-up-"
DUPLICATE_PREFIX = "duplicate-"


def write_sampled_dataset(source_directory: Path, output_directory: Path, image_count: int | None = None) -> Path:
    """Copy a random sample of `image_count` images or, by default, all of them."""
    azimuths = pd.Series(read_labels(source_directory / "labels.csv"))
    azimuths = azimuths.sample(min(image_count or len(azimuths), len(azimuths)), random_state=0)
    _create_dataset(output_directory, azimuths.to_dict())
    for name in azimuths.index:
        shutil.copyfile(source_directory / "images" / name, output_directory / "images" / name)
    return output_directory


def write_mirrored_dataset(source_directory: Path, output_directory: Path) -> Path:
    """Flip every image horizontally, and negate its azimuth."""
    azimuths = read_labels(source_directory / "labels.csv")
    _create_dataset(output_directory, {name: -azimuth % 360 for name, azimuth in azimuths.items()})
    for name in azimuths:
        image = Image.open(source_directory / "images" / name)
        ImageOps.mirror(image).save(output_directory / "images" / name, quality=95)
    return output_directory


def write_noisy_dataset(source_directory: Path, output_directory: Path, unrelated_directories: Sequence[Path]) -> Path:
    """Copy the dataset and add, without labels, images from `unrelated_directories`, close-ups and near-duplicates."""
    rng = np.random.default_rng(0)
    image_directory = write_sampled_dataset(source_directory, output_directory) / "images"
    originals = sorted(image_directory.iterdir())
    close_up_count = round(len(originals) * OUTLIER_FRACTION * CLOSE_UP_FRACTION)
    unrelated_count = round(len(originals) * OUTLIER_FRACTION) - close_up_count
    duplicate_count = round(len(originals) * DUPLICATE_FRACTION)

    unrelated_files = sorted(file for directory in unrelated_directories for file in directory.rglob("*.jpg"))
    for index, file_index in enumerate(rng.permutation(len(unrelated_files))[:unrelated_count]):
        shutil.copyfile(unrelated_files[file_index], image_directory / f"{UNRELATED_PREFIX}{index}.jpg")
    shuffled_originals = [originals[index] for index in rng.permutation(len(originals))]
    for index, file in enumerate(shuffled_originals[:close_up_count]):
        _crop_close_up(Image.open(file), rng).save(image_directory / f"{CLOSE_UP_PREFIX}{index}.jpg", quality=90)
    for file in shuffled_originals[-duplicate_count:]:
        duplicate = make_near_duplicate(Image.open(file), rng)
        duplicate.save(image_directory / f"{DUPLICATE_PREFIX}{file.name}", quality=int(rng.integers(40, 90)))
    return output_directory


def append_augmented_images(
    source_directory: Path, output_directory: Path, indices: range, image_size: int | None = None
) -> Path:
    """Add an augmented copy of a source image for each of `indices`, and return `output_directory`.

    The index selects the source image and seeds its rotation, crop, color change and horizontal flip. With
    `image_size`, the longer side is resized to that many pixels.
    """
    source_labels = sorted(read_labels(source_directory / "labels.csv").items())
    azimuths = {}
    for index in indices:
        rng = np.random.default_rng(index)
        source_name, azimuth = source_labels[index % len(source_labels)]
        image = _augment_image(Image.open(source_directory / "images" / source_name).convert("RGB"), rng)
        if rng.random() < 0.5:
            image = ImageOps.mirror(image)
            azimuth = -azimuth % 360
        if image_size:
            image = ImageOps.contain(image, (image_size, image_size))
        name = f"{index // IMAGES_PER_DIRECTORY:03}/{index}.jpg"
        file = output_directory / "images" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file, quality=88)
        azimuths[name] = azimuth
    _append_labels(output_directory, azimuths)
    return output_directory


def make_near_duplicate(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return `image` resized, or cropped by up to 6% on each side, or both, or neither."""
    if rng.random() < 0.5:
        image = _crop_random_margins(image, 0.06, rng)
    if rng.random() < 0.6:
        image = ImageOps.scale(image, rng.uniform(0.5, 1.3))
    return image


def _create_dataset(directory: Path, azimuths: dict[str, float]) -> None:
    """Replace `directory` with one that has the labels `azimuths`, by file name, and an empty `images/`."""
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "images").mkdir(parents=True)
    _append_labels(directory, azimuths)


def _append_labels(directory: Path, azimuths: dict[str, float]) -> None:
    labels_file = directory / "labels.csv"
    labels = pd.Series(azimuths, name="azimuth").rename_axis("file")
    labels.to_csv(labels_file, mode="a", header=not labels_file.exists())


def _augment_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return the RGB `image` slightly rotated and cropped, with permuted channels and a random gamma."""
    image = image.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor=image.getpixel((0, 0)))
    image = _crop_random_margins(image, 0.05, rng)
    intensities = np.asarray(image)[..., rng.permutation(3)] / 255
    gamma = rng.uniform(0.7, 1.4)
    return Image.fromarray((255 * intensities**gamma).astype(np.uint8))


def _crop_random_margins(image: Image.Image, max_fraction: float, rng: np.random.Generator) -> Image.Image:
    margins = rng.uniform(0, max_fraction, 4) * np.tile(image.size, 2)  # left, top, right and bottom, in pixels
    return ImageOps.crop(image, tuple(margins.astype(int).tolist()))


def _crop_close_up(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    width = rng.uniform(0.2, 0.35) * image.width
    height = min(0.75 * width, 0.6 * image.height)
    left = rng.uniform(0.1 * image.width, 0.9 * image.width - width)
    top = rng.uniform(0.25 * image.height, 0.9 * image.height - height)
    return ImageOps.scale(image.crop((left, top, left + width, top + height)), 3)
