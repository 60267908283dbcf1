import os
import shutil
import tarfile
import time
import zlib
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import settings as hypothesis_settings
from playwright.sync_api import sync_playwright

import viewgraph
from viewgraph.core.settings import InputSettings
from viewgraph.examples.render import render_vehicle, write_vehicle_dataset
from viewgraph.examples.vehicle import make_random_vehicle
from viewgraph.examples.videos import write_video_dataset
from viewgraph.images.inputs import find_inputs, read_table_rows
from viewgraph.spark.session import start_local_session
from viewgraph.storage.model import to_model

hypothesis_settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("quick")

REPOSITORY_ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason="the labelled photos in ../shared/data are not here"
)
# Tests that use one of these fixtures, even indirectly, are marked `integration`.
INTEGRATION_FIXTURES = {"spark", "browser", "cluster"}
MARKUP_FILE_NAME = "_<img src=x onerror=alert(1)> [a]: {b} 'c' \"d\" é.JPG"
SMALL_OVERRIDES = {"nodes.count": 40, "paths.min_photos": 3}
REFERENCE_OVERRIDES = {"nodes.count": 18, "paths.min_photos": 2}
REFERENCE_OPTIONS = [f"--set={key}={value}" for key, value in REFERENCE_OVERRIDES.items()]
TINY_SETTINGS = viewgraph.load_settings(overrides={"nodes.count": 12})
FEW_VIEWS_SETTINGS = viewgraph.load_settings(overrides={"gallery.views": 24})


@pytest.hookimpl(tryfirst=True)  # before `-m` selects tests
def pytest_collection_modifyitems(items):
    for item in items:
        if INTEGRATION_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(autouse=True)
def unit_test_guard(request, monkeypatch):
    """Fail a test that starts a JVM or loads a pretrained network, unless it is marked `integration`."""

    def fail_test(*_arguments, **_options):
        pytest.fail("A test that starts a JVM or loads a network must be marked `integration`.")

    if not request.node.get_closest_marker("integration"):
        monkeypatch.setattr("viewgraph.spark.session.launch_gateway", fail_test)
        monkeypatch.setattr("viewgraph.backbones.loading._create_runner", fail_test)


def export_graph_tables(model):
    """Return each table as CSV, with base names for sources and without the ids that depend on a file's path."""
    tables = {}
    for name in ("images", "nodes", "edges", "paths"):
        table = model.table(name).to_pandas().drop(columns=["photo", "owner"], errors="ignore")
        tables[name] = table.assign(source=table.source.map(os.path.basename)) if "source" in table else table
    return {name: table.to_csv() for name, table in tables.items()}


def read_rows_by_name(model, table_name="images"):
    """Return a table of `model`, or of the model at that path, indexed by the base name of `source`."""
    rows = to_model(model).table(table_name).to_pandas()
    return rows.set_index(rows.source.map(os.path.basename).to_numpy())


def read_image_index(path, **settings):
    """Return the image index of `path` as a pandas DataFrame, with no Spark."""
    inputs = find_inputs(path, InputSettings(**settings))
    tables = (
        read_table_rows(file, layout, inputs.passthrough_columns, inputs.notes)
        for file, layout in inputs.tables.items()
    )
    rows = pa.concat_tables(chain(inputs.read_image_file_rows(), *tables)).to_pandas()
    rows.attrs = inputs.notes.to_dict()
    return rows


def take_snapshot(directory):
    """Return the modification time of `directory` and of everything under it."""
    return {path: path.lstat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def wait_until(condition, process, timeout=600):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        time.sleep(0.05)
    return result


def extract_format_1(directory):
    with tarfile.open(REPOSITORY_ROOT / "tests" / "format_1" / "outputs.tar.xz") as archive:
        archive.extractall(directory)
    return directory


def list_recomputed_stages(model):
    return {name for name, timing in model.manifest["stages"].items() if not timing["reused"]}


def write_example_images(directory):
    write_vehicle_dataset(directory, 100)
    images = directory / "images"
    (images / "vehicle-0000.jpg").rename(images / MARKUP_FILE_NAME)
    (images / "<script>alert(1)<.png").write_bytes(b"")
    (images / "cut.jpg").write_bytes((images / "vehicle-0001.jpg").read_bytes()[:2000])
    (images / "._vehicle-0001.jpg").write_bytes(b"resource fork")
    (images / "Thumbs.db").write_bytes(b"")


def write_noisy_images(example_images, directory):
    shutil.copytree(example_images, directory)
    first, second = (cv2.imread(directory / f"vehicle-000{index}.jpg") for index in (2, 3))
    cv2.imwrite(directory / "smaller.jpg", cv2.resize(first, None, fx=0.7, fy=0.7), [cv2.IMWRITE_JPEG_QUALITY, 50])
    cv2.imwrite(directory / "cropped.jpg", second[6:-4, 10:-6])
    page = np.full((400, 300, 3), 255, np.uint8)
    for line in range(30, 400, 24):
        cv2.putText(page, "Terms and conditions of sale", (12, line), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0))
    cv2.imwrite(directory / "page.png", page)
    rng = np.random.default_rng(4)
    wheel = render_vehicle(make_random_vehicle(rng), 90, rng)[100:170, 30:120]
    cv2.imwrite(directory / "wheel.png", cv2.resize(wheel, (360, 280)))


