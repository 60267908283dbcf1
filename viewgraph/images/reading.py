"""Read and decode, one at a time, the images that image index rows point to or that a caller passes."""

import hashlib
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from viewgraph.core.errors import UserError
from viewgraph.images.decoding import (
    MAX_FILE_BYTES,
    PHOTO_DRAFT_SIZE,
    REASON_TOO_LARGE,
    UnreadableImageError,
    decode_image_with_pixel_count,
    remove_padding,
)
from viewgraph.images.files import (
    decode_file_uri,
    has_image_suffix,
    has_shard_suffix,
    is_linkable_path,
    open_file,
    read_file,
)
from viewgraph.images.parquet_files import compute_batch_size, open_parquet
from viewgraph.storage.paths import StoragePath, is_transient
from viewgraph.storage.s3 import get_s3_response, is_s3_path

MAX_BATCH_IMAGE_COUNT = 64
REASON_MISSING = "the file is missing"
REASON_NO_IMAGE = "the row has no picture"
REASON_PERMISSION_DENIED = "permission denied"
REASON_ARCHIVED = "the object is archived: restore it"
# These can be resolved without a change to the file, so the next job retries them. The last is the reason that
# format 1 stored for a MemoryError.
RETRYABLE_REASONS = [REASON_PERMISSION_DENIED, REASON_ARCHIVED, "damaged: "]
NO_MEMBER = "-"  # the `column` of a shard's row whose download failed

ImageSource = str | os.PathLike | StoragePath | bytes | bytearray | memoryview | BinaryIO | np.ndarray | Image.Image
ImageContent = bytes | UnreadableImageError


@dataclass(frozen=True)
class ImageRecord:
    """A decoded image, or the reason that it cannot be decoded."""

    index_row: Any  # its row of the image index, as a named tuple
    digest: int = 0  # of the file's bytes, so that random choices do not depend on names or order
    image: np.ndarray | None = None  # (height, width, 3) uint8 RGB
    original_pixel_count: int = 0
    original_byte_count: int = 0
    reason: str | None = None  # set if `image` is None


def read_image_contents(image_index: pd.DataFrame) -> Iterator[tuple[Any, ImageContent]]:
    """Yield each row of `image_index` with its image's bytes or error, ordered by `file` and `row`."""
    sorted_index = image_index.assign(file=image_index["file"].map(bytes)).sort_values(["file", "row"])
    for encoded_path, group in groupby(sorted_index.itertuples(index=False), lambda row: row.file):
        rows = list(group)
        path = os.fsdecode(encoded_path)
        column_name = rows[0].column
        if not column_name:
            contents: Iterator[ImageContent] = (_read_file_content(path) for _ in rows)
        elif has_shard_suffix(path):
            contents = _read_members(path, [int(row.row) for row in rows])
        else:
            contents = _read_cells(path, column_name, [int(row.row) for row in rows])
        yield from zip(rows, contents, strict=True)


def read_image_records(image_index: pd.DataFrame) -> Iterator[ImageRecord]:
    """Yield a record for each row of `image_index`, ordered by `file` and `row`."""
    return (_decode_record(row, content, row.unpadded) for row, content in read_image_contents(image_index))


def defer_image_records(image_index: pd.DataFrame) -> Iterator[Callable[[], ImageRecord]]:
    """Yield a function that returns the record of each row of `image_index`, and that any thread may call.

    The rows of tables are read here, in order. An image file is read by its function.
    """
    is_file = image_index["column"].isna()
    for row in image_index[is_file].sort_values("source").itertuples(index=False):
        yield partial(load_image_record, row, os.fsdecode(row.file))
    for row, content in read_image_contents(image_index[~is_file]):
        yield partial(_decode_record, row, content, row.unpadded)


