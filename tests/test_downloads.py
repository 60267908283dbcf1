"""JAR downloads, checksum verification, and weights directories."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import viewgraph
from viewgraph import UserError
from viewgraph.backbones import registry
from viewgraph.backbones.device import TaskResources
from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.loading import load_runner
from viewgraph.backbones.registry import DINOV2
from viewgraph.images.batch import ImageBatch
from viewgraph.storage import downloads

JAR_CONTENT = b"the content of a JAR"
JAR_URL_PATH = "/org/example/library/1.0/library-1.0.jar"


class MavenHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_paths.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(JAR_CONTENT)))
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "get_cache_directory", lambda: tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def maven(cache_directory, monkeypatch):
    """Yield a local Maven repository that serves the only JAR that `fetch_jars` then needs."""
    with HTTPServer(("127.0.0.1", 0), MavenHandler) as server:
        server.status = 200
        server.content = JAR_CONTENT
        server.request_paths = []
        checksums = {"org.example:library:1.0": hashlib.sha256(JAR_CONTENT).hexdigest()}
        monkeypatch.setattr(downloads, "GRAPHFRAMES_JARS", checksums)
        monkeypatch.setattr(downloads, "MAVEN_URL", f"http://user:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.integration
def test_jar_is_downloaded_once_without_output(maven, cache_directory, capfd):
    path = cache_directory / "library-1.0.jar"
    assert downloads.fetch_jars(None) == [path]
    assert downloads.get_jar_uris(None) == path.as_uri()
    assert path.read_bytes() == JAR_CONTENT
    assert maven.request_paths == [JAR_URL_PATH]
    assert capfd.readouterr() == ("", "")


@pytest.mark.integration
def test_corrupt_cached_jar_is_downloaded_again(maven, cache_directory):
    (cache_directory / "library-1.0.jar").write_bytes(b"corrupt")
    (path,) = downloads.fetch_jars(None)
    assert path.read_bytes() == JAR_CONTENT


@pytest.mark.integration
@pytest.mark.parametrize(
    ("status", "content", "message"),
    [
        (404, JAR_CONTENT, r"(?s)Cannot download library-1\.0\.jar.*404.*viewgraph fetch --out"),
        (200, JAR_CONTENT[:5], r"Cannot download library-1\.0\.jar"),
        (200, JAR_CONTENT.upper(), r"library-1\.0\.jar has the wrong checksum"),
    ],
    ids=["missing", "truncated", "altered"],
)
def test_failed_jar_download_raises_user_error_and_leaves_no_file(maven, cache_directory, status, content, message):
    maven.status = status
    maven.content = content
    with pytest.raises(UserError, match=message) as raised:
        downloads.fetch_jars(None)
    assert "secret" not in str(raised.value)
    assert list(cache_directory.iterdir()) == []


def test_verified_file_is_hashed_again_only_after_change(cache_directory, tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(JAR_CONTENT)
    checksum = hashlib.sha256(JAR_CONTENT).hexdigest()
    assert downloads.has_checksum(path, checksum)
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "compute_checksum", lambda _: pytest.fail("the file was hashed again"))
        assert downloads.has_checksum(path, checksum)
    path.write_bytes(b"other content")
    assert not downloads.has_checksum(path, checksum)


def test_fetch_keeps_existing_file_with_other_content(tmp_path, monkeypatch):
    cached_path = tmp_path / "library-1.0.jar"
    cached_path.write_bytes(JAR_CONTENT)
    monkeypatch.setattr(registry, "BACKBONES", [])
    monkeypatch.setattr("viewgraph.jobs.fetch.fetch_jars", lambda *_: [cached_path])
    target = tmp_path / "weights" / "jars" / cached_path.name
    target.parent.mkdir(parents=True)
    target.write_bytes(b"the user's file")
    with pytest.raises(UserError, match="exists with other content"):
        viewgraph.fetch(tmp_path / "weights")
    assert target.read_bytes() == b"the user's file"


@pytest.mark.integration
def test_weights_directory_needs_no_network_and_is_verified(tmp_path, monkeypatch):
    weights_directory = tmp_path / "weights"
    monkeypatch.setattr(registry, "BACKBONES", [DINOV2])
    viewgraph.fetch(weights_directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)

    files = prepare_backbone(DINOV2, weights_directory=weights_directory)

    images = ImageBatch.from_images([np.zeros((224, 224, 3), np.uint8)])
    assert load_runner(files, TaskResources()).run_stretched(images, 224).shape == (1, 257, 384)
    assert all(path.is_relative_to(tmp_path) for path in downloads.fetch_jars(weights_directory))
    with pytest.raises(UserError, match="weights directory lacks"):
        prepare_backbone(DINOV2, weights_directory=tmp_path)
    with open(weights_directory / DINOV2.checkpoint.repository / "model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"edit")
    with pytest.raises(UserError, match="not the file that viewgraph is pinned to"):
        prepare_backbone(DINOV2, weights_directory=weights_directory)
