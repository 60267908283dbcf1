"""Render objects, train the orientation prior on them, and write its weights. Requires a C compiler, `cc`."""

import argparse
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import Tensor
from torch.nn import functional

from training.dataset import SHARD_SIZE, ensure_shard
from training.families import FAMILIES
from training.head import HARMONIC_COUNT, PATCH_COUNT, SURFACE_WIDTH, TOKEN_WIDTH, OrientationHead
from viewgraph.core.angles import BIN_CENTRES_DEGREES
from viewgraph.pose.prior import WEIGHTS_FILE, compute_orientation_logits

SHARD_COUNT = 24
STEP_COUNT = 1200
BATCH_SIZE = 64
SAMPLED_PATCH_COUNT = 96  # in each step
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
LOG_ASPECT_NOISE_SCALE = 0.1
TARGET_CONCENTRATION = 25  # of the von Mises targets: a standard deviation of about 12°
MIN_VISIBLE_FRACTION = 0.03  # an object that covers less of its image is occluded, so its label would be noise
STANDARDIZATION_SAMPLE_SIZE = 500
VERIFICATION_SAMPLE_SIZE = 256
MAX_LOGIT_ERROR = 0.05  # from rounding the weights to float16

PACKAGED_WEIGHTS_PATH = Path(str(WEIGHTS_FILE))

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSet:
    tokens: Tensor  # (n, 257, 384) bfloat16
    log_aspect: Tensor  # (n,)
    patch_targets: Tensor  # (n, 256, 7) as in TrainingExample.patches
    azimuth_radians: Tensor  # (n,)
    family_names: np.ndarray  # (n,)


def load_shards(paths: Sequence[Path]) -> TrainingSet:
    def concatenate_arrays(name: str) -> np.ndarray:
        return np.concatenate([np.load(path)[name] for path in paths])

    tokens = torch.empty(len(paths), SHARD_SIZE, 1 + PATCH_COUNT, TOKEN_WIDTH, dtype=torch.bfloat16)
    for index, path in enumerate(paths):
        tokens[index] = torch.from_numpy(np.load(path)["tokens"])
    return TrainingSet(
        tokens=tokens.flatten(0, 1),
        log_aspect=torch.tensor(concatenate_arrays("log_aspect")),
        patch_targets=torch.tensor(concatenate_arrays("patches")).float(),
        azimuth_radians=torch.tensor(concatenate_arrays("azimuth")).deg2rad(),
        family_names=concatenate_arrays("family"),
    )


def _compute_loss(
    azimuth_logits: Tensor,
    mask_logits: Tensor,
    auxiliary_outputs: Tensor,
    azimuth_radians: Tensor,
    patch_targets: Tensor,
) -> Tensor:
    """Return the azimuth loss plus three losses per patch: for the mask, the surface and the azimuth's harmonics."""
    bin_offsets = torch.tensor(BIN_CENTRES_DEGREES).float().deg2rad() - azimuth_radians[:, None]
    visible_fractions = patch_targets[..., 0]
    phases = azimuth_radians[:, None] * torch.arange(1, HARMONIC_COUNT + 1)
    harmonics = torch.cat([phases.cos(), phases.sin()], 1)
    surface_errors = (auxiliary_outputs[..., :SURFACE_WIDTH] - patch_targets[..., 1:]).square().sum(2)
    harmonic_errors = (auxiliary_outputs[..., SURFACE_WIDTH:] - harmonics[:, None]).square().sum(2)

    azimuth_loss = functional.cross_entropy(azimuth_logits, (TARGET_CONCENTRATION * bin_offsets.cos()).softmax(1))
    mask_loss = functional.binary_cross_entropy_with_logits(mask_logits, (2 * visible_fractions).clamp(max=1))
    auxiliary_loss = ((2 * surface_errors + harmonic_errors) * visible_fractions).sum() / visible_fractions.sum()
    return azimuth_loss + 2 * mask_loss + auxiliary_loss


