"""Download the results of a Flickr search into a directory of Parquet files, newest first and resumably."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from viewgraph.core.errors import UserError
from viewgraph.images.flickr_api import FlickrClient, RetryableError
from viewgraph.storage.ownership import list_parts, reserve_part_prefix
from viewgraph.storage.parquet import open_dataset, write_part
from viewgraph.storage.paths import StoragePath, write_atomically

# Holds the `search`, the upload time `until` which it has been run, and the unfinished `spans` before that time.
STATE_FILE_NAME = "_flickr.json"
FIRST_UPLOAD_TIME = 1_072_915_200  # 2004, the year that Flickr opened
MAX_SEARCH_RESULT_COUNT = 4000  # Flickr's limit for one query, over all of its pages
PAGE_SIZE = 500
CONCURRENT_DOWNLOAD_COUNT = 8
DOWNLOAD_BATCH_SIZE = 8 * CONCURRENT_DOWNLOAD_COUNT
EMPTY_PAGE_ATTEMPT_COUNT = 3  # Flickr sometimes returns an empty page for a search that has results
URL_FIELDS = ["url_z", "url_m", "url_n", "url_s"]  # 640 pixels on the longer side, or else the largest size below that
TEXT_COLUMNS = ["key", "url", "page", "title", "owner", "owner_name", "licence", "licence_url"]
SCHEMA = pa.schema({**dict.fromkeys(TEXT_COLUMNS, pa.string()), "uploaded": pa.int64(), "jpg": pa.binary()})

type TimeSpan = tuple[int, int]  # the first and last upload time, inclusive, in Unix seconds


def fetch_licences(client: FlickrClient) -> dict[str, dict]:
    """Return Flickr's licences by id, each with its `name` and `url`."""
    licences = client.call_method("flickr.photos.licenses.getInfo")["licenses"]["license"]
    return {str(licence["id"]): licence for licence in licences}


def make_search_query(text: str, licence_ids: tuple[int, ...], licences: dict[str, dict]) -> dict[str, str]:
    """Return the API arguments that search for `text`. Raises UserError if `licences` lacks one of `licence_ids`."""
    if unknown_ids := set(map(str, licence_ids)) - set(licences):
        descriptions = "; ".join(f"{licence_id} {licence['name']}" for licence_id, licence in licences.items())
        raise UserError(f"flickr.licences has the unknown id {min(unknown_ids)}. The licences are: {descriptions}.")
    query = {"text": text}
    if licence_ids:
        query["license"] = ",".join(map(str, sorted(licence_ids)))
    return query


def make_initial_state(query: dict[str, str]) -> str:
    """Return the content of STATE_FILE_NAME for a new collection."""
    return json.dumps({"format_version": 1, "search": query})


