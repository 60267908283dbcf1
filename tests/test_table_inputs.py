"""Parquet, Delta, Hive, WebDataset and DataFrame inputs: each live row once, with a unique name and its columns."""

import base64
import csv
import datetime
import errno
import io
import json
import os
import struct
import tarfile
from dataclasses import replace
from decimal import Decimal
from functools import partial
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import read_image_index
from deltalake import DeltaTable, write_deltalake
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import viewgraph
from viewgraph.core.settings import InputSettings
from viewgraph.images import files
from viewgraph.images.decoding import encode_jpeg
from viewgraph.images.inputs import find_inputs
from viewgraph.images.reading import read_image_records
from viewgraph.report.summary import format_model_summary

BASE_WIDTH = 20


def make_jpeg(index):
    """Return a JPEG whose width encodes `index`."""
    return encode_jpeg(np.zeros((20, BASE_WIDTH + index, 3), np.uint8))


def make_table(row_count=6, **columns):
    keys = [f"k{index}" for index in range(row_count)]
    return pa.table({"key": keys, "image": list(map(make_jpeg, range(row_count))), **columns})


def read_indices(image_index):
    """Return, by source, the `index` that `make_jpeg` encoded in each image, or the `reason` that it is unreadable."""
    return {
        record.index_row.source: record.reason or record.image.shape[1] - BASE_WIDTH
        for record in read_image_records(image_index)
    }


def write_shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_path_table(directory, paths):
    pq.write_table(pa.table({"path": paths}), directory / "a.parquet")
    return directory / "a.parquet"


def patch_stat_error(monkeypatch, failing_path, error_number):
    """Make `os.stat` and `os.lstat` fail for `failing_path`. File permissions would not affect a test run as root."""

    def get_status(original_function, path, **options):
        if str(path) == str(failing_path):
            raise OSError(error_number, os.strerror(error_number))
        return original_function(path, **options)

    for name in ("stat", "lstat"):
        monkeypatch.setattr(os, name, partial(get_status, getattr(os, name)))


def test_parquet_rows_are_listed_beside_unrelated_image_file(tmp_path):
    pq.write_table(make_table(), tmp_path / "train.parquet")
    (tmp_path / "banner.jpg").write_bytes(make_jpeg(9))
    assert sorted(read_indices(read_image_index(tmp_path)).values()) == [0, 1, 2, 3, 4, 5, 9]


@pytest.mark.parametrize("column", [{"file_name": ["a.jpg"]}, {"caption": ["a car"]}, {"hash": [b"1234"]}])
def test_metadata_table_beside_image_files_is_skipped_and_counted(tmp_path, column):
    (tmp_path / "a.jpg").write_bytes(make_jpeg(0))
    pq.write_table(pa.table(column), tmp_path / "metadata.parquet")
    image_index = read_image_index(tmp_path)
    assert len(image_index) == 1
    assert image_index.attrs["skipped"] == {"Parquet file of metadata": 1}


def test_delta_table_lists_live_rows_with_partition_values(tmp_path):
    table_path = tmp_path / "my table"
    write_deltalake(table_path, make_table(shop=["a b/%"] * 3 + ["c", "c", None]), partition_by=["shop"])
    DeltaTable(table_path).delete("key IN ('k1', 'k3')")
    DeltaTable(table_path).create_checkpoint()

    image_index = read_image_index(table_path)

    assert read_indices(image_index) == {"k0": 0, "k2": 2, "k4": 4, "k5": 5}
    assert image_index.set_index("source").shop.to_dict() == {"k0": "a b/%", "k2": "a b/%", "k4": "c", "k5": None}
    assert read_indices(read_image_index(table_path / "shop=c")) == {"k4": 4}


