"""Versions of a gallery: migration from stored format 1, rollback, `clouds/` and recovery after a kill."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pycolmap
import pytest

import viewgraph
from viewgraph.instances.ply import decode_ply, encode_ply
from viewgraph.jobs import enroll as enroll_job
from viewgraph.jobs.gallery_publishing import publish_gallery
from viewgraph.storage.versions import list_kept_versions, lock_output_directory

NO_CHANGES = {"added": [], "changed": [], "removed": []}


@pytest.fixture
def gallery_path(format_1_template, tmp_path):
    """A gallery in stored format 1. Of its objects `first` and `second`, only `first` has a point cloud."""
    return shutil.copytree(format_1_template / "gallery", tmp_path / "gallery")


@pytest.fixture
def remove_objects(tmp_path, monkeypatch):
    """A function that runs `enroll` with no input files, and without the slow search for confusable objects."""
    monkeypatch.setattr(enroll_job, "find_confusable_objects", lambda *_: [])
    empty_directory = tmp_path / "empty"
    empty_directory.mkdir()
    return lambda path, *names: viewgraph.enroll(empty_directory, path, remove=names)


def publish_new_cloud(gallery_path, color, keep_count=3):
    """Publish a version in which the object `first` has a new key, and a cloud of one point of the gray `color`."""
    first, second = viewgraph.Gallery(gallery_path).objects
    key = f"{color:016x}"
    directory = shutil.copytree(gallery_path / "objects" / first["key"], gallery_path / "objects" / key)
    content = encode_ply(np.zeros((1, 3)), np.full((1, 3), color, np.uint8))
    (directory / "cloud.ply").write_bytes(content)
    with lock_output_directory(gallery_path, "gallery") as lock:
        publish_gallery(lock, [first | {"key": key}, second], {"failed": {}}, keep_count)
    return content


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def record_kill_states(directory, run_job):
    """Call `run_job`, and return copies of `directory` as it was before each file was replaced or removed."""
    copies = []

    def wrap_operation(operation):
        def copy_and_run(*arguments, **options):
            copy_path = directory.with_name(f"killed-{len(copies)}")
            shutil.copytree(directory, copy_path, copy_function=os.link, ignore=shutil.ignore_patterns(".lock"))
            copies.append(copy_path)
            return operation(*arguments, **options)

        return copy_and_run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", wrap_operation(Path.replace))
        patch.setattr(Path, "unlink", wrap_operation(Path.unlink))
        run_job()
    assert copies
    return copies


def test_unchanged_enrollment_migrates_format_1_to_version_1(gallery_path, remove_objects):
    original = viewgraph.Gallery(gallery_path)
    original_files = read_files(gallery_path)

    migrated = remove_objects(gallery_path)

    assert (migrated.version, migrated.manifest["format_version"], migrated.changes) == (1, 3, NO_CHANGES)
    assert (migrated.objects, migrated.models_directory) == (original.objects, original.models_directory)
    assert list_kept_versions(gallery_path) == [1]
    files = read_files(gallery_path)
    changed_names = {str(path) for path, content in original_files.items() if files[path] != content}
    assert changed_names <= {"manifest.json", "report.html"}
    assert not os.path.lexists(gallery_path / "tables")


def test_rollback_restores_manifest_report_and_clouds(gallery_path, remove_objects):
    original = viewgraph.Gallery(gallery_path)
    original_report = (gallery_path / "report.html").read_bytes()
    original_clouds = read_files(gallery_path / "clouds")
    reduced = remove_objects(gallery_path, "first")
    assert (reduced.version, reduced.names, os.listdir(gallery_path / "clouds")) == (2, ["second"], [])
    assert b"<h2>first</h2>" not in (gallery_path / "report.html").read_bytes()

    restored = viewgraph.rollback(reduced)

    assert isinstance(restored, viewgraph.Gallery)
    assert (restored.version, restored.objects) == (1, original.objects)
    assert restored.manifest == json.loads((gallery_path / "manifest.json").read_text())
    assert restored.manifest["written"].endswith("Z")
    assert (gallery_path / "report.html").read_bytes() == original_report
    assert read_files(gallery_path / "clouds") == original_clouds
    assert viewgraph.rollback(str(gallery_path), to=2).names == ["second"]
    assert not os.listdir(gallery_path / "clouds")


def test_rollback_to_missing_version_is_refused(gallery_path, remove_objects):
    with pytest.raises(viewgraph.UserError, match="no earlier version"):
        viewgraph.rollback(gallery_path)
    remove_objects(gallery_path, "first")
    with pytest.raises(viewgraph.UserError, match=r"no version 7 .* 1, 2\."):
        viewgraph.rollback(gallery_path, to=7)


def test_unchanged_enrollment_makes_no_version_and_reports_no_changes(gallery_path, remove_objects):
    assert remove_objects(gallery_path, "second").changes["removed"] == ["second"]
    version_files = read_files(gallery_path / "versions")

    unchanged = remove_objects(gallery_path)

    assert (unchanged.version, unchanged.changes) == (2, NO_CHANGES)
    assert viewgraph.Gallery(gallery_path).changes == NO_CHANGES
    assert read_files(gallery_path / "versions") == version_files


def test_object_outputs_are_removed_with_last_version_that_uses_them(gallery_path):
    original = viewgraph.Gallery(gallery_path)
    first_directory, second_directory = (gallery_path / "objects" / record["key"] for record in original.objects)
    for color in (1, 2):
        publish_new_cloud(gallery_path, color)
    assert first_directory.exists() and original.models_directory.exists()

    publish_new_cloud(gallery_path, 3)

    assert list_kept_versions(gallery_path) == [2, 3, 4]
    assert not first_directory.exists() and not original.models_directory.exists()
    assert second_directory.exists()


def test_version_restored_by_rollback_is_kept_as_previous(gallery_path):
    original_objects = viewgraph.Gallery(gallery_path).objects
    publish_new_cloud(gallery_path, 1, keep_count=2)
    viewgraph.rollback(gallery_path)
    publish_new_cloud(gallery_path, 2, keep_count=2)

    assert list_kept_versions(gallery_path) == [1, 3]
    assert viewgraph.rollback(gallery_path).objects == original_objects


def test_edited_cloud_and_foreign_report_are_kept(gallery_path, remove_objects, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "viewgraph")
    monkeypatch.setattr(logging.getLogger("viewgraph"), "handlers", [caplog.handler])
    user_files = [gallery_path / "clouds" / "first.ply", gallery_path / "report.html"]
    for path in user_files:
        path.write_text("mine")

    publish_new_cloud(gallery_path, 1)
    viewgraph.rollback(gallery_path)
    remove_objects(gallery_path, "first")

    assert [path.read_text() for path in user_files] == ["mine", "mine"]
    assert "first.ply is not the file that viewgraph wrote" in caplog.text
    assert "<h2>first</h2>" in (gallery_path / "versions" / "1" / "report.html").read_text()


def test_unchanged_clouds_are_not_read_and_deleted_cloud_is_restored(gallery_path, remove_objects, monkeypatch):
    content = publish_new_cloud(gallery_path, 1)
    cloud_path = gallery_path / "clouds" / "first.ply"
    read_paths = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path))

    remove_objects(gallery_path)
    assert read_paths and cloud_path not in read_paths

    cloud_path.unlink()
    remove_objects(gallery_path)
    assert cloud_path.read_bytes() == content


@pytest.mark.integration
def test_migration_resumes_after_kill_at_any_step(gallery_path, remove_objects):
    original = viewgraph.Gallery(gallery_path)
    original_clouds = read_files(gallery_path / "clouds")
    for path in record_kill_states(gallery_path, lambda: remove_objects(gallery_path, "first")):
        names = viewgraph.Gallery(path).names
        assert names in (["first", "second"], ["second"])

        resumed = remove_objects(path, *{"first"}.intersection(names))

        assert resumed.names == ["second"]
        assert not os.listdir(path / "clouds")
        restored = viewgraph.rollback(path)
        assert (restored.version, restored.objects) == (1, original.objects)
        assert read_files(path / "clouds") == original_clouds
        assert read_files(path / "objects") == read_files(gallery_path / "objects")


@pytest.mark.integration
@pytest.mark.parametrize("job", ["enroll", "rollback"])
def test_kept_versions_stay_complete_after_kill_at_any_step(gallery_path, remove_objects, job):
    publish_new_cloud(gallery_path, 1, keep_count=2)
    jobs = {
        "enroll": lambda: publish_new_cloud(gallery_path, 2, keep_count=2),
        "rollback": lambda: viewgraph.rollback(gallery_path),
    }

    def assert_is_complete(gallery):
        directory = gallery.path / "objects" / gallery.objects[0]["key"]
        assert len(os.listdir(directory)) == 5
        assert read_files(gallery.path / "clouds") == {Path("first.ply"): (directory / "cloud.ply").read_bytes()}

    for path in record_kill_states(gallery_path, jobs[job]):
        assert_is_complete(remove_objects(path))
        for version in list_kept_versions(path):
            assert_is_complete(viewgraph.rollback(path, to=version))


def test_ply_is_read_by_pycolmap(tmp_path):
    rng = np.random.default_rng(0)
    positions = rng.normal(size=(20, 3))
    colors = rng.integers(0, 256, (20, 3), np.uint8)
    (tmp_path / "cloud.ply").write_bytes(encode_ply(positions, colors))

    reconstruction = pycolmap.Reconstruction()
    reconstruction.import_PLY(str(tmp_path / "cloud.ply"))

    points = [reconstruction.points3D[point_id] for point_id in sorted(reconstruction.points3D)]
    assert np.array_equal([point.xyz for point in points], positions.astype(np.float32))
    assert np.array_equal([point.color for point in points], colors)


def test_ply_has_same_bytes_as_in_format_1(format_1_template):
    content = (format_1_template / "gallery" / "clouds" / "first.ply").read_bytes()
    vertices = np.array(decode_ply(content).tolist())
    assert encode_ply(vertices[:, :3], vertices[:, 3:].astype(np.uint8)) == content
