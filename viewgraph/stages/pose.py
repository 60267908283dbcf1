"""The stages that fit the AzimuthEstimator to a bounded sample, and apply it to every image."""

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from viewgraph.core.stored_names import StageName
from viewgraph.detection.detector import ObjectDetector
from viewgraph.graph.paths import list_left_turns
from viewgraph.inference.predictor import POSE_COLUMNS, predict_azimuths
from viewgraph.pose.anchors import Anchors
from viewgraph.pose.consistency import PreviousFit, ValidationData, fit_and_validate, suggest_anchor_rows
from viewgraph.pose.estimator import AzimuthEstimator, PoseFeatures
from viewgraph.spark.stage import StageContext, StageResult, declare_stage
from viewgraph.spark.tables import collect_by_ids, make_shuffle_order
from viewgraph.storage.arrays import load_arrays
from viewgraph.storage.stage_output import StageOutput

STAGE_VERSION = 2  # raise it when `fit_and_validate` changes
FIT_SAMPLE_SIZE = 3000
MAX_VALIDATION_NODE_COUNT = 1000  # whose turns check the fit
AZIMUTH_SCHEMA = pa.schema({"id": pa.int64(), "azimuth": pa.float64(), "confidence": pa.float64()})


@declare_stage(StageName.ESTIMATOR, extra_key=lambda _: [STAGE_VERSION])
def fit_estimator(
    detector: ObjectDetector,
    features: DataFrame,
    embeddings: DataFrame,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    anchor_azimuths: dict[int, float],
    seed: int,
    previous_output: StageOutput | None,
    has_new_anchors: bool,
) -> StageResult:
    """Fit an AzimuthEstimator to a sample of the images in `embeddings`, and store it with the Anchors.

    A refit keeps the front and the left of this stage's `previous_output`, unless new anchors outweigh them. The
    metadata is that of `fit_and_validate`, and the ids of `unreadable_anchors` and of images worth labelling.
    """
    node_ids = nodes.set_index("node").id.iloc[:MAX_VALIDATION_NODE_COUNT]
    sample_ids = _draw_sample_ids(embeddings, detector, seed) | set(node_ids)
    pose_features = features.where("prior IS NOT NULL").select(*POSE_COLUMNS, "digest", "reason")
    pose_features = pose_features.withColumn("order", make_shuffle_order(seed)[0])
    rows = collect_by_ids(pose_features, sample_ids | anchor_azimuths.keys())
    # The fit sees the same rows, in the same order, with and without anchors. Off-topic anchors have a `reason`.
    rows["is_extra"] = ~rows.id.isin(sample_ids) | rows.reason.notna()
    rows = rows.sort_values(["is_extra", "order", "id"], ignore_index=True)

    previous_fit = None
    if previous_output:
        previous_estimator = load_arrays(AzimuthEstimator, previous_output.directory)
        calibration_size = len(detector.calibration_digests)
        previous_fit = PreviousFit(previous_estimator, previous_output.metadata, calibration_size, has_new_anchors)
    sample = PoseFeatures.from_dataframe(rows)
    validation_data = _make_validation_data(rows, detector, node_ids, edges, anchor_azimuths)
    estimator, metadata = fit_and_validate(sample, validation_data, previous_fit)

    ids = pd.Index(rows.id)
    unlabelled_rows = np.flatnonzero(~ids.isin(anchor_azimuths) & sample.is_embedded)
    suggested_rows = unlabelled_rows[:0]
    if metadata["doubts"] and len(unlabelled_rows) > 1:
        suggested_rows = unlabelled_rows[suggest_anchor_rows(sample.patch_embeddings[unlabelled_rows])]
    metadata |= {
        "disagreeing_anchors": ids[metadata["disagreeing_anchors"]].tolist(),
        "unreadable_anchors": sorted(anchor_azimuths.keys() - set(ids)),
        "to_label": ids[suggested_rows].tolist(),
    }
    return StageResult(arrays=[estimator, Anchors.from_mapping(anchor_azimuths)], metadata=metadata)


@declare_stage(StageName.AZIMUTHS, incremental="features")
def compute_azimuths(
    features: StageOutput, estimator: AzimuthEstimator, anchors: Anchors, *, context: StageContext
) -> None:
    """Store a row of AZIMUTH_SCHEMA for each image that is on topic. Workers read the feature files directly."""
    shared_estimator = context.runner.broadcast_value(estimator)
    anchor_azimuths = anchors.azimuths_by_id
    context.open_table(AZIMUTH_SCHEMA).map_parquet_files(
        features.table_directory,
        POSE_COLUMNS,
        lambda rows: predict_azimuths(shared_estimator.value, anchor_azimuths, rows),
    )


def _draw_sample_ids(embeddings: DataFrame, detector: ObjectDetector, seed: int) -> set[int]:
    """Return the ids of a random sample, and of the detector's calibration images."""
    random_ids = embeddings.orderBy(*make_shuffle_order(seed)).limit(FIT_SAMPLE_SIZE).select("id")
    calibration_rows = embeddings.where(F.col("digest").isin(detector.calibration_digests.tolist()))
    calibration_ids = calibration_rows.groupBy("digest").agg(F.min("id").alias("id")).select("id")
    return set(random_ids.union(calibration_ids).toPandas().id)


def _make_validation_data(
    rows: pd.DataFrame,
    detector: ObjectDetector,
    node_ids: pd.Series,
    edges: pd.DataFrame,
    anchor_azimuths: dict[int, float],
) -> ValidationData:
    """Express the graph's turns, the calibration scores and the anchors as indices into `rows`."""
    ids = pd.Index(rows.id)
    sample_size = int((~rows.is_extra).sum())

    # The `sure` edges depend on the prior, so only the `clear` ones are an independent check.
    turn_nodes = np.array(list_left_turns(edges, "clear"), int)
    turn_positions = node_ids.index.get_indexer(turn_nodes.ravel()).reshape(-1, 2)
    turn_rows = ids.get_indexer(node_ids)[turn_positions[turn_positions.min(1) >= 0]]
    turn_rows = turn_rows[turn_rows.max(1) < sample_size]

    calibration_rows, front_rear_logits = detector.find_front_rear_logits(rows.digest.to_numpy()[:sample_size])

    anchor_rows = np.flatnonzero(ids.isin(anchor_azimuths))
    given_azimuths = np.array([anchor_azimuths[image_id] for image_id in ids[anchor_rows]])
    return ValidationData(calibration_rows, front_rear_logits, turn_rows, anchor_rows, given_azimuths, sample_size)
