"""Measure the recognition method `auto` against its targets: python -m benchmarks.video SCULPTURES --out SCRATCH

SCULPTURES holds `gallery/`, `queries/` and `queries.csv`. The gallery stays in SCRATCH, so enrollment is timed only on
the first run.
"""

import argparse
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.measure import VIEWGRAPH_COMMAND, measure_command
from benchmarks.targets import check_target
from viewgraph import Gallery, Recognition, Recognizer
from viewgraph.evaluation.clips import ClipLabel, compute_recognition_metrics, read_clip_labels
from viewgraph.instances.gallery import ObjectRecord, get_object_directory
from viewgraph.instances.reconstruction import PointCloud, reconstruct_point_cloud
from viewgraph.instances.views import ReferenceImages, extract_keypoint_table
from viewgraph.storage.arrays import save_arrays

FRAMES_PER_CLIP = 30
TIMED_CLIP_STRIDE = 4  # the speed comparison uses every fourth clip
DISTRACTOR_WIDTH_SCALES = (1, 0.75, 1.3)


class Distractor(NamedTuple):
    """A synthetic object: the transformed views of the enrolled object `object_id`."""

    object_id: int
    is_mirrored: bool
    is_inverted: bool
    width_scale: float


def time_recognizers(recognizers: list[Recognizer], clips: list[Path]) -> tuple[list[list[Recognition]], np.ndarray]:
    """Return the results and the seconds, both indexed by recognizer and then by clip.

    The recognizers are interleaved, so that a change in the machine's load affects them all equally.
    """
    results: list[list[Recognition]] = [[] for _ in recognizers]
    seconds = np.zeros((len(recognizers), len(clips)))
    for clip_index, clip in enumerate(clips):
        for recognizer_index, recognizer in enumerate(recognizers):
            start_time = time.perf_counter()
            results[recognizer_index].append(recognizer.recognize(clip))
            seconds[recognizer_index, clip_index] = time.perf_counter() - start_time
    return results, seconds


def measure_leave_one_out_rejection(gallery: Gallery, labels: dict[Path, ClipLabel]) -> float:
    """Return the fraction of the clips of enrolled objects that are rejected by a gallery without their object."""
    is_rejected = []
    for name in gallery.names:
        reduced_gallery = Gallery(gallery.path, [record for record in gallery.objects if record["name"] != name])
        recognizer = Recognizer(reduced_gallery)
        clips = [clip for clip, label in labels.items() if label.object == name]
        is_rejected += [recognizer.recognize(clip).object is None for clip in clips]
        shutil.rmtree(str(reduced_gallery.models_directory), ignore_errors=True)
    return float(np.mean(is_rejected))


def write_distractor(gallery: Gallery, distractor: Distractor) -> ObjectRecord:
    """Store `distractor` among the objects of `gallery`, unless it is there already, and return its record."""
    source = gallery.load_object_arrays(ReferenceImages, distractor.object_id)
    key = "-".join(["distractor", *map(str, distractor)])
    directory = get_object_directory(gallery.path, key)
    if not (directory / PointCloud.FILE_NAME).exists():  # it is written last
        column_step = -1 if distractor.is_mirrored else 1
        images = []
        for view_index in range(len(source)):
            image = np.ascontiguousarray(source.decode_image(view_index)[:, ::column_step])
            if distractor.is_inverted:
                image = 255 - image
            images.append(cv2.resize(image, None, fx=distractor.width_scale, fy=1))
        reference_images = ReferenceImages.from_images(images, source.masks[..., ::column_step])
        keypoints = extract_keypoint_table(images, reference_images.masks)
        save_arrays(reference_images, directory)
        save_arrays(keypoints, directory)
        save_arrays(reconstruct_point_cloud([keypoints.features], [], []), directory)
    return {"name": key, "key": key, "views": len(source)}


