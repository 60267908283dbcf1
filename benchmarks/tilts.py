"""Measure how often an edge's `tilt` has the correct direction: python -m benchmarks.tilts --out SCRATCH

It renders vehicles at known elevations, from 0° to 45°.
"""

import argparse
from pathlib import Path

import numpy as np

import viewgraph
from benchmarks.measure import enable_progress_logging
from viewgraph.examples.render import render_vehicle
from viewgraph.examples.vehicle import make_random_vehicle
from viewgraph.images.decoding import encode_jpeg

IMAGE_COUNT = 400
MAX_ELEVATION_DEGREES = 45
JPEG_QUALITY = 92


def write_rendered_images(output_directory: Path) -> dict[str, float]:
    """Render IMAGE_COUNT vehicles into the new `output_directory`, and return their elevations, by path."""
    rng = np.random.default_rng(0)
    output_directory.mkdir(parents=True)
    elevations = {}
    for index in range(IMAGE_COUNT):
        elevation = rng.uniform(0, MAX_ELEVATION_DEGREES)
        mesh = make_random_vehicle(rng)
        azimuth = rng.uniform(0, 360)
        file = output_directory / f"{index}.jpg"
        file.write_bytes(encode_jpeg(render_vehicle(mesh, azimuth, rng, elevation), JPEG_QUALITY))
        elevations[str(file)] = elevation
    return elevations


def print_tilt_accuracy(model: viewgraph.Model, elevations: dict[str, float]) -> None:
    node_elevations = model.table("nodes").to_pandas().set_index("node").source.map(elevations)
    edges = model.table("edges").to_pandas()
    tilted_edges = edges.dropna(subset="tilt")
    is_upward = tilted_edges.dst.map(node_elevations) > tilted_edges.src.map(node_elevations)
    is_correct = is_upward == (tilted_edges.tilt == "up")
    print(f"{len(tilted_edges):,} of {len(edges):,} edges have a tilt, and {is_correct.mean():.1%} of them are correct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH", help="a new directory")
    scratch_directory = parser.parse_args().out.absolute()
    enable_progress_logging()
    elevations = write_rendered_images(scratch_directory / "images")
    settings = viewgraph.load_settings(overrides={"planes.tilt": 15})
    model = viewgraph.build(scratch_directory / "images", scratch_directory / "model", settings)
    print_tilt_accuracy(model, elevations)


if __name__ == "__main__":
    main()
