"""Shards of rendered training examples, cached on disk as DINOv2 tokens."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from training.families import FAMILIES
from training.families.creatures import add_bystanders
from training.model import MeshBuilder
from training.scene import SceneRenderer, TrainingExample
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import load_runner
from viewgraph.backbones.registry import DINOV2
from viewgraph.core.tensors import to_numpy
from viewgraph.images.batch import ImageBatch

SHARD_SIZE = 500
BYSTANDER_PROBABILITY = 0.2


def generate_examples(seed: int, shard_index: int) -> Iterator[tuple[str, float, TrainingExample]]:
    """Yield SHARD_SIZE tuples of a family name, an azimuth in degrees and an example. Each shard has its own seed."""
    rng = np.random.default_rng([seed, shard_index])
    renderer = SceneRenderer()
    weights = np.array([family.weight for family in FAMILIES])
    for family_index in rng.choice(len(FAMILIES), SHARD_SIZE, p=weights / weights.sum()):
        family = FAMILIES[family_index]
        mesh = MeshBuilder(rng)
        azimuth = rng.uniform(0, 360)
        family.make_mesh(mesh)
        if not mesh.is_airborne and family.name != "person" and mesh.sample_bernoulli(BYSTANDER_PROBABILITY):
            add_bystanders(mesh)
        yield family.name, azimuth, renderer.render_example(mesh, azimuth)


def ensure_shard(cache_directory: Path, seed: int, shard_index: int) -> Path:
    """Return the shard's path, after rendering it if it is missing. Empty the cache after changing the renderer."""
    path = cache_directory / f"seed-{seed}-shard-{shard_index:03}.npz"
    if path.exists():
        return path
    family_names, azimuths, examples = zip(*generate_examples(seed, shard_index), strict=True)
    runner = load_runner(prepare_backbone(DINOV2), TaskResources(thread_count=1))
    tokens = to_numpy(
        runner.run_stretched(ImageBatch.from_images([example.image for example in examples]), DINOV2.image_size)
    )
    cache_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".part")
    with temporary_path.open("wb") as file:
        np.savez(
            file,
            tokens=tokens.astype(np.float16),
            log_aspect=np.array([example.log_aspect for example in examples], np.float32),
            patches=np.array([example.patches for example in examples], np.float16),
            azimuth=np.array(azimuths, np.float32),
            family=np.array(family_names),
        )
    temporary_path.rename(path)
    return path
