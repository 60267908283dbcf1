"""Paths of consecutive left turns. The paths of one method are node-disjoint, so no pair is counted twice."""

from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter

import numpy as np
import pandas as pd

MAX_GREEDY_PATH_LENGTH = 20

type Adjacency = defaultdict[int, list[int]]


def list_left_turns(edges: pd.DataFrame, flag_column: str = "sure") -> list[tuple[int, int]]:
    """Return the `edges` whose `flag_column` is true as (start, end) of a left turn, by descending affinity."""
    edges = edges[edges[flag_column]].sort_values(["affinity", "src", "dst"], ascending=[False, True, True])
    is_left = edges.turn == "left"
    starts = np.where(is_left, edges.src, edges.dst)
    ends = np.where(is_left, edges.dst, edges.src)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def find_greedy_paths(
    edges: pd.DataFrame, min_length: int, max_length: int = MAX_GREEDY_PATH_LENGTH
) -> list[list[int]]:
    """Return paths of `min_length` to `max_length` nodes, each grown from a seed along the strongest sure `edges`."""
    turns = list_left_turns(edges)
    successors = _build_adjacency(turns)
    predecessors = _build_adjacency((end, start) for start, end in turns)
    paths: list[list[int]] = []
    used_nodes: set[int] = set()
    for seed in dict.fromkeys(node for turn in turns for node in turn):
        if seed in used_nodes:
            continue
        path = _grow_path(seed, successors, predecessors, used_nodes, max_length)
        if len(path) >= min_length:
            paths.append(path)
            used_nodes.update(path)
    return paths


def find_tree_paths(tree_edges: pd.DataFrame, min_length: int) -> list[list[int]]:
    """Return the tree's longest path of left turns, then the longest of what remains, down to `min_length` nodes."""
    turns = list_left_turns(tree_edges)
    paths: list[list[int]] = []
    while new_paths := _find_longest_paths(_build_adjacency(turns), min_length):
        paths += new_paths
        used_nodes = {node for path in new_paths for node in path}
        turns = [turn for turn in turns if used_nodes.isdisjoint(turn)]
    return paths


def _build_adjacency(directed_edges: Iterable[tuple[int, int]]) -> Adjacency:
    adjacency: Adjacency = defaultdict(list)
    for start, end in directed_edges:
        adjacency[start].append(end)
    return adjacency


def _grow_path(
    seed: int, successors: Adjacency, predecessors: Adjacency, used_nodes: set[int], max_length: int
) -> list[int]:
    """Extend a path from `seed` at both ends alternately, each time by the first neighbour that is still unused."""
    forward_nodes = [seed]
    backward_nodes = [seed]
    path_nodes = {seed}
    previous_length = 0
    while previous_length < len(path_nodes):
        previous_length = len(path_nodes)
        for branch, adjacency in ((forward_nodes, successors), (backward_nodes, predecessors)):
            candidates = (node for node in adjacency[branch[-1]] if node not in used_nodes and node not in path_nodes)
            neighbor = next(candidates, None)
            if neighbor is not None and len(path_nodes) < max_length:
                branch.append(neighbor)
                path_nodes.add(neighbor)
    return backward_nodes[:0:-1] + forward_nodes


def _find_longest_paths(successors: Adjacency, min_length: int) -> list[list[int]]:
    """Return each node's longest path in the acyclic graph `successors`, longest first, unless it meets an earlier one.

    A path that is omitted for that reason is found by a later call, after the earlier path's nodes are removed.
    """
    lengths: dict[int, int] = {}
    for node in TopologicalSorter(successors).static_order():
        lengths[node] = 1 + max((lengths[end] for end in successors[node]), default=0)
    paths: list[list[int]] = []
    used_nodes: set[int] = set()
    for start in sorted(lengths, key=lambda node: (-lengths[node], node)):
        if lengths[start] < min_length:
            break
        path = [start]
        while successors[path[-1]] and path[-1] not in used_nodes:
            path.append(max(successors[path[-1]], key=lengths.__getitem__))
        if path[-1] not in used_nodes:
            paths.append(path)
            used_nodes.update(path)
    return paths
