"""Fit the Fisher vector's Gaussian mixture to rendered images: python -m training.fit_fisher

One mixture serves every collection, so that an image's stored features stay valid when others are added or removed.
"""

from itertools import islice

import numpy as np
from safetensors.numpy import save_file
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from training.dataset import generate_examples
from viewgraph.features.classic import MIXTURE_FILE, compute_dense_sift, compute_local_vectors

IMAGE_COUNT = 200
DESCRIPTOR_COUNT = 60_000
# With 2 position coordinates appended, the gradients in each mean and standard deviation have 4,096 dimensions in all.
GAUSSIAN_COUNT = 32
PCA_DIMENSION_COUNT = 62


def sample_descriptors() -> tuple[np.ndarray, np.ndarray]:
    """Return DESCRIPTOR_COUNT random dense SIFT descriptors of rendered images, and their positions."""
    examples = islice(generate_examples(0, 0), IMAGE_COUNT)
    sift_results = [compute_dense_sift(example.image) for _, _, example in examples]
    descriptors, positions = map(np.concatenate, zip(*sift_results, strict=True))
    indices = np.random.default_rng(0).permutation(len(positions))[:DESCRIPTOR_COUNT]
    return descriptors[indices], positions[indices]


def main() -> None:
    descriptors, positions = sample_descriptors()
    pca = PCA(PCA_DIMENSION_COUNT, random_state=0).fit(descriptors)
    local_vectors = compute_local_vectors(descriptors, positions, pca.mean_, pca.components_.T)
    mixture = GaussianMixture(GAUSSIAN_COUNT, covariance_type="diag", reg_covar=1e-4, random_state=0)
    mixture.fit(local_vectors.astype(float))
    tensors = {
        "mean": pca.mean_,
        "axes": pca.components_.T,
        "weights": mixture.weights_,
        "means": mixture.means_,
        "variances": mixture.covariances_,
    }
    save_file({name: np.array(values, np.float32, order="C") for name, values in tensors.items()}, str(MIXTURE_FILE))


if __name__ == "__main__":
    main()