def add_distractors(gallery: Gallery) -> Gallery:
    """Return `gallery` with nine distractors for each object: mirrored, inverted or both, at three widths."""
    variants = [(True, False), (False, True), (True, True)]
    combinations = product(range(len(gallery.objects)), variants, DISTRACTOR_WIDTH_SCALES)
    distractors = [
        Distractor(object_id, is_mirrored, is_inverted, width_scale)
        for object_id, (is_mirrored, is_inverted), width_scale in combinations
    ]
    with ThreadPoolExecutor(cv2.getNumThreads()) as executor:
        records = list(executor.map(partial(write_distractor, gallery), distractors))
    return Gallery(gallery.path, gallery.objects + records)


def check_enrollment_time(object_directory: Path, gallery_directory: Path) -> bool:
    seconds, peak_gb = measure_command([*VIEWGRAPH_COMMAND, "enroll", object_directory, "--out", gallery_directory])
    return check_target(f"minutes to enroll, with a peak of {peak_gb:.1f} GB", seconds / 60, at_most=20)


def check_accuracy(gallery: Gallery, recognizer: Recognizer, labels: dict[Path, ClipLabel]) -> bool:
    """Check the outcomes on all clips, and the frame rate on the rejected ones, which are the slowest."""
    (recognitions,), (seconds,) = time_recognizers([recognizer], list(labels))
    metrics = compute_recognition_metrics(list(labels.values()), recognitions)
    rejected_seconds = seconds[[recognition.object is None for recognition in recognitions]].mean()
    print(f"auto: {seconds.mean():.2f} s per clip, and {rejected_seconds:.2f} s per rejected clip")
    leave_one_out_rejection = measure_leave_one_out_rejection(gallery, labels)
    results = [
        check_target("correct objects accepted", metrics["accepted"], at_least=77),
        check_target("wrong objects accepted", metrics["wrong"], at_most=1),
        check_target("unknown clips rejected", metrics["rejected"], at_least=15),
        check_target("fraction rejected with their object left out", leave_one_out_rejection, at_least=0.9),
        check_target("frames per second on rejected clips", FRAMES_PER_CLIP / rejected_seconds, at_least=30),
    ]
    return all(results)


def check_speed(gallery: Gallery, recognizer: Recognizer, clips: list[Path]) -> bool:
    """Compare the time of `recognizer` with that of `sift-ransac`, and with that for ten times the objects."""
    recognizers = [recognizer, Recognizer(gallery, "sift-ransac"), Recognizer(add_distractors(gallery))]
    (recognitions, _, large_recognitions), seconds = time_recognizers(recognizers, clips)
    auto_seconds, baseline_seconds, large_seconds = seconds.mean(1)
    pairs = zip(recognitions, large_recognitions, strict=True)
    unchanged_count = sum(original.object == large.object for original, large in pairs)
    print(f"seconds per clip: auto {auto_seconds:.2f}, sift-ransac {baseline_seconds:.2f}")
    print(f"with ten times the objects: {large_seconds:.2f} s, and {unchanged_count} of {len(clips)} results unchanged")
    results = [
        check_target("speedup over sift-ransac", baseline_seconds / auto_seconds, at_least=3),
        check_target("time ratio for ten times the objects", large_seconds / auto_seconds, at_most=2),
    ]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sculptures", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="SCRATCH")
    arguments = parser.parse_args()
    results = []
    gallery_directory = arguments.out / "gallery"
    if not gallery_directory.exists():
        results.append(check_enrollment_time(arguments.sculptures / "gallery", gallery_directory))
    gallery = Gallery(gallery_directory)
    recognizer = Recognizer(gallery)
    labels_by_name = read_clip_labels(arguments.sculptures / "queries.csv", gallery.names)
    labels = {arguments.sculptures / "queries" / name: label for name, label in labels_by_name.items()}
    results.append(check_accuracy(gallery, recognizer, labels))
    results.append(check_speed(gallery, recognizer, list(labels)[::TIMED_CLIP_STRIDE]))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
