"""Archive the package's code and its Python dependencies for the executors. Archives are cached by content."""

import hashlib
import importlib.metadata
import logging
import tarfile
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from viewgraph.storage.downloads import get_cache_directory
from viewgraph.storage.paths import atomic_write

logger = logging.getLogger(__name__)

PACKAGE_DIRECTORY = Path(__file__).parents[1]
DRIVER_ONLY_PACKAGES = {"pyspark", "nncf", "matplotlib", "deltalake"}  # executors use their own Spark's PySpark
GPU_PACKAGES = {"torch", "torchvision", "timm", "transformers"}


def build_code_archive() -> Path:
    """Return the path of a zip archive of this package, for `--py-files`."""
    paths = sorted(path for path in PACKAGE_DIRECTORY.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    checksums = [(path, hashlib.sha256(path.read_bytes()).digest()) for path in paths]
    archive_path = _get_archive_path("viewgraph.zip", checksums)
    if archive_path.exists():
        return archive_path
    with (
        atomic_write(archive_path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive,
    ):
        for path in paths:
            archive.write(path, path.relative_to(PACKAGE_DIRECTORY.parent))
    return archive_path


def build_environment_archive(gpu: bool) -> Path:
    """Return the path of a tar archive of the installed dependencies, with GPU_PACKAGES only if `gpu` is true.

    With it, executors need only the same Python version, operating system and processor architecture as the driver.
    """
    distributions = _find_dependencies(DRIVER_ONLY_PACKAGES if gpu else DRIVER_ONLY_PACKAGES | GPU_PACKAGES)
    installations = [
        (name, distribution.version, distribution.locate_file("")) for name, distribution in distributions.items()
    ]
    archive_path = _get_archive_path("environment.tar", installations)
    if archive_path.exists():
        return archive_path
    logger.info("Archiving %d Python packages for the executors. Later jobs reuse the archive.", len(distributions))
    with atomic_write(archive_path) as temporary_path, tarfile.open(temporary_path, "w", dereference=True) as archive:
        for distribution in distributions.values():
            _add_distribution(archive, distribution)
    return archive_path


def _add_distribution(archive: tarfile.TarFile, distribution: Distribution) -> None:
    """Add the files of `distribution` that are under site-packages, which excludes its scripts."""
    for file in distribution.files or []:
        if file.parts[0] != ".." and Path(file.locate()).is_file():
            archive.add(file.locate(), str(file))


def _find_dependencies(excluded_names: set[str]) -> dict[str, Distribution]:
    """Return viewgraph's transitive dependencies by sorted name, without following those in `excluded_names`."""
    distributions = {}
    visited = set()
    pending = [Requirement("viewgraph")]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        visit_key = (name, frozenset(requirement.extras))
        if name in excluded_names or visit_key in visited:
            continue
        visited.add(visit_key)
        distributions[name] = importlib.metadata.distribution(name)
        dependencies = map(Requirement, distributions[name].requires or [])
        pending.extend(dependency for dependency in dependencies if _is_required(dependency, requirement.extras))
    return {name: distributions[name] for name in sorted(distributions) if name != "viewgraph"}


def _is_required(dependency: Requirement, extras: set[str]) -> bool:
    """Return whether `dependency` applies on this platform to a package that is installed with `extras`."""
    marker = dependency.marker
    return marker is None or any(marker.evaluate({"extra": extra}) for extra in ["", *extras])


def _get_archive_path(file_name: str, content_key: object) -> Path:
    digest = hashlib.sha256(ascii(content_key).encode()).hexdigest()[:16]
    return get_cache_directory() / "shipped" / digest / file_name