def test_delta_deletion_vector_excludes_rows(tmp_path):
    write_deltalake(tmp_path, make_table(), configuration={"delta.enableDeletionVectors": "true"})
    first_commit = (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    (add_action,) = (action["add"] for action in map(json.loads, first_commit) if "add" in action)
    # The Delta protocol's magic number, then a 64-bit Roaring bitmap of the rows 1 and 3.
    bitmap = struct.pack("<IQI" + "IIHHI" + "HH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 3)
    deletion_vector = {
        "storageType": "i",
        "pathOrInlineDv": base64.z85encode(bitmap).decode(),
        "sizeInBytes": len(bitmap),
        "cardinality": 2,
    }
    actions = [
        {"remove": {"path": add_action["path"], "dataChange": True}},
        {"add": add_action | {"deletionVector": deletion_vector}},
    ]
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    assert read_indices(read_image_index(tmp_path)) == {"k0": 0, "k2": 2, "k4": 4, "k5": 5}


def test_iceberg_table_is_rejected_with_format_name(tmp_path):
    for name in ("data", "metadata"):
        (tmp_path / name).mkdir()
    pq.write_table(make_table(), tmp_path / "data" / "0.parquet")
    (tmp_path / "metadata" / "v1.metadata.json").write_text("{}")
    with pytest.raises(viewgraph.UserError, match="Iceberg"):
        read_image_index(tmp_path)


def test_hive_partition_values_are_passed_through(tmp_path):
    table = make_table(listing=[1, 1, 2, 2, 3, 3], make=["a b", "c/d"] * 2 + [None] * 2, code=["007", "12"] * 3)
    partition_columns = ["listing", "make", "code"]
    pq.write_to_dataset(table, tmp_path, partition_cols=partition_columns)
    image_index = read_image_index(tmp_path).sort_values("source")
    assert image_index[partition_columns].to_dict("list") == table.select(partition_columns).to_pydict()


def test_shard_takes_columns_and_failed_downloads_from_metadata_table(tmp_path):
    write_shard(tmp_path / "00000.tar", {"000.jpg": make_jpeg(0), "000.json": b"{}", "002.jpg": make_jpeg(2)})
    pq.write_table(pa.table({"key": ["002", "001", "000"], "caption": list("cba")}), tmp_path / "00000.parquet")
    image_index = read_image_index(tmp_path)
    assert read_indices(image_index) == {"000": 0, "001": "the row has no picture", "002": 2}
    assert image_index.sort_values("source").caption.tolist() == list("abc")
    assert image_index.id.is_unique


def test_truncated_shard_lists_complete_images_with_warning(tmp_path):
    keys = [f"{'long/' * 30}{index}" for index in range(200)]
    members = {}
    for index, key in enumerate(keys):
        members |= {f"{key}.jpg": make_jpeg(index), f"{key}.txt": b"text"}
    shard_path = tmp_path / "a.tar"
    write_shard(shard_path, members)
    with tarfile.open(shard_path) as archive:
        os.truncate(shard_path, archive.getmember(f"{keys[190]}.jpg").offset + 100)
    image_index = read_image_index(tmp_path)
    assert read_indices(image_index) == dict(zip(keys, range(190), strict=False))
    assert (image_index.txt == "text").all()
    assert "truncated" in image_index.attrs["warnings"][0]


@pytest.mark.parametrize("encoding", ["dictionary", "spark"])
def test_dictionary_encoded_and_spark_image_columns_are_read(tmp_path, encoding):
    spark_image = {"origin": "a", "height": 20, "width": 23, "nChannels": 3, "mode": 16, "data": bytes(20 * 23 * 3)}
    column = pa.array([make_jpeg(3)]).dictionary_encode() if encoding == "dictionary" else [spark_image]
    pq.write_table(pa.table({"image": column}), tmp_path / "a.parquet")
    assert list(read_indices(read_image_index(tmp_path)).values()) == [3]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"images": [[{"bytes": b"1", "path": "a.jpg"}]]}, "type list<.*struct<bytes"),
        ({"image": [base64.b64encode(make_jpeg(0)).decode()]}, "type string"),
        ({"image": ["http://127.0.0.1:9/a.jpg"]}, "download URLs"),
    ],
)
def test_unsupported_image_column_error_gives_type(tmp_path, column, message):
    pq.write_table(pa.table(column), tmp_path / "a.parquet")
    with pytest.raises(viewgraph.UserError, match=message):
        read_image_index(tmp_path)


