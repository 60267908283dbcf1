"""The kinds of features, their comparison, and label transfer."""

import json
import os
import shutil
from typing import get_args

import cv2
import numpy as np
import pandas as pd
import pytest

import viewgraph
from viewgraph.cli.main import main
from viewgraph.core.settings import FeatureSettings
from viewgraph.evaluation.retrieval import compute_retrieval_precision
from viewgraph.examples.render import write_vehicle_dataset
from viewgraph.features import classic
from viewgraph.features.kinds import FEATURE_KINDS
from viewgraph.features.weight_identity import list_feature_weights


def test_feature_kinds_match_allowed_setting_values():
    assert tuple(FEATURE_KINDS) == get_args(FeatureSettings.model_fields["kind"].annotation)


def test_feature_kinds_have_stored_weights_names():
    assert {kind: list_feature_weights(kind, has_angles=False) for kind in FEATURE_KINDS} == {
        "vgg": ["timm/vgg16.tv_in1k"],
        "dinov2": ["timm/vit_small_patch14_dinov2.lvd142m"],
        "gist": [],
        "fisher": ["features/fisher.safetensors"],
    }
    assert list_feature_weights("gist", has_angles=True) == [
        "azimuth/prior.safetensors",
        "google/owlvit-base-patch32",
        "google/siglip-base-patch16-224",
        "timm/vit_small_patch14_dinov2.lvd142m",
    ]


def test_gist_peaks_at_orientation_and_cell_of_stripes():
    def find_peak(image):
        energy = classic.compute_gist(image).reshape(4, 8, 16)
        _, orientation, cell = np.unravel_index(energy.argmax(), energy.shape)
        return orientation, cell

    vertical_stripes = np.full((224, 224, 3), 128, np.uint8)
    vertical_stripes[:50, :50] = 100 + 60 * (np.arange(50) % 12 < 6)[:, None]
    horizontal_stripes = vertical_stripes.swapaxes(0, 1).copy()
    assert find_peak(vertical_stripes) == (0, 0)
    assert find_peak(horizontal_stripes) == (4, 0)


def test_fisher_vector_peaks_at_shifted_dimension(monkeypatch):
    """Samples of the mixture itself have a gradient of zero, so only the shifted dimension has a large one."""
    shifted_dimension = 5
    mixture = classic.load_mixture()
    rng = np.random.default_rng(0)
    components = rng.choice(len(mixture["weights"]), 50_000, p=mixture["weights"] / mixture["weights"].sum())
    standard_deviations = np.sqrt(mixture["variances"][components])
    samples = rng.normal(mixture["means"][components], standard_deviations)
    samples[:, shifted_dimension] += standard_deviations[:, shifted_dimension] / 2
    monkeypatch.setattr(classic, "compute_local_vectors", lambda *_: samples)

    fisher_vector = classic.compute_fisher_vector(np.zeros((32, 32, 3), np.uint8))

    mean_gradient, std_gradient = fisher_vector.reshape(2, 32, 64).mean(1)
    assert mean_gradient.argmax() == std_gradient.argmax() == shifted_dimension
    assert mean_gradient[shifted_dimension] > 5 * abs(np.delete(mean_gradient, shifted_dimension)).max()


def test_retrieval_precision_requires_same_category_and_azimuth_bin():
    labels = np.array([(0, 350), (0, 10), (0, 60), (1, 10)])
    neighbor_indices = np.array([(1, 2), (0, 4), (0, 3), (1, 9)])  # 4 and 9 are background images
    assert compute_retrieval_precision(labels, neighbor_indices) == [0.5, 0.25, 0.25, 0.25, 0]


@pytest.mark.integration
def test_compare_features_scores_each_kind_above_chance(tmp_path, capsys):
    labelled_directory = tmp_path / "labelled"
    background_directory = tmp_path / "background"
    report_path = tmp_path / "report.html"
    write_vehicle_dataset(labelled_directory, 40, seed=31)
    write_vehicle_dataset(background_directory / "others", 3, seed=32)
    # A copy of a labelled image must not count as background.
    shutil.copy(labelled_directory / "images" / "vehicle-0001.jpg", background_directory)
    options = [f"--background={background_directory}", "--json", f"--report={report_path}"]

    assert main(["compare-features", str(labelled_directory), *options]) == 0

    comparison = json.loads(capsys.readouterr().out)
    precision = comparison["alone"]
    precision_with_background = comparison["with_background"]
    assert (comparison["photos"], comparison["background"], comparison["bins"]) == (40, 3, [1, 4, 8, 16, 24])
    for kind in ("vgg", "dinov2", "gist", "fisher"):
        assert precision[kind][0] == 1 > precision_with_background[kind][0]
        assert precision[kind][-1] > 1.3 * precision["chance"][-1]
    assert "data:image/png" in report_path.read_text()


def test_label_transfer_from_near_duplicates_reproduces_ordering_accuracy(model, example, tmp_path):
    file_names_on_paths = model.table("paths").to_pandas().source.map(os.path.basename)
    labels = pd.read_csv(example / "labels.csv")
    labels = labels[labels.file.isin(file_names_on_paths)]
    reference_directory = tmp_path / "reference"
    reference_directory.mkdir()
    for file_name in labels.file:
        image = cv2.imread(example / "images" / file_name)
        cv2.imwrite(reference_directory / file_name, cv2.resize(image, None, fx=0.8, fy=0.8))
    # Negated azimuths invert the accuracy, which proves that the estimate comes from the reference's labels.
    labels.eval("azimuth = -azimuth").to_csv(reference_directory / "labels.csv", index=False)

    estimate = viewgraph.evaluate(model, reference=reference_directory)["ordering"]["greedy"]

    ground_truth = viewgraph.evaluate(model, example / "labels.csv")["ordering"]["greedy"]
    assert estimate["pairs"] >= ground_truth["pairs"] > 8
    assert estimate["accuracy"] == pytest.approx(1 - ground_truth["accuracy"], abs=0.1)
    with pytest.raises(viewgraph.UserError, match="not a labelled set"):
        viewgraph.evaluate(model, reference=tmp_path)
