"""The method `auto`: in a few keyframes per second, SIFT matches give hypotheses that are verified photometrically."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import cv2
import numpy as np

from viewgraph.instances.auto.hypotheses import AffineHypothesis, generate_hypotheses
from viewgraph.instances.auto.verification import PhotometricVerification, compute_chroma_distance, verify_hypothesis
from viewgraph.instances.descriptor_databases import DescriptorDatabase, load_foreground_database
from viewgraph.instances.frames import Frame
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.motion import KeyframeSelector
from viewgraph.instances.results import Correspondences, ObjectMatch, ObjectMatches
from viewgraph.instances.sift import SiftFeatures, extract_sift_features, normalize_local_contrast
from viewgraph.instances.views import ReferenceImages

ACCEPTANCE_THRESHOLD = 3.0  # twice the highest chance score: see `benchmarks.threshold`
# From this score on, an object's other views are not verified, unless a second object passes the threshold.
CONFIDENT_SCORE = 3 * ACCEPTANCE_THRESHOLD
CHANCE_SUPPORT = 0.7
LOW_SUPPORT_RANK_LIMIT = 4  # a hypothesis with less than CHANCE_SUPPORT is verified only if it is among this many best
MAX_HYPOTHESIS_COUNT = 24
# The keypoint limit and the image scale of each pass.
COARSE_PASS = (1000, 0.5)
FINE_PASS = (2500, 0.75)
MAX_OVERLAP_FRACTION = 0.5  # of the weaker match's cells, inside the convex hull of the stronger match's
COLOR_TOLERANCE = 10  # the CIELAB distance that divides a score by e


@dataclass(frozen=True)
class VerifiedView:
    view_id: int
    verification: PhotometricVerification

    @property
    def score(self) -> float:
        return self.verification.score


@dataclass(frozen=True)
class AutoMethod:
    database: DescriptorDatabase
    reference_images: ReferenceImages
    view_object_ids: np.ndarray  # (views,)
    score_reducer = np.maximum  # a chance match in the background persists for the whole clip, and must not accumulate

    @classmethod
    def from_gallery(cls, gallery: Gallery) -> AutoMethod:
        return cls(load_foreground_database(gallery), gallery.reference_images, gallery.view_object_ids)

    def create_processor(self) -> KeyframeProcessor:
        return KeyframeProcessor(self)

    def match_frame(
        self,
        frame: Frame,
        normalized_image: np.ndarray,
        features: SiftFeatures,
        low_support_rank_limit: int = LOW_SUPPORT_RANK_LIMIT,
        excluded_object_id: int | None = None,
    ) -> ObjectMatches:
        """Return the best match of each object in `frame`, given its contrast-normalized image and its `features`."""
        hypotheses = islice(generate_hypotheses(self.database, features, excluded_object_id), MAX_HYPOTHESIS_COUNT)
        best_views = self._verify_hypotheses(normalized_image, hypotheses, low_support_rank_limit)
        candidates = {object_id: view for object_id, view in best_views.items() if view.score >= ACCEPTANCE_THRESHOLD}
        accepted_ids = self._suppress_overlapping_objects(frame, candidates)
        matches = {}
        for object_id, view in best_views.items():
            verification = view.verification
            matches[object_id] = ObjectMatch(
                score=view.score,
                start=frame.time,
                end=frame.time,
                correspondences=Correspondences(
                    frame, view.view_id, verification.frame_points, verification.view_points
                ),
                is_accepted=object_id in accepted_ids,
            )
        return matches

    def _verify_hypotheses(
        self, normalized_image: np.ndarray, hypotheses: Iterable[AffineHypothesis], low_support_rank_limit: int
    ) -> dict[int, VerifiedView]:
        """Return the view with the highest positive score, by object id. `hypotheses` are in decreasing support."""
        best_views: dict[int, VerifiedView] = {}
        for rank, hypothesis in enumerate(hypotheses):
            if rank >= low_support_rank_limit and hypothesis.support < CHANCE_SUPPORT:
                break
            view_id = hypothesis.view_id
            object_id = int(self.view_object_ids[view_id])
            best_score = best_views[object_id].score if object_id in best_views else 0
            candidate_count = sum(view.score >= ACCEPTANCE_THRESHOLD for view in best_views.values())
            if best_score < CONFIDENT_SCORE or candidate_count > 1:
                view_image = normalize_local_contrast(self.reference_images.decode_image(view_id, grayscale=True))
                mask = self.reference_images.masks[view_id]
                verification = verify_hypothesis(normalized_image, view_image, mask, hypothesis.affine)
                if verification.score > best_score:
                    best_views[object_id] = VerifiedView(view_id, verification)
        return best_views

    def _suppress_overlapping_objects(self, frame: Frame, candidates: dict[int, VerifiedView]) -> list[int]:
        """Return the object ids of `candidates` that remain after non-maximum suppression.

        Color depends on the lighting, so it only ranks objects that have already passed the threshold.
        """
        if len(candidates) < 2:
            return list(candidates)
        scores = {object_id: self._compute_color_weighted_score(frame, view) for object_id, view in candidates.items()}
        accepted_ids: list[int] = []
        for object_id in sorted(scores, key=lambda object_id: -scores[object_id]):
            if not any(_is_overlapping(candidates[object_id], candidates[other_id]) for other_id in accepted_ids):
                accepted_ids.append(object_id)
        return accepted_ids

    def _compute_color_weighted_score(self, frame: Frame, view: VerifiedView) -> float:
        view_image = self.reference_images.decode_image(view.view_id)
        chroma_distance = compute_chroma_distance(frame.image, view_image, view.verification)
        return view.score * np.exp(-chroma_distance / COLOR_TOLERANCE)


def _is_overlapping(weaker: VerifiedView, stronger: VerifiedView) -> bool:
    hull = cv2.convexHull(stronger.verification.frame_points.astype(np.float32))
    is_inside = [cv2.pointPolygonTest(hull, point, False) >= 0 for point in weaker.verification.frame_points.tolist()]
    return bool(np.mean(is_inside) > MAX_OVERLAP_FRACTION)


@dataclass
class KeyframeProcessor:
    """Matches each keyframe of one clip: at half resolution first, and in a finer pass if that accepts no object."""

    method: AutoMethod
    keyframe_selector: KeyframeSelector = field(default_factory=KeyframeSelector)
    is_coarse_pass_enabled: bool = True  # false after a keyframe with no accepted object, when it would probably fail

    def process_frame(self, frame: Frame) -> ObjectMatches | None:
        if not self.keyframe_selector.accept_frame(frame):
            return None
        normalized_image = normalize_local_contrast(frame.image)
        matches: ObjectMatches = {}
        if self.is_coarse_pass_enabled:
            features = extract_sift_features(normalized_image, *COARSE_PASS)
            matches = self.method.match_frame(frame, normalized_image, features, low_support_rank_limit=0)
        if not _has_accepted_match(matches):
            features = extract_sift_features(normalized_image, *FINE_PASS)
            matches = self.method.match_frame(frame, normalized_image, features)
        self.is_coarse_pass_enabled = _has_accepted_match(matches)
        return matches

    def finish(self) -> None:
        return None


def _has_accepted_match(matches: ObjectMatches) -> bool:
    return any(match.is_accepted for match in matches.values())
