"""The library reports only through `logging`, and the command line shows those records on standard error."""

import ast
import io
import logging
import queue
import re
import sys
import threading
import time
from contextlib import redirect_stderr
from logging.handlers import QueueHandler

import pytest
from conftest import REPOSITORY_ROOT

from viewgraph.cli.exit_status import run_with_exit_status
from viewgraph.cli.main import main
from viewgraph.core import progress
from viewgraph.core.progress import iterate_with_progress, report_progress

BAR_PATTERN = r"features     30% \|.{20}\| 3/10 photos, \S+ left"
TIMEOUT_SECONDS = 10

library_logger = logging.getLogger("viewgraph.example")


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(progress, "MIN_INFO_INTERVAL_SECONDS", 0.02)


@pytest.fixture
def package_logger():
    """The `viewgraph` logger, whose level and handlers are restored after the test."""
    logger = logging.getLogger("viewgraph")
    level = logger.level
    handlers = list(logger.handlers)
    yield logger
    logger.setLevel(level)
    logger.handlers = handlers


def report_until(condition):
    """Report 3 of 10 photos until `condition()` is true."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with report_progress("features", 10, "photos", lambda: 3):
        while not condition():
            assert time.monotonic() < deadline, f"the condition is false after {TIMEOUT_SECONDS} s"
            time.sleep(0.005)


def get_logging_state():
    names = ["", "viewgraph", progress.logger.name, "py4j.java_gateway", "py4j.clientserver"]
    loggers = map(logging.getLogger, names)
    return [(logger.level, logger.propagate, list(logger.handlers), list(logger.filters)) for logger in loggers]


def test_progress_reaches_host_handler_at_info_and_prints_nothing(package_logger, capsys):
    records = queue.SimpleQueue()
    package_logger.addHandler(QueueHandler(records))
    package_logger.setLevel(logging.INFO)

    report_until(lambda: not records.empty())

    record = records.get()
    assert record.levelno == logging.INFO
    assert re.fullmatch(BAR_PATTERN, record.getMessage())
    assert capsys.readouterr() == ("", "")


def test_progress_starts_no_thread_when_info_is_disabled(package_logger, monkeypatch, capsys):
    package_logger.setLevel(logging.WARNING)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))

    assert list(iterate_with_progress("features", "abc", 3, "photos")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_only_cli_prints_or_configures_logging():
    forbidden_calls = re.compile(r"print|sys\.std(out|err)\.write|logging\.basicConfig|.*\.addHandler")
    violations = []
    for path in (REPOSITORY_ROOT / "viewgraph").rglob("*.py"):
        if not path.is_relative_to(REPOSITORY_ROOT / "viewgraph" / "cli"):
            calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
            violations += [
                f"{path}:{call.lineno}" for call in calls if forbidden_calls.fullmatch(ast.unparse(call.func))
            ]
    assert violations == []


def test_cli_writes_plain_lines_when_stderr_is_not_terminal():
    def run_command():
        library_logger.info("started %s", "features")
        library_logger.debug("hidden")
        report_until(lambda: "photos" in stderr.getvalue())
        library_logger.warning("skipped 1 file")

    with redirect_stderr(io.StringIO()) as stderr:
        assert run_with_exit_status(run_command) == 0

    assert re.fullmatch(f"started features\n({BAR_PATTERN}\n)+skipped 1 file\n", stderr.getvalue())


def test_cli_redraws_and_erases_bar_on_terminal(monkeypatch):
    monkeypatch.setattr(progress, "MIN_INFO_INTERVAL_SECONDS", 2 * TIMEOUT_SECONDS)

    with redirect_stderr(TerminalStream()) as stderr:
        assert run_with_exit_status(lambda: report_until(lambda: stderr.getvalue().count("photos") >= 2)) == 0

    assert re.fullmatch(rf"(\r{BAR_PATTERN}\x1b\[K){{2,}}\r\x1b\[K", stderr.getvalue())


def test_cli_erases_bar_before_message_on_terminal():
    def run_command():
        progress.logger.info("bar")
        library_logger.warning("skipped 1 file")

    with redirect_stderr(TerminalStream()) as stderr:
        assert run_with_exit_status(run_command) == 0

    assert stderr.getvalue() == "\rbar\x1b[K\r\x1b[Kskipped 1 file\n"


def test_cli_follows_replaced_stderr(capsys):
    replacement = io.StringIO()

    def run_command():
        library_logger.info("first")
        with redirect_stderr(replacement):
            library_logger.info("second")

    assert run_with_exit_status(run_command) == 0
    assert capsys.readouterr().err == "first\n"
    assert replacement.getvalue() == "second\n"


def test_cli_restores_host_logging_configuration(package_logger):
    package_logger.addHandler(logging.StreamHandler(sys.stdout))
    package_logger.setLevel(logging.ERROR)
    expected_state = get_logging_state()

    assert run_with_exit_status(lambda: None) == 0
    assert get_logging_state() == expected_state
    assert main(["build"]) == 2
    assert get_logging_state() == expected_state
    with pytest.raises(SystemExit):
        main(["--version"])
    assert get_logging_state() == expected_state
