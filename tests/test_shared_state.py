"""The library inside a host program: thread safety, pickling, and process-wide state that must stay unchanged."""

import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import viewgraph
from viewgraph.examples.render import render_random_vehicles

pytestmark = pytest.mark.integration


def map_on_eight_threads(function, items, seed):
    """Call `function` on each of `items` three times, in random order. Return the results and the items' indices."""
    indices = np.random.default_rng(seed).permutation(np.tile(np.arange(len(items)), 3))
    with ThreadPoolExecutor(8) as executor:
        return list(executor.map(function, [items[index] for index in indices])), indices


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def test_pickled_labeller_on_eight_threads_matches_serial_labels(format_1_template):
    labeller = viewgraph.Labeller(format_1_template / "model")
    images = [image for image, _ in render_random_vehicles(8, seed=3)]
    expected = list(map(labeller.label, images))

    labels, indices = map_on_eight_threads(copy_by_pickling(labeller).label, images, seed=0)

    assert labels == [expected[index] for index in indices]
    assert len(set(expected)) == 8


@pytest.mark.parametrize("method", ["auto", "sift-ransac", "hybrid"])
def test_pickled_recognizer_on_eight_threads_matches_serial_results(format_1, method):
    recognizer = viewgraph.Recognizer(format_1 / "gallery", method)
    queries = sorted((format_1 / "queries").iterdir())
    expected = list(map(recognizer.recognize, queries))

    results, indices = map_on_eight_threads(copy_by_pickling(recognizer).recognize, queries, seed=1)

    assert results == [expected[index] for index in indices]
    assert expected[0].object == "first"


def test_labeller_accepts_streams_and_buffers_and_rejects_other_types(model):
    labeller = viewgraph.Labeller(model)
    image, _ = render_random_vehicles(1)[0]
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    content = stream.getvalue()

    labels = labeller.label_all([io.BytesIO(content), bytearray(content), memoryview(content)])

    assert set(labels) == {labeller.label(image)}
    for invalid_image, message in [
        (image / 255, r"float64 with shape \(224, 320, 3\)"),
        (image.transpose(2, 0, 1), r"uint8 with shape \(3, 224, 320\)"),
        (1.5, "Got: float"),
    ]:
        with pytest.raises(viewgraph.UserError, match=message):
            labeller.label(invalid_image)


HOST_PROGRAM = """
import logging, os, signal, sys
from PIL import Image
import torch

def get_state():
    logger = logging.getLogger("viewgraph")
    return (dict(os.environ), Image.MAX_IMAGE_PIXELS, torch.get_num_threads(), torch.get_rng_state().tolist(),
            signal.getsignal(signal.SIGINT), logger.level, list(logger.handlers))

torch.set_num_threads(3)
before = get_state()
import viewgraph
from viewgraph import *
for precision in ("auto", "fp32"):
    settings = viewgraph.load_settings(overrides={"features.precision": precision})
    assert viewgraph.Labeller(sys.argv[1], settings).label(sys.argv[2]).status == "ok"
viewgraph.ingest(sys.argv[2], sys.argv[3], viewgraph.load_settings(overrides={"spark.sql.caseSensitive": "true"}))
after = get_state()
assert after == before, (after[0].items() ^ before[0].items(), [a == b for a, b in zip(after, before)])

from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
assert spark.conf.get("spark.sql.caseSensitive") == "false"
"""


def test_library_leaves_host_state_unchanged_and_stdout_empty(format_1_template, tmp_path):
    arguments = [format_1_template / "model", format_1_template / "new" / "27.jpg", tmp_path / "packed"]

    process = subprocess.run([sys.executable, "-c", HOST_PROGRAM, *arguments], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert process.stdout == ""
