"""Each of the paper's methods, on a synthetic case that the next simpler method gets wrong."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from viewgraph.core.vectors import l2_normalize
from viewgraph.evaluation.clips import compute_precision_recall
from viewgraph.instances.frames import Frame
from viewgraph.instances.gallery import Gallery, get_object_directory
from viewgraph.instances.methods import METHODS
from viewgraph.instances.paper import queries
from viewgraph.instances.paper.geometry import compute_camera_matrix
from viewgraph.instances.paper.principal_angles import compute_basis, compute_cosines
from viewgraph.instances.paper.segments import Segment
from viewgraph.instances.paper.sparse_coding import L1_WEIGHT, compute_sparse_codes
from viewgraph.instances.reconstruction import PointCloud
from viewgraph.instances.sift import SiftFeatures, dequantize_descriptors, quantize_descriptors
from viewgraph.instances.tracks import track_points
from viewgraph.instances.views import KeypointTable, ReferenceImages
from viewgraph.storage.arrays import save_arrays

BLANK_IMAGE = np.zeros((400, 400, 3), np.uint8)
TARGET_ID = 0
DISTRACTOR_ID = 1


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_descriptors(rng, count):
    return quantize_descriptors(rng.random((count, 128)) ** 6)


def add_noise(rng, descriptors, sigma=6):
    return quantize_descriptors(np.abs(descriptors + rng.normal(0, sigma, descriptors.shape)))


def make_features(descriptors, coordinates):
    keypoints = np.hstack([coordinates, np.ones((len(coordinates), 2))])
    return SiftFeatures(keypoints.astype(np.float32), descriptors)


def scatter_features(rng, descriptors):
    """Return features with these `descriptors` at random coordinates."""
    return make_features(descriptors, rng.uniform(20, 380, (len(descriptors), 2)))


def perturb_features(rng, features, sigma=6):
    """Return `features` at the same coordinates, with noise in their descriptors."""
    return make_features(add_noise(rng, features.descriptors, sigma), features.keypoints[:, :2])


def concatenate_features(*parts):
    keypoints = np.concatenate([part.keypoints for part in parts])
    return SiftFeatures(keypoints, np.concatenate([part.descriptors for part in parts]))


def write_object(directory, views, is_tracked, positions):
    """Write the arrays of an object whose `views` are SiftFeatures.

    Row n of every view observes the point `positions[n]`, if there is one. With `is_tracked` those rows also form one
    trajectory; otherwise each keypoint is its own.
    """
    features = concatenate_features(*views)
    rows = np.concatenate([np.arange(len(view)) for view in views])
    view_ids = np.repeat(np.arange(len(views)), [len(view) for view in views])
    track_ids = rows if is_tracked else np.arange(len(rows))
    images = ReferenceImages.from_images([BLANK_IMAGE] * len(views), np.ones((len(views), 64, 64), bool))
    table = KeypointTable(features.keypoints, features.descriptors, view_ids, np.ones(len(rows), bool), track_ids)
    cloud = PointCloud(
        positions=positions.astype(np.float32),
        patch_sizes=np.full(len(positions), 0.01),
        component_ids=np.zeros(len(positions), int),
        point_ids=np.where(rows < len(positions), rows, -1),
        camera_positions=np.zeros((len(views), 3)),
    )
    for arrays in (images, table, cloud):
        save_arrays(arrays, directory)


def write_gallery(directory, objects, is_tracked=False, clouds=None):
    """Return a gallery of `objects`, each a list of views. `clouds` has each object's (n, 3) positions."""
    records = []
    for object_id, views in enumerate(objects):
        key = str(object_id)
        positions = clouds[object_id] if clouds else np.zeros((0, 3))
        write_object(get_object_directory(directory, key), views, is_tracked, positions)
        records.append({"name": key, "key": key, "views": len(views), "descriptors": sum(map(len, views))})
    return Gallery(directory, records)


