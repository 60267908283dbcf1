"""Read azimuth labels from CSV, and match labelled file names to the `source` of each input."""

import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from viewgraph.core.angles import SECTOR_NAMES
from viewgraph.core.errors import UserError
from viewgraph.images.files import has_image_suffix
from viewgraph.storage.csv_reading import MISSING_VALUES, read_csv_rows
from viewgraph.storage.paths import StoragePath, to_storage_path

# Degrees, by the visible side of the object. Its own left side is visible when its front points to the image's left.
AZIMUTH_BY_SIDE = {name: 45.0 * index for index, name in enumerate(SECTOR_NAMES)}
MAX_ABSOLUTE_DEGREES = 720

type PathParts = tuple[str, ...]


def parse_azimuth(text: str) -> float:
    """Convert `text`, in degrees or a side such as `rear-left`, to degrees in [0, 360). Raises ValueError."""
    words = re.findall("[a-z]+", text.lower().replace("back", "rear"))
    side = "-".join(sorted(set(words) - {"side"}, key=lambda word: word in ("left", "right")))
    if side in AZIMUTH_BY_SIDE and not re.search(r"\d", text):
        return AZIMUTH_BY_SIDE[side]
    numeric_text = re.sub(r"\s*(°|deg(rees?)?)$", "", text.strip().lower())
    degrees = float(numeric_text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    if not math.isfinite(degrees) or abs(degrees) > MAX_ABSOLUTE_DEGREES:
        raise ValueError(text)
    return degrees % 360


def read_labels(path: str | StoragePath) -> dict[str, float]:
    """Return the azimuths in the CSV file at `path`, in degrees by file name. Rows without an azimuth are ignored."""
    labels: dict[str, float] = {}
    for line_number, file_name, text, _ in read_csv_rows(to_storage_path(path), "azimuth"):
        if text.lower() in MISSING_VALUES:
            continue
        location = f"{path}, line {line_number}"
        try:
            azimuth = parse_azimuth(text)
        except ValueError:
            raise UserError(f"{location}: azimuth {text!r} is not degrees or a side such as front-left.") from None
        if not file_name:
            raise UserError(f"{location}: azimuth {text!r} has no file.")
        if labels.setdefault(file_name, azimuth) != azimuth:
            raise UserError(
                f"{location}: {file_name} has two different azimuths, {labels[file_name]:g} and {azimuth:g}."
            )
    if not labels:
        raise UserError(f"{path} has no azimuths.")
    return labels


def match_labels[T](
    labels: dict[str, T], sources: Iterable[str], require_all: bool = False, source_kind: str = "photos"
) -> dict[str, T]:
    """Return the values of `labels` by source, in time linear in the sizes of `labels` and `sources`.

    A key of `labels` is a source's whole path or its last components. With `require_all`, a key that matches no source
    is an error. `source_kind` is the plural noun for the sources in error messages.
    """
    source_index = _SourceIndex(sources, labels)
    labels_by_source: dict[str, T] = {}
    for file_name, label in labels.items():
        matches = source_index.find_sources(file_name)
        if require_all and not matches:
            raise UserError(f"{file_name} has a label but is not among the {source_kind}.")
        if len(matches) > 1:
            raise UserError(
                f"The labelled file {file_name} fits both {min(matches)} and {max(matches)}. Give more of its path."
            )
        if matches and labels_by_source.setdefault(matches[0], label) != label:
            raise UserError(f"{matches[0]} matches two different labels. Give more of their paths.")
    if not labels_by_source:
        raise UserError(f"None of the labelled files, such as {next(iter(labels))}, is among the {source_kind}.")
    return labels_by_source


class _SourceIndex:
    """`sources` by case-folded path, and by those path suffixes that occur in `file_names`."""

    def __init__(self, sources: Iterable[str], file_names: Iterable[str]) -> None:
        suffixes = {_split_path(file_name, ignore_case=True) for file_name in file_names}
        suffix_lengths = {len(suffix) for suffix in suffixes}
        self._sources_by_path: dict[PathParts, list[str]] = defaultdict(list)
        self._sources_by_suffix: dict[PathParts, list[str]] = defaultdict(list)
        for source in dict.fromkeys(sources):
            parts = _split_path(source, ignore_case=True)
            self._sources_by_path[parts].append(source)
            for length in suffix_lengths:
                if length < len(parts) and parts[-length:] in suffixes:
                    self._sources_by_suffix[parts[-length:]].append(source)

    def find_sources(self, file_name: str) -> list[str]:
        """Return the sources that `file_name` matches. Case is ignored unless some source matches in case too."""
        parts = _split_path(file_name, ignore_case=True)
        if matches := self._sources_by_path.get(parts) or self._sources_by_suffix.get(parts):
            exact_parts = _split_path(file_name)
            return [source for source in matches if _split_path(source)[-len(parts) :] == exact_parts] or matches
        # A row's key may be shorter than the file name, as `02.jpg` or `02` is for `images/02.jpg`.
        for variant in list_name_variants(file_name):
            variant_parts = _split_path(variant, ignore_case=True)
            for start in range(len(variant_parts)):
                if matches := self._sources_by_path.get(variant_parts[start:]):
                    return matches
        return []


def list_name_variants(file_name: str) -> list[str]:
    """Return `file_name` and, since a shard's keys have no extension, `file_name` without its image extension."""
    return [file_name, posixpath.splitext(file_name)[0]] if has_image_suffix(file_name) else [file_name]


def get_normalized_name(path: str) -> str:
    """Return the last component of `path`, Unicode-normalized and case-folded."""
    return _split_path(path, ignore_case=True)[-1]


def _split_path(path: str, ignore_case: bool = False) -> PathParts:
    """Split `path` into components, without `.`, `..` or the apostrophe that `export` puts before a formula."""
    normalized_path = unicodedata.normalize("NFKC", path.removeprefix("'"))
    normalized_path = normalized_path.replace("\\", "/").replace("s3://", "s3a://", 1)
    parts = (normalized_path.casefold() if ignore_case else normalized_path).split("/")
    return (*(part for part in parts[:-1] if part not in ("", ".", "..")), parts[-1])
