"""The stages from the image index to an embedding of each image that is on topic."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from viewgraph.backbones.device import FALLBACK_SEPARATOR
from viewgraph.backbones.weights import make_weights_key
from viewgraph.core.errors import Busy
from viewgraph.core.settings import FeatureSettings
from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import PCA, decode_float16
from viewgraph.features.kinds import FEATURE_KINDS
from viewgraph.features.weight_identity import list_feature_weights
from viewgraph.images.reading import RETRYABLE_REASONS, read_image_records
from viewgraph.inference.embedding import DESCRIPTOR_COLUMNS, project_descriptors
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.predictor import FEATURE_SCHEMA, Predictor
from viewgraph.inference.teacher import PoseAnswer
from viewgraph.spark.stage import Arguments, StageContext, StageResult, declare_stage
from viewgraph.spark.tables import collect_shuffled, make_shuffle_order, semi_join_ids
from viewgraph.stages.image_index import select_locations
from viewgraph.storage.ownership import list_parts
from viewgraph.storage.parquet import open_dataset, read_pandas_table
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput

logger = logging.getLogger(__name__)

PCA_SAMPLE_SIZE = 2000
IMAGES_PER_TASK = 64, 2000
IS_STUDENT_ROW = pc.field("prior").is_valid() & pc.field("look").is_null()
EMBEDDING_SCHEMA = pa.schema({"id": pa.int64(), "digest": pa.int64(), "vector": pa.binary()})


def _make_weights_key(arguments: Arguments) -> list[tuple[str, str]]:
    return make_weights_key(list_feature_weights(arguments["kind"], has_angles=bool(arguments["calibration"])))


def _has_stale_rows(stored: StageOutput, arguments: Arguments) -> bool:
    anchor_ids = arguments.get("anchor_ids", ())
    uses_student = arguments.get("uses_student", True)
    if stored.metadata.get("student") and not uses_student:
        return True
    if not anchor_ids and stored.metadata.get("retryable") == 0 and not stored.metadata["exempt"]:
        return False
    return bool(_find_stale_ids(stored.table_directory, anchor_ids, "student" in stored.metadata, uses_student))


# The parameters' order and values are the key of stored format 1. A change has every stored image embedded again.
@declare_stage(StageName.FEATURES, incremental="image_index", extra_key=_make_weights_key, is_stale=_has_stale_rows)
def compute_features(
    image_index: DataFrame,
    calibration: StageOutput | None,
    kind: str,
    precision: str,
    padding: str,
    *,
    anchor_ids: Collection[int] = (),
    uses_student: bool = True,
    context: StageContext,
) -> StageResult:
    """Store a row of FEATURE_SCHEMA for each image. `kind`, `precision` and `padding` are settings of `features`.

    Images in `anchor_ids` are never off topic, and go to the teacher. Without `uses_student`, all images do. Both
    options change only some rows, so they are not part of the key.
    The metadata counts the images that are `ok` (also by `devices`), that were `embedded` now, that failed for a
    `retryable` reason and that a `student` answered. It also has the ids of the anchors that are `exempt` from the
    detector's verdict.
    """
    settings = FeatureSettings.model_validate({"kind": kind, "precision": precision, "padding": padding})
    pose_model = PoseModel.from_calibration(calibration) if calibration else None
    backbones = [*FEATURE_KINDS[kind].backbones, *(pose_model.backbones if pose_model else ())]
    predictor = Predictor(
        context.distribute_weights(backbones, precision),
        pose_model,
        settings,
        is_stored=True,
        anchor_ids=frozenset(anchor_ids),
        known_answers=_read_known_answers(calibration) if calibration else {},
        uses_student=uses_student,
    )
    shared_predictor = context.runner.broadcast_value(predictor)

    def extract_partition(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
        return shared_predictor.value.predict_batches(read_image_records(rows))

    has_student = bool(pose_model and pose_model.student)
    stale_ids = _find_stale_ids(context.table_directory, anchor_ids, has_student, uses_student)
    embedded_count = context.open_table(FEATURE_SCHEMA).upsert_missing_rows(
        select_locations(image_index), extract_partition, IMAGES_PER_TASK, stale_ids
    )
    if open_dataset(context.table_directory).count_rows() != image_index.count():
        raise Busy(f"Another job has changed {context.directory}.")
    metadata: dict[str, Any] = _summarize_features(context.table_directory) | {"embedded": embedded_count}
    if has_student:
        metadata["student"] = open_dataset(context.table_directory).count_rows(IS_STUDENT_ROW)
    for device, image_count in metadata["devices"].items():
        if reason := device.partition(FALLBACK_SEPARATOR)[2]:
            logger.warning("%s images were processed on a CPU: %s.", f"{image_count:,}", reason)
    return StageResult(metadata=metadata)


@declare_stage(StageName.PCA)
def fit_pca(features: DataFrame, dimension_count: int) -> StageResult:
    """Fit a PCA to the global descriptors of a sample of the images."""
    ok_features = features.where("status = 'ok'")
    sample_ids = ok_features.select("id", "digest").orderBy(*make_shuffle_order(0)).limit(PCA_SAMPLE_SIZE)
    sample = collect_shuffled(semi_join_ids(ok_features, sample_ids, PCA_SAMPLE_SIZE).select(DESCRIPTOR_COLUMNS), 0)
    return StageResult(arrays=[PCA.fit(decode_float16(sample.whole), dimension_count)])


@declare_stage(StageName.EMBEDDINGS, incremental="features")
def compute_embeddings(features: StageOutput, pca: PCA, *, context: StageContext) -> StageResult:
    """Store a row of EMBEDDING_SCHEMA for each image that is on topic. Workers read the feature files directly."""
    shared_pca = context.runner.broadcast_value(pca)
    context.open_table(EMBEDDING_SCHEMA).map_parquet_files(
        features.table_directory, DESCRIPTOR_COLUMNS, lambda rows: project_descriptors(shared_pca.value, rows)
    )
    return StageResult(metadata={"count": features.metadata["ok"]})


def _read_known_answers(calibration: StageOutput) -> dict[int, PoseAnswer]:
    """Return the teacher's answers by digest. Stored format 1 has none."""
    if not list_parts(calibration.table_directory):
        return {}
    return read_pandas_table(calibration.table_directory).set_index("digest").to_dict("index")


