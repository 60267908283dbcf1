"""The pandas UDFs, the Spark ML stages, Structured Streaming and Spark Connect."""

import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from conftest import read_rows_by_name
from pyspark import cloudpickle
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer
from pyspark.sql import functions as F

import viewgraph
from viewgraph.core.angles import subtract_angles
from viewgraph.inference.labels import LABEL_FIELDS
from viewgraph.ml import ViewpointEstimator, ViewpointModel, make_embedding_udf, make_label_udf

NAMES = ["cut.jpg", "page.png", "vehicle-0001.jpg", "vehicle-0002.jpg"]


@pytest.fixture
def photos(spark, noisy_images):
    """Four images and a null, with other columns of types that a copy would lose."""
    contents = [*((noisy_images / name).read_bytes() for name in NAMES), None]
    rows = [(index, content, Decimal("1.50"), {"tags": [index]}) for index, content in enumerate(contents)]
    return spark.createDataFrame(rows, "index int, content binary, price decimal(5,2), extra map<string,array<int>>")


def collect_structs(rows, column_name="viewpoint"):
    return [row[column_name] for row in sorted(rows.collect(), key=lambda row: row["index"])]


def test_loaded_model_keeps_columns_gives_build_rows_and_is_lazy(spark, azimuth_model, photos):
    tracker = spark.sparkContext.statusTracker()
    job_ids = tracker.getJobIdsForGroup()
    labelled = ViewpointModel.load(azimuth_model.path).setInputCol("content").setOutputCol("view").transform(photos)
    assert tracker.getJobIdsForGroup() == job_ids

    labels = collect_structs(labelled, "view")

    assert labelled.schema["view"].dataType.names == LABEL_FIELDS
    assert labelled.drop("view").schema == photos.schema and labelled.drop("view").collect() == photos.collect()
    expected = read_rows_by_name(azimuth_model).loc[NAMES]
    assert [label.status for label in labels] == [*expected.status, "unreadable"]
    assert [label.reason for label in labels] == [*expected.reason, "the row has no picture"]
    assert [label.azimuth for label in labels] == [None, None, *expected.azimuth[2:], None]
    assert labels[2].objects[0].box == labels[2].box and labels[0].objects == []


def test_registered_udf_reads_bytes_paths_and_image_structs(spark, azimuth_model, noisy_images):
    path = noisy_images / NAMES[2]
    spark.udf.register("viewpoint", make_label_udf(azimuth_model))
    spark.read.format("binaryFile").load(str(path)).createOrReplaceTempView("files")
    spark.read.format("image").load(
        [str(path), str(noisy_images / "<script>alert(1)<.png"), str(noisy_images / "cut.jpg")]
    ).createOrReplaceTempView("decoded")
    query = """SELECT viewpoint(content), viewpoint(path), viewpoint(named_struct('bytes', content, 'path', 'a.jpg')),
        viewpoint('/no/such/file.jpg'), viewpoint('http://127.0.0.1:9/a.jpg') FROM files"""

    *labels, missing, url = spark.sql(query).first()
    decoded = [row[0] for row in spark.sql("SELECT viewpoint(image) FROM decoded").collect()]

    expected_azimuth = read_rows_by_name(azimuth_model).azimuth[NAMES[2]]
    assert [label.azimuth for label in labels] == [expected_azimuth] * 3
    assert [label.source for label in labels] == [None, f"file:{path}", "a.jpg"]
    assert (missing.reason, url.status) == ("the file is missing", "unreadable")
    (decoded_label,) = (label for label in decoded if label.source.endswith(NAMES[2]))
    assert abs(subtract_angles(decoded_label.azimuth, expected_azimuth)) < 15


def test_embedding_udf_gives_descriptors_or_model_nodes(model, photos, noisy_images):
    rows = photos.select(
        "index", make_embedding_udf()("content").alias("plain"), make_embedding_udf(model)("content").alias("own")
    ).cache()
    plain, own = collect_structs(rows, "plain"), collect_structs(rows, "own")
    rows.unpersist()

    assert [row.status for row in plain] == ["unreadable", "ok", "ok", "ok", "unreadable"]
    assert plain[0].reason and plain[0].embedding is None and own[0].node is None
    assert len(plain[2].embedding) == 4096 and np.linalg.norm(plain[2].embedding) == pytest.approx(1, abs=0.01)
    assert [row.node for row in own[2:4]] == read_rows_by_name(model).node[NAMES[2:]].tolist()
    expected = viewgraph.Labeller(model).compute_embeddings([noisy_images / NAMES[2]])[0]
    np.testing.assert_allclose(own[2].embedding, expected, atol=1e-3)


