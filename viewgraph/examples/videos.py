"""Render videos of the procedural sculptures: full orbits to enroll, and hand-held clips to recognise."""

import csv
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np

from viewgraph.examples.sculpture import Sculpture, compute_camera_pose, render_sculpture

FRAME_RATE = 30
SCULPTURE_SEEDS = {"first": 1, "second": 2, "third": 3}
UNENROLLED_SEED = 4


def write_video(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Encode uint8 RGB `frames` of one size to `path`, as H.264 at FRAME_RATE."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", Fraction(FRAME_RATE), options={"preset": "ultrafast", "crf": "20"})
        for index, frame in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def render_orbit_frames(
    sculpture: Sculpture | None, azimuths: np.ndarray, elevation: float, distance: float, pans: np.ndarray | float = 0
) -> Iterator[np.ndarray]:
    """Yield one frame for each of `azimuths`, with sinusoidal camera shake added to `elevation` and `pans`.

    Angles are in degrees. `pans` is broadcast against `azimuths`.
    """
    for index, (azimuth, pan) in enumerate(np.broadcast(azimuths, pans)):
        elevation_offset = 2 * np.sin(index / 7)
        pan_offset = np.sin(index / 5)
        position, axes = compute_camera_pose(azimuth, elevation + elevation_offset, distance, pan + pan_offset)
        yield render_sculpture(sculpture, position, axes)


def write_video_dataset(output_directory: Path) -> None:
    """Write `objects/`, `clips/` and `labels.csv` to `output_directory`. All videos have the same background."""
    sculptures = {name: Sculpture.from_seed(seed) for name, seed in SCULPTURE_SEEDS.items()}
    for name, sculpture in sculptures.items():
        frames = render_orbit_frames(sculpture, np.arange(0, 360, 5), 12, 4.6)
        write_video(output_directory / "objects" / f"{name}.mp4", frames)

    first, second, third = sculptures.values()
    unenrolled = Sculpture.from_seed(UNENROLLED_SEED)
    arc = np.linspace(0, 25, FRAME_RATE)
    pans = np.linspace(-70, 70, FRAME_RATE)
    clips = [  # (nuisance, object name, frames)
        ("normal", "first", render_orbit_frames(first, 50 + arc, 18, 5.2)),
        ("from-above", "second", render_orbit_frames(second, 130 + arc, 50, 4.6)),
        ("near", "third", render_orbit_frames(third, 200 + arc, 0, 2.4)),
        ("brief", "second", render_orbit_frames(second, 300 + arc / 5, 10, 5, pans)),
        ("stranger", "", render_orbit_frames(unenrolled, 50 + arc, 12, 4.6)),
    ]
    label_rows = [("file", "object", "nuisance")]
    for nuisance, object_name, frames in clips:
        file_name = f"{nuisance}.mp4"
        write_video(output_directory / "clips" / file_name, frames)
        label_rows.append((file_name, object_name, nuisance))

    segments = [render_orbit_frames(sculpture, arc, 12, 6) for sculpture in (third, None, first)]
    write_video(output_directory / "clips" / "tour.mp4", chain.from_iterable(segments))
    with open(output_directory / "labels.csv", "w", newline="") as labels_file:
        csv.writer(labels_file).writerows(label_rows)
