"""Matchers: each finds database neighbors for a query's descriptors, and the weight of each match's vote."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from viewgraph.instances.descriptor_databases import DescriptorDatabase
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.paper.principal_angles import TrajectorySets
from viewgraph.instances.paper.queries import Query
from viewgraph.instances.sift import DESCRIPTOR_NORM
from viewgraph.instances.views import KeypointTable
from viewgraph.search.descriptors import DescriptorIndex

NEIGHBOR_COUNT = 10
LOWE_RATIO = 0.8


@dataclass(frozen=True)
class Matches:
    """The k matches of each of a query's m descriptors."""

    database_rows: np.ndarray  # (m, k)
    weights: np.ndarray  # (m, k); 0 means no match


def match_ratio_test(database: DescriptorDatabase, query: Query, _: None) -> Matches:
    """Match by Lowe's ratio test against the nearest neighbor from another object.

    Neighbors from other views of the same object are not counted as competitors.
    """
    squared_distances, rows = database.search(query.descriptors, NEIGHBOR_COUNT + 1)
    is_competitor = database.object_ids[rows] != database.object_ids[rows[:, :1]]
    is_competitor[:, -1] = True
    competitor_distances = np.take_along_axis(squared_distances, is_competitor.argmax(1)[:, None], 1)
    return Matches(rows, (squared_distances < LOWE_RATIO**2 * competitor_distances).astype(np.float32))


def match_nbnn(database: DescriptorDatabase, query: Query, object_indexes: list[DescriptorIndex]) -> Matches:
    """Match each descriptor to its nearest neighbor in every object (naive Bayes nearest neighbor).

    A weight is the second smallest squared distance minus the match's own. That offset changes no ranking.
    """
    object_ids = np.unique(database.object_ids)
    results = [object_indexes[object_id].search(query.descriptors, 1) for object_id in object_ids]
    squared_distances = np.hstack([distances for distances, _ in results])
    rows = np.hstack([object_rows for _, object_rows in results]) + np.searchsorted(database.object_ids, object_ids)
    offsets = np.sort(squared_distances, 1)[:, 1:2] if len(object_ids) > 1 else DESCRIPTOR_NORM**2
    return Matches(rows, (offsets - squared_distances) / DESCRIPTOR_NORM**2)


def match_local_nbnn(database: DescriptorDatabase, query: Query, _: None) -> Matches:
    """Match each descriptor to its NEIGHBOR_COUNT nearest neighbors, weighted by their margin over the next one."""
    squared_distances, rows = database.search(query.descriptors, NEIGHBOR_COUNT + 1)
    return Matches(rows, (squared_distances[:, -1:] - squared_distances) / DESCRIPTOR_NORM**2)


def match_principal_angles(database: DescriptorDatabase, query: Query, enrolled_sets: TrajectorySets) -> Matches:
    """Match as local NBNN does, but weight the neighbors by the principal angles between whole trajectories."""
    _, rows = database.search(query.descriptors, NEIGHBOR_COUNT + 1)
    query_sets = TrajectorySets.from_descriptors(query.observed_descriptors, query.descriptor_ids)
    distances = query_sets.compute_distances(enrolled_sets, rows)
    return Matches(rows, distances.max(1, keepdims=True) - distances)


def load_object_indexes(gallery: Gallery) -> list[DescriptorIndex]:
    """Return an index of each object's baseline descriptors, building it on first use."""
    return [
        gallery.load_or_build_object_model(DescriptorIndex, object_id, partial(_build_object_index, gallery, object_id))
        for object_id in range(len(gallery.names))
    ]


def load_trajectory_sets(gallery: Gallery) -> TrajectorySets:
    """Return the enrolled trajectories in the row order of `load_trajectory_database`, building them on first use."""
    return gallery.load_or_build_model(TrajectorySets, "trajectory sets", partial(_build_trajectory_sets, gallery))


def _build_object_index(gallery: Gallery, object_id: int) -> DescriptorIndex:
    table = gallery.load_object_arrays(KeypointTable, object_id)
    return DescriptorIndex.from_descriptors(table.descriptors[table.is_baseline])


def _build_trajectory_sets(gallery: Gallery) -> TrajectorySets:
    descriptors = []
    track_ids = []
    track_count = 0
    for table in gallery.iterate_object_arrays(KeypointTable):
        is_tracked = table.track_ids >= 0
        descriptors.append(table.descriptors[is_tracked])
        track_ids.append(table.track_ids[is_tracked] + track_count)
        track_count += table.track_ids.max(initial=-1) + 1
    return TrajectorySets.from_descriptors(np.concatenate(descriptors), np.concatenate(track_ids))
