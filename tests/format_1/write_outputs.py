"""Write outputs.tar.xz: the outputs of every job of the release that defines stored format 1, from rendered data.

Run it with that release on the path, from outside the clone:

    git archive --prefix=release/ 8cf2e80 | tar -x -C /tmp
    cd /tmp/release && PYTHONPATH=.:tests python CLONE/tests/format_1/write_outputs.py
"""

import dataclasses
import json
import os
import tarfile
from pathlib import Path

import cv2
import numpy as np
from flickr_server import KEY, FakeFlickr
from viewgraph.example.render import vehicle_photos
from viewgraph.example.sculpture import Sculpture, camera, draw
from viewgraph.example.walks import walk, write_video
from viewgraph.photos.decode import to_jpeg

import viewgraph
from viewgraph.spark.session import session

ROOT = Path("/tmp/format-1")  # stored sources contain this path


def write_inputs():
    for index, (image, _) in enumerate(vehicle_photos(30, seed=31)):
        path = ROOT / ("photos" if index < 27 else "new") / f"{index:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(to_jpeg(image, 90))
    frames = walk(Sculpture.random(1), np.arange(0, 48, 2), 12, 4.6)
    write_video(ROOT / "objects" / "first.mp4", frames)
    cv2.imwrite(ROOT / "objects" / "second.jpg", draw(Sculpture.random(2), *camera(0, 12, 4.6))[..., ::-1])
    (ROOT / "queries").mkdir()
    for seed in (1, 2, 4):
        cv2.imwrite(ROOT / "queries" / f"{seed}.jpg", draw(Sculpture.random(seed), *camera(9, 14, 4.8))[..., ::-1])


def write_outputs():
    settings = viewgraph.load_settings(overrides={"nodes.count": 8, "paths.min_photos": 2, "gallery.views": 5})
    with session(settings, Path(os.devnull)):
        model = viewgraph.build(ROOT / "photos", ROOT / "model", settings, category="car")
        viewgraph.assign(model, ROOT / "new", ROOT / "result")
        viewgraph.ingest(ROOT / "new", ROOT / "ingested")
        viewgraph.enroll(ROOT / "objects", ROOT / "gallery", settings)
    os.environ["FLICKR_API_KEY"] = KEY
    overrides = {"flickr.endpoint": f"{FakeFlickr(6).url}/rest", "flickr.count": 4}
    viewgraph.flickr("car", ROOT / "flickr", viewgraph.load_settings(overrides=overrides))


def write_expected_results():
    (directory := ROOT / "expected").mkdir()
    for name, table in [("result", "images"), *(("model", table) for table in ("images", "nodes", "edges", "paths"))]:
        with open(directory / f"{name}-{table}.csv", "w") as stream:
            viewgraph.export(ROOT / name, table, stream)
    labels = viewgraph.Labeller(ROOT / "model").label_all(sorted((ROOT / "new").iterdir()))
    (directory / "labels.json").write_text(json.dumps([dataclasses.asdict(label) for label in labels]))
    recognitions = viewgraph.recognize(ROOT / "gallery", ROOT / "queries")
    (directory / "recognitions.json").write_text(json.dumps([result.as_dict() for result in recognitions]))


if __name__ == "__main__":
    write_inputs()
    write_outputs()
    write_expected_results()
    with tarfile.open(Path(__file__).with_name("outputs.tar.xz"), "w:xz", preset=9) as archive:
        for path in sorted(ROOT.iterdir()):
            if path.name != "objects":  # a gallery does not need its source files
                archive.add(path, path.name)
