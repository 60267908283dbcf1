"""Measure the scores that `auto` gives by chance: python -m benchmarks.threshold GALLERY DIRECTORY...

The queries are the images in the directories, which must show no enrolled object, and each enrolled view with its own
object left out of the gallery. No query clip is used. The acceptance threshold is twice the highest score, rounded,
since longer clips and larger galleries have more opportunities for a false match.
"""

import argparse

import numpy as np

from viewgraph.instances.auto.confusions import match_leave_one_out
from viewgraph.instances.auto.method import ACCEPTANCE_THRESHOLD, AutoMethod
from viewgraph.instances.catalogue import find_clips
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.recognizer import Recognizer


def score_unrelated_images(gallery: Gallery, directories: list[str]) -> list[float]:
    """Return the top score of each image in `directories`."""
    recognizer = Recognizer(gallery)
    return [recognizer.recognize(file.path).score for file in find_clips(directories)]


def score_leave_one_out(gallery: Gallery) -> list[float]:
    """Return the top score of each enrolled view against the other objects."""
    method = AutoMethod.from_gallery(gallery)
    scores = []
    for object_id, record in enumerate(gallery.objects):
        for matches in match_leave_one_out(gallery, method, object_id, record["views"]):
            scores.append(max((match.score for match in matches.values()), default=0))
    return scores


def print_score_summary(label: str, scores: list[float]) -> None:
    highest_scores = np.sort(scores)[-5:].round(2)
    print(f"{len(scores)} {label}: 99th percentile {np.quantile(scores, 0.99):.2f}, highest {highest_scores}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gallery")
    parser.add_argument("directories", nargs="+", metavar="directory")
    arguments = parser.parse_args()
    gallery = Gallery(arguments.gallery)
    unrelated_scores = score_unrelated_images(gallery, arguments.directories)
    leave_one_out_scores = score_leave_one_out(gallery)
    print_score_summary("unrelated images", unrelated_scores)
    print_score_summary("leave-one-out views", leave_one_out_scores)
    derived_threshold = round(2 * max(unrelated_scores + leave_one_out_scores))
    print(f"Twice the highest score is {derived_threshold}, and ACCEPTANCE_THRESHOLD is {ACCEPTANCE_THRESHOLD}.")


if __name__ == "__main__":
    main()