def make_segment(frames, track_ids):
    """Return a segment whose keyframes have the features `frames`, and whose keypoints have these `track_ids`."""
    segment = Segment([Frame(index / 10, BLANK_IMAGE[:16, :16]) for index in range(len(frames))])
    segment.frames = [Frame(frame.time, BLANK_IMAGE) for frame in segment.frames]  # SIFT is slow at the full size
    segment.features = frames
    segment.cache["tracks"] = (track_ids, 0)
    return segment


def match_objects(method, gallery, frames, track_ids=None):
    return METHODS[method](gallery).score_segment(make_segment(frames, track_ids))


def find_best_object(method, gallery, frames, track_ids=None):
    matches = match_objects(method, gallery, frames, track_ids)
    return max(matches, key=lambda object_id: matches[object_id].score, default=None)


@pytest.mark.parametrize("method", ["sift", "nbnn", "local-nbnn"])
def test_ransac_prefers_few_consistent_matches_to_many_scattered_ones(tmp_path, rng, method):
    target = scatter_features(rng, make_descriptors(rng, 30))
    distractor = scatter_features(rng, make_descriptors(rng, 45))
    scaled_target = make_features(target.descriptors, target.keypoints[:, :2] * 0.8 + 30)
    frame = concatenate_features(scaled_target, scatter_features(rng, distractor.descriptors))
    gallery = write_gallery(tmp_path, [[target], [distractor]])
    assert find_best_object(method, gallery, [frame]) == DISTRACTOR_ID
    assert find_best_object(f"{method}-ransac", gallery, [frame]) == TARGET_ID


def test_nbnn_uses_small_margins_that_ratio_test_discards(tmp_path, rng):
    shared = make_descriptors(rng, 1000)
    distinctive = make_descriptors(rng, 3)
    target = scatter_features(rng, shared.clip(0, 240) + np.uint8(9))
    distractor = scatter_features(rng, np.vstack([shared.clip(0, 240) + np.uint8(10), distinctive]))
    frame = scatter_features(rng, np.vstack([shared, distinctive]))
    gallery = write_gallery(tmp_path, [[target], [distractor]])
    assert find_best_object("sift", gallery, [frame]) == DISTRACTOR_ID
    assert find_best_object("nbnn", gallery, [frame]) == TARGET_ID


def test_local_nbnn_ignores_distances_beyond_nearest_neighbors(tmp_path, rng):
    distinctive = make_descriptors(rng, 10)
    clutter = make_descriptors(rng, 30)
    repeated_clutter = np.vstack([add_noise(rng, clutter) for _ in range(15)])
    gallery = write_gallery(tmp_path, [[scatter_features(rng, distinctive)], [scatter_features(rng, repeated_clutter)]])
    frame = scatter_features(rng, np.vstack([distinctive, clutter]))
    assert find_best_object("nbnn", gallery, [frame]) == DISTRACTOR_ID
    assert find_best_object("local-nbnn", gallery, [frame]) == TARGET_ID


@pytest.mark.parametrize("method", ["spm", pytest.param("scspm", marks=pytest.mark.integration), "video-google"])
def test_spatial_layout_separates_images_with_same_words(tmp_path, rng, method):
    frame = scatter_features(rng, make_descriptors(rng, 60))
    padding = make_descriptors(rng, 20)
    target = [concatenate_features(perturb_features(rng, frame), scatter_features(rng, padding)) for _ in range(20)]
    distractor = [scatter_features(rng, add_noise(rng, frame.descriptors)) for _ in range(20)]
    gallery = write_gallery(tmp_path, [target, distractor, [scatter_features(rng, padding)]])
    assert find_best_object("bow", gallery, [frame]) == DISTRACTOR_ID
    assert find_best_object(method, gallery, [frame]) == TARGET_ID


def test_sparse_codes_solve_lasso_and_reconstruct_better_than_nearest_atom(rng):
    atoms = l2_normalize(dequantize_descriptors(make_descriptors(rng, 10)))
    vectors = l2_normalize(rng.random((50, 10)) ** 4 @ atoms).astype(np.float32)
    codes = compute_sparse_codes(vectors, atoms).toarray()
    negative_gradient = 2 * (vectors - codes @ atoms) @ atoms.T
    assert np.allclose(negative_gradient[codes != 0], L1_WEIGHT * np.sign(codes[codes != 0]), atol=0.01)
    assert abs(negative_gradient[codes == 0]).max() < L1_WEIGHT + 0.01
    assert (codes == 0).mean() > 0.2
    nearest_atoms = atoms[(vectors @ atoms.T).argmax(1)]
    assert np.linalg.norm(vectors - codes @ atoms) < np.linalg.norm(vectors - nearest_atoms) / 3


