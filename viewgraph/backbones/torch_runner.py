"""Inference on any torch device."""

from collections.abc import Callable

import numpy as np
import torch

from viewgraph.backbones.networks import FusedVgg, NormalizedNetwork
from viewgraph.backbones.torch_images import letterbox_on_device, stretch_on_device, warp_on_device
from viewgraph.images.batch import ImageBatch

GPU_BATCH_SIZE = 64


class TorchRunner:
    """A `BackboneRunner` for a torch module. Its outputs are tensors on `device`."""

    def __init__(
        self, network: NormalizedNetwork, device: str, use_float16: bool, thread_count: int | None = None
    ) -> None:
        """`thread_count` applies to the whole process, so pass it only in a process that viewgraph started."""
        if thread_count:
            torch.set_num_threads(thread_count)
        self._device = device
        self._dtype = torch.float16 if use_float16 else torch.float32
        self._network = network.to(device, self._dtype, memory_format=torch.channels_last).requires_grad_(False)
        has_cudnn = device.startswith("cuda") and torch.version.cuda  # torch names AMD's GPUs "cuda" too
        if has_cudnn and FusedVgg.is_applicable(network.body):
            network.body = FusedVgg(*network.body)
        self._batch_size = 1 if device == "cpu" else GPU_BATCH_SIZE
        device_type = device.partition(":")[0]
        self.description = f"{device_type} {'fp16' if use_float16 else 'fp32'}"

    def run_stretched(self, images: ImageBatch, image_size: int) -> torch.Tensor:
        return self._run_network(
            len(images), lambda rows: stretch_on_device(images.select_rows(rows), image_size, self._device, self._dtype)
        )

    def run_letterboxed(self, images: ImageBatch, crop_size: tuple[int, int]) -> torch.Tensor:
        return self._run_network(
            len(images),
            lambda rows: letterbox_on_device(images.select_rows(rows), crop_size, self._device, self._dtype),
        )

    def run_warped(self, squares: ImageBatch, warps: np.ndarray, crop_size: tuple[int, int]) -> torch.Tensor:
        return self._run_network(
            len(squares), lambda rows: warp_on_device(squares.select_rows(rows), warps[rows], crop_size, self._device)
        )

    @torch.no_grad()
    def _run_network(self, image_count: int, make_pixels: Callable[[slice], torch.Tensor]) -> torch.Tensor:
        starts = range(0, image_count, self._batch_size)
        outputs = [self._network(make_pixels(slice(start, start + self._batch_size))) for start in starts]
        return torch.cat(outputs).float()
