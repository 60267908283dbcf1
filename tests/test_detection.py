"""The stored names of the detector's tensors and of cached text embeddings."""

from dataclasses import fields, replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from viewgraph.detection import text_embeddings
from viewgraph.detection.detector import ObjectDetector
from viewgraph.detection.text_embeddings import OWLVIT_TEXT_ENCODER, SIGLIP_TEXT_ENCODER
from viewgraph.storage.arrays import load_arrays
from viewgraph.storage.paths import to_storage_path

TENSOR_NAMES = [
    *("inside", "usual", "min_evidence", "detector", "own", "rivals", "handicaps"),
    *("closeness", "exemplars", "familiar", "screens", "surveyed", "surveyed_boxes", "frontness"),
]


def list_tensor_names(component):
    """Return the names of the tensors in the array fields of `component`, each of which holds its own index."""
    values = (getattr(component, field.name) for field in fields(component))
    return [TENSOR_NAMES[value] for value in values if isinstance(value, np.ndarray)]


def test_detector_components_receive_their_stored_tensors(tmp_path):
    save_file({name: np.array(index) for index, name in enumerate(TENSOR_NAMES)}, tmp_path / "finder.safetensors")
    detector = load_arrays(ObjectDetector, to_storage_path(tmp_path))
    assert list_tensor_names(detector.box_regressor) == ["inside", "usual", "min_evidence"]
    assert list_tensor_names(detector.outlier_filter) == ["closeness", "exemplars", "familiar"]
    assert list_tensor_names(detector.prompts) == ["detector", "own", "rivals", "handicaps"]


@pytest.mark.parametrize(
    ("encoder", "expected_file_name"),
    [
        (SIGLIP_TEXT_ENCODER, "texts-90560cc78024857e.safetensors"),
        (OWLVIT_TEXT_ENCODER, "texts-41e9b888e1e776b5.safetensors"),
    ],
    ids=["siglip", "owlvit"],
)
def test_texts_are_encoded_once_and_cached_under_stable_name(encoder, expected_file_name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_embeddings, "get_cache_directory", lambda: tmp_path)
    calls = []

    def encode_texts(texts, weights_directory):
        calls.append(texts)
        return np.ones((len(texts), 2))

    encoder = replace(encoder, encode_texts=encode_texts)
    for _ in range(2):
        assert encoder.embed_texts(["a photo of a car."], None).tolist() == [[1, 1]]
    assert calls == [["a photo of a car."]]
    assert [path.name for path in tmp_path.iterdir()] == [expected_file_name]
