"""`viewgraph label` and `Labeller`, with a model and with only a category."""

import csv
import dataclasses
import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import MARKUP_FILE_NAME, read_rows_by_name

import viewgraph
from viewgraph.backbones.loading import LocalBackboneLoader
from viewgraph.cli.main import main
from viewgraph.core.angles import subtract_angles
from viewgraph.inference import labeller, labels, predictor

LABEL_FIELDS = "source status reason category azimuth elevation roll confidence symmetry box objects"


@pytest.fixture
def loaded_backbones(monkeypatch):
    """The names of the networks that this process has asked for."""
    names = set()
    load_backbone = LocalBackboneLoader.__call__

    def record_backbone(loader, backbone):
        names.add(backbone.name)
        return load_backbone(loader, backbone)

    monkeypatch.setattr(LocalBackboneLoader, "__call__", record_backbone)
    return names


@pytest.mark.integration
def test_category_labels_photos_and_junk_without_spark_or_torch(noisy_images, example):
    names = ["cut.jpg", "page.png", "vehicle-0001.jpg", "vehicle-0002.jpg", "vehicle-0003.jpg"]
    viewgraph.Labeller(category="car").label(noisy_images / names[2])  # fills the caches, which needs torch
    code = "import sys; sys.modules.update(pyspark=None, torch=None); import viewgraph.__main__"
    arguments = ["label", *(noisy_images / name for name in names), "--category", "Car", "--json"]

    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)

    rows = [json.loads(line) for line in output.splitlines()]
    assert [" ".join(row) for row in rows] == [LABEL_FIELDS] * 5
    assert [row["source"] for row in rows] == [str(noisy_images / name) for name in names]
    assert [row["status"] for row in rows] == ["unreadable", "off_topic", "ok", "ok", "ok"]
    assert all(row["reason"] and row["azimuth"] is None and row["objects"] == [] for row in rows[:2])
    expected_azimuths = pd.read_csv(example / "labels.csv").azimuth[1:4]
    for row, expected in zip(rows[2:], expected_azimuths, strict=True):
        assert abs(subtract_angles(row["azimuth"], expected)) < 30 and row["category"] == "car"
        assert row["objects"] == [{name: row[name] for name in labels.OBJECT_FIELDS}]


def test_model_labels_files_and_parquet_rows_in_threads_as_its_build_did(
    azimuth_model, noisy_images, tmp_path, capsys, monkeypatch, loaded_backbones
):
    for module in (labels, predictor):
        monkeypatch.setattr(module, "CPU_BATCH_SIZE", 2)
    names = [MARKUP_FILE_NAME, "vehicle-0001.jpg", "wheel.png"]
    keys = ["vehicle-0004.jpg", "vehicle-0005.jpg"]
    table = pd.DataFrame(
        {"key": [f"={key}" for key in keys], "jpg": [(noisy_images / key).read_bytes() for key in keys]}
    )
    table.to_parquet(tmp_path / "photos.parquet")
    inputs = [str(tmp_path), *(str(noisy_images / name) for name in names)]

    assert main(["label", *inputs, "--model", str(azimuth_model.path)]) == 0

    rows = pd.DataFrame(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    expected = read_rows_by_name(azimuth_model).loc[names + keys]
    assert rows.source.tolist() == [*inputs[1:], *(f"'={key}" for key in keys)]
    assert rows.status.tolist() == expected.status.tolist()
    np.testing.assert_allclose(pd.to_numeric(rows.azimuth), expected.azimuth, atol=0.2)
    assert "vgg16" not in loaded_backbones


def test_node_is_computed_only_when_read_and_survives_deletion_of_file(
    azimuth_model, noisy_images, tmp_path, loaded_backbones
):
    upload = shutil.copy(noisy_images / "vehicle-0001.jpg", tmp_path / "upload.jpg")
    label = viewgraph.Labeller(azimuth_model).label(upload)
    upload.unlink()
    assert label.azimuth is not None and "vgg16" not in loaded_backbones

    copy = pickle.loads(pickle.dumps(label))

    assert copy.node == label.node == read_rows_by_name(azimuth_model).node["vehicle-0001.jpg"]
    assert copy == label and vars(label) == dataclasses.asdict(copy)


def test_nodes_beyond_memory_limit_are_computed_at_once(model, example, monkeypatch, loaded_backbones):
    monkeypatch.setattr(labeller, "MAX_DEFERRED_NODE_COUNT", 0)
    viewgraph.Labeller(model).label(example / "images" / "vehicle-0001.jpg")
    assert loaded_backbones == {"vgg16"}


def test_invalid_choice_of_model_and_category_prints_only_error(model, azimuth_model, example, capsys):
    cases = [
        ([], "needs a category"),
        (["--model", model.path], "has no azimuths"),
        (["--model", azimuth_model.path, "--category", "bus"], "has the category 'car', not 'bus'"),
        (["--category", "car", "--category", "bus"], "takes one noun"),
    ]
    for options, expected_message in cases:
        assert main(["label", str(example / "images"), *map(str, options)]) == 2
        output = capsys.readouterr()
        assert not output.out and expected_message in output.err
