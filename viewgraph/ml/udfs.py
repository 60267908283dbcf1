"""Iterator pandas UDFs that label or embed a column of images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

from viewgraph.backbones.registry import Backbone
from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.core.vectors import decode_float16
from viewgraph.features.kinds import FEATURE_KINDS
from viewgraph.features.weight_identity import apply_model_features
from viewgraph.images.reading import ImageRecord
from viewgraph.inference.embedding import EmbeddingSpace
from viewgraph.inference.labels import predict_labels
from viewgraph.inference.pose_model import PoseModel, load_pose_model
from viewgraph.inference.predictor import Predictor, map_batches
from viewgraph.ml.columns import EMBEDDING_TYPE, LABEL_TYPE, read_column_records
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.spark.weights import DistributedBackboneLoader, distribute_weights
from viewgraph.spark.worker import limit_task_threads, make_iterator_udf
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath

type BatchFunction = Callable[[Predictor, Sequence[ImageRecord]], list[dict[str, Any]]]


def make_label_udf(
    model: Model | str | StoragePath | None = None,
    settings: Settings | None = None,
    *,
    category: str | None = None,
    spark: SparkSession | None = None,
) -> Any:
    """Return a UDF from an image to the struct that `label --json` prints, for a built `model` or the noun `category`.

    The weights are sent to the executors of `spark`, or of the active session.
    """
    settings = settings or Settings()
    spark = get_session(spark)
    with use_job_s3_options(settings, spark):
        pose_model = load_pose_model(model, category, settings)
    return make_pose_udf(pose_model, settings, spark)


def make_pose_udf(pose_model: PoseModel, settings: Settings, spark: SparkSession) -> Any:
    predictor = Predictor(send_weights(spark, pose_model.backbones, settings), pose_model)
    return _make_udf(predict_labels, predictor, LABEL_TYPE)


def make_embedding_udf(
    model: Model | str | StoragePath | None = None,
    settings: Settings | None = None,
    *,
    spark: SparkSession | None = None,
) -> Any:
    """Return a UDF from an image to a struct of `source`, `status`, `reason`, a unit `embedding` and `node`.

    With no `model`, the embedding is the whole image's VGG16 descriptor. With one, it is the model's embedding of the
    object, and `node` is the nearest node.
    """
    settings = settings or Settings()
    spark = get_session(spark)
    pose_model = None
    embedding_space = None
    if model is not None:
        with use_job_s3_options(settings, spark):
            model = to_model(model).require_model()
            settings = apply_model_features(settings, model)
            pose_model = PoseModel.from_model(model) if model.has_angles else None
            embedding_space = EmbeddingSpace.from_model(model)
    backbones = [*FEATURE_KINDS[settings.features.kind].backbones, *(pose_model.backbones if pose_model else ())]
    predictor = Predictor(send_weights(spark, backbones, settings), pose_model, settings.features)
    return _make_udf(partial(_predict_embeddings, embedding_space), predictor, EMBEDDING_TYPE)


def get_session(spark: SparkSession | None) -> SparkSession:
    spark = spark or SparkSession.getActiveSession()
    if spark is None:
        raise UserError("There is no active Spark session in this thread. Start one, or pass `spark`.")
    return spark


def send_weights(spark: SparkSession, backbones: Iterable[Backbone], settings: Settings) -> DistributedBackboneLoader:
    return distribute_weights(spark, backbones, settings.features.precision, settings.weights, settings.device)


def _make_udf(function: BatchFunction, predictor: Predictor, return_type: StructType) -> Any:
    def predict_partition(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        records = read_column_records(batches)
        for rows in map_batches(partial(function, predictor), records, predictor.load_backbone):
            yield pd.DataFrame(rows, columns=return_type.names, dtype=object)

    return make_iterator_udf(limit_task_threads(predict_partition), return_type)


def _predict_embeddings(
    embedding_space: EmbeddingSpace | None, predictor: Predictor, records: Sequence[ImageRecord]
) -> list[dict[str, Any]]:
    features = predictor.predict_batch(records)
    rows = [
        {"source": record.index_row.source, "status": status, "reason": reason, "embedding": None, "node": None}
        for record, status, reason in zip(records, features.status, features.reason, strict=True)
    ]
    if embedding_space:
        embeddings = embedding_space.embed_rows(features)
    else:
        embeddings = pd.DataFrame({"vector": features.whole.dropna(), "node": None})
    for embedded in embeddings.itertuples():
        rows[embedded.Index] |= {"embedding": decode_float16([embedded.vector])[0], "node": embedded.node}
    return rows
