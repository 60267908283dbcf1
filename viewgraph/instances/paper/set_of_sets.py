"""Liu's set of sets: a video is a bag of trajectories, and each trajectory is a set that spans a subspace."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.instances.gallery import Gallery, MethodUnavailableError
from viewgraph.instances.paper.encoders import (
    VIDEO_GOOGLE_WORD_COUNT,
    compute_idf_weights,
    compute_sqrt_histogram,
    load_vocabulary,
)
from viewgraph.instances.paper.matchers import load_trajectory_sets
from viewgraph.instances.paper.principal_angles import SAMPLES_PER_TRAJECTORY, TrajectorySets
from viewgraph.instances.paper.queries import build_trajectory_query
from viewgraph.instances.paper.segments import Segment, SegmentMethod
from viewgraph.instances.paper.voting import vote_per_segment
from viewgraph.instances.results import ObjectMatches
from viewgraph.instances.sift import average_descriptors, quantize_descriptors
from viewgraph.instances.views import KeypointTable
from viewgraph.search.descriptors import DescriptorIndex

CANDIDATE_WORD_COUNT = 4  # retrieved by mean descriptor, then compared by principal angle
MAX_TRAJECTORY_COUNT = 400_000  # from which the codebook's words are selected


@dataclass(frozen=True)
class TrajectoryCodebook(DescriptorIndex):
    """Words that are enrolled trajectories: the nearest one to each centroid of the Video Google vocabulary."""

    FILE_NAME: ClassVar[str] = "codebook.safetensors"

    descriptors: np.ndarray = tensor_field("members")  # (words × SAMPLES_PER_TRAJECTORY, 128)

    def assign_words(self, descriptors: np.ndarray, track_ids: np.ndarray) -> np.ndarray:
        """Return the nearest word to each trajectory, given (n, 128) `descriptors` and their (n,) `track_ids`."""
        _, candidate_ids = self.search(average_descriptors(descriptors, track_ids), CANDIDATE_WORD_COUNT)
        sample_rows = np.arange(len(self.descriptors)).reshape(-1, SAMPLES_PER_TRAJECTORY)
        word_sets = TrajectorySets(self.descriptors, sample_rows)
        distances = TrajectorySets.from_descriptors(descriptors, track_ids).compute_distances(word_sets, candidate_ids)
        return candidate_ids[np.arange(len(candidate_ids)), distances.argmin(1)]


@dataclass(frozen=True)
class TrajectoryBags:
    """For each enrolled view, a histogram of the words of the trajectories that pass through it."""

    FILE_NAME: ClassVar[str] = "bags.safetensors"

    weights: np.ndarray = tensor_field("weights")  # (words,): inverse document frequency
    histograms: np.ndarray = tensor_field("views")  # (views, words), from `compute_sqrt_histogram`


class SetOfSetsMethod(SegmentMethod):
    """Scores each object by its view whose bag of trajectories is the most similar to the segment's."""

    def __init__(self, gallery: Gallery) -> None:
        self.view_object_ids = gallery.view_object_ids
        self.first_view_ids = gallery.view_offsets[:-1]
        self.codebook = gallery.load_or_build_model(TrajectoryCodebook, "set words", lambda: _build_codebook(gallery))
        self.bags = gallery.load_or_build_model(
            TrajectoryBags, "bags of sets", lambda: _build_bags(gallery, self.codebook)
        )

    def score_segment(self, segment: Segment) -> ObjectMatches:
        query = build_trajectory_query(segment)
        if not len(query.descriptor_ids):
            return {}
        words = self.codebook.assign_words(query.observed_descriptors, query.descriptor_ids)
        histogram = compute_sqrt_histogram(words, self.bags.weights)
        view_similarities = self.bags.histograms @ histogram.astype(np.float32)
        object_scores = np.maximum.reduceat(view_similarities, self.first_view_ids)
        return vote_per_segment(segment, object_scores, view_similarities, self.view_object_ids)


def _build_bags(gallery: Gallery, codebook: TrajectoryCodebook) -> TrajectoryBags:
    bags = []
    for table, metadata in zip(gallery.iterate_object_arrays(KeypointTable), gallery.objects, strict=True):
        is_tracked = table.track_ids >= 0
        track_ids = table.track_ids[is_tracked]
        view_ids = table.view_ids[is_tracked]
        keypoint_words = codebook.assign_words(table.descriptors[is_tracked], track_ids)[track_ids]
        bags += [keypoint_words[view_ids == view_id] for view_id in range(metadata["views"])]
    weights = compute_idf_weights(bags, len(codebook.descriptors) // SAMPLES_PER_TRAJECTORY)
    return TrajectoryBags(weights, np.stack([compute_sqrt_histogram(bag, weights) for bag in bags], dtype=np.float32))


def _build_codebook(gallery: Gallery) -> TrajectoryCodebook:
    trajectories = load_trajectory_sets(gallery)
    if not len(trajectories.sample_rows):
        raise MethodUnavailableError(gallery.path, "trajectories")
    stride = 1 + len(trajectories.sample_rows) // MAX_TRAJECTORY_COUNT
    descriptor_sets = trajectories.descriptors[trajectories.sample_rows[::stride]]
    mean_descriptors = quantize_descriptors(descriptor_sets.sum(1, dtype=np.float32))
    centroids = load_vocabulary(gallery, VIDEO_GOOGLE_WORD_COUNT).centroids
    _, nearest_ids = DescriptorIndex.from_descriptors(mean_descriptors).search(centroids, 1)
    selected_ids = np.unique(nearest_ids)
    index_bytes = TrajectoryCodebook.build_index_bytes(mean_descriptors[selected_ids])
    return TrajectoryCodebook(index_bytes, descriptor_sets[selected_ids].reshape(-1, descriptor_sets.shape[-1]))
