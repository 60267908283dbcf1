"""The command `evaluate`."""

from typing import Any

from viewgraph.core.errors import UserError
from viewgraph.core.host_state import restore_environment
from viewgraph.core.settings import Settings
from viewgraph.evaluation.azimuths import compute_azimuth_metrics
from viewgraph.evaluation.ordering import compute_model_ordering
from viewgraph.images.labels import match_labels, read_labels
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath


def evaluate(
    model: Model | str | StoragePath,
    labels: str | StoragePath | None = None,
    settings: Settings | None = None,
    *,
    reference: str | StoragePath | None = None,
) -> dict[str, Any]:
    """Measure the path ordering and azimuth accuracy of a model, or of the result of `assign`.

    Pass either `labels`, a CSV file with the columns `file` and `azimuth`, or `reference`, a labelled set of other
    photos. With `reference`, only the ordering is estimated, by label transfer as in the paper.
    Returns the dict that `evaluate --json` prints.
    """
    model = to_model(model)
    images = model.table("images", ["source", "azimuth", "confidence"]).to_pandas()
    unmatched_count = 0
    if labels and not reference:
        labels_by_name = read_labels(labels)
        true_azimuths = match_labels(labels_by_name, images.source)
        unmatched_count = len(labels_by_name) - len(true_azimuths)
    elif reference and not labels:
        # Deferred: it loads FAISS and the inference libraries, which are slow to import and set environment variables.
        with restore_environment():
            from viewgraph.evaluation.transfer import transfer_labels

        true_azimuths = transfer_labels(model.require_model(), reference, settings or Settings())
    else:
        raise UserError(f"Give exactly one of labels and reference. Got labels={labels!r}, reference={reference!r}.")
    return {
        "photos": len(images),
        "labelled": len(true_azimuths),
        "estimated": bool(reference),
        "unmatched_labels": unmatched_count,
        "ordering": compute_model_ordering(model, true_azimuths) if model.has_graph else {},
        "azimuth": compute_azimuth_metrics(images, true_azimuths) if model.has_angles and labels else None,
    }
