"""Label transfer, the paper's substitute for ground truth: each image gets its nearest reference image's label."""

import numpy as np
import pyarrow.compute as pc

from viewgraph.core.errors import UserError
from viewgraph.core.progress import iterate_with_progress
from viewgraph.core.settings import Settings
from viewgraph.core.vectors import decode_float16
from viewgraph.evaluation.sets import read_labelled_set
from viewgraph.inference.labeller import Labeller
from viewgraph.search.index import VectorIndex
from viewgraph.storage.model import Model
from viewgraph.storage.paths import StoragePath


def transfer_labels(model: Model, reference: str | StoragePath, settings: Settings) -> dict[str, float]:
    """Return an azimuth from the labelled set `reference` for each image on the paths of `model`, keyed by source."""
    labels = read_labelled_set(reference)
    reference_paths = iterate_with_progress("reference", labels, len(labels), "photos")
    embeddings = Labeller(model, settings).compute_embeddings(reference_paths)  # keyed by index in `labels`
    if not embeddings:
        raise UserError(f"The reference set {reference} has no readable photo of the model's category.")
    path_image_ids = model.table("paths", ["photo"])["photo"].combine_chunks()
    images = model.open_dataset("vectors").to_table(filter=pc.field("id").isin(path_image_ids)).to_pandas()
    if not len(images):
        return {}
    index = VectorIndex.from_vectors(np.stack(list(embeddings.values())), np.array(list(embeddings)))
    _, nearest_indices = index.find_nearest(decode_float16(images.vector))
    azimuths = np.array(list(labels.values()))[nearest_indices]
    return dict(zip(images.source, azimuths.tolist(), strict=True))
