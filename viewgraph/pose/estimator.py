"""A per-collection generative model of patch embeddings given the azimuth, combined with the prior.

An embedding is modelled as four harmonics of the azimuth plus Gaussian noise, so scoring an image takes two small
matrix products.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from viewgraph.core.angles import (
    BIN_CENTRES_RADIANS,
    compute_probabilities,
    compute_von_mises_logits,
    decode_azimuth,
    sum_probability_near,
)
from viewgraph.core.stored_names import tensor_field
from viewgraph.core.vectors import PCA, SKETCH_DIMENSION_COUNT, append_bias, decode_float16, fit_ridge

# (72, 9): a constant, then the cosines and sines of four harmonics
HARMONIC_BASIS = np.hstack(
    [np.cos(np.outer(BIN_CENTRES_RADIANS, range(5))), np.sin(np.outer(BIN_CENTRES_RADIANS, range(1, 5)))]
)
MIN_DIMENSION_COUNT = 4
MAX_DIMENSION_COUNT = 80
IMAGES_PER_DIMENSION = 5
PCA_SAMPLE_SIZE = 2000
ANCHOR_CONCENTRATION = 20  # a standard deviation of about 13°, the precision of a label such as front-left
WARM_START_ITERATION_COUNT = 3  # from the prior or from a previous estimator
COLD_START_ITERATION_COUNT = 20  # from anchors alone


@dataclass(frozen=True)
class PoseFeatures:
    log_prior: np.ndarray  # (n, 72) log probabilities
    patch_embeddings: np.ndarray  # (n, d), zero for an image that the student answered
    mirrored_rows: np.ndarray  # (m,) the rows whose mirror image was embedded too
    mirrored_patch_embeddings: np.ndarray  # (m, d)

    @classmethod
    def from_dataframe(cls, rows: pd.DataFrame) -> PoseFeatures:
        """Decode `rows` of the features table."""
        embeddings = np.zeros((len(rows), SKETCH_DIMENSION_COUNT), np.float32)
        is_embedded = rows["look"].notna().to_numpy()
        if is_embedded.any():
            embeddings[is_embedded] = decode_float16(rows["look"][is_embedded])
        mirrored_rows = np.flatnonzero(rows["mirrored_look"].notna())
        if len(mirrored_rows):
            mirrored_embeddings = decode_float16(rows["mirrored_look"].iloc[mirrored_rows])
        else:
            mirrored_embeddings = embeddings[:0]
        return cls(decode_float16(rows["prior"]).astype(float), embeddings, mirrored_rows, mirrored_embeddings)

    @property
    def row_count(self) -> int:
        return len(self.patch_embeddings)

    @property
    def is_embedded(self) -> np.ndarray:
        return self.patch_embeddings.any(1)

    def take_first_rows(self, row_count: int) -> PoseFeatures:
        return self.select_rows(np.arange(self.row_count) < row_count)

    def select_rows(self, is_selected: np.ndarray) -> PoseFeatures:
        is_kept = is_selected[self.mirrored_rows]
        return PoseFeatures(
            self.log_prior[is_selected],
            self.patch_embeddings[is_selected],
            (is_selected.cumsum() - 1)[self.mirrored_rows[is_kept]],
            self.mirrored_patch_embeddings[is_kept],
        )


@dataclass(frozen=True)
class SymmetryTransform:
    """One of the four transforms of all azimuths that leave a model self-consistent. Each is its own inverse."""

    is_mirrored: bool = False  # left and right are exchanged
    is_swapped: bool = False  # rotated by 180°, so that front and rear are exchanged

    def __call__(self, azimuths: np.ndarray) -> np.ndarray:
        reflected = -azimuths if self.is_mirrored else azimuths
        return (reflected + 180 * self.is_swapped) % 360

    def compose(self, other: SymmetryTransform) -> SymmetryTransform:
        return SymmetryTransform(self.is_mirrored != other.is_mirrored, self.is_swapped != other.is_swapped)


@dataclass(frozen=True)
class AzimuthEstimator:
    FILE_NAME: ClassVar[str] = "compass.safetensors"

    weights: np.ndarray = tensor_field("weights")  # (d, 72) from a patch embedding to each bin's log likelihood
    bias: np.ndarray = tensor_field("bias")  # (72,)
    uses_prior: np.ndarray = tensor_field("uses_prior")  # () false for an estimator fitted to anchors alone
    symmetry_flags: np.ndarray = tensor_field("frame")  # (2,) the fields of `symmetry`
    max_confidence: np.ndarray = tensor_field("ceiling")  # () the factor applied to every confidence

    @classmethod
    def from_prior(cls) -> AzimuthEstimator:
        """Return the estimator for no collection, whose posterior is the prior."""
        weights = np.zeros((SKETCH_DIMENSION_COUNT, len(BIN_CENTRES_RADIANS)))
        return cls(weights, weights[0], np.array(True), np.array([False, False]), np.array(1.0))

    @property
    def symmetry(self) -> SymmetryTransform:
        """The transform that `predict` applies to its azimuths."""
        return SymmetryTransform(*self.symmetry_flags.tolist())

    def predict_probabilities(self, features: PoseFeatures) -> np.ndarray:
        """Return the (n, 72) posterior over the azimuth bins, before `symmetry` is applied."""
        log_likelihood = _average_with_mirrored(
            features.patch_embeddings @ self.weights + self.bias,
            features.mirrored_patch_embeddings @ self.weights + self.bias,
            features.mirrored_rows,
        )
        return compute_probabilities(
            features.is_embedded[:, None] * log_likelihood + self.uses_prior * features.log_prior
        )

    def predict(self, features: PoseFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return (n,) azimuths in degrees and (n,) confidences."""
        azimuths, confidences = decode_azimuth(self.predict_probabilities(features))
        if self.uses_prior:
            # The likelihood was fitted to the prior's output, so it may lower the prior's confidence but not raise it.
            prior_confidences = sum_probability_near(compute_probabilities(features.log_prior), azimuths)
            confidences = np.minimum(confidences, prior_confidences) ** 2
        return self.symmetry(azimuths).round(1) % 360, (confidences * self.max_confidence).round(4)

    def replace_postprocessing(self, symmetry: SymmetryTransform, max_confidence: float = 1.0) -> AzimuthEstimator:
        symmetry_flags = np.array([symmetry.is_mirrored, symmetry.is_swapped])
        return replace(self, symmetry_flags=symmetry_flags, max_confidence=np.array(max_confidence))


