"""The stage that runs the teacher on a sample of the images, and fits the detector and the student to its outputs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from viewgraph.backbones.loading import BackboneLoader
from viewgraph.backbones.registry import STUDENT_TRUNK
from viewgraph.backbones.weights import make_weights_key
from viewgraph.core.stored_names import StageName
from viewgraph.detection.categories import find_hyponyms
from viewgraph.features.weight_identity import AZIMUTH_WEIGHTS
from viewgraph.images.reading import read_image_records
from viewgraph.inference.fitting import (
    SampleBatch,
    apply_to_records,
    count_candidates,
    fit_pose_model,
    list_fitting_backbones,
)
from viewgraph.spark.stage import Arguments, StageContext, StageResult, declare_stage
from viewgraph.stages.image_index import select_locations

MAX_BATCH_SIZE = 32


@dataclass(frozen=True)
class IndexedSample:
    """An `ImageSample` of rows of an image index. Each task takes one batch."""

    locations: pd.DataFrame  # with `position`
    load_backbone: BackboneLoader
    context: StageContext

    def __len__(self) -> int:
        return len(self.locations)

    def map_batches[R](self, positions: Sequence[int], function: Callable[[SampleBatch], R]) -> list[R]:
        runner = self.context.runner
        rows = self.locations.iloc[list(positions)].sort_values(["source", "row"])  # neighbours share a row group
        batch_count = runner.slot_count * -(-len(rows) // (runner.slot_count * MAX_BATCH_SIZE))
        if not batch_count:
            return []
        batches = [rows.iloc[indices] for indices in np.array_split(range(len(rows)), batch_count) if len(indices)]
        results = runner.map_items(
            self.context.label, "batches", batches, partial(_apply, function, self.load_backbone)
        )
        return list(chain.from_iterable(results))


def _apply[R](function: Callable[[SampleBatch], R], load_backbone: BackboneLoader, rows: pd.DataFrame) -> list[R]:
    return apply_to_records(function, list(read_image_records(rows)), load_backbone)


def _make_extra_key(arguments: Arguments) -> list[object]:
    return [*find_hyponyms(arguments["category"] or ""), *make_weights_key([*AZIMUTH_WEIGHTS, STUDENT_TRUNK])]


@declare_stage(StageName.CALIBRATION, extra_key=_make_extra_key)
def calibrate_detector(
    image_index: DataFrame, category: str | None, precision: str, *, context: StageContext
) -> StageResult:
    """Store the arrays and the metadata of a PoseFit. Its answers are the table, which the feature stage reuses."""
    locations = select_locations(image_index)
    image_count, first_source, last_source = locations.selectExpr("count(*)", "min(source)", "max(source)").collect()[0]
    shuffled = _shuffle_by_relative_source(locations, first_source, last_source)
    candidates = shuffled.limit(count_candidates(image_count)).toArrow().to_pandas()
    load_backbone = context.distribute_weights(list_fitting_backbones(image_count), precision)
    sample = IndexedSample(candidates.assign(position=range(len(candidates))), load_backbone, context)
    fit = fit_pose_model(sample, image_count, category, context.weights_directory)
    pose_model = fit.pose_model
    arrays = [pose_model.detector, pose_model.student] if pose_model.student else [pose_model.detector]
    return StageResult(fit.answers, arrays, fit.metadata)  # type: ignore[arg-type]


def _shuffle_by_relative_source(locations: DataFrame, first_source: str, last_source: str) -> DataFrame:
    """Sort by a hash of `source` without its common directory, so that a moved collection gives the same sample."""
    common_prefix = os.path.commonprefix([first_source, last_source])  # noqa: RUF071 (a source may not be a path)
    start_position = common_prefix.rfind("/") + 2  # SQL counts from 1
    return locations.orderBy(F.xxhash64(F.substr("source", F.lit(start_position))), "source", "row")
