"""The job `build`."""

from pyspark.sql import SparkSession

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.core.stored_names import StageName
from viewgraph.detection.categories import find_hyponyms, normalize_category
from viewgraph.features.weight_identity import find_changed_weights
from viewgraph.graph.nodes import check_image_count
from viewgraph.images.inputs import Inputs
from viewgraph.inference.fitting import format_mismatch
from viewgraph.jobs.anchors import match_anchors, read_anchor_labels
from viewgraph.jobs.context import JobContext, open_job
from viewgraph.jobs.indexing import ImageIndex, Photos, estimate_image_count, find_job_inputs, index_images
from viewgraph.jobs.pipeline import Pipeline
from viewgraph.jobs.publishing import publish_pipeline
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.stages.calibration import calibrate_detector
from viewgraph.storage.manifests import read_manifest
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import open_dataset
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput
from viewgraph.storage.versions import lock_output_directory


def build(
    photos: Photos,
    out: str | StoragePath,
    settings: Settings | None = None,
    *,
    category: str | None = None,
    anchors: str | StoragePath | None = None,
    spark: SparkSession | None = None,
) -> Model:
    """Build a model in `out` from `photos`: directories of images, tables, or a DataFrame with a binary column.

    `category` is a noun and `anchors` a CSV of `file,azimuth`; with either, images get azimuths. Finished stages in
    `out` are reused. Without `spark`, the active session is used or a local one is started.
    """
    settings = settings or Settings()
    category = normalize_category(category)
    with use_job_s3_options(settings, spark):
        inputs = find_job_inputs(photos, out, settings)
        labels = read_anchor_labels(anchors)
        if isinstance(inputs, Inputs):
            check_image_count(inputs.image_count, inputs.notes.skipped)
        with (
            lock_output_directory(out, "model") as lock,
            open_job(lock, settings, spark, image_count=estimate_image_count(inputs)) as job,
        ):
            index = index_images(job, inputs)
            anchor_azimuths = match_anchors(index.output, labels)
            reused = (
                {StageName.CALIBRATION: _get_detector(job, index, category, bool(labels))} if category or labels else {}
            )
            return publish_pipeline(Pipeline(job, index, anchor_azimuths, reused))


def _get_detector(job: JobContext, index: ImageIndex, category: str | None, has_anchors: bool) -> StageOutput:
    """Return the calibrated detector. Raises UserError if the images do not resemble `category` and lack anchors."""
    detector = _find_current_detector(job, index, category)
    if detector is None:
        detector = job.cache.run_stage(calibrate_detector, index.output, category, job.settings.features.precision)
    mismatched_category = detector.metadata["mistaken_for"]
    if mismatched_category and not has_anchors:
        raise UserError(
            f"{format_mismatch(category, mismatched_category)}\n"
            "Check --category or, for an object with no common name, give --anchors."
        )
    return detector


def _find_current_detector(job: JobContext, index: ImageIndex, category: str | None) -> StageOutput | None:
    """Return the detector of the model that is being rebuilt, if only the images' names or columns have changed.

    Stored features are keyed by their detector, so a new one would have every image embedded again.
    """
    manifest = read_manifest(job.lock.directory)
    was_refreshed = StageName.CHANGES in manifest.get("stages", {})
    if not manifest.get("angles") or was_refreshed or find_changed_weights(manifest):
        return None
    angles = manifest["angles"]
    stored_arguments = angles["category"], angles.get("kinds", []), manifest["settings"]["features"]["precision"]
    if stored_arguments != (category, find_hyponyms(category or ""), job.settings.features.precision):
        return None
    model = Model(job.lock.directory, manifest)
    has_same_images = _sum_ids(model.version_directory / "stamps") == _sum_ids(index.output.table_directory)
    return model.get_fitted_stage(StageName.CALIBRATION) if has_same_images else None


def _sum_ids(table_directory: StoragePath) -> int:
    batches = open_dataset(table_directory).to_batches(["id"])
    return sum(int(batch["id"].to_numpy().sum()) for batch in batches) % 2**64
