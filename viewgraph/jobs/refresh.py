"""The job `refresh`, which brings a model up to date with its collection."""

import time
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from viewgraph.core.errors import Busy, UserError
from viewgraph.core.settings import Settings
from viewgraph.core.stored_names import StageName, compute_cache_key
from viewgraph.features.weight_identity import require_same_weights
from viewgraph.graph.drift import measure_drift
from viewgraph.images.files import has_shard_suffix
from viewgraph.images.inputs import Inputs
from viewgraph.jobs.anchors import load_model_anchors, match_anchors, read_anchor_labels
from viewgraph.jobs.context import JobContext, open_job
from viewgraph.jobs.indexing import ImageIndex, Photos, estimate_image_count, find_job_inputs, index_images
from viewgraph.jobs.pipeline import Pipeline, Refit, get_fitted_outputs, make_model_argument
from viewgraph.jobs.publishing import publish_pipeline
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.spark.tables import collect_by_ids
from viewgraph.stages.graph import select_remaining_planes
from viewgraph.stages.identity import inherit_ids
from viewgraph.stages.nodes import select_remaining_nodes
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import read_pandas_table
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.versions import lock_output_directory

FIXED_FEATURE_SETTINGS = ["kind", "precision", "padding"]  # only `build` can change these
REFIT_SETTINGS = ["seed", "features", "duplicates", "nodes", "planes", "edges", "paths"]  # a change causes a refit
MIN_NODE_COUNT = 4
NO_CHANGES: dict[str, Any] = {"added": 0, "removed": 0, "embedded": 0, "refitted": False, "drift": None}


def refresh(
    model: Model | str | StoragePath,
    photos: Photos,
    settings: Settings | None = None,
    *,
    refit: bool = False,
    anchors: str | StoragePath | None = None,
    spark: SparkSession | None = None,
) -> dict[str, Any]:
    """Embed new and changed images, drop deleted ones, and refit if `refit` is true or the collection has drifted.

    `photos` is the whole collection. The model's stored settings apply, except those that `settings` sets explicitly.
    New `anchors` replace the model's own, in a refit that changes its directions if they outweigh the collection.
    Returns the summary that the command prints.
    """
    start_time = time.monotonic()
    settings = settings or Settings()
    with use_job_s3_options(settings, spark):
        current_model = Model(model.path if isinstance(model, Model) else model).require_model()
        settings = settings.merge_with_stored(current_model.manifest["settings"])
        _check_arguments(current_model, settings, bool(anchors))
        inputs = find_job_inputs(photos, current_model.path, settings)
        labels = read_anchor_labels(anchors)
        is_refit_requested = refit or bool(labels)

        changes = None
        is_unchanged = isinstance(inputs, Inputs) and _is_up_to_date(current_model, inputs.fingerprint, settings)
        if is_refit_requested or not is_unchanged or current_model.manifest.get("retryable"):
            with (
                lock_output_directory(current_model.path, "model") as lock,
                open_job(lock, settings, spark, image_count=estimate_image_count(inputs)) as job,
            ):
                if Model(current_model.path).version != current_model.version:
                    raise Busy(f"Another job has just changed {current_model.path}.")
                changes = _update_model(job, current_model, inputs, labels, is_refit_requested)
        summary = _make_summary(Model(current_model.path), inputs, changes)
    return summary | {"seconds": round(time.monotonic() - start_time, 1)}


def _check_arguments(model: Model, settings: Settings, has_anchors: bool) -> None:
    require_same_weights(model)
    values = settings.dump_stored_values()["features"]
    for name in FIXED_FEATURE_SETTINGS:
        stored_value = model.manifest["settings"]["features"][name]
        if values[name] != stored_value:
            raise UserError(
                f"features.{name} changed from {stored_value!r} to {values[name]!r}, which needs a new build."
            )
    if has_anchors and not model.has_angles:
        raise UserError(f"{model.path} has no angles to correct. Build it with --category or --anchors.")


def _is_up_to_date(model: Model, fingerprint: str, settings: Settings) -> bool:
    return fingerprint == model.manifest["inputs"] and settings.dump_stored_values() == model.manifest["settings"]


def _make_summary(model: Model, inputs: Inputs | DataFrame, changes: dict[str, Any] | None) -> dict[str, Any]:
    manifest = model.manifest
    skipped_counts = manifest.get("skipped", {})
    # A newly skipped file makes no new version. What a shard skips is known only from indexing it.
    if (
        changes is None
        and isinstance(inputs, Inputs)
        and not any(has_shard_suffix(file.path) for file in inputs.tables)
    ):
        skipped_counts = inputs.notes.to_dict()["skipped"]
    return {
        "status": "updated" if changes else "unchanged",
        "model": str(model.path),
        "version": model.version,
        "photos": manifest["counts"]["photos"],
        **(changes or NO_CHANGES),
        "statuses": manifest["counts"]["status"],
        "doubts": manifest["angles"]["doubts"] if model.has_angles else [],
        "skipped": skipped_counts,
        "warnings": manifest.get("warnings", []) + manifest.get("anchor_warnings", []),
    }


