"""Refreshes, versions, and what survives a failure."""

import errno
import json
import os
import shutil
import subprocess

import pandas as pd
import pytest
from conftest import read_rows_by_name, take_snapshot

import viewgraph
from viewgraph.cli.main import main
from viewgraph.core.angles import subtract_angles
from viewgraph.examples.render import render_random_vehicles
from viewgraph.graph.drift import measure_drift
from viewgraph.images.decoding import encode_jpeg
from viewgraph.spark import stage_cache
from viewgraph.storage import versions
from viewgraph.storage.paths import write_atomically
from viewgraph.storage.tables import TABLE_SORT_COLUMNS
from viewgraph.storage.versions import list_kept_versions, lock_output_directory


def add_images(directory, count, seed):
    renders = {f"new-{seed}-{index}.jpg": pair for index, pair in enumerate(render_random_vehicles(count, seed=seed))}
    for name, (image, _) in renders.items():
        (directory / name).write_bytes(encode_jpeg(image, 95))
    return pd.Series({name: azimuth for name, (_, azimuth) in renders.items()})


def read_tables(model):
    return {name: viewgraph.Model(model).table(name) for name in TABLE_SORT_COLUMNS}


@pytest.fixture
def image_directory(example, tmp_path):
    return shutil.copytree(example / "images", tmp_path / "photos")


def test_refresh_with_unchanged_input_writes_nothing(model_copy, example, capsys):
    before = take_snapshot(model_copy)
    assert main(["refresh", str(model_copy), str(example / "images")]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["status"], summary["version"], summary["embedded"]) == ("unchanged", 1, 0)
    assert take_snapshot(model_copy) == before


def test_refresh_embeds_only_new_and_changed_images_and_drops_deleted_ones(azimuth_model, noisy_images, tmp_path):
    model, moved_directory = (
        shutil.copytree(path, tmp_path / path.name) for path in (azimuth_model.path, noisy_images)
    )
    before, nodes = read_rows_by_name(model), read_rows_by_name(model, "nodes")
    spin_names = read_rows_by_name(model, "paths").query("method == 'spin'").index
    non_node_names = [
        name for name in before.index[before.status == "ok"] if name not in {*nodes.index, "vehicle-0002.jpg"}
    ]
    deleted = {
        nodes.index.difference(["vehicle-0002.jpg"])[0],
        "vehicle-0002.jpg",
        spin_names.intersection(non_node_names)[0],
    }
    renamed, changed = (
        nodes.index.difference(deleted)[-1],
        next(name for name in non_node_names[::-1] if name not in deleted),
    )
    for name in deleted:
        (moved_directory / name).unlink()
    (moved_directory / renamed).rename(moved_directory / "renamed.jpg")
    shutil.copy(moved_directory / "renamed.jpg", moved_directory / "zz-copy.jpg")
    true_azimuths = add_images(moved_directory, 4, seed=21)
    (moved_directory / true_azimuths.index[0]).replace(moved_directory / changed)

    summary = viewgraph.refresh(model, moved_directory)

    assert [summary[name] for name in ("added", "removed", "embedded", "refitted")] == [5, 4, 5, False]
    after, current_nodes = read_rows_by_name(model), read_rows_by_name(model, "nodes")
    assert set(after.index) == {file.name for file in moved_directory.iterdir()} - {"._vehicle-0001.jpg", "Thumbs.db"}
    new_rows, labeller = after.loc[[changed, *true_azimuths.index[1:]]], viewgraph.Labeller(azimuth_model.path)
    assert new_rows.azimuth.tolist() == pytest.approx(
        [labeller.label(file).azimuth for file in new_rows.source], abs=0.5
    )
    errors = subtract_angles(new_rows.azimuth, true_azimuths.to_numpy())[new_rows.confidence > 0.5]
    assert len(errors) >= 3 and (errors.abs() < 30).all()
    same = after.index.intersection(before.index).drop(changed)
    assert after.azimuth[same].equals(before.azimuth[same]) and after.photo[same].equals(before.photo[same])
    assert (
        current_nodes.node.to_dict()
        == nodes.node.drop(deleted, errors="ignore").rename({renamed: "renamed.jpg"}).to_dict()
    )
    assert after.status["smaller.jpg"] == "ok" and after.duplicate_of["zz-copy.jpg"].endswith("renamed.jpg")
    edges = viewgraph.Model(model).table("edges").to_pandas()
    assert {*edges.src, *edges.dst, *after.node.dropna()} == set(current_nodes.node) and edges.in_tree.sum() == len(
        current_nodes
    ) - 1
    assert read_rows_by_name(model, "paths").index.isin(after.index).all()
    stored = pd.read_parquet(next(model.glob("work/features-*/table")), columns=["id"])
    assert sorted(stored.id) == sorted(pd.read_parquet(model / "tables" / "images").photo)


