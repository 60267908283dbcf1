"""The forward pass of the orientation head, shared by inference (NumPy or torch) and training.

The head classifies the object part in each patch, pools the parts by position, and predicts the azimuth from that
spatial layout. The keys of `weights` are the tensor names in `prior.safetensors`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from viewgraph.core.tensors import Array, compute_sigmoid


class LayerFunctions(Protocol):
    """The subset of `torch.nn.functional` that the head needs. Every other operation is common to both libraries."""

    def linear(self, inputs: Array, weight: Array, bias: Array, /) -> Array: ...
    def relu(self, inputs: Array, /) -> Array: ...
    def sigmoid(self, inputs: Array, /) -> Array: ...


class ArrayLayerFunctions:
    def linear(self, inputs: Array, weight: Array, bias: Array) -> Array:
        return inputs @ weight.T + bias

    def relu(self, inputs: Array) -> Array:
        return inputs.clip(min=0)

    def sigmoid(self, inputs: Array) -> Array:
        return compute_sigmoid(inputs)


class HeadOutput(NamedTuple):
    azimuth_logits: Array  # (n, 72)
    mask_logits: Array  # (n, k, 1) for whether each patch shows the object
    part_features: Array  # (n, k, 128)


def run_head(
    functions: LayerFunctions,
    weights: Mapping[str, Array],
    patch_tokens: Array,
    position_basis: Array,
    log_aspect: Array,
    *,
    embedding_noise: Array | None = None,
    apply_dropout: Callable[[Array], Array] | None = None,
) -> HeadOutput:
    """Run the head on (n, k, 384) `patch_tokens` and (n,) `log_aspect`, the logarithm of width over height.

    `position_basis` is (k, 6): the rows of the stored tensor "moments" for those k patches. Training passes two
    regularizers: `embedding_noise`, (n, 1, 128), is added to the patch embeddings, and `apply_dropout` is applied to
    the pooled layout.
    """

    def apply_layer(name: str, inputs: Array) -> Array:
        return functions.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

    embeddings = apply_layer("embed", patch_tokens) + apply_layer("place", position_basis)
    if embedding_noise is not None:
        embeddings = embeddings + embedding_noise
    part_features = functions.relu(apply_layer("parts", functions.relu(embeddings)))

    mask_logits = apply_layer("mask", part_features)
    patch_weights = 2 * functions.sigmoid(mask_logits)
    layout = position_basis.T @ (part_features * patch_weights) / (patch_weights.sum(1, keepdims=True) + 1e-6)
    layout = layout.reshape(len(patch_tokens), weights["hidden.weight"].shape[1])
    if apply_dropout is not None:
        layout = apply_dropout(layout)

    hidden = apply_layer("hidden", layout) + apply_layer("aspect", log_aspect[:, None])
    return HeadOutput(apply_layer("bins", functions.relu(hidden)), mask_logits, part_features)
