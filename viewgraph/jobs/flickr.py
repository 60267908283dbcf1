"""The command `flickr`: download a Flickr search into a directory of Parquet files."""

from contextlib import closing

from viewgraph.core.errors import UserError
from viewgraph.core.progress import report_progress
from viewgraph.core.settings import Settings
from viewgraph.images.flickr_api import FlickrClient
from viewgraph.images.flickr_collection import (
    STATE_FILE_NAME,
    FlickrCollection,
    fetch_licences,
    make_initial_state,
    make_search_query,
)
from viewgraph.spark.deferred import use_job_s3_options
from viewgraph.storage.locks import lock_directory
from viewgraph.storage.paths import StoragePath


def flickr(text: str, out: str | StoragePath, settings: Settings | None = None) -> dict[str, int]:
    """Download photos that match `text` until `out` holds `flickr.count` or the search is exhausted.

    A later call with the same search resumes. Returns the number of `photos` in `out`, and how many this run `added`,
    found `gone` and `failed` to download.
    """
    settings = settings or Settings()
    if not text.strip():
        raise UserError(f"The search text is {text!r}. Give the text to search for, such as car.")
    target_count = settings.flickr.count
    with closing(FlickrClient(settings.flickr)) as client:
        licences = fetch_licences(client)
        query = make_search_query(text, settings.flickr.licences, licences)
        with (
            use_job_s3_options(settings, None),
            lock_directory(out, "Flickr search", STATE_FILE_NAME, make_initial_state(query)) as lock,
        ):
            collection = FlickrCollection(client, lock.directory, query, licences, target_count)
            with report_progress("flickr", target_count, "photos", lambda: collection.image_count):
                collection.download_images()
    return {"photos": collection.image_count, **collection.download_counts}
