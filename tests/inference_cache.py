"""A Spark worker daemon that caches the outputs of OpenVINO on disk, for the tests' shared Spark session.

Most of the suite's time would go to running the same networks on the same rendered images. An output is keyed by the
converted network's content, OpenVINO's version and options, and the input's bytes, so any change to one of these runs
the network again. Jobs in a subprocess, and inference in the test process itself, do not use this cache.
"""

import functools
import hashlib
import os
import tempfile

import platformdirs
from pyspark import daemon

CACHE_DIRECTORY = platformdirs.user_cache_path("viewgraph-ci") / "inference"


class CachingRequest:
    """The part of `openvino.InferRequest` that `OpenVinoRunner` uses. It compiles the network on the first miss."""

    def __init__(self, create_request, network_key):
        self._get_request = functools.cache(create_request)
        self._network_key = network_key

    def infer(self, batch, **_options):
        import numpy as np  # the daemon must start no thread before it forks

        key = hashlib.sha256(f"{self._network_key}{batch.shape}{batch.dtype}".encode() + batch.tobytes()).hexdigest()
        path = CACHE_DIRECTORY / f"{key}.npy"
        if path.exists():
            return [np.load(path)]
        output = self._get_request().infer(batch)[0]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=CACHE_DIRECTORY, delete=False) as file:
            np.save(file, output)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
        return [output]


@functools.cache
def hash_file(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def install_cache():
    from viewgraph.backbones.openvino_runner import OpenVinoRunner, openvino

    create_requests = OpenVinoRunner._create_requests

    def create_caching_requests(runner, image_shape):
        file_digests = [hash_file(runner._graph_path), hash_file(runner._weights_path)]
        network_key = f"{file_digests}{openvino.__version__}{runner._options}"
        return [CachingRequest(lambda: create_requests(runner, image_shape)[0], network_key)]

    OpenVinoRunner._create_requests = create_caching_requests


def run_daemon():
    run_worker = daemon.worker

    def run_caching_worker(*arguments):
        install_cache()
        return run_worker(*arguments)

    daemon.worker = run_caching_worker
    daemon.manager()


if __name__ == "__main__":
    run_daemon()