def _update_model(
    job: JobContext, model: Model, inputs: Inputs | DataFrame, labels: dict[str, float], is_refit_requested: bool
) -> dict[str, Any] | None:
    """Publish a new version of `model` and return the fields of NO_CHANGES, or return None if nothing has changed."""
    settings = job.settings
    stored_counts = model.manifest["counts"]
    index = index_images(job, inputs)
    _check_loss(settings, "photos", index.image_count, stored_counts["photos"])
    # A DataFrame's fingerprint is known only after it has been indexed.
    is_unchanged = not is_refit_requested and _is_up_to_date(model, index.fingerprint, settings)
    if is_unchanged and not model.manifest.get("retryable"):
        job.cache.remove_unused_outputs(StageName.IMAGE_INDEX)
        return None

    index = _inherit_model_ids(job, index, model)
    id_changes = index.output.metadata
    readable_count = stored_counts["photos"] - stored_counts["status"].get("unreadable", 0)
    _check_loss(settings, "of the model's photos", id_changes["readable_kept"], readable_count)

    anchor_azimuths = match_anchors(index.output, labels) if labels else load_model_anchors(model)
    pipeline = Pipeline(job, index, anchor_azimuths, get_fitted_outputs(model), previous_model=model)
    features = pipeline.get_output(StageName.FEATURES)
    if is_unchanged and features.metadata.get("retryable") == model.manifest["retryable"]:
        return None
    _check_loss(settings, "usable photos", features.metadata["ok"], sum(model.manifest["devices"].values()))

    pipeline = _drop_deleted_nodes(pipeline, model)
    drift = _compute_drift(pipeline, model)
    values = settings.dump_stored_values()
    needs_refit = (
        is_refit_requested
        or pipeline.get_output(StageName.NODES).metadata["count"] < MIN_NODE_COUNT
        or max(drift.values()) > settings.refresh.max_drift
        or any(values[name] != model.manifest["settings"][name] for name in REFIT_SETTINGS)
    )
    publish_pipeline(_plan_refit(pipeline, model, bool(labels)) if needs_refit else _plan_repair(pipeline, model))
    return {
        "added": id_changes["added"],
        "removed": id_changes["removed"],
        "embedded": features.metadata["embedded"],
        "refitted": needs_refit,
        "drift": drift,
    }


def _check_loss(settings: Settings, description: str, count: int, stored_count: int) -> None:
    if count < (1 - settings.refresh.max_loss) * stored_count:
        raise UserError(
            f"The input has {count:,} {description} where the model has {stored_count:,}, so the model is unchanged.\n"
            "Check that all of the input is mounted. If they were deleted on purpose, pass --set refresh.max_loss=1."
        )


def _inherit_model_ids(job: JobContext, index: ImageIndex, model: Model) -> ImageIndex:
    # The output holds each row's location, which for a DataFrame changes in every job while the index's key does not.
    located_index = replace(index.output, key=compute_cache_key(index.output, index.output.directory.name))
    return replace(index, output=job.cache.run_stage(inherit_ids, located_index, make_model_argument(model)))


def _drop_deleted_nodes(pipeline: Pipeline, model: Model) -> Pipeline:
    stored_nodes = model.get_fitted_stage(StageName.NODES)
    embeddings = pipeline.get_output(StageName.UNIQUE)
    nodes = pipeline.job.cache.run_stage(
        select_remaining_nodes, embeddings, stored_nodes, stored_nodes.metadata["next"]
    )
    outlying_similarity = model.manifest["baseline"]["far"]
    return replace(
        pipeline, reused={**pipeline.reused, StageName.NODES: nodes}, outlying_similarity=outlying_similarity
    )


def _compute_drift(pipeline: Pipeline, model: Model) -> dict[str, float]:
    node_count = pipeline.get_output(StageName.NODES).metadata["count"]
    outlying_fraction = pipeline.get_output(StageName.NEAREST).metadata["far_share"] if node_count else 0
    index = pipeline.index
    retained_count = index.output.metadata["fitted"]
    return measure_drift(model.manifest["baseline"], index.image_count, retained_count, node_count, outlying_fraction)


def _plan_refit(pipeline: Pipeline, model: Model, has_new_anchors: bool) -> Pipeline:
    """Return a pipeline that fits everything again but the detector."""
    reused = {StageName.DUPLICATES: pipeline.get_output(StageName.DUPLICATES)}
    if model.has_angles:
        reused[StageName.CALIBRATION] = model.get_fitted_stage(StageName.CALIBRATION)
    refit = Refit(
        nodes=model.get_fitted_stage(StageName.NODES),
        estimator=pipeline.reused.get(StageName.ESTIMATOR),
        new_image_fraction=1 - pipeline.index.output.metadata["fitted"] / pipeline.index.image_count,
        has_new_anchors=has_new_anchors,
    )
    return replace(pipeline, reused=reused, outlying_similarity=None, refit=refit)


def _plan_repair(pipeline: Pipeline, model: Model) -> Pipeline:
    """Return a pipeline that recomputes only the fitted outputs which contain a deleted image."""
    cache = pipeline.job.cache
    reused = dict(pipeline.reused)
    if reused[StageName.NODES].metadata["count"] < model.get_fitted_stage(StageName.NODES).metadata["count"]:
        reused[StageName.PLANES] = cache.run_stage(
            select_remaining_planes, reused[StageName.NODES], reused[StageName.PLANES]
        )
        del reused[StageName.TREE], reused[StageName.PATHS]
    if model.has_angles:
        spin_ids = read_pandas_table(reused[StageName.SPINS].table_directory, ["id"]).id
        remaining_ids = collect_by_ids(cache.read_output(pipeline.get_output(StageName.UNIQUE)).select("id"), spin_ids)
        if len(remaining_ids) < len(spin_ids):
            del reused[StageName.SPINS]
    return replace(pipeline, reused=reused)
