"""The paper's comparison of recognition methods: their accuracy, run time and descriptor counts on labelled clips."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from viewgraph.evaluation.clips import ClipLabel, compute_recognition_metrics
from viewgraph.images.decoding import UnreadableImageError
from viewgraph.images.files import make_printable
from viewgraph.instances.descriptor_databases import select_compact_points
from viewgraph.instances.frames import read_frames
from viewgraph.instances.gallery import Gallery, MethodUnavailableError
from viewgraph.instances.paper.queries import get_track_ids
from viewgraph.instances.paper.segments import Segment, SegmentMethod, SegmentSplitter
from viewgraph.instances.recognizer import Recognizer
from viewgraph.instances.reconstruction import PointCloud
from viewgraph.instances.results import Recognition, ScoreAggregator
from viewgraph.instances.views import KeypointTable

MAX_TRACK_LENGTH = 11  # the most keyframes in one segment


@dataclass
class ClipResult:
    """The results of all methods on one clip."""

    recognitions: dict[str, Recognition] = field(default_factory=dict)  # by method name
    seconds: dict[str, float] = field(default_factory=dict)  # by method name
    descriptor_count: int = 0
    # The number of trajectories of each length.
    track_length_counts: np.ndarray = field(default_factory=lambda: np.zeros(MAX_TRACK_LENGTH + 1, int))


def load_recognizers(gallery: Gallery, method_names: list[str]) -> tuple[dict[str, Recognizer], dict[str, str]]:
    """Return a recognizer for each method that `gallery` supports, and the reason for skipping each other method."""
    recognizers = {}
    skip_reasons = {}
    for name in method_names:
        try:
            recognizers[name] = Recognizer(gallery, name)
        except MethodUnavailableError as error:
            skip_reasons[name] = str(error)
    return recognizers, skip_reasons


def run_methods(recognizers: dict[str, Recognizer], clip_path: str) -> ClipResult:
    """Run and time all `recognizers` on one clip. Correspondences are dropped, since they hold whole frames."""
    result = _run_segment_methods(recognizers, clip_path)
    for name, recognizer in recognizers.items():
        if name not in result.recognitions:
            start_time = time.perf_counter()
            result.recognitions[name] = recognizer.recognize(clip_path)
            result.seconds[name] = time.perf_counter() - start_time
        result.recognitions[name] = replace(result.recognitions[name], correspondences=None)
    return result


def summarize_comparison(
    gallery: Gallery,
    labels: list[ClipLabel],
    clip_results: list[ClipResult],
    method_names: list[str],
    skip_reasons: dict[str, str],
) -> dict[str, Any]:
    """Return the dict that `compare-methods --json` prints. `clip_results` is in the order of `labels`."""
    nuisance_counts = Counter(label.nuisance for label in labels if label.object)
    recognitions = [recognition for result in clip_results for recognition in result.recognitions.values()]
    return {
        "known": nuisance_counts.total(),
        "unknown": len(labels) - nuisance_counts.total(),
        "nuisances": dict(sorted(nuisance_counts.items())),
        "unreadable": {recognition.clip: recognition.error for recognition in recognitions if recognition.error},
        "methods": {name: _compute_method_metrics(name, labels, clip_results) for name in method_names},
        "skipped": skip_reasons,
        "gallery": _compute_gallery_statistics(gallery),
        "clips": _compute_clip_statistics(clip_results),
    }


def _run_segment_methods(recognizers: dict[str, Recognizer], clip_path: str) -> ClipResult:
    """Run those of `recognizers` that have a `SegmentMethod`, in one pass over the clip.

    They share the decoding, the SIFT features and each segment's cache. A method's time includes all of the shared
    work that it uses.
    """
    methods = {
        name: recognizer.method
        for name, recognizer in recognizers.items()
        if isinstance(recognizer.method, SegmentMethod)
    }
    result = ClipResult(seconds=dict.fromkeys(methods, 0.0))
    if not methods:
        return result
    aggregators = {
        name: ScoreAggregator(recognizers[name].object_names, method.score_reducer) for name, method in methods.items()
    }
    errors: list[str] = []
    read_start_time = time.perf_counter()
    for segment in _read_segments(clip_path, errors):
        read_seconds = time.perf_counter() - read_start_time
        for name, method in methods.items():
            segment.reused_seconds.clear()
            start_time = time.perf_counter()
            aggregators[name].add_matches(method.score_segment(segment))
            own_seconds = time.perf_counter() - start_time
            result.seconds[name] += read_seconds + own_seconds + sum(segment.reused_seconds.values())
        track_ids = get_track_ids(segment)
        track_lengths = _count_group_sizes(track_ids).clip(max=MAX_TRACK_LENGTH)
        result.track_length_counts += np.bincount(track_lengths, minlength=MAX_TRACK_LENGTH + 1)
        result.descriptor_count += len(track_ids)
        read_start_time = time.perf_counter()
    for name, aggregator in aggregators.items():
        result.recognitions[name] = aggregator.build_recognition(make_printable(clip_path), *errors)
    return result


def _read_segments(clip_path: str, errors: list[str]) -> Iterator[Segment]:
    """Yield the segments of the clip's readable frames. A decoding error is appended to `errors`, not raised."""
    splitter = SegmentSplitter()
    try:
        for frame in read_frames(clip_path):
            if segment := splitter.add_frame(frame):
                yield segment
    except UnreadableImageError as error:
        errors.append(str(error))
    if segment := splitter.finish():
        yield segment


