"""The choice of a device, the discovery of GPUs, and the libraries that a platform lacks or cannot load together."""

import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import FEW_VIEWS_SETTINGS, REPOSITORY_ROOT
from packaging.requirements import Requirement

import viewgraph
from viewgraph.backbones import device
from viewgraph.backbones.device import DeviceChoice, choose_device
from viewgraph.backbones.loading import LocalBackboneLoader, create_local_loader
from viewgraph.backbones.registry import STUDENT_TRUNK
from viewgraph.instances import enrollment, reconstruction
from viewgraph.jobs import enroll as enroll_job

UUIDS = [f"{index}" * 8 + "-aaaa-bbbb-cccc-dddddddddddd" for index in range(4)]
NVIDIA_SMI_OUTPUT = f"""GPU 0: NVIDIA A100 (UUID: GPU-{UUIDS[0]})
  MIG 3g.20gb     Device  0: (UUID: MIG-{UUIDS[1]})
  MIG 3g.20gb     Device  1: (UUID: MIG-{UUIDS[2]})
GPU 1: NVIDIA A100 (UUID: GPU-{UUIDS[3]})
"""


@pytest.fixture(autouse=True)
def uncached_choice():
    choose_device.cache_clear()
    yield
    choose_device.cache_clear()


@pytest.fixture
def gpus(monkeypatch):
    """Four simulated GPUs, whose compute capability can be changed."""
    state = SimpleNamespace(capability=(8, 9))
    monkeypatch.setattr("os.environ", {name: value for name, value in os.environ.items() if "CUDA" not in name})
    monkeypatch.setattr(device, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=UUIDS[index]))
    return state


@pytest.mark.parametrize(
    ("visible_devices", "address", "expected"),
    [
        (None, "3", "cuda:3"),
        ("4,5,6,7", "6", "cuda:2"),
        ("2,3,0,1", "2", "cuda:0"),
        (None, f"GPU-{UUIDS[2]}", "cuda:2"),
        (f"GPU-{UUIDS[3]},GPU-{UUIDS[0]}", f"GPU-{UUIDS[0]}", "cuda:1"),
    ],
)
def test_device_follows_task_gpu_address(gpus, visible_devices, address, expected):
    if visible_devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
    assert choose_device("auto", address) == DeviceChoice(expected)


def test_mig_instance_becomes_only_visible_device(gpus):
    assert choose_device("auto", f"MIG-{UUIDS[1]}") == DeviceChoice("cuda:0")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == f"MIG-{UUIDS[1]}"


@pytest.mark.parametrize("address", ["7", "GPU-ffffffff"])
def test_invisible_gpu_is_not_mapped_to_another(gpus, address):
    name, reason = choose_device("auto", address)
    assert name == "cpu" and address in reason


@pytest.mark.parametrize(
    ("capability", "has_kernels"), [((7, 0), False), ((8, 6), True), ((10, 0), False), ((13, 0), True)]
)
def test_gpu_without_kernels_falls_back_with_warning_unless_setting_overrides(gpus, caplog, capability, has_kernels):
    gpus.capability = capability
    with caplog.at_level(logging.WARNING, "viewgraph"):
        assert choose_device().name.startswith("cuda") == has_kernels
    assert ("no kernels" in caplog.text) != has_kernels
    assert choose_device("cuda:1").name == "cuda:1" and choose_device("cpu").name == "cpu"


def test_missing_gpu_gives_reason_if_assigned_and_error_if_requested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no CUDA device" in choose_device("auto", "0").fallback_reason
    with pytest.raises(viewgraph.UserError, match="device=cuda cannot be used"):
        choose_device("cuda")


@pytest.mark.integration
def test_runner_description_gives_reason_for_fallback(gpus):
    gpus.capability = (7, 0)
    load_backbone = LocalBackboneLoader("auto", None, device.TaskResources(1, "2"))
    assert load_backbone(STUDENT_TRUNK).description.startswith("cpu int8; no GPU: PyTorch")


def test_device_setting_is_validated_and_not_stored():
    settings = viewgraph.load_settings(overrides={"device": "CUDA:1"})
    assert create_local_loader(settings).resources.device == "cuda:1" and "device" not in settings.dump_stored_values()
    with pytest.raises(viewgraph.UserError, match="Setting device"):
        viewgraph.load_settings(overrides={"device": "tpu"})


