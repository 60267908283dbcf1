"""The choice of the device on which a process runs the networks."""

import ctypes
import importlib.util
import logging
import os
import platform
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from viewgraph.core.errors import UserError
from viewgraph.core.isolation import call_isolated

logger = logging.getLogger(__name__)

APPLE_GPU_WORKER_COUNT = 4
WORKER_GPU_BYTES = 3 * 2**30  # a worker's networks, one batch and its CUDA context
FALLBACK_SEPARATOR = "; no GPU: "  # in a runner's description, before the reason


@dataclass(frozen=True)
class TaskResources:
    """The threads and the device that a process may use."""

    thread_count: int | None = None  # None in the caller's own process, whose thread settings must not change
    gpu_address: str | None = None  # assigned by Spark, if it schedules GPUs
    device: str = "auto"  # the setting
    stream_count: int = 1  # how many threads run networks at once; on a CPU they divide the cores among them


class DeviceChoice(NamedTuple):
    name: str  # torch's: "cpu", "mps" or "cuda:INDEX"
    fallback_reason: str | None = None  # why a GPU that is present or assigned is not used


class UnusableGpuError(Exception):
    """The message says why."""


@cache
def choose_device(setting: str = "auto", gpu_address: str | None = None) -> DeviceChoice:
    """Return the device for the `setting` device and, if Spark assigned one, the GPU at `gpu_address`.

    With "auto", an unusable GPU gives the CPU and a warning. With a GPU as `setting`, it raises UserError.
    """
    is_apple_silicon = platform.system() == "Darwin" and platform.machine() == "arm64"
    # Importing torch costs seconds and memory in every worker, so it is skipped on a machine with no GPU driver.
    if setting == "cpu" or (setting == "auto" and not (gpu_address or is_apple_silicon or _has_cuda_driver())):
        return DeviceChoice("cpu")
    try:
        if not importlib.util.find_spec("torch"):
            raise UnusableGpuError("PyTorch is not installed, as with `--ship-env cpu`")
        if setting == "mps" or (setting == "auto" and is_apple_silicon):
            return DeviceChoice(call_isolated("torch", _find_apple_gpu))
        return DeviceChoice(_find_cuda_gpu(setting, gpu_address))
    except UnusableGpuError as error:
        if setting != "auto":
            raise UserError(f"The setting device={setting} cannot be used: {error}.") from None
        logger.warning("The networks run on the CPU: %s.", error)
        return DeviceChoice("cpu", str(error))


def get_max_worker_count(core_count: int, setting: str) -> int:
    """Return how many workers this machine's GPUs can serve, or `core_count` if the `setting` device gives a CPU."""
    device_name = choose_device(setting).name
    if device_name == "cpu":
        return core_count
    if device_name == "mps":
        return APPLE_GPU_WORKER_COUNT
    import torch  # only on a machine with a GPU

    # One worker cannot decode images fast enough to saturate a GPU, so as many share it as fit in its memory.
    workers_per_gpu = max(1, torch.cuda.get_device_properties(device_name).total_memory // WORKER_GPU_BYTES)
    return workers_per_gpu * (1 if ":" in setting else torch.cuda.device_count())


def _has_cuda_driver() -> bool:
    """Ask the dynamic loader, which unlike `ctypes.util.find_library` always searches LD_LIBRARY_PATH."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _find_apple_gpu() -> str:
    import torch

    if not torch.backends.mps.is_available():
        raise UnusableGpuError("PyTorch finds no Apple GPU")
    return "mps"


def _find_cuda_gpu(setting: str, gpu_address: str | None) -> str:
    import torch

    if gpu_address and gpu_address.startswith("MIG-") and not torch.cuda.is_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_address  # a process can enumerate only one MIG instance
    if not torch.cuda.is_available():
        raise UnusableGpuError(f"PyTorch {torch.__version__} finds no CUDA device")
    device_count = torch.cuda.device_count()
    if ":" in setting:
        index = int(setting.removeprefix("cuda:"))
    else:
        index = os.getpid() % device_count if gpu_address is None else _get_visible_index(gpu_address)
    if index >= device_count:
        raise UnusableGpuError(f"GPU {index} is not among the {device_count} that are visible")
    if setting == "auto" and not _has_kernels(index):
        major, minor = torch.cuda.get_device_capability(index)
        raise UnusableGpuError(f"PyTorch {torch.__version__} has no kernels for compute capability {major}.{minor}")
    return f"cuda:{index}"


def _get_visible_index(gpu_address: str) -> int:
    """Return torch's index of a GPU that Spark names by its index on the machine or by its UUID."""
    import torch

    visible_addresses = [address.strip() for address in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if gpu_address in visible_addresses:
        return visible_addresses.index(gpu_address)
    if gpu_address.isdecimal():
        return int(gpu_address)
    for index in range(torch.cuda.device_count()):
        if f"GPU-{torch.cuda.get_device_properties(index).uuid}".startswith(gpu_address):
            return index
    if gpu_address.startswith("MIG-"):  # an earlier task bound this worker to another instance
        return 0
    raise UnusableGpuError(f"Spark assigned the GPU {gpu_address!r}, which is not visible to this process")


def _has_kernels(index: int) -> bool:
    """Return whether torch has binary code for the GPU's generation, or PTX that the driver can compile for it."""
    import torch

    if not torch.version.cuda:  # AMD's GPUs, which torch also names "cuda"
        return True
    major, minor = torch.cuda.get_device_capability(index)
    for architecture in torch.cuda.get_arch_list():  # such as "sm_86", "sm_90a" or "compute_120"
        kind, _, version = architecture.partition("_")
        compiled_major, compiled_minor = divmod(int(version.rstrip("af")), 10)
        if (compiled_major, compiled_minor) <= (major, minor) and (kind == "compute" or compiled_major == major):
            return True
    return False
