"""The number of nodes, and the density ranks that they are sampled from (the paper's section 3.2)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from viewgraph.core.errors import UserError
from viewgraph.core.settings import NodeSettings
from viewgraph.images.notes import format_counts

MIN_IMAGE_COUNT = 25
MATCH_COUNT = 20  # nearest neighbours whose similarities are summed for an image's density and a warp's realism
# From an image count to a node count. Other image counts are interpolated on logarithmic scales.
NODE_COUNTS = {MIN_IMAGE_COUNT: 24, 50: 45, 3_000: 300, 100_000: 1_000, 10_000_000: 5_000}


@dataclass(frozen=True)
class NodeSelection:
    skip_count: int  # the densest images, which are skipped as likely near-duplicates
    pool_size: int  # the next densest images, from which the nodes are sampled
    node_count: int

    def get_key_parts(self) -> tuple[int, int, int]:
        return self.skip_count, self.pool_size, self.node_count


def check_image_count(image_count: int, excluded_counts: Mapping[str, int] | None = None) -> None:
    """Raise UserError if `image_count` is too small for a graph. The message lists `excluded_counts`."""
    if image_count < MIN_IMAGE_COUNT:
        details = f"\nExcluded: {format_counts(excluded_counts)}." if excluded_counts else ""
        raise UserError(
            f"A view graph needs at least {MIN_IMAGE_COUNT} usable photos, and the input has {image_count}.{details}"
        )


def plan_node_selection(image_count: int, settings: NodeSettings) -> NodeSelection:
    check_image_count(image_count)
    node_count = settings.count or _interpolate_node_count(image_count)
    skip_count = image_count // 100
    pool_size = min(max(9 * node_count, 9 * image_count // 100), image_count - skip_count)
    return NodeSelection(skip_count, pool_size, min(node_count, pool_size))


def _interpolate_node_count(image_count: int) -> int:
    log_image_counts = np.log(list(NODE_COUNTS))
    log_node_counts = np.log(list(NODE_COUNTS.values()))
    return round(np.exp(np.interp(np.log(image_count), log_image_counts, log_node_counts)))
