"""Which files viewgraph wrote. Jobs delete files only through this module, so a user's files are never removed.

A file with a fixed name is identified by its exact path in a layout. A table's part files have generated names, so
they are recorded in the table's `_parts.json` before they are written. A table without that record is in stored
format 1, where the table's position in the layout determines the form of those names.
"""

import json
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count, takewhile
from pathlib import Path

from viewgraph.core.stored_names import StageName
from viewgraph.storage.paths import (
    TEMPORARY_DIRECTORY_PREFIX,
    TEMPORARY_FILE_NAME,
    StoragePath,
    copy_files,
    list_entries,
    remove_empty_directory,
    remove_files,
    write_atomically,
)

# Maps a regular expression for a name to None for a file, or to the layout of a subdirectory.
type Layout = dict[str, Layout | None]

PARTS_RECORD_FILE_NAME = "_parts.json"
CACHE_KEY_PATTERN = "[0-9a-f]{16}"
UUID_PATTERN = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
PART_PREFIX_PATTERN = "part-[0-9a-f]{12}"
SPARK_SUFFIX_PATTERN = rf"-\d{{5,}}-{UUID_PATTERN}-c\d{{3}}(?:\.\w+)?\.parquet"
PREFIXED_PART_REGEX = re.compile(rf"({PART_PREFIX_PATTERN})(?:-\d+\.parquet|{SPARK_SUFFIX_PATTERN})")

# The forms of part names in stored format 1, by the code that wrote them.
FORMAT_1_SPARK_PART = f"part{SPARK_SUFFIX_PATTERN}"
FORMAT_1_TASK_PART = rf"{PART_PREFIX_PATTERN}-\d{{5,}}\.parquet"
FORMAT_1_MAPPED_PART = rf"\d+-{FORMAT_1_TASK_PART}"  # the size and name of the file that it was computed from
FORMAT_1_DRIVER_PART = r"part-0\.parquet"
# The table of `ingest` or `flickr` is the output directory itself, which is identified by its marker file.
FORMAT_1_PARTS_BY_MARKER = {"_ingest.json": FORMAT_1_TASK_PART, "_flickr.json": r"part-\d+\.parquet"}
VERSION_DIRECTORY_PATTERN = r"(?:versions/\d+|tables)"
STAGE_KEY_PATTERN = f"(?:-{CACHE_KEY_PATTERN})?"  # a stage's directory has this suffix in work/, but not in fitted/
FORMAT_1_IMAGE_INDEX_PATH = f"listing{STAGE_KEY_PATTERN}/table"
# Pairs of regular expressions: the end of a table's path, and its part names. `planes` is in two pairs, since a fit
# wrote it in tasks and a refresh on the driver. The first pair that matches a file applies.
FORMAT_1_PARTS_BY_PATH = [
    (f"{VERSION_DIRECTORY_PATTERN}/(?:images|stamps|vectors|copies)", FORMAT_1_SPARK_PART),
    (f"{VERSION_DIRECTORY_PATTERN}/(?:nodes|edges|paths|overview)", FORMAT_1_DRIVER_PART),
    (f"{VERSION_DIRECTORY_PATTERN}/thumbnails", FORMAT_1_MAPPED_PART),
    (f"(?:changes|duplicates|usable|density|nearest){STAGE_KEY_PATTERN}/table", FORMAT_1_SPARK_PART),
    (f"(?:features|planes){STAGE_KEY_PATTERN}/table", FORMAT_1_TASK_PART),
    (f"(?:nodes|planes|edges|tree|paths|spins){STAGE_KEY_PATTERN}/table", FORMAT_1_DRIVER_PART),
    (f"(?:vectors|angles){STAGE_KEY_PATTERN}/table", FORMAT_1_MAPPED_PART),
    (f"changes{STAGE_KEY_PATTERN}/digests", FORMAT_1_TASK_PART),
    (f"duplicates{STAGE_KEY_PATTERN}/(?:copies|candidates|confirmed|originals)", FORMAT_1_SPARK_PART),
    (f"survey{STAGE_KEY_PATTERN}/seen", FORMAT_1_SPARK_PART),
    (r"shards/(?:\d+|placed)|input/[0-9a-f]{32}", FORMAT_1_SPARK_PART),
]

