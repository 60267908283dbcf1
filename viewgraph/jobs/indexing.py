"""The first steps of a job on images: checking its inputs, and indexing them."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame

from viewgraph.core.settings import Settings
from viewgraph.core.stored_names import compute_cache_key
from viewgraph.images.inputs import Inputs, find_inputs, list_input_paths
from viewgraph.images.notes import InputNotes
from viewgraph.jobs.context import JobContext
from viewgraph.spark.stage import LazyArgument
from viewgraph.spark.tables import write_table
from viewgraph.stages.image_index import index_dataframe_copy, index_files
from viewgraph.storage.locks import require_inputs_outside
from viewgraph.storage.ownership import STORED_DATAFRAMES_LAYOUT, remove_own_files
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput

Photos = str | StoragePath | Sequence[str | StoragePath] | DataFrame

DATAFRAME_COPIES_DIRECTORY_NAME = "input"


@dataclass(frozen=True)
class ImageIndex:
    output: StageOutput  # a row of IMAGE_INDEX_SCHEMA for each image
    image_count: int
    fingerprint: str  # changes whenever the input does
    notes: dict[str, Any]  # the input's `skipped` counts and `warnings`
    is_dataframe: bool
    require_unchanged: Callable[[], None]  # raises Busy if an input table has been rewritten since it was indexed


def find_job_inputs(photos: Photos, output_directory: str | StoragePath, settings: Settings) -> Inputs | DataFrame:
    """Check and list `photos`, without Spark and without writing to `output_directory`. A DataFrame passes through."""
    if isinstance(photos, DataFrame):
        return photos
    paths = list_input_paths(photos)
    require_inputs_outside(paths, output_directory)
    return find_inputs(paths, settings.input)


def estimate_image_count(inputs: Inputs | DataFrame, other_count: int = 0) -> int | None:
    """Return the number of images in `inputs` plus `other_count`, or None if counting them would need Spark."""
    return inputs.image_count + other_count if isinstance(inputs, Inputs) else None


def index_images(job: JobContext, source: Inputs | DataFrame) -> ImageIndex:
    """Run the stage that indexes `source`."""
    copies_directory = job.cache.directory / DATAFRAME_COPIES_DIRECTORY_NAME
    remove_own_files(copies_directory, STORED_DATAFRAMES_LAYOUT)  # a killed job may have left a copy
    is_dataframe = isinstance(source, DataFrame)
    inputs = _copy_dataframe(job, source, copies_directory) if isinstance(source, DataFrame) else source
    stage = index_dataframe_copy if is_dataframe else index_files
    output = job.cache.run_stage(stage, LazyArgument(inputs.fingerprint, lambda: inputs))
    metadata = output.metadata
    if is_dataframe:  # its copy has a new location in every job, but later stages depend only on its content
        output = replace(output, key=compute_cache_key(metadata["fingerprint"]))

    notes = InputNotes()
    notes.update(inputs.notes)
    notes.update(InputNotes(metadata.get("skipped", {}), metadata.get("warnings", [])))
    return ImageIndex(
        output,
        metadata["photos"],
        metadata["fingerprint"],
        notes.to_dict(),
        is_dataframe,
        inputs.require_unchanged_tables,
    )


def _copy_dataframe(job: JobContext, rows: DataFrame, copies_directory: StoragePath) -> Inputs:
    """Write `rows` as Parquet until the job ends, since workers fetch images from files."""
    _ = job.runner.spark  # the job's SQL settings decide how timestamps are written
    job.runner.callback(remove_own_files, copies_directory, STORED_DATAFRAMES_LAYOUT)
    directory = copies_directory / uuid.uuid4().hex
    write_table(rows, directory)
    return find_inputs(directory, job.settings.input, is_dataframe=True)
