"""The job `assign`."""

from pyspark.sql import SparkSession

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.features.weight_identity import apply_model_features
from viewgraph.jobs.anchors import load_model_anchors
from viewgraph.jobs.context import open_job
from viewgraph.jobs.indexing import Photos, estimate_image_count, find_job_inputs, index_images
from viewgraph.jobs.pipeline import Pipeline, get_fitted_outputs
from viewgraph.jobs.publishing import publish_pipeline
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath, is_inside, to_storage_path
from viewgraph.storage.s3 import is_s3_path
from viewgraph.storage.versions import lock_output_directory


def assign(
    model: Model | str | StoragePath,
    photos: Photos,
    out: str | StoragePath,
    settings: Settings | None = None,
    *,
    spark: SparkSession | None = None,
) -> Model:
    """Label `photos` with `model`, which is not modified. The result in `out` has only the table `images`."""
    settings = settings or Settings()
    with use_job_s3_options(settings, spark):
        model = to_model(model).require_model()
        if is_inside(to_storage_path(out), model.path):
            raise UserError(f"{out} is the model or is inside it. Choose another --out.")
        inputs = find_job_inputs(photos, out, settings)
        settings = apply_model_features(settings, model)
        image_count = estimate_image_count(inputs, model.manifest["counts"]["photos"])
        with (
            lock_output_directory(out, "result") as lock,
            open_job(lock, settings, spark, image_count=image_count, reads_s3=is_s3_path(model.path)) as job,
        ):
            index = index_images(job, inputs)
            anchor_azimuths = load_model_anchors(model)
            return publish_pipeline(
                Pipeline(job, index, anchor_azimuths, get_fitted_outputs(model), reference_model=model)
            )