TEMPORARY_DIRECTORY_PATTERN = re.escape(TEMPORARY_DIRECTORY_PREFIX) + "[a-z0-9_]{8}"  # of `paths.atomic_write`
TEMPORARY_FILES_LAYOUT: Layout = {TEMPORARY_DIRECTORY_PATTERN: {TEMPORARY_FILE_NAME: None}, r"\.draft-link": None}
SPARK_FILES_LAYOUT: Layout = {rf"\.?(?:(?:part|{PART_PREFIX_PATTERN}){SPARK_SUFFIX_PATTERN}|_SUCCESS)(?:\.crc)?": None}
SPARK_TEMPORARY_LAYOUT: Layout = {"_temporary": {r"\d+": {"_temporary": {r"attempt_\w+": SPARK_FILES_LAYOUT}}}}
TABLE_LAYOUT: Layout = {r"_SUCCESS|\._SUCCESS\.crc": None, **SPARK_TEMPORARY_LAYOUT}  # and its parts
STAGE_NAME_PATTERN = "|".join(StageName)
SHARDS_LAYOUT: Layout = {r"\d+|placed": TABLE_LAYOUT}
STAGE_LAYOUT: Layout = {
    r"_done\.json|(?:finder|student|projection|compass|anchors)\.safetensors": None,
    "table|copies|candidates|confirmed|originals|seen|digests": TABLE_LAYOUT,
    "shards": SHARDS_LAYOUT,
}
VERSION_LAYOUT: Layout = {
    r"_begun|manifest\.json|report\.html": None,
    "images|nodes|edges|paths|overview|stamps|vectors|thumbnails|copies": TABLE_LAYOUT,
    "fitted": {STAGE_NAME_PATTERN: STAGE_LAYOUT},
}
STORED_DATAFRAMES_LAYOUT: Layout = {"[0-9a-f]{32}": TABLE_LAYOUT}
CHECKPOINTS_LAYOUT: Layout = {
    "probe": None,
    UUID_PATTERN: {
        r"rdd-\d+": {r"\.{0,2}(?:part-\d{5,}(?:-attempt-\d+)?|_partitioner)(?:\.crc)?": None},
        r"connected-components-[0-9a-f]{8}": {r"\d+": SPARK_FILES_LAYOUT | SPARK_TEMPORARY_LAYOUT},
    },
}
GALLERY_OBJECT_LAYOUT: Layout = {r"facts\.json|cloud\.ply|(?:album|described|cloud|descriptorindex)\.safetensors": None}
GALLERY_MODELS_LAYOUT: Layout = {
    r"pictures|(?:plain|object|stable|3D) points|observations|trajectories|trajectory sets|(?:\d+|set) words"
    "|word weights|sparse codes|bags of sets|BagOfWords|SpatialPyramid|VideoGoogle|SparsePyramid": {
        r"(?:album|bank|trajectories|vectors|vocabulary|wordweights|dictionary|codebook|bags)\.safetensors": None
    }
}


def list_parts(table: StoragePath) -> dict[str, int]:
    """Return the size in bytes of each Parquet file that viewgraph wrote in `table`, sorted by name."""
    return select_parts(table, list_entries(table))


def select_parts(table: StoragePath, entries: dict[str, int | None]) -> dict[str, int]:
    """Return the parts of `table` among `entries`, which is its result from `list_entries`."""
    files = {name: size for name, size in sorted(entries.items()) if size is not None}
    if PARTS_RECORD_FILE_NAME in files:
        recorded = set(json.loads((table / PARTS_RECORD_FILE_NAME).read_bytes()))
        return {name: size for name, size in files.items() if _get_record_entry(name) in recorded}
    return {name: files[name] for name in _select_format_1_parts(table, files.keys())}


def _select_format_1_parts(table: StoragePath, file_names: Collection[str]) -> list[str]:
    """Return those of `file_names` that have the form in which stored format 1 wrote the parts of `table`."""
    patterns = [pattern for marker, pattern in FORMAT_1_PARTS_BY_MARKER.items() if marker in file_names]
    if not patterns and _has_path_suffix(table, FORMAT_1_IMAGE_INDEX_PATH):
        # One part lists the image files, and there is one for each Parquet input, numbered from 0.
        names = chain(["loose.parquet"], (f"part-{index}.parquet" for index in count()))
        return list(takewhile(file_names.__contains__, names))
    patterns = patterns or [pattern for suffix, pattern in FORMAT_1_PARTS_BY_PATH if _has_path_suffix(table, suffix)]
    for pattern in patterns:
        if part_names := [name for name in file_names if re.fullmatch(pattern, name)]:
            return part_names
    return []


