"""Azimuths from end to end, on rendered vehicles among outliers."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
from conftest import (
    DATA_DIRECTORY,
    MARKUP_FILE_NAME,
    TINY_SETTINGS,
    list_recomputed_stages,
    needs_data,
    read_rows_by_name,
    take_snapshot,
)

import viewgraph
from viewgraph.backbones.loading import create_local_loader, run_stretched
from viewgraph.backbones.registry import SIGLIP
from viewgraph.cli.main import main
from viewgraph.core.angles import subtract_angles
from viewgraph.core.tensors import to_numpy
from viewgraph.detection.outlier_filter import NEGATIVE_MARGIN_THRESHOLD
from viewgraph.detection.prompts import PromptEmbeddings
from viewgraph.examples.render import render_random_vehicles, render_vehicle
from viewgraph.examples.vehicle import make_random_vehicle
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import decode_image, encode_jpeg
from viewgraph.report.summary import format_model_summary
from viewgraph.spark.session import SMALL_QUERY_SETTINGS, SQL_SETTINGS


@pytest.fixture(scope="module")
def listing_table(tmp_path_factory):
    """Parquet of two listings, one of which lacks its rear, and the true azimuths."""
    rng = np.random.default_rng(7)
    rows = []
    for listing, azimuths in ((17, range(0, 360, 45)), (23, (0, 45, 90, 270, 315))):
        mesh = make_random_vehicle(rng)
        rows += [(f"{listing}/{a}", encode_jpeg(render_vehicle(mesh, a, rng), 95), listing, a) for a in azimuths]
    table = pd.DataFrame(rows, columns=["key", "jpg", "listing", "truth"])
    path = tmp_path_factory.mktemp("listings") / "photos.parquet"
    table.drop(columns="truth").to_parquet(path)
    return path, table.set_index("key").truth


@pytest.fixture(scope="module")
def snapshot_before_assign(azimuth_model):
    return take_snapshot(azimuth_model.path)


@pytest.fixture(scope="module")
def result(azimuth_model, listing_table, snapshot_before_assign, tmp_path_factory):
    return viewgraph.assign(azimuth_model, listing_table[0], tmp_path_factory.mktemp("result") / "r [1]: x")


def test_category_alone_gives_azimuths(azimuth_model, example):
    scores = viewgraph.evaluate(azimuth_model, example / "labels.csv")
    assert scores["azimuth"]["balanced_within_30"] >= 0.93 and scores["azimuth"]["median_error"] < 8
    assert scores["ordering"]["spin"]["accuracy"] >= 0.9 and scores["ordering"]["spin"]["shortest"] >= 14
    assert not azimuth_model.manifest["angles"]["doubts"]


def test_easy_collection_gets_small_calibration_sample(azimuth_model):
    assert azimuth_model.manifest["angles"]["surveyed"] < azimuth_model.manifest["counts"]["photos"] / 2


def test_summary_without_category_explains_how_to_get_azimuths(model):
    assert "--category" in format_model_summary(model) and model.table("images")["azimuth"].null_count == 102


def test_outliers_and_near_duplicates_are_excluded_from_nodes(azimuth_model):
    images = read_rows_by_name(azimuth_model)
    assert images.status["page.png"] == "off_topic" and images.reason["page.png"].startswith("something else")
    assert images.status["wheel.png"] == "off_topic" and np.isnan(images.azimuth["wheel.png"])
    for copy, original in (("smaller.jpg", "vehicle-0002.jpg"), ("cropped.jpg", "vehicle-0003.jpg")):
        assert (images.status[copy], images.duplicate_of[copy]) == ("duplicate", images.source[original])
        assert abs(subtract_angles(images.azimuth[copy], images.azimuth[original])) < 15
    kept = set(images.source[images.status == "ok"])
    assert len(kept) >= 99 and set(azimuth_model.table("nodes")["source"].to_pylist()) <= kept


def test_assign_labels_new_images_without_modifying_model(azimuth_model, listing_table, snapshot_before_assign, result):
    images = result.table("images").to_pandas().set_index("source")
    assert (subtract_angles(images.azimuth, listing_table[1]).abs() < 30).all() and images.node.notna().all()
    assert take_snapshot(azimuth_model.path) == snapshot_before_assign


def test_assign_finds_near_duplicate_and_restores_sql_settings(spark, azimuth_model, example, tmp_path):
    original = example / "images" / "vehicle-0005.jpg"
    shutil.copy(original, tmp_path / "again.jpg")
    images = read_rows_by_name(viewgraph.assign(azimuth_model, tmp_path / "again.jpg", tmp_path / "r"))
    assert all(spark.conf.get(key, None) is None for key in SQL_SETTINGS | SMALL_QUERY_SETTINGS)
    assert os.path.basename(images.duplicate_of["again.jpg"]) == original.name


def test_assign_gives_rows_when_no_image_is_readable(azimuth_model, tmp_path):
    (tmp_path / "empty.jpg").touch()
    assert read_rows_by_name(
        viewgraph.assign(azimuth_model, tmp_path / "empty.jpg", tmp_path / "r")
    ).status.tolist() == ["unreadable"]


def test_pick_returns_best_image_and_missing_views_of_each_group(result, capsys):
    assert main(["pick", str(result.path), "--group", "listing", "--azimuth", "front-left"]) == 0
    rows = [
        (row["group"], row["source"], row["missing"]) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))
    ]
    assert rows == [("17", "17/45", ""), ("23", "23/45", "rear-left rear rear-right")]


def test_labeller_agrees_with_assign_without_importing_spark(azimuth_model, listing_table, result):
    code = (
        "import json, sys, pandas, viewgraph;"
        "labels = viewgraph.Labeller(sys.argv[1]).label_all([*pandas.read_parquet(sys.argv[2]).jpg, b'']);"
        "assert 'pyspark' not in sys.modules; print(json.dumps([vars(label) for label in labels]))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, azimuth_model.path, listing_table[0]], capture_output=True, check=True
    )
    *labels, unreadable = json.loads(process.stdout)
    images = result.table("images").to_pandas().set_index("source").loc[listing_table[1].index]
    assert np.abs(subtract_angles(images.azimuth, [label["azimuth"] for label in labels])).max() < 2
    assert (unreadable["status"], unreadable["azimuth"]) == ("unreadable", None)


def test_labeller_finds_small_off_centre_object_and_negates_mirrored_azimuth(azimuth_model):
    labeller = viewgraph.Labeller(azimuth_model)
    errors = []
    for image, azimuth in render_random_vehicles(6, seed=9):
        scene = cv2.copyMakeBorder(image, 200, 20, 30, 290, cv2.BORDER_REPLICATE)
        original, mirrored = labeller.label(scene), labeller.label(scene[:, ::-1])
        assert min(original.box[1], mirrored.box[1], 1 - original.box[2], mirrored.box[0]) > 0.2
        errors += [subtract_angles(original.azimuth, azimuth), subtract_angles(mirrored.azimuth, -azimuth)]
    assert np.mean(np.abs(errors) < 30) > 0.8


def test_anchors_correct_directions_without_recomputing_features(azimuth_model, noisy_images, example, tmp_path):
    reversed_labels = pd.read_csv(example / "labels.csv").eval("azimuth = (azimuth + 180) % 360")
    reversed_labels.to_csv(tmp_path / "all.csv", index=False)
    reversed_labels[10:16].to_csv(tmp_path / "anchors.csv", index=False)
    copy = shutil.copytree(azimuth_model.path, tmp_path / "m")

    rebuilt = viewgraph.build(noisy_images, copy, TINY_SETTINGS, category="car", anchors=tmp_path / "anchors.csv")

    assert list_recomputed_stages(rebuilt) == {"compass", "angles", "spins", "tables"}
    assert viewgraph.evaluate(rebuilt, tmp_path / "all.csv")["azimuth"]["within_30"] >= 0.93
    assert "turned by 180°" in format_model_summary(rebuilt)


def test_wrong_and_off_topic_anchors_change_only_their_own_rows(azimuth_model, noisy_images, example, tmp_path):
    wrong_labels = pd.read_csv(example / "labels.csv")[10:13].eval("azimuth = (azimuth + 180) % 360")
    anchors = (
        pd.concat([wrong_labels, pd.DataFrame({"file": ["wheel.png"], "azimuth": [90]})]).set_index("file").azimuth
    )
    anchors.to_csv(tmp_path / "anchors.csv")
    copy = shutil.copytree(azimuth_model.path, tmp_path / "m")

    summary = viewgraph.refresh(copy, noisy_images, anchors=tmp_path / "anchors.csv")

    before, after = read_rows_by_name(azimuth_model), read_rows_by_name(copy)
    columns = ["status", "azimuth", "confidence"]
    assert after.drop(anchors.index)[columns].equals(before.drop(anchors.index)[columns])
    assert after.azimuth[anchors.index].tolist() == anchors.tolist() and not summary["doubts"]
    wheel = after.loc["wheel.png"]
    assert (wheel.status, wheel.reason, summary["embedded"]) == ("ok", None, 1) and wheel.node >= 0
    assert all(name in " ".join(summary["warnings"]) for name in wrong_labels.file)


def test_anchors_give_azimuths_for_unrecognized_category(spark, example, tmp_path):
    labels = pd.read_csv(example / "labels.csv")[1:31]
    labels[:12].to_csv(tmp_path / "anchors.csv", index=False)
    image_files = [example / "images" / name for name in labels.file]
    with pytest.raises(viewgraph.UserError, match="most look like"):
        viewgraph.build(image_files, tmp_path / "m", TINY_SETTINGS, category="giraffe")

    built_model = viewgraph.build(
        image_files, tmp_path / "m", TINY_SETTINGS, category="giraffe", anchors=tmp_path / "anchors.csv"
    )

    assert "survey" not in list_recomputed_stages(built_model)
    assert viewgraph.evaluate(built_model, example / "labels.csv")["azimuth"]["within_30"] >= 0.9


def test_build_rejects_anchor_that_names_no_image(noisy_images, tmp_path):
    (tmp_path / "anchors.csv").write_text("file,azimuth\nnowhere.jpg,front\n")
    with pytest.raises(viewgraph.UserError, match="not among the photos"):
        viewgraph.build(noisy_images, tmp_path / "m", anchors=tmp_path / "anchors.csv")


@pytest.mark.parametrize("category", ["car,bus,bicycle", "car; bus", "cars and buses", ["car", "bus"]])
def test_build_rejects_several_categories(category, tmp_path):
    with pytest.raises(viewgraph.UserError, match="takes one noun"):
        viewgraph.build(tmp_path, tmp_path / "m", category=category)


@needs_data
@pytest.mark.integration
def test_general_category_does_not_compete_with_its_hyponyms():
    prompts = PromptEmbeddings.from_category("vehicle", None)
    load_backbone = create_local_loader(viewgraph.Settings())

    def count_excluded(name):
        images = [decode_image(file.read_bytes()) for file in sorted((DATA_DIRECTORY / name / "images").iterdir())[:4]]
        embeddings = run_stretched(load_backbone, SIGLIP, ImageBatch.from_images(images))
        return (prompts.compute_scores(to_numpy(embeddings)).negative_margin > NEGATIVE_MARGIN_THRESHOLD).sum()

    assert sum(map(count_excluded, ["cars", "pascal-bus", "pascal-bicycle"])) <= 1 and count_excluded("horses") == 4


def test_too_few_images_error_counts_exclusions_by_reason(spark, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(25):
        (tmp_path / "photos" / f"{index}.jpg").write_bytes(b"" if index < 20 else b"text")
    with pytest.raises(viewgraph.UserError, match="20 the file is empty, 5 not a picture"):
        viewgraph.build(tmp_path / "photos", tmp_path / "m")


def test_markup_in_file_name_is_stored_unchanged(azimuth_model):
    assert read_rows_by_name(azimuth_model).status[MARKUP_FILE_NAME] == "ok"


def render_bottle(rng):
    heights = np.linspace(0, 1, 260)
    width = rng.uniform(30, 45)
    radii = width * np.interp(heights, [0, rng.uniform(0.15, 0.3), 0.45, 1], [0.3, 0.35, 1, 1])
    across = (np.arange(240) - 120) / radii[:, None]
    colors = np.tile(rng.uniform((10, 40, 10), (110, 120, 50)), (260, 1))
    colors[:20] = rng.uniform(0, 255, 3)
    colors[140 : rng.integers(190, 230)] = rng.uniform(170, 255, 3)
    shade = 0.45 + 0.55 * np.sqrt(np.clip(1 - across**2, 0, 1)) + np.exp(-((across - rng.uniform(-0.6, 0.6)) ** 2) * 80)
    background = rng.uniform(170, 240)
    glass = np.where(np.abs(across[..., None]) < 1, colors[:, None] * shade[..., None], background)
    return np.pad(glass, ((30, 30), (0, 0), (0, 0)), constant_values=background).clip(0, 255).astype(np.uint8)


def test_symmetric_object_gets_low_confidence_and_anchor_template(spark, tmp_path):
    directory = tmp_path / "bottles"
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(36):
        (directory / f"{index}.jpg").write_bytes(encode_jpeg(render_bottle(rng)))

    built_model = viewgraph.build(directory, tmp_path / "m", TINY_SETTINGS, category="bottle")

    assert built_model.table("images").to_pandas().confidence.max() <= 0.5
    assert (
        "Confidence in the azimuths is low" in format_model_summary(built_model)
        and len(pd.read_csv(built_model.path / "to-label.csv")) >= 8
    )
    edited_template = "file,azimuth\n0.jpg,front\n1.jpg,\n"
    (built_model.path / "to-label.csv").write_text(edited_template)
    viewgraph.write_report(built_model)
    assert (built_model.path / "to-label.csv").read_text() == edited_template


@needs_data
def test_build_estimates_azimuths_of_uncropped_real_photos(spark, tmp_path):
    built_model = viewgraph.build(
        DATA_DIRECTORY / "pascal-bus" / "images", tmp_path / "m", TINY_SETTINGS, category="bus"
    )
    scores = viewgraph.evaluate(built_model, DATA_DIRECTORY / "pascal-bus" / "labels.csv")["azimuth"]
    assert scores["within_30"] >= 0.7
