"""Conversion of a segment's votes into scored, accepted or rejected object matches."""

from collections.abc import Callable

import numpy as np

from viewgraph.instances.paper.segments import Segment
from viewgraph.instances.results import Correspondences, ObjectMatch, ObjectMatches, Pose

MIN_SCORE_RATIO = 2  # of the top score to the second, for the top object to be accepted
TIE_BREAK_WEIGHT = 1e-3

# Takes a keyframe index and an object id, and returns that object's correspondences and camera pose in the keyframe.
MatchDetailsFunction = Callable[[int, int], tuple[Correspondences | None, Pose | None]]


def aggregate_votes(
    segment: Segment, votes: np.ndarray, get_details: MatchDetailsFunction, verified_ids: set[int] | None = None
) -> ObjectMatches:
    """Return a match for each object with a positive total in the (keyframes, objects) `votes`, best first.

    Only the top object can be accepted, and only it gets details. A method with geometric verification passes
    `verified_ids`, outside of which no object is accepted.
    """
    totals = votes.sum(0)
    ranking = np.argsort(-totals, kind="stable")
    second_total = totals[ranking[1]] if len(ranking) > 1 else 0
    matches = {}
    for object_id in ranking[: (totals > 0).sum()].tolist():
        object_votes = votes[:, object_id]
        best_keyframe = int(object_votes.argmax())
        leading_keyframes = np.flatnonzero((object_votes > 0) & (object_votes >= votes.max(1))).tolist()
        keyframes = leading_keyframes or [best_keyframe]
        is_top = object_id == ranking[0]
        is_verified = verified_ids is None or object_id in verified_ids
        correspondences, pose = get_details(best_keyframe, object_id) if is_top else (None, None)
        matches[object_id] = ObjectMatch(
            score=float(totals[object_id]),
            start=segment.get_keyframe(keyframes[0]).time,
            end=segment.get_keyframe(keyframes[-1]).time,
            correspondences=correspondences,
            is_accepted=bool(is_top and is_verified and totals[object_id] >= MIN_SCORE_RATIO * second_total),
            pose=pose,
        )
    return matches


def vote_per_frame(segment: Segment, similarities: np.ndarray, view_object_ids: np.ndarray) -> ObjectMatches:
    """Give each keyframe one vote, for the object of its most similar view. `similarities` is (keyframes, views)."""
    best_view_ids = similarities.argmax(1)
    best_similarities = similarities.max(1)
    tie_breaks = TIE_BREAK_WEIGHT * best_similarities / (1 + best_similarities)
    votes = np.zeros((len(similarities), view_object_ids[-1] + 1))
    votes[np.arange(len(votes)), view_object_ids[best_view_ids]] = (best_similarities > 0) + tie_breaks

    def get_details(keyframe_index: int, object_id: int) -> tuple[Correspondences, None]:
        return Correspondences(segment.get_keyframe(keyframe_index), int(best_view_ids[keyframe_index])), None

    return aggregate_votes(segment, votes, get_details)


def vote_per_segment(
    segment: Segment, object_scores: np.ndarray, view_similarities: np.ndarray, view_object_ids: np.ndarray
) -> ObjectMatches:
    """Divide the (objects,) `object_scores` of the whole segment evenly among its keyframes.

    The minimum is subtracted first: unrelated objects also score high, which would keep every ratio near 1.
    The (views,) `view_similarities` only select the view that the report shows.
    """
    margins = object_scores - (object_scores.min() if len(object_scores) > 1 else 0)
    keyframe_count = len(segment.features)

    def get_details(keyframe_index: int, object_id: int) -> tuple[Correspondences, None]:
        view_id = np.where(view_object_ids == object_id, view_similarities, -1).argmax()
        return Correspondences(segment.get_keyframe(keyframe_count // 2), int(view_id)), None

    return aggregate_votes(segment, np.tile(margins / keyframe_count, (keyframe_count, 1)), get_details)