def test_refit_keeps_nodes_and_directions(azimuth_model, noisy_images, example, tmp_path):
    """The anchors put the front at the rear. They are gone by the refit, and their choice must stand."""
    labels = pd.read_csv(example / "labels.csv")[10:16].eval("azimuth = (azimuth + 180) % 360")
    labels.to_csv(tmp_path / "anchors.csv", index=False)
    model, moved_directory = (
        shutil.copytree(path, tmp_path / path.name) for path in (azimuth_model.path, noisy_images)
    )
    assert viewgraph.refresh(model, noisy_images, anchors=tmp_path / "anchors.csv")["embedded"] == 0
    before, nodes = read_rows_by_name(model), read_rows_by_name(model, "nodes")
    deleted_names = {*labels.file, nodes.index[-1]}
    for name in deleted_names:
        (moved_directory / name).unlink()
    true_azimuths = add_images(moved_directory, 24, seed=22)

    summary = viewgraph.refresh(model, moved_directory)

    assert summary["refitted"] and summary["embedded"] == 24 and summary["drift"]["turnover"] > 0.25
    after, current_nodes = read_rows_by_name(model), read_rows_by_name(model, "nodes")
    kept = nodes.node.drop(deleted_names, errors="ignore")
    assert (
        len(current_nodes) == 12
        and current_nodes.node[kept.index].equals(kept)
        and (current_nodes.node.drop(kept.index) >= 12).all()
    )
    assert subtract_angles(after.azimuth, before.azimuth).abs().median() < 2
    assert subtract_angles(after.azimuth[true_azimuths.index], true_azimuths + 180).abs().median() < 10
    assert viewgraph.Model(model).manifest["baseline"]["photos"] == len(after)


def test_drift_measures_turnover_lost_nodes_and_novelty():
    baseline = {"photos": 1000, "nodes": 100}
    assert set(measure_drift(baseline, 1000, 1000, 100, 0.05).values()) == {0}
    assert measure_drift(baseline, 1050, 950, 90, 0.15) == {"turnover": 0.15, "nodes_lost": 0.1, "novelty": 0.5}


@pytest.mark.parametrize("failure_mode", ["unmounted", "empty", "mostly gone", "truncated", "replaced"])
def test_refresh_rejects_mostly_missing_input(model_copy, image_directory, failure_mode, capsys):
    before = read_tables(model_copy)
    for file in sorted(image_directory.iterdir())[20 if failure_mode == "mostly gone" else 0 :]:
        if failure_mode == "truncated":
            os.truncate(file, 0)
        else:
            file.unlink()
    if failure_mode == "replaced":
        add_images(image_directory, 102, seed=28)
    if failure_mode == "unmounted":
        image_directory.rmdir()

    assert main(["refresh", str(model_copy), str(image_directory)]) == 2

    assert json.loads(capsys.readouterr().out)["status"] == "failed" and read_tables(model_copy) == before


