"""Encoders of an image's SIFT features into one vector: bag of words, spatial pyramid, Video Google and ScSPM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import faiss
import numpy as np

from viewgraph.core.stored_names import tensor_field
from viewgraph.core.vectors import l2_normalize
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.paper import sparse_coding
from viewgraph.instances.reconstruction import ImageSize
from viewgraph.instances.sift import SiftFeatures, dequantize_descriptors, quantize_descriptors
from viewgraph.instances.views import KEYPOINTS_PER_VIEW, KeypointTable
from viewgraph.search.descriptors import DescriptorIndex

BAG_WORD_COUNT = 400
VIDEO_GOOGLE_WORD_COUNT = 10_000
ATOM_COUNT = 1024
MAX_SAMPLE_COUNT = 200_000  # descriptors that train a vocabulary
MIN_SAMPLES_PER_WORD = 20
STOP_WORD_FRACTION = 0.05  # the most frequent words get a weight of 0
PYRAMID_GRID_SIZES = (1, 2, 4)  # cells per side at each pyramid level
PYRAMID_CELL_WEIGHTS = np.repeat([0.25, 0.25, 0.5], np.square(PYRAMID_GRID_SIZES))
PYRAMID_CELL_COUNT = len(PYRAMID_CELL_WEIGHTS)


@dataclass(frozen=True)
class Vocabulary(DescriptorIndex):
    """Visual words: k-means centroids of the gallery's descriptors, with their search index."""

    FILE_NAME: ClassVar[str] = "vocabulary.safetensors"

    centroids: np.ndarray = tensor_field("centres")  # (words, 128) uint8

    def assign_words(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the (n,) index of the nearest word to each of the (n, 128) `descriptors`."""
        _, neighbors = self.search(descriptors, 1)
        return neighbors[:, 0]


@dataclass(frozen=True)
class VideoGoogleIndex:
    """The word weights of Video Google, and the word and position of each enrolled keypoint."""

    FILE_NAME: ClassVar[str] = "wordweights.safetensors"

    weights: np.ndarray = tensor_field("weights")  # (words,): inverse document frequency; 0 for a stop word
    words: np.ndarray = tensor_field("words")  # (views, KEYPOINTS_PER_VIEW), padded with -1
    coordinates: np.ndarray = tensor_field("places")  # (views, KEYPOINTS_PER_VIEW, 2), in pixels


@dataclass(frozen=True)
class SparseDictionary:
    FILE_NAME: ClassVar[str] = "dictionary.safetensors"

    atoms: np.ndarray = tensor_field("atoms")  # (atoms, 128) unit vectors


def load_vocabulary(gallery: Gallery, max_word_count: int) -> Vocabulary:
    """Return the gallery's vocabulary of up to `max_word_count` words, training it on first use."""
    return gallery.load_or_build_model(
        Vocabulary, f"{max_word_count} words", lambda: _train_vocabulary(gallery, max_word_count)
    )


def iterate_view_features(gallery: Gallery) -> Iterator[SiftFeatures]:
    """Yield the baseline features, selected without a foreground mask, of every enrolled view."""
    for table, metadata in zip(gallery.iterate_object_arrays(KeypointTable), gallery.objects, strict=True):
        for features in table.split_by_view(metadata["views"]):
            yield features[:KEYPOINTS_PER_VIEW]


def compute_idf_weights(bags: list[np.ndarray], word_count: int) -> np.ndarray:
    """Return (word_count,) inverse document frequencies, with 0 for stop words. `bags` has each view's word indices."""
    document_frequencies = np.bincount(np.concatenate([np.unique(bag) for bag in bags]), minlength=word_count)
    weights = np.log((len(bags) + 1) / np.maximum(document_frequencies, 1))
    term_frequencies = np.bincount(np.concatenate(bags), minlength=word_count)
    stop_words = np.argsort(-term_frequencies, kind="stable")[: int(STOP_WORD_FRACTION * word_count)]
    weights[stop_words] = 0
    return weights


def compute_sqrt_histogram(words: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the L2-normalized square root of the weighted histogram of `words`.

    The inner product of two results is the Bhattacharyya coefficient of their histograms.
    """
    return l2_normalize(np.sqrt(np.bincount(words, minlength=len(weights)) * weights))


class ImageEncoder:
    """Base class of the encoders. The constructor loads or builds the encoder's model of `gallery`."""

    STORED_NAME: ClassVar[str]  # the directory that holds a gallery's encoded views

    def __init__(self, gallery: Gallery) -> None: ...

    def encode_features(self, features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
        """Return the (d,) vector of an image with these `features`."""
        raise NotImplementedError

    def compute_similarities(self, vector: np.ndarray, view_vectors: np.ndarray) -> np.ndarray:
        """Return the (views,) similarities of the (d,) `vector` to the (views, d) `view_vectors`."""
        return view_vectors @ vector


class BagOfWords(ImageEncoder):
    """An L2-normalized histogram of visual words."""

    STORED_NAME = "BagOfWords"

    def __init__(self, gallery: Gallery) -> None:
        self.vocabulary = load_vocabulary(gallery, BAG_WORD_COUNT)

    def encode_features(self, features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
        words = self.vocabulary.assign_words(features.descriptors)
        return l2_normalize(np.bincount(words, minlength=len(self.vocabulary.centroids)))


class SpatialPyramid(BagOfWords):
    """A word histogram for each pyramid cell, compared by histogram intersection."""

    STORED_NAME = "SpatialPyramid"

    def encode_features(self, features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
        cells = _assign_pyramid_cells(features, image_size)
        words = self.vocabulary.assign_words(features.descriptors)
        counts = np.zeros((PYRAMID_CELL_COUNT, len(self.vocabulary.centroids)))
        np.add.at(counts, (cells, words), 1)
        return (counts * PYRAMID_CELL_WEIGHTS[:, None]).ravel() / max(len(features), 1)

    def compute_similarities(self, vector: np.ndarray, view_vectors: np.ndarray) -> np.ndarray:
        return np.minimum(view_vectors, vector).sum(1)


class VideoGoogle(ImageEncoder):
    """A tf-idf histogram over a large vocabulary, compared by the Bhattacharyya coefficient."""

    STORED_NAME = "VideoGoogle"

    def __init__(self, gallery: Gallery) -> None:
        self.vocabulary = load_vocabulary(gallery, VIDEO_GOOGLE_WORD_COUNT)
        self.word_index = gallery.load_or_build_model(
            VideoGoogleIndex, "word weights", lambda: self._build_index(gallery)
        )

    def encode_features(self, features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
        return compute_sqrt_histogram(self.vocabulary.assign_words(features.descriptors), self.word_index.weights)

    def _build_index(self, gallery: Gallery) -> VideoGoogleIndex:
        words = np.full((len(gallery.view_object_ids), KEYPOINTS_PER_VIEW), -1, np.int16)
        coordinates = np.zeros((*words.shape, 2), np.float16)
        for view_id, features in enumerate(iterate_view_features(gallery)):
            words[view_id, : len(features)] = self.vocabulary.assign_words(features.descriptors)
            coordinates[view_id, : len(features)] = features.keypoints[:, :2]
        weights = compute_idf_weights([bag[bag >= 0] for bag in words], len(self.vocabulary.centroids))
        return VideoGoogleIndex(weights, words, coordinates)


class SparsePyramid(ImageEncoder):
    """ScSPM: the sparse codes of the descriptors, max-pooled in each pyramid cell."""

    STORED_NAME = "SparsePyramid"

    def __init__(self, gallery: Gallery) -> None:
        dictionary = gallery.load_or_build_model(SparseDictionary, "sparse codes", lambda: _train_dictionary(gallery))
        self.atoms = dictionary.atoms

    def encode_features(self, features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
        codes = sparse_coding.compute_sparse_codes(dequantize_descriptors(features.descriptors), self.atoms).tocoo()
        pooled = np.zeros(PYRAMID_CELL_COUNT * len(self.atoms), np.float32)
        for cells in _assign_pyramid_cells(features, image_size):
            np.maximum.at(pooled, cells[codes.row] * len(self.atoms) + codes.col, abs(codes.data))
        return l2_normalize(pooled)


def _assign_pyramid_cells(features: SiftFeatures, image_size: ImageSize) -> np.ndarray:
    """Return the (levels, n) cell index of each keypoint at each level. Indices run through all levels."""
    grid_sizes = np.array(PYRAMID_GRID_SIZES)[:, None]
    width, height = image_size
    columns = (features.keypoints[:, 0] / width * grid_sizes).astype(int).clip(0, grid_sizes - 1)
    rows = (features.keypoints[:, 1] / height * grid_sizes).astype(int).clip(0, grid_sizes - 1)
    level_offsets = np.cumsum(grid_sizes**2, 0) - grid_sizes**2
    return level_offsets + rows * grid_sizes + columns


def _train_vocabulary(gallery: Gallery, max_word_count: int) -> Vocabulary:
    vectors = _sample_descriptors(gallery)
    word_count = max(1, min(max_word_count, len(vectors) // MIN_SAMPLES_PER_WORD))
    kmeans = faiss.Kmeans(vectors.shape[1], word_count, niter=6, min_points_per_centroid=1, max_points_per_centroid=100)
    kmeans.train(vectors)
    centroids = quantize_descriptors(kmeans.centroids)
    return Vocabulary(Vocabulary.build_index_bytes(centroids), centroids)


def _train_dictionary(gallery: Gallery) -> SparseDictionary:
    initial_atoms = dequantize_descriptors(load_vocabulary(gallery, ATOM_COUNT).centroids)
    return SparseDictionary(sparse_coding.learn_dictionary(_sample_descriptors(gallery)[::4], initial_atoms))


def _sample_descriptors(gallery: Gallery) -> np.ndarray:
    """Return up to MAX_SAMPLE_COUNT of the gallery's baseline descriptors, shuffled, as (n, 128) unit vectors."""
    descriptor_count = sum(metadata["descriptors"] for metadata in gallery.objects)
    stride = max(1, descriptor_count // (2 * MAX_SAMPLE_COUNT))
    tables = gallery.iterate_object_arrays(KeypointTable)
    descriptors = np.concatenate([table.descriptors[table.is_baseline][::stride] for table in tables])
    return dequantize_descriptors(np.random.default_rng(0).permutation(descriptors)[:MAX_SAMPLE_COUNT])
