"""Implement spark-submit.sh and `viewgraph-submit`: validate a job's options, attach its dependencies and run it."""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from viewgraph.cli.arguments import Parser, parse_arguments
from viewgraph.cli.exit_status import run_with_exit_status
from viewgraph.cli.main import main as run_cli
from viewgraph.core.errors import UserError
from viewgraph.spark.java import LOCAL_MASTER_PATTERN, require_java
from viewgraph.spark.shipping import build_code_archive, build_environment_archive
from viewgraph.storage.downloads import get_jar_uris
from viewgraph.storage.s3 import is_s3_path

USAGE = "JOB [--ship-env cpu|gpu] [spark-submit options] -- [job options]"
JOB_NAMES = ["assign", "build", "compare-methods", "demo", "enroll", "flickr", "ingest", "recognize", "refresh"]
CLI_DIRECTORY = Path(__file__).parent
RESULTS_VARIABLE = "VIEWGRAPH_RESULTS"  # the path of the file that receives the driver's standard output
# spark-submit keeps only the last occurrence of each, so the user's files are merged with viewgraph's.
FILE_LIST_OPTIONS = ["--jars", "--py-files", "--archives"]


def build_submit_command(repository_root: Path | None, argv: list[str]) -> list[str]:
    """Return the spark-submit command for `argv`, and set SPARK_HOME and PYSPARK_PYTHON for it.

    The command runs a script in the jobs/ directory of `repository_root`, or driver.py if that is None.
    """
    job_name, submit_options, job_options = _split_arguments(argv)
    job_arguments, settings = parse_arguments([job_name, *job_options])
    environment_kind, user_files, spark_options = _parse_submit_options(submit_options)
    require_java()

    spark_home = _find_spark_home()
    # A vendor's Spark distribution includes its own S3 connector.
    needs_s3_jars = _is_s3_job(job_name, job_arguments) and not any((spark_home / "jars").glob("hadoop-aws-*.jar"))
    attached_files = {
        "--jars": [get_jar_uris(settings.weights, needs_s3_jars)],
        "--py-files": [build_code_archive().as_uri()],
        "--archives": [],
    }
    spark_conf = {
        "spark.pyspark.driver.python": sys.executable,
        "spark.driver.defaultJavaOptions": f"-Dlog4j.configurationFile='{CLI_DIRECTORY / 'log4j2.properties'}'",
    }
    executor_python = sys.executable
    if environment_kind and not _has_local_master(spark_options):
        archive_path = build_environment_archive(gpu=environment_kind == "gpu")
        attached_files["--archives"].append(f"{archive_path.as_uri()}#environment")
        spark_conf["spark.executorEnv.PYTHONPATH"] = "environment"
        executor_python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    os.environ.setdefault("PYSPARK_PYTHON", executor_python)
    os.environ["SPARK_HOME"] = str(spark_home)

    command = [str(spark_home / "bin" / "spark-submit")]
    for option in FILE_LIST_OPTIONS:
        if files := attached_files[option] + user_files[option]:
            command += [option, ",".join(files)]
    for key, value in spark_conf.items():
        command += ["--conf", f"{key}={value}"]
    return [*command, *spark_options, *_get_script_arguments(repository_root, job_name), *job_options]


def _split_arguments(argv: list[str]) -> tuple[str, list[str], list[str]]:
    """Return the job's name, the options before `--` and the options after it."""
    if not argv or argv[0] not in JOB_NAMES or "--" not in argv:
        raise UserError(f"The arguments are {USAGE}\nJOB is one of: {', '.join(JOB_NAMES)}.")
    separator_index = argv.index("--")
    return argv[0], argv[1:separator_index], argv[separator_index + 1 :]


def _parse_submit_options(options: list[str]) -> tuple[str | None, dict[str, list[str]], list[str]]:
    """Return the value of `--ship-env`, the values of each of FILE_LIST_OPTIONS, and the remaining `options`."""
    parser = Parser(prog="spark-submit.sh", add_help=False, allow_abbrev=False)
    parser.add_argument("--ship-env", choices=["cpu", "gpu"])
    for option in FILE_LIST_OPTIONS:
        parser.add_argument(option, dest=option, action="append", default=[])
    arguments, remaining_options = parser.parse_known_args(options)
    user_files = {option: getattr(arguments, option) for option in FILE_LIST_OPTIONS}
    return arguments.ship_env, user_files, remaining_options


def _find_spark_home() -> Path:
    """Return SPARK_HOME, or else the directory of the installed pyspark package."""
    if spark_home := os.environ.get("SPARK_HOME"):
        return Path(spark_home)
    spec = importlib.util.find_spec("pyspark")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _is_s3_job(job_name: str, job_arguments: argparse.Namespace) -> bool:
    """Return whether the JVM accesses S3. Only Python reads the inputs, and only Python writes `flickr`'s output."""
    return job_name != "flickr" and any(is_s3_path(getattr(job_arguments, name, None)) for name in ("out", "model"))


def _has_local_master(spark_options: list[str]) -> bool:
    return any(re.fullmatch(f"(--master=)?{LOCAL_MASTER_PATTERN}", option) for option in spark_options)


def _get_script_arguments(repository_root: Path | None, job_name: str) -> list[str]:
    if repository_root is None:
        return [str(CLI_DIRECTORY / "driver.py"), job_name]
    return [str(repository_root / "jobs" / f"{job_name.replace('-', '_')}.py")]


def submit_job(repository_root: Path | None, argv: list[str]) -> None:
    """Run spark-submit for `argv`, print the job's results, and exit with its status.

    spark-submit merges the driver's standard output and standard error. All that it prints therefore goes to standard
    error, and the driver writes its results to a temporary file.
    """
    command = build_submit_command(repository_root, argv)
    with tempfile.NamedTemporaryFile("r") as results_file:
        environment = os.environ | {RESULTS_VARIABLE: results_file.name}
        with subprocess.Popen(command, stdout=sys.stderr, env=environment) as process:
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        print(results_file.read(), end="", flush=True)
    # A negative return code is the number of the signal that killed the process.
    sys.exit(process.returncode if process.returncode >= 0 else 128 - process.returncode)


def run_job(job_name: str) -> int:
    """Run the command `job_name` in the Spark driver and return its exit status. Each script in jobs/ calls this."""
    argv = [job_name, *sys.argv[1:]]
    if RESULTS_VARIABLE not in os.environ:
        return run_cli(argv)
    with open(os.environ[RESULTS_VARIABLE], "w") as results_file, redirect_stdout(results_file):
        return run_cli(argv)


def main() -> int:
    """Run `viewgraph-submit`."""
    return run_with_exit_status(lambda: submit_job(None, sys.argv[1:]))


if __name__ == "__main__":  # spark-submit.sh passes the repository root as the first argument
    sys.exit(run_with_exit_status(lambda: submit_job(Path(sys.argv[1]), sys.argv[2:])))
