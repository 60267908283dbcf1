"""The orientation head's one forward pass, run by torch for training and by NumPy for inference."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load

from training.head import PATCH_COUNT, TOKEN_WIDTH, OrientationHead
from viewgraph.pose.prior import WEIGHTS_FILE, compute_orientation_logits

IMAGE_COUNT = 3
TOKENS = np.random.default_rng(0).normal(1, 2, (IMAGE_COUNT, 1 + PATCH_COUNT, TOKEN_WIDTH)).astype(np.float32)
LOG_ASPECT = np.log([0.5, 1, 3], dtype=np.float32)


@pytest.fixture
def head():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield OrientationHead(torch.from_numpy(TOKENS).flatten(0, 1))


def run_torch_head(head):
    return head(torch.from_numpy(TOKENS[:, 1:]), torch.arange(PATCH_COUNT), torch.from_numpy(LOG_ASPECT))


def test_numpy_logits_equal_torch_logits(head):
    expected, _, _ = run_torch_head(head.eval())
    actual = compute_orientation_logits(TOKENS, LOG_ASPECT, head.export_weights())
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-5)


def test_training_mode_is_stochastic(head):
    assert not torch.equal(run_torch_head(head)[0], run_torch_head(head)[0])


def test_azimuth_logits_have_gradient_for_every_exported_layer(head):
    azimuth_logits, _, _ = run_torch_head(head)
    azimuth_logits.square().sum().backward()
    for name, parameter in head.layers.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


def test_exported_tensors_have_packaged_names_and_shapes(head):
    expected = {name: tensor.shape for name, tensor in load(WEIGHTS_FILE.read_bytes()).items()}
    assert {name: tensor.shape for name, tensor in head.export_weights().items()} == expected


@pytest.mark.integration
def test_inference_modules_do_not_import_torch():
    code = "import sys, viewgraph.pose.prior, viewgraph.detection.calibration; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
