"""One registry entry is enough to fetch, identify, convert, run and distribute a backbone."""

import hashlib
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import viewgraph
from viewgraph.backbones import registry
from viewgraph.backbones.calibration_images import load_calibration_images
from viewgraph.backbones.checkpoints import Checkpoint
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import create_local_loader, run_stretched
from viewgraph.backbones.registry import BACKBONES, DINOV2, SIGLIP, STUDENT_TRUNK, VGG16, Backbone, register_backbone
from viewgraph.backbones.weights import PRIOR_WEIGHTS, get_weights_digest, make_weights_key
from viewgraph.core.tensors import to_numpy
from viewgraph.images.batch import ImageBatch
from viewgraph.storage.downloads import compute_checksum

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 160, 160, 3), np.uint8)
# Runs the backbone as an executor with `--ship-env cpu` does: from a pickle and from copied files, with no torch.
EXECUTOR_CODE = """
import pathlib, pickle, sys
sys.modules.update(torch=None, torchvision=None, timm=None, transformers=None)
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.loading import load_runner
files, images = pickle.load(sys.stdin.buffer)
runner = load_runner(files.replace_directory(pathlib.Path.cwd()), TaskResources(thread_count=1))
pickle.dump(runner.run_stretched(images, 160), sys.stdout.buffer)
"""


@pytest.fixture
def empty_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "BACKBONES", [])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))


def write_checkpoint(weights_directory, repository, tensors):
    path = weights_directory / repository / "model.safetensors"
    path.parent.mkdir(parents=True)
    save_file(tensors, path)
    return Checkpoint(repository, "0" * 40, {path.name: compute_checksum(path)})


def write_random_timm_checkpoint(weights_directory, model_name):
    """Return the checkpoint of a timm model with random weights, and the model's features of IMAGES."""
    import timm  # slow to import, and only integration tests need it
    import torch

    torch.manual_seed(0)
    model = timm.create_model(model_name).eval()
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    inputs = (IMAGES / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.inference_mode():
        features = model.forward_features(torch.tensor(inputs, dtype=torch.float32).permute(0, 3, 1, 2))
    return write_checkpoint(weights_directory, f"timm/{model_name}", tensors), features.numpy()


def run_backbone(backbone, weights_directory, precision):
    settings = viewgraph.load_settings(overrides={"weights": str(weights_directory), "features.precision": precision})
    return to_numpy(run_stretched(create_local_loader(settings), backbone, ImageBatch.from_images(IMAGES)))


def run_backbone_without_torch(backbone, weights_directory, executor_directory):
    files = prepare_backbone(backbone, "auto", weights_directory)
    executor_directory.mkdir()
    for path in files.paths:
        shutil.copy(path, executor_directory)
    command = [sys.executable, "-c", EXECUTOR_CODE]
    request = pickle.dumps((files, ImageBatch.from_images(IMAGES)))
    return pickle.loads(subprocess.check_output(command, input=request, cwd=executor_directory))


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.integration
@pytest.mark.parametrize("model_name", ["test_vit.r160_in1k", "test_resnet.r160_in1k"])
def test_registered_timm_backbone_runs_in_each_runtime(empty_registry, tmp_path, model_name):
    weights_directory = tmp_path / "weights"
    checkpoint, expected = write_random_timm_checkpoint(weights_directory, model_name)

    backbone = register_backbone(Backbone(name="tiny", checkpoint=checkpoint, image_size=160))

    executor_features = run_backbone_without_torch(backbone, weights_directory, tmp_path / "executor")
    assert compute_relative_error(executor_features, expected) < 0.05
    assert compute_relative_error(run_backbone(backbone, weights_directory, "auto"), expected) < 0.05
    assert compute_relative_error(run_backbone(backbone, weights_directory, "fp32"), expected) < 1e-4


def test_registered_backbone_is_fetched_and_has_weights_key(empty_registry, tmp_path, monkeypatch):
    checkpoint = write_checkpoint(tmp_path / "hub", "timm/tiny", {"weight": np.ones(3)})
    cached_path = tmp_path / "hub" / "timm/tiny/model.safetensors"
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: str(cached_path))
    monkeypatch.setattr("viewgraph.jobs.fetch.fetch_jars", lambda *_: [])

    backbone = register_backbone(Backbone(name="tiny", checkpoint=checkpoint, image_size=160))
    viewgraph.fetch(tmp_path / "weights")

    assert checkpoint.fetch_weights(tmp_path / "weights").read_bytes() == cached_path.read_bytes()
    digest = hashlib.sha256(cached_path.read_bytes()).hexdigest()[:16]
    assert get_weights_digest(backbone) == get_weights_digest("timm/tiny") == digest
    assert make_weights_key([backbone]) == make_weights_key(["timm/tiny"]) == [("timm/tiny", digest)]


def test_registry_rejects_conflicting_entries(empty_registry):
    register_backbone(DINOV2)
    with pytest.raises(ValueError, match="name='dinov2' and image_size=224 is already registered"):
        register_backbone(replace(DINOV2, checkpoint=SIGLIP.checkpoint))
    with pytest.raises(ValueError, match="another revision"):
        register_backbone(replace(DINOV2, name="other", checkpoint=replace(DINOV2.checkpoint, revision="0" * 40)))
    assert registry.BACKBONES == [DINOV2]


def test_pickled_entries_find_their_dictionary_keys():
    indices = {backbone: index for index, backbone in enumerate(BACKBONES)}
    assert pickle.loads(pickle.dumps(indices)) == indices


def test_registered_weights_add_no_part_to_format_1_keys():
    format_1_backbones = [backbone for backbone in BACKBONES if backbone != STUDENT_TRUNK]
    assert make_weights_key([*format_1_backbones, PRIOR_WEIGHTS]) == []


def test_registry_imports_no_runtime_or_download_library():
    code = "import sys, viewgraph.backbones.files; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "timm", "transformers", "openvino", "pooch", "huggingface_hub"}.isdisjoint(modules)


@pytest.mark.integration
@pytest.mark.parametrize("backbone", [VGG16, DINOV2], ids=["vgg16", "dinov2"])
def test_timm_normalization_equals_that_of_stored_features(backbone):
    import timm  # slow to import, and only integration tests need it

    config = timm.get_pretrained_cfg(backbone.checkpoint.repository.removeprefix("timm/"))
    assert (config.mean, config.std) == VGG16.normalization == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def test_calibration_vehicles_are_unchanged():
    images = np.stack(load_calibration_images(224))
    assert images.shape == (32, 224, 224, 3)
    assert hashlib.sha256(images[:24].tobytes()).hexdigest()[:16] == "b9c2ff7388d8e841"