def normalize_image_source(source: ImageSource) -> str | bytes | Image.Image:
    """Return `source` as a path, a file's bytes or a Pillow image. Raises UserError for an unsupported type."""
    if isinstance(source, str | os.PathLike | StoragePath):
        return str(source) if is_s3_path(source) else os.fsdecode(source)  # type: ignore[arg-type]
    if isinstance(source, Image.Image):
        return source
    content = source.read() if hasattr(source, "read") else source
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.size:
        if source.ndim == 2 or source.shape[2:] in [(3,), (4,)]:
            return Image.fromarray(source)
        if source.shape[2:] == (1,):
            return Image.fromarray(source[..., 0])
    description = type(source).__name__
    if (shape := getattr(source, "shape", None)) is not None:
        description += f" of {getattr(source, 'dtype', 'unknown type')} with shape {tuple(shape)}"
    raise UserError(
        "An image must be a path, a file's bytes, a binary stream, a Pillow image or a (height, width, 3) RGB array of "
        f"uint8. Got: {description}."
    )


def load_image_record(index_row: Any, source: ImageSource | None) -> ImageRecord:
    """Read and decode `source`, an image that a caller passed directly. `index_row` is only copied to the record."""
    normalized_source = None if source is None else normalize_image_source(source)
    if isinstance(normalized_source, Image.Image):
        return _decode_record(index_row, normalized_source)
    if not isinstance(normalized_source, str):
        return _decode_record(index_row, _validate_content(normalized_source))
    try:
        return _decode_record(index_row, _read_file_content(normalized_source))
    except FileNotFoundError:
        return ImageRecord(index_row, reason=REASON_MISSING)


def load_cell_record(index_row: Any, cell: bytes | bytearray | str | dict | None) -> ImageRecord:
    """Read and decode a DataFrame's `cell`: a file's bytes, a path, or a struct of Spark's or the Hub's image type."""
    if isinstance(cell, dict) and "nChannels" not in cell:
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if not isinstance(cell, str):
        return _decode_record(index_row, _get_cell_content(bytes(cell) if isinstance(cell, bytearray) else cell))
    if not is_linkable_path(cell):
        return ImageRecord(index_row, reason=REASON_NO_IMAGE)
    return load_image_record(index_row, decode_file_uri(cell))


def compute_cell_digest(cell: bytes | str | dict | None) -> int:
    """Return the digest of the image in a table's `cell` or, if it holds none, of the cell's text."""
    content = _get_cell_content(cell)
    return compute_content_digest(content if isinstance(content, bytes) else ascii(cell).encode())