@pytest.mark.integration
def test_driver_on_library_path_is_found(tmp_path):
    shutil.copy(
        next(iter(sorted((REPOSITORY_ROOT / ".venv").glob("lib/*/site-packages/psutil/*.so")))),
        tmp_path / "libcuda.so.1",
    )
    code = "from viewgraph.backbones.device import _has_cuda_driver; print(_has_cuda_driver())"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PATH": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "True\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({}, [f"MIG-{UUIDS[1]}", f"MIG-{UUIDS[2]}", f"GPU-{UUIDS[3]}"]),
    ],
)
def test_discovery_script_lists_usable_gpus(tmp_path, variables, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat <<'END'\n{NVIDIA_SMI_OUTPUT}END\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | variables
    output = subprocess.check_output([REPOSITORY_ROOT / "conf" / "find-gpus.sh"], env=environment)
    assert json.loads(output) == {"name": "gpu", "addresses": expected}


ISOLATION_CODE = """
import sys, tempfile, pathlib, viewgraph
from viewgraph.core import isolation
from viewgraph.backbones.loading import create_local_loader
from viewgraph.instances.enrollment import enroll_object
isolation.NEEDS_ISOLATION = True
settings = viewgraph.load_settings(overrides={"features.precision": "fp32"})
enroll_object([sys.argv[1]], pathlib.Path(sys.argv[2]), 16, 0, create_local_loader(settings))
print(viewgraph.Labeller(sys.argv[3], settings).label(sys.argv[4]).node is not None)
list_libraries = lambda: [name for name in ("faiss", "torch", "pycolmap") if name in sys.modules]
print(*list_libraries())
for library in ("torch", "pycolmap"):
    print(*isolation.call_isolated(library, list_libraries))
"""


def test_openmp_libraries_share_no_process_on_macos(videos, model, example, tmp_path):
    video = sorted((videos / "objects").glob("*.mp4"))[0]
    arguments = [video, tmp_path, model.path, example / "images" / "vehicle-0001.jpg"]
    output = subprocess.check_output([sys.executable, "-c", ISOLATION_CODE, *arguments], text=True)
    assert output.splitlines() == ["True", "faiss", "torch", "pycolmap"]
    assert json.loads((tmp_path / "facts.json").read_text())["views"] > 3


def test_pycolmap_is_not_required_on_linux_arm():
    (marker,) = (
        item.marker for item in map(Requirement, importlib.metadata.requires("viewgraph")) if item.name == "pycolmap"
    )
    assert not marker.evaluate({"sys_platform": "linux", "platform_machine": "aarch64"})
    assert marker.evaluate({"sys_platform": "darwin", "platform_machine": "arm64"})


def test_auto_recognizes_gallery_enrolled_without_pycolmap(spark, videos, format_1, tmp_path, monkeypatch):
    for module in (enrollment, reconstruction, enroll_job, sys.modules["viewgraph.instances.colmap"]):
        monkeypatch.setattr(module, "has_pycolmap", lambda: False)
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    load_backbone = create_local_loader(FEW_VIEWS_SETTINGS)
    # The tasks run in this process, where pycolmap cannot be imported.
    monkeypatch.setattr(enroll_job, "distribute_weights", lambda *_: load_backbone)
    monkeypatch.setattr(
        "viewgraph.spark.runner.TaskRunner.map_items", lambda _, __, ___, items, task, *____: map(task, items)
    )
    (video,) = (videos / "objects").glob("third.*")
    (tmp_path / "objects").mkdir()
    shutil.copy(video, tmp_path / "objects")

    gallery = viewgraph.enroll(tmp_path / "objects", tmp_path / "gallery", FEW_VIEWS_SETTINGS)

    assert "pycolmap was not installed" in gallery.objects[0]["doubts"][0]
    assert viewgraph.Recognizer(gallery).recognize(videos / "clips" / "near.mp4").object == "third"
    with pytest.raises(viewgraph.UserError, match="needs pycolmap"):
        viewgraph.recognize(format_1 / "gallery", videos / "clips" / "near.mp4", method="3d-3d")
