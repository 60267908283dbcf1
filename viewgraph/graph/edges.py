"""Affinities and turns between nodes: the paper's equations 5 and 6, and a consensus method that extends them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse

from viewgraph.core.angles import BIN_CENTRES_DEGREES, subtract_angles
from viewgraph.core.settings import EdgeSettings
from viewgraph.core.vectors import PCA, l2_normalize

BLOCK_ELEMENT_COUNT = 2**24  # bounds the size of temporary arrays
NEIGHBOR_COUNTS = {"consensus": 24, "paper": 1000}  # for each node; the paper compares all pairs of its 1,000 nodes
PCA_DIMENSION_COUNT = 64
PCA_SAMPLE_SIZE = 2000

MIN_TURN_SCORE = 0.25  # a smaller score is within the variation between objects
MAX_SURE_EDGES_PER_NODE = 8
SINKHORN_TEMPERATURE = 0.02
SINKHORN_ITERATION_COUNT = 100
MAX_TURN_DEGREES = 75
MIN_LEFT_TURN_PROBABILITY = 0.45  # two images with the same prior get 0.5


@dataclass(frozen=True)
class NodeFeatures:
    descriptors: np.ndarray  # (n, d)
    warp_descriptors: np.ndarray  # (n, t, d) under the best hypothesis: left and right, then optionally up and down
    match_descriptors: np.ndarray  # (n, t, d) the mean descriptor of the real images nearest to each warp
    patch_embeddings: np.ndarray  # (n, e) from DINOv2, which separates front from rear better than VGG16
    prior_probabilities: np.ndarray  # (n, 72) over the azimuth bins


def find_edges(features: NodeFeatures, settings: EdgeSettings) -> pd.DataFrame:
    """Return a row for each linked pair of nodes with `src` < `dst`: `affinity`, `turn`, `clear`, `sure` and `tilt`.

    `turn` and `tilt` lead from `src` to `dst`. A turn is `clear` if the warps alone determine it, and `sure` if it is
    reliable enough for a path.
    """
    find_directed_edges = _find_paper_edges if settings.method == "paper" else _find_consensus_edges
    directed = find_directed_edges(features, NEIGHBOR_COUNTS[settings.method])
    directed = directed.sort_values("affinity", ascending=False, kind="stable")
    is_reversed = directed.src > directed.dst
    edges = pd.DataFrame(
        {
            "src": np.minimum(directed.src, directed.dst),
            "dst": np.maximum(directed.src, directed.dst),
            "affinity": directed.affinity.astype(float),
            "turn": np.where(directed.is_left ^ is_reversed, "left", "right"),
            "clear": directed.clear,
            "sure": directed.sure,
        }
    )
    edges = edges.drop_duplicates(["src", "dst"]).sort_values(["src", "dst"], ignore_index=True)
    tilts = _classify_tilts(features, edges.src.to_numpy(), edges.dst.to_numpy())
    return edges.assign(tilt=pd.array(tilts, "string"))


def _classify_tilts(features: NodeFeatures, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Return "up" where the elevation of `dst` is clearly higher than that of `src`, "down" where lower, or None."""
    tilts = np.full(len(src), None)
    has_vertical_warps = features.match_descriptors.shape[1] > 2
    if has_vertical_warps:
        tangents = compute_turn_tangents(features.descriptors, features.match_descriptors[:, 2:])
        tilt_scores = _compute_pair_products(tangents, features.descriptors, src, dst)
        tilts[tilt_scores > MIN_TURN_SCORE] = "up"
        tilts[tilt_scores < -MIN_TURN_SCORE] = "down"
    return tilts


