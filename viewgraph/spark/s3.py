"""The configuration of Hadoop's S3 connector in a Spark session."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

from viewgraph.core.errors import UserError

# Hadoop's default list omits profiles and Kubernetes service accounts, which the Python client supports.
CREDENTIAL_PROVIDERS = (
    "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider,org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider,"
    "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
)
HADOOP_DEFAULTS_SOURCE = "core-default.xml"
# The default stream type caches a file's metadata for a day, and viewgraph rewrites files.
STREAM_TYPE_KEY = "fs.s3a.input.stream.type"


@contextmanager
def use_s3_defaults(spark: SparkSession) -> Iterator[None]:
    """Apply viewgraph's values, inside the block, to the S3 options that the user has not set."""
    hadoop_conf = spark.sparkContext._jsc.hadoopConfiguration()
    try:
        hadoop_conf.getClassByName(hadoop_conf.get("fs.s3a.impl"))
    except Py4JJavaError as error:
        raise UserError("This Spark session lacks S3. Give spark.jars what `viewgraph jars --s3` prints.") from error

    values = {"fs.s3a.aws.credentials.provider": CREDENTIAL_PROVIDERS, STREAM_TYPE_KEY: "classic"}
    if hadoop_conf.get("fs.s3a.endpoint"):  # most servers other than Amazon's have no host name for each bucket
        values["fs.s3a.path.style.access"] = "true"
    if region := os.environ.get("AWS_REGION"):
        values["fs.s3a.endpoint.region"] = region
    with ExitStack() as stack:
        for key, value in values.items():
            sources = list(hadoop_conf.getPropertySources(key) or [HADOOP_DEFAULTS_SOURCE])
            if sources != [HADOOP_DEFAULTS_SOURCE]:
                continue
            default = hadoop_conf.getRaw(key)
            if default is None:
                stack.callback(hadoop_conf.unset, key)
            else:
                stack.callback(hadoop_conf.set, key, default, HADOOP_DEFAULTS_SOURCE)
            hadoop_conf.set(key, value)
        yield


def require_fresh_reads(spark: SparkSession, directory_uri: str) -> None:
    """Raise UserError if `spark` caches the files of `directory_uri`. A bucket keeps its first stream type."""
    path = spark.sparkContext._gateway.jvm.org.apache.hadoop.fs.Path(directory_uri)  # type: ignore[union-attr]
    file_system = path.getFileSystem(spark.sparkContext._jsc.hadoopConfiguration())
    if file_system.hasPathCapability(path, f"{STREAM_TYPE_KEY}.analytics"):
        raise UserError(
            f"This Spark session would read stale copies of the files in {directory_uri}. "
            f"Start it with spark.hadoop.{STREAM_TYPE_KEY}=classic."
        )
