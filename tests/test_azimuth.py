"""Azimuth estimation, its consistency checks, anchors and spins, on synthetic collections with known azimuths."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from viewgraph.core.angles import compute_von_mises_logits, decode_azimuth, subtract_angles
from viewgraph.core.vectors import l2_normalize
from viewgraph.pose.consistency import PreviousFit, ValidationData, fit_and_validate
from viewgraph.pose.estimator import PoseFeatures, SymmetryTransform
from viewgraph.pose.spin import TARGET_AZIMUTHS, find_spins

IMAGE_COUNT = 400
AZIMUTHS = np.random.default_rng(0).uniform(0, 360, IMAGE_COUNT)
NOISY_AZIMUTHS = AZIMUTHS + np.random.default_rng(2).normal(0, 8, IMAGE_COUNT)
ONE_SIDED_AZIMUTHS = AZIMUTHS / 9
WRONG_TRANSFORMS = [
    SymmetryTransform(is_mirrored=True),
    SymmetryTransform(is_swapped=True),
    SymmetryTransform(is_mirrored=True, is_swapped=True),
]


def make_collection(true_azimuths, prior_azimuths, prior_concentration=20, anchor_count=0, has_text_signal=True):
    """Return features and validation data that follow `true_azimuths`, but whose prior peaks at `prior_azimuths`."""
    rng = np.random.default_rng(1)
    basis = rng.normal(size=(4, 40))

    def make_embeddings(azimuths):
        phases = np.radians(azimuths)[:, None] * [1, 2]
        return np.hstack([np.cos(phases), np.sin(phases)]) @ basis + rng.normal(size=(IMAGE_COUNT, 40))

    rows = np.arange(IMAGE_COUNT)
    features = PoseFeatures(
        log_prior=log_softmax(compute_von_mises_logits(prior_azimuths, prior_concentration), axis=1),
        patch_embeddings=make_embeddings(true_azimuths),
        mirrored_rows=rows,
        mirrored_patch_embeddings=make_embeddings(-true_azimuths),
    )
    sorted_rows = np.argsort(true_azimuths)
    validation = ValidationData(
        calibration_rows=rows,
        front_rear_logits=has_text_signal * np.cos(np.radians(true_azimuths)) + rng.normal(0, 0.5, IMAGE_COUNT),
        left_turns=np.column_stack([sorted_rows, np.roll(sorted_rows, -20)]),
        anchor_rows=rows[:anchor_count],
        anchor_azimuths=true_azimuths[:anchor_count],
    )
    return features, validation


def add_anchors(validation, rows, azimuths):
    return replace(validation, anchor_rows=np.array(rows), anchor_azimuths=np.array(azimuths))


def fit_and_predict(features, validation, previous=None):
    """Return the azimuths, the confidences and the metadata."""
    estimator, metadata = fit_and_validate(features, validation, previous)
    azimuths, confidences = estimator.predict(features)
    return azimuths, confidences, metadata


def compute_errors(azimuths, expected):
    return np.abs(subtract_angles(azimuths, expected))


def evaluate_fit(true_azimuths, prior_azimuths, **options):
    """Return the absolute errors, the confidences and the doubts, joined, for a collection of `make_collection`."""
    azimuths, confidences, metadata = fit_and_predict(*make_collection(true_azimuths, prior_azimuths, **options))
    return compute_errors(azimuths, true_azimuths), confidences, " ".join(metadata["doubts"])


@pytest.fixture(scope="module")
def noisy_collection():
    return make_collection(AZIMUTHS, NOISY_AZIMUTHS)


@pytest.fixture(scope="module")
def unanchored_fit(noisy_collection):
    """The estimator and the metadata of `noisy_collection`."""
    return fit_and_validate(*noisy_collection)


@given(st.floats(0, 360, exclude_max=True), st.floats(5, 100))
def test_decode_azimuth_returns_peak_and_negates_it_for_reversed_bins(azimuth, concentration):
    probabilities = softmax(compute_von_mises_logits(np.array([azimuth]), concentration), axis=1)
    assert compute_errors(decode_azimuth(probabilities)[0], azimuth) < 3
    assert compute_errors(decode_azimuth(probabilities[:, ::-1])[0], -azimuth) < 3


def test_decode_azimuth_returns_larger_of_two_modes_and_its_probability():
    probabilities = np.array([0.7, 0.3]) @ softmax(compute_von_mises_logits(np.array([10, 190]), 50), axis=1)
    [azimuth], [confidence] = decode_azimuth(probabilities[None])
    assert azimuth == pytest.approx(10, abs=1)
    assert confidence == pytest.approx(0.7, abs=0.01)


def test_estimator_reduces_error_of_noisy_prior():
    noise = np.random.default_rng(2).normal(0, 15, IMAGE_COUNT)
    errors, confidences, doubts = evaluate_fit(AZIMUTHS, AZIMUTHS + noise)
    assert np.median(errors) < 0.8 * np.median(np.abs(noise))
    assert np.median(confidences) > 0.85
    assert not doubts


def test_front_rear_logits_correct_swapped_prior():
    errors, _, doubts = evaluate_fit(AZIMUTHS, AZIMUTHS + 180)
    assert errors.max() < 30
    assert not doubts


@pytest.mark.parametrize(
    ("true_azimuths", "prior_azimuths", "options", "expected_doubt"),
    [
        (AZIMUTHS, -AZIMUTHS, {}, "which side is left"),
        (AZIMUTHS, AZIMUTHS, {"has_text_signal": False}, "which end is the front"),
        (AZIMUTHS, AZIMUTHS, {"prior_concentration": 0.5}, "no clear front"),
        (ONE_SIDED_AZIMUTHS, ONE_SIDED_AZIMUTHS, {}, "one side only"),
    ],
)
def test_failed_check_reports_doubt_and_caps_confidence(true_azimuths, prior_azimuths, options, expected_doubt):
    _, confidences, doubts = evaluate_fit(true_azimuths, prior_azimuths, **options)
    assert expected_doubt in doubts
    assert confidences.max() <= 0.5


@pytest.mark.parametrize("transform", WRONG_TRANSFORMS)
def test_five_anchors_correct_symmetry_and_restore_confidence(transform):
    errors, confidences, doubts = evaluate_fit(AZIMUTHS, transform(AZIMUTHS), anchor_count=5, has_text_signal=False)
    assert errors.max() < 30
    assert np.median(confidences) > 0.85
    assert not doubts


@pytest.mark.integration
@given(rows=st.lists(st.integers(0, IMAGE_COUNT - 1), min_size=1, max_size=3, unique=True), data=st.data())
def test_up_to_three_wrong_anchors_do_not_change_model_without_doubts(noisy_collection, unanchored_fit, rows, data):
    features, validation = noisy_collection
    estimator, _ = unanchored_fit
    expected_azimuths, expected_confidences = estimator.predict(features)
    transformed_labels = st.sampled_from([transform(AZIMUTHS[rows]).tolist() for transform in WRONG_TRANSFORMS])
    arbitrary_labels = st.lists(st.floats(0, 359), min_size=len(rows), max_size=len(rows))
    labels = data.draw(transformed_labels | arbitrary_labels)

    azimuths, confidences, metadata = fit_and_predict(features, add_anchors(validation, rows, labels))

    assert (azimuths == expected_azimuths).all()
    assert (confidences == expected_confidences).all()
    assert not metadata["doubts"]
    is_disagreeing = compute_errors(expected_azimuths[rows], labels) > 45
    assert metadata["disagreeing_anchors"] == np.compress(is_disagreeing, rows).tolist()


@pytest.mark.integration
@given(transform=st.sampled_from(WRONG_TRANSFORMS), is_refit=st.booleans(), seed=st.integers(0, 10_000))
def test_eight_true_anchors_correct_model_without_doubts(noisy_collection, unanchored_fit, transform, is_refit, seed):
    """The model passes every consistency check, so only the anchors show that it is wrong."""
    features, validation = noisy_collection
    previous = PreviousFit(*unanchored_fit, IMAGE_COUNT, has_new_anchors=True) if is_refit else None
    true_azimuths = transform(AZIMUTHS)
    rows = np.random.default_rng(seed).choice(IMAGE_COUNT, 8, replace=False)

    azimuths, _, metadata = fit_and_predict(features, add_anchors(validation, rows, true_azimuths[rows]), previous)

    assert compute_errors(azimuths, true_azimuths).max() < 30
    assert not metadata["doubts"]


@pytest.mark.parametrize("transform", WRONG_TRANSFORMS)
def test_three_anchors_correct_model_with_doubts(transform):
    features, validation = make_collection(AZIMUTHS, transform(AZIMUTHS), has_text_signal=False)
    rows = [np.abs(AZIMUTHS - azimuth).argmin() for azimuth in (10, 60, 200)]
    azimuths, _, metadata = fit_and_predict(features, add_anchors(validation, rows, AZIMUTHS[rows]))
    assert compute_errors(azimuths, AZIMUTHS).max() < 30
    assert not metadata["doubts"]


@pytest.mark.parametrize("error_count", [3, 8, 20])
def test_anchors_on_mispredicted_images_do_not_change_model(error_count):
    features, validation = make_collection(AZIMUTHS, AZIMUTHS)
    rows = np.arange(error_count)
    # Give these images a bimodal prior that favours the opposite side, and the embeddings of that side.
    log_prior = features.log_prior[rows]
    features.log_prior[rows] = np.logaddexp(log_prior - 1, np.roll(log_prior, 36, axis=1)) - np.log(1 + 1 / np.e)
    opposite_features, _ = make_collection(AZIMUTHS + 180, AZIMUTHS)
    features.patch_embeddings[rows] = opposite_features.patch_embeddings[rows]
    features.mirrored_patch_embeddings[rows] = opposite_features.mirrored_patch_embeddings[rows]
    unanchored_azimuths, _, _ = fit_and_predict(features, validation)
    assert (compute_errors(unanchored_azimuths, AZIMUTHS)[rows] > 150).all()

    azimuths, _, _ = fit_and_predict(features, add_anchors(validation, rows, AZIMUTHS[rows]))

    assert (azimuths == unanchored_azimuths).all()


def test_many_inconsistent_anchors_do_not_replace_model_without_doubts(noisy_collection, unanchored_fit):
    features, validation = noisy_collection
    estimator, _ = unanchored_fit
    rows = np.arange(16)
    labels = (AZIMUTHS[rows] + np.tile([60, -90, 180, 120], 4)) % 360
    azimuths, _, metadata = fit_and_predict(features, add_anchors(validation, rows, labels))
    assert (azimuths == estimator.predict(features)[0]).all()
    assert len(metadata["disagreeing_anchors"]) >= 12


def test_refit_raises_doubt_for_new_evidence_but_not_for_deleted_calibration_images():
    features, validation = make_collection(AZIMUTHS, AZIMUTHS)
    previous = PreviousFit(*fit_and_validate(features, validation), IMAGE_COUNT)
    assert not previous.metadata["doubts"]

    reduced_validation = replace(
        validation, calibration_rows=validation.calibration_rows[:3], front_rear_logits=validation.front_rear_logits[:3]
    )
    _, metadata = fit_and_validate(features, reduced_validation, previous)
    assert not metadata["doubts"]

    _, metadata = fit_and_validate(*make_collection(ONE_SIDED_AZIMUTHS, ONE_SIDED_AZIMUTHS), previous)
    assert "one side only" in metadata["doubts"][0]


def test_sixteen_anchors_replace_random_prior():
    random_azimuths = np.random.default_rng(3).uniform(0, 360, IMAGE_COUNT)
    errors, _, doubts = evaluate_fit(AZIMUTHS, random_azimuths, anchor_count=16)
    assert np.mean(errors < 30) > 0.95
    assert not doubts


def test_spins_are_disjoint_full_rotations_of_one_appearance():
    image_count = 1200
    appearance_classes = np.arange(image_count) % 3
    azimuths = np.random.default_rng(0).uniform(0, 360, image_count)
    spins = find_spins(azimuths, np.ones(image_count), l2_normalize(np.eye(3)[appearance_classes]))
    assert len(spins) >= 3
    assert len({row for spin in spins for row in spin}) == len(spins) * len(TARGET_AZIMUTHS)
    for spin in spins[:3]:
        assert compute_errors(azimuths[spin], TARGET_AZIMUTHS).max() <= 8
        assert len(set(appearance_classes[spin])) == 1


def test_no_spin_is_found_when_azimuth_range_is_missing():
    assert find_spins(AZIMUTHS * 0.7, np.ones(IMAGE_COUNT), np.ones((IMAGE_COUNT, 1))) == []
