"""Read access to a model's directory. Its manifest names the current version, which never changes once written."""

from __future__ import annotations  # or inspect.signature fails on names that only type checkers import

from typing import TYPE_CHECKING, Any

from viewgraph.core.errors import UserError
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.manifests import is_published, read_manifest
from viewgraph.storage.ownership import list_parts
from viewgraph.storage.parquet import open_dataset
from viewgraph.storage.paths import StoragePath, to_storage_path
from viewgraph.storage.stage_output import StageOutput
from viewgraph.storage.tables import TABLE_SORT_COLUMNS

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.dataset as ds
    from pyspark.sql import DataFrame, SparkSession


def get_version_directory(directory: StoragePath, version: int) -> StoragePath:
    return directory / "versions" / str(version)


class Model:
    """A built model, or the result of `assign`, at the version that was current when it was opened. It needs no JVM.

    A job passes `manifest` for a version that it is still writing. That one may be incomplete, and is not validated.
    """

    def __init__(self, path: str | StoragePath, manifest: dict[str, Any] | None = None) -> None:
        self.path = to_storage_path(path)
        hint = "Its report.html and clouds/ are ready to open."
        self.manifest = manifest or read_manifest(self.path, ["model", "result"], hint)
        if not is_published(self.manifest):
            raise UserError(f"The build of {path} has not finished. Run the same command to resume it.")
        self.version: int = self.manifest["version"]
        self.version_directory = get_version_directory(self.path, self.version)

    @property
    def has_graph(self) -> bool:
        return self.manifest["kind"] == "model"

    @property
    def has_angles(self) -> bool:
        return self.manifest["angles"] is not None

    def require_model(self) -> Model:
        """Return `self`, or raise UserError if it is a result of `assign`."""
        if not self.has_graph:
            raise UserError(f"{self.path} is a result of `assign`, not a model.")
        return self

    def get_fitted_stage(self, name: str) -> StageOutput:
        """Return the stored output of the fitted stage `name`, such as `nodes` or `projection`."""
        record = self.manifest["fitted"][name]
        return StageOutput(record["key"], self.version_directory / "fitted" / name, record["facts"])

    def open_dataset(self, name: str) -> ds.Dataset:
        """Return the table `name` as an Arrow dataset, without reading its rows."""
        if not list_parts(self.version_directory / name):
            table_names = ", ".join(TABLE_SORT_COLUMNS)
            raise UserError(f"{self.path} has no table {name!r}. A model has {table_names}; a result has images.")
        return open_dataset(self.version_directory / name)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Read the table `name` (`images`, `nodes`, `edges` or `paths`) into memory: all of it, or `columns`."""
        return self.open_dataset(name).to_table(columns)

    def dataframe(self, spark: SparkSession, name: str) -> DataFrame:
        """Return the table `name` as a DataFrame of the session `spark`."""
        return read_table(spark, self.version_directory / name)


def to_model(model: Model | str | StoragePath) -> Model:
    return model if isinstance(model, Model) else Model(model)
