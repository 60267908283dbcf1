"""The one sequence of stages that `build`, `assign` and `refresh` share.

The jobs differ only in which outputs they reuse from a model: `build` none, `assign` all that were fitted, and
`refresh` those that are still valid.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow.compute as pc

from viewgraph.core.stored_names import StageName, compute_cache_key
from viewgraph.graph.nodes import MIN_IMAGE_COUNT, check_image_count, plan_node_selection
from viewgraph.graph.planes import get_turns
from viewgraph.jobs.context import JobContext
from viewgraph.jobs.indexing import ImageIndex
from viewgraph.spark.shared_index import SharedIndex
from viewgraph.spark.stage import LazyArgument
from viewgraph.stages.duplicates import find_duplicates, remove_duplicates
from viewgraph.stages.features import compute_embeddings, compute_features, fit_pca
from viewgraph.stages.graph import link_nodes, mark_tree_edges, search_planes, trace_paths
from viewgraph.stages.nodes import assign_nearest_nodes, compute_density, extend_nodes, select_nodes
from viewgraph.stages.pose import compute_azimuths, fit_estimator
from viewgraph.stages.spins import select_spins
from viewgraph.storage.model import Model
from viewgraph.storage.parquet import open_dataset
from viewgraph.storage.stage_output import StageOutput


@dataclass(frozen=True)
class Refit:
    """What a refit keeps from the model that it follows."""

    nodes: StageOutput  # those that remain keep their numbers
    estimator: StageOutput | None  # its front and its left stay
    new_image_fraction: float  # of the images, that came after the last fit
    has_new_anchors: bool


@dataclass(frozen=True)
class Pipeline:
    """The stages of one job. `get_output` runs a stage, after those that it depends on, unless it is in `reused`."""

    job: JobContext
    index: ImageIndex
    anchor_azimuths: dict[int, float] = field(default_factory=dict)  # by image id
    reused: Mapping[StageName, StageOutput] = field(default_factory=dict)  # with a CALIBRATION, images get azimuths
    reference_model: Model | None = None  # whose images `assign` also searches for originals
    previous_model: Model | None = None  # whose duplicates `refresh` keeps
    outlying_similarity: float | None = None  # to the nearest node, below which `refresh` counts an image as novel
    refit: Refit | None = None
    uses_student: bool = True

    @property
    def has_angles(self) -> bool:
        return StageName.CALIBRATION in self.reused

    def check_student(self) -> Pipeline:
        """Return this pipeline or, if anchors replaced the prior that its student imitates, one with no student."""
        has_student_rows = self.get_output(StageName.FEATURES).metadata.get("student")
        if not (has_student_rows and _replaces_prior(self.get_output(StageName.ESTIMATOR))):
            return self
        return replace(self, reused={StageName.CALIBRATION: self.reused[StageName.CALIBRATION]}, uses_student=False)

    def run_stages(self) -> dict[StageName, StageOutput]:
        """Return every output that a version is made from."""
        names = [
            StageName.FEATURES,
            StageName.PCA,
            StageName.EMBEDDINGS,
            StageName.DUPLICATES,
            StageName.NODES,
            StageName.NEAREST,
            StageName.PLANES,
            StageName.TREE,
            StageName.PATHS,
        ]
        if self.has_angles:
            names += [StageName.CALIBRATION, StageName.ESTIMATOR, StageName.AZIMUTHS, StageName.SPINS]
        return {name: self.get_output(name) for name in names}

    def get_output(self, name: StageName) -> StageOutput:
        """Return the output of the stage `name`."""
        if name not in self._outputs:
            self._outputs[name] = _STAGE_RUNNERS[name](self)
        return self._outputs[name]

    @cached_property
    def _outputs(self) -> dict[StageName, StageOutput]:
        return dict(self.reused)

    def _run_features(self) -> StageOutput:
        settings = self.job.settings.features
        estimator = self.refit.estimator if self.refit else self.reused.get(StageName.ESTIMATOR)
        features = self.job.cache.run_stage(
            compute_features,
            self.index.output,
            self.reused.get(StageName.CALIBRATION),
            settings.kind,
            settings.precision,
            settings.padding,
            anchor_ids=self.anchor_azimuths.keys(),
            uses_student=self.uses_student and not (estimator and _replaces_prior(estimator)),
        )
        # These rows can change while the stage's key does not, and later stages must then run again.
        revision = tuple(features.metadata.get(name) for name in ("exempt", "retryable"))
        if "student" in features.metadata:
            revision += (features.metadata["student"],)
        return replace(features, key=compute_cache_key(features.key, revision)) if any(revision) else features

    def _run_pca(self) -> StageOutput:
        features = self.get_output(StageName.FEATURES)
        _check_usable_count(features)
        return self.job.cache.run_stage(fit_pca, features, self.job.settings.features.dims)

    def _run_embeddings(self) -> StageOutput:
        return self.job.cache.run_stage(
            compute_embeddings, self.get_output(StageName.FEATURES), self.get_output(StageName.PCA)
        )

    def _run_duplicates(self) -> StageOutput:
        embeddings = self.get_output(StageName.EMBEDDINGS)
        return self.job.cache.run_stage(
            find_duplicates,
            self.index.output,
            self.index.is_dataframe,
            self.get_output(StageName.FEATURES),
            embeddings,
            embeddings.metadata["count"],
            self.job.settings.search,
            self.reference_model and make_model_argument(self.reference_model),
            self.previous_model and make_model_argument(self.previous_model),
        )

    def _run_unique_embeddings(self) -> StageOutput:
        embeddings = self.get_output(StageName.EMBEDDINGS)
        if not self.job.settings.duplicates.set_aside:
            return embeddings
        duplicates = self.get_output(StageName.DUPLICATES)
        _check_usable_count(self.get_output(StageName.FEATURES), duplicates.metadata["count"])
        return self.job.cache.run_stage(remove_duplicates, embeddings, duplicates)

    @cached_property
    def _shared_index(self) -> LazyArgument[SharedIndex]:
        """The index of the unique embeddings, which the stages `density` and `planes` share."""
        embeddings = self.get_output(StageName.UNIQUE)
        settings = self.job.settings.search

        def build_index() -> SharedIndex:
            rows = self.job.cache.read_output(embeddings)
            return SharedIndex(self.job.runner, rows, embeddings.metadata["count"], settings)

        return LazyArgument((embeddings, settings), build_index)

    def _run_nodes(self) -> StageOutput:
        settings = self.job.settings
        embeddings = self.get_output(StageName.UNIQUE)
        count = embeddings.metadata["count"]
        selection = plan_node_selection(count, settings.nodes)
        density = self.job.cache.run_stage(compute_density, embeddings, count, self._shared_index)
        if not self.refit:
            return self.job.cache.run_stage(select_nodes, embeddings, density, selection, settings.seed)
        return self.job.cache.run_stage(
            extend_nodes,
            self.index.output,
            embeddings,
            density,
            self.refit.nodes,
            self.refit.nodes.metadata["next"],
            selection,
            0.0 if settings.nodes.count else self.refit.new_image_fraction,
            settings.seed,
        )

    def _run_nearest_nodes(self) -> StageOutput:
        embeddings = self.get_output(StageName.EMBEDDINGS)
        nodes = self.get_output(StageName.NODES)
        count = embeddings.metadata["count"]
        return self.job.cache.run_stage(assign_nearest_nodes, embeddings, count, nodes, self.outlying_similarity)

    def _run_planes(self) -> StageOutput:
        return self.job.cache.run_stage(
            search_planes,
            self.get_output(StageName.NODES),
            self.index.output,
            self.get_output(StageName.FEATURES),
            self.get_output(StageName.PCA),
            self._shared_index,
            self.job.settings.features,
            self.job.settings.planes,
        )

    def _run_tree(self) -> StageOutput:
        settings = self.job.settings
        nodes = self.get_output(StageName.NODES)
        turn_count = len(get_turns(settings.planes))
        edges = self.job.cache.run_stage(
            link_nodes, nodes, self.get_output(StageName.PLANES), turn_count, settings.edges
        )
        return self.job.cache.run_stage(mark_tree_edges, edges, edges, nodes.metadata["count"])

    def _run_paths(self) -> StageOutput:
        tree = self.get_output(StageName.TREE)
        return self.job.cache.run_stage(trace_paths, tree, tree, self.job.settings.paths)

    def _run_estimator(self) -> StageOutput:
        return self.job.cache.run_stage(
            fit_estimator,
            self.get_output(StageName.CALIBRATION),
            self.get_output(StageName.FEATURES),
            self.get_output(StageName.UNIQUE),
            self.get_output(StageName.NODES),
            self.get_output(StageName.TREE),
            self.anchor_azimuths,
            self.job.settings.seed,
            self.refit and self.refit.estimator,
            bool(self.refit and self.refit.has_new_anchors),
        )

    def _run_azimuths(self) -> StageOutput:
        estimator = self.get_output(StageName.ESTIMATOR)  # its directory also holds the anchors
        return self.job.cache.run_stage(compute_azimuths, self.get_output(StageName.FEATURES), estimator, estimator)

    def _run_spins(self) -> StageOutput:
        features = self.get_output(StageName.FEATURES)
        embeddings = self.get_output(StageName.UNIQUE)
        return self.job.cache.run_stage(
            select_spins, self.index.output, features, embeddings, self.get_output(StageName.AZIMUTHS)
        )


_STAGE_RUNNERS: dict[StageName, Callable[[Pipeline], StageOutput]] = {
    StageName.FEATURES: Pipeline._run_features,
    StageName.PCA: Pipeline._run_pca,
    StageName.EMBEDDINGS: Pipeline._run_embeddings,
    StageName.DUPLICATES: Pipeline._run_duplicates,
    StageName.UNIQUE: Pipeline._run_unique_embeddings,
    StageName.NODES: Pipeline._run_nodes,
    StageName.NEAREST: Pipeline._run_nearest_nodes,
    StageName.PLANES: Pipeline._run_planes,
    StageName.TREE: Pipeline._run_tree,
    StageName.PATHS: Pipeline._run_paths,
    StageName.ESTIMATOR: Pipeline._run_estimator,
    StageName.AZIMUTHS: Pipeline._run_azimuths,
    StageName.SPINS: Pipeline._run_spins,
}


def get_fitted_outputs(model: Model) -> dict[StageName, StageOutput]:
    """Return the outputs that `model` keeps."""
    return {StageName(name): model.get_fitted_stage(name) for name in model.manifest["fitted"]}


def make_model_argument(model: Model) -> LazyArgument[Model]:
    """Return `model` as a stage's argument, keyed by the content of its version."""
    return LazyArgument(model.manifest["key"], lambda: model)


def _replaces_prior(estimator: StageOutput) -> bool:
    return estimator.metadata["from"] == "anchors"


def _check_usable_count(features: StageOutput, duplicate_count: int = 0) -> None:
    """Raise UserError, with the reasons for exclusion, if too few images remain to build a graph."""
    usable_count = features.metadata["ok"] - duplicate_count
    if usable_count < MIN_IMAGE_COUNT:
        excluded_counts = Counter({"near-duplicate": duplicate_count})
        for batch in open_dataset(features.table_directory).to_batches(["reason"], filter=pc.field("status") != "ok"):
            excluded_counts.update(batch["reason"].to_pylist())
        check_image_count(usable_count, +excluded_counts)
