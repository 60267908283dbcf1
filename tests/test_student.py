"""The student: its regression, its check against the teacher, and a build that uses it."""

import functools
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import read_rows_by_name, write_noisy_images
from hypothesis import given
from hypothesis import strategies as st

import viewgraph
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import LocalBackboneLoader
from viewgraph.backbones.networks import load_network
from viewgraph.backbones.torch_runner import TorchRunner
from viewgraph.core.angles import compute_von_mises_logits, normalize_logits, subtract_angles
from viewgraph.core.tensors import apply_affine
from viewgraph.core.vectors import decode_float16
from viewgraph.detection.detector import ObjectDetector
from viewgraph.examples.render import write_vehicle_dataset
from viewgraph.images.reading import load_image_record
from viewgraph.inference import distillation, fitting
from viewgraph.inference.distillation import TeacherLabels, choose_threshold, fit_box_regression, fit_student
from viewgraph.inference.pose_model import PoseModel
from viewgraph.inference.predictor import Predictor
from viewgraph.inference.student import LAYOUT_SIZE, standardize_layouts
from viewgraph.inference.teacher import Teacher
from viewgraph.ml import ViewpointModel
from viewgraph.storage.parquet import read_pandas_table

IMAGE_COUNT = 330
TRAINING_COUNT = 250
SETTINGS = viewgraph.load_settings(overrides={"nodes.count": 8})


def make_features(azimuths, rng):
    """Return (n, 3, d) trunk features that encode `azimuths`, their mirror images, and no azimuth."""
    phases = np.radians(np.stack([azimuths, -azimuths], 1))[..., None] * np.arange(1, 5)
    signals = np.concatenate([np.cos(phases), np.sin(phases), np.ones_like(phases)], -1)
    features = rng.normal(size=(len(azimuths), 3, LAYOUT_SIZE + 16))
    features[:, :2] += signals @ rng.normal(size=(12, LAYOUT_SIZE + 16))
    return features.astype(np.float32)


def make_labels(azimuths):
    probabilities = np.exp(normalize_logits(compute_von_mises_logits(azimuths, 40)))
    return TeacherLabels(np.ones(len(azimuths), bool), np.tile([0.1, 0.2, 0.9, 0.8], (len(azimuths), 1)), probabilities)


def test_held_out_outputs_equal_those_of_fit_without_photo():
    rng = np.random.default_rng(0)
    features = make_features(rng.uniform(0, 360, 12), rng)
    targets = rng.normal(size=(12, 3, 2))
    regression = distillation._fit_regression(features, targets)

    inputs = standardize_layouts(features.reshape(36, -1), regression.statistics).astype(float)
    gram_matrix = inputs[3:] @ inputs[3:].T + 1 + distillation.RIDGE_PENALTY * np.eye(33)
    coefficients = np.linalg.solve(gram_matrix, targets.reshape(36, 2)[3:])
    expected = (inputs[:3] @ inputs[3:].T + 1) @ coefficients

    np.testing.assert_allclose(regression.held_out_outputs[0], expected, atol=1e-8)
    assert np.abs(apply_affine(inputs[:3], regression.weights) - expected).max() > 0.01


@pytest.mark.parametrize("is_learnable", [True, False])
def test_student_is_kept_only_if_it_agrees_on_held_out_photos(is_learnable):
    rng = np.random.default_rng(0)
    azimuths = rng.uniform(0, 360, 100)
    features = make_features(azimuths, rng)
    labels = make_labels(azimuths if is_learnable else rng.permutation(azimuths))
    box_regression, boxes = fit_box_regression(features[:, :2], labels)

    student, metadata = fit_student(box_regression, boxes, features, labels)

    assert (student is not None) == is_learnable
    assert metadata["answered"] > 0.9 if is_learnable else metadata["answered"] == 0


@given(st.lists(st.tuples(st.floats(0.9, 1), st.booleans()), min_size=1, max_size=50))
def test_threshold_limits_disagreement_among_answered_photos(photos):
    predicted, is_agreeing = map(np.array, zip(*photos, strict=True))
    threshold = choose_threshold(predicted, is_agreeing, distillation.MIN_AGREEMENT)
    assert threshold >= distillation.MIN_AGREEMENT and is_agreeing[predicted >= threshold].all()


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("collection")
    write_vehicle_dataset(directory, IMAGE_COUNT)
    write_noisy_images(directory / "images", directory / "noisy")
    return directory


