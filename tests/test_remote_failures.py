"""Reporting of S3 and model hub failures, tested against a scripted server on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import viewgraph
from viewgraph.cli.exit_status import run_with_exit_status
from viewgraph.cli.main import main
from viewgraph.storage.lease import Lease
from viewgraph.storage.paths import to_storage_path, wrap_io_errors

pytestmark = pytest.mark.integration

LISTING_TEMPLATE = "<ListBucketResult><IsTruncated>false</IsTruncated>{}</ListBucketResult>"
OBJECT_TEMPLATE = '<Contents><Key>{}</Key><Size>{}</Size><ETag>"1"</ETag></Contents>'


class ScriptedServer(ThreadingHTTPServer):
    """Serves `objects` as the bucket `b`. `errors` maps a method, or (method, key), to (status, S3 error code)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.errors = {}
        self.request_headers = []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()


class RequestHandler(BaseHTTPRequestHandler):
    def handle_any_method(self):
        self.server.request_headers.append(self.headers)
        status, body = self.build_response()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = handle_any_method

    def build_response(self):
        url = urlsplit(self.path)
        key = url.path.removeprefix("/b").removeprefix("/")
        objects = self.server.objects
        error = self.server.errors.get((self.command, key)) or self.server.errors.get(self.command)
        if not error and "list-type" in url.query:
            entries = (OBJECT_TEMPLATE.format(name, len(content)) for name, content in objects.items())
            return 200, LISTING_TEMPLATE.format("".join(entries)).encode()
        if not error and key in objects:
            return 200, objects[key]
        status, error_code = error or (404, "NoSuchKey")
        return status, f"<Error><Code>{error_code}</Code><Message>scripted {error_code}</Message></Error>".encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ScriptedServer() as server:
        variables = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("error", "expected_status", "message"),
    [
        ((409, "ConditionalRequestConflict"), 75, "Another job"),
        ((412, "PreconditionFailed"), 75, "Another job"),
        ((500, "InternalError"), 1, "scripted InternalError"),
        ((400, "InvalidArgument"), 2, "scripted InvalidArgument"),
    ],
)
def test_lock_error_response_determines_exit_status(server, error, expected_status, message, capsys):
    def acquire_lock():
        with wrap_io_errors("write the model"), Lease(to_storage_path("s3a://b/model/.lock")):
            pytest.fail("the lock was acquired")

    server.errors["PUT"] = error

    assert run_with_exit_status(acquire_lock) == expected_status
    assert message in capsys.readouterr().err


def test_server_error_exits_with_retryable_status(server, tmp_path, capsys):
    server.errors = dict.fromkeys(["GET", "HEAD"], (500, "InternalError"))

    assert main(["refresh", "s3a://b/model", str(tmp_path)]) == 1
    assert "Internal Server Error" in json.loads(capsys.readouterr().out)["error"]
    assert main(["build", "s3a://b/photos", "--out", str(tmp_path / "model")]) == 1


def test_job_does_not_inherit_endpoint_or_token_of_earlier_job(server, tmp_path):
    with ScriptedServer() as first_server:
        options = {"endpoint": first_server.url, "access.key": "first", "secret.key": "x", "session.token": "token"}
        overrides = {f"spark.hadoop.fs.s3a.{name}": value for name, value in options.items()}
        with pytest.raises(viewgraph.UserError, match="does not exist"):
            viewgraph.build("s3a://b/photos", tmp_path / "model", viewgraph.load_settings(overrides=overrides))
        first_server.shutdown()
    with pytest.raises(viewgraph.UserError, match="does not exist"):
        viewgraph.build("s3a://b/photos", tmp_path / "model")

    assert {headers["X-Amz-Security-Token"] for headers in first_server.request_headers} == {"token"}
    assert {headers["X-Amz-Security-Token"] for headers in server.request_headers} == {None}


def test_archived_object_is_unreadable_until_restored(spark, server, format_1):
    server.objects["photos/a.jpg"] = (format_1 / "new" / "27.jpg").read_bytes()
    server.errors["GET", "photos/a.jpg"] = (403, "InvalidObjectState")

    def assign_images():
        result = viewgraph.assign(format_1 / "model", "s3a://b/photos", format_1 / "result")
        return result.table("images", ["status", "reason"]).to_pylist()

    assert assign_images() == [{"status": "unreadable", "reason": "the object is archived: restore it"}]
    server.errors = {}
    assert assign_images() == [{"status": "ok", "reason": None}]


def test_failed_download_reports_cause_despite_oversized_hub_timeout(server, tmp_path):
    server.errors = dict.fromkeys(["GET", "HEAD"], (403, "Forbidden"))
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1500000000"}
    code = "from viewgraph.backbones.registry import DINOV2; DINOV2.checkpoint.fetch_directory(None)"

    process = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)

    assert "403" in process.stderr.partition("UserError: Cannot download")[2]
    assert server.request_headers
    assert not any("torch" in headers["User-Agent"] for headers in server.request_headers)  # the client's telemetry
