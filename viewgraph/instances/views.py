"""The views that a gallery stores for one object: frame selection, masks, keypoints and tracks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import cv2
import numpy as np

from viewgraph.backbones.loading import BackboneLoader, run_stretched
from viewgraph.backbones.registry import DINOV2
from viewgraph.core.errors import TransientIOError
from viewgraph.core.stored_names import tensor_field
from viewgraph.core.tensors import to_numpy
from viewgraph.core.vectors import l2_normalize
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import UnreadableImageError, encode_jpeg
from viewgraph.instances.foreground import compute_foreground_masks, is_inside_mask
from viewgraph.instances.frames import Frame, TransientReadError, read_frames
from viewgraph.instances.motion import measure_motion_and_sharpness, select_view_indices
from viewgraph.instances.sift import SiftFeatures, extract_sift_features, normalize_local_contrast
from viewgraph.instances.tracks import KeypointTracker, filter_stable_tracks

KEYPOINTS_PER_VIEW = 1500  # the strongest of the whole view are kept, and as many of the foreground
PAIRS_PER_VIEW = 14  # the most similar views that each view is matched with
JPEG_QUALITY = 90
SelectedFrames = dict[str, dict[int, Frame]]  # by file path, then by frame index


@dataclass(frozen=True)
class ReferenceImages:
    """The JPEG image and the foreground mask of each enrolled view."""

    FILE_NAME: ClassVar[str] = "album.safetensors"

    sizes: np.ndarray = tensor_field("sizes")  # (views, 2): width and height in pixels
    masks: np.ndarray = tensor_field("masks")  # (views, 64, 64) bool
    jpeg_bytes: np.ndarray = tensor_field("jpegs")  # uint8: all JPEG files, concatenated
    jpeg_lengths: np.ndarray = tensor_field("lengths")  # (views,), in bytes

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray], masks: np.ndarray) -> ReferenceImages:
        jpegs = [encode_jpeg(image, JPEG_QUALITY) for image in images]
        return cls(
            sizes=np.array([(image.shape[1], image.shape[0]) for image in images]),
            masks=masks,
            jpeg_bytes=np.frombuffer(b"".join(jpegs), np.uint8),
            jpeg_lengths=np.array([len(jpeg) for jpeg in jpegs]),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def decode_image(self, view_id: int, grayscale: bool = False) -> np.ndarray:
        """Return view `view_id` as (height, width, 3) RGB, or as (height, width) if `grayscale`."""
        offset = self.jpeg_lengths[:view_id].sum()
        mode = cv2.IMREAD_GRAYSCALE if grayscale else cv2.IMREAD_COLOR_RGB
        return cv2.imdecode(self.jpeg_bytes[offset : offset + self.jpeg_lengths[view_id]], mode)


@dataclass(frozen=True)
class KeypointTable:
    """One row per keypoint of an object's views, sorted by view and then by decreasing strength."""

    FILE_NAME: ClassVar[str] = "described.safetensors"

    keypoints: np.ndarray = tensor_field("points")  # (n, 4), as in `SiftFeatures`
    descriptors: np.ndarray = tensor_field("descriptors")  # (n, 128) uint8
    view_ids: np.ndarray = tensor_field("views")  # (n,), from 0 in each object
    is_foreground: np.ndarray = tensor_field("on_object")  # (n,)
    track_ids: np.ndarray = tensor_field("tracks")  # (n,), or -1; only baseline keypoints are tracked

    @property
    def features(self) -> SiftFeatures:
        return SiftFeatures(self.keypoints, self.descriptors)

    @property
    def is_baseline(self) -> np.ndarray:
        """The (n,) mask of each view's strongest keypoints: those that would be kept with no foreground mask."""
        ranks = np.arange(len(self.view_ids)) - np.searchsorted(self.view_ids, self.view_ids)
        return ranks < KEYPOINTS_PER_VIEW

    def split_by_view(self, view_count: int) -> list[SiftFeatures]:
        return [self.features[self.view_ids == view_id] for view_id in range(view_count)]


def select_frames(paths: Sequence[str], max_count: int) -> tuple[SelectedFrames, dict[str, str]]:
    """Return at most `max_count` frames of the files at `paths`, and the error of each incompletely read file.

    After a transient error no frames are returned, since a result without that file would be stored as complete.
    """
    candidates = []  # (path, frame index)
    measurements = []
    errors = {}
    for path in paths:
        try:
            for frame_index, measurement in enumerate(measure_motion_and_sharpness(read_frames(path))):
                candidates.append((path, frame_index))
                measurements.append(measurement)
        except TransientReadError as error:
            return {}, {path: str(error)}
        except UnreadableImageError as error:
            errors[path] = str(error)
    if not candidates:
        return {}, errors

    motion, sharpness = np.reshape(measurements, (-1, 2)).T
    indices_by_path: dict[str, set[int]] = {}
    for row in select_view_indices(motion, sharpness, max_count):
        path, frame_index = candidates[row]
        indices_by_path.setdefault(path, set()).add(frame_index)
    selected_frames = {path: _read_selected_frames(path, indices) for path, indices in indices_by_path.items()}
    return selected_frames, errors


