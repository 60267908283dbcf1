"""The runners, their precisions and devices, and VGG16 descriptors."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import DATA_DIRECTORY, needs_data
from hypothesis import given
from hypothesis import strategies as st

from viewgraph import Labeller, Settings
from viewgraph.backbones import loading
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import create_local_loader, load_runner
from viewgraph.backbones.networks import FusedVgg, load_network
from viewgraph.backbones.openvino_runner import openvino
from viewgraph.backbones.registry import DINOV2, VGG16
from viewgraph.backbones.torch_images import letterbox_on_device, stretch_on_device
from viewgraph.backbones.torch_runner import TorchRunner
from viewgraph.core.batches import map_in_background
from viewgraph.core.tensors import to_numpy
from viewgraph.core.vectors import compute_count_sketch
from viewgraph.detection.boxes import crop_to_boxes
from viewgraph.examples.render import render_random_vehicles
from viewgraph.features.letterboxed import VggExtractor
from viewgraph.images.batch import ImageBatch
from viewgraph.images.decoding import decode_image, letterbox_image, resize_image, stretch_image
from viewgraph.images.homography import IDENTITY_WARP, PlaneHypothesis, Turn, compute_homographies
from viewgraph.images.reading import load_image_record
from viewgraph.inference import predictor
from viewgraph.spark.runner import TaskRunner
from viewgraph.spark.session import open_session

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def load_local_runner(backbone, precision="auto"):
    return load_runner(prepare_backbone(backbone, precision), TaskResources())


def load_vgg_network():
    return load_network(VGG16, prepare_backbone(VGG16).torch_weights)


def compute_output_cosines(first_runner, second_runner, images):
    batch = ImageBatch.from_images(images)
    first_outputs = to_numpy(compute_count_sketch(first_runner.run_stretched(batch, 224)))
    second_outputs = to_numpy(compute_count_sketch(second_runner.run_stretched(batch, 224)))
    return (first_outputs * second_outputs).sum(1)


def render_square_images(count):
    return np.stack([letterbox_image(image, 224) for image, _ in render_random_vehicles(count, seed=5)])


# DINOv2's patch tokens of a flat background are mostly noise, so rendered images agree less than real ones.
@pytest.mark.integration
@pytest.mark.parametrize(("backbone", "min_cosine"), [(VGG16, 0.99), (DINOV2, 0.97)], ids=["vgg16", "dinov2"])
def test_default_precision_matches_fp32_on_rendered_images(backbone, min_cosine):
    images = render_square_images(4)
    cosines = compute_output_cosines(load_local_runner(backbone), load_local_runner(backbone, "fp32"), images)
    assert cosines.min() > min_cosine


@needs_data
@pytest.mark.integration
@pytest.mark.parametrize("backbone", [VGG16, DINOV2], ids=["vgg16", "dinov2"])
def test_default_precision_matches_fp32_on_real_images(backbone):
    paths = [
        path for name in ("cars", "pascal-chair") for path in sorted((DATA_DIRECTORY / name / "images").iterdir())[:8]
    ]
    images = np.stack([letterbox_image(decode_image(path.read_bytes()), 224) for path in paths])
    cosines = compute_output_cosines(load_local_runner(backbone), load_local_runner(backbone, "fp32"), images)
    assert cosines.mean() > 0.99


@pytest.mark.integration
def test_device_warps_match_opencv():
    aspect_ratio = 1.4
    cases = [
        (PlaneHypothesis(0, 0, 24), Turn(30)),
        (PlaneHypothesis(24, -12), Turn(-30)),
        (PlaneHypothesis(-12, 12, 24), Turn(0, 15)),
    ]
    warps = np.array([compute_homographies(plane, turn, aspect_ratio) for plane, turn in cases])
    squares = ImageBatch.from_images(render_square_images(2)).select_rows(np.array([1, 0, 1]))
    opencv_extractor = VggExtractor(load_local_runner(VGG16), "trimmed")
    torch_extractor = VggExtractor(load_local_runner(VGG16, "fp32"), "trimmed")

    expected = opencv_extractor.extract_warped_features(squares, [aspect_ratio] * 3, warps)
    actual = torch_extractor.extract_warped_features(squares, [aspect_ratio] * 3, warps)

    assert (actual * expected).sum(1).min() > 0.98


@given(st.lists(st.tuples(st.integers(16, 700), st.integers(16, 700)), min_size=1, max_size=3))
def test_device_letterboxing_matches_opencv(sizes):
    noise = np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)
    images = [cv2.resize(noise, size) for size in sizes]
    actual = letterbox_on_device(ImageBatch.from_images(images), (224, 160), "cpu", torch.float32).numpy()
    expected = [letterbox_image(image, 224)[32:-32] for image in images]
    assert np.abs(actual - expected).max() <= 1


@given(st.integers(0, 1000), st.booleans())
def test_device_crops_match_opencv(seed, is_mirrored):
    rng = np.random.default_rng(seed)
    noise = rng.integers(0, 256, (20, 20, 3), np.uint8)
    images = ImageBatch.from_images([cv2.resize(noise, size) for size in rng.integers(100, 640, (3, 2)).tolist()])
    starts = rng.uniform(0, 0.4, (2, 2))
    crops = crop_to_boxes(
        images.select_rows(np.array([2, 0])), np.hstack([starts, starts + rng.uniform(0.3, 0.6, (2, 2))])
    )
    letterboxed = letterbox_on_device(crops, (224, 224), "cpu", torch.float32).numpy()
    assert np.abs(letterboxed - [letterbox_image(crop, 224) for crop in crops.list_views()]).max() <= 1

    crops = crops.mirror_images() if is_mirrored else crops
    stretched = stretch_on_device(crops, 160, "cpu", torch.float32).numpy()
    assert np.abs(stretched - [stretch_image(crop, 160) for crop in crops.list_views()]).mean() < 1
    assert list(images.cache) == ["cpu"]  # the crops share one copy of the images


@pytest.mark.integration
def test_gpu_extraction_decodes_next_batch_during_inference_with_same_rows(monkeypatch):
    images = render_square_images(5)
    sources = [*render_square_images(2), b"not an image", *images[2:]]
    load_backbone = create_local_loader(Settings())
    second_batch_started = threading.Event()

    def decode_sources():
        for index, source in enumerate(sources):
            if index == 2:
                second_batch_started.set()
            yield load_image_record(SimpleNamespace(id=index), source)

    def load_backbone_after_decoding(backbone):
        assert second_batch_started.wait(10), "decoding waited for inference"
        return load_backbone(backbone)

    load_backbone_after_decoding.resources = load_backbone.resources

    def extract_batches(loader):
        feature_predictor = predictor.Predictor(loader, feature_settings=Settings().features, is_stored=True)
        return list(feature_predictor.predict_batches(decode_sources()))

    def select_columns(batches):
        return pd.concat(batches)[["id", "status", "thumbnail", "whole"]].fillna("").to_dict("list")

    expected_batches = extract_batches(load_backbone)
    second_batch_started.clear()
    monkeypatch.setattr(predictor, "uses_gpu", lambda _: True)  # the runner's own device does not change
    monkeypatch.setattr(predictor, "GPU_BATCH_SIZE", 2)

    batches = extract_batches(load_backbone_after_decoding)

    assert len(batches) == 3
    assert select_columns(batches) == select_columns(expected_batches)


def test_background_map_raises_error_at_failing_item():
    results = map_in_background(lambda divisor: 6 // divisor, [3, 0, 1])
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.integration
@pytest.mark.parametrize("padding", ["trimmed", "square"])
@pytest.mark.parametrize(("width", "height"), [(300, 100), (300, 200), (100, 200)])
def test_identity_warp_has_descriptor_of_unwarped_image(padding, width, height):
    extractor = VggExtractor(load_local_runner(VGG16), padding)
    image = resize_image(render_square_images(1)[0], width, height)
    squares = ImageBatch.from_images([letterbox_image(image, 224)])
    warped = extractor.extract_warped_features(squares, [width / height], IDENTITY_WARP[None])
    assert (warped == extractor.extract_features(ImageBatch.from_images([image]))).all()


@pytest.mark.integration
@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_fp16_matches_fp32(device_name):
    float16_runner = TorchRunner(load_vgg_network(), device_name, use_float16=True, thread_count=2)
    cosines = compute_output_cosines(float16_runner, load_local_runner(VGG16, "fp32"), render_square_images(1))
    assert cosines.min() > 0.999


@needs_cuda
@pytest.mark.integration
def test_fused_layers_match_unfused_layers():
    body = load_vgg_network().body.cuda()
    images = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0)).cuda()
    torch.testing.assert_close(FusedVgg(*body)(images), body(images), rtol=0.02, atol=0.02)


def test_fused_pooling_equals_max_pooling():
    feature_maps = torch.randn(2, 5, 8, 12, generator=torch.Generator().manual_seed(0))
    pooling = torch.nn.MaxPool2d(2)
    assert torch.equal(FusedVgg(pooling)(feature_maps), pooling(feature_maps))


@pytest.mark.integration
def test_fusion_applies_to_vgg16():
    assert FusedVgg.is_applicable(load_vgg_network().body)


@pytest.mark.parametrize(
    "layers",
    [
        [torch.nn.Conv2d(3, 3, 1)],
        [torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.ReLU()],
        [torch.nn.MaxPool2d(3, 2)],
    ],
    ids=["no activation", "batch normalization", "overlapping pooling"],
)
def test_fusion_does_not_apply_to_other_sequential_networks(layers):
    assert not FusedVgg.is_applicable(torch.nn.Sequential(*layers))


def test_second_labeller_reuses_compiled_networks(model, monkeypatch):
    (image,) = render_square_images(1)
    expected = Labeller(model).label(image)
    assert expected.node is not None
    monkeypatch.setattr(openvino.Core, "compile_model", lambda *_: pytest.fail("a network was compiled again"))
    assert Labeller(model).label(image) == expected


def test_loaded_runner_is_returned_without_lock_or_environment_copy(monkeypatch):
    monkeypatch.setattr(loading, "_runners", {})
    monkeypatch.setattr(loading, "_create_runner", lambda *_: object())
    runner = load_runner("files", TaskResources())
    monkeypatch.setattr(loading, "_loading_lock", None)
    monkeypatch.setattr(loading, "restore_environment", None)
    assert load_runner("files", TaskResources()) is runner


def test_worker_thread_counts_equal_task_cpu_count(spark):
    def has_task_thread_count(_):
        # The function is pickled to a worker, and must import these modules there.
        import cv2
        import faiss
        from threadpoolctl import threadpool_info

        from viewgraph.spark.worker import get_task_resources

        pool_sizes = [pool["num_threads"] for pool in threadpool_info()]
        return {cv2.getNumThreads(), faiss.omp_get_max_threads(), *pool_sizes} == {get_task_resources().thread_count}

    with TaskRunner(open_session(Settings(), None, spark)) as runner:
        assert list(runner.map_items("test", "items", [0], has_task_thread_count)) == [True]


@pytest.mark.integration
def test_telemetry_is_disabled_and_native_libraries_load_together():
    code = (
        "import faiss, viewgraph.backbones.conversion;"
        "import nncf.telemetry.wrapper as wrapper, openvino.tools.ovc.convert_impl as converter;"
        "print(type(wrapper.telemetry) is wrapper.NNCFTelemetry, converter.tm.__name__)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split()[-2:] == ["False", "openvino.tools.ovc.telemetry_stub"]