def compute_content_digest(content: bytes) -> int:
    """Return the first 8 bytes of the SHA-256 of `content`, as a signed integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _decode_record(
    index_row: Any, content: ImageContent | Image.Image, original_aspect_ratio: float | None = None
) -> ImageRecord:
    if isinstance(content, UnreadableImageError):
        return ImageRecord(index_row, reason=str(content))
    try:
        image, original_pixel_count = decode_image_with_pixel_count(content, draft_size=PHOTO_DRAFT_SIZE)
    except UnreadableImageError as error:
        digest = compute_content_digest(content) if isinstance(content, bytes) else 0
        return ImageRecord(index_row, digest, reason=str(error))
    original_bytes = content if isinstance(content, bytes) else image.tobytes()
    return ImageRecord(
        index_row,
        digest=compute_content_digest(original_bytes),
        image=remove_padding(image, original_aspect_ratio or 0),
        original_pixel_count=original_pixel_count,
        original_byte_count=len(original_bytes),
    )


def _validate_content(content: bytes | None) -> ImageContent:
    if content is None:
        return UnreadableImageError(REASON_NO_IMAGE)
    return UnreadableImageError(REASON_TOO_LARGE) if len(content) > MAX_FILE_BYTES else content


def _read_file_content(path: str) -> ImageContent:
    """Return the file's bytes, or the error to store as its `reason`.

    An error that may be transient, or that affects the whole input, is raised instead, so that it fails the task.
    """
    try:
        content = read_file(path, MAX_FILE_BYTES)
    except IsADirectoryError:
        return UnreadableImageError("not a regular file")
    except PermissionError as error:
        if get_s3_response(error)[1] == "InvalidObjectState":
            return UnreadableImageError(REASON_ARCHIVED)
        if is_s3_path(path):  # the credentials may have expired
            raise
        return UnreadableImageError(REASON_PERMISSION_DENIED)
    except FileNotFoundError:
        if not is_s3_path(path) and not any(Path(path).parent.glob("*")):  # the file system may have been unmounted
            raise
        return UnreadableImageError(REASON_MISSING)
    except OSError as error:
        if is_s3_path(path) or is_transient(error):
            raise
        return UnreadableImageError(f"cannot be opened: {error.strerror}")
    return UnreadableImageError(REASON_TOO_LARGE) if content is None else content


def _get_cell_content(cell: bytes | str | dict | None) -> ImageContent:
    """Return the image bytes in `cell`. A path is an error: the index points at each linked file that exists."""
    if isinstance(cell, dict):
        if "nChannels" in cell:
            return _encode_spark_image(cell)
        cell = cell.get("path") if cell["bytes"] is None else cell["bytes"]
    if isinstance(cell, str):
        is_image_path = is_linkable_path(cell) and has_image_suffix(cell)
        return UnreadableImageError(REASON_MISSING if is_image_path else REASON_NO_IMAGE)
    return _validate_content(cell)


def _encode_spark_image(cell: dict) -> ImageContent:
    """Encode the raw BGR pixels of Spark's image schema as a PNG, so that the image has file bytes like any other."""
    shape = cell["height"], cell["width"], cell["nChannels"]
    if not cell["data"] or shape[2] not in (1, 3, 4) or np.prod(shape) != len(cell["data"]):
        return UnreadableImageError(REASON_NO_IMAGE)
    return cv2.imencode(".png", np.frombuffer(cell["data"], np.uint8).reshape(shape))[1].tobytes()


def _read_members(path: str, header_offsets: list[int]) -> Iterator[ImageContent]:
    """Yield the content of the tar file's member at each of `header_offsets`. A negative offset has no member."""
    with open_file(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for offset in header_offsets:
            if offset < 0:
                yield UnreadableImageError(REASON_NO_IMAGE)
                continue
            stream.seek(offset)
            member = tarfile.TarInfo.fromtarfile(archive)
            stream.seek(member.offset_data)
            yield UnreadableImageError(REASON_TOO_LARGE) if member.size > MAX_FILE_BYTES else stream.read(member.size)


def _read_cells(path: str, column_name: str, row_indices: list[int]) -> Iterator[ImageContent]:
    """Yield the content of the dotted `column_name` at the ascending `row_indices`, reading only their row groups."""
    pending_indices = deque(row_indices)
    group_end = 0
    with open_file(path) as stream:
        parquet_file = open_parquet(stream)
        if column_name not in parquet_file.schema_arrow.names:  # a field of a struct, which is read whole
            column_name = column_name.rpartition(".")[0]
        for group_index in range(parquet_file.num_row_groups):
            row_group = parquet_file.metadata.row_group(group_index)
            batch_start = group_end
            group_end += row_group.num_rows
            if not pending_indices or pending_indices[0] >= group_end:
                continue
            batch_size = compute_batch_size(row_group.num_rows, row_group.total_byte_size, MAX_BATCH_IMAGE_COUNT)
            for batch in parquet_file.iter_batches(batch_size, [group_index], [column_name], use_threads=False):
                while pending_indices and pending_indices[0] < batch_start + batch.num_rows:
                    cell = batch.column(0)[pending_indices.popleft() - batch_start]
                    yield _get_cell_content(cell.as_py())
                batch_start += batch.num_rows
                if not pending_indices or pending_indices[0] >= group_end:
                    break
