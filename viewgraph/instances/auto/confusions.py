"""Leave-one-out matching: which other objects an object's views would be recognized as, if it were not enrolled."""

from collections.abc import Iterator

import numpy as np

from viewgraph.instances.auto.method import AutoMethod
from viewgraph.instances.frames import Frame
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.results import ObjectMatches
from viewgraph.instances.sift import normalize_local_contrast
from viewgraph.instances.views import KeypointTable

TESTED_VIEW_COUNT = 3


def find_confusable_objects(gallery: Gallery, method: AutoMethod, object_id: int) -> list[str]:
    """Return the sorted names of the other objects that `method` accepts for views of `object_id`."""
    names: set[str] = set()
    for matches in match_leave_one_out(gallery, method, object_id, TESTED_VIEW_COUNT):
        names.update(gallery.names[other_id] for other_id, match in matches.items() if match.is_accepted)
    return sorted(names)


def match_leave_one_out(
    gallery: Gallery, method: AutoMethod, object_id: int, view_count: int
) -> Iterator[ObjectMatches]:
    """Yield the matches of `view_count` evenly spaced views of `object_id` against the other objects.

    Only foreground keypoints are matched, since the objects in the background may be enrolled too.
    """
    table = gallery.load_object_arrays(KeypointTable, object_id)
    enrolled_view_count = gallery.objects[object_id]["views"]
    for view_index in np.unique(np.linspace(0, enrolled_view_count, view_count, endpoint=False, dtype=int)):
        frame = Frame(0, method.reference_images.decode_image(gallery.view_offsets[object_id] + view_index))
        features = table.features[table.is_foreground & (table.view_ids == view_index)]
        yield method.match_frame(frame, normalize_local_contrast(frame.image), features, excluded_object_id=object_id)