def test_stream_is_labelled_across_micro_batches(spark, azimuth_model, photos, tmp_path):
    photos.repartition(2).write.parquet(str(tmp_path / "input"))
    stream = spark.readStream.schema(photos.schema).option("maxFilesPerTrigger", 1).parquet(str(tmp_path / "input"))
    viewpoint_model = ViewpointModel.load(azimuth_model.path)
    writer = viewpoint_model.transform(stream).writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))

    query = writer.trigger(availableNow=True).start(str(tmp_path / "output"))

    assert query.awaitTermination(300) and len(query.recentProgress) == 2
    assert collect_structs(spark.read.parquet(str(tmp_path / "output"))) == collect_structs(
        viewpoint_model.transform(photos)
    )


def test_pipeline_is_fitted_saved_and_loaded(spark, example, photos, tmp_path):
    files = spark.read.format("binaryFile").load([str(path) for path in example.glob("images/vehicle-00[0-3]?.jpg")])
    stages = [
        SQLTransformer(statement="SELECT *, content AS jpg FROM __THIS__"),
        ViewpointEstimator(category="car", inputCol="jpg"),
    ]
    Pipeline(stages=stages).save(str(tmp_path / "pipeline"))

    fitted = Pipeline.load(str(tmp_path / "pipeline")).fit(files)
    fitted.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))

    labels = collect_structs(loaded.transform(photos))
    assert labels == collect_structs(fitted.transform(photos)) and loaded.stages[1].doubts == []
    assert [label.status for label in labels] == ["unreadable", "off_topic", "ok", "ok", "unreadable"]
    expected_azimuths = pd.read_csv(example / "labels.csv").azimuth[1:3]
    assert subtract_angles(expected_azimuths, [label.azimuth for label in labels[2:4]]).abs().max() < 30


def test_invalid_use_gives_user_error(spark, azimuth_model, photos):
    viewpoint_model = ViewpointModel.load(azimuth_model.path)
    cases = [
        (lambda: viewpoint_model.copy().setInputCol("price").transform(photos), "has the type decimal"),
        (lambda: viewpoint_model.copy().setOutputCol("Price").transform(photos), "already a column"),
        (lambda: viewpoint_model.write().overwrite().save(str(azimuth_model.path)), "is not overwritten"),
        (lambda: ViewpointEstimator().fit(photos), "needs a category"),
        (lambda: ViewpointEstimator(category="car").fit(photos), "at least 25 photos, and found 4"),
        (lambda: make_label_udf(), "needs a category"),
    ]
    for call, expected_message in cases:
        with pytest.raises(viewgraph.UserError, match=expected_message):
            call()


def test_udf_does_not_send_s3_keys_to_server(spark, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    serialized_function = cloudpickle.dumps(make_label_udf(category="car").func)
    assert b"owlvit" in serialized_function and b"dummy-secret" not in serialized_function


def test_filter_on_label_runs_udf_once(azimuth_model, photos):
    labelled = ViewpointModel.load(azimuth_model.path).transform(photos).where(F.col("viewpoint.status") == "ok")
    assert labelled._jdf.queryExecution().executedPlan().toString().count("ArrowEvalPython") == 1


CONNECT_CODE = """
import json, sys
from pyspark.sql import SparkSession
from viewgraph.ml import ViewpointEstimator, ViewpointModel
builder = SparkSession.builder.remote("local[2]").config("spark.connect.grpc.binding.address", "127.0.0.1")
options = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
spark = builder.config(map=options | {"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}).getOrCreate()
photos = spark.read.format("binaryFile").load(sys.argv[2:])
fitted = ViewpointEstimator(category="car").fit(photos)
for _ in range(2):
    fitted.write().overwrite().save(sys.argv[1])
rows = ViewpointModel.load(sys.argv[1]).transform(photos.orderBy("path").limit(2)).select("viewpoint.azimuth")
print(json.dumps([row.azimuth for row in rows.collect()]))
spark.stop()
"""


@pytest.mark.integration
def test_spark_connect_fits_saves_and_labels_with_shipped_weights_and_no_jars(example, tmp_path, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    files = sorted(example.glob("images/vehicle-*.jpg"))[:27]
    command = [sys.executable, "-c", CONNECT_CODE, tmp_path / "saved", *files]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900)
    expected_azimuths = pd.read_csv(example / "labels.csv").azimuth[1:3]
    assert subtract_angles(expected_azimuths, json.loads(output.splitlines()[-1])).abs().max() < 30
