"""No job changes or removes a file that viewgraph did not write, and all that it did write can be removed."""

import json
import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import viewgraph
from viewgraph.report.model_page import write_anchor_template
from viewgraph.storage.ownership import TABLE_LAYOUT, list_parts, remove_own_files, reserve_part_prefix
from viewgraph.storage.parquet import write_pandas_table
from viewgraph.storage.versions import list_kept_versions

FOREIGN_NAMES = [
    *("notes.txt", "photo.jpg", "mine.parquet", "part-7.parquet", "mine.safetensors", "_notes", ".draft-notes"),
    *("99/notes.txt", "k=v/part-0.parquet", "backup/manifest.json"),
    *("0123456789abcdef/photo.jpg", "features-0123456789abcdef/notes.txt"),
]
SPARK_PART = f"part-00000-{uuid.UUID(int=1)}-c000.snappy.parquet"
TASK_PART = "part-0123456789ab-00000.parquet"
MAPPED_PART = f"1234-{TASK_PART}"
DRIVER_PART = "part-0.parquet"
IMAGE_INDEX_PART = "loose.parquet"
PART_NAMES = {SPARK_PART, TASK_PART, MAPPED_PART, DRIVER_PART, IMAGE_INDEX_PART}
KEEP_TWO_VERSIONS = viewgraph.load_settings(overrides={"keep_versions": 2})


def add_foreign_files(root, seed):
    """Put three files into every directory under `root`, and return their paths."""
    rng = np.random.default_rng(seed)
    directories = [root, *(path for path in sorted(root.rglob("*")) if path.is_dir() and not path.is_symlink())]
    paths = [directory / name for directory in directories for name in rng.choice(FOREIGN_NAMES, 3, replace=False)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    return paths


def list_changed_files(paths):
    return [path for path in paths if not path.is_file() or path.read_text() != "mine"]


def list_own_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and path.read_bytes() != b"mine"]


def test_refresh_keeps_foreign_files_and_removes_old_versions_and_stage_outputs(spark, format_1):
    model = format_1 / "model"
    (model / "tables").unlink()
    shutil.copytree(model / "versions" / "1", model / "tables")  # as after zip and unzip
    killed_version = model / "versions" / "2"
    (killed_version / ".draft-abcd_123").mkdir(parents=True)
    (killed_version / ".draft-abcd_123" / "draft").touch()
    (killed_version / "_begun").touch()
    (old_image_index,) = model.glob("work/listing-*")
    foreign_files = []
    for seed, name in enumerate(["27.jpg", "28.jpg"]):
        foreign_files += add_foreign_files(model, seed)
        shutil.copy(format_1 / "new" / name, format_1 / "photos")
        assert viewgraph.refresh(model, format_1 / "photos", KEEP_TWO_VERSIONS)["embedded"] == 1

    assert not list_changed_files(foreign_files)
    assert list_kept_versions(model) == [3, 4]
    for old_directory in (model / "versions" / "1", killed_version, old_image_index):
        assert not list_own_files(old_directory)
    images_table = model / "tables" / "images"
    assert sum(len(pd.read_parquet(images_table / name)) for name in list_parts(images_table)) == 29
    assert viewgraph.rollback(model).table("images").num_rows == 28
    assert not list_changed_files(foreign_files)


def test_assign_and_ingest_keep_foreign_files(spark, format_1):
    foreign_files = add_foreign_files(format_1 / "result", 0) + add_foreign_files(format_1 / "ingested", 1)
    report_path = format_1 / "result" / "report.html"
    report_path.write_text("mine")

    result = viewgraph.assign(format_1 / "model", format_1 / "new" / "27.jpg", format_1 / "result")
    counts = viewgraph.ingest(format_1 / "queries", format_1 / "ingested")

    assert not list_changed_files([*foreign_files, report_path])
    assert (result.table("images").num_rows, counts["photos"]) == (1, 6)


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(3))
def test_enroll_keeps_foreign_files_and_removes_unused_objects(format_1, seed):
    gallery = format_1 / "gallery"
    empty_directory = format_1 / "empty"
    empty_directory.mkdir()
    first_key = viewgraph.Gallery(gallery).objects[0]["key"]
    manifest = json.loads((gallery / "manifest.json").read_text())
    manifest["objects"].append(manifest["objects"][1] | {"name": "twin"})
    (gallery / "manifest.json").write_text(json.dumps(manifest))
    foreign_files = add_foreign_files(gallery, seed)

    for name in ("first", "twin"):
        viewgraph.enroll(empty_directory, gallery, KEEP_TWO_VERSIONS, remove=[name])

    assert viewgraph.Gallery(gallery).names == ["second"]
    assert not list_changed_files(foreign_files)
    for old_directory in (gallery / "objects" / first_key, gallery / "clouds", gallery / "versions" / "1"):
        assert not list_own_files(old_directory)


