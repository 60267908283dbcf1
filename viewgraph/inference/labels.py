"""The records that `label` prints and the label UDF returns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from viewgraph.backbones.loading import LocalBackboneLoader
from viewgraph.images.reading import ImageRecord
from viewgraph.inference.predictor import CPU_BATCH_SIZE, Predictor

OBJECT_FIELDS = ["category", "azimuth", "elevation", "roll", "confidence", "symmetry", "box"]
LABEL_FIELDS = ["source", "status", "reason", *OBJECT_FIELDS, "objects"]
BOX_DECIMAL_COUNT = 4

type LabelRecord = dict[str, Any]  # by the names in LABEL_FIELDS


def predict_labels(predictor: Predictor, records: Sequence[ImageRecord]) -> list[LabelRecord]:
    """Return a label for each of `records`, whose index rows have `source`. An unknown field is None."""
    predictions = predictor.predict_batch(records).reindex(columns=["status", "reason", "box", "azimuth", "confidence"])
    labels = []
    for record, row in zip(records, predictions.itertuples(index=False), strict=True):
        main_object = dict.fromkeys(OBJECT_FIELDS)
        if row.status == "ok":
            main_object["box"] = row.box.round(BOX_DECIMAL_COUNT).tolist()
            if pose_model := predictor.pose_model:
                main_object |= {"category": pose_model.category, "azimuth": row.azimuth, "confidence": row.confidence}
        objects = [main_object] if row.status == "ok" else []
        header = {"source": record.index_row.source, "status": row.status, "reason": row.reason}
        labels.append(header | main_object | {"objects": objects})
    return labels


def choose_loader[T](load_backbone: LocalBackboneLoader, items: Iterable[T]) -> tuple[LocalBackboneLoader, Iterator[T]]:
    """Return a loader for the lowest latency if `items` fill one batch, or else for throughput. Also return `items`."""
    iterator = iter(items)
    first_items = list(islice(iterator, CPU_BATCH_SIZE + 1))
    is_bulk = len(first_items) > CPU_BATCH_SIZE
    return load_backbone.divide_cores() if is_bulk else load_backbone, chain(first_items, iterator)