def _find_paper_edges(features: NodeFeatures, neighbor_count: int) -> pd.DataFrame:
    """Return directed edges by equations 5 and 6. An edge is sure if its two directions agree on the turn.

    Equation 5 is asymmetric, so `find_edges` keeps the direction with the higher affinity.
    """
    descriptors = features.descriptors
    views = [descriptors, *features.warp_descriptors.swapaxes(0, 1)]

    def compute_affinities(rows: np.ndarray) -> np.ndarray:
        return np.maximum.reduce([view[rows] @ descriptors.T for view in views])

    src, dst, affinities = _find_top_neighbors(compute_affinities, len(descriptors), neighbor_count)
    left_minus_right = features.warp_descriptors[:, 0] - features.warp_descriptors[:, 1]
    is_left = _compute_pair_products(left_minus_right, descriptors, src, dst) > 0
    is_reverse_left = _compute_pair_products(left_minus_right, descriptors, dst, src) > 0
    is_sure = is_left != is_reverse_left
    return pd.DataFrame(
        {"src": src, "dst": dst, "affinity": affinities, "is_left": is_left, "clear": is_sure, "sure": is_sure}
    )


def _find_consensus_edges(features: NodeFeatures, neighbor_count: int) -> pd.DataFrame:
    """Return directed edges, all of them left turns, whose directions come from the warps of all nodes together."""
    descriptors = features.descriptors
    node_count = len(descriptors)
    tangents = compute_turn_tangents(descriptors, features.match_descriptors[:, :2])
    near_probabilities, left_probabilities = _compute_turn_probabilities(features.prior_probabilities)
    queries, keys = _build_left_turn_factors(features, tangents, near_probabilities)

    def score_left_turns(rows: np.ndarray) -> np.ndarray:
        return np.where(tangents[rows] @ descriptors.T >= 0, queries[rows] @ keys.T, -np.inf)

    src, dst, scores = _find_top_neighbors(score_left_turns, node_count, neighbor_count)
    is_clear = _compute_pair_products(tangents, descriptors, src, dst) > MIN_TURN_SCORE

    # The prior can veto a turn, because for a non-planar object, such as a chair, the warps are no better than chance.
    prior_norms = np.sqrt((near_probabilities * features.prior_probabilities).sum(1))
    prior_support = _compute_pair_products(left_probabilities, features.prior_probabilities, src, dst)
    is_eligible = is_clear & (prior_support >= MIN_LEFT_TURN_PROBABILITY * prior_norms[src] * prior_norms[dst])

    # In a small graph, each node has few true neighbours.
    target_sure_count = int(min(MAX_SURE_EDGES_PER_NODE, 2 + node_count / 50) * node_count)
    threshold = np.sort(scores[is_eligible])[-target_sure_count:].min(initial=np.inf)
    is_sure = is_eligible & (scores >= threshold)
    scores[is_sure] -= _compute_hub_penalties(src[is_sure], dst[is_sure], scores[is_sure] - threshold, node_count)
    # Sure edges get affinities of at least 1 and the others less, so the tree uses an unsure edge only to connect.
    affinities = np.clip(scores / 3.5, 0, 0.999) + is_sure
    return pd.DataFrame(
        {"src": src, "dst": dst, "affinity": affinities, "is_left": True, "clear": is_clear, "sure": is_sure}
    )


def _compute_turn_probabilities(prior_probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 72) probabilities that each bin is within MAX_TURN_DEGREES of a node, and that it is a left turn too.

    A turn of 0° counts as half a left turn.
    """
    turn_degrees = subtract_angles(BIN_CENTRES_DEGREES, BIN_CENTRES_DEGREES[:, None])
    is_near = np.abs(turn_degrees) <= MAX_TURN_DEGREES
    left_turn_weights = is_near * np.heaviside(turn_degrees, 0.5)
    return prior_probabilities @ is_near, prior_probabilities @ left_turn_weights


def _build_left_turn_factors(
    features: NodeFeatures, tangents: np.ndarray, near_probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `queries` and `keys` such that `queries[src] @ keys[dst]` scores "dst is src, turned left".

    The score sums five terms: src's left warp against dst, the size of the turn, src against dst's right warp, the
    similarity of the patch embeddings, and the prior probability that the azimuths are near. The prior does not
    influence the direction, so the turns remain an independent check on the azimuths.
    """
    pca = PCA.fit(features.patch_embeddings[:PCA_SAMPLE_SIZE], PCA_DIMENSION_COUNT)
    embeddings = l2_normalize(pca(features.patch_embeddings)).astype(np.float32)
    left_warps = features.warp_descriptors[:, 0]
    right_warps = features.warp_descriptors[:, 1]
    query_blocks = [left_warps / 2 + tangents, features.descriptors / 2, embeddings, near_probabilities / 2]
    key_blocks = [features.descriptors, right_warps, embeddings, features.prior_probabilities]
    return np.hstack(query_blocks, dtype=np.float32), np.hstack(key_blocks, dtype=np.float32)