@pytest.fixture(scope="session")
def write_once(tmp_path_factory, worker_id):
    """A function that has `write(path)` called by only one of the test processes, and returns that path."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory if worker_id == "master" else base_directory.parent

    def write_shared_path(name, write):
        directory = shared_directory / f"shared-{zlib.crc32(name.encode())}"
        directory.mkdir(exist_ok=True)
        with FileLock(directory / "lock"):
            if not (directory / "done").exists():
                write(directory / name)
                (directory / "done").touch()
        return directory / name

    return write_shared_path


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    overrides = {
        "spark.python.daemon.module": "inference_cache",
        "spark.executorEnv.PYTHONPATH": str(REPOSITORY_ROOT / "tests"),
    }
    session = start_local_session(
        viewgraph.load_settings(overrides=overrides), tmp_path_factory.mktemp("spark") / "log"
    )
    yield session
    session.stop()


@pytest.fixture(scope="session")
def example(write_once):
    """100 rendered vehicles, one with markup in its name, among broken, hidden and unrelated files."""
    return write_once("example", write_example_images)


@pytest.fixture(scope="session")
def model(spark, example, write_once):
    settings = viewgraph.load_settings(overrides=SMALL_OVERRIDES)
    return viewgraph.Model(write_once("my model [1]", lambda path: viewgraph.build(example / "images", path, settings)))


@pytest.fixture(scope="session")
def reference_images(example, write_once):
    """30 of the example's vehicles and its two broken files, for builds that run the networks in a subprocess."""
    excluded_files = shutil.ignore_patterns("vehicle-00[3-9]?.jpg")
    return write_once("reference-images", lambda path: shutil.copytree(example / "images", path, ignore=excluded_files))


@pytest.fixture(scope="session")
def reference_model(spark, reference_images, write_once):
    settings = viewgraph.load_settings(overrides=REFERENCE_OVERRIDES)
    built_model = viewgraph.Model(
        write_once("reference", lambda path: viewgraph.build(reference_images, path, settings))
    )
    assert built_model.table("paths").num_rows  # so that a comparison with it covers every table
    return built_model


@pytest.fixture(scope="session")
def noisy_images(example, write_once):
    """The example, with two near-duplicates, a page of text and a close-up."""
    return write_once("images", partial(write_noisy_images, example / "images"))


@pytest.fixture(scope="session")
def azimuth_model(spark, noisy_images, write_once):
    build_model = partial(viewgraph.build, noisy_images, settings=TINY_SETTINGS, category="car")
    return viewgraph.Model(write_once("azimuth-model", build_model))


@pytest.fixture(scope="session")
def videos(write_once):
    return write_once("videos", write_video_dataset)


@pytest.fixture(scope="session")
def gallery(spark, videos, write_once):
    enroll_objects = partial(viewgraph.enroll, videos / "objects", settings=FEW_VIEWS_SETTINGS)
    return viewgraph.Gallery(write_once("my gallery [1]", enroll_objects))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def format_1_template(tmp_path_factory):
    return extract_format_1(tmp_path_factory.mktemp("format-1"))


@pytest.fixture
def format_1(format_1_template, tmp_path):
    """A copy of what commit 8cf2e80 wrote: see format_1/write_outputs.py."""
    return shutil.copytree(format_1_template, tmp_path / "format-1", symlinks=True)


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model.path, tmp_path / "copy", symlinks=True)