def fit_azimuth_estimator(
    features: PoseFeatures,
    anchor_rows: np.ndarray,
    anchor_azimuths: np.ndarray,
    uses_prior: bool = True,
    previous: AzimuthEstimator | None = None,
) -> AzimuthEstimator:
    """Fit an estimator by expectation-maximization.

    It is initialized from the prior if `uses_prior`, else from a `previous` estimator if there is one, else from the
    (a,) `anchor_azimuths`, in degrees, of the (a,) `anchor_rows` of `features`. Rows with no embedding are ignored.
    """
    is_embedded = features.is_embedded
    anchor_rows = (is_embedded.cumsum() - 1)[anchor_rows]
    features = features.select_rows(is_embedded)
    row_count = features.row_count
    embeddings = np.vstack([features.patch_embeddings, features.mirrored_patch_embeddings])
    pca = _fit_pca(embeddings, row_count)
    points = pca(embeddings)
    anchor_logits = np.zeros_like(features.log_prior)
    anchor_logits[anchor_rows] = compute_von_mises_logits(anchor_azimuths, ANCHOR_CONCENTRATION)

    prior_logits = np.zeros_like(features.log_prior)
    likelihood_scale = 1.0
    iteration_count = WARM_START_ITERATION_COUNT
    if uses_prior:
        initial_logits = features.log_prior
        prior_logits = features.log_prior.copy()
        prior_logits[anchor_rows] = 0
        likelihood_scale = min(1, 0.2 + row_count / 2000)  # the likelihood overfits a small collection
    elif previous:
        initial_logits = np.log(previous.predict_probabilities(features) + 1e-30)
    else:
        initial_logits = _propagate_anchors(features, points, anchor_rows, anchor_azimuths)
        iteration_count = COLD_START_ITERATION_COUNT

    posterior = compute_probabilities(np.where(anchor_logits.any(1, keepdims=True), anchor_logits, initial_logits))
    for _ in range(iteration_count):
        mirrored_posterior = posterior[features.mirrored_rows, ::-1]
        weights, bias = _fit_harmonics(points, np.vstack([posterior, mirrored_posterior]))
        point_logits = likelihood_scale * (points @ weights + bias)
        logits = _average_with_mirrored(point_logits[:row_count], point_logits[row_count:], features.mirrored_rows)
        posterior = compute_probabilities(logits + prior_logits + anchor_logits)

    embedding_weights = likelihood_scale * pca.axes @ weights
    return AzimuthEstimator(
        weights=embedding_weights,
        bias=likelihood_scale * bias - pca.mean @ embedding_weights,
        uses_prior=np.array(uses_prior),
        symmetry_flags=np.array([False, False]),
        max_confidence=np.array(1.0),
    )


