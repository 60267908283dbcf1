"""Synthetic outputs for the stages that read images, so that the other stages can be timed at any size."""

import os
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

import viewgraph
from viewgraph.core.angles import subtract_angles
from viewgraph.core.stored_names import StageName
from viewgraph.core.vectors import decode_float16
from viewgraph.images.decoding import encode_jpeg
from viewgraph.images.inputs import IMAGE_INDEX_SCHEMA
from viewgraph.inference.plane_search import PLANE_SCHEMA
from viewgraph.inference.predictor import FEATURE_SCHEMA
from viewgraph.spark.stage import StageContext, declare_stage
from viewgraph.stages.features import IMAGES_PER_TASK
from viewgraph.storage.ownership import reserve_part_prefix
from viewgraph.storage.parquet import format_part_name, read_pandas_table, write_part
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import TABLE_DIRECTORY_NAME

COMPONENT_COUNT = 4  # real images that are mixed into one synthetic row
NEIGHBOUR_COUNT = 100  # they are drawn from this many images that are nearest in azimuth
BATCH_SIZE = 250
PLACEHOLDER_JPEG = encode_jpeg(np.full((16, 16, 3), 128, np.uint8))


def read_real_features(model: viewgraph.Model) -> pd.DataFrame:
    """Return the feature rows of the local `model` whose status is ok, with each image's `azimuth`."""
    (table_directory,) = model.path.glob(f"work/features-*/{TABLE_DIRECTORY_NAME}")
    features = read_pandas_table(table_directory).query("status == 'ok'")
    azimuths = model.table("images", ["photo", "azimuth"]).to_pandas()
    return features.merge(azimuths, left_on="id", right_on="photo")


def generate_feature_batches(real_features: pd.DataFrame, row_count: int) -> Iterator[pd.DataFrame]:
    """Yield `row_count` rows of FEATURE_SCHEMA, in batches.

    A row's vectors are the mean of a neighbourhood of `real_features` in azimuth, plus a random mixture of residuals
    from that neighbourhood. The squared weights sum to 1, which preserves the variance. So the rows keep the real
    distribution of viewpoints and the real covariance, and no two are duplicates.
    """
    rng = np.random.default_rng(0)
    real_count = len(real_features)
    azimuths = real_features.azimuth.to_numpy()
    neighbours = np.argsort(np.abs(subtract_angles(azimuths, azimuths[:, None])), axis=1)[:, :NEIGHBOUR_COUNT]
    vectors = torch.from_numpy(np.hstack([decode_float16(real_features.whole), decode_float16(real_features.look)]))
    means = torch.stack([vectors[rows].mean(0) for rows in neighbours])
    residuals_and_means = torch.cat([vectors - means, means])

    for first_id in range(0, row_count, BATCH_SIZE):
        batch_size = min(BATCH_SIZE, row_count - first_id)
        centers = rng.integers(real_count, size=batch_size)
        components = neighbours[centers[:, None], rng.integers(neighbours.shape[1], size=(batch_size, COMPONENT_COUNT))]
        component_weights = np.sqrt(rng.dirichlet([2] * COMPONENT_COUNT, batch_size))
        indices = np.column_stack([components, real_count + centers])
        weights = np.column_stack([component_weights, np.ones(batch_size)]).astype(np.float32)
        mixtures = torch.nn.functional.embedding_bag(
            torch.from_numpy(indices), residuals_and_means, mode="sum", per_sample_weights=torch.from_numpy(weights)
        )
        global_descriptors, patch_embeddings = np.hsplit(mixtures.half().numpy(), 2)
        yield real_features.iloc[centers][FEATURE_SCHEMA.names].assign(
            id=first_id + np.arange(batch_size),
            digest=rng.integers(2**62, size=batch_size),
            whole=[vector.tobytes() for vector in global_descriptors],
            look=[vector.tobytes() for vector in patch_embeddings],
            mirrored_look=None,
            thumbnail=PLACEHOLDER_JPEG,
            crop=PLACEHOLDER_JPEG,
        )


def write_features(real_features: pd.DataFrame, row_count: int, table_directory: StoragePath) -> None:
    """Write a synthetic feature table, in files of the size that a large build writes."""
    batches_per_file = IMAGES_PER_TASK[1] // BATCH_SIZE
    parts = batched(generate_feature_batches(real_features, row_count), batches_per_file)
    _write_parts(parts, FEATURE_SCHEMA, table_directory)


def write_image_index(row_count: int, output_directory: StoragePath) -> None:
    """Write an image index whose rows all refer to one placeholder file, in the new `output_directory`."""
    output_directory.mkdir()
    image_file = output_directory / "placeholder.jpg"
    image_file.write_bytes(PLACEHOLDER_JPEG)
    rows = pd.DataFrame({"id": np.arange(row_count), "file": os.fsencode(str(image_file)), "column": None, "row": None})
    rows = rows.assign(source=rows.id.astype(str), unpadded=None, _stamp=rows.id, _fitted=True)
    _write_parts([[rows]], IMAGE_INDEX_SCHEMA, output_directory / TABLE_DIRECTORY_NAME)


@declare_stage(StageName.PLANES)
def copy_nearest_planes(
    nodes: pd.DataFrame, real_nodes: pd.DataFrame, real_planes: pd.DataFrame, *, context: StageContext
) -> None:
    """Store, for each of `nodes`, the row of `real_planes` of the most similar of `real_nodes`."""
    real_rows = real_nodes.merge(real_planes)
    nearest_indices = (decode_float16(nodes.vector) @ decode_float16(real_rows.vector).T).argmax(1)
    planes = real_rows.iloc[nearest_indices].assign(id=nodes.id.to_numpy())
    _write_parts([[planes]], PLANE_SCHEMA, context.table_directory)


@declare_stage(StageName.EDGES)
def generate_ring_edges(node_count: int, edges_per_node: int) -> pd.DataFrame:
    """Return random edges between nodes that are 5° to 30° apart on a ring. A third of them are `sure`."""
    rng = np.random.default_rng(0)
    start_positions = np.arange(node_count).repeat(edges_per_node)
    offsets = rng.integers(node_count // 72, node_count // 12, len(start_positions))
    nodes_by_position = rng.permutation(node_count)
    start_nodes = nodes_by_position[start_positions]
    end_nodes = nodes_by_position[(start_positions + offsets) % node_count]
    scores = rng.random(len(start_nodes))
    is_sure = scores > 2 / 3
    edges = pd.DataFrame(
        {
            "src": np.minimum(start_nodes, end_nodes),
            "dst": np.maximum(start_nodes, end_nodes),
            "sure": is_sure,
            "affinity": scores + is_sure,
            "turn": np.where(start_nodes < end_nodes, "left", "right"),
            "clear": is_sure,
        }
    )
    return edges.drop_duplicates(["src", "dst"])


def _write_parts(parts: Iterable[Iterable[pd.DataFrame]], schema: pa.Schema, table_directory: StoragePath) -> None:
    """Write each of `parts`, which is a sequence of batches, as one file of the table."""
    prefix = reserve_part_prefix(table_directory)
    for index, batches in enumerate(parts):
        write_part(batches, schema, table_directory / format_part_name(prefix, index))
