"""The command `pick`."""

import pandas as pd

from viewgraph.core.errors import UserError
from viewgraph.images.labels import parse_azimuth
from viewgraph.report.best_views import read_grouped_images, select_best_views
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath


def pick(model: Model | str | StoragePath, group: str, azimuth: str | float) -> pd.DataFrame:
    """Select each group's best photo for the target `azimuth`, in degrees or as a side such as "front-left".

    `group` is a column of the input, or "folder" for each photo's directory. Returns one row per group, with the
    columns `group`, `source`, `azimuth`, `confidence`, `off_by` (degrees) and `missing` (the sides with no photo).
    """
    model = to_model(model)
    if not model.has_angles:
        raise UserError(f"{model.path} has no azimuths. Build it with --category or --anchors.")
    try:
        target_azimuth = parse_azimuth(str(azimuth))
    except ValueError:
        raise UserError(f"azimuth must be a number of degrees or a side such as front-left, not {azimuth!r}.") from None
    return select_best_views(read_grouped_images(model, group), target_azimuth)
