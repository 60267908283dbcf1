"""Recognition results: a method's matches in each part of a clip, and their aggregate over the clip."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from viewgraph.instances.frames import Frame

RUNNER_UP_COUNT = 3
MAX_SIGHTING_GAP_SECONDS = 1.0  # a longer gap between two matches starts a new sighting


@dataclass(frozen=True)
class Pose:
    """The camera pose, in the coordinate system of the object's point cloud."""

    time: float  # seconds
    position: list[float]
    rotation: list[list[float]]  # rows: the camera's right, down and forward directions


@dataclass(frozen=True)
class Correspondences:
    """A frame, the enrolled view that it matches, and the (n, 2) pixel coordinates of the matched points in each."""

    frame: Frame
    view_id: int
    frame_points: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    view_points: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))


@dataclass(frozen=True)
class Sighting:
    """An interval of a clip in which an object is visible."""

    object: str
    start: float  # seconds: the first frame in which the object was matched
    end: float  # seconds: the last such frame
    score: float
    pose: Pose | None = None


@dataclass(frozen=True)
class ObjectMatch:
    """A method's result for one object in one keyframe or segment."""

    score: float
    start: float  # seconds
    end: float
    correspondences: Correspondences | None
    is_accepted: bool
    pose: Pose | None = None


ObjectMatches = dict[int, ObjectMatch]  # by object id


class StreamProcessor(Protocol):
    """A method's state for one clip."""

    def process_frame(self, frame: Frame) -> ObjectMatches | None:
        """Return the matches of the keyframe or segment that `frame` completes, or None if it completes none."""

    def finish(self) -> ObjectMatches | None:
        """Return the matches of the buffered frames, or None if there are no such frames."""


@dataclass(frozen=True)
class Recognition:
    """The result for one clip."""

    clip: str
    object: str | None  # None if no enrolled object was accepted
    best: str | None  # the top candidate, whether accepted or not
    score: float
    runners_up: list[dict[str, Any]]  # each has `object` and `score`
    sightings: list[Sighting]
    error: str | None = None  # why the clip could not be read completely
    correspondences: Correspondences | None = field(default=None, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON object that `recognize --json` prints."""
        return {
            "clip": self.clip,
            "object": self.object,
            "best": self.best,
            "score": self.score,
            "runners_up": [dict(candidate) for candidate in self.runners_up],
            "sightings": [asdict(sighting) for sighting in self.sightings],
            "error": self.error,
        }


class ScoreAggregator:
    """Accumulates a clip's matches. Its memory use is constant in the clip's length, apart from the sightings."""

    def __init__(self, object_names: list[str], score_reducer: np.ufunc) -> None:
        self._object_names = object_names
        self._score_reducer = score_reducer
        self._scores = np.zeros(len(object_names))
        self._sightings: list[Sighting] = []
        self._step_count = 0  # calls to `add_matches`
        # These three are by object id.
        self._best_matches: dict[int, ObjectMatch] = {}  # top-ranked objects only, since each match holds a frame
        self._last_sighting_indices: dict[int, int] = {}  # accepted objects only
        self._last_accepted_steps: dict[int, int] = {}

    def add_matches(self, matches: ObjectMatches) -> list[Sighting]:
        """Add one keyframe's or segment's `matches`, and return the sightings that they start or extend, best first."""
        self._step_count += 1
        sightings = []
        for object_id, match in matches.items():
            self._scores[object_id] = self._score_reducer(self._scores[object_id], match.score)
            if object_id not in self._best_matches or match.score > self._best_matches[object_id].score:
                self._best_matches[object_id] = match
            if match.is_accepted:
                sightings.append(self._record_sighting(object_id, match))
        top_ids = self._rank_top_objects()
        self._best_matches = {
            object_id: match for object_id, match in self._best_matches.items() if object_id in top_ids
        }
        return sorted(sightings, key=lambda sighting: -sighting.score)

    def build_recognition(self, clip: str, error: str | None = None) -> Recognition:
        """Return the result for the matches added so far, with the given `clip` path and `error`."""
        top_ids = self._rank_top_objects()
        if not top_ids:
            return Recognition(clip, object=None, best=None, score=0.0, runners_up=[], sightings=[], error=error)
        best_id, *runner_up_ids = top_ids
        best_name = self._object_names[best_id]
        best_match = self._best_matches.get(best_id)
        runners_up = [
            {"object": self._object_names[object_id], "score": _round_score(self._scores[object_id])}
            for object_id in runner_up_ids
        ]
        return Recognition(
            clip,
            object=best_name if self._is_accepted(best_id) else None,
            best=best_name,
            score=_round_score(self._scores[best_id]),
            runners_up=runners_up,
            sightings=list(self._sightings),
            error=error,
            correspondences=best_match.correspondences if best_match else None,
        )

    def _is_accepted(self, object_id: int) -> bool:
        return object_id in self._last_sighting_indices

    def _rank_top_objects(self) -> list[int]:
        """Return the ids of the best object and the runners-up. Accepted objects rank first, whatever their scores."""
        object_ids = np.flatnonzero(self._scores > 0).tolist()
        object_ids.sort(key=lambda object_id: (not self._is_accepted(object_id), -self._scores[object_id]))
        return object_ids[: 1 + RUNNER_UP_COUNT]

    def _record_sighting(self, object_id: int, match: ObjectMatch) -> Sighting:
        """Extend the object's last sighting with the accepted `match`, or start a new one. Return that sighting."""
        sighting = Sighting(
            object=self._object_names[object_id],
            start=round(match.start, 3),
            end=round(match.end, 3),
            score=_round_score(match.score),
            pose=match.pose,
        )
        if self._is_continuation(object_id, match):
            index = self._last_sighting_indices[object_id]
            previous = self._sightings[index]
            best = sighting if sighting.score > previous.score else previous
            sighting = replace(best, start=previous.start, end=sighting.end)
            self._sightings[index] = sighting
        else:
            self._last_sighting_indices[object_id] = len(self._sightings)
            self._sightings.append(sighting)
        self._last_accepted_steps[object_id] = self._step_count
        return sighting

    def _is_continuation(self, object_id: int, match: ObjectMatch) -> bool:
        """Return whether `match` follows the object's last sighting after a short gap, or in the very next step."""
        if not self._is_accepted(object_id):
            return False
        gap_seconds = match.start - self._sightings[self._last_sighting_indices[object_id]].end
        return gap_seconds <= MAX_SIGHTING_GAP_SECONDS or self._last_accepted_steps[object_id] == self._step_count - 1


def _round_score(score: float) -> float:
    return float(f"{score:.5g}")