@pytest.mark.parametrize("method", ["scspm", "video-google"])
def test_principal_angles_score_by_subspace_not_frame_count(tmp_path, rng, method):
    views = [scatter_features(rng, make_descriptors(rng, 40)) for _ in range(5)]
    target = [perturb_features(rng, view, 3) for view in views[:3] * 8]
    distractor = [perturb_features(rng, view, 3) for view in views[3:] * 8]
    frames = [*views[:3], *[views[3]] * 6]
    gallery = write_gallery(tmp_path, [target, distractor])
    assert find_best_object(method, gallery, frames) == DISTRACTOR_ID
    assert find_best_object(f"{method}-kpa", gallery, frames) == TARGET_ID


@given(st.integers(0, 1000))
def test_principal_angles_are_zero_between_set_and_its_permutation(seed):
    vectors = l2_normalize(np.random.default_rng(seed).normal(size=(5, 8)))
    permuted = vectors[[3, 1, 4, 0, 2, 2]]
    cosines = compute_cosines(vectors, compute_basis(vectors, 5), permuted, compute_basis(permuted, 5))
    assert np.allclose(cosines, 1, atol=1e-5)


def test_filtering_drops_untracked_keypoints(tmp_path, rng):
    tracked = make_descriptors(rng, 20)
    untracked = make_descriptors(rng, 120)
    gallery = write_gallery(tmp_path, [[scatter_features(rng, tracked)], [scatter_features(rng, untracked)]])
    frames = [scatter_features(rng, np.vstack([tracked, part])) for part in np.split(untracked, 3)]
    track_ids = np.tile([*range(20), *[-1] * 40], 3)
    assert find_best_object("local-nbnn", gallery, frames) == DISTRACTOR_ID
    assert find_best_object("filtering", gallery, frames, track_ids) == TARGET_ID


def test_averaged_trajectory_votes_once_regardless_of_length(tmp_path, rng):
    short_tracks = make_descriptors(rng, 30)
    long_tracks = make_descriptors(rng, 15)
    gallery = write_gallery(tmp_path, [[scatter_features(rng, short_tracks)], [scatter_features(rng, long_tracks)]])
    frames = [scatter_features(rng, np.vstack([long_tracks, short_tracks])) for _ in range(2)]
    frames += [scatter_features(rng, long_tracks) for _ in range(6)]
    track_ids = np.concatenate([np.arange(len(frame)) for frame in frames])
    assert find_best_object("filtering", gallery, frames, track_ids) == DISTRACTOR_ID
    assert find_best_object("tm", gallery, frames, track_ids) == TARGET_ID


@pytest.mark.parametrize("method", ["tm-kpa", "set-of-sets"])
def test_principal_angles_match_trajectories_with_shared_descriptor_and_different_means(tmp_path, rng, method):
    enrolled_only, shared, query_only = (make_descriptors(rng, 1).repeat(40, 0) for _ in range(3))
    query_mean = quantize_descriptors(shared.astype(float) + query_only)
    target = [scatter_features(rng, add_noise(rng, descriptors, 2))[:5] for descriptors in (enrolled_only, shared)]
    distractor = [scatter_features(rng, add_noise(rng, query_mean, 8))[:5] for _ in range(2)]
    unrelated = [scatter_features(rng, make_descriptors(rng, 1).repeat(80, 0))] * 2
    frames = [scatter_features(rng, descriptors[:5]) for descriptors in (shared, query_only)]
    track_ids = np.tile(np.arange(5), 2)
    gallery = write_gallery(tmp_path, [target, distractor, unrelated], is_tracked=True)
    assert find_best_object("tm", gallery, frames, track_ids) == DISTRACTOR_ID
    assert find_best_object(method, gallery, frames, track_ids) == TARGET_ID


