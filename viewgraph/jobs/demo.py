"""Run the main jobs on procedurally rendered images and videos."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.examples.render import write_vehicle_dataset
from viewgraph.examples.videos import write_video_dataset
from viewgraph.instances.results import Recognition
from viewgraph.jobs.build import build
from viewgraph.jobs.enroll import enroll
from viewgraph.jobs.recognize import recognize
from viewgraph.storage.locks import lock_directory
from viewgraph.storage.model import Model
from viewgraph.storage.s3 import is_s3_path

logger = logging.getLogger(__name__)

IMAGE_COUNT = 400
MARKER_FILE_NAME = ".viewgraph-demo"


def demo(out: str | Path = "viewgraph-demo", settings: Settings | None = None) -> Model:
    """Render `out/images` and `out/labels.csv`, and build `out/model` from the images and the category name only."""
    _render_once(out, f"{IMAGE_COUNT} vehicles", partial(write_vehicle_dataset, count=IMAGE_COUNT))
    return build(Path(out, "images"), Path(out, "model"), settings, category="car")


def video_demo(out: str | Path, settings: Settings | None = None) -> list[Recognition]:
    """Render `out/objects` and `out/clips`, enroll the objects into `out/gallery`, and recognise the clips."""
    _render_once(out, "videos of three sculptures", write_video_dataset)
    gallery = enroll(Path(out, "objects"), Path(out, "gallery"), settings)
    return recognize(gallery, Path(out, "clips"), report=Path(out, "clips.html"))


def _render_once(out: str | Path, description: str, write_dataset: Callable[[Path], None]) -> None:
    """Call `write_dataset` on the directory `out`, unless its marker file records a completed render."""
    if is_s3_path(out):
        raise UserError(f"--out must be a local directory for the demo, but is {out}.")
    output_directory = Path(out)
    marker_path = output_directory / MARKER_FILE_NAME
    with lock_directory(output_directory, "demo directory", MARKER_FILE_NAME, ""):
        if not marker_path.read_text():
            logger.info("Rendering %s into %s.", description, output_directory)
            write_dataset(output_directory)
            marker_path.write_text("rendered\n")
