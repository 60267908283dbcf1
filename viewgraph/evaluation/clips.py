"""Clip labels, and the metrics of one method's recognition results against them."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgraph.core.errors import UserError, find_nearest_name
from viewgraph.instances.results import Recognition
from viewgraph.storage.csv_reading import MISSING_VALUES, read_csv_rows
from viewgraph.storage.paths import StoragePath, to_storage_path


@dataclass(frozen=True)
class ClipLabel:
    object: str | None  # None if the clip shows no enrolled object
    nuisance: str


def read_clip_labels(path: str | StoragePath, object_names: list[str]) -> dict[str, ClipLabel]:
    """Return the labels in the CSV file `path`, keyed by file name.

    Its columns are `file`, `object` and, optionally, `nuisance`. An `object` is one of `object_names`, ignoring case
    and spacing, or is empty for an object that is not enrolled.
    """
    labels: dict[str, ClipLabel] = {}
    names_by_spelling = {_normalize_text(name): name for name in object_names} | {name: name for name in object_names}
    for line_number, file_name, object_text, cells in read_csv_rows(to_storage_path(path), "object"):
        location = f"{path}, line {line_number}"
        name = names_by_spelling.get(object_text) or names_by_spelling.get(_normalize_text(object_text))
        if not name and object_text.lower() not in MISSING_VALUES | {"unknown"}:
            nearest_name = find_nearest_name(object_text, object_names)
            raise UserError(
                f"{location}: the object {object_text!r} is not in the gallery. The nearest is {nearest_name!r}.\n"
                "Leave the cell empty for an object that is not enrolled."
            )
        if name and not file_name:
            raise UserError(f"{location}: the object {name!r} has an empty `file` cell.")
        label = ClipLabel(name, _normalize_text(cells.get("nuisance", "")) or "unstated")
        if file_name and labels.setdefault(file_name, label) != label:
            raise UserError(f"{location}: {file_name} has two different labels.")
    if not labels:
        raise UserError(f"{path} has no labels.")
    return labels


def compute_recognition_metrics(labels: list[ClipLabel], results: list[Recognition]) -> dict[str, Any]:
    """Return the outcome counts and precision-recall curve of `results`, which are in the order of `labels`.

    Of the clips of enrolled objects, `top` counts those whose top candidate is correct, `accepted` those whose
    accepted object is correct, and `wrong` those where another object was accepted. `rejected` counts the other
    clips that were readable and had no object accepted.
    """
    pairs = list(zip(labels, results, strict=True))
    enrolled_pairs = [(label, result) for label, result in pairs if label.object]
    unenrolled_results = [result for label, result in pairs if not label.object]
    top_counts = dict.fromkeys(sorted({label.nuisance for label, _ in enrolled_pairs}), 0)
    predictions = []
    for label, result in enrolled_pairs:
        is_correct = result.best == label.object
        top_counts[label.nuisance] += is_correct
        if result.best:
            predictions.append((_compute_score_ratio(result), is_correct))
    return {
        "top": sum(top_counts.values()),
        "accepted": sum(result.object == label.object for label, result in enrolled_pairs),
        "wrong": sum(result.object not in (None, label.object) for label, result in enrolled_pairs),
        "rejected": sum(result.object is None and not result.error for result in unenrolled_results),
        "top_by_nuisance": top_counts,
        **compute_precision_recall(predictions, len(enrolled_pairs)),
    }


def compute_precision_recall(predictions: list[tuple[float, bool]], clip_count: int) -> dict[str, Any]:
    """Return the precision and recall at each threshold on the score ratio, and the average precision.

    A prediction is the ratio of a clip's top two scores, and whether its top candidate is correct. `clip_count` also
    includes the clips without a prediction.
    """
    ratios, is_correct = np.array(sorted(predictions, reverse=True), float).reshape(-1, 2).T
    # No threshold separates equal ratios, so only the last of each run gives a point.
    last_indices = np.flatnonzero(ratios != np.append(ratios[1:], np.nan))
    correct_counts = np.cumsum(is_correct)[last_indices]
    precision = correct_counts / (last_indices + 1)
    recall = correct_counts / max(clip_count, 1)
    return {
        "average_precision": round(float(np.diff(recall, prepend=0) @ precision), 4),
        "precision": precision.round(4).tolist(),
        "recall": recall.round(4).tolist(),
    }


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _compute_score_ratio(result: Recognition) -> float:
    return result.score / result.runners_up[0]["score"] if result.runners_up else np.inf
