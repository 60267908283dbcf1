"""The command `compare-features`."""

from collections.abc import Sequence
from typing import Any

from viewgraph.core.settings import Settings
from viewgraph.evaluation.retrieval import compute_retrieval_metrics
from viewgraph.evaluation.retrieval_features import extract_retrieval_features
from viewgraph.report.features_page import write_features_page
from viewgraph.report.html import check_page_path
from viewgraph.storage.paths import StoragePath


def compare_features(
    sets: Sequence[str | StoragePath],
    settings: Settings | None = None,
    *,
    background: str | StoragePath | None = None,
    report: str | StoragePath | None = None,
) -> dict[str, Any]:
    """Measure how well each feature kind retrieves photos of the same category and viewpoint.

    Each of `sets` is a directory of one category's photos with a `labels.csv`. `background` has photos of other
    things, which are searched too. `report` is the path of an HTML page to write.
    Returns the dict that `compare-features --json` prints.
    """
    page_path = check_page_path(report) if report else None
    labels, vectors_by_kind = extract_retrieval_features(sets, background, settings or Settings())
    comparison = compute_retrieval_metrics(labels, vectors_by_kind, len(sets))
    if page_path:
        write_features_page(page_path, comparison)
    return comparison
