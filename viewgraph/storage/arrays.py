"""Store dataclasses of fitted arrays as safetensors files, so that loading a model never unpickles anything."""

from dataclasses import Field, fields
from typing import Any, ClassVar, Protocol

import numpy as np
from safetensors.numpy import load, save

from viewgraph.core.stored_names import TENSOR_NAME
from viewgraph.storage.paths import StoragePath, write_atomically


class StoredArrays(Protocol):
    """A dataclass that declares its file's name, and each field's tensor name with `tensor_field`."""

    FILE_NAME: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


def encode_arrays(arrays: StoredArrays) -> bytes:
    return save(
        {field.metadata[TENSOR_NAME]: np.array(getattr(arrays, field.name), order="C") for field in fields(arrays)}
    )


def decode_arrays[T: StoredArrays](array_type: type[T], content: bytes) -> T:
    tensors = load(content)
    return array_type(**{field.name: tensors[field.metadata[TENSOR_NAME]] for field in fields(array_type)})


def save_arrays(arrays: StoredArrays, directory: StoragePath) -> None:
    write_atomically(directory / arrays.FILE_NAME, encode_arrays(arrays))


def load_arrays[T: StoredArrays](array_type: type[T], directory: StoragePath) -> T:
    return decode_arrays(array_type, (directory / array_type.FILE_NAME).read_bytes())