class FlickrCollection:
    """The images of one search `query` in `directory`, which the caller has locked and which has STATE_FILE_NAME."""

    def __init__(
        self,
        client: FlickrClient,
        directory: StoragePath,
        query: dict[str, str],
        licences: dict[str, dict],
        target_count: int,
    ) -> None:
        self._state = json.loads((directory / STATE_FILE_NAME).read_bytes())
        if self._state["search"] != query:
            raise UserError(
                f"{directory} holds another search, {self._state['search']}, and not {query}. Choose another --out."
            )
        self._client = client
        self._directory = directory
        self._licences = licences
        self._target_count = target_count
        self._stored_keys: set[str] = set()
        if list_parts(directory):
            self._stored_keys.update(open_dataset(directory).to_table(["key"])["key"].to_pylist())
        self._part_prefix = reserve_part_prefix(directory)
        self._empty_page_count = 0
        self.download_counts = {"added": 0, "gone": 0, "failed": 0}  # in this run

    @property
    def image_count(self) -> int:
        return len(self._stored_keys)

    @property
    def is_complete(self) -> bool:
        return self.image_count >= self._target_count

    def download_images(self) -> None:
        """Add images until `is_complete` or the search is exhausted, saving the state after each span of upload time.

        A span with more than MAX_SEARCH_RESULT_COUNT results is bisected.
        """
        now = int(time.time())
        pending_spans = [*self._state.get("spans", []), (self._state.get("until", FIRST_UPLOAD_TIME), now)]
        unfinished_spans = []  # for the next run
        while pending_spans and not self.is_complete:
            span = pending_spans.pop()
            start, end = span
            previous_failure_count = self._count_failures()
            first_page = self._fetch_page(span, 1)
            if int(first_page["total"]) > MAX_SEARCH_RESULT_COUNT and start < end:
                middle = (start + end) // 2
                pending_spans += [(start, middle), (middle + 1, end)]
                continue
            for results in self._iterate_pages(span, first_page):
                self._store_results(results)
            if self._count_failures() > previous_failure_count or self.is_complete:
                unfinished_spans.append(span)
            state = self._state | {"until": now, "spans": pending_spans + _merge_spans(unfinished_spans)}
            write_atomically(self._directory / STATE_FILE_NAME, json.dumps(state))

    def _count_failures(self) -> int:
        return self.download_counts["failed"] + self._empty_page_count

    def _fetch_page(self, span: TimeSpan, page_number: int) -> dict[str, Any]:
        """Return one page of the search within `span`, with its results in `photo`. `page_number` starts at 1."""
        arguments = self._state["search"] | {
            "min_upload_date": span[0],
            "max_upload_date": span[1],
            "sort": "date-posted-desc",
            "extras": ",".join(["license", "owner_name", "date_upload", *URL_FIELDS]),
            "media": "photos",
            "per_page": PAGE_SIZE,
            "page": page_number,
        }
        for _ in range(EMPTY_PAGE_ATTEMPT_COUNT):
            page = self._client.call_method("flickr.photos.search", **arguments)["photos"]
            if page["photo"]:
                return page
        self._empty_page_count += 1
        return page

    def _iterate_pages(self, span: TimeSpan, first_page: dict[str, Any]) -> Iterator[list[dict]]:
        """Yield the results of `first_page`, and of each later page of `span` until `is_complete`."""
        yield first_page["photo"]
        page_count = min(int(first_page["pages"]), MAX_SEARCH_RESULT_COUNT // PAGE_SIZE)
        for page_number in range(2, page_count + 1):
            if not self.is_complete:
                yield self._fetch_page(span, page_number)["photo"]

    def _store_results(self, results: list[dict]) -> None:
        """Download the new images among `results` into one Parquet file, which is written even after an error."""
        results_by_id = {result["id"]: result for result in results if str(result["id"]) not in self._stored_keys}
        pending_results = list(results_by_id.values())
        missing_count = self._target_count - self.image_count
        rows: list[dict] = []
        try:
            while batch := pending_results[: min(DOWNLOAD_BATCH_SIZE, missing_count - len(rows))]:
                del pending_results[: len(batch)]
                rows += self._download_batch(batch)
        finally:
            if rows:
                tables = (pa.Table.from_pylist([row], SCHEMA) for row in rows)
                write_part(tables, SCHEMA, self._directory / f"{self._part_prefix}-{rows[0]['key']}.parquet")
                self._stored_keys.update(row["key"] for row in rows)
                self.download_counts["added"] += len(rows)

    def _download_batch(self, results: list[dict]) -> list[dict]:
        """Return a SCHEMA row for each of `results` that could be downloaded. Raises UserError during an outage."""
        rows = [self._make_row(result) for result in results]
        with ThreadPoolExecutor(CONCURRENT_DOWNLOAD_COUNT) as pool:
            contents = list(pool.map(self._try_download_image, [row["url"] for row in rows]))
        errors = [content for content in contents if isinstance(content, RetryableError)]
        if len(errors) == len(rows) > CONCURRENT_DOWNLOAD_COUNT:
            raise UserError(
                f"{len(errors)} consecutive downloads from Flickr failed: {errors[0]}.\n"
                "The same command resumes the search."
            )
        self.download_counts["failed"] += len(errors)
        self.download_counts["gone"] += contents.count(None)
        return [
            row | {"jpg": content} for row, content in zip(rows, contents, strict=True) if isinstance(content, bytes)
        ]

    def _try_download_image(self, url: str) -> bytes | RetryableError | None:
        try:
            return self._client.download_image(url)
        except RetryableError as error:
            return error

    def _make_row(self, result: dict) -> dict:
        """Return the SCHEMA row of a search `result`, without `jpg`."""
        licence_id = str(result["license"])
        licence = self._licences.get(licence_id, {"name": licence_id})
        return {
            "key": str(int(result["id"])),  # validated as an integer, since it becomes part of a file name
            "url": next((result[field] for field in URL_FIELDS if result.get(field)), ""),
            "page": f"https://www.flickr.com/photos/{result['owner']}/{result['id']}",
            "title": str(result.get("title", "")),
            "owner": result["owner"],
            "owner_name": str(result.get("ownername", "")),
            "licence": licence["name"],
            "licence_url": licence.get("url") or None,
            "uploaded": int(result["dateupload"]),
        }


def _merge_spans(spans: list[TimeSpan]) -> list[TimeSpan]:
    """Merge overlapping and adjacent `spans`, so that the state does not grow with each run that finds nothing."""
    merged_spans: list[TimeSpan] = []
    for start, end in sorted(map(tuple, spans)):  # spans from the state file are lists
        if merged_spans and start <= merged_spans[-1][1] + 1:
            merged_spans[-1] = merged_spans[-1][0], max(end, merged_spans[-1][1])
        else:
            merged_spans.append((start, end))
    return merged_spans
