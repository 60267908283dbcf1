"""Inference on a CPU, through OpenVINO."""

import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import cv2
import numpy as np

from viewgraph.core.stored_names import compute_cache_key
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import letterbox_image, stretch_image
from viewgraph.images.homography import IMAGE_SIZE, warp_image
from viewgraph.storage.paths import write_atomically

# OpenVINO and NNCF send telemetry through this package, and use inactive stubs when it cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402


class OpenVinoRunner:
    """A `BackboneRunner` for a converted graph, which it compiles once for each input shape.

    It runs one image at a time, which on a CPU is as fast as a batch and makes no output depend on the batching.
    """

    description = "cpu int8"

    def __init__(self, graph_path: Path, weights_path: Path, thread_count: int, stream_count: int = 1) -> None:
        self._graph_path = graph_path
        self._weights_path = weights_path
        self._stream_count = stream_count
        self._options = {
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": stream_count,
            "INFERENCE_PRECISION_HINT": "f32",
            "SNIPPETS_MODE": "DISABLE",  # fusing elementwise layers saves 4% of the time, and doubles that of loading
            "ENABLE_CPU_PINNING": False,  # otherwise every worker pins itself to the first core
        }
        self._idle_requests_by_shape: dict[tuple[int, ...], SimpleQueue[openvino.InferRequest]] = {}
        self._lock = threading.Lock()

    def run_stretched(self, images: ImageBatch, image_size: int) -> np.ndarray:
        squares = []
        regions = zip(images.source_indices.tolist(), images.windows.tolist(), strict=True)
        for (source_index, window), view in zip(regions, replace(images, is_mirrored=False).list_views(), strict=True):
            key = (source_index, *window, image_size)  # a mirror image reuses the resized crop
            if key not in images.cache:
                images.cache[key] = stretch_image(view, image_size)
            squares.append(cv2.flip(images.cache[key], 1) if images.is_mirrored else images.cache[key])
        return self._run_images(squares)

    def run_letterboxed(self, images: ImageBatch, crop_size: tuple[int, int]) -> np.ndarray:
        left, top = ((IMAGE_SIZE - length) // 2 for length in crop_size)
        crop = np.s_[top : IMAGE_SIZE - top, left : IMAGE_SIZE - left]
        return self._run_images(letterbox_image(image, IMAGE_SIZE)[crop] for image in images.list_views())

    def run_warped(self, squares: ImageBatch, warps: np.ndarray, crop_size: tuple[int, int]) -> np.ndarray:
        pairs = zip(squares.list_views(), warps, strict=True)
        return self._run_images(warp_image(square, warp, crop_size) for square, warp in pairs)

    def prepare_input(self, image_size: int) -> None:
        self._get_idle_requests((image_size, image_size, 3))

    def _run_images(self, images: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([self._run_image(image) for image in images])

    def _run_image(self, image: np.ndarray) -> np.ndarray:
        idle_requests = self._get_idle_requests(image.shape)
        request = idle_requests.get()  # a request has one set of buffers
        try:
            return request.infer(np.require(image[None], requirements=["C", "W"]), share_inputs=True)[0]
        finally:
            idle_requests.put(request)

    def _get_idle_requests(self, image_shape: tuple[int, ...]) -> SimpleQueue[openvino.InferRequest]:
        with self._lock:
            if image_shape not in self._idle_requests_by_shape:
                idle_requests: SimpleQueue[openvino.InferRequest] = SimpleQueue()
                for request in self._create_requests(image_shape):
                    idle_requests.put(request)
                self._idle_requests_by_shape[image_shape] = idle_requests
            return self._idle_requests_by_shape[image_shape]

    def _create_requests(self, image_shape: tuple[int, ...]) -> list[openvino.InferRequest]:
        compiled_model = self._compile_graph(image_shape)
        return [compiled_model.create_infer_request() for _ in range(self._stream_count)]

    def _compile_graph(self, image_shape: tuple[int, ...]) -> openvino.CompiledModel:
        """Compiling takes seconds, so the result is cached beside the graph, for this kind of CPU."""
        core = openvino.Core()
        cpu_properties = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        key = compute_cache_key(image_shape, cpu_properties, openvino.__version__)
        blob_path = self._graph_path.with_suffix(f".{key}.blob")
        if blob_path.exists():
            return core.import_model(openvino.tensor_from_file(blob_path), "CPU", self._options)
        model = core.read_model(self._graph_path, self._weights_path)
        model.reshape([1, *image_shape])
        compiled_model = core.compile_model(model, "CPU", self._options)
        with suppress(OSError):  # a read-only cache only costs time
            write_atomically(blob_path, compiled_model.export_model().getvalue())
        return compiled_model
