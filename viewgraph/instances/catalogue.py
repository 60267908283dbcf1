"""Input discovery: the files of each object to enroll, and the clips to recognize."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePosixPath

from viewgraph.core.errors import UserError
from viewgraph.images.files import NO_EXTENSION, InputFile, get_extension, is_image_file, walk_files
from viewgraph.images.notes import InputNotes, format_notes
from viewgraph.instances.frames import MEDIA_SUFFIXES
from viewgraph.storage.paths import StoragePath, get_path_type, to_storage_path, wrap_io_errors

logger = logging.getLogger(__name__)

MAX_OBJECT_COUNT = 5000
MAX_FILE_COUNT = 2_000_000
ClipPaths = str | StoragePath | Iterable[str | StoragePath]


def find_objects(
    directory: str | StoragePath, notes: InputNotes, allow_empty: bool = False
) -> dict[str, list[InputFile]]:
    """Return each object's files, sorted by object name. Skipped files are counted in `notes`.

    An object is a subdirectory of images or videos, `directory/<name>/`, or one file, such as `directory/<name>.mp4`.
    """
    root = to_storage_path(directory)
    if _is_file(root):
        raise UserError(f"{directory} is a file. Pass a directory that contains a video or a subdirectory per object.")
    files_by_object: dict[str, list[InputFile]] = {}
    for file in _list_media_files(root, notes, allow_empty):
        files_by_object.setdefault(_get_object_name(file, root), []).append(file)
    if len(files_by_object) > MAX_OBJECT_COUNT:
        raise UserError(
            f"{directory} contains {len(files_by_object):,} objects. The limit for one gallery is {MAX_OBJECT_COUNT:,}."
        )
    return dict(sorted(files_by_object.items()))


def find_clips(clips: ClipPaths) -> list[InputFile]:
    """Return the files at the paths `clips`, in the given order and without duplicates.

    A directory contributes its images and videos. A file that is passed explicitly is included whatever its extension.
    """
    paths = [clips] if isinstance(clips, str | os.PathLike | StoragePath) else clips
    notes = InputNotes()
    files: list[InputFile] = []
    for root in map(to_storage_path, paths):  # type: ignore[arg-type]
        files.extend(walk_files(root, notes) if _is_file(root) else _list_media_files(root, notes))
    for message in format_notes(notes.to_dict()):
        logger.info("%s", message)
    return list(dict.fromkeys(files))


def _get_object_name(file: InputFile, root: StoragePath) -> str:
    root_depth = len(PurePosixPath(str(root)).parts)
    first_part, *other_parts = PurePosixPath(file.printable_path).parts[root_depth:]
    return unicodedata.normalize("NFC", first_part if other_parts else PurePosixPath(first_part).stem)


def _is_file(path: StoragePath) -> bool:
    with wrap_io_errors(f"read {path}"):
        return get_path_type(path) == "file"


def _list_media_files(root: StoragePath, notes: InputNotes, allow_empty: bool = False) -> list[InputFile]:
    """Return the images and videos under `root`, in natural sort order."""
    with wrap_io_errors(f"read {root}"):
        files = list(islice(_walk_media_files(root, notes), MAX_FILE_COUNT + 1))
    if not files and not allow_empty:
        raise UserError(" ".join([f"{root} contains no photos or videos.", *format_notes(notes.to_dict())]))
    if len(files) > MAX_FILE_COUNT:
        raise UserError(f"{root} exceeds the limit of {MAX_FILE_COUNT:,} files. Pass a DataFrame, or split the input.")
    return sorted(files, key=_get_natural_sort_key)


def _walk_media_files(root: StoragePath, notes: InputNotes) -> Iterator[InputFile]:
    for file in walk_files(root, notes):
        extension = get_extension(file.path)
        if extension in MEDIA_SUFFIXES or (extension == NO_EXTENSION and is_image_file(file.path)):
            yield file
        else:
            notes.skipped[extension] += 1


def _get_natural_sort_key(file: InputFile) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path)
