"""The plane search for a batch of nodes: from their images to their rows of the plane table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from viewgraph.backbones.loading import BackboneLoader, run_stretched
from viewgraph.backbones.registry import DINOV2
from viewgraph.core.errors import UserError
from viewgraph.core.settings import FeatureSettings, PlaneSettings
from viewgraph.core.vectors import PCA, encode_float16, quantize_to_grid
from viewgraph.detection.boxes import crop_to_boxes
from viewgraph.features.kinds import compute_patch_embeddings, create_feature_extractor
from viewgraph.graph.nodes import MATCH_COUNT
from viewgraph.graph.planes import PlaneScorer, find_best_hypotheses, get_turns
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import encode_jpeg, letterbox_image
from viewgraph.images.homography import IMAGE_SIZE
from viewgraph.images.reading import ImageRecord
from viewgraph.pose.prior import compute_log_priors
from viewgraph.search.index import VectorIndex

JPEG_QUALITY = 88
PLANE_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "plane_yaw": pa.int32(),  # the best hypothesis, in degrees
        "plane_pitch": pa.int32(),
        "plane_fold": pa.int32(),
        "planes_tried": pa.int32(),
        "realism": pa.float64(),
        "aspect": pa.float64(),  # the crop's width over its height
        "picture": pa.binary(),  # JPEG of the letterboxed crop
        "warps": pa.binary(),  # the embedding of each turn's warp, in float16
        "matched": pa.binary(),  # the mean embedding of each warp's matches
        "look": pa.binary(),  # as in the feature table
        "prior": pa.binary(),
        "matches": pa.list_(pa.list_(pa.int64())),  # the ids of each warp's matches
    }
)


def search_node_planes(
    records: Sequence[ImageRecord],
    load_backbone: BackboneLoader,
    pca: PCA,
    index: VectorIndex,
    feature_settings: FeatureSettings,
    plane_settings: PlaneSettings,
) -> pd.DataFrame:
    """Return a row of PLANE_SCHEMA for each node, for the hypothesis whose warps best match the collection's `index`.

    Each record's `index_row` also has the feature columns `box`, `look` and `prior`.
    """
    for record in records:
        if record.image is None:
            raise UserError(f"{record.index_row.source} changed during the build. Run it again.")
    nodes = pd.DataFrame([record.index_row for record in records])
    images = ImageBatch.from_images([record.image for record in records if record.image is not None])
    crops = crop_to_boxes(images, np.stack(nodes.box))
    aspect_ratios = crops.aspect_ratios
    squares = ImageBatch.from_images([letterbox_image(crop, IMAGE_SIZE) for crop in crops.list_views()])
    extractor = create_feature_extractor(feature_settings, load_backbone)

    def embed_warps(rows: np.ndarray, warps: np.ndarray) -> np.ndarray:
        descriptors = extractor.extract_warped_features(squares.select_rows(rows), aspect_ratios[rows], warps)
        return quantize_to_grid(pca(descriptors))

    turns = list(get_turns(plane_settings).values())
    scorer = PlaneScorer(embed_warps, nodes.id.to_numpy(), aspect_ratios, index, MATCH_COUNT, turns)
    planes = pd.DataFrame(
        {
            "plane_yaw": best.hypothesis.yaw,
            "plane_pitch": best.hypothesis.pitch,
            "plane_fold": best.hypothesis.fold,
            "planes_tried": tried_count,
            "realism": best.realism,
            "warps": encode_float16(best.warp_descriptors.reshape(1, -1))[0],
            "matched": encode_float16(best.match_descriptors.reshape(1, -1))[0],
            "matches": best.match_ids.tolist(),
        }
        for best, tried_count in find_best_hypotheses(scorer, plane_settings)
    )
    pictures = [encode_jpeg(square, JPEG_QUALITY) for square in squares.sources]
    planes = planes.assign(id=nodes.id, aspect=aspect_ratios, picture=pictures, look=nodes.look, prior=nodes.prior)

    rows = np.flatnonzero(nodes.look.isna())  # in a build with no azimuths, or where the student answered
    if len(rows):
        tokens = run_stretched(load_backbone, DINOV2, crops.select_rows(rows))
        planes.loc[rows, "look"] = pd.Series(encode_float16(compute_patch_embeddings(tokens)), rows)
        planes.loc[rows, "prior"] = pd.Series(encode_float16(compute_log_priors(tokens, aspect_ratios[rows])), rows)
    return planes