def test_path_column_is_read_and_changed_image_changes_fingerprint(tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.jpg").write_bytes(make_jpeg(index))
    paths = [
        "0.jpg",
        str(tmp_path / "1.jpg"),
        (tmp_path / "2.jpg").as_uri(),
        "3.jpg",
        "s3a://b/4.jpg",
        "http://127.0.0.1:9/5.jpg",
    ]
    table_path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"path": paths, "md5": [bytes(16)] * 6}), table_path)
    image_index = read_image_index(table_path)
    fingerprint = find_inputs(table_path, InputSettings()).fingerprint
    expected = [0, 1, 2, "the file is missing", "the row has no picture", "the row has no picture"]
    assert read_indices(image_index) == dict(zip(paths, expected, strict=True))

    (tmp_path / "1.jpg").write_bytes(make_jpeg(7))

    assert find_inputs(table_path, InputSettings()).fingerprint != fingerprint
    assert (read_image_index(table_path).id != image_index.id).tolist() == [False, True, False, False, False, False]


@pytest.mark.parametrize(
    ("error_number", "reason"),
    [(errno.EACCES, "permission denied"), (errno.ELOOP, f"cannot be opened: {os.strerror(errno.ELOOP)}")],
)
def test_inaccessible_linked_file_is_not_reported_as_missing(tmp_path, monkeypatch, error_number, reason):
    (tmp_path / "0.jpg").write_bytes(make_jpeg(0))
    table_path = write_path_table(tmp_path, ["0.jpg", "1.jpg"])
    with monkeypatch.context() as patch:
        patch_stat_error(patch, tmp_path / "0.jpg", error_number)
        assert read_indices(read_image_index(table_path)) == {"0.jpg": reason, "1.jpg": "the file is missing"}
    assert read_indices(read_image_index(table_path)) == {"0.jpg": 0, "1.jpg": "the file is missing"}


def test_transient_error_on_linked_file_is_raised(tmp_path, monkeypatch):
    table_path = write_path_table(tmp_path, ["0.jpg"])
    patch_stat_error(monkeypatch, tmp_path / "0.jpg", errno.ESTALE)
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        read_image_index(table_path)


def test_expired_s3_credentials_on_linked_file_are_raised(tmp_path, monkeypatch):
    inputs = find_inputs(write_path_table(tmp_path, ["0.jpg"]), InputSettings())
    ((file, layout),) = inputs.tables.items()
    inputs.tables[file] = replace(layout, base_directory="s3a://bucket/table")
    filesystem = Mock()
    filesystem.info.side_effect = PermissionError("The provided token has expired")
    monkeypatch.setattr(files, "get_s3_filesystem", lambda: filesystem)

    with pytest.raises(PermissionError, match="expired"):
        list(inputs.tables[file].read_rows(file, inputs.notes))
    with pytest.raises(viewgraph.UserError, match="expired"):
        _ = inputs.fingerprint


def test_listing_reads_image_bytes_only_in_row_group_with_null(tmp_path):
    cells = [{"bytes": make_jpeg(index), "path": f"{index}.jpg"} for index in range(6)]
    cells[3]["bytes"] = None
    for index in range(6):
        (tmp_path / f"{index}.jpg").write_bytes(make_jpeg(10 + index))
    table_path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": cells}), table_path, row_group_size=2)
    assert read_indices(read_image_index(table_path)) == {f"{index}.jpg": index for index in range(6)} | {"3.jpg": 13}

    metadata = pq.read_metadata(table_path)
    with open(table_path, "r+b") as stream:  # corrupt the image bytes of the other row groups
        for group_index in (0, 2):
            chunk = metadata.row_group(group_index).column(0)
            stream.seek(chunk.dictionary_page_offset)
            stream.write(b"\xff" * chunk.total_compressed_size)

    assert read_image_index(table_path)["column"].isna().tolist() == [False, False, False, True, False, False]