def _find_stale_ids(
    table_directory: StoragePath, anchor_ids: Collection[int], has_student: bool, uses_student: bool
) -> list[int]:
    """Return the ids of the rows that failed for a retryable reason, or that were computed with other options."""
    if not list_parts(table_directory):
        return []
    status = pc.field("status")
    reason = pc.field("reason")
    is_anchor = pc.field("id").isin(pa.array(list(anchor_ids), pa.int64()))
    is_exempt = (status == "ok") & reason.is_valid()
    is_stale = reason.isin(RETRYABLE_REASONS) | (is_exempt & ~is_anchor) | ((status == "off_topic") & is_anchor)
    if has_student:
        is_stale |= IS_STUDENT_ROW & is_anchor if uses_student else IS_STUDENT_ROW
    return open_dataset(table_directory).to_table(["id"], filter=is_stale)["id"].to_pylist()


def _summarize_features(table_directory: StoragePath) -> dict[str, Any]:
    """Return the feature table's metadata, from one pass over its small columns."""
    summary: dict[str, Any] = {"devices": {}, "exempt": [], "retryable": 0}
    for batch in open_dataset(table_directory).to_batches(["id", "device", "reason"]):
        for device_count in batch["device"].drop_null().value_counts().to_pylist():
            device = device_count["values"]
            summary["devices"][device] = summary["devices"].get(device, 0) + device_count["counts"]
        with_reason = batch.filter(batch["reason"].is_valid())
        summary["exempt"] += with_reason.filter(with_reason["device"].is_valid())["id"].to_pylist()
        summary["retryable"] += with_reason.filter(pc.field("reason").isin(RETRYABLE_REASONS)).num_rows
    return summary | {"ok": sum(summary["devices"].values()), "exempt": sorted(summary["exempt"])}
