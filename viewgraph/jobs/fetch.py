"""The job `fetch`."""

import shutil
from pathlib import Path

from viewgraph.backbones.registry import get_checkpoints
from viewgraph.core.errors import UserError
from viewgraph.storage.downloads import JAR_DIRECTORY_NAME, compute_checksum, fetch_jars
from viewgraph.storage.paths import atomic_write


def fetch(out: str | Path | None = None, s3: bool = False) -> None:
    """Download the files of every registered backbone and the JARs into the cache.

    If `out` is given, copy them to that directory, which the setting `weights` can then name. If `s3` is true, include
    the JARs of Hadoop's S3 connector.
    """
    cached_paths = {Path(JAR_DIRECTORY_NAME, path.name): path for path in fetch_jars(None, s3)}
    for repository, checkpoint in get_checkpoints().items():
        for file_name in checkpoint.checksums:
            cached_paths[Path(repository, file_name)] = checkpoint.fetch_file(file_name, None)
    if out:
        for relative_path, cached_path in cached_paths.items():
            _copy_if_missing(cached_path, Path(out, relative_path))


def _copy_if_missing(source: Path, target: Path) -> None:
    """Copy `source` to `target`, or raise UserError if `target` exists with different content."""
    if not target.exists():
        with atomic_write(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
    elif compute_checksum(target) != compute_checksum(source):
        raise UserError(f"{target} exists with other content and was not replaced. Move it, or choose another --out.")
