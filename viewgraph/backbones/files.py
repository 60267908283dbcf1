"""The converted files that a worker needs to run a backbone, and their cache."""

import importlib.metadata
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from viewgraph.backbones.registry import Backbone
from viewgraph.backbones.weights import get_weights_digest
from viewgraph.core.host_state import restore_environment
from viewgraph.core.isolation import call_isolated
from viewgraph.storage.downloads import get_cache_directory

logger = logging.getLogger(__name__)

# A part of the cache directories' names. Raise it when the conversion changes, or an existing entry's builder,
# normalization or calibration.
CONVERSION_VERSION = 3


@dataclass(frozen=True)
class BackboneFiles:
    backbone: Backbone
    precision: str  # the setting features.precision
    directory: Path

    @property
    def torch_weights(self) -> Path:
        return self.directory / f"{self.backbone.file_stem}.safetensors"

    @property
    def openvino_graph(self) -> Path:
        return self.directory / f"{self.backbone.file_stem}.xml"

    @property
    def openvino_weights(self) -> Path:
        return self.directory / f"{self.backbone.file_stem}.bin"

    @property
    def paths(self) -> list[Path]:
        return [self.torch_weights, self.openvino_graph, self.openvino_weights]

    def replace_directory(self, directory: Path) -> BackboneFiles:
        return replace(self, directory=directory)


def prepare_backbone(
    backbone: Backbone, precision: str = "auto", weights_directory: Path | None = None
) -> BackboneFiles:
    """Fetch and convert `backbone`, once per machine, and return its cached files.

    They include the files for both torch and OpenVINO, because an executor's hardware may differ from this machine's.
    """
    files = BackboneFiles(backbone, precision, _get_conversion_directory(backbone))
    completion_marker = files.directory / "done"
    if completion_marker.exists() and not weights_directory:  # the Hub's client is slow to import
        return files
    source_path = backbone.checkpoint.fetch_weights(weights_directory)
    with FileLock(f"{files.directory}.lock"):
        if not completion_marker.exists():
            logger.info("Converting %s to int8 for CPUs (first use only).", backbone.name)
            files.directory.mkdir(exist_ok=True)
            with restore_environment():
                call_isolated("torch", _write_files, files, source_path)
            completion_marker.touch()
    return files


def _write_files(files: BackboneFiles, source_path: Path) -> None:
    from viewgraph.backbones.conversion import convert_backbone  # imports torch and OpenVINO

    convert_backbone(files.backbone, source_path, files.torch_weights, files.openvino_graph)


def _get_conversion_directory(backbone: Backbone) -> Path:
    openvino_version = importlib.metadata.version("openvino")
    version = f"{get_weights_digest(backbone)}-{CONVERSION_VERSION}-openvino-{openvino_version}"
    return get_cache_directory() / f"{backbone.file_stem}-{version}"
