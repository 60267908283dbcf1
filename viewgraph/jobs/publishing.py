"""The outputs of a Pipeline, written as the tables, the manifest and the report of a new version."""

import importlib.metadata
import platform
import time
from functools import partial
from typing import Any

import pyarrow as pa

from viewgraph import __version__
from viewgraph.backbones.weights import get_weights_digest
from viewgraph.core.errors import UserError
from viewgraph.core.stored_names import StageName, compute_cache_key
from viewgraph.features.weight_identity import list_model_weights
from viewgraph.graph.planes import get_turns
from viewgraph.jobs.pipeline import Pipeline
from viewgraph.report.model_page import get_displayed_image_ids, write_anchor_template, write_model_page
from viewgraph.report.summary import format_anchor_warnings
from viewgraph.spark.incremental import IncrementalTable
from viewgraph.spark.tables import collect_by_ids, write_table
from viewgraph.stages.duplicates import PAIRS_TABLE_NAME
from viewgraph.stages.output_tables import PLANE_COLUMNS, make_fingerprint_table, make_graph_tables, make_image_table
from viewgraph.stages.overview import count_images, sample_overview
from viewgraph.storage.model import Model
from viewgraph.storage.ownership import STAGE_LAYOUT, TABLE_LAYOUT, copy_own_files
from viewgraph.storage.parquet import read_pandas_table, write_pandas_table
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput
from viewgraph.storage.versions import publish_version

RECORDED_LIBRARIES = ["pyspark", "graphframes-py", "faiss-cpu", "openvino", "torch", "numpy"]
# The outputs that a model keeps. One without angles lacks the last three.
FITTED_STAGES = [
    *(StageName.PCA, StageName.NODES, StageName.PLANES, StageName.TREE, StageName.PATHS),
    *(StageName.CALIBRATION, StageName.ESTIMATOR, StageName.SPINS),
]
THUMBNAIL_SCHEMA = pa.schema({"id": pa.int64(), "thumbnail": pa.binary()})

type Outputs = dict[StageName, StageOutput]
type Manifest = dict[str, Any]


def publish_pipeline(pipeline: Pipeline) -> Model:
    """Run the stages of `pipeline` and publish a version, unless the current version has the same content."""
    job = pipeline.job
    pipeline = pipeline.check_student()
    outputs = pipeline.run_stages()
    key = compute_cache_key(pipeline.index.output, outputs, job.settings.dump_stored_values(), pipeline.index.notes)
    is_new = publish_version(job.lock, key, partial(_write_version, pipeline, outputs), job.settings.keep_versions)
    model = Model(job.lock.directory)
    if is_new:
        write_anchor_template(model)
        job.cache.remove_unused_outputs()
    return model


def _write_version(pipeline: Pipeline, outputs: Outputs, directory: StoragePath, header: Manifest) -> Manifest:
    """Write a version's tables and report in `directory`, and return its manifest."""
    job = pipeline.job
    start_time = time.monotonic()
    is_model = header["kind"] == "model"
    model = Model(job.lock.directory, header | _describe_version(pipeline, outputs, is_model))

    _write_image_table(pipeline, outputs, directory)
    counts: dict[str, Any] = {"photos": pipeline.index.image_count}
    model.manifest["baseline"] = None
    if is_model:
        model.manifest |= _write_model_state(pipeline, outputs, directory)
        counts |= _write_graph_tables(pipeline, outputs, directory)
    images = model.dataframe(job.runner.spark, "images")
    overview = sample_overview(
        images, job.cache.read_output(outputs[StageName.FEATURES]), get_displayed_image_ids(model)
    )
    write_pandas_table(overview, directory / "overview")
    model.manifest["counts"] = counts | count_images(images, model.has_angles)
    job.cache.record_timing(StageName.TABLES, time.monotonic() - start_time)
    model.manifest["stages"] = job.cache.timings

    pipeline.index.require_unchanged()
    if sum(model.manifest["counts"]["status"].values()) != pipeline.index.image_count:
        raise UserError(f"Another job has damaged {job.cache.directory}. Delete that directory and run again.")
    write_model_page(model, directory)
    return model.manifest


