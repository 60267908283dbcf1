"""The schemas of `manifest.json` for models, results and galleries, and the functions that read and serialize it.

A manifest is a plain dict at run time. Validation never changes it, so keys that no schema declares are kept.
A key is `NotRequired` if manifests of stored format 1 lack it, unless a comment gives another reason.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import TypeAdapter, ValidationError

from viewgraph.core.errors import UserError
from viewgraph.storage.paths import StoragePath, wrap_io_errors

MANIFEST_FILE_NAME = "manifest.json"
FORMAT_NAME = "viewgraph"
# Format 1 has no versions of galleries and no record of a table's parts. Formats 1 and 2 have no student.
FORMAT_VERSION = 3
GALLERY_KIND = "gallery"
ALL_KINDS = ("model", "result", GALLERY_KIND)


class ManifestHeader(TypedDict):
    """The keys of every manifest. It has no others until the first version is published."""

    format: str
    format_version: int
    kind: Literal["model", "result", "gallery"]


class AngleMetadata(TypedDict):
    category: str | None
    doubts: list[str]
    to_label: list[int]  # image ids


class ResultCounts(TypedDict):
    photos: int
    status: dict[str, int]
    wedges: NotRequired[list[int]]  # only with angles
    sectors: NotRequired[list[int]]  # only with angles


class ModelCounts(ResultCounts):
    nodes: int
    warps: int
    edges: int
    paths: dict[str, int]


class FittedStageRecord(TypedDict):
    key: str
    facts: dict[str, Any]


class DriftBaseline(TypedDict):
    """The collection at the model's last fit."""

    photos: int
    nodes: int
    far: float


class ImageCollectionManifest(ManifestHeader):
    """The keys that models and results share."""

    version: int
    previous: int | None
    key: str
    written: str
    inputs: str
    settings: dict[str, Any]
    versions: dict[str, str]  # of libraries
    weights: NotRequired[dict[str, str]]
    skipped: NotRequired[dict[str, int]]
    warnings: NotRequired[list[str]]
    anchor_warnings: NotRequired[list[str]]
    retryable: NotRequired[int]
    angles: AngleMetadata | None
    devices: dict[str, int]
    stages: dict[str, Any]


class ResultManifest(ImageCollectionManifest):
    counts: ResultCounts


class ModelManifest(ImageCollectionManifest):
    counts: ModelCounts
    fitted: dict[str, FittedStageRecord]
    baseline: DriftBaseline


class GalleryObject(TypedDict):
    name: str
    key: str  # the name of its directory in `objects/`
    views: int
    damaged: dict[str, str]  # from a file's path to the reason
    placed: int
    directions: list[float]  # degrees
    widest_gap: float | None  # degrees
    detail: int
    descriptors: int
    points: int
    doubts: list[str]
    confused_with: list[str]


class GalleryManifest(ManifestHeader):
    version: NotRequired[int]
    previous: NotRequired[int | None]
    key: NotRequired[str]
    written: NotRequired[str]
    objects: list[GalleryObject]
    failed: dict[str, str]
    changes: NotRequired[dict[str, list[str]]]
    skipped: NotRequired[dict[str, int]]
    warnings: NotRequired[list[str]]


SCHEMAS: dict[str, type] = {"model": ModelManifest, "result": ResultManifest, GALLERY_KIND: GalleryManifest}


def has_manifest(directory: StoragePath) -> bool:
    """Return whether `directory` has a viewgraph manifest, valid or not."""
    return read_unvalidated_manifest(directory) is not None


def is_published(manifest: dict[str, Any]) -> bool:
    """Return whether `manifest` is more than the header with which a job marks its new output directory."""
    return not manifest.keys() <= ManifestHeader.__required_keys__


def read_unvalidated_manifest(directory: StoragePath) -> dict[str, Any] | None:
    """Return the manifest in `directory`, or None if the file is missing, is not JSON or is another program's."""
    try:
        return _parse_manifest(directory / MANIFEST_FILE_NAME)
    except ValueError:
        return None


def read_manifest(directory: StoragePath, kinds: Sequence[str] = ALL_KINDS, hint: str = "") -> dict[str, Any]:
    """Return the validated manifest in `directory`.

    Raises UserError if it is missing or damaged, or if its kind is not in `kinds`. In the last case the message
    ends with `hint`.
    """
    path = directory / MANIFEST_FILE_NAME
    try:
        with wrap_io_errors(f"read {directory}"):
            manifest = _parse_manifest(path)
    except ValueError as error:
        raise UserError(f"{directory} is not a viewgraph {kinds[0]}: {path} is not valid JSON ({error}).") from None
    if manifest is None:
        raise UserError(f"{directory} is not a viewgraph {kinds[0]}.")
    format_version = manifest["format_version"]
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise UserError(
            f"{directory} was written by a later viewgraph: its format_version is {format_version}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade to open it."
        )
    try:
        _validate_manifest(manifest)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_name = ".".join(map(str, first_error["loc"]))
        raise UserError(f"{path} is damaged at the field {field_name!r}: {first_error['msg']}.") from None
    if manifest["kind"] not in kinds:
        raise UserError(f"{directory} is a {manifest['kind']}, not a {kinds[0]}. {hint}".rstrip())
    return manifest


def serialize_manifest(fields: dict[str, Any]) -> str:
    """Return the JSON text of a manifest with these `fields`, in the current format.

    Raises pydantic's ValidationError if `read_manifest` would reject that text.
    """
    format_fields = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION}
    other_fields = {name: value for name, value in fields.items() if name not in format_fields}
    text = json.dumps(format_fields | other_fields, indent=2) + "\n"
    _validate_manifest(json.loads(text))
    return text


def _parse_manifest(path: StoragePath) -> dict[str, Any] | None:
    """Return None if the file is missing or is another program's. Raises ValueError if it is not JSON."""
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return None
    is_own = isinstance(manifest, dict) and manifest.get("format") == FORMAT_NAME and "format_version" in manifest
    return manifest if is_own else None


def _validate_manifest(manifest: dict[str, Any]) -> None:
    _get_type_adapter(ManifestHeader).validate_python(manifest, strict=True)
    if is_published(manifest):
        _get_type_adapter(SCHEMAS[manifest["kind"]]).validate_python(manifest, strict=True)


@cache
def _get_type_adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)