def _compute_batch_loss(head: OrientationHead, training_set: TrainingSet, eligible_rows: Tensor) -> Tensor:
    """Return the loss on a random batch of `eligible_rows`, with a random subset of the patches."""
    rows = eligible_rows[torch.randint(len(eligible_rows), (BATCH_SIZE,))]
    patch_indices = torch.randperm(PATCH_COUNT)[:SAMPLED_PATCH_COUNT]
    token_indices = (rows[:, None] * (1 + PATCH_COUNT) + 1 + patch_indices).flatten()
    tokens = training_set.tokens.flatten(0, 1).index_select(0, token_indices).unflatten(0, (BATCH_SIZE, -1))
    log_aspect = training_set.log_aspect[rows] + LOG_ASPECT_NOISE_SCALE * torch.randn(BATCH_SIZE)
    with torch.autocast("cpu", torch.bfloat16):
        azimuth_logits, mask_logits, auxiliary_outputs = head(tokens, patch_indices, log_aspect)
    patch_targets = training_set.patch_targets[rows[:, None], patch_indices]
    azimuth_radians = training_set.azimuth_radians[rows]
    return _compute_loss(azimuth_logits, mask_logits, auxiliary_outputs, azimuth_radians, patch_targets)


def train_head(training_set: TrainingSet, seed: int, excluded_families: Collection[str] = ()) -> OrientationHead:
    torch.manual_seed(seed)
    is_included = torch.tensor(~np.isin(training_set.family_names, list(excluded_families)))
    is_visible = training_set.patch_targets[..., 0].mean(1) > MIN_VISIBLE_FRACTION
    eligible_rows = torch.where(is_included & is_visible)[0]
    sample_rows = eligible_rows[:STANDARDIZATION_SAMPLE_SIZE]
    head = OrientationHead(training_set.tokens[sample_rows, 1:].flatten(0, 1).float())
    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEP_COUNT, pct_start=0.1)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        _compute_batch_loss(head, training_set, eligible_rows).backward()
        optimizer.step()
        scheduler.step()
    return head.eval()


def save_weights(head: OrientationHead, training_set: TrainingSet, path: Path) -> float:
    """Write float16 weights to `path` if inference with them reproduces `head`. Return the largest error in a logit."""
    weights = {name: tensor.astype(np.float16) for name, tensor in head.export_weights().items()}
    tokens = training_set.tokens[:VERIFICATION_SAMPLE_SIZE].float()
    log_aspect = training_set.log_aspect[:VERIFICATION_SAMPLE_SIZE]
    with torch.no_grad():
        expected = head(tokens[:, 1:], torch.arange(PATCH_COUNT), log_aspect)[0].numpy()
    actual = compute_orientation_logits(tokens.numpy(), log_aspect.numpy(), weights)
    np.testing.assert_allclose(actual, expected, atol=MAX_LOGIT_ERROR)
    save_file(weights, path)
    return float(np.abs(actual - expected).max())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="directory for the rendered examples' tokens, 100 MB a shard")
    parser.add_argument("--out", type=Path, default=PACKAGED_WEIGHTS_PATH, help="path of the weights file to write")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int, default=SHARD_COUNT, help=f"number of shards of {SHARD_SIZE} images")
    family_names = [family.name for family in FAMILIES]
    parser.add_argument("--without", nargs="+", default=[], choices=family_names, help="families to exclude")
    arguments = parser.parse_args()
    if arguments.without and arguments.out == PACKAGED_WEIGHTS_PATH:
        parser.error("--without requires --out, so that the packaged weights are not overwritten")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    torch.set_num_threads(1)  # the rounding of a sum depends on the thread count

    shard_paths = []
    for shard_index in range(arguments.shards):
        logger.info("Preparing shard %d of %d", shard_index + 1, arguments.shards)
        shard_paths.append(ensure_shard(arguments.cache, arguments.seed, shard_index))
    training_set = load_shards(shard_paths)
    head = train_head(training_set, arguments.seed, arguments.without)
    max_error = save_weights(head, training_set, arguments.out)
    logger.info("Wrote %s. NumPy and torch logits differ by at most %.4f.", arguments.out, max_error)


if __name__ == "__main__":
    main()
