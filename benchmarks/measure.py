"""Measurement of wall-clock time and peak memory, and the setup that the benchmarks share."""

import contextlib
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import psutil

from viewgraph.backbones.files import prepare_backbone
from viewgraph.backbones.registry import BACKBONES
from viewgraph.core.stored_names import StageName
from viewgraph.detection.prompts import PromptEmbeddings

VIEWGRAPH_COMMAND = [sys.executable, "-m", "viewgraph"]
# Memory is sampled more often at first, so that a short command still has several samples.
INITIAL_SAMPLE_COUNT = 20
INITIAL_SAMPLE_INTERVAL_SECONDS = 0.05
SAMPLE_INTERVAL_SECONDS = 0.25


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float


def enable_progress_logging() -> None:
    """Write viewgraph's stage and progress messages to standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("viewgraph").setLevel(logging.INFO)


def warm_up_caches(category: str) -> None:
    """Download and convert every backbone and embed the prompts of `category`, so that no measurement includes it."""
    for backbone in BACKBONES:
        prepare_backbone(backbone)
    PromptEmbeddings.from_category(category, None)


def time_call[**P](function: Callable[P, object], *arguments: P.args, **options: P.kwargs) -> float:
    """Return the seconds that `function(*arguments, **options)` takes."""
    start_time = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - start_time


@contextlib.contextmanager
def track_peak_memory(process: psutil.Process) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the peak so far, in GB, of the total RSS of `process` and its descendants."""
    rss_samples = [0]
    stop_event = threading.Event()

    def sample_memory() -> None:
        with contextlib.suppress(psutil.Error):  # a process may exit while it is being sampled
            processes = [process, *process.children(recursive=True)]
            rss_samples.append(sum(member.memory_info().rss for member in processes))

    def get_interval_seconds() -> float:
        return SAMPLE_INTERVAL_SECONDS if len(rss_samples) > INITIAL_SAMPLE_COUNT else INITIAL_SAMPLE_INTERVAL_SECONDS

    def poll_memory() -> None:
        while not stop_event.wait(get_interval_seconds()):
            sample_memory()

    sample_memory()
    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield lambda: max(rss_samples) / 1e9
    finally:
        stop_event.set()


def measure_command(command: Sequence[object]) -> Measurement:
    """Run `command` with its standard output discarded. Exits if the command fails."""
    arguments = list(map(str, command))
    start_time = time.monotonic()
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as process, track_peak_memory(process) as get_peak_gb:
        if exit_status := process.wait():
            raise SystemExit(f"The command {arguments} exited with status {exit_status}.")
    return Measurement(time.monotonic() - start_time, get_peak_gb())


def format_stage_timings(timings: Mapping[str, Mapping[str, Any]]) -> str:
    """Format a manifest's `stages` as each stage's label and its seconds."""
    return ", ".join(f"{StageName(name).label} {timing['seconds']:.0f}" for name, timing in timings.items())