@pytest.fixture(scope="module")
def student_model(spark, collection):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fitting, "MIN_STUDENT_IMAGE_COUNT", IMAGE_COUNT)
        monkeypatch.setattr(fitting, "STUDENT_SAMPLE_SIZES", (TRAINING_COUNT, TRAINING_COUNT))
        monkeypatch.setattr(fitting, "MIN_STUDENT_PHOTO_COUNT", TRAINING_COUNT // 2)
        return viewgraph.build(collection / "noisy", collection / "model", SETTINGS, category="car")


def list_student_names(model):
    (directory,) = model.path.glob("work/features-*/table")
    features = read_pandas_table(directory, ["id", "prior", "look"])
    images = read_rows_by_name(model)
    return images.index[images.photo.isin(features.id[features.prior.notna() & features.look.isna()])].tolist()


def test_student_answers_familiar_photos_accurately_and_leaves_junk_to_teacher(student_model, collection):
    names = list_student_names(student_model)
    images = read_rows_by_name(student_model)
    expected_azimuths = pd.read_csv(collection / "labels.csv").set_index("file").azimuth

    assert len(names) >= (IMAGE_COUNT - TRAINING_COUNT) / 4
    assert (subtract_angles(images.azimuth[names], expected_azimuths).dropna().abs() < 30).mean() >= 0.95
    assert images.node[names].notna().all() and images.confidence[names].min() > 0.8
    assert images.status[["page.png", "wheel.png"]].tolist() == ["off_topic"] * 2
    assert "timm/mobilenetv4_conv_small.e2400_r224_in1k" in student_model.manifest["weights"]
    assert student_model.manifest["counts"]["paths"]["spin"] and not student_model.manifest["angles"]["doubts"]


def test_labeller_and_saved_spark_model_give_students_rows(spark, student_model, collection, tmp_path):
    expected = read_rows_by_name(student_model).loc[list_student_names(student_model)[:4]]
    ViewpointModel.load(student_model.path).setInputCol("source").save(str(tmp_path / "saved"))

    labels = viewgraph.Labeller(student_model).label_all([*expected.source, collection / "noisy" / "wheel.png"])
    rows = ViewpointModel.load(tmp_path / "saved").transform(spark.createDataFrame(expected[["source"]])).collect()

    assert [row.viewpoint.azimuth for row in rows] == expected.azimuth.tolist()
    assert [label.azimuth for label in labels] == [*(pytest.approx(value, abs=0.2) for value in expected.azimuth), None]


def test_teacher_only_orients_student_box_when_only_azimuth_is_uncertain(student_model, collection, monkeypatch):
    expected = read_rows_by_name(student_model).loc[list_student_names(student_model)[:3]]
    pose_model = PoseModel.from_model(student_model)
    uncertain_student = replace(pose_model.student, min_agreement=np.array(np.inf))
    predictor = Predictor(LocalBackboneLoader("auto", None), replace(pose_model, student=uncertain_student))
    monkeypatch.setattr(Teacher, "observe_objects", lambda *_: pytest.fail("the teacher searched for a box"))

    rows = predictor.predict_batch([load_image_record(SimpleNamespace(id=0), path) for path in expected.source])

    assert rows.look.notna().all() and subtract_angles(rows.azimuth, expected.azimuth.to_numpy()).abs().max() < 30
    np.testing.assert_allclose(np.stack(rows.box), expected.filter(like="box_"), atol=1e-3)


def test_tensor_path_gives_rows_of_cpu_path(student_model, collection):
    names = [*list_student_names(student_model)[:3], "wheel.png", "page.png"]
    records = [load_image_record(SimpleNamespace(id=0), collection / "noisy" / name) for name in names]
    pose_model = PoseModel.from_model(student_model)

    def predict_rows(precision, uses_student):
        predictor = Predictor(LocalBackboneLoader(precision, None), pose_model, SETTINGS.features, is_stored=True)
        return replace(predictor, uses_student=uses_student).predict_batch(records if uses_student else records[:2])

    for uses_student in (True, False):
        expected, actual = predict_rows("auto", uses_student), predict_rows("fp32", uses_student)
        assert actual.status.tolist() == expected.status.tolist()
        is_ok = expected.status == "ok"
        assert actual.look[is_ok].isna().tolist() == [uses_student] * is_ok.sum()
        assert subtract_angles(actual.azimuth, expected.azimuth).abs().max() < 5
        assert np.abs(np.stack(actual.box[is_ok]) - np.stack(expected.box[is_ok])).max() < 0.06
        cosines = (decode_float16(actual.whole[is_ok]) * decode_float16(expected.whole[is_ok])).sum(1)
        assert cosines.max() > 0.99 and cosines.min() > 0.8  # a slightly different box can trim other padding cells


def test_tensor_path_combines_no_host_array_with_device_tensor(student_model, collection, monkeypatch):
    """Torch's meta device holds no values, and refuses operands on the CPU as a GPU does."""
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.rand(tensor.shape, generator=generator))

    @functools.cache
    def load_backbone(backbone):
        return TorchRunner(load_network(backbone, prepare_backbone(backbone).torch_weights), "meta", use_float16=True)

    paths = sorted((collection / "images").iterdir())[:3]
    records = [load_image_record(SimpleNamespace(id=0), path) for path in paths]
    pose_model = PoseModel.from_model(student_model)
    uncalibrated_model = replace(pose_model, detector=ObjectDetector.from_prompts(pose_model.detector.prompts))

    for model in (pose_model, replace(uncalibrated_model, student=None)):
        predictor = Predictor(load_backbone, model, SETTINGS.features, is_stored=True)
        assert predictor.predict_batch(records).prior.notna().all()
    assert Predictor(load_backbone, None, SETTINGS.features).predict_batch(records).whole.notna().all()
    assert load_backbone.cache_info().currsize == 6


def test_anchors_go_to_teacher_and_those_that_replace_prior_retire_student(student_model, collection, tmp_path):
    copy = shutil.copytree(student_model.path, tmp_path / "m", symlinks=True)
    names = list_student_names(student_model)
    labels = pd.read_csv(collection / "labels.csv").set_index("file")[["azimuth"]]
    anchor_name = next(name for name in names if name in labels.index)
    labels.loc[[anchor_name]].to_csv(tmp_path / "one.csv")
    (2 * labels[:60] % 360).to_csv(tmp_path / "doubled.csv")  # no mirroring or swap of the prior gives these

    summary = viewgraph.refresh(copy, collection / "noisy", anchors=tmp_path / "one.csv")

    assert summary["embedded"] == 1 and set(names) - set(list_student_names(viewgraph.Model(copy))) == {anchor_name}

    viewgraph.refresh(copy, collection / "noisy", anchors=tmp_path / "doubled.csv")

    refitted = viewgraph.Model(copy)
    assert refitted.manifest["angles"]["from"] == "anchors"
    assert not list_student_names(refitted) and PoseModel.from_model(refitted).student is None