@pytest.mark.parametrize("settings", [{}, {"key_column": "url"}])
def test_constant_source_column_is_passed_through_and_not_used_as_key(tmp_path, settings):
    table = make_table(source=["flickr"] * 6).rename_columns({"key": "url"})
    pq.write_table(table, tmp_path / "a.parquet")
    image_index = read_image_index(tmp_path, **settings)
    assert image_index.source.tolist() == table["url"].to_pylist()
    assert (image_index.input_source == "flickr").all()


def test_dropped_and_converted_columns_have_warnings(tmp_path):
    mask = [np.random.default_rng(0).bytes(10_000)]
    pq.write_table(make_table(1, mask=mask, code=[7], big=pa.array([2**63], pa.uint64())), tmp_path / "a.parquet")
    pq.write_table(make_table(1, code=["x"]), tmp_path / "b.parquet")
    image_index = read_image_index(tmp_path)
    assert image_index.code.tolist() == ["7", "x"]
    assert image_index.big[0] == 2**63
    assert [warning.split("'")[1] for warning in image_index.attrs["warnings"]] == ["big", "code", "mask"]


def test_assign_makes_repeated_keys_unique_and_compares_images_by_content(spark, format_1, tmp_path):
    contents = [(format_1 / "photos" / f"0{index}.jpg").read_bytes() for index in (1, 0, 2)]
    keys = [f"/tmp/format-1/photos/0{index}.jpg" for index in range(3)]  # the sources in the model
    pq.write_table(pa.table({"key": keys, "jpg": contents}), tmp_path / "same-keys.parquet")
    for directory_name, column_name in (("a", "Make"), ("b", "make")):
        (tmp_path / directory_name).mkdir()
        table = pa.table({"key": ["0"], "jpg": [b""], column_name: [directory_name]})
        pq.write_table(table, tmp_path / directory_name / "0.parquet")
    (tmp_path / "a" / "notes.txt").touch()

    input_paths = [tmp_path / name for name in ("same-keys.parquet", "a", "b")]
    result = viewgraph.assign(format_1 / "model", input_paths, tmp_path / "result")

    images = result.table("images").to_pandas().set_index("source")
    assert images.duplicate_of[keys].tolist() == [keys[1], keys[0], None]
    assert images.Make.dropna().to_dict() == {f"{tmp_path}/{name}/0.parquet/0": name for name in "ab"}
    summary = format_model_summary(result)
    assert "Skipped: 1 .txt." in summary
    assert "2 rows share a key" in summary


def test_assign_keeps_dataframe_types_and_names_rows_by_content(spark, model, tmp_path):
    row = {
        "image": make_jpeg(0),
        "price": Decimal("12.50"),
        "seen": datetime.datetime(2026, 1, 2, 3, 4, 5, 6),
        "day": datetime.date(2026, 1, 2),
        "age": datetime.timedelta(hours=5),
        "tags": ["=a", "b"],
        "sizes": {"width": 3},
        "checksum": b"\x01\x02",
        "vector": Vectors.dense([1.0, 2.0]),
    }
    derived_columns = {
        "seller": F.struct(F.lit("x").alias("name")),
        "a.b c": F.lit(1),
        "status": F.lit(1.5).cast("float"),
        "price": F.col("price").cast("decimal(9, 2)"),
    }
    dataframe = spark.createDataFrame([row, row]).withColumns(derived_columns)

    result = viewgraph.assign(model, dataframe, tmp_path / "result")

    expected = dataframe.drop("image").withColumnRenamed("status", "input_status")
    passthrough = result.dataframe(spark, "images").select([f"`{name}`" for name in expected.columns])
    assert passthrough.dtypes == expected.dtypes
    assert passthrough.collect() == expected.collect()
    stream = io.StringIO()
    viewgraph.export(result, "images", stream)
    first_row, second_row = csv.DictReader(io.StringIO(stream.getvalue()))
    assert first_row["source"].startswith("#1/sha256:")
    assert second_row["source"] == first_row["source"].replace("#1", "#2")
    assert (first_row["tags"], first_row["price"], first_row["checksum"]) == ('["=a", "b"]', "12.50", "0102")
    assert not (result.path / "work" / "input").exists()