def _read_selected_frames(path: str, frame_indices: set[int]) -> dict[int, Frame]:
    return {index: frame for index, frame in _reread_frames(path, max(frame_indices)) if index in frame_indices}


def _reread_frames(path: str, last_index: int) -> Iterator[tuple[int, Frame]]:
    """Yield (index, frame) up to `last_index`, for a file that `select_frames` has already read."""
    try:
        yield from enumerate(islice(read_frames(path), last_index + 1))
    except TransientReadError as error:
        raise TransientIOError(f"{path}: {error}") from None
    except UnreadableImageError:  # the first pass reported the damage
        return


def extract_views(
    selected_frames: SelectedFrames, load_backbone: BackboneLoader
) -> tuple[ReferenceImages, KeypointTable, list[tuple[int, int]]]:
    """Return the images and keypoints of `selected_frames`, and the pairs of views to match in the reconstruction."""
    images = [frame.image for frames in selected_frames.values() for frame in frames.values()]
    tokens = to_numpy(run_stretched(load_backbone, DINOV2, ImageBatch.from_images(images)))  # class, then patches
    reference_images = ReferenceImages.from_images(images, compute_foreground_masks(tokens[:, 1:]))
    table = extract_keypoint_table(images, reference_images.masks)
    table.track_ids[table.is_baseline] = _compute_track_ids(selected_frames, table.split_by_view(len(images)))
    return reference_images, table, _select_view_pairs(l2_normalize(tokens[:, 0]))


def extract_keypoint_table(images: Sequence[np.ndarray], masks: np.ndarray) -> KeypointTable:
    """Return the keypoints of the RGB `images`, whose foreground `masks` are (views, 64, 64). All track ids are -1."""
    features, is_foreground = zip(*map(_extract_strongest_features, images, masks, strict=True), strict=True)
    view_ids = np.repeat(np.arange(len(features), dtype=np.int32), [len(view) for view in features])
    return KeypointTable(
        keypoints=np.vstack([view.keypoints for view in features]),
        descriptors=np.vstack([view.descriptors for view in features]),
        view_ids=view_ids,
        is_foreground=np.concatenate(is_foreground),
        track_ids=np.full_like(view_ids, -1),
    )


def _extract_strongest_features(image: np.ndarray, mask: np.ndarray) -> tuple[SiftFeatures, np.ndarray]:
    """Return the strongest features of `image` and of its foreground, and whether each is inside `mask`."""
    features = extract_sift_features(normalize_local_contrast(image))
    is_foreground = is_inside_mask(mask, features.keypoints, (image.shape[1], image.shape[0]))
    is_baseline = np.arange(len(features)) < KEYPOINTS_PER_VIEW
    is_selected = is_baseline | (is_foreground & (np.cumsum(is_foreground) <= KEYPOINTS_PER_VIEW))
    return features[is_selected], is_foreground[is_selected]


def _compute_track_ids(selected_frames: SelectedFrames, view_features: list[SiftFeatures]) -> np.ndarray:
    """Return the track id, or -1, of each baseline keypoint of `view_features`.

    Tracks are computed at enrollment, because the videos may no longer exist when a method first needs them.
    """
    baseline_features = (features[:KEYPOINTS_PER_VIEW] for features in view_features)
    track_ids = []
    is_single_frame = []
    next_track_id = 0
    for path, frames in selected_frames.items():
        tracker = KeypointTracker(next_track_id)
        features_by_frame = {frame_index: next(baseline_features) for frame_index in frames}
        all_frames = _reread_frames(path, max(frames)) if len(frames) > 1 else frames.items()
        for frame_track_ids in tracker.track_frames(all_frames, features_by_frame):
            track_ids.append(frame_track_ids)
            is_single_frame.append(np.full(len(frame_track_ids), len(frames) == 1))
        next_track_id = tracker.next_track_id
    return filter_stable_tracks(np.concatenate(track_ids), np.concatenate(is_single_frame))


def _select_view_pairs(embeddings: np.ndarray) -> list[tuple[int, int]]:
    """Pair each view with its nearest neighbors in the (views, d) unit `embeddings`, and with the next two views."""
    view_count = len(embeddings)
    neighbors = np.argsort(-embeddings @ embeddings.T, 1)[:, : PAIRS_PER_VIEW + 1].tolist()
    pairs = set()
    for view_id in range(view_count):
        for other_id in [*neighbors[view_id], (view_id + 1) % view_count, (view_id + 2) % view_count]:
            if other_id != view_id:
                pairs.add((min(view_id, other_id), max(view_id, other_id)))
    return sorted(pairs)
