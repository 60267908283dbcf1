"""The methods that compare one vector per image: frame to view, or set of frames to set of views."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from viewgraph.core.stored_names import tensor_field
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.paper.encoders import ImageEncoder, VideoGoogle, iterate_view_features
from viewgraph.instances.paper.principal_angles import compute_basis, compute_cosines
from viewgraph.instances.paper.segments import Segment, SegmentMethod
from viewgraph.instances.paper.voting import vote_per_frame, vote_per_segment
from viewgraph.instances.results import ObjectMatches
from viewgraph.instances.sift import SiftFeatures

RERANKED_VIEW_COUNT = 10
SPATIAL_NEIGHBOR_COUNT = 15  # the nearest matches that can support a match
QUERY_SUBSPACE_RANK = 5
GALLERY_SUBSPACE_RANK = 30
PRINCIPAL_ANGLE_COUNT = 3


@dataclass(frozen=True)
class EncodedViews:
    FILE_NAME: ClassVar[str] = "vectors.safetensors"

    vectors: np.ndarray = tensor_field("views")  # (views, d) float32


def load_encoded_views(gallery: Gallery, encoder: ImageEncoder) -> np.ndarray:
    """Return the (views, d) vectors of all enrolled views, encoding them on first use."""

    def encode_views() -> EncodedViews:
        views = zip(iterate_view_features(gallery), gallery.reference_images.sizes.tolist(), strict=True)
        vectors = [encoder.encode_features(features, size).astype(np.float32) for features, size in views]
        return EncodedViews(np.stack(vectors))

    return gallery.load_or_build_model(EncodedViews, encoder.STORED_NAME, encode_views).vectors


class ImageRetrievalMethod(SegmentMethod):
    """Each keyframe votes for the object of its most similar enrolled view."""

    def __init__(self, encoder_class: type[ImageEncoder], gallery: Gallery) -> None:
        self.encoder = encoder_class(gallery)
        self.view_vectors = load_encoded_views(gallery, self.encoder)
        self.view_object_ids = gallery.view_object_ids

    def score_segment(self, segment: Segment) -> ObjectMatches:
        return vote_per_frame(segment, self._compute_view_similarities(segment), self.view_object_ids)

    def _compute_view_similarities(self, segment: Segment) -> np.ndarray:
        """Return (keyframes, views) similarities."""
        frame_vectors = self._encode_keyframes(segment)
        return np.stack([self.encoder.compute_similarities(vector, self.view_vectors) for vector in frame_vectors])

    def _encode_keyframes(self, segment: Segment) -> np.ndarray:
        """Return (keyframes, d) vectors, which `segment` caches for other methods with the same encoder class."""
        size = segment.frames[0].size
        vectors = (self.encoder.encode_features(features, size).astype(np.float32) for features in segment.features)
        return segment.get_or_compute(type(self.encoder), lambda: np.stack(list(vectors)))


class SpatialConsistencyMethod(ImageRetrievalMethod):
    """Video Google: the most similar views are reranked by the spatial consistency of their matching words."""

    encoder: VideoGoogle

    def _compute_view_similarities(self, segment: Segment) -> np.ndarray:
        similarities = super()._compute_view_similarities(segment)
        for features, frame_similarities in zip(segment.features, similarities, strict=True):
            one_hot_words = self._encode_one_hot(self.encoder.vocabulary.assign_words(features.descriptors))
            for view_id in np.argsort(-frame_similarities, kind="stable")[:RERANKED_VIEW_COUNT]:
                frame_similarities[view_id] += self._count_shared_neighbors(features, one_hot_words, view_id)
        return similarities

    def _encode_one_hot(self, words: np.ndarray) -> sparse.csr_array:
        """Return an (n, vocabulary size) matrix of the (n,) `words`, with empty rows for padding and stop words."""
        weights = self.encoder.word_index.weights
        rows = np.flatnonzero((words >= 0) & (weights[words] > 0))
        return sparse.csr_array((np.ones(len(rows)), (rows, words[rows])), (len(words), len(weights)))

    def _count_shared_neighbors(self, features: SiftFeatures, one_hot_words: sparse.csr_array, view_id: int) -> int:
        """Return, summed over word matches, how many other matches are their neighbors in both frame and view."""
        word_index = self.encoder.word_index
        frame_rows, view_rows = (one_hot_words @ self._encode_one_hot(word_index.words[view_id]).T).nonzero()
        neighbor_count = min(SPATIAL_NEIGHBOR_COUNT, len(frame_rows) // 2)
        if neighbor_count < 1:
            return 0
        frame_points = features.keypoints[frame_rows, :2]
        view_points = word_index.coordinates[view_id, view_rows]
        # Each match is also its own neighbor.
        _, frame_neighbors = KDTree(frame_points).query(frame_points, neighbor_count + 1)
        _, view_neighbors = KDTree(view_points).query(view_points, neighbor_count + 1)
        shared_counts = (frame_neighbors[:, :, None] == view_neighbors[:, None]).sum((1, 2))
        return int((shared_counts.clip(1) - 1).sum())


class PrincipalAnglesMethod(ImageRetrievalMethod):
    """Compares the set of a segment's keyframes with the set of each object's views, by kernel principal angles."""

    def __init__(self, encoder_class: type[ImageEncoder], gallery: Gallery) -> None:
        super().__init__(encoder_class, gallery)
        self.view_offsets = gallery.view_offsets
        self.bases = [compute_basis(vectors, GALLERY_SUBSPACE_RANK) for vectors in self._split_views_by_object()]

    def score_segment(self, segment: Segment) -> ObjectMatches:
        frame_vectors = self._encode_keyframes(segment)
        if not frame_vectors.any():
            return {}
        query_basis = compute_basis(frame_vectors, QUERY_SUBSPACE_RANK)
        object_scores = []
        for vectors, basis in zip(self._split_views_by_object(), self.bases, strict=True):
            cosines = compute_cosines(frame_vectors, query_basis, vectors, basis)
            object_scores.append(np.mean(cosines[:PRINCIPAL_ANGLE_COUNT] ** 2))
        view_similarities = (frame_vectors @ self.view_vectors.T).max(0)
        return vote_per_segment(segment, np.array(object_scores), view_similarities, self.view_object_ids)

    def _split_views_by_object(self) -> list[np.ndarray]:
        return np.split(self.view_vectors, self.view_offsets[1:-1])
