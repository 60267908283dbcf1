"""Declarations of the names and keys in stored data, which must not depend on the names in the code."""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# A part of every cache key. Incrementing it invalidates all cached stage outputs, including every image's features.
CACHE_VERSION = 3
TENSOR_NAME = "tensor_name"


class StageName(StrEnum):
    """The stages. Each value is the stored name, in directory names, manifests and cache keys."""

    IMAGE_INDEX = "listing"
    CHANGES = "changes"
    CALIBRATION = "survey"
    FEATURES = "features"
    PCA = "projection"
    EMBEDDINGS = "vectors"
    DUPLICATES = "duplicates"
    UNIQUE = "usable"
    DENSITY = "density"
    NODES = "nodes"
    NEAREST = "nearest"
    PLANES = "planes"
    EDGES = "edges"
    TREE = "tree"
    PATHS = "paths"
    ESTIMATOR = "compass"
    AZIMUTHS = "angles"
    SPINS = "spins"
    TABLES = "tables"

    @property
    def label(self) -> str:
        """The name in progress messages and reports."""
        return self.name.lower().replace("_", " ")


def tensor_field(name: str) -> Any:
    """Declare a dataclass field that is stored as the tensor `name` of a safetensors file."""
    return field(metadata={TENSOR_NAME: name})


@dataclass(frozen=True)
class KeyLiteral:
    """A part of a cache key that is hashed as exactly `text`."""

    text: str


def compute_cache_key(*parts: object) -> str:
    """Return 16 hexadecimal digits that identify `parts`.

    A part is None, a bool, int, float, str, bytes or StageName, a list, tuple or dict of parts, or an object whose
    method `get_key_parts` returns a part. Any other type raises TypeError, so no class or field name enters a key.
    """
    return hashlib.sha256(_serialize_part((CACHE_VERSION, parts)).encode()).hexdigest()[:16]


def _serialize_part(part: object) -> str:
    """Return `part` in the syntax of a Python literal, which is the serialization of stored format 1."""
    if isinstance(part, KeyLiteral):
        return part.text
    if hasattr(part, "get_key_parts"):
        return _serialize_part(part.get_key_parts())
    if isinstance(part, StageName):
        return ascii(part.value)
    if part is None or type(part) in (bool, int, float, str, bytes):
        return ascii(part)
    if type(part) is dict:
        items = (f"{_serialize_part(key)}: {_serialize_part(value)}" for key, value in part.items())
        return "{" + ", ".join(items) + "}"
    if type(part) is list:
        return "[" + ", ".join(map(_serialize_part, part)) + "]"
    if type(part) is tuple:
        return "(" + ", ".join(map(_serialize_part, part)) + (",)" if len(part) == 1 else ")")
    raise TypeError(f"A {type(part).__name__} cannot be part of a cache key, since it has no get_key_parts method.")
