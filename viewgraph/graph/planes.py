"""Find the plane or corner whose warps are most similar to real images (the paper's equations 2 to 4)."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import batched, product

import numpy as np

from viewgraph.core.settings import PlaneSettings
from viewgraph.core.vectors import l2_normalize
from viewgraph.images.homography import PlaneHypothesis, Turn, compute_homographies
from viewgraph.search.index import VectorIndex

STEP_DEGREES = 12
MAX_SLANT_DEGREES = 4 * STEP_DEGREES  # a much steeper face is no longer visible after a turn
GRID_DEGREES = range(-MAX_SLANT_DEGREES, MAX_SLANT_DEGREES + 1, STEP_DEGREES)
CORNER_FOLD_DEGREES = 2 * STEP_DEGREES
MAX_HYPOTHESES_PER_CALL = 128
FOLDS_BY_SHAPE = {"plane": [0], "corner": [CORNER_FOLD_DEGREES], "both": [0, CORNER_FOLD_DEGREES]}


@dataclass(frozen=True)
class ScoredHypothesis:
    """Each array has a row for each of the t turns of `get_turns`."""

    hypothesis: PlaneHypothesis
    realism: float
    warp_descriptors: np.ndarray  # (t, d)
    match_ids: np.ndarray  # (t, k) ids of the real images nearest to each warp
    match_descriptors: np.ndarray  # (t, d) the normalized mean of those images' descriptors


def list_hypotheses(fold_degrees: int) -> list[PlaneHypothesis]:
    return [
        PlaneHypothesis(yaw, pitch, fold_degrees)
        for yaw, pitch in product(GRID_DEGREES, GRID_DEGREES)
        if abs(yaw) + fold_degrees <= MAX_SLANT_DEGREES
    ]


def get_turns(settings: PlaneSettings) -> dict[str, Turn]:
    """Return the turns by name: left and right, then up and down if `settings.tilt` is not 0."""
    turns = {"left": Turn(settings.turn), "right": Turn(-settings.turn)}
    if settings.tilt:
        turns |= {"up": Turn(0, settings.tilt), "down": Turn(0, -settings.tilt)}
    return turns


# Yields the hypotheses to score next, and is sent the greatest realism among them.
type HypothesisSearch = Generator[list[PlaneHypothesis], float]
# From the (n,) indices of images and (n, 2, 3, 3) warps of them to (n, d) descriptors.
type WarpEmbedder = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PlaneScorer:
    """Scores hypotheses about some images.

    Realism sums each warp's similarities to its `match_count` nearest neighbours in `index`, other than its own image.
    """

    embed_warps: WarpEmbedder
    image_ids: np.ndarray
    aspect_ratios: np.ndarray
    index: VectorIndex
    match_count: int
    turns: list[Turn]

    def score_hypotheses(self, requests: Sequence[tuple[int, PlaneHypothesis]]) -> list[ScoredHypothesis]:
        """Score each (image index, hypothesis) of `requests`, with one call of `embed_warps`."""
        image_indices = np.repeat([image_index for image_index, _ in requests], len(self.turns))
        warps = [
            compute_homographies(hypothesis, turn, self.aspect_ratios[image_index])
            for (image_index, hypothesis), turn in product(requests, self.turns)
        ]
        descriptors = self.embed_warps(image_indices, np.array(warps))
        similarities, positions = self.index.search(descriptors, self.match_count, self.image_ids[image_indices])
        match_descriptors = l2_normalize(self.index.reconstruct_vectors(positions).mean(1))
        rows_by_request = np.arange(len(descriptors)).reshape(len(requests), -1)
        return [
            ScoredHypothesis(
                hypothesis,
                realism=float(similarities[rows].sum(dtype=np.float64)),
                warp_descriptors=descriptors[rows],
                match_ids=self.index.ids[positions[rows]],
                match_descriptors=match_descriptors[rows],
            )
            for (_, hypothesis), rows in zip(requests, rows_by_request, strict=True)
        ]


def find_best_hypotheses(scorer: PlaneScorer, settings: PlaneSettings) -> list[tuple[ScoredHypothesis, int]]:
    """Return each image's hypothesis with the greatest realism, and the number of its hypotheses that were scored.

    The images' searches advance in lockstep, so each step scores the warps of all of them together.
    """
    searches = [_search_hypotheses(settings) for _ in scorer.image_ids]
    results: list[list[ScoredHypothesis]] = [[] for _ in searches]
    pending = dict(enumerate(map(next, searches)))
    while pending:
        requests = [(index, hypothesis) for index, hypotheses in pending.items() for hypothesis in hypotheses]
        for batch in batched(requests, MAX_HYPOTHESES_PER_CALL):
            for (index, _), result in zip(batch, scorer.score_hypotheses(batch), strict=True):
                results[index].append(result)
        for index, hypotheses in list(pending.items()):
            try:
                pending[index] = searches[index].send(max(item.realism for item in results[index][-len(hypotheses) :]))
            except StopIteration:
                del pending[index]
    return [(max(scored, key=lambda result: result.realism), len(scored)) for scored in results]


def _search_hypotheses(settings: PlaneSettings) -> HypothesisSearch:
    # Left and right turns carry almost no information about pitch.
    axes = ["yaw", "pitch"] if settings.tilt else ["yaw"]
    for fold_degrees in FOLDS_BY_SHAPE[settings.shape]:
        if settings.search == "exhaustive":
            yield list_hypotheses(fold_degrees)
        else:
            yield from hill_climb(fold_degrees, axes)


def hill_climb(fold_degrees: int, axes: list[str]) -> HypothesisSearch:
    """Start at the frontal hypothesis, and step along each of `axes` for as long as realism increases.

    No hypothesis is scored twice.
    """
    valid_hypotheses = list_hypotheses(fold_degrees)
    best = PlaneHypothesis(0, 0, fold_degrees)
    best_realism = yield [best]
    for axis in axes:
        start = best
        for step in (STEP_DEGREES, -STEP_DEGREES):
            while (candidate := _offset_hypothesis(best, axis, step)) in valid_hypotheses:
                realism = yield [candidate]
                if realism <= best_realism:
                    break
                best = candidate
                best_realism = realism
            if best != start:
                break


def _offset_hypothesis(hypothesis: PlaneHypothesis, axis: str, offset_degrees: int) -> PlaneHypothesis:
    return hypothesis._replace(**{axis: getattr(hypothesis, axis) + offset_degrees})
