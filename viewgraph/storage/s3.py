"""The S3 endpoint and credentials of the current job, and the HTTP status of an S3 error."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import fsspec

S3_SCHEMES = ("s3a://", "s3://")
HADOOP_PREFIX = "spark.hadoop.fs.s3a."
# The name of each option in s3fs, in Hadoop and in the environment.
CREDENTIAL_OPTIONS = [
    ("key", "access.key", "AWS_ACCESS_KEY_ID"),
    ("secret", "secret.key", "AWS_SECRET_ACCESS_KEY"),
    ("token", "session.token", "AWS_SESSION_TOKEN"),
]
ENDPOINT_OPTIONS = [("endpoint_url", "endpoint", "AWS_ENDPOINT_URL"), ("region_name", "endpoint.region", "AWS_REGION")]

_job_options: ContextVar[dict[str, Any]] = ContextVar("s3_options")


def is_s3_path(path: object) -> bool:
    return str(path).startswith(S3_SCHEMES)


def make_s3_options(spark_conf: Mapping[str, str]) -> dict[str, Any]:
    """Return the s3fs options that match `spark_conf`, defaulting to the environment. They may hold secrets."""
    has_configured_key = bool(spark_conf.get(HADOOP_PREFIX + "access.key"))
    options: dict[str, Any] = {}
    for name, hadoop_name, variable in CREDENTIAL_OPTIONS:  # all from one source: a token is tied to its key
        options[name] = spark_conf.get(HADOOP_PREFIX + hadoop_name) if has_configured_key else os.environ.get(variable)
    for name, hadoop_name, variable in ENDPOINT_OPTIONS:
        options[name] = spark_conf.get(HADOOP_PREFIX + hadoop_name) or os.environ.get(variable)
    options = {name: value for name, value in options.items() if value}
    if "endpoint_url" in options and "://" not in options["endpoint_url"]:
        is_plain_http = spark_conf.get(HADOOP_PREFIX + "connection.ssl.enabled") == "false"
        options["endpoint_url"] = ("http://" if is_plain_http else "https://") + options["endpoint_url"]
    if "region_name" in options:
        options["client_kwargs"] = {"region_name": options.pop("region_name")}
    return options


def get_session_conf(spark: Any = None) -> dict[str, str]:
    """Return the configuration of `spark` or of the active session, without importing or starting Spark."""
    if spark is None and "pyspark.sql" in sys.modules:
        spark = sys.modules["pyspark.sql"].SparkSession.getActiveSession()
    context = getattr(spark, "sparkContext", None)  # a Spark Connect session has none
    return dict(context.getConf().getAll()) if context else {}


def get_s3_options() -> dict[str, Any]:
    """Return the current job's options or, outside a job, those of the active session and the environment."""
    options = _job_options.get(None)
    return make_s3_options(get_session_conf()) if options is None else options


def set_s3_options(options: dict[str, Any]) -> None:
    """Set `options` for the calling thread, which must belong to one job: a Spark task or a pool's worker."""
    _job_options.set(options)


@contextmanager
def use_s3_options(options: dict[str, Any]) -> Iterator[None]:
    """Apply `options` to the S3 paths that the calling thread opens inside the block."""
    with _job_options.set(options):
        yield


def get_s3_filesystem() -> Any:
    return fsspec.filesystem("s3", use_listings_cache=False, **get_s3_options())


def get_s3_response(error: BaseException) -> tuple[int | None, str | None]:
    """Return the HTTP status and the S3 error code of the response that caused `error`, or None for each."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return None, None
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
