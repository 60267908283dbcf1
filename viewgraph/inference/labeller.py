"""Labels for images in memory, with no JVM."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np

from viewgraph.backbones.loading import create_local_loader
from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.core.vectors import decode_float16
from viewgraph.detection.boxes import crop_to_box
from viewgraph.features.weight_identity import apply_model_features
from viewgraph.images.decoding import limit_image_size
from viewgraph.images.homography import IMAGE_SIZE
from viewgraph.images.reading import ImageRecord, ImageSource, load_image_record
from viewgraph.inference.embedding import EmbeddingSpace
from viewgraph.inference.labels import choose_loader, predict_labels
from viewgraph.inference.pose_model import load_pose_model
from viewgraph.inference.predictor import Predictor, map_batches
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath

MAX_DEFERRED_NODE_COUNT = 4096  # each holds a crop of up to 150 KB, so any further node is computed at once
_deferred_nodes: WeakSet[Callable[[], int]] = WeakSet()


class _DeferredNode:
    """Computes the attribute `node` when it is first read, so that VGG16 runs only for a caller who wants it."""

    __slots__ = ("__weakref__", "_find_node")

    @property
    def __dict__(self: Any) -> dict[str, Any]:  # type: ignore[override]
        """The fields, for `vars`."""
        return asdict(self)

    def defer_node(self, find_node: Callable[[], int]) -> None:
        object.__delattr__(self, "node")
        object.__setattr__(self, "_find_node", find_node)

    def __getattr__(self, name: str) -> int:
        if name != "node":
            raise AttributeError(name)
        node = self._find_node()  # type: ignore[operator]
        object.__setattr__(self, "node", node)
        object.__setattr__(self, "_find_node", lambda: node)  # releases the crop
        return node


@dataclass(frozen=True, slots=True)
class Label(_DeferredNode):
    status: str  # ok, off_topic or unreadable
    reason: str | None = None
    azimuth: float | None = None  # degrees
    confidence: float | None = None
    node: int | None = None
    box: tuple[float, ...] | None = None  # left, top, right and bottom, as fractions of the image
    category: str | None = None


class Labeller:
    """Labels images with a built `model`, or with only the noun `category`.

    It can be shared between threads, and pickled. It does not find near-duplicates.
    """

    def __init__(
        self,
        model: Model | str | StoragePath | None = None,
        settings: Settings | None = None,
        *,
        category: str | None = None,
    ) -> None:
        settings = settings or Settings()
        self._embedding_space = None
        if model is not None:
            model = to_model(model).require_model()
            settings = apply_model_features(settings, model)
            self._embedding_space = EmbeddingSpace.from_model(model)
        has_only_graph = model is not None and not model.has_angles and not category
        self._pose_model = None if has_only_graph else load_pose_model(model, category, settings)
        self._feature_settings = settings.features
        self._load_backbone = create_local_loader(settings)

    def label(self, picture: ImageSource) -> Label:
        """Label a path, a file's bytes, a binary stream, a Pillow image or a (height, width, 3) RGB array of uint8."""
        return self.label_all([picture])[0]

    def label_all(self, pictures: Iterable[ImageSource]) -> list[Label]:
        """Return a Label for each of `pictures`, in order."""
        load_backbone, records = choose_loader(self._load_backbone, _load_records(pictures))
        label_batch = partial(self._label_batch, Predictor(load_backbone, self._pose_model))
        return list(chain.from_iterable(map_batches(label_batch, records, load_backbone)))

    def compute_embeddings(self, images: Iterable[ImageSource]) -> dict[int, np.ndarray]:
        """Return the model's unit embedding of each image whose status is ok, by its index in `images`."""
        if self._embedding_space is None:
            raise UserError("Embeddings need a model, and this Labeller has only a category.")
        load_backbone, records = choose_loader(self._load_backbone, _load_records(images))
        batches = Predictor(load_backbone, self._pose_model, self._feature_settings).predict_batches(records)
        rows = chain.from_iterable(self._embedding_space.embed_rows(batch).itertuples() for batch in batches)
        return {row.id: decode_float16([row.vector])[0] for row in rows}

    def _label_batch(self, predictor: Predictor, records: Sequence[ImageRecord]) -> list[Label]:
        labels = []
        for record, fields in zip(records, predict_labels(predictor, records), strict=True):
            values = {name: fields[name] for name in ("status", "reason", "azimuth", "confidence", "category")}
            label = Label(**values, box=fields["box"] and tuple(fields["box"]))
            if label.box and record.image is not None and self._embedding_space:
                crop = limit_image_size(crop_to_box(record.image, np.array(label.box)), IMAGE_SIZE).copy()
                crop_predictor = Predictor(predictor.load_backbone, feature_settings=self._feature_settings)
                find_node = partial(_find_node, crop_predictor, self._embedding_space, replace(record, image=crop))
                label.defer_node(find_node)
                _deferred_nodes.add(find_node)
                if len(_deferred_nodes) > MAX_DEFERRED_NODE_COUNT:
                    _ = label.node
            labels.append(label)
        return labels


def _find_node(predictor: Predictor, embedding_space: EmbeddingSpace, record: ImageRecord) -> int:
    return int(embedding_space.embed_rows(predictor.predict_batch([record])).node.iloc[0])


def _load_records(images: Iterable[ImageSource]) -> Iterator[ImageRecord]:
    if isinstance(images, str | bytes):
        raise UserError(f"Expected a list of pictures, and got one {type(images).__name__}. `label` takes one.")
    return (load_image_record(SimpleNamespace(id=index, source=None), image) for index, image in enumerate(images))
