"""A standalone master, two workers and S3, from scripts/local-cluster.sh."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import REFERENCE_OPTIONS, REPOSITORY_ROOT, export_graph_tables, read_image_index, wait_until
from deltalake import DeltaTable, write_deltalake

import viewgraph
from viewgraph.core.settings import InputSettings
from viewgraph.images.inputs import find_inputs
from viewgraph.images.reading import read_image_records
from viewgraph.storage import lease
from viewgraph.storage.ownership import TABLE_LAYOUT, remove_own_files
from viewgraph.storage.parquet import write_pandas_table
from viewgraph.storage.paths import list_entries, to_storage_path

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS (`weed`) is not on the PATH")


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start the cluster, set its environment variables, and yield its directory."""
    directory = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_DRIVER_PYTHON", sys.executable)
        with subprocess.Popen([REPOSITORY_ROOT / "scripts" / "local-cluster.sh", directory, "18070"]) as script:
            try:
                wait_until((directory / "env").exists, script)
                for line in (directory / "env").read_text().splitlines():
                    patch.setenv(*line.removeprefix("export ").split("="))
                yield directory
            finally:
                kill_processes(psutil.Process(script.pid).children(recursive=True))  # SeaweedFS stops slowly
                script.terminate()
    shutil.rmtree(directory, ignore_errors=True)  # gigabytes of shipped files


def submit_job(job, *options, **popen):
    """Executors get an interpreter with no packages, and S3's address and keys are given only to Spark."""
    names = {"endpoint": "AWS_ENDPOINT_URL", "access.key": "AWS_ACCESS_KEY_ID", "secret.key": "AWS_SECRET_ACCESS_KEY"}
    environment = os.environ | {"PYSPARK_PYTHON": sys._base_executable}
    conf = [f"--conf=spark.hadoop.fs.s3a.{key}={environment.pop(variable)}" for key, variable in names.items()]
    spark = ["--master", os.environ["MASTER"], "--properties-file", REPOSITORY_ROOT / "conf" / "standalone.conf", *conf]
    spark += ["--executor-cores", "1", "--executor-memory", "1g", "--ship-env", "cpu"]
    # Five JVMs' optimising compilers would take most of a small machine.
    spark += [f"--conf=spark.{side}.extraJavaOptions=-XX:TieredStopAtLevel=1" for side in ("driver", "executor")]
    return subprocess.Popen(
        [REPOSITORY_ROOT / "spark-submit.sh", job, *spark, "--", *options], env=environment, **popen
    )


def test_build_on_s3_survives_lost_workers_matches_local_result_and_refreshes(cluster, reference_model, tmp_path):
    sources = reference_model.table("images")["source"].to_pylist()
    rows = pd.DataFrame({"source": sources, "image": [to_storage_path(source).read_bytes() for source in sources]})
    table_directory = to_storage_path("s3a://viewgraph/photos")
    write_pandas_table(rows, table_directory)
    output_directory = table_directory / "model"

    log = tmp_path / "log"
    with open(log, "w") as stream:
        build = submit_job(
            "build",
            str(table_directory),
            "--out",
            str(output_directory),
            *REFERENCE_OPTIONS,
            stdout=subprocess.PIPE,
            stderr=stream,
        )
        first, second = (psutil.Process(int((cluster / f"worker-{n}.pid").read_text())) for n in (1, 2))
        wait_until(
            lambda: "nearest" in log.read_text() and list(output_directory.glob("work/planes-*/table/*.parquet")), build
        )
        kill_processes(first.children(recursive=True))  # its executor, which it replaces
        wait_until(lambda: "\ntree " in log.read_text(), build)  # GraphFrames has checkpoints by now
        kill_processes([second, *second.children(recursive=True)])
        assert build.communicate(timeout=900)[0].startswith(b"32 photos") and build.returncode == 0, log.read_text()

    assert log.read_text().count("Lost executor") >= 2
    assert export_graph_tables(viewgraph.Model(output_directory)) == export_graph_tables(reference_model)

    write_pandas_table(rows[~rows.source.str.endswith("cut.jpg")], table_directory)
    refresh = [sys.executable, "-m", "viewgraph", "refresh", str(output_directory), str(table_directory)]
    summary = json.loads(subprocess.run(refresh, stdout=subprocess.PIPE, check=True).stdout)

    assert [summary[name] for name in ("version", "photos", "removed", "embedded")] == [2, 31, 1, 0]
    assert viewgraph.rollback(output_directory).table("images").num_rows == 32
    assert not [path for path in output_directory.rglob("*") if "checkpoints" in path.parts]
    written = [log.read_bytes(), *(file.read_bytes() for file in output_directory.rglob("*.json"))]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in written)