def _fit_pca(embeddings: np.ndarray, image_count: int) -> PCA:
    """Fit a PCA to evenly spaced rows of `embeddings`, with as many dimensions as `image_count` supports."""
    sample_rows = np.linspace(0, len(embeddings) - 1, min(len(embeddings), PCA_SAMPLE_SIZE)).astype(int)
    dimension_count = max(MIN_DIMENSION_COUNT, min(MAX_DIMENSION_COUNT, image_count // IMAGES_PER_DIMENSION))
    return PCA.fit(embeddings[sample_rows], dimension_count)


def _average_with_mirrored(logits: np.ndarray, mirrored_logits: np.ndarray, mirrored_rows: np.ndarray) -> np.ndarray:
    """Average the `mirrored_rows` of (n, 72) `logits`, in place, with the reversed (m, 72) `mirrored_logits`."""
    logits[mirrored_rows] = (logits[mirrored_rows] + mirrored_logits[:, ::-1]) / 2
    return logits


def _fit_harmonics(points: np.ndarray, posterior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (k, 72) weights and (72,) bias of each bin's log likelihood, for (n, k) `points`: the M-step."""
    moments = HARMONIC_BASIS.T @ posterior.T @ points
    gram_matrix = HARMONIC_BASIS.T * posterior.sum(0) @ HARMONIC_BASIS
    coefficients = np.linalg.solve(gram_matrix + 0.1 * np.eye(len(moments)), moments)
    noise_covariance = (points.T @ points - moments.T @ coefficients) / len(points)
    bin_means = HARMONIC_BASIS @ coefficients
    weights = np.linalg.solve(noise_covariance + 1e-6 * np.eye(len(noise_covariance)), bin_means.T)
    return weights, -0.5 * (bin_means * weights.T).sum(1)


def _propagate_anchors(
    features: PoseFeatures, points: np.ndarray, anchor_rows: np.ndarray, anchor_azimuths: np.ndarray
) -> np.ndarray:
    """Return (n, 72) logits by ridge regression from the anchors and their mirror images.

    `points` is (n + m, k): the projected embeddings, then the mirrored ones. An anchor's mirrored point is predicted
    by a linear map that is fitted to those m pairs.
    """
    scaled = points / np.maximum(points.std(0), 1e-9) ** 0.5
    scaled = append_bias(scaled / np.sqrt((scaled**2).sum(1).mean() + 1e-12))
    originals, mirrored = np.split(scaled, [features.row_count])
    paired = originals[features.mirrored_rows]
    mirror_map = fit_ridge(np.vstack([paired, mirrored]), np.vstack([mirrored, paired]), 0.1)

    anchor_points = np.vstack([scaled[anchor_rows], scaled[anchor_rows] @ mirror_map])
    anchor_directions = np.exp(1j * np.radians(np.r_[anchor_azimuths, -anchor_azimuths]))
    directions = originals @ fit_ridge(anchor_points, anchor_directions, 0.1)
    return compute_von_mises_logits(np.degrees(np.angle(directions)), 10 * np.abs(directions)[:, None])
