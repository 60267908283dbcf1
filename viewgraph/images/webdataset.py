"""Convert WebDataset shards to image index rows. A shard is a tar file whose members form samples by base name."""

import os
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from viewgraph.core.errors import UserError
from viewgraph.images.columns import describe_fields
from viewgraph.images.files import InputFile, get_extension, has_image_suffix, is_hidden, make_printable, open_file
from viewgraph.images.notes import InputNotes
from viewgraph.images.parquet import RowBatch
from viewgraph.images.parquet_files import Footer, read_columns
from viewgraph.images.reading import NO_MEMBER

SAMPLE_MEMBER_COUNT = 300  # the driver reads this many headers of each shard, and executors read the rest
TEXT_EXTENSIONS = ("txt", "cls", "json")  # passthrough columns, unless a Parquet file holds the shard's metadata
MAX_TEXT_BYTES = 2**16


@dataclass(frozen=True)
class ShardLayout:
    """The size and the passthrough columns of one shard."""

    row_count: int  # an estimate, for a shard of over SAMPLE_MEMBER_COUNT members
    passthrough_fields: dict[str, pa.Field]
    metadata: Footer | None  # img2dataset's Parquet file of the same name, with a row for each `key`

    def compute_fingerprint(self) -> tuple:
        """Return all that the index rows depend on besides the shard."""
        metadata_file = InputFile.from_path(self.metadata.file.path) if self.metadata else None
        return describe_fields(self.passthrough_fields), metadata_file

    def read_rows(self, file: InputFile, notes: InputNotes) -> Iterator[RowBatch]:
        """Yield a row for each image in the shard `file`, and for each key of `metadata` whose download failed."""
        image_members, texts = self._scan_members(file.path, notes)
        keys = [_get_key(member.name) for member in image_members]
        if self.metadata:
            keys, passthrough = self._join_metadata(self.metadata, keys)
        else:
            passthrough = {
                name: pa.array([texts.get((key, name)) for key in keys], pa.string())
                for name in self.passthrough_fields
            }
        failed_count = len(keys) - len(image_members)
        offsets = [member.offset for member in image_members] + [-1 - index for index in range(failed_count)]
        locations = {
            "id": [file.fingerprint + offset for offset in offsets],
            "source": keys,
            "file": [os.fsencode(file.path)] * len(keys),
            "column": [make_printable(member.name) for member in image_members] + [NO_MEMBER] * failed_count,
            "row": offsets,
        }
        yield RowBatch(locations, passthrough)

    def _join_metadata(self, footer: Footer, image_keys: list[str]) -> tuple[list[str], dict[str, pa.Array]]:
        """Return `image_keys` followed by the keys that only `footer` has, and the passthrough columns for them."""
        names = list(self.passthrough_fields)
        batches = read_columns(footer, [(name,) for name in names])
        tables = [pa.table(arrays, names=names) for arrays in batches]
        metadata = pa.concat_tables(tables) if tables else pa.schema(self.passthrough_fields.values()).empty_table()
        row_by_key = {key: row for row, key in enumerate(metadata["key"].cast(pa.string()).to_pylist())}
        keys = image_keys + sorted(row_by_key.keys() - {*image_keys, None})
        metadata = metadata.take(pa.array([row_by_key.get(key) for key in keys], pa.int64()))
        return keys, {name: metadata[name] for name in names}

    def _scan_members(self, path: str, notes: InputNotes) -> tuple[list[tarfile.TarInfo], dict[tuple[str, str], str]]:
        """Return the shard's image members, and the content of its passthrough text members by (key, extension)."""
        image_members = []
        texts = {}
        with open_file(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            try:
                for member in filter(lambda member: not member.isdir(), archive):
                    extension = get_extension(member.name).removeprefix(".")
                    is_text = member.isfile() and extension in TEXT_EXTENSIONS and member.size <= MAX_TEXT_BYTES
                    if _is_image_member(member):
                        image_members.append(member)
                    elif is_text and not self.metadata and extension in self.passthrough_fields:
                        stream.seek(member.offset_data)
                        texts[_get_key(member.name), extension] = stream.read(member.size).decode(errors="replace")
                    else:
                        notes.skipped[get_extension(member.name)] += 1
                # tarfile also stops without an error at a damaged or missing header, so check the end marker.
                stream.seek(archive.offset)
                is_complete = stream.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
            except tarfile.TarError:
                is_complete = False
        if not is_complete:
            notes.skipped["damaged end of a shard"] += 1
            notes.add_warning(
                f"{make_printable(path)} is truncated or damaged. "
                f"Only its first {len(image_members):,} photos are listed."
            )
        return image_members, texts


def inspect_shard(path: str, metadata: Footer | None) -> ShardLayout:
    """Return the layout of the shard at `path`, from its first SAMPLE_MEMBER_COUNT members and its `metadata`."""
    members: list[tarfile.TarInfo] = []
    with open_file(path) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                members.extend(islice(archive, SAMPLE_MEMBER_COUNT))  # keeps the members before an error
        except tarfile.TarError as error:
            if not members:
                raise UserError(f"Cannot read {path} as a tar file: {error}.") from None
        byte_count = stream.seek(0, os.SEEK_END)
    row_count = sum(map(_is_image_member, members))
    if len(members) == SAMPLE_MEMBER_COUNT:
        row_count = round(row_count * byte_count / (members[-1].offset_data + members[-1].size))
    if metadata:
        fields = {field.name: field for field in metadata.schema}
        return ShardLayout(max(row_count, metadata.row_count), fields, metadata)
    extensions = {get_extension(member.name) for member in members}
    fields = {name: pa.field(name, pa.string()) for name in TEXT_EXTENSIONS if f".{name}" in extensions}
    return ShardLayout(row_count, fields, None)


def _is_image_member(member: tarfile.TarInfo) -> bool:
    is_visible = not any(map(is_hidden, posixpath.normpath(member.name).split("/")))
    return member.isfile() and is_visible and has_image_suffix(member.name)


def _get_key(member_name: str) -> str:
    """Return `member_name` without its last extension, so that a second image, `<key>.seg.png`, has its own key."""
    return make_printable(posixpath.splitext(posixpath.normpath(member_name))[0])
