"""The stages that find near-duplicates, as neighbours in the index whose thumbnails match, and remove them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from viewgraph.core.settings import SearchSettings
from viewgraph.core.stored_names import StageName
from viewgraph.images.near_duplicates import is_near_duplicate
from viewgraph.spark.shared_index import SharedIndex
from viewgraph.spark.stage import StageContext, declare_stage
from viewgraph.spark.tables import materialize_frame, semi_join_ids, write_table
from viewgraph.stages.components import find_components, select_endpoints, use_small_graph_settings
from viewgraph.stages.image_index import make_table_file_column
from viewgraph.storage.model import Model

STAGE_VERSION = 2  # raise it when `is_near_duplicate` changes
CANDIDATE_COUNT = 3  # nearest neighbours of each image
MIN_COSINE_SIMILARITY = 0.7
PROBE_COUNT = 8  # a copy lies in or beside its original's cell
PAIRS_PER_TASK = 2000
PAIR_COLUMNS = ["src", "dst"]  # ids, with src < dst
PAIR_DDL = "src long, dst long"
PAIRS_TABLE_NAME = "copies"  # every confirmed pair, beside the stage's main table


@dataclass(frozen=True)
class SearchScope:
    """Which images to search for, and among which."""

    queries: DataFrame  # id, digest, vector
    candidates: DataFrame  # the same
    candidate_count: int  # approximate
    images: DataFrame  # id, source, pixels, bytes, and `is_original` for an image that must stay an original
    thumbnails: DataFrame  # id, thumbnail
    known_pairs: DataFrame  # confirmed by an earlier job


@declare_stage(StageName.DUPLICATES, extra_key=lambda _: [STAGE_VERSION])
def find_duplicates(
    image_index: DataFrame,
    is_dataframe: bool,
    features: DataFrame,
    embeddings: DataFrame,
    embedding_count: int,
    settings: SearchSettings,
    reference_model: Model | None,
    previous_model: Model | None,
    *,
    context: StageContext,
) -> DataFrame:
    """Return (id, duplicate_of). Of a group of copies, the one with the most pixels is the original.

    `assign` also searches the images of its `reference_model`. `refresh` searches only for the images that its
    `previous_model` lacks. In both cases the model's originals stay originals.
    """
    scope = _make_scope(image_index, features, embeddings, embedding_count)
    if reference_model:
        table_files = image_index.select("id", make_table_file_column(is_dataframe))
        scope = _add_model_images(scope, table_files, reference_model)
    elif previous_model:
        scope = _restrict_to_new_images(scope, previous_model)

    candidate_pairs = find_candidate_pairs(scope.queries, scope.candidates, scope.candidate_count, settings, context)
    new_pairs = candidate_pairs.join(scope.known_pairs, PAIR_COLUMNS, "left_anti")
    pairs = materialize_frame(scope.known_pairs.union(_confirm_pairs(new_pairs, scope, context, "confirmed")))
    if pair_count := pairs.count():
        # Each copy is checked against the original itself, or the frames of a slow pan would all chain to one.
        proposals = _pair_with_originals(pairs, pair_count, scope.images)
        unchecked = proposals.join(pairs, PAIR_COLUMNS, "left_anti")
        pairs = pairs.union(_confirm_pairs(unchecked, scope, context, "originals"))
        duplicates = proposals.join(pairs, PAIR_COLUMNS, "left_semi").select("id", "duplicate_of")
    else:
        duplicates = pairs.selectExpr("src AS id", "CAST(NULL AS string) AS duplicate_of")
    write_table(pairs, context.directory / PAIRS_TABLE_NAME)
    return duplicates


@declare_stage(StageName.UNIQUE)
def remove_duplicates(embeddings: DataFrame, duplicates: DataFrame) -> DataFrame:
    """Return the embeddings that a model learns from."""
    return embeddings.join(duplicates, "id", "left_anti")


def find_candidate_pairs(
    queries: DataFrame, candidates: DataFrame, candidate_count: int, settings: SearchSettings, context: StageContext
) -> DataFrame:
    """Return the pairs of one of `queries` and one of `candidates` whose embeddings are similar."""
    query_count = queries.count()
    if not query_count:
        return _make_empty_pairs(queries.sparkSession)
    index = SharedIndex(context.runner, candidates, candidate_count, settings)
    directory = context.directory / "candidates"
    pairs = index.search(
        context.label, queries, query_count, CANDIDATE_COUNT, _select_similar_pairs, PAIR_DDL, directory, PROBE_COUNT
    )
    return pairs.distinct()


def _select_similar_pairs(queries: pd.DataFrame, scores: np.ndarray, ids: np.ndarray) -> pd.DataFrame:
    rows, ranks = np.nonzero(scores > MIN_COSINE_SIMILARITY)
    pairs = np.column_stack([queries.id.to_numpy()[rows], ids[rows, ranks]])
    return pd.DataFrame(np.sort(pairs), columns=PAIR_COLUMNS)


def _make_empty_pairs(spark: SparkSession) -> DataFrame:
    return spark.range(0).selectExpr("id AS src", "id AS dst")


def _make_scope(image_index: DataFrame, features: DataFrame, embeddings: DataFrame, count: int) -> SearchScope:
    ok_features = features.where("status = 'ok'")
    images = ok_features.join(image_index.select("id", "source"), "id")
    return SearchScope(
        queries=embeddings,
        candidates=embeddings,
        candidate_count=count,
        images=images.selectExpr("id", "source", "pixels", "bytes", "false AS is_original"),
        thumbnails=ok_features.select("id", "thumbnail"),
        known_pairs=_make_empty_pairs(embeddings.sparkSession),
    )


def _add_model_images(scope: SearchScope, table_files: DataFrame, model: Model) -> SearchScope:
    """Add the images of `model` to the candidates, except those that are queries themselves."""
    spark = table_files.sparkSession
    fingerprints = model.dataframe(spark, "stamps")
    # An image that is already in the model is not a copy of itself. It has the same name and content and, since two
    # downloads number their keys alike, the same table file, where that is known and the name is not a path.
    model_file = F.col("table_file") if "table_file" in fingerprints.columns else F.lit(None)
    model_images = fingerprints.select(
        F.col("id").alias("model_id"), "source", "digest", model_file.alias("model_file")
    )
    query_images = scope.queries.join(scope.images, "id").join(table_files, "id")
    same_images = query_images.join(model_images, ["source", "digest"])
    same_images = same_images.where("nvl(table_file = model_file, true) OR source RLIKE '^/|://'")

    embeddings = model.dataframe(spark, "vectors").join(same_images.selectExpr("model_id AS id"), "id", "left_anti")
    embeddings = embeddings.join(scope.images, "id", "left_anti")
    thumbnails = model.dataframe(spark, "thumbnails").join(scope.images, "id", "left_anti")
    return replace(
        scope,
        candidates=scope.candidates.union(embeddings.select(scope.candidates.columns)),
        candidate_count=scope.candidate_count + model.manifest["counts"]["status"]["ok"],
        images=scope.images.union(embeddings.selectExpr("id", "source", "0L", "0L", "true")),
        thumbnails=scope.thumbnails.union(thumbnails),
    )


def _restrict_to_new_images(scope: SearchScope, model: Model) -> SearchScope:
    """Keep the pairs of `model` whose images remain, and query only the images that need it."""
    spark = scope.queries.sparkSession
    previous_pairs = model.dataframe(spark, PAIRS_TABLE_NAME)
    known_pairs = previous_pairs
    for column in PAIR_COLUMNS:
        known_pairs = known_pairs.join(scope.candidates.selectExpr(f"id AS {column}"), column, "left_semi")
    # Copies that were linked through a deleted image must find each other again.
    unlinked_ids = select_endpoints(previous_pairs.join(known_pairs, PAIR_COLUMNS, "left_anti"))
    searched_ids = model.dataframe(spark, "stamps").join(unlinked_ids, "id", "left_anti")
    originals = model.dataframe(spark, "images").selectExpr("photo AS id", "duplicate_of IS NULL AS is_original")
    return replace(
        scope,
        queries=materialize_frame(scope.queries.join(searched_ids, "id", "left_anti")),
        images=scope.images.drop("is_original").join(originals, "id", "left").fillna(False),
        known_pairs=known_pairs.select(PAIR_COLUMNS),
    )


def _pair_with_originals(pairs: DataFrame, pair_count: int, images: DataFrame) -> DataFrame:
    """Return (id, duplicate_of, src, dst): each image, paired with the best image of its connected component."""
    with use_small_graph_settings(pairs.sparkSession, pair_count):
        members = find_components(pairs)
    members = members.join(images, "id")
    ranking = F.struct("is_original", "pixels", "bytes", "source", "id")
    best = members.groupBy("component").agg(F.max(ranking).alias("best"))
    copies = members.where("NOT is_original").join(best, "component").where("id != best.id")
    return materialize_frame(
        copies.selectExpr(
            "id", "best.source AS duplicate_of", "least(id, best.id) AS src", "greatest(id, best.id) AS dst"
        )
    )


def _confirm_pairs(pairs: DataFrame, scope: SearchScope, context: StageContext, table_name: str) -> DataFrame:
    """Return those of `pairs` whose thumbnails match, stored as the output table `table_name`."""
    pairs = materialize_frame(pairs.select(PAIR_COLUMNS))
    pair_count = pairs.count()
    if not pair_count:
        return pairs
    thumbnails = semi_join_ids(scope.thumbnails, select_endpoints(pairs), 2 * pair_count)
    for column in PAIR_COLUMNS:
        pairs = pairs.join(thumbnails.toDF(column, f"{column}_thumbnail").hint("merge"), column)
    pairs = pairs.repartition(context.runner.slot_count + pair_count // PAIRS_PER_TASK, *PAIR_COLUMNS)
    return context.map_batches(pairs, pair_count, _select_matching_pairs, PAIR_DDL, table_name)


def _select_matching_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    # Each pair is sorted, so that the result does not depend on which image is src.
    thumbnail_pairs = zip(pairs.src_thumbnail, pairs.dst_thumbnail, strict=True)
    return pairs.loc[[is_near_duplicate(*sorted(map(bytes, pair))) for pair in thumbnail_pairs], PAIR_COLUMNS]
