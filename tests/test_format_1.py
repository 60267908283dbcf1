"""Outputs in stored format 1 still open, give the same results and need no image embedded again."""

import io
import json
import shutil

import pytest
from flickr_server import KEY, FakeFlickr

import viewgraph
from viewgraph.backbones import weights
from viewgraph.core.angles import subtract_angles
from viewgraph.features.weight_identity import AZIMUTH_WEIGHTS


@pytest.mark.parametrize("name", ["model-images", "model-nodes", "model-edges", "model-paths", "result-images"])
def test_tables_export_same_rows(format_1_template, name):
    directory, table = name.split("-")
    stream = io.StringIO()
    viewgraph.export(format_1_template / directory, table, stream)
    assert stream.getvalue() == (format_1_template / "expected" / f"{name}.csv").read_text()


@pytest.mark.integration
def test_model_gives_same_labels(format_1_template):
    labels = viewgraph.Labeller(format_1_template / "model").label_all(sorted((format_1_template / "new").iterdir()))
    expected_labels = json.loads((format_1_template / "expected" / "labels.json").read_text())
    for label, expected in zip(labels, expected_labels, strict=True):
        assert label.status == expected["status"]
        # int8 arithmetic differs slightly between kinds of CPU.
        assert abs(subtract_angles(label.azimuth, expected["azimuth"])) < 3
        assert label.confidence == pytest.approx(expected["confidence"], abs=0.1)


@pytest.mark.integration
def test_gallery_gives_same_recognitions(format_1):
    results = viewgraph.recognize(format_1 / "gallery", format_1 / "queries")
    expected_results = json.loads((format_1 / "expected" / "recognitions.json").read_text())
    assert [result.object for result in results] == [expected["object"] for expected in expected_results]
    expected_scores = [expected["score"] for expected in expected_results[:2]]
    assert [result.score for result in results[:2]] == pytest.approx(expected_scores, 0.1)


def test_opening_outputs_writes_nothing(format_1):
    def get_modification_times():
        return {path: path.lstat().st_mtime_ns for path in format_1.rglob("*")}

    expected_times = get_modification_times()
    gallery = viewgraph.Gallery(format_1 / "gallery")
    models = [viewgraph.Model(format_1 / name) for name in ("model", "result")]

    assert (gallery.version, gallery.names, len(gallery.reference_images)) == (1, ["first", "second"], 6)
    assert [model.table("images").num_rows for model in models] == [27, 3]
    for output in (gallery, *models):
        assert output.manifest == json.loads((output.path / "manifest.json").read_text())
    assert get_modification_times() == expected_times


def test_refresh_embeds_only_new_image_and_can_be_rolled_back(spark, format_1):
    original_rows = viewgraph.Model(format_1 / "model").table("images", ["photo", "azimuth"]).to_pylist()
    shutil.copy(format_1 / "new" / "27.jpg", format_1 / "photos")

    summary = viewgraph.refresh(format_1 / "model", format_1 / "photos")

    assert [summary[name] for name in ("version", "photos", "added", "removed", "embedded")] == [2, 28, 1, 0, 1]
    assert viewgraph.Model(format_1 / "model").table("images", ["photo", "azimuth"]).to_pylist()[:27] == original_rows
    assert viewgraph.Model(format_1 / "model").manifest["format_version"] == 3

    restored = viewgraph.rollback(format_1 / "model")

    assert (restored.version, restored.manifest["format_version"]) == (1, 1)
    assert restored.table("images", ["photo", "azimuth"]).to_pylist() == original_rows


def test_outputs_of_ingest_and_flickr_are_extended(spark, format_1, monkeypatch):
    assert viewgraph.ingest(format_1 / "queries", format_1 / "ingested")["photos"] == 6
    monkeypatch.setenv("FLICKR_API_KEY", KEY)
    with FakeFlickr(6) as server:
        overrides = {"flickr.endpoint": f"{server.url}/rest", "flickr.calls_per_hour": 10**7}
        counts = viewgraph.flickr("car", format_1 / "flickr", viewgraph.load_settings(overrides=overrides))
        server.shutdown()
    assert (counts["photos"], counts["added"]) == (6, 2)


def test_retrained_head_changes_cache_keys_and_is_not_mixed_with_stored_features(format_1, monkeypatch):
    assert weights.make_weights_key(AZIMUTH_WEIGHTS) == []
    monkeypatch.setattr(weights, "_hash_package_file", lambda _: "0" * 64)
    assert weights.make_weights_key(AZIMUTH_WEIGHTS) == [(weights.PRIOR_WEIGHTS, "0" * 16)]
    with pytest.raises(viewgraph.UserError, match="other weights for azimuth/prior"):
        viewgraph.refresh(format_1 / "model", format_1 / "photos")
    with pytest.raises(viewgraph.UserError, match="other weights"):
        viewgraph.Labeller(format_1 / "model")
