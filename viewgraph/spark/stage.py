"""The interface between a stage, which is a plain function, and the cache that runs it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame

from viewgraph.backbones.registry import Backbone
from viewgraph.core.stored_names import StageName
from viewgraph.spark.incremental import IncrementalTable
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.weights import DistributedBackboneLoader, distribute_weights
from viewgraph.storage.arrays import StoredArrays
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import TABLE_DIRECTORY_NAME, StageOutput

type Arguments = Mapping[str, Any]  # of a stage, by parameter name


@dataclass(frozen=True)
class StageSpec:
    """How a stage is stored. See `declare_stage`."""

    name: StageName
    incremental: str | None
    extra_key: Callable[[Arguments], Iterable[object]] | None
    is_stale: Callable[[StageOutput, Arguments], bool] | None


def declare_stage[F: Callable[..., Any]](
    name: StageName,
    *,
    incremental: str | None = None,
    extra_key: Callable[[Arguments], Iterable[object]] | None = None,
    is_stale: Callable[[StageOutput, Arguments], bool] | None = None,
) -> Callable[[F], F]:
    """Declare how `StageCache` stores the decorated function's output. The function itself is unchanged.

    Args:
        name: The stage whose output this is. Several functions may compute one stage in different ways.
        incremental: A parameter whose value may change without discarding the stage's directory. The function then
            updates what is there, as it does after a kill.
        extra_key: Returns the key parts that the output depends on besides the arguments: weights, or a version that
            is raised when the function's results change.
        is_stale: Returns whether a stored output must be updated although its key matches.
    """

    def attach_spec(function: F) -> F:
        function.stage_spec = StageSpec(name, incremental, extra_key, is_stale)  # type: ignore[attr-defined]
        return function

    return attach_spec


@dataclass(frozen=True)
class StageContext:
    """The resources of a running stage. None of them affects its output."""

    runner: TaskRunner
    label: str
    directory: StoragePath  # of the output
    weights_directory: Path | None = None  # the setting `weights`
    device: str = "auto"  # the setting

    @property
    def table_directory(self) -> StoragePath:
        return self.directory / TABLE_DIRECTORY_NAME

    def open_table(self, schema: pa.Schema, name: str = TABLE_DIRECTORY_NAME) -> IncrementalTable:
        """Return the output table `name`, for a stage whose workers write its files."""
        return IncrementalTable(self.runner, self.label, self.directory / name, schema)

    def map_batches(
        self,
        rows: DataFrame,
        row_count: int,
        function: Callable[[pd.DataFrame], pd.DataFrame],
        schema: str,
        name: str = TABLE_DIRECTORY_NAME,
    ) -> DataFrame:
        """Write `function` of each batch of `rows` as the output table `name`, and return that table."""
        return self.runner.map_batches(self.label, rows, row_count, function, schema, self.directory / name)

    def distribute_weights(self, backbones: Iterable[Backbone], precision: str) -> DistributedBackboneLoader:
        return distribute_weights(self.runner.spark, backbones, precision, self.weights_directory, self.device)


@dataclass(frozen=True)
class StageResult:
    """What a stage returns if its output is more than one table."""

    table: DataFrame | pd.DataFrame | None = None
    arrays: Sequence[StoredArrays] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LazyArgument[T]:
    """An argument that is keyed by `key_parts`, and loaded once, when the first stage that takes it has to run."""

    key_parts: object
    load: Callable[[], T]

    @cached_property
    def value(self) -> T:
        return self.load()

    def get_key_parts(self) -> object:
        return self.key_parts
