"""A rate-limited, retrying client for Flickr's REST API that keeps the API key out of logs and error messages."""

import json
import os
import ssl
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx
import tenacity

from viewgraph.core.errors import UserError
from viewgraph.core.settings import FlickrSettings

API_KEY_VARIABLE = "FLICKR_API_KEY"
TIMEOUT_SECONDS = 60
MAX_ATTEMPT_COUNT = 8
INITIAL_BACKOFF_SECONDS = 1.0
MAX_RETRY_AFTER_SECONDS = 3600
MAX_REDIRECT_COUNT = 10
MAX_RESPONSE_BYTES = 20 * 2**20
SERVICE_ERROR_CODES = {0, 10, 105, 106, 201}  # Flickr's codes for a failure of the service, not of the request
API_KEY_ERROR_CODES = {96, 97, 98, 99, 100}
GONE_STATUSES = {404, 410}
PLACEHOLDER_SIGNATURES = (b"\x89PNG", b"GIF8")
JPEG_SIGNATURE = b"\xff\xd8\xff"


class RetryableError(Exception):
    """A request failed, and may succeed later. `retry_after` is the value of the response's Retry-After header."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after_seconds = min(int(retry_after), MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0


class PermanentError(Exception):
    """A request failed, and an immediate retry would too. `code` is Flickr's error code or the HTTP status."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class FlickrClient:
    """Calls API methods from one thread, and downloads images from any number. `close` releases its connections."""

    def __init__(self, settings: FlickrSettings) -> None:
        self._settings = settings
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not self._api_key:
            raise UserError(f"Set the environment variable {API_KEY_VARIABLE} to your Flickr API key.")
        self._next_call_time = 0.0
        self._http_client = httpx.Client(
            headers={"Accept-Encoding": "identity"},  # so that MAX_RESPONSE_BYTES limits the decoded size
            timeout=TIMEOUT_SECONDS,
            verify=ssl.create_default_context(),  # the system's certificate authorities, not those of certifi
        )

    def close(self) -> None:
        self._http_client.close()

    def call_method(self, method: str, **arguments: object) -> dict[str, Any]:
        """Return the JSON response of the API `method`. Raises UserError once retries are exhausted or useless."""
        # The parameters go in a POST body, because httpx logs every URL and httpcore every Location header.
        form = {"method": method, "api_key": self._api_key, "format": "json", "nojsoncallback": 1, **arguments}
        try:
            return _call_with_retries(lambda: self._post_form(form))
        except RetryableError as error:
            message = str(error)
            advice = "The same command resumes the search."
        except PermanentError as error:
            message = str(error)
            is_key_error = error.code in API_KEY_ERROR_CODES
            advice = f"Check {API_KEY_VARIABLE}." if is_key_error else "Check the search text and flickr.endpoint."
        raise UserError(f"Flickr: {message.replace(self._api_key, '***')}\n{advice}")

    def download_image(self, url: str) -> bytes | None:
        """Return the JPEG at `url`, or None if it was deleted. Raises RetryableError for any other failure."""
        if not url.startswith(("https://", "http://")):
            raise RetryableError(f"the search result has the URL {url!r}, which is not HTTP")
        try:
            return _call_with_retries(lambda: self._get_jpeg(url))
        except PermanentError as error:
            if error.code in GONE_STATUSES:
                return None
            raise RetryableError(str(error)) from None  # the next run retries it

    def _post_form(self, form: dict[str, object]) -> dict[str, Any]:
        time.sleep(max(0, self._next_call_time - time.monotonic()))
        self._next_call_time = time.monotonic() + 3600 / self._settings.calls_per_hour
        content, _ = self._send_request(self._settings.endpoint, form)
        try:
            result = json.loads(content)
        except ValueError:
            raise RetryableError("the response is not JSON") from None
        if not isinstance(result, dict) or "stat" not in result:
            raise RetryableError("the response has no field `stat`")
        if result["stat"] != "ok":  # Flickr reports API errors with HTTP 200
            code = int(result["code"])
            if code in SERVICE_ERROR_CODES:
                raise RetryableError(result["message"])
            raise PermanentError(result["message"], code)
        return result

    def _get_jpeg(self, url: str) -> bytes | None:
        content, final_url = self._send_request(url)
        # Every resized image is a JPEG. The placeholder for a deleted one is not.
        if "photo_unavailable" in final_url or content.startswith(PLACEHOLDER_SIGNATURES):
            return None
        if not content.startswith(JPEG_SIGNATURE):
            raise RetryableError("the response is not a JPEG")
        return content

    def _send_request(self, url: str, form: dict[str, object] | None = None) -> tuple[bytes, str]:
        """POST `form` to `url`, or GET `url` if there is no `form`. Return the response's body and its final URL.

        Redirects are followed here, since httpx would read their bodies without a size limit and drop `form`.
        """
        try:
            target_url = httpx.URL(url)
            for _ in range(MAX_REDIRECT_COUNT + 1):
                request = self._http_client.build_request("POST" if form else "GET", target_url, data=form)
                with closing(self._http_client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return _read_body(response), str(target_url)
                    target_url = response.next_request.url
                if form and not _is_trusted_redirect(request.url, target_url):
                    raise PermanentError(f"{request.url} redirects to {target_url}, where the API key is not sent")
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # a truncated body is one of these
            raise RetryableError(f"the request failed ({error})") from None
        raise PermanentError(f"more than {MAX_REDIRECT_COUNT} redirects")


def _is_trusted_redirect(url: httpx.URL, target_url: httpx.URL) -> bool:
    """Return whether a redirect stays on the host of `url` and does not leave HTTPS."""
    return target_url.host == url.host and target_url.scheme in (url.scheme, "https")


def _read_body(response: httpx.Response) -> bytes:
    status = response.status_code
    if status in (408, 429) or status >= 500:
        raise RetryableError(f"HTTP {status}", response.headers.get("Retry-After", ""))
    if not response.is_success:
        raise PermanentError(f"HTTP {status}", status)
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) >= MAX_RESPONSE_BYTES:
            raise PermanentError(f"the response reached the limit of {MAX_RESPONSE_BYTES:,} bytes")
    return bytes(body)


def _call_with_retries[T](function: Callable[[], T]) -> T:
    """Call `function`, retrying each RetryableError with exponential backoff, up to MAX_ATTEMPT_COUNT attempts."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(RetryableError),
        wait=_compute_backoff_seconds,
        stop=tenacity.stop_after_attempt(MAX_ATTEMPT_COUNT),
        reraise=True,
    )
    return retrying(function)


def _compute_backoff_seconds(retry_state: Any) -> float:
    backoff_seconds = tenacity.wait_exponential(INITIAL_BACKOFF_SECONDS)(retry_state)
    return max(retry_state.outcome.exception().retry_after_seconds, backoff_seconds)