@pytest.mark.parametrize("method", ["2d-3d", "hybrid", "3d-3d"])
def test_3d_methods_verify_non_planar_object_and_recover_camera_pose(tmp_path, rng, method, monkeypatch):
    positions = rng.uniform(-1, 1, (60, 3))
    descriptors = make_descriptors(rng, 60)
    rotation, _ = cv2.Rodrigues(np.array([0.2, 0.9, 0]))
    camera_position = np.array([3.9, -0.8, -3.0])
    projected = (positions - camera_position) @ rotation.T @ compute_camera_matrix(Frame(0, BLANK_IMAGE)).T
    distractor = scatter_features(rng, make_descriptors(rng, 90))
    frame = concatenate_features(make_features(descriptors, projected[:, :2] / projected[:, 2:]), distractor)
    frame.keypoints[80:, :2] = rng.uniform(20, 380, (70, 2))  # the distractor's first 20 keypoints still fit a plane
    target = make_features(descriptors, 200 + 150 * positions[:, :2])
    clouds = [positions, rng.uniform(-1, 1, (90, 3))]
    gallery = write_gallery(tmp_path, [[target] * 10, [distractor] * 10], clouds=clouds)
    track_ids = np.tile(np.arange(150), 2)
    query_positions = np.vstack([3 * positions @ rotation + 7, rng.uniform(4, 10, (90, 3))])
    query_cloud = SimpleNamespace(positions=query_positions, point_ids=track_ids)
    monkeypatch.setattr(queries, "reconstruct_point_cloud", lambda *_, **__: query_cloud)

    assert find_best_object("local-nbnn-ransac", gallery, [frame] * 2) == DISTRACTOR_ID
    matches = match_objects(method, gallery, [frame] * 2, track_ids)
    assert list(matches) == [TARGET_ID]
    assert np.allclose(matches[TARGET_ID].pose.position, camera_position, atol=0.02)
    assert np.allclose(matches[TARGET_ID].pose.rotation, rotation, atol=0.02)


def test_hybrid_averages_each_trajectory_and_each_3d_point(tmp_path, rng):
    descriptors = make_descriptors(rng, 5)
    views = [scatter_features(rng, add_noise(rng, descriptors, 15)) for _ in range(10)]
    gallery = write_gallery(tmp_path, [views], clouds=[rng.random((5, 3))])
    hybrid = METHODS["hybrid"](gallery)
    hybrid.score_segment(make_segment(views[:1], np.arange(5)))  # a gallery of one object has no second score
    query = hybrid.pipeline.build_query(make_segment(views, np.array([0, 1, 2, 3, 4] * 9 + [-1] * 5)))
    assert len(hybrid.database.object_ids) == 5
    assert len(query.descriptors) == 10
    distances, _ = hybrid.database.search(query.descriptors, 1)
    assert distances[:5].max() < distances[5:].min() / 10


def test_tracking_drops_points_that_fail_forward_backward_check(rng):
    previous_image = cv2.resize(rng.integers(0, 255, (50, 50), np.uint8), (200, 200))
    next_image = np.roll(previous_image, 4, 1)
    next_image[:, 110:] = cv2.resize(rng.integers(0, 255, (50, 22), np.uint8), (90, 200))
    points = np.mgrid[25:180:10, 25:180:10].reshape(2, -1).T.astype(np.float32).copy()
    next_points, is_tracked = track_points(previous_image, next_image, points)
    is_visible = points[:, 0] < 60
    assert is_tracked[is_visible].all()
    assert np.allclose(next_points[is_visible], points[is_visible] + (4, 0), atol=0.2)
    assert is_tracked[points[:, 0] > 130].mean() < 0.25


def test_precision_recall_has_one_point_per_distinct_ratio():
    curve = compute_precision_recall([(1.2, True), (np.inf, True), (3, False), (np.inf, True)], 5)
    assert curve["recall"] == [0.4, 0.4, 0.6]
    assert curve["precision"] == [1, 0.6667, 0.75]
    assert curve["average_precision"] == 0.55
