import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import viewgraph
from viewgraph.core.settings import InputSettings
from viewgraph.examples.render import write_vehicle_dataset
from viewgraph.images.inputs import find_inputs
from viewgraph.storage.parquet import read_pandas_table


def test_ingest_keeps_bytes_adds_new_files_and_removes_no_row(spark, example, tmp_path):
    directory, output_directory = shutil.copytree(example / "images", tmp_path / "photos"), tmp_path / "packed [1]"
    os.mkfifo(directory / "pipe.jpg")
    notes = {"skipped": {".db": 1, "hidden": 1}, "warnings": []}
    assert viewgraph.ingest(directory, output_directory) == {"photos": 103, "packed": 103, "error": 1} | notes
    truncated = {name: (directory / name).read_bytes() for name in ("vehicle-0005.jpg", "vehicle-0006.jpg")}
    for name, size in zip(truncated, (0, 3000), strict=True):
        os.truncate(directory / name, size)
    deleted = (directory / "vehicle-0001.jpg").read_bytes()
    (directory / "vehicle-0001.jpg").unlink()
    shutil.copy(directory / "vehicle-0003.jpg", directory / "vehicle-0002.jpg")
    shutil.copy(directory / "vehicle-0004.jpg", directory / "new.jpg")

    assert viewgraph.ingest(directory, output_directory) == {"photos": 104, "packed": 2, "error": 3} | notes

    rows = pd.read_parquet(output_directory).set_index("source")
    assert rows.image[str(directory / "vehicle-0001.jpg")] == deleted
    assert all(
        rows.image[str(file)] == truncated.get(file.name, file.read_bytes()) for file in directory.glob("[vn]*.jpg")
    )
    assert rows.error[str(directory / "pipe.jpg")] == "not a regular file"
    assert find_inputs(output_directory, InputSettings()).image_count == 104
    with pytest.raises(viewgraph.UserError, match="Parquet already"):
        viewgraph.ingest(output_directory, tmp_path / "again")
    with pytest.raises(viewgraph.UserError, match="left alone"):
        viewgraph.ingest(directory, directory)


def test_ingest_through_symbolic_link_adds_no_row_twice_and_ignores_foreign_files(spark, tmp_path):
    write_vehicle_dataset(tmp_path, 3)
    (symlink := tmp_path / "link").symlink_to(tmp_path / "images")
    viewgraph.ingest(symlink, output_directory := tmp_path / "images" / "packed [1]: x")
    foreign_files = [output_directory / "notes.txt", output_directory / "part-0.parquet"]
    for file in foreign_files:
        file.write_text("mine")
    shutil.copytree(output_directory, output_directory / "backup")
    shutil.copy(symlink / "vehicle-0000.jpg", symlink / "vehicle-0001.jpg")

    counts = viewgraph.ingest(tmp_path / "images", output_directory)

    assert (counts["photos"], counts["packed"], counts["error"]) == (3, 1, 0)
    assert all(file.read_text() == "mine" for file in foreign_files)
    rows = read_pandas_table(output_directory)
    assert rows.image.tolist() == [Path(source).read_bytes() for source in rows.source]
