"""One-second segments of a clip. The paper's methods score one at a time, so memory use is independent of length."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from viewgraph.instances.frames import TIMESTAMP_TOLERANCE_SECONDS, Frame
from viewgraph.instances.results import ObjectMatches
from viewgraph.instances.sift import QUERY_KEYPOINT_COUNT, SiftFeatures, extract_sift_features, normalize_local_contrast

SEGMENT_SECONDS = 1.0
KEYFRAME_INTERVAL_SECONDS = 0.1  # every third frame at 30 frames per second


class Segment:
    """Consecutive frames of one size, the SIFT features of their keyframes, and a cache that the methods share."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.keyframe_indices = [0]
        for index, frame in enumerate(frames):
            if _has_elapsed(KEYFRAME_INTERVAL_SECONDS, frames[self.keyframe_indices[-1]], frame):
                self.keyframe_indices.append(index)
        self.features: list[SiftFeatures] = [
            extract_sift_features(normalize_local_contrast(frames[index].image), QUERY_KEYPOINT_COUNT)
            for index in self.keyframe_indices
        ]
        self.cache: dict[object, tuple[Any, float]] = {}  # each value, and the seconds that computing it took
        self.reused_seconds: dict[object, float] = {}  # those seconds for each cache hit, to time a method fairly

    def get_keyframe(self, keyframe_index: int) -> Frame:
        """Return the frame of `features[keyframe_index]`."""
        return self.frames[self.keyframe_indices[keyframe_index]]

    def get_or_compute[T](self, key: object, compute_value: Callable[[], T]) -> T:
        """Return the cached value of `key`. `compute_value` must not call this method, or its time counts twice."""
        if key in self.cache:
            value, seconds = self.cache[key]
            self.reused_seconds[key] = seconds
            return value
        start_time = time.perf_counter()
        value = compute_value()
        self.cache[key] = (value, time.perf_counter() - start_time)
        return value


@dataclass
class SegmentSplitter:
    """Buffers frames, and ends a segment after SEGMENT_SECONDS or when the frame size changes."""

    frames: list[Frame] = field(default_factory=list)

    def add_frame(self, frame: Frame) -> Segment | None:
        """Buffer `frame`. Return the previous segment if `frame` starts a new one."""
        segment = None
        if self.frames and (_has_elapsed(SEGMENT_SECONDS, self.frames[0], frame) or frame.size != self.frames[0].size):
            segment = self.finish()
        self.frames.append(frame)
        return segment

    def finish(self) -> Segment | None:
        """Empty the buffer, and return its frames as a segment if there were any."""
        frames = self.frames
        self.frames = []
        return Segment(frames) if frames else None


class SegmentMethod:
    """Base class of the paper's methods. A clip's score is the sum of its segments' scores."""

    score_reducer = np.add

    def score_segment(self, segment: Segment) -> ObjectMatches:
        raise NotImplementedError

    def create_processor(self) -> SegmentStreamProcessor:
        return SegmentStreamProcessor(self)


@dataclass
class SegmentStreamProcessor:
    """The `StreamProcessor` of a `SegmentMethod`: returns matches whenever a segment ends."""

    method: SegmentMethod
    splitter: SegmentSplitter = field(default_factory=SegmentSplitter)

    def process_frame(self, frame: Frame) -> ObjectMatches | None:
        segment = self.splitter.add_frame(frame)
        return self.method.score_segment(segment) if segment else None

    def finish(self) -> ObjectMatches | None:
        segment = self.splitter.finish()
        return self.method.score_segment(segment) if segment else None


def _has_elapsed(seconds: float, earlier: Frame, later: Frame) -> bool:
    return later.time - earlier.time >= seconds - TIMESTAMP_TOLERANCE_SECONDS
