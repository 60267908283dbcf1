"""A fake Flickr on the loopback interface, with the real service's documented limits and known faults.

It does not import viewgraph, since `format_1/write_outputs.py` also serves it to the first release.
"""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import cv2
import numpy as np

KEY = "made-up-test-key"
JPEG = cv2.imencode(".jpg", np.zeros((24, 32, 3), np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
LICENCES = [{"id": 0, "name": "All Rights Reserved", "url": ""}, {"id": 4, "name": "CC BY", "url": "https://cc.test"}]
MAX_SEARCH_RESULT_COUNT = 4000
MAX_PAGE_SIZE = 500


def get_licence_id(image_id):
    return "4" if image_id % 2 else "0"


class FakeFlickr(ThreadingHTTPServer):
    """Serves the API at `/rest`, and `image_count` images at `/<id>.jpg`."""

    request_queue_size = 64

    def __init__(self, image_count):
        super().__init__(("127.0.0.1", 0), FlickrHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upload_times = dict(enumerate(np.random.default_rng(0).integers(1.2e9, 1.7e9, image_count).tolist()))
        self.deleted_ids = set()
        self.failing_ids = set()  # HTTP 500
        self.forbidden_ids = set()  # HTTP 403
        self.faults = []  # one for each of the next requests; None is a normal response
        self.redirects = {}  # the target URL, by path
        self.call_times = []
        self.downloaded_ids = []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def search_images(self, query):
        start_time = int(query["min_upload_date"])
        end_time = int(query["max_upload_date"])
        licence_ids = query.get("license", "0,4").split(",")
        image_ids = [
            image_id
            for image_id, upload_time in self.upload_times.items()
            if start_time <= upload_time <= end_time and get_licence_id(image_id) in licence_ids
        ]
        image_ids.sort(key=self.upload_times.get, reverse=True)
        page_size = min(int(query["per_page"]), MAX_PAGE_SIZE)
        page_number = min(int(query["page"]), MAX_SEARCH_RESULT_COUNT // page_size)  # later pages repeat the last one
        page_ids = image_ids[(page_number - 1) * page_size : page_number * page_size]
        results = [self.make_result(image_id, query["text"]) for image_id in page_ids]
        return {"photos": {"total": len(image_ids), "pages": -(-len(image_ids) // page_size), "photo": results}}

    def make_result(self, image_id, title):
        url_field = "url_z" if image_id % 5 else "url_m"
        return {
            "id": str(image_id),
            "owner": "1@N0",
            "ownername": "=owner",
            "title": title,
            "license": get_licence_id(image_id),
            "dateupload": str(self.upload_times[image_id]),
            url_field: f"{self.url}/{image_id}.jpg",
        }


class FlickrHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "throttle":
            self.send_body(429, b"<html>Slow down</html>", {"Content-Type": "text/html", "Retry-After": "0"})
        elif fault == "truncate":
            self.send_body(200, JPEG[:100], {"Content-Length": len(JPEG)})
        elif url.path in self.server.redirects:
            query_suffix = f"?{url.query}" if url.query else ""
            self.send_body(301, b"", {"Location": self.server.redirects[url.path] + query_suffix})
        elif url.path == "/rest":
            self.server.call_times.append(time.monotonic())
            query = dict(parse_qsl(url.query) + parse_qsl(body))
            self.send_body(200, json.dumps(self.make_api_response(query, fault)).encode())
        elif url.path == "/photo_unavailable.png":
            self.send_body(200, b"\x89PNG")
        else:
            self.send_image(int(url.path.removeprefix("/").removesuffix(".jpg")))

    do_GET = do_POST = handle_request

    def make_api_response(self, query, fault):
        if query["api_key"] != KEY:
            return {"stat": "fail", "code": 100, "message": f"Invalid API Key ({query['api_key']})"}
        if fault == "unavailable":
            return {"stat": "fail", "code": 105, "message": "Service currently unavailable"}
        if isinstance(fault, int):
            return {"stat": "fail", "code": fault, "message": "Failure"}
        if fault == "empty":
            return {"stat": "ok", "photos": {"total": 0, "pages": 0, "photo": []}}
        if query["method"] == "flickr.photos.search":
            return {"stat": "ok"} | self.server.search_images(query)
        return {"stat": "ok", "licenses": {"license": LICENCES}}

    def send_image(self, image_id):
        self.server.downloaded_ids.append(image_id)
        if image_id in self.server.deleted_ids:
            self.send_body(302 if image_id % 2 else 410, b"", {"Location": "/photo_unavailable.png"})
        elif image_id in self.server.failing_ids:
            self.send_body(500, JPEG)
        else:
            self.send_body(403 if image_id in self.server.forbidden_ids else 200, JPEG)

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