def test_refresh_of_locked_model_exits_with_busy_status(model_copy, image_directory, capsys):
    with lock_output_directory(model_copy, "model"):
        assert main(["refresh", str(model_copy), str(image_directory)]) == 75
    assert json.loads(capsys.readouterr().out)["status"] == "busy"


def test_failure_at_each_write_keeps_model_intact_and_next_run_resumes(
    model_copy, image_directory, monkeypatch, capsys
):
    add_images(image_directory, 2, seed=23)
    before, failed = read_tables(model_copy), set()

    def fail_first_write(path, content):
        if (step := (path.parent.name.strip("0123456789"), path.name)) not in failed:
            failed.add(step)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_atomically(path, content)

    for module in (stage_cache, versions):
        monkeypatch.setattr(module, "write_atomically", fail_first_write)
    while main(["refresh", str(model_copy), str(image_directory)]):
        assert read_tables(model_copy) == before and "a disk is full" in capsys.readouterr().err
        assert len(failed) < 20

    assert len(failed) >= 10 and len(read_rows_by_name(model_copy)) == 104
    assert {int(directory.name) for directory in (model_copy / "versions").iterdir()} == set(
        list_kept_versions(model_copy)
    )


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk]).returncode
    ):
        pytest.skip("this user cannot mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_full_disk_keeps_model_intact(model, image_directory, small_disk, capsys):
    copy = shutil.copytree(model.path, small_disk / "m", symlinks=True)
    add_images(image_directory, 2, seed=24)
    filler = small_disk / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 1_000_000))

    assert main(["refresh", str(copy), str(image_directory)]) == 1

    assert "a disk is full" in capsys.readouterr().err and read_tables(copy) == read_tables(model.path)
    filler.unlink()
    assert viewgraph.refresh(copy, image_directory)["photos"] == 104


def test_rollback_restores_kept_version(model_copy, image_directory, capsys):
    with pytest.raises(viewgraph.UserError, match="no earlier version"):
        viewgraph.rollback(model_copy)
    opened_model, settings = viewgraph.Model(model_copy), viewgraph.load_settings(overrides={"keep_versions": 2})
    add_images(image_directory, 1, seed=25)
    viewgraph.refresh(model_copy, image_directory, settings)
    assert opened_model.table("images").num_rows == 102 and len(read_rows_by_name(model_copy)) == 103

    assert main(["rollback", str(model_copy)]) == 0

    assert "version 1" in capsys.readouterr().out and len(pd.read_parquet(model_copy / "tables" / "images")) == 102
    assert (model_copy / "report.html").read_bytes() == (opened_model.version_directory / "report.html").read_bytes()
    shutil.rmtree(model_copy / "work")
    assert viewgraph.refresh(model_copy, image_directory, settings)["version"] == 3
    assert list_kept_versions(model_copy) == [1, 3] and len(read_rows_by_name(model_copy)) == 103


def test_refresh_rejects_changed_feature_settings(model_copy, image_directory):
    with pytest.raises(viewgraph.UserError, match="needs a new build"):
        viewgraph.refresh(
            model_copy, image_directory, viewgraph.load_settings(overrides={"features.padding": "square"})
        )


def test_kept_near_duplicate_names_its_original_after_refresh(model_copy, image_directory):
    shutil.copy(image_directory / "vehicle-0001.jpg", image_directory / "copy.jpg")
    manifest = json.loads((model_copy / "manifest.json").read_text())
    manifest["settings"]["duplicates"]["set_aside"] = False  # as if so built, which saves a refit
    (model_copy / "manifest.json").write_text(json.dumps(manifest))
    for seed in (26, 27):
        add_images(image_directory, 1, seed)
        viewgraph.refresh(model_copy, image_directory)
        copy = read_rows_by_name(model_copy).loc["copy.jpg"]
        assert (copy.status, os.path.basename(copy.duplicate_of)) == ("ok", "vehicle-0001.jpg")
