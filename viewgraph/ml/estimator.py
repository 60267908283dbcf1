"""The Spark ML estimator, which fits a build's detector, student and azimuth estimator, but no view graph."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from viewgraph.backbones.loading import BackboneLoader
from viewgraph.core.errors import UserError
from viewgraph.detection.categories import normalize_category
from viewgraph.graph.nodes import MIN_IMAGE_COUNT
from viewgraph.inference.fitting import (
    PoseFit,
    SampleBatch,
    apply_to_records,
    count_candidates,
    fit_pose_model,
    format_mismatch,
    list_fitting_backbones,
)
from viewgraph.inference.predictor import CPU_BATCH_SIZE
from viewgraph.ml.columns import load_column_record, require_image_column
from viewgraph.ml.model import ViewpointModel
from viewgraph.ml.params import ViewpointParams
from viewgraph.ml.udfs import send_weights
from viewgraph.pose.consistency import ValidationData, fit_and_validate
from viewgraph.pose.estimator import AzimuthEstimator, PoseFeatures
from viewgraph.spark.worker import limit_task_threads

logger = logging.getLogger(__name__)

IMAGES_PER_TASK = 16


class ViewpointEstimator(Estimator[ViewpointModel], ViewpointParams, DefaultParamsWritable, DefaultParamsReadable):
    """Fits a ViewpointModel to a bounded random sample of the unlabelled images of `category` in `inputCol`."""

    category: Param[str] = Param(Params._dummy(), "category", "a noun, such as car", TypeConverters.toString)

    def __init__(
        self,
        *,
        category: str | None = None,
        inputCol: str | None = None,
        outputCol: str | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        ViewpointParams.__init__(self, category=category, inputCol=inputCol, outputCol=outputCol, settings=settings)

    def setCategory(self, value: str) -> Self:
        return self._set(category=value)

    def getCategory(self) -> str:
        return self.getOrDefault(self.category)

    def _fit(self, dataset: DataFrame) -> ViewpointModel:
        if not self.isSet(self.category):
            raise UserError("ViewpointEstimator needs a category, such as category='car'.")
        if dataset.isStreaming:
            raise UserError("A stream cannot be fitted. Fit a table, or use ViewpointModel.from_category.")
        category = normalize_category(self.getCategory())
        require_image_column(dataset, self.getInputCol())
        settings = self.load_settings()
        images = dataset.select(F.col(self.getInputCol()).alias("image")).where("image IS NOT NULL")
        images = images.withColumn("key", F.xxhash64("image"))
        image_count = images.count()
        _require_image_count(image_count, "photos")
        key_rows = images.select("key").distinct().orderBy("key").limit(count_candidates(image_count)).collect()
        keys = [row.key for row in key_rows]
        load_backbone = send_weights(dataset.sparkSession, list_fitting_backbones(image_count), settings)
        sampled_images = images.where(F.col("key") <= keys[-1]).dropDuplicates(["key"]).persist()
        try:
            fit = fit_pose_model(
                DataFrameSample(sampled_images, keys, load_backbone), image_count, category, settings.weights
            )
        finally:
            sampled_images.unpersist()
        if mismatched_category := fit.metadata["mistaken_for"]:
            raise UserError(format_mismatch(category, mismatched_category))
        estimator, doubts = _fit_estimator(fit)
        if doubts:
            logger.warning("Confidence in the azimuths is low: %s.", "; ".join(doubts))
        return self._copyValues(ViewpointModel(fit.pose_model.add_estimator(estimator), doubts))


@dataclass(frozen=True)
class DataFrameSample:
    """An `ImageSample` that uses only the DataFrame API, which Spark Connect has too."""

    images: DataFrame  # `image` and its hash `key`
    keys: list[int]  # by position, ascending
    load_backbone: BackboneLoader

    def __len__(self) -> int:
        return len(self.keys)

    def map_batches[R](self, positions: Sequence[int], function: Callable[[SampleBatch], R]) -> list[R]:
        if not positions:
            return []
        positions_by_key = {self.keys[position]: position for position in positions}
        load_backbone = self.load_backbone

        def map_partition(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
            cells = (cell for frame in frames for cell in zip(frame.image, frame.key.tolist(), strict=True))
            records = (load_column_record(image, positions_by_key[key]) for image, key in cells)
            for batch in batched(records, CPU_BATCH_SIZE):
                for result in apply_to_records(function, batch, load_backbone):
                    yield pd.DataFrame({"result": [pickle.dumps(result)]})

        rows = self.images.where(F.col("key").isin(list(positions_by_key)))
        rows = rows.repartition(-(-len(positions) // IMAGES_PER_TASK))
        results = rows.mapInPandas(limit_task_threads(map_partition), "result binary").collect()  # type: ignore[arg-type]
        return [pickle.loads(row.result) for row in results]


def _fit_estimator(fit: PoseFit) -> tuple[AzimuthEstimator, list[str]]:
    """Return the estimator for the on-topic images among the teacher's answers, and its doubts."""
    rows = fit.answers[fit.answers.reason.isna()]
    _require_image_count(len(rows), "distinct photos of the category")
    calibration_rows, logits = fit.pose_model.detector.find_front_rear_logits(rows.digest.to_numpy())
    validation = ValidationData(calibration_rows, logits, np.empty((0, 2), int), np.empty(0, int), np.empty(0))
    estimator, metadata = fit_and_validate(PoseFeatures.from_dataframe(rows), validation)
    return estimator, metadata["doubts"]


def _require_image_count(image_count: int, description: str) -> None:
    if image_count < MIN_IMAGE_COUNT:
        raise UserError(
            f"Fitting needs at least {MIN_IMAGE_COUNT} {description}, and found {image_count}. "
            "ViewpointModel.from_category needs none."
        )