def compute_turn_tangents(descriptors: np.ndarray, match_descriptors: np.ndarray) -> np.ndarray:
    """Return the (n, d) direction in which each of `descriptors` moves under the first of two opposite turns.

    `match_descriptors` is (n, 2, d). One node's warps give a noisy estimate, so all nodes together fit one
    antisymmetric matrix, the generator of the rotation. In it, differences between objects cancel, and both ends of
    an edge always agree. The tangents have a root-mean-square norm of 1.
    """
    generator = descriptors.T @ (match_descriptors[:, 0] - match_descriptors[:, 1])
    tangents = descriptors @ (generator - generator.T)
    rms_norm = float(np.sqrt((tangents**2).sum(1).mean()))
    return tangents / max(rms_norm, 1e-12)


def _compute_hub_penalties(src: np.ndarray, dst: np.ndarray, margins: np.ndarray, node_count: int) -> np.ndarray:
    """Return each edge's penalty for sharing its nodes, by Sinkhorn scaling towards an in- and out-degree of 1.

    `margins` are the edges' scores above the threshold. Without the penalties, a few typical images become hubs, and
    the spanning tree consists of stars instead of chains.
    """
    kernel_values = np.exp(margins / SINKHORN_TEMPERATURE)
    kernel = scipy.sparse.csr_array((kernel_values, (src, dst)), shape=(node_count, node_count))
    column_scales = np.ones(node_count)
    for _ in range(SINKHORN_ITERATION_COUNT):
        row_scales = 1 / (kernel @ column_scales + 1)  # the added 1 lets a node stay unmatched
        column_scales = 1 / (row_scales @ kernel + 1)
    return -SINKHORN_TEMPERATURE * (np.log(row_scales[src]) + np.log(column_scales[dst]))


def _find_top_neighbors(
    compute_scores: Callable[[np.ndarray], np.ndarray], node_count: int, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the source, destination and score of each node's `neighbor_count` best edges that have a finite score.

    `compute_scores` maps a block of (b,) source nodes to their (b, node_count) scores.
    """
    neighbor_count = min(neighbor_count, node_count - 1)
    block_count = -(-(node_count**2) // BLOCK_ELEMENT_COUNT)
    neighbor_blocks = []
    score_blocks = []
    for rows in np.array_split(np.arange(node_count), block_count):
        block = compute_scores(rows)
        block[np.arange(len(rows)), rows] = -np.inf
        neighbors = np.argpartition(-block, neighbor_count - 1, axis=1)[:, :neighbor_count]
        neighbor_blocks.append(neighbors.ravel())
        score_blocks.append(np.take_along_axis(block, neighbors, 1).ravel())
    src = np.arange(node_count).repeat(neighbor_count)
    dst = np.concatenate(neighbor_blocks)
    scores = np.concatenate(score_blocks)
    is_finite = np.isfinite(scores)
    return src[is_finite], dst[is_finite], scores[is_finite].astype(np.float64)


def _compute_pair_products(
    first: np.ndarray, second: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray
) -> np.ndarray:
    """Return the inner product of `first[i]` and `second[j]` for each pair (i, j) of `first_rows` and `second_rows`."""
    block_count = 1 + len(first_rows) * first.shape[1] // BLOCK_ELEMENT_COUNT
    blocks = np.array_split(np.arange(len(first_rows)), block_count)
    products = [np.einsum("ij,ij->i", first[first_rows[block]], second[second_rows[block]]) for block in blocks]
    return np.concatenate(products)
