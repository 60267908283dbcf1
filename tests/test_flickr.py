"""The command `flickr`, against a fake server on the loopback interface."""

import logging
import time
import traceback
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from flickr_server import JPEG, KEY, FakeFlickr

import viewgraph
from viewgraph.cli.main import main
from viewgraph.core.settings import FlickrSettings, InputSettings
from viewgraph.images import flickr_api
from viewgraph.images.inputs import find_inputs

pytestmark = pytest.mark.integration


@pytest.fixture
def start_server(monkeypatch):
    monkeypatch.setenv("FLICKR_API_KEY", KEY)
    monkeypatch.setattr(flickr_api, "INITIAL_BACKOFF_SECONDS", 0.001)
    servers = []

    def start_server(image_count):
        servers.append(FakeFlickr(image_count))
        return servers[-1]

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def collect_images(server, output_directory, **flickr_settings):
    values = {"endpoint": f"{server.url}/rest", "calls_per_hour": 10**7} | flickr_settings
    settings = viewgraph.load_settings(overrides={f"flickr.{name}": value for name, value in values.items()})
    return viewgraph.flickr("car & co=1", output_directory, settings)


def download_image(server, path):
    with closing(flickr_api.FlickrClient(FlickrSettings(endpoint=f"{server.url}/rest"))) as client:
        return client.download_image(server.url + path)


def test_search_with_over_4000_results_is_complete_and_has_no_placeholders(start_server, tmp_path):
    server = start_server(4300)
    server.deleted_ids = {10, 11}

    assert collect_images(server, tmp_path) == {"photos": 4298, "added": 4298, "gone": 2, "failed": 0}

    rows = pd.read_parquet(tmp_path).set_index("key")
    assert set(rows.index.astype(int)) == set(range(4300)) - {10, 11}
    assert (rows.jpg == JPEG).all()
    expected = {"licence": "CC BY", "owner": "1@N0", "url": f"{server.url}/1.jpg", "title": "car & co=1"}
    assert rows.loc["1", list(expected)].to_dict() == expected
    layouts = find_inputs([tmp_path], InputSettings()).tables.values()
    assert all({"licence", "owner", "url"} <= set(layout.passthrough_fields) for layout in layouts)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_throttling_outages_and_truncated_responses_are_retried(start_server, tmp_path):
    server = start_server(20)
    server.faults = ["throttle", "unavailable", None, "truncate", None, "throttle", "truncate", "throttle"]
    assert collect_images(server, tmp_path)["photos"] == 20
    assert (pd.read_parquet(tmp_path).jpg == JPEG).all()


@pytest.mark.parametrize("fault", [0, 106, 201, "empty"])
def test_search_is_retried_after_one_failure(start_server, fault, tmp_path):
    server = start_server(5)
    server.faults = [None, fault]
    assert collect_images(server, tmp_path)["photos"] == 5


def test_repeatedly_empty_search_is_retried_in_next_run(start_server, tmp_path):
    server = start_server(5)
    server.faults = [None, "empty", "empty", "empty"]
    assert collect_images(server, tmp_path)["photos"] == 0
    assert collect_images(server, tmp_path)["photos"] == 5


def test_forbidden_download_counts_as_failed_and_is_retried_in_next_run(start_server, tmp_path):
    server = start_server(5)
    server.forbidden_ids = {1, 2}
    assert collect_images(server, tmp_path) == {"photos": 3, "added": 3, "gone": 0, "failed": 2}
    server.forbidden_ids = set()
    (tmp_path / "notes.txt").write_text("the user's own file")
    assert collect_images(server, tmp_path)["photos"] == 5


def test_second_run_downloads_only_missing_images(start_server, tmp_path):
    server = start_server(700)
    server.failing_ids = {max(server.upload_times, key=server.upload_times.get)}
    assert collect_images(server, tmp_path, count=550) == {"photos": 550, "added": 550, "gone": 0, "failed": 1}
    server.failing_ids = set()
    server.downloaded_ids = []
    server.upload_times[700] = int(time.time())

    assert collect_images(server, tmp_path)["photos"] == 701

    assert len(server.downloaded_ids) == 151
    assert pd.read_parquet(tmp_path).key.is_unique