def _has_path_suffix(path: StoragePath, suffix_pattern: str) -> bool:
    return bool(re.search(f"/(?:{suffix_pattern})$", path.as_posix()))


def record_parts(table: StoragePath, names: Iterable[str]) -> None:
    """Record that files with these `names` are about to be written in `table`. Only the lock's holder calls this."""
    record = {_get_record_entry(name) for name in [*list_parts(table), *names]}
    write_atomically(table / PARTS_RECORD_FILE_NAME, json.dumps(sorted(record)))


def reserve_part_prefix(table: StoragePath) -> str:
    """Record and return a new prefix, under which `<prefix>-<index>.parquet` are parts of `table`."""
    prefix = f"part-{uuid.uuid4().hex[:12]}"
    record_parts(table, [prefix])
    return prefix


def _get_record_entry(name: str) -> str:
    match = PREFIXED_PART_REGEX.fullmatch(name)
    return match[1] if match else name


def remove_parts(table: StoragePath, names: Iterable[str]) -> None:
    """Remove the parts with these `names`, which come from `list_parts`, and Hadoop's checksums of them."""
    names = list(names)
    checksums = list_entries(table).keys() & {f".{name}.crc" for name in names} if names else set()
    remove_files([table / name for name in [*checksums, *names]])


def remove_own_files(directory: StoragePath, layout: Layout) -> None:
    """Remove what viewgraph wrote in `directory`, and then the directory itself if it is empty."""
    files, subdirectories = _list_own_entries(directory, layout)
    for name, sublayout in subdirectories.items():
        remove_own_files(directory / name, sublayout)
    # The record is removed last, so that the next job can finish a removal that was killed.
    remove_files([directory / name for name in files if name != PARTS_RECORD_FILE_NAME])
    remove_files([directory / name for name in files if name == PARTS_RECORD_FILE_NAME])
    remove_empty_directory(directory)


def remove_temporary_files(directory: StoragePath) -> None:
    """Remove the temporary files that a killed job left in `directory`."""
    files, subdirectories = _list_own_entries(directory, TEMPORARY_FILES_LAYOUT)
    remove_files([directory / name for name in files])
    for name, layout in subdirectories.items():
        remove_own_files(directory / name, layout)


def copy_own_files(source: StoragePath, target: StoragePath, layout: Layout) -> None:
    """Copy what viewgraph wrote in `source` to `target`, on the same file system. Records are copied first."""
    relative_paths = list(_walk_own_files(source, layout))
    records = [path.as_posix() for path in relative_paths if path.name == PARTS_RECORD_FILE_NAME]
    other_files = [path.as_posix() for path in relative_paths if path.name != PARTS_RECORD_FILE_NAME]
    for batch in (records, other_files):  # on S3, the files of one batch are copied concurrently
        copy_files([source / path for path in batch], [target / path for path in batch])


def _walk_own_files(directory: StoragePath, layout: Layout) -> Iterator[Path]:
    files, subdirectories = _list_own_entries(directory, layout)
    yield from map(Path, files)
    for name, sublayout in subdirectories.items():
        yield from (name / path for path in _walk_own_files(directory / name, sublayout))


def _list_own_entries(directory: StoragePath, layout: Layout) -> tuple[list[str], dict[str, Layout]]:
    """Return the names of viewgraph's files in `directory`, and the layout of each of its subdirectories."""
    entries = list_entries(directory)
    files: list[str] = []
    subdirectories: dict[str, Layout] = {}
    for pattern, sublayout in (layout | TEMPORARY_FILES_LAYOUT).items():
        for name in filter(re.compile(pattern).fullmatch, entries):
            if sublayout is None and entries[name] is not None:
                files.append(name)
            elif sublayout is not None and entries[name] is None:
                subdirectories[name] = sublayout
    if layout is TABLE_LAYOUT:
        parts = select_parts(directory, entries)
        files += entries.keys() & {*parts, *(f".{name}.crc" for name in parts), PARTS_RECORD_FILE_NAME}
    return files, subdirectories
