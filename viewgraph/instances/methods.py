"""The registry of recognition methods, each composed of its parts."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from viewgraph.core.errors import UserError, find_nearest_name
from viewgraph.instances.auto.method import AutoMethod
from viewgraph.instances.descriptor_databases import (
    load_3d_point_database,
    load_baseline_database,
    load_observation_database,
    load_tracked_database,
    load_trajectory_database,
)
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.paper.encoders import BagOfWords, SparsePyramid, SpatialPyramid, VideoGoogle
from viewgraph.instances.paper.geometry import verify_epnp, verify_homography, verify_similarity_3d
from viewgraph.instances.paper.image_methods import (
    ImageRetrievalMethod,
    PrincipalAnglesMethod,
    SpatialConsistencyMethod,
)
from viewgraph.instances.paper.keypoint_methods import KeypointPipeline
from viewgraph.instances.paper.matchers import (
    load_object_indexes,
    load_trajectory_sets,
    match_local_nbnn,
    match_nbnn,
    match_principal_angles,
    match_ratio_test,
)
from viewgraph.instances.paper.queries import (
    build_hybrid_query,
    build_keypoint_query,
    build_point_cloud_query,
    build_stable_keypoint_query,
    build_trajectory_query,
)
from viewgraph.instances.paper.set_of_sets import SetOfSetsMethod
from viewgraph.instances.results import StreamProcessor


class RecognitionMethod(Protocol):
    """A method with all the gallery data that it needs, so that it can be broadcast."""

    @property
    def score_reducer(self) -> np.ufunc:
        """The binary function that combines an object's scores across a clip's keyframes or segments."""

    def create_processor(self) -> StreamProcessor:
        """Return the state for a new clip."""


METHODS: dict[str, Callable[[Gallery], RecognitionMethod]] = {
    "sift": KeypointPipeline(build_keypoint_query, load_baseline_database, match_ratio_test),
    "sift-ransac": KeypointPipeline(build_keypoint_query, load_baseline_database, match_ratio_test, verify_homography),
    "bow": partial(ImageRetrievalMethod, BagOfWords),
    "spm": partial(ImageRetrievalMethod, SpatialPyramid),
    "video-google": partial(SpatialConsistencyMethod, VideoGoogle),
    "scspm": partial(ImageRetrievalMethod, SparsePyramid),
    "nbnn": KeypointPipeline(
        build_keypoint_query, load_baseline_database, match_nbnn, load_matcher_data=load_object_indexes
    ),
    "nbnn-ransac": KeypointPipeline(
        build_keypoint_query, load_baseline_database, match_nbnn, verify_homography, load_object_indexes
    ),
    "local-nbnn": KeypointPipeline(build_keypoint_query, load_baseline_database, match_local_nbnn),
    "local-nbnn-ransac": KeypointPipeline(
        build_keypoint_query, load_baseline_database, match_local_nbnn, verify_homography
    ),
    "scspm-kpa": partial(PrincipalAnglesMethod, SparsePyramid),
    "video-google-kpa": partial(PrincipalAnglesMethod, VideoGoogle),
    "tm": KeypointPipeline(build_trajectory_query, load_trajectory_database, match_local_nbnn),
    "filtering": KeypointPipeline(build_stable_keypoint_query, load_tracked_database, match_local_nbnn),
    "tm-kpa": KeypointPipeline(
        build_trajectory_query, load_trajectory_database, match_principal_angles, load_matcher_data=load_trajectory_sets
    ),
    "set-of-sets": SetOfSetsMethod,
    "2d-3d": KeypointPipeline(build_keypoint_query, load_observation_database, match_local_nbnn, verify_epnp),
    "3d-3d": KeypointPipeline(build_point_cloud_query, load_3d_point_database, match_local_nbnn, verify_similarity_3d),
    "hybrid": KeypointPipeline(build_hybrid_query, load_3d_point_database, match_local_nbnn, verify_epnp),
    "auto": AutoMethod.from_gallery,
}


def resolve_method_name(name: str) -> str:
    """Return the key of `METHODS` that `name` means, ignoring case, outer whitespace and `_` for `-`."""
    normalized_name = name.strip().lower().replace("_", "-")
    if normalized_name not in METHODS:
        nearest_name = find_nearest_name(normalized_name, METHODS)
        raise UserError(
            f"Unknown method {name!r}. The nearest known one is {nearest_name!r}.\nAll methods: {', '.join(METHODS)}."
        )
    return normalized_name
