import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
from conftest import (
    DATA_DIRECTORY,
    MARKUP_FILE_NAME,
    REFERENCE_OPTIONS,
    REPOSITORY_ROOT,
    SMALL_OVERRIDES,
    export_graph_tables,
    list_recomputed_stages,
    needs_data,
    read_rows_by_name,
    wait_until,
)

import viewgraph
from viewgraph.storage.versions import lock_output_directory


def test_every_input_image_has_a_row(model):
    images = read_rows_by_name(model)
    nodes = model.table("nodes").to_pandas()
    assert len(images) == 102 and images.status[MARKUP_FILE_NAME] == "ok"
    assert images.reason["cut.jpg"].startswith("damaged") and images.status["cut.jpg"] == "unreadable"
    assert images.node[images.status == "ok"].isin(nodes.node).all()
    assert len(nodes) == 40 and len(nodes.merge(images, on=["node", "source"])) == 40


def test_paths_follow_true_azimuths(model, example):
    scores = viewgraph.evaluate(model, example / "labels.csv")["ordering"]
    for method in ("tree", "greedy"):
        assert scores[method]["pairs"] >= 10 and scores[method]["accuracy"] >= 0.75


def test_tree_paths_use_only_tree_edges(model):
    edges = model.table("edges").to_pandas().query("in_tree")
    paths = model.table("paths").to_pandas()
    left_turns = {(e.src, e.dst) if e.turn == "left" else (e.dst, e.src) for e in edges.itertuples()}
    assert len(edges) == 39
    for _, path in paths[paths.method == "tree"].groupby("path"):
        assert set(zip(path.node, path.node[1:], strict=False)) <= left_turns


def test_manifest_records_settings_counts_and_timings(model):
    manifest = model.manifest
    assert manifest["format_version"] == 3 and manifest["settings"]["nodes"]["count"] == 40
    assert manifest["counts"]["status"] == {"ok": 100, "unreadable": 2}
    assert manifest["stages"]["planes"]["seconds"] > 0 and manifest["versions"]["pyspark"].startswith("4.")


def test_repartitioned_dataframe_gives_same_graph_and_reuses_stages(spark, model, tmp_path, caplog):
    sources = model.table("images")["source"].to_pylist()[::-1]
    rows = pd.DataFrame({"source": sources, "image": [open(s, "rb").read() for s in sources], "owner": "me"})  # noqa: SIM115

    settings = viewgraph.load_settings(overrides=SMALL_OVERRIDES)

    dataframe_model = viewgraph.build(spark.createDataFrame(rows).repartition(7), tmp_path / "m", settings)

    assert export_graph_tables(dataframe_model) == export_graph_tables(model)
    assert dataframe_model.dataframe(spark, "images").where("owner = 'me'").count() == 102
    caplog.set_level(logging.INFO, "viewgraph")
    assert viewgraph.build(spark.createDataFrame(rows).repartition(3), dataframe_model.path, settings).version == 1
    assert any(re.fullmatch("features +reused", message) for message in caplog.messages)
    assert viewgraph.refresh(dataframe_model, spark.createDataFrame(rows))["status"] == "unchanged"


def test_changed_setting_recomputes_only_dependent_stages(model, model_copy, example, caplog):
    def rebuild_model(**changes):
        return viewgraph.build(
            example / "images", model_copy, viewgraph.load_settings(overrides=SMALL_OVERRIDES | changes)
        )

    caplog.set_level(logging.INFO, "viewgraph")
    assert rebuild_model().manifest == model.manifest
    assert "reused" in caplog.text and "done in" not in caplog.text
    assert list_recomputed_stages(rebuild_model(**{"paths.min_photos": 5})) == {"paths", "tables"}
    paper_model = rebuild_model(**{"edges.method": "paper"})
    assert list_recomputed_stages(paper_model) == {"edges", "tree", "paths", "tables"}
    assert export_graph_tables(paper_model)["edges"] != export_graph_tables(model)["edges"]


