"""Node selection, the plane search, edges and paths, on synthetic descriptors."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from viewgraph import UserError
from viewgraph.core.angles import compute_von_mises_logits, subtract_angles
from viewgraph.core.settings import EdgeSettings, NodeSettings, PlaneSettings
from viewgraph.core.vectors import l2_normalize, quantize_to_grid
from viewgraph.graph.edges import NodeFeatures, find_edges
from viewgraph.graph.nodes import NodeSelection, plan_node_selection
from viewgraph.graph.paths import find_greedy_paths, find_tree_paths
from viewgraph.graph.planes import CORNER_FOLD_DEGREES, PlaneScorer, find_best_hypotheses, get_turns, list_hypotheses
from viewgraph.images.homography import PlaneHypothesis, compute_homographies, transform_points
from viewgraph.search.index import VectorIndex


def make_descriptors(azimuths, rng, noise):
    """Return unit vectors of three harmonics of `azimuths`, plus `noise` for the variation between objects."""
    phases = np.radians(azimuths)[:, None] * [1, 2, 3]
    variation = rng.normal(0, noise, (len(phases), 26))
    return l2_normalize(np.hstack([np.cos(phases), np.sin(phases), variation])).astype(np.float32)


def search_one_image(embed_warps, image_id, index, match_count, settings):
    turns = list(get_turns(settings).values())
    scorer = PlaneScorer(lambda _, warps: embed_warps(warps), np.array([image_id]), [1.5], index, match_count, turns)
    return find_best_hypotheses(scorer, settings)[0]


def make_nodes(node_count, noise, warp_noise_degrees=0.0):
    """Return random azimuths and their NodeFeatures, with a uniform prior."""
    rng = np.random.default_rng(0)
    azimuths = rng.uniform(0, 360, node_count)
    left_and_right = [
        make_descriptors(azimuths + turn + rng.normal(0, warp_noise_degrees, node_count), rng, noise)
        for turn in (30, -30)
    ]
    warp_descriptors = np.stack(left_and_right, 1)
    features = NodeFeatures(
        descriptors=make_descriptors(azimuths, rng, noise),
        warp_descriptors=warp_descriptors,
        match_descriptors=warp_descriptors,
        patch_embeddings=make_descriptors(azimuths, rng, noise),
        prior_probabilities=np.full((node_count, 72), 1 / 72),
    )
    return azimuths, features


def compute_turn_accuracy(edges, azimuths):
    is_left_turn = subtract_angles(azimuths[edges.dst], azimuths[edges.src]) > 0
    return np.mean(is_left_turn == (edges.turn == "left"))


def test_node_selection_matches_paper_at_100000_images():
    expected = NodeSelection(skip_count=1000, pool_size=9000, node_count=1000)
    assert plan_node_selection(100_000, NodeSettings()) == expected
    assert plan_node_selection(3000, NodeSettings()).node_count == 300


@given(st.integers(25, 20_000_000))
def test_node_selection_fits_any_collection_size(image_count):
    selection = plan_node_selection(image_count, NodeSettings())
    assert 20 <= selection.node_count <= selection.pool_size <= image_count - selection.skip_count
    assert selection.node_count <= plan_node_selection(image_count + 1000, NodeSettings()).node_count <= 5000


def test_node_selection_rejects_too_few_images():
    with pytest.raises(UserError, match="at least 25"):
        plan_node_selection(10, NodeSettings())


def test_exhaustive_search_scores_162_warps_by_equation_3():
    rng = np.random.default_rng(0)
    descriptors = quantize_to_grid(rng.normal(size=(200, 16)))
    warp_descriptors = quantize_to_grid(rng.normal(size=(162, 16)))
    image_id = 7
    warp_descriptors[0] = descriptors[image_id]  # a match with the node's own image must not count
    index = VectorIndex.from_vectors(descriptors, np.arange(200))
    settings = PlaneSettings(search="exhaustive", shape="plane")

    best, scored_count = search_one_image(lambda warps: warp_descriptors[: len(warps)], image_id, index, 20, settings)

    similarities = warp_descriptors @ np.delete(descriptors, image_id, 0).T
    realism = np.sort(similarities)[:, -20:].reshape(81, 40).sum(1)
    assert scored_count == 81
    assert best.hypothesis == list_hypotheses(0)[realism.argmax()]
    assert best.realism == pytest.approx(realism.max())


@pytest.mark.parametrize("expected", [PlaneHypothesis(12, 0, CORNER_FOLD_DEGREES), PlaneHypothesis(-24, 12)])
def test_search_finds_hypothesis_whose_warps_are_in_index(expected):
    settings = PlaneSettings(shape="both", tilt=15)
    points = np.random.default_rng(0).uniform(40, 180, (30, 2))

    def embed_warps(warps):
        return quantize_to_grid(np.array([np.append(transform_points(points, warp) - points, 40) for warp in warps]))

    expected_warps = [compute_homographies(expected, turn, 1.5) for turn in get_turns(settings).values()]
    index = VectorIndex.from_vectors(embed_warps(expected_warps), np.arange(4))

    best, _ = search_one_image(embed_warps, -1, index, 1, settings)

    assert best.hypothesis == expected
    assert best.match_ids.ravel().tolist() == [0, 1, 2, 3]


def test_batched_search_embeds_all_images_together_with_results_of_separate_searches():
    settings = PlaneSettings(shape="both")
    rng = np.random.default_rng(0)
    points = rng.uniform(40, 180, (20, 8, 2))
    index = VectorIndex.from_vectors(quantize_to_grid(rng.normal(size=(300, 16))), np.arange(300))
    call_sizes = []

    def search_images(image_ids):
        def embed_warps(rows, warps):
            call_sizes.append(len(warps))
            moved = [
                transform_points(start, warp) - start
                for start, warp in zip(points[image_ids[rows]], warps, strict=True)
            ]
            return quantize_to_grid(np.reshape(moved, (len(warps), -1)))

        turns = list(get_turns(settings).values())
        scorer = PlaneScorer(embed_warps, image_ids, 1 + image_ids / 20, index, 5, turns)
        return [(best.hypothesis, best.realism, count) for best, count in find_best_hypotheses(scorer, settings)]

    together = search_images(np.arange(20))

    assert call_sizes[0] == 40 and len(call_sizes) == max(count for _, _, count in together)
    assert len({hypothesis for hypothesis, _, _ in together}) > 2
    assert together == [search_images(np.array([image_id]))[0] for image_id in range(20)]


def test_vertical_warps_order_edge_ends_by_elevation():
    rng = np.random.default_rng(0)
    _, features = make_nodes(200, noise=0.1)
    elevations = rng.uniform(0, 60, 200)

    def append_elevation(descriptors, tilt_degrees=0):
        return l2_normalize(np.hstack([descriptors, make_descriptors(elevations + tilt_degrees, rng, 0.05)]))

    horizontal_warps = [append_elevation(warp) for warp in features.warp_descriptors.swapaxes(0, 1)]
    vertical_warps = [append_elevation(features.descriptors, tilt_degrees) for tilt_degrees in (15, -15)]
    warps = np.stack(horizontal_warps + vertical_warps, 1)
    tilted_features = replace(
        features, descriptors=append_elevation(features.descriptors), warp_descriptors=warps, match_descriptors=warps
    )

    edges = find_edges(tilted_features, EdgeSettings()).dropna()

    assert len(edges) > 200
    assert np.mean((elevations[edges.dst] > elevations[edges.src]) == (edges.tilt == "up")) > 0.95
    assert find_edges(features, EdgeSettings()).tilt.isna().all()


def test_paper_edges_follow_equations_5_and_6():
    _, features = make_nodes(30, noise=0.3)
    left_similarities = features.warp_descriptors[:, 0] @ features.descriptors.T
    right_similarities = features.warp_descriptors[:, 1] @ features.descriptors.T
    unwarped_similarities = features.descriptors @ features.descriptors.T
    affinities = np.maximum.reduce([left_similarities, unwarped_similarities, right_similarities])
    is_left = left_similarities > right_similarities

    edges = find_edges(features, EdgeSettings(method="paper"))

    assert len(edges) == 30 * 29 / 2
    expected_affinities = np.maximum(affinities, affinities.T)[edges.src, edges.dst]
    assert edges.affinity.to_numpy() == pytest.approx(expected_affinities, abs=1e-6)
    assert (edges.sure == (is_left != is_left.T)[edges.src, edges.dst]).all()
    sure_edges = edges[edges.sure]
    assert ((sure_edges.turn == "left") == is_left[sure_edges.src, sure_edges.dst]).all()


def test_consensus_edges_are_accurate_despite_noisy_warps():
    azimuths, features = make_nodes(200, noise=0.15, warp_noise_degrees=40)
    paper = find_edges(features, EdgeSettings(method="paper"))
    consensus = find_edges(features, EdgeSettings(method="consensus"))
    assert compute_turn_accuracy(consensus[consensus.sure], azimuths) > 0.97
    assert compute_turn_accuracy(paper[paper.sure], azimuths) < 0.97
    assert consensus[consensus.sure].affinity.min() > consensus[~consensus.sure].affinity.max()


def test_prior_vetoes_turns_without_changing_their_direction():
    azimuths, features = make_nodes(200, noise=0.15)
    prior = softmax(compute_von_mises_logits(azimuths, 30), axis=1)
    edges = find_edges(replace(features, prior_probabilities=prior), EdgeSettings())
    mirrored_edges = find_edges(replace(features, prior_probabilities=prior[:, ::-1]), EdgeSettings())
    assert mirrored_edges.sure.sum() < edges.sure.sum() / 10
    assert compute_turn_accuracy(mirrored_edges, azimuths) > 0.9


@given(st.integers(0, 10**6))
def test_paths_are_disjoint_left_turns_along_sure_edges(seed):
    rng = np.random.default_rng(seed)
    edges = pd.DataFrame(
        {
            "src": [rng.integers(max(0, node - 3), node) for node in range(1, 60)],
            "dst": range(1, 60),
            "affinity": rng.random(59),
            "turn": rng.choice(["left", "right"], 59, p=[0.8, 0.2]),
            "sure": rng.random(59) < 0.9,
        }
    )
    sure_edges = edges[edges.sure].itertuples()
    left_turns = {(edge.src, edge.dst) if edge.turn == "left" else (edge.dst, edge.src) for edge in sure_edges}
    longest_lengths = dict.fromkeys(range(60), 1)
    for _ in range(60):
        for start, end in left_turns:
            longest_lengths[start] = max(longest_lengths[start], longest_lengths[end] + 1)

    tree_paths = find_tree_paths(edges, min_length=3)
    greedy_paths = find_greedy_paths(edges, min_length=3, max_length=5)

    assert len(tree_paths[0]) == max(longest_lengths.values())
    assert max(map(len, greedy_paths)) <= 5
    for paths in (tree_paths, greedy_paths):
        nodes = [node for path in paths for node in path]
        assert len(nodes) == len(set(nodes))
        assert all(len(path) >= 3 and set(pairwise(path)) <= left_turns for path in paths)


def test_greedy_path_takes_strongest_neighbor_at_each_end():
    rows = [(0, 1, 0.9, "left"), (1, 2, 0.5, "left"), (1, 3, 0.8, "left"), (0, 4, 0.7, "right"), (0, 5, 0.2, "right")]
    edges = pd.DataFrame(rows, columns=["src", "dst", "affinity", "turn"]).assign(sure=True)
    assert find_greedy_paths(edges, min_length=4) == [[4, 0, 1, 3]]
