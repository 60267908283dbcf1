"""Check the Java runtime. The Makefile runs this module before it installs anything, so it needs no dependency."""

import os
import shutil
import subprocess
import sys

from viewgraph.core.errors import UserError

MISSING_JAVA_MESSAGE = (
    "viewgraph runs on Spark, which needs Java 25. Install it, or point JAVA_HOME at it:\n"
    "`sudo apt install openjdk-25-jre-headless`, `brew install --cask temurin@25` or https://adoptium.net."
)
MIN_JAVA_VERSION = 17  # Spark's own minimum, which clusters still run

LOCAL_MASTER_PATTERN = r"local(\[.*\])?"


def is_under_spark_submit() -> bool:
    """Return whether spark-submit started this process, in which case it has already configured the JVM."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def require_java() -> None:
    """Raise UserError unless JAVA_HOME, or else PATH, has at least MIN_JAVA_VERSION."""
    version = _detect_java_version()
    if version is None or version < MIN_JAVA_VERSION:
        raise UserError(MISSING_JAVA_MESSAGE)


def _detect_java_version() -> int | None:
    """Return the major version of Java, or None if it is missing or does not report one."""
    java_home = os.environ.get("JAVA_HOME")
    executable = shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None)
    if executable is None:
        return None
    # The output starts like "openjdk 25.0.1" or "openjdk 26-ea". It is empty before Java 9, which lacks this option,
    # and from the stub that macOS has when Java is not installed.
    words = subprocess.run([executable, "--version"], capture_output=True, text=True).stdout.split()
    if len(words) < 2:
        return None
    return int(words[1].split(".")[0].split("-")[0])


if __name__ == "__main__":
    try:
        require_java()
    except UserError as error:
        sys.exit(str(error))
