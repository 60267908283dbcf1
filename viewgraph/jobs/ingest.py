"""The job `ingest`, which packs image files into Parquet byte for byte."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.images.columns import merge_columns
from viewgraph.images.files import has_shard_suffix
from viewgraph.images.inputs import Inputs
from viewgraph.jobs.context import open_job
from viewgraph.jobs.indexing import estimate_image_count, find_job_inputs, index_images
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.spark.incremental import IncrementalTable
from viewgraph.stages.packing import PACKED_SCHEMA, pack_images
from viewgraph.storage.locks import lock_directory
from viewgraph.storage.paths import StoragePath

MARKER_FILE_NAME = "_ingest.json"
MARKER_TEXT = json.dumps({"format_version": 1})
WORK_DIRECTORY_NAME = "_viewgraph"  # Parquet readers ignore a name with a leading underscore


def ingest(
    photos: str | StoragePath | Sequence[str | StoragePath],
    out: str | StoragePath,
    settings: Settings | None = None,
    *,
    spark: SparkSession | None = None,
) -> dict[str, Any]:
    """Add the `photos` that `out` lacks, and replace those that changed and can be decoded. No row is ever removed.

    Returns the number of `photos` in `out`, how many this run `packed`, how many files have an `error`, and the
    input's `skipped` counts and `warnings`.
    """
    settings = settings or Settings()
    with use_job_s3_options(settings, spark):
        inputs = find_job_inputs(photos, out, settings)
        if isinstance(inputs, Inputs) and inputs.tables:
            inputs = _remove_tables(inputs)
        image_count = estimate_image_count(inputs)
        with (
            lock_directory(out, "directory that `ingest` wrote", MARKER_FILE_NAME, MARKER_TEXT) as lock,
            open_job(lock, settings, spark, image_count=image_count, work_directory_name=WORK_DIRECTORY_NAME) as job,
        ):
            index = index_images(job, inputs)
            table = IncrementalTable(job.runner, "ingest", lock.directory, PACKED_SCHEMA)
            counts = pack_images(job.cache.read_output(index.output), table)
            job.cache.remove_unused_outputs()
    return counts | index.notes


def _remove_tables(inputs: Inputs) -> Inputs:
    """Return `inputs` with only its image files. Raises UserError if it has none."""
    if not inputs.image_file_count:
        table = next(iter(inputs.tables))
        kind = "a WebDataset shard" if has_shard_suffix(table.path) else "Parquet"
        raise UserError(f"{table.printable_path} is {kind} already. Every job reads it as it is.")
    inputs.notes.skipped["table or shard of photos"] += len(inputs.tables)
    return replace(inputs, tables={}, passthrough_columns=merge_columns([], inputs.notes))
