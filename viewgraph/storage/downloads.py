"""The download cache, checksum verification, and the JARs that Spark needs.

On a machine with no network, the setting `weights` names a directory that `viewgraph fetch --out` wrote.
"""

import errno
import hashlib
import logging
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from viewgraph.core.errors import UserError
from viewgraph.storage.paths import atomic_write

logger = logging.getLogger(__name__)


MAVEN_URL = "https://repo1.maven.org/maven2"
MAVEN_TIMEOUT_SECONDS = 60
DOWNLOAD_CHUNK_BYTES = 2**20
JAR_DIRECTORY_NAME = "jars"  # inside a weights directory
# The SHA-256 of each JAR, by its Maven coordinates (group:artifact:version).
GRAPHFRAMES_JARS = {
    "io.graphframes:graphframes-spark4_2.13:0.12.3": "a78958f7ea3ac89ed1ea9dbbd1546f403d94151e969bb0de96e33697a5f49f50",
    "io.graphframes:graphframes-graphx-spark4_2.13:0.12.3": (
        "385ea9934bdeedff9cd4591df66ada45ce739148f15fe947a032886997626675"
    ),
}
# These match the Hadoop version inside PySpark 4.3.
S3_JARS = {
    "org.apache.hadoop:hadoop-aws:3.5.0": "66bd9eefb938b1a1657487324b63c13df2d8b17164a1dd24e0ef37b905bc5baa",
    "software.amazon.awssdk:bundle:2.35.4": "db4b55f24ad1b4e70f17eb1717a4de76a8dadc5a27d764be7c44ff67b2c1c677",
    "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1": (
        "4959a9747cbb479c73c3ffbcd479bee5b014f8b2880994585a8693fb9d24675e"
    ),
}
OFFLINE_ADVICE = "With no network, run `viewgraph fetch --out DIR` elsewhere, copy DIR here and pass --set weights=DIR."
URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@|\?\S+")  # a URL's user information or query


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("viewgraph", ensure_exists=True)


def require_weights_file(path: Path) -> Path:
    """Return the resolved `path` of a file in a weights directory, or raise UserError if it is missing."""
    if not path.is_file():
        raise UserError(f"The weights directory lacks {path}. Run `viewgraph fetch --out DIR [--s3]` to create one.")
    return path.resolve()


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    import pooch  # takes 0.1 s to import, and a warm cache never needs it

    return pooch.file_hash(str(path))


def has_checksum(path: Path, expected: str) -> bool:
    """Return whether the SHA-256 of the file at `path` is `expected`.

    Hashing weights takes seconds, so a verified file is hashed again only if its size or timestamps have changed.
    """
    stat = path.stat()
    fingerprint = ascii((os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, expected))
    marker = get_cache_directory() / "verified" / hashlib.sha256(fingerprint.encode()).hexdigest()
    if marker.exists():
        return True
    if compute_checksum(path) != expected:
        return False
    with suppress(OSError):  # a read-only cache only costs time
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    return True


@contextmanager
def wrap_download_errors(file_name: str) -> Iterator[None]:
    """Raise a failure to download `file_name`, except for a full disk, as a UserError that shows no credentials."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = error.__cause__ or error  # the Hub's client wraps a network error in an error about its cache
        message = URL_CREDENTIALS.sub("", " ".join(str(cause).split()))
        raise UserError(f"Cannot download {file_name}: {type(cause).__name__}: {message}\n{OFFLINE_ADVICE}") from error


def fetch_jars(weights_directory: Path | None, s3: bool = False) -> list[Path]:
    """Return the JARs of GraphFrames and, if `s3` is true, of Hadoop's S3 connector.

    They come from `weights_directory` if it has a directory of JARs, and otherwise from the cache or Maven Central.
    """
    checksums = GRAPHFRAMES_JARS | (S3_JARS if s3 else {})
    if weights_directory and (jar_directory := weights_directory / JAR_DIRECTORY_NAME).is_dir():
        return [require_weights_file(jar_directory / _get_jar_name(coordinates)) for coordinates in checksums]
    return [_fetch_jar(coordinates, checksum) for coordinates, checksum in checksums.items()]


def get_jar_uris(weights_directory: Path | None, s3: bool = False) -> str:
    """Return the result of `fetch_jars` as the comma-separated URIs that `spark.jars` takes."""
    return ",".join(path.as_uri() for path in fetch_jars(weights_directory, s3))


def _get_jar_name(coordinates: str) -> str:
    _, artifact, version = coordinates.split(":")
    return f"{artifact}-{version}.jar"


def _fetch_jar(coordinates: str, checksum: str) -> Path:
    path = get_cache_directory() / _get_jar_name(coordinates)
    if not (path.is_file() and has_checksum(path, checksum)):
        group, artifact, version = coordinates.split(":")
        _download_file("/".join([MAVEN_URL, *group.split("."), artifact, version, path.name]), path, checksum)
    return path


def _download_file(url: str, path: Path, checksum: str) -> None:
    """Download `url`, and replace `path` with it only if its SHA-256 is `checksum`.

    `pooch.retrieve` is not used because it prints to stderr and does not sync the file before it renames it.
    """
    import pooch  # takes 0.1 s to import, and a warm cache never needs it

    logger.info("Downloading %s (first use only).", path.name)
    # Prefer the system's certificate authorities, which include those of a company's proxy, to the bundled ones.
    certificate_file = ssl.get_default_verify_paths().cafile
    download = pooch.HTTPDownloader(
        chunk_size=DOWNLOAD_CHUNK_BYTES, timeout=MAVEN_TIMEOUT_SECONDS, verify=certificate_file or True
    )
    with atomic_write(path) as temporary_path:
        with wrap_download_errors(path.name):
            download(url, str(temporary_path), None)
        if compute_checksum(temporary_path) != checksum:
            raise UserError(
                f"The download of {path.name} has the wrong checksum (expected SHA-256 {checksum}). Try again."
            )
