"""The baseline for speed: a direct implementation of the paper's method with standard tools.

It uses Spark's `predict_batch_udf`, torchvision's VGG16 in eager mode and fp32, all 162 warps of each node, and an
exact index. It is timed on a sample, after a warm-up, and extrapolated. Its graph stages and Spark's startup are not
counted.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import faiss
import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, FloatType

from viewgraph.backbones.registry import VGG16
from viewgraph.graph.nodes import MATCH_COUNT
from viewgraph.graph.planes import list_hypotheses
from viewgraph.images.decoding import letterbox_image
from viewgraph.images.homography import IMAGE_SIZE, Turn, compute_turn_homographies

BATCH_SIZE = 16
WARM_UP_IMAGE_COUNT = 8
NO_WARP = -1  # as an index into HOMOGRAPHIES
HOMOGRAPHIES = [
    compute_turn_homographies(hypothesis, Turn(turn_degrees))[0]
    for hypothesis in list_hypotheses(fold_degrees=0)
    for turn_degrees in (30, -30)
]


class BaselineTimes(NamedTuple):
    feature_seconds: float
    build_seconds: float  # the features and the plane search


def load_eager_vgg(thread_count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from (n, 224, 224, 3) uint8 RGB images to their (n, 4096) L2-normalized fc7 vectors."""
    # Deferred, so that torch's threads and memory do not affect a benchmark's earlier measurements.
    import torch
    import torchvision
    from safetensors.torch import load_file

    torch.set_num_threads(thread_count)
    with torch.device("meta"):
        vgg = torchvision.models.vgg16().eval()
    vgg.classifier = vgg.classifier[:5]
    timm_weights = load_file(VGG16.checkpoint.fetch_weights(None))
    state = {}
    for name, parameter in vgg.state_dict().items():
        timm_name = name.replace("classifier.0", "pre_logits.fc1").replace("classifier.3", "pre_logits.fc2")
        state[name] = timm_weights[timm_name].view(parameter.shape)
    vgg.load_state_dict(state, assign=True)
    normalize_images = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    @torch.inference_mode()
    def embed_images(images: np.ndarray) -> np.ndarray:
        batch = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).contiguous()
        return torch.nn.functional.normalize(vgg(normalize_images(batch))).numpy()

    return embed_images


def time_baseline(spark: SparkSession, files: list[Path], node_count: int, sample_size: int = 192) -> BaselineTimes:
    """Return the times for all `files` and `node_count` nodes, extrapolated from `sample_size` files and one node."""
    embedding_udf = predict_batch_udf(_make_batch_function, return_type=ArrayType(FloatType()), batch_size=BATCH_SIZE)

    def embed_rows(rows: list[tuple[str, int]]) -> np.ndarray:
        inputs = spark.createDataFrame(rows, "path string, warp int").repartition(spark.sparkContext.defaultParallelism)
        return np.stack(inputs.select(embedding_udf("path", "warp").alias("vector")).toPandas().vector)

    sample_rows = [(str(file), NO_WARP) for file in files[:sample_size]]
    embed_rows(sample_rows[:WARM_UP_IMAGE_COUNT])
    start_time = time.monotonic()
    vectors = embed_rows(sample_rows)
    feature_seconds = (time.monotonic() - start_time) * len(files) / len(sample_rows)

    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(np.resize(vectors, (len(files), vectors.shape[1])))
    warp_rows = [(str(files[0]), warp_index) for warp_index in range(len(HOMOGRAPHIES))]
    start_time = time.monotonic()
    index.search(embed_rows(warp_rows), MATCH_COUNT)
    seconds_per_node = time.monotonic() - start_time
    return BaselineTimes(feature_seconds, feature_seconds + node_count * seconds_per_node)


def _make_batch_function() -> Callable[..., np.ndarray]:
    embed_images = load_eager_vgg(thread_count=1)

    def embed_files(paths: np.ndarray, warp_indices: np.ndarray) -> np.ndarray:
        images = [letterbox_image(np.ascontiguousarray(cv2.imread(path)[..., ::-1]), IMAGE_SIZE) for path in paths]
        for row in np.flatnonzero(warp_indices != NO_WARP):
            images[row] = cv2.warpPerspective(images[row], HOMOGRAPHIES[warp_indices[row]], (IMAGE_SIZE, IMAGE_SIZE))
        return embed_images(np.stack(images))

    return embed_files
