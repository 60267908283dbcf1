"""Cache keys and stored file and tensor names are declared, so that renaming code cannot change stored data."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from viewgraph.core.stored_names import compute_cache_key, tensor_field
from viewgraph.storage.arrays import load_arrays, save_arrays

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
PARTS = st.recursive(
    SCALARS, lambda part: st.lists(part) | st.lists(part).map(tuple) | st.dictionaries(SCALARS, part), max_leaves=8
)


@given(st.lists(PARTS))
def test_cache_key_of_literals_matches_format_1(parts):
    assert compute_cache_key(*parts) == hashlib.sha256(ascii((3, tuple(parts))).encode()).hexdigest()[:16]


def test_cache_key_rejects_object_without_declared_parts():
    @dataclass
    class Options:
        size: int

    with pytest.raises(TypeError, match="Options"):
        compute_cache_key([Options(1)])


def test_arrays_are_stored_under_declared_names(tmp_path):
    @dataclass
    class RenamedClass:
        FILE_NAME: ClassVar[str] = "declared.safetensors"

        renamed_field: np.ndarray = tensor_field("declared_tensor")

    save_arrays(RenamedClass(np.arange(3)), tmp_path)

    assert list(load_file(tmp_path / "declared.safetensors")) == ["declared_tensor"]
    assert load_arrays(RenamedClass, tmp_path).renamed_field.tolist() == [0, 1, 2]
