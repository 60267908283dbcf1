"""Backbone weights for executors, sent from the driver or the client so that executors need no network access."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from pyspark import SparkFiles
from pyspark.sql import SparkSession

from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.files import BackboneFiles, prepare_backbone
from viewgraph.backbones.loading import BackboneRunner, load_runner
from viewgraph.backbones.registry import Backbone
from viewgraph.spark.session import is_local
from viewgraph.spark.worker import get_task_resources

_sent_paths: WeakKeyDictionary[SparkSession, set[Path]] = WeakKeyDictionary()


@dataclass(frozen=True)
class DistributedBackboneLoader:
    """A BackboneLoader for use inside tasks."""

    files: dict[Backbone, BackboneFiles]
    is_local: bool  # whether workers read the driver's own files
    device: str  # the setting

    @property
    def resources(self) -> TaskResources:
        return replace(get_task_resources(), device=self.device)

    def __call__(self, backbone: Backbone) -> BackboneRunner:
        files = self.files[backbone]
        if not self.is_local:
            files = files.replace_directory(Path(SparkFiles.getRootDirectory()))
        return load_runner(files, self.resources)


def distribute_weights(
    spark: SparkSession, backbones: Iterable[Backbone], precision: str, weights_directory: Path | None, device: str
) -> DistributedBackboneLoader:
    """Send the files of `backbones` to the executors, once a session, and return their loader.

    `precision`, `weights_directory` and `device` are the settings features.precision, weights and device.
    """
    files = {backbone: prepare_backbone(backbone, precision, weights_directory) for backbone in backbones}
    is_classic = isinstance(spark, SparkSession)  # a Spark Connect session has another class, and no SparkContext
    loader = DistributedBackboneLoader(files, is_classic and is_local(spark), device)
    if not loader.is_local:
        sent_paths = _sent_paths.setdefault(spark, set())
        for path in sorted({path for backbone_files in files.values() for path in backbone_files.paths} - sent_paths):
            spark.addArtifact(str(path), file=True)
            sent_paths.add(path)
    return loader