@pytest.mark.parametrize("job", ["build", "refresh", "assign"])
def test_input_inside_output_is_refused(format_1, job):
    output_directory = format_1 / ("result" if job == "assign" else "model")
    link = format_1 / "link"
    link.symlink_to(shutil.copytree(format_1 / "photos", output_directory / "work" / "input"))
    arguments = {
        "build": [link, output_directory],
        "refresh": [output_directory, link],
        "assign": [format_1 / "model", link, output_directory],
    }
    with pytest.raises(viewgraph.UserError, match="is inside the output"):
        getattr(viewgraph, job)(*arguments[job])


@given(st.sets(st.sampled_from(["part-1", "loose", "part-0123456789ab-00000", f"part-00000-{uuid.UUID(int=1)}-c000"])))
def test_files_named_like_parts_are_neither_read_nor_removed(stems):
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "table")
        write_pandas_table(pd.DataFrame({"id": [1]}), table)
        (table / f"{reserve_part_prefix(table)}-00003.parquet").touch()
        foreign_files = [table / f"{stem}.parquet" for stem in stems]
        for path in foreign_files:
            path.write_text("mine")
        assert len(list_parts(table)) == 2
        remove_own_files(table, TABLE_LAYOUT)
        assert set(Path(directory).glob("table/*")) == set(foreign_files)
        assert table.exists() == bool(stems)


def test_every_parquet_file_of_format_1_is_part_of_its_table(format_1_template):
    paths = set(format_1_template.rglob("*.parquet"))
    tables = {path.parent for path in paths}
    assert {table / name for table in tables for name in list_parts(table)} == paths


@pytest.mark.parametrize(
    ("table_path", "part_name", "omitted_name"),
    [
        ("versions/1/nodes", DRIVER_PART, None),
        ("versions/1/images", SPARK_PART, None),
        ("versions/1/thumbnails", MAPPED_PART, None),
        ("versions/1/fitted/tree/table", DRIVER_PART, None),
        ("versions/1/fitted/planes/table", TASK_PART, None),
        ("versions/2/fitted/planes/table", DRIVER_PART, TASK_PART),
        ("tables/paths", DRIVER_PART, None),
        ("work/listing-0123456789abcdef/table", IMAGE_INDEX_PART, DRIVER_PART),
        ("work/features-0123456789abcdef/table", TASK_PART, None),
        ("work/vectors-0123456789abcdef/table", MAPPED_PART, None),
        ("work/changes-0123456789abcdef/table", SPARK_PART, None),
        ("work/changes-0123456789abcdef/digests", TASK_PART, None),
        ("work/density-0123456789abcdef/shards/0", SPARK_PART, None),
    ],
)
def test_format_1_table_ignores_part_names_of_other_tables(tmp_path, table_path, part_name, omitted_name):
    """`omitted_name` is a second form of name that format 1 used in this table."""
    table = tmp_path / table_path
    table.mkdir(parents=True)
    names = PART_NAMES - {omitted_name}
    for name in names:
        (table / name).touch()

    assert list(list_parts(table)) == [part_name]
    remove_own_files(table, TABLE_LAYOUT)
    assert {path.name for path in table.iterdir()} == names - {part_name}


@pytest.mark.parametrize(("table_name", "omitted_name"), [("ingested", TASK_PART), ("flickr", DRIVER_PART)])
def test_format_1_output_table_records_only_its_own_parts(format_1_template, tmp_path, table_name, omitted_name):
    table = shutil.copytree(format_1_template / table_name, tmp_path / "tables" / "images")  # a misleading path
    expected_parts = list_parts(format_1_template / table_name)
    for name in PART_NAMES - {omitted_name}:
        (table / name).write_text("mine")
    reserve_part_prefix(table)
    assert list_parts(table) == expected_parts


def test_format_1_model_does_not_read_foreign_parquet_files(format_1):
    model = viewgraph.Model(format_1 / "model")
    for table_name in ("nodes", "edges", "paths"):
        expected_table = model.table(table_name)
        for name in PART_NAMES - {DRIVER_PART}:
            pd.DataFrame({"mine": [1]}).to_parquet(model.version_directory / table_name / name)
        assert model.table(table_name) == expected_table


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("file,azimuth,\na.jpg,front,\nb.jpg,90,\n", True),
        ("file,azimuth\na.jpg,front\nb.jpg,\n", True),
        ("my notes\n", True),
        ('file,azimuth\na.jpg,\n"b,""c.jpg",\n', False),
    ],
)
def test_anchor_template_is_replaced_only_if_blank(format_1, text, is_kept):
    model = viewgraph.Model(format_1 / "model")
    model.manifest["angles"]["to_label"] = model.table("overview")["photo"].to_pylist()[:2]
    template_path = model.path / "to-label.csv"
    template_path.write_text(text)
    write_anchor_template(model)
    assert (template_path.read_text() == text) == is_kept
