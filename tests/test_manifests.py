"""Validation of manifests when they are read and written."""

import json

import pytest
from pydantic import ValidationError

import viewgraph
from viewgraph.storage.manifests import FORMAT_VERSION, read_manifest, serialize_manifest


def load_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


@pytest.mark.parametrize(
    ("kind", "damage_manifest", "field_name"),
    [
        ("model", lambda manifest: manifest.pop("version"), "version"),
        ("model", lambda manifest: manifest.pop("kind"), "kind"),
        ("model", lambda manifest: manifest.update(format_version="1"), "format_version"),
        ("model", lambda manifest: manifest["fitted"]["nodes"].pop("key"), "fitted.nodes.key"),
        ("result", lambda manifest: manifest["counts"].update(photos="3"), "counts.photos"),
        ("result", lambda manifest: manifest["angles"].update(doubts=None), "angles.doubts"),
        ("gallery", lambda manifest: manifest["objects"][1].pop("views"), "objects.1.views"),
        ("gallery", lambda manifest: manifest.pop("objects"), "objects"),
    ],
)
def test_damaged_manifest_error_names_file_and_field(format_1_template, tmp_path, kind, damage_manifest, field_name):
    manifest = load_manifest(format_1_template / kind)
    damage_manifest(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    open_output = viewgraph.Gallery if kind == "gallery" else viewgraph.Model
    with pytest.raises(viewgraph.UserError) as error:
        open_output(tmp_path)
    assert f"{tmp_path / 'manifest.json'} is damaged at the field {field_name!r}" in str(error.value)


def test_truncated_manifest_error_names_file(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "viewgr')
    with pytest.raises(viewgraph.UserError, match=r"manifest\.json is not valid JSON"):
        viewgraph.Model(tmp_path)


def test_later_format_is_refused_before_validation(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "viewgraph", "format_version": FORMAT_VERSION + 1}))
    with pytest.raises(viewgraph.UserError, match="later viewgraph"):
        viewgraph.Model(tmp_path)


def test_wrong_kind_is_refused(format_1_template):
    with pytest.raises(viewgraph.UserError, match="is a gallery, not a model"):
        viewgraph.Model(format_1_template / "gallery")
    with pytest.raises(viewgraph.UserError, match="is a result, not a gallery"):
        viewgraph.Gallery(format_1_template / "result")


def test_round_trip_keeps_unknown_keys_and_undecodable_file_names(format_1_template, tmp_path):
    manifest = load_manifest(format_1_template / "gallery") | {"unknown": [1], "warnings": ["\udcff.jpg"]}
    manifest["objects"][0] |= {"unknown": None, "damaged": {"\udcff.mp4": "the file is empty"}}
    (tmp_path / "manifest.json").write_text(serialize_manifest(manifest))
    assert read_manifest(tmp_path) == manifest | {"format_version": FORMAT_VERSION}


def test_incomplete_manifest_is_not_serialized(format_1_template):
    manifest = load_manifest(format_1_template / "model")
    del manifest["counts"]
    with pytest.raises(ValidationError, match="counts"):
        serialize_manifest(manifest)
