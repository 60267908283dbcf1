"""The interface of a loaded backbone, and the loading of one for a device and a precision."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from viewgraph.backbones.device import FALLBACK_SEPARATOR, TaskResources, choose_device, get_max_worker_count
from viewgraph.backbones.files import BackboneFiles, prepare_backbone
from viewgraph.backbones.registry import Backbone
from viewgraph.core import isolation
from viewgraph.core.host_state import restore_environment
from viewgraph.core.settings import Settings
from viewgraph.core.tensors import Array, to_numpy
from viewgraph.images.batch import ImageBatch


class BackboneRunner(Protocol):
    """A loaded backbone. Outputs are (n, ...) float32 on its device, and `crop_size` is (width, height)."""

    description: str  # the device and precision, such as "cpu int8"

    def run_stretched(self, images: ImageBatch, image_size: int) -> Array:
        """Return the outputs for `images`, each resized to a square without padding."""

    def run_letterboxed(self, images: ImageBatch, crop_size: tuple[int, int]) -> Array:
        """Return the outputs for `images`, each letterboxed and center-cropped to `crop_size`."""

    def run_warped(self, squares: ImageBatch, warps: np.ndarray, crop_size: tuple[int, int]) -> Array:
        """Return the outputs for letterboxed `squares`, each under its row of (n, 2, 3, 3) `warps` and cropped."""


class BackboneLoader(Protocol):
    """Loads a backbone on first use."""

    @property
    def resources(self) -> TaskResources: ...

    def __call__(self, backbone: Backbone) -> BackboneRunner: ...


_runners: dict[tuple[BackboneFiles, TaskResources], BackboneRunner] = {}
_loading_lock = threading.Lock()


def load_runner(files: BackboneFiles, resources: TaskResources) -> BackboneRunner:
    """Return the runner for `files` and `resources`. It is created once per process, by one thread at a time."""
    key = (files, resources)
    if key not in _runners:
        with _loading_lock, restore_environment():
            if key not in _runners:  # another thread may have created it during the wait for the lock
                _runners[key] = _create_runner(files, resources)
    return _runners[key]


def _create_runner(files: BackboneFiles, resources: TaskResources) -> BackboneRunner:
    # Each runtime takes seconds to import and torch may be absent, so only the chosen runtime is imported.
    device = choose_device(resources.device, resources.gpu_address)
    is_reduced_precision = files.precision == "auto"
    runner: BackboneRunner
    if device.name == "cpu" and is_reduced_precision:
        from viewgraph.backbones.openvino_runner import OpenVinoRunner

        runner = OpenVinoRunner(
            files.openvino_graph,
            files.openvino_weights,
            thread_count=resources.thread_count or os.process_cpu_count() or 1,
            stream_count=resources.stream_count,
        )
    elif isolation.NEEDS_ISOLATION:
        runner = IsolatedRunner(files, resources)
    else:
        from viewgraph.backbones.networks import load_network
        from viewgraph.backbones.torch_runner import TorchRunner

        network = load_network(files.backbone, files.torch_weights)
        runner = TorchRunner(network, device.name, is_reduced_precision, resources.thread_count)
    if device.fallback_reason and FALLBACK_SEPARATOR not in runner.description:
        runner.description += FALLBACK_SEPARATOR + device.fallback_reason
    return runner


class IsolatedRunner:
    """A `BackboneRunner` for torch in a child process."""

    def __init__(self, files: BackboneFiles, resources: TaskResources) -> None:
        self._key = (files, resources)
        self.description = isolation.call_isolated("torch", _get_description, *self._key)

    def run_stretched(self, images: ImageBatch, image_size: int) -> np.ndarray:
        return self._call_method("run_stretched", images, image_size)

    def run_letterboxed(self, images: ImageBatch, crop_size: tuple[int, int]) -> np.ndarray:
        return self._call_method("run_letterboxed", images, crop_size)

    def run_warped(self, squares: ImageBatch, warps: np.ndarray, crop_size: tuple[int, int]) -> np.ndarray:
        return self._call_method("run_warped", squares, warps, crop_size)

    def _call_method(self, name: str, images: ImageBatch, *arguments: object) -> np.ndarray:
        regions = ImageBatch.from_images(images.list_views())  # only these pixels are sent
        return isolation.call_isolated("torch", _call_runner, *self._key, name, regions, *arguments)


def _get_description(files: BackboneFiles, resources: TaskResources) -> str:
    return load_runner(files, resources).description


def _call_runner(files: BackboneFiles, resources: TaskResources, method_name: str, *arguments: object) -> np.ndarray:
    return to_numpy(getattr(load_runner(files, resources), method_name)(*arguments))


@dataclass(frozen=True)
class LocalBackboneLoader:
    """A `BackboneLoader` for a process that may use the whole machine. A pickled copy finds its own files."""

    precision: str
    weights_directory: Path | None
    resources: TaskResources = field(default_factory=TaskResources)
    _files: dict[Backbone, BackboneFiles] = field(default_factory=dict, compare=False)

    def __call__(self, backbone: Backbone) -> BackboneRunner:
        if backbone not in self._files:
            with _loading_lock:
                self._files[backbone] = prepare_backbone(backbone, self.precision, self.weights_directory)
        return load_runner(self._files[backbone], self.resources)

    def __reduce__(self) -> tuple:
        return LocalBackboneLoader, (self.precision, self.weights_directory, self.resources)

    def preload_backbones(self, backbones: Iterable[Backbone]) -> None:
        """Load `backbones` concurrently. Each takes about a second, most of it outside the interpreter."""

        def preload_backbone(backbone: Backbone) -> None:
            if prepare_input := getattr(self(backbone), "prepare_input", None):
                prepare_input(backbone.image_size)

        with ThreadPoolExecutor() as executor:
            list(executor.map(preload_backbone, backbones))

    def divide_cores(self) -> LocalBackboneLoader:
        """Return a loader with a stream for each core, which has a higher throughput and a higher latency."""
        core_count = os.process_cpu_count() or 1
        stream_count = min(core_count, get_max_worker_count(core_count, self.resources.device))
        return replace(self, resources=replace(self.resources, stream_count=stream_count))


def create_local_loader(settings: Settings) -> LocalBackboneLoader:
    return LocalBackboneLoader(settings.features.precision, settings.weights, TaskResources(device=settings.device))


def uses_gpu(load_backbone: BackboneLoader) -> bool:
    return choose_device(load_backbone.resources.device, load_backbone.resources.gpu_address).name != "cpu"


def run_stretched(load_backbone: BackboneLoader, backbone: Backbone, images: ImageBatch) -> Array:
    """Return `backbone`'s outputs for `images`, each resized to its square input without padding.

    Unlike letterboxing, this maps an object's parts to the same patches whatever its aspect ratio.
    """
    return load_backbone(backbone).run_stretched(images, backbone.image_size)
