"""The Spark ML model, and its persistence."""

import posixpath
from typing import Any

from pyspark.ml import Model as SparkModel
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, SparkSession

from viewgraph.backbones.weights import PRIOR_WEIGHTS, get_weights_digest, list_weights_names
from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings, load_settings
from viewgraph.detection.detector import ObjectDetector
from viewgraph.inference.pose_model import PoseModel, load_pose_model
from viewgraph.inference.student import Student
from viewgraph.ml.columns import require_image_column
from viewgraph.ml.params import ViewpointParams
from viewgraph.ml.udfs import make_pose_udf
from viewgraph.pose.estimator import AzimuthEstimator
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.storage.arrays import decode_arrays, encode_arrays
from viewgraph.storage.manifests import FORMAT_VERSION, has_manifest
from viewgraph.storage.model import Model
from viewgraph.storage.paths import StoragePath, to_storage_path
from viewgraph.storage.s3 import is_s3_path

METADATA_KEY = "viewgraph"
DATA_DIRECTORY_NAME = "data"  # a Parquet table with a row for each safetensors file


class ViewpointModel(SparkModel, ViewpointParams, MLWritable, MLReadable["ViewpointModel"]):
    """Adds `outputCol`, the struct that `label --json` prints, for the images in `inputCol`.

    Get one from `load`, `from_category` or `ViewpointEstimator.fit`. Saved models name this class by its module.
    """

    def __init__(self, pose_model: PoseModel, doubts: list[str] | None = None, **params: Any) -> None:
        ViewpointParams.__init__(self, **params)
        self._pose_model = pose_model
        self.doubts = doubts or []  # the consistency checks that failed, as in a build's summary

    @classmethod
    def from_category(cls, category: str, settings: dict[str, Any] | None = None) -> ViewpointModel:
        """Return the model for a noun such as "car", which needs no fitting."""
        return cls(load_pose_model(None, category, load_settings(overrides=settings)), settings=settings)

    @classmethod
    def read(cls) -> MLReader[ViewpointModel]:
        return ViewpointModelReader()

    def write(self) -> MLWriter:
        return ViewpointModelWriter(self)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_image_column(dataset, self.getInputCol())
        if self.getOutputCol().lower() in map(str.lower, dataset.columns):
            raise UserError(f"outputCol={self.getOutputCol()!r} is already a column. Choose another name.")
        udf = make_pose_udf(self._pose_model, self.load_settings(), dataset.sparkSession)
        return dataset.withColumn(self.getOutputCol(), udf(self.getInputCol()))


class ViewpointModelWriter(MLWriter):
    """Writes through Spark, so any file system of the session will do. It stores no pickle and no network."""

    def __init__(self, model: ViewpointModel) -> None:
        super().__init__()
        self._model = model

    def save(self, path: str) -> None:
        path = str(path)
        if _is_built_model(path, self.sparkSession):
            raise UserError(f"{path} is the output of a viewgraph job, and is not overwritten. Choose another path.")
        if self.shouldOverwrite and not isinstance(self.sparkSession, SparkSession):
            from pyspark.ml.connect.readwrite import RemoteMLWriter  # needs the packages of Spark Connect

            RemoteMLWriter.handleOverwrite(path, True)
            self.saveImpl(path)
        else:
            super().save(path)

    def saveImpl(self, path: str) -> None:
        pose_model = self._model._pose_model
        weight_names = list_weights_names([*pose_model.backbones, PRIOR_WEIGHTS])
        metadata = {
            "format_version": FORMAT_VERSION,
            "category": pose_model.category,
            "doubts": self._model.doubts,
            "weights": {name: get_weights_digest(name) for name in weight_names},
        }
        DefaultParamsWriter.saveMetadata(self._model, path, self.sparkSession, {METADATA_KEY: metadata})
        components = filter(None, [pose_model.detector, pose_model.student, pose_model.estimator])
        rows = [(arrays.FILE_NAME, encode_arrays(arrays)) for arrays in components]  # type: ignore[attr-defined, arg-type]
        table = self.sparkSession.createDataFrame(rows, "name string, content binary")
        table.coalesce(1).write.parquet(posixpath.join(path, DATA_DIRECTORY_NAME))


class ViewpointModelReader(MLReader[ViewpointModel]):
    """Reads what `save` wrote, or the output of `viewgraph build`."""

    def load(self, path: str | StoragePath) -> ViewpointModel:
        path = str(path)
        spark = self._sparkSession or SparkSession.getActiveSession()
        if spark is None or _is_built_model(path, spark):
            with use_job_s3_options(Settings(), spark):
                model = Model(path)
                return ViewpointModel(load_pose_model(model, None, Settings()), model.manifest["angles"]["doubts"])

        class_name = f"{ViewpointModel.__module__}.{ViewpointModel.__name__}"
        metadata = DefaultParamsReader.loadMetadata(path, spark)
        if metadata["class"] != class_name:
            raise UserError(f"{path} holds a {metadata['class']}, not a ViewpointModel.")
        own_metadata = metadata[METADATA_KEY]
        if own_metadata["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a later viewgraph. Upgrade to open it.")
        for name, digest in own_metadata["weights"].items():
            if get_weights_digest(name) != digest:
                raise UserError(f"{path} was fitted with other weights for {name}. Fit it again.")
        rows = spark.read.parquet(posixpath.join(path, DATA_DIRECTORY_NAME)).collect()
        files = {row.name: bytes(row.content) for row in rows}
        pose_model = PoseModel(
            own_metadata["category"],
            decode_arrays(ObjectDetector, files[ObjectDetector.FILE_NAME]),
            decode_arrays(Student, files[Student.FILE_NAME]) if Student.FILE_NAME in files else None,
            decode_arrays(AzimuthEstimator, files[AzimuthEstimator.FILE_NAME]),
        )
        loaded = ViewpointModel(pose_model, own_metadata["doubts"])._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(loaded, metadata)
        return loaded


def _is_built_model(path: str, spark: SparkSession) -> bool:
    if "://" in path.removeprefix("file://") and not is_s3_path(path):
        return False
    with use_job_s3_options(Settings(), spark):
        return has_manifest(to_storage_path(path))