def test_build_rejects_caching_s3_stream_type(cluster, example):
    caching_option = "spark.hadoop.fs.s3a.input.stream.type=analytics"
    build = [sys.executable, "-m", "viewgraph", "build", example / "images", "--out", "s3a://viewgraph/stale"]
    process = subprocess.run([*build, "--set", caching_option], capture_output=True, text=True)
    assert process.returncode and "input.stream.type=classic" in process.stderr and "Traceback" not in process.stderr


def test_image_files_on_s3_are_listed_across_pages_and_read(cluster, example):
    directory, content = (
        to_storage_path("s3a://viewgraph/loose"),
        (example / "images" / "vehicle-0001.jpg").read_bytes(),
    )
    names = ["a b/_c: [1]?#.JPG", *(f"{index}.txt" for index in range(1000)), "z.jpg", ".hidden/a.jpg"]
    for name in names:
        directory.fs.pipe_file(f"{directory.path}/{name}", b"" if name.endswith("txt") else content)

    (rows,) = find_inputs("s3://viewgraph/loose/", InputSettings()).read_image_file_rows()

    sizes = {photo.index_row.source: photo.original_byte_count for photo in read_image_records(rows.to_pandas())}
    assert sizes == {f"{directory}/{name}": len(content) for name in (names[0], "z.jpg")}
    with pytest.raises(viewgraph.UserError, match="does not exist"):
        find_inputs("s3a://viewgraph/nowhere", InputSettings())


def test_delta_and_hive_tables_are_read_on_s3(cluster, tmp_path):
    rows = pa.table({"key": list("abcd"), "image": [b"1", b"2", b"3", b"4"], "listing": [7, 7, 9, 9]})
    write_deltalake(tmp_path / "delta", rows, partition_by=["listing"])
    DeltaTable(tmp_path / "delta").delete("key = 'b'")
    pq.write_to_dataset(rows, tmp_path / "hive", partition_cols=["listing"])
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        to_storage_path(f"s3a://viewgraph/tables/{file.relative_to(tmp_path)}").write_bytes(file.read_bytes())

    for name, expected in (("delta", {"a": 7, "c": 9, "d": 9}), ("hive", {"a": 7, "b": 7, "c": 9, "d": 9})):
        listing = read_image_index(f"s3a://viewgraph/tables/{name}")
        assert dict(zip(listing.source, listing.listing, strict=True)) == expected


def test_removing_table_on_s3_keeps_foreign_object(cluster):
    table = to_storage_path("s3a://viewgraph/owned/table")
    write_pandas_table(pd.DataFrame({"id": [1]}), table)
    (table / "part-1.parquet").write_bytes(b"mine")
    remove_own_files(table, TABLE_LAYOUT)
    assert [path.name for path in table.iterdir()] == ["part-1.parquet"]


def test_format_1_gallery_on_s3_is_migrated_and_rolled_back(cluster, format_1_template, tmp_path):
    source = format_1_template / "gallery"
    gallery = to_storage_path("s3a://viewgraph/gallery")
    for path in source.rglob("*.*"):
        if path.name != ".lock":
            (gallery / path.relative_to(source).as_posix()).write_bytes(path.read_bytes())

    assert viewgraph.enroll(tmp_path, gallery, remove="first").version == 2
    assert not list_entries(gallery / "clouds")
    assert viewgraph.rollback(gallery).names == ["first", "second"]
    assert (gallery / "clouds" / "first.ply").read_bytes() == (source / "clouds" / "first.ply").read_bytes()


@pytest.fixture
def lock_file(cluster, monkeypatch, request):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    return to_storage_path(f"s3a://viewgraph/{request.node.name}/.lock")


def test_exactly_one_concurrent_job_acquires_lease(lock_file):
    def acquire_lease(_):
        try:
            return lease.Lease(lock_file).__enter__()
        except viewgraph.Busy:
            return None

    with ThreadPoolExecutor(6) as threads:
        (winner,) = filter(None, threads.map(acquire_lease, range(6)))
    winner.__exit__()
    assert not lock_file.exists()


def test_expired_lease_cannot_be_renewed(lock_file):
    with lease.Lease(lock_file) as stalled:
        stalled._released.set()
        with lease.Lease(lock_file) as successor:
            with pytest.raises(viewgraph.Busy):
                stalled.renew()
            stalled.__exit__()
            successor.renew()