def _describe_version(pipeline: Pipeline, outputs: Outputs, is_model: bool) -> Manifest:
    """Return the manifest's fields that do not depend on the version's tables."""
    settings = pipeline.job.settings
    angles = None
    anchor_warnings = []
    if pipeline.has_angles:
        angles = outputs[StageName.CALIBRATION].metadata | outputs[StageName.ESTIMATOR].metadata
        angles.pop("count", None)  # the calibration table's rows
        if is_model:
            anchor_warnings = _list_anchor_warnings(pipeline, angles)
        else:
            angles["to_label"] = []
    weight_names = list_model_weights(settings.features.kind, angles)
    library_versions = {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}
    return {
        "inputs": pipeline.index.fingerprint,
        "settings": settings.dump_stored_values(),
        "versions": {"viewgraph": __version__, "python": platform.python_version()} | library_versions,
        "weights": {name: get_weights_digest(name) for name in weight_names},
        "skipped": pipeline.index.notes["skipped"],
        "warnings": pipeline.index.notes["warnings"],
        "anchor_warnings": anchor_warnings,
        "retryable": outputs[StageName.FEATURES].metadata.get("retryable", 0),
        "angles": angles,
        "devices": outputs[StageName.FEATURES].metadata["devices"],
    }


def _list_anchor_warnings(pipeline: Pipeline, angles: dict[str, Any]) -> list[str]:
    sources = {}
    if ids := [*angles.get("disagreeing_anchors", []), *angles.get("unreadable_anchors", [])]:
        image_index = pipeline.job.cache.read_output(pipeline.index.output)
        sources = dict(collect_by_ids(image_index.select("id", "source"), ids).itertuples(index=False))
    return format_anchor_warnings(angles, sources)


def _write_image_table(pipeline: Pipeline, outputs: Outputs, directory: StoragePath) -> None:
    read_output = pipeline.job.cache.read_output
    images = make_image_table(
        read_output(pipeline.index.output),
        read_output(outputs[StageName.FEATURES]),
        read_output(outputs[StageName.DUPLICATES]),
        read_output(outputs[StageName.NEAREST]),
        read_output(outputs[StageName.AZIMUTHS]) if pipeline.has_angles else None,
        pipeline.job.settings.duplicates.set_aside,
    )
    write_table(images, directory / "images")


def _write_model_state(pipeline: Pipeline, outputs: Outputs, directory: StoragePath) -> Manifest:
    """Write what `assign` and `refresh` need, so that neither depends on `work/`. Return its manifest fields."""
    job = pipeline.job
    previous_model = None if pipeline.refit else pipeline.previous_model  # None if this job fitted the model
    image_index = job.cache.read_output(pipeline.index.output)
    features = job.cache.read_output(outputs[StageName.FEATURES])
    fingerprints = make_fingerprint_table(image_index, features, pipeline.index.is_dataframe, not previous_model)
    write_table(fingerprints, directory / "stamps")
    embeddings = job.cache.read_output(pipeline.get_output(StageName.UNIQUE))
    write_table(embeddings.join(image_index.select("id", "source"), "id"), directory / "vectors")
    thumbnails = IncrementalTable(job.runner, "tables", directory / "thumbnails", THUMBNAIL_SCHEMA)
    thumbnails.map_parquet_files(outputs[StageName.FEATURES].table_directory, THUMBNAIL_SCHEMA.names, lambda rows: rows)
    copy_own_files(
        outputs[StageName.DUPLICATES].directory / PAIRS_TABLE_NAME, directory / PAIRS_TABLE_NAME, TABLE_LAYOUT
    )

    fitted = {name: outputs[name] for name in FITTED_STAGES if name in outputs}
    for name, output in fitted.items():
        copy_own_files(output.directory, directory / "fitted" / name, STAGE_LAYOUT)
    baseline = {
        "photos": pipeline.index.image_count,
        "nodes": outputs[StageName.NODES].metadata["count"],
        "far": outputs[StageName.NEAREST].metadata["far"],
    }
    return {
        "fitted": {name.value: {"key": output.key, "facts": output.metadata} for name, output in fitted.items()},
        "baseline": previous_model.manifest["baseline"] if previous_model else baseline,
    }


def _write_graph_tables(pipeline: Pipeline, outputs: Outputs, directory: StoragePath) -> dict[str, Any]:
    """Write the tables `nodes`, `edges` and `paths`, and return their counts."""
    spins = None
    if pipeline.has_angles:
        spins = read_pandas_table(outputs[StageName.SPINS].table_directory, ["path", "position", "id"])
    tables = make_graph_tables(
        pipeline.job.cache.read_output(pipeline.index.output),
        read_pandas_table(outputs[StageName.NODES].table_directory, ["node", "id"]),
        read_pandas_table(outputs[StageName.PLANES].table_directory, PLANE_COLUMNS),
        read_pandas_table(outputs[StageName.TREE].table_directory),
        read_pandas_table(outputs[StageName.PATHS].table_directory),
        spins,
    )
    for name, table in tables.items():
        write_pandas_table(table, directory / name)
    return {
        "nodes": len(tables["nodes"]),
        "warps": len(get_turns(pipeline.job.settings.planes)) * int(tables["nodes"].planes_tried.sum()),
        "edges": len(tables["edges"]),
        "paths": {method: int(steps.path.nunique()) for method, steps in tables["paths"].groupby("method")},
    }