def test_rebuild_discards_cached_rows_of_changed_and_deleted_images(spark, example, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    files = [shutil.copy(file, directory) for file in sorted((example / "images").glob("vehicle-*"))[:30]]
    settings = viewgraph.load_settings(overrides={"nodes.count": 4, "features.kind": "gist"})
    viewgraph.build(directory, directory / "model", settings)
    os.remove(files[0])
    os.truncate(files[1], 0)

    rebuilt = viewgraph.build(directory, directory / "model", settings)

    assert rebuilt.manifest["counts"]["status"] == {"ok": 28, "unreadable": 1}
    assert rebuilt.table("thumbnails").num_rows == 28
    nodes = rebuilt.table("nodes").to_pandas()
    assert rebuilt.manifest["devices"] == {"cpu": 28}  # no network ran, and new photos get the model's kind of feature
    assert [label.node for label in viewgraph.Labeller(rebuilt).label_all(nodes.source)] == nodes.node.tolist()


def test_killed_build_resumes_under_spark_submit(reference_model, reference_images, tmp_path):
    output_directory = tmp_path / "m"
    options = [str(reference_images), "--out", str(output_directory), *REFERENCE_OPTIONS]
    command = [sys.executable, "-m", "viewgraph", "build", *options]
    with subprocess.Popen(command, start_new_session=True) as killed_process:
        try:
            finished_parts = wait_until(
                lambda: list(output_directory.glob("work/planes-*/table/part*.parquet")), killed_process
            )
        finally:
            os.killpg(killed_process.pid, signal.SIGKILL)
    with pytest.raises(viewgraph.UserError, match="has not finished"):
        viewgraph.Model(output_directory)

    submit_command = [
        REPOSITORY_ROOT / "spark-submit.sh",
        "build",
        "--master",
        "local[2]",
        "--conf",
        "spark.sql.shuffle.partitions=3",
    ]
    subprocess.run(
        [*submit_command, "--", *options], check=True, cwd=tmp_path, env=os.environ | {"PYSPARK_PYTHON": sys.executable}
    )

    resumed = viewgraph.Model(output_directory)
    assert "features" not in list_recomputed_stages(resumed) and "planes" in list_recomputed_stages(resumed)
    assert all(file.exists() for file in finished_parts)
    assert export_graph_tables(resumed) == export_graph_tables(reference_model)
    assert not list(output_directory.rglob(".draft-*"))


@pytest.mark.integration
def test_interrupt_during_spark_stage_prints_one_line(example, tmp_path):
    output_directory = tmp_path / "m"
    command = [sys.executable, "-m", "viewgraph", "build", example / "images", "--out", output_directory]
    restore_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=restore_interrupt
    ) as process:
        try:
            wait_until(lambda: list(output_directory.glob("work/features-*/table/.draft-*")), process)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        lines = process.communicate(timeout=120)[1].splitlines()
    messages = [line for line in lines if not line.startswith(("image index", "features"))]
    assert process.returncode == 130 and len(messages) == 1, "\n".join(messages)
    assert messages[0].startswith("viewgraph: stopped")


def test_build_rejects_output_directory_that_is_not_a_model(example, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my site"}')
    with pytest.raises(viewgraph.UserError, match="left alone"):
        viewgraph.build(example / "images", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "my site"}']


def test_build_rejects_locked_model(example, model_copy):
    with lock_output_directory(model_copy, "model"), pytest.raises(viewgraph.UserError, match="Another job"):
        viewgraph.build(example / "images", model_copy)


@needs_data
def test_paths_order_real_cars(spark, tmp_path):
    files = sorted((DATA_DIRECTORY / "turntable-cars" / "images").iterdir())[:250]
    built_model = viewgraph.build(files, tmp_path / "m")
    scores = viewgraph.evaluate(built_model, DATA_DIRECTORY / "turntable-cars" / "labels.csv")["ordering"]
    assert min(scores[method]["accuracy"] for method in ("tree", "greedy")) >= 0.78
