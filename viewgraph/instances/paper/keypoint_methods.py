"""The methods that match local descriptors, in four steps: build a query, match, verify and vote."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from viewgraph.instances.descriptor_databases import DescriptorDatabase
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.paper.geometry import ACCEPTANCE_INLIER_COUNT, CandidateMatches, VerifiedModels
from viewgraph.instances.paper.matchers import Matches
from viewgraph.instances.paper.queries import Query
from viewgraph.instances.paper.segments import Segment, SegmentMethod
from viewgraph.instances.paper.voting import aggregate_votes
from viewgraph.instances.results import Correspondences, ObjectMatches, Pose

MAX_CORRESPONDENCE_COUNT = 60


@dataclass(frozen=True)
class KeypointPipeline:
    """The steps of one method. Calling it with a gallery loads the method."""

    build_query: Callable[[Segment], Query]
    load_database: Callable[[Gallery], DescriptorDatabase]
    match_descriptors: Callable[[DescriptorDatabase, Query, Any], Matches]
    verify_matches: Callable[[DescriptorDatabase, CandidateMatches], VerifiedModels] | None = None
    load_matcher_data: Callable[[Gallery], Any] | None = None  # returns the third argument of `match_descriptors`

    def __call__(self, gallery: Gallery) -> KeypointMethod:
        database = self.load_database(gallery)
        matcher_data = self.load_matcher_data(gallery) if self.load_matcher_data else None
        return KeypointMethod(self, database, matcher_data, len(gallery.names))


@dataclass(frozen=True)
class _KeyframeResult:
    """The outcome of geometric verification in one keyframe."""

    candidates: CandidateMatches
    inliers: np.ndarray  # indices into `candidates`, by descending weight
    poses: dict[int, Pose]  # by object id
    verified_ids: set[int]  # the objects with enough inliers to be accepted


@dataclass(frozen=True)
class KeypointMethod(SegmentMethod):
    """A `KeypointPipeline` with its data from one gallery."""

    pipeline: KeypointPipeline
    database: DescriptorDatabase
    matcher_data: Any
    object_count: int

    def score_segment(self, segment: Segment) -> ObjectMatches:
        query = self.pipeline.build_query(segment)
        if not len(query.descriptors):
            return {}
        # Pipelines that differ only in verification share their matches.
        cache_key = replace(self.pipeline, verify_matches=None)
        matches = segment.get_or_compute(
            cache_key, lambda: self.pipeline.match_descriptors(self.database, query, self.matcher_data)
        )
        observation_counts = np.bincount(query.descriptor_ids)[query.descriptor_ids]
        votes = np.zeros((len(segment.features), self.object_count))
        results = []
        for keyframe_index in range(len(segment.features)):
            candidates, observation_ids = self._select_candidates(segment, query, matches, keyframe_index)
            result = self._verify_candidates(candidates)
            votes[keyframe_index] = self._count_votes(result, observation_ids, observation_counts)
            results.append(result)

        def get_details(keyframe_index: int, object_id: int) -> tuple[Correspondences | None, Pose | None]:
            return self._get_match_details(results[keyframe_index], object_id)

        verified_ids = None
        if self.pipeline.verify_matches:
            verified_ids = {object_id for result in results for object_id in result.verified_ids}
        non_negative_votes = votes - votes.min(1, keepdims=True).clip(max=0)  # NBNN weights can be negative
        return aggregate_votes(segment, non_negative_votes, get_details, verified_ids)

    def _select_candidates(
        self, segment: Segment, query: Query, matches: Matches, keyframe_index: int
    ) -> tuple[CandidateMatches, np.ndarray]:
        """Return the matches of one keyframe, and for each the index of its observation in `query`."""
        keyframe_observations = np.flatnonzero(query.keyframe_indices == keyframe_index)
        weights = matches.weights[query.descriptor_ids[keyframe_observations]]
        rows, neighbor_ranks = np.nonzero(weights > 0 if self.pipeline.verify_matches else weights)
        observation_ids = keyframe_observations[rows]
        descriptor_ids = query.descriptor_ids[observation_ids]
        candidates = CandidateMatches(
            frame=segment.get_keyframe(keyframe_index),
            database_rows=matches.database_rows[descriptor_ids, neighbor_ranks],
            weights=weights[rows, neighbor_ranks],
            keypoints=query.keypoints[observation_ids],
            positions=np.zeros((len(rows), 0)) if query.positions is None else query.positions[descriptor_ids],
        )
        return candidates, observation_ids

    def _verify_candidates(self, candidates: CandidateMatches) -> _KeyframeResult:
        """Run the pipeline's verifier. Without one, every candidate is an inlier."""
        poses = {}
        verified_ids = set()
        if self.pipeline.verify_matches is None or not len(candidates):
            inliers = np.arange(len(candidates))
        else:
            inliers = np.zeros(0, int)
            # In ascending order, so that an object keeps the pose of its model with the most inliers.
            models = sorted(self.pipeline.verify_matches(self.database, candidates), key=lambda model: len(model[0]))
            for model_inliers, pose in models:
                object_id = int(self.database.object_ids[candidates.database_rows[model_inliers[0]]])
                if len(model_inliers) >= ACCEPTANCE_INLIER_COUNT:
                    verified_ids.add(object_id)
                if pose:
                    poses[object_id] = pose
                inliers = np.concatenate([inliers, model_inliers])
        order = np.argsort(-candidates.weights[inliers], kind="stable")
        return _KeyframeResult(candidates, inliers[order], poses, verified_ids)

    def _count_votes(
        self, result: _KeyframeResult, observation_ids: np.ndarray, observation_counts: np.ndarray
    ) -> np.ndarray:
        """Return one keyframe's (objects,) votes.

        `observation_ids` has the observation of each candidate, and `observation_counts` the length of each
        observation's trajectory. A descriptor votes once per object, and a trajectory divides its vote among its
        keyframes.
        """
        object_ids = self.database.object_ids[result.candidates.database_rows[result.inliers]]
        pair_keys = observation_ids[result.inliers] * self.object_count + object_ids
        _, first_occurrences = np.unique(pair_keys, return_index=True)
        voters = result.inliers[first_occurrences]
        weights = result.candidates.weights[voters] / observation_counts[observation_ids[voters]]
        return np.bincount(object_ids[first_occurrences], weights, self.object_count)

    def _get_match_details(self, result: _KeyframeResult, object_id: int) -> tuple[Correspondences | None, Pose | None]:
        """Return the keyframe's correspondences with the best-matched view of `object_id`, and the camera pose."""
        inliers = result.candidates[result.inliers]
        inliers = inliers[self.database.object_ids[inliers.database_rows] == object_id]
        if not len(inliers):
            return None, None
        view_ids = self.database.view_ids[inliers.database_rows]
        view_id = np.bincount(view_ids, inliers.weights.clip(0)).argmax()
        selected = np.flatnonzero(view_ids == view_id)[:MAX_CORRESPONDENCE_COUNT]
        view_points = self.database.keypoints[inliers.database_rows[selected], :2]
        correspondences = Correspondences(inliers.frame, int(view_id), inliers.coordinates[selected], view_points)
        return correspondences, result.poses.get(object_id)