def _compute_method_metrics(name: str, labels: list[ClipLabel], clip_results: list[ClipResult]) -> dict[str, Any]:
    metrics = compute_recognition_metrics(labels, [result.recognitions[name] for result in clip_results])
    mean_seconds = np.mean([result.seconds[name] for result in clip_results])
    return metrics | {"seconds_a_clip": round(float(mean_seconds), 3)}


def _compute_gallery_statistics(gallery: Gallery) -> dict[str, Any]:
    """Return the descriptor count of each representation of `gallery`, and histograms of its group sizes."""
    lengths_by_object = []
    observations_by_object = []
    descriptor_count = 0
    compact_point_count = 0
    tables = gallery.iterate_object_arrays(KeypointTable)
    for table, cloud in zip(tables, gallery.iterate_object_arrays(PointCloud), strict=True):
        lengths_by_object.append(_count_group_sizes(table.track_ids))
        observations_by_object.append(_count_group_sizes(cloud.point_ids))
        descriptor_count += int(table.is_baseline.sum())
        compact_point_count += int(select_compact_points(table, cloud).max(initial=-1)) + 1
    track_lengths = np.concatenate(lengths_by_object)
    observation_counts = np.concatenate(observations_by_object)
    return {
        "descriptors": descriptor_count,
        "in_trajectories": int(track_lengths.sum()),
        "trajectories": len(track_lengths),
        "in_3d_points": int(observation_counts.sum()),
        "averaged_3d_points": compact_point_count,
        "track_lengths": np.bincount(track_lengths).tolist(),
        "features_a_point": np.bincount(observation_counts).tolist(),
    }


def _compute_clip_statistics(clip_results: list[ClipResult]) -> dict[str, Any]:
    length_counts = np.sum([result.track_length_counts for result in clip_results], 0)
    return {
        "descriptors": sum(result.descriptor_count for result in clip_results),
        "in_trajectories": int(length_counts @ np.arange(len(length_counts))),
        "trajectories": int(length_counts.sum()),
        "track_lengths": np.trim_zeros(length_counts, "b").tolist(),
    }


def _count_group_sizes(group_ids: np.ndarray) -> np.ndarray:
    """Return the number of occurrences of each id in `group_ids`, in which -1 means no group."""
    return np.bincount(group_ids[group_ids >= 0])