def test_outage_stops_run_and_keeps_downloaded_images(start_server, tmp_path):
    server = start_server(200)
    server.failing_ids = set(sorted(server.upload_times, key=server.upload_times.get)[:136])
    with pytest.raises(viewgraph.UserError, match="resumes"):
        collect_images(server, tmp_path)
    server.failing_ids = set()
    assert collect_images(server, tmp_path)["added"] == 136


def test_licence_filter_and_rate_limit_are_applied(start_server, tmp_path):
    server = start_server(30)
    collect_images(server, tmp_path, licences="4", calls_per_hour=12_000)
    assert pd.read_parquet(tmp_path).licence.tolist() == ["CC BY"] * 15
    assert np.diff(server.call_times).min() > 0.2
    with pytest.raises(viewgraph.UserError, match="another search"):
        collect_images(server, tmp_path)
    with pytest.raises(viewgraph.UserError, match="4 CC BY"):
        collect_images(server, tmp_path, licences="4,77")


def test_output_directory_with_other_files_is_rejected(start_server, tmp_path):
    (tmp_path / "other.parquet").touch()
    with pytest.raises(viewgraph.UserError, match="left alone"):
        collect_images(start_server(1), tmp_path)


@pytest.mark.parametrize(("key", "message"), [("", "environment variable"), ("wrong-secret", "Invalid API Key (***)")])
def test_invalid_api_key_gives_redacted_error(start_server, key, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLICKR_API_KEY", key)
    endpoint = f"{start_server(1).url}/rest"
    assert main(["flickr", "car", "--out", str(tmp_path / "output"), f"--set=flickr.endpoint={endpoint}"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_api_key_is_absent_from_debug_logs_and_tracebacks(start_server, tmp_path, monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    server = start_server(3)
    server.redirects = {"/moved": "/rest"}
    server.faults = ["throttle", "truncate"]
    assert collect_images(server, tmp_path, endpoint=f"{server.url}/moved")["photos"] == 3
    monkeypatch.setenv("FLICKR_API_KEY", f"wrong-{KEY}")
    with pytest.raises(viewgraph.UserError, match="Invalid API Key") as raised:
        collect_images(server, tmp_path)

    assert {"httpx", "httpcore.http11"} <= {record.name for record in caplog.records}  # neither was silenced
    assert f"{server.url}/rest" in caplog.text
    assert not logging.getLogger("httpx").filters
    assert KEY not in "".join([caplog.text, *capsys.readouterr(), *traceback.format_exception(raised.value)])


def test_api_key_is_not_sent_to_another_host_on_redirect(start_server, tmp_path):
    server = start_server(1)
    server.redirects = {"/moved": f"http://localhost:{server.server_port}/rest"}
    with pytest.raises(viewgraph.UserError, match="redirects to http://localhost"):
        collect_images(server, tmp_path, endpoint=f"{server.url}/moved")
    assert not server.call_times


def test_download_follows_redirects_up_to_limit(start_server):
    server = start_server(1)
    server.redirects = {"/moved": "/0.jpg", "/loop": "/loop"}
    assert download_image(server, "/moved") == JPEG
    with pytest.raises(flickr_api.RetryableError, match="more than 10 redirects"):
        download_image(server, "/loop")


def test_oversized_download_fails_without_retry(start_server, monkeypatch):
    server = start_server(1)
    monkeypatch.setattr(flickr_api, "MAX_RESPONSE_BYTES", len(JPEG) - 1)
    with pytest.raises(flickr_api.RetryableError, match="reached the limit"):
        download_image(server, "/0.jpg")
    assert server.downloaded_ids == [0]
