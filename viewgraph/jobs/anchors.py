"""A job's anchors: from the user's CSV, or from a stored model."""

import pandas as pd

from viewgraph.core.errors import UserError
from viewgraph.core.stored_names import StageName
from viewgraph.images.labels import get_normalized_name, list_name_variants, match_labels, read_labels
from viewgraph.pose.anchors import Anchors
from viewgraph.storage.arrays import load_arrays
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import open_dataset
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput

MAX_ANCHOR_COUNT = 10_000


def read_anchor_labels(path: str | StoragePath | None) -> dict[str, float]:
    """Return the azimuths in the CSV at `path`, in degrees, by file name."""
    labels = read_labels(path) if path else {}
    if len(labels) > MAX_ANCHOR_COUNT:
        raise UserError(f"{path} has {len(labels):,} anchors. The limit is {MAX_ANCHOR_COUNT:,}, and 16 are enough.")
    return labels


def match_anchors(image_index: StageOutput, labels: dict[str, float]) -> dict[int, float]:
    """Return the azimuths of `labels` by image id, sorted by id. Raises UserError if a label names no image."""
    if not labels:
        return {}
    names = {get_normalized_name(variant) for label in labels for variant in list_name_variants(label)}
    batches = open_dataset(image_index.table_directory).to_batches(["id", "source"], use_threads=False)
    frames = (batch.to_pandas() for batch in batches)
    candidates = pd.concat(frame[frame.source.map(get_normalized_name).isin(names)] for frame in frames)
    azimuths = candidates.source.map(match_labels(labels, candidates.source, require_all=True))
    return Anchors.from_mapping(azimuths.set_axis(candidates.id).dropna().to_dict()).azimuths_by_id


def load_model_anchors(model: Model) -> dict[int, float]:
    """Return the azimuths of the anchors of `model`, by image id."""
    if not model.has_angles:
        return {}
    return load_arrays(Anchors, model.get_fitted_stage(StageName.ESTIMATOR).directory).azimuths_by_id
