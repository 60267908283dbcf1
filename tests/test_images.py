"""Decoding images, and listing and reading them from directories and Parquet files."""

import io
import os
import shutil
import struct
import zlib
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import read_image_index
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from viewgraph import UserError
from viewgraph.core.settings import InputSettings
from viewgraph.examples.render import render_random_vehicles, write_vehicle_dataset
from viewgraph.images import files
from viewgraph.images.decoding import UnreadableImageError, decode_image, letterbox_image, remove_padding
from viewgraph.images.inputs import find_inputs
from viewgraph.images.notes import InputNotes
from viewgraph.images.reading import read_image_records

IMAGE_ARRAY = render_random_vehicles(1)[0][0]
IMAGE = Image.fromarray(IMAGE_ARRAY)
TOOL_OUTPUT_DIRECTORY = Path(__file__).parent / "written_by_tools"
ORIENTATION_TAG = 0x0112


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


def encode_transposed_jpeg(transpose_method, orientation):
    return encode_image(IMAGE.transpose(transpose_method), "JPEG", exif=make_exif(orientation))


def encode_png_with_chunk(chunk_type, data, crc_error=0):
    png = encode_image(IMAGE, "PNG")
    crc = zlib.crc32(chunk_type + data) ^ crc_error
    return png[:33] + struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", crc) + png[33:]


def make_decompression_bomb(size):
    """Return a PNG whose header declares `size` by `size` pixels."""
    png = encode_image(IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def read_reasons(image_index):
    """Return the `reason` of each image, by file name."""
    return {os.path.basename(record.index_row.source): record.reason for record in read_image_records(image_index)}


JPEG = encode_image(IMAGE, "JPEG")
PROGRESSIVE_JPEG = encode_image(IMAGE, "JPEG", progressive=True)
ROTATED_JPEG = encode_transposed_jpeg(Image.Transpose.ROTATE_90, 6)
# Orientation 6, and a GPS directory in which GPSAltitudeRef is the SHORT 256 instead of a BYTE.
MISTYPED_EXIF = b"Exif\0\0II" + struct.pack(
    "<HIH" + "HHII" * 2 + "IH" + "HHII" + "I", 42, 8, 2, 0x0112, 3, 1, 6, 0x8825, 4, 1, 38, 0, 1, 5, 3, 1, 256, 0
)
TRAILER = np.random.default_rng(0).bytes(100_000)
ENCODED_IMAGES = {
    "rotated": ROTATED_JPEG,
    "mirrored": encode_transposed_jpeg(Image.Transpose.FLIP_LEFT_RIGHT, 2),
    "cmyk": encode_image(IMAGE.convert("CMYK"), "JPEG"),
    "palette": encode_image(IMAGE.quantize(), "PNG"),
    "alpha": encode_image(IMAGE.convert("RGBA"), "PNG"),
    "animated": encode_image(IMAGE, "GIF", save_all=True, append_images=[Image.new("RGB", IMAGE.size)]),
    **{name: encode_image(IMAGE, name) for name in ("WEBP", "AVIF", "HEIF", "BMP", "TIFF", "JPEG2000", "PPM")},
    "JPEG XL": imagecodecs.jpegxl_encode(IMAGE_ARRAY),
    "MPO": encode_image(IMAGE, "MPO", save_all=True, append_images=[Image.new("RGB", IMAGE.size)]),
    "mistyped EXIF tag": encode_image(IMAGE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=MISTYPED_EXIF),
    "invalid EXIF": encode_image(IMAGE, "WEBP", exif=b"Exif\0\0garbage"),
    "no EOI": JPEG[:-2],
    "no EOI, rotated": ROTATED_JPEG[:-2],
    "no EOI, trailer": JPEG[:-2] + TRAILER,
    "no EOI, progressive": PROGRESSIVE_JPEG[:-2],
    "no EOI, progressive, trailer": PROGRESSIVE_JPEG[:-2] + TRAILER,
    "PNG text with a wrong CRC": encode_png_with_chunk(b"tEXt", b"a\0b", crc_error=1),
    "PNG text of 5 MB": encode_png_with_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(5 * 2**20))),
}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """The four images from which the files in TOOL_OUTPUT_DIRECTORY were written."""
    directory = tmp_path_factory.mktemp("dataset")
    write_vehicle_dataset(directory, 4)
    return directory


@pytest.fixture(scope="module")
def original_images(dataset_directory):
    return [decode_image(path.read_bytes()) for path in sorted((dataset_directory / "images").iterdir())]


@pytest.mark.parametrize("encoding", ENCODED_IMAGES)
def test_supported_encoding_decodes_to_original_image(encoding):
    assert np.abs(decode_image(ENCODED_IMAGES[encoding]).astype(int) - IMAGE_ARRAY).mean() < 4


def test_16_bit_greyscale_is_scaled_exactly():
    greyscale = np.asarray(IMAGE.convert("L"))
    content = encode_image(Image.fromarray(greyscale.astype(np.uint16) * 257), "PNG")
    assert (decode_image(content) == greyscale[..., None]).all()


def test_fully_transparent_image_decodes_to_white():
    assert (decode_image(encode_image(Image.new("RGBA", (20, 20)), "PNG")) == 255).all()


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("f4", 1), ("f4", 255), ("f4", 0.01), ("u2", 4095), ("i4", 255), ("i4", 2**20)]
)
def test_greyscale_of_any_bit_depth_keeps_contrast(dtype, white_level):
    greyscale = np.asarray(IMAGE.convert("L"))
    content = encode_image(Image.fromarray((greyscale / 255 * white_level).astype(dtype)), "TIFF")
    decoded = decode_image(content)[..., 0]
    assert np.ptp(decoded) > 0.9 * np.ptp(greyscale)
    assert np.corrcoef(decoded.ravel(), greyscale.ravel())[0, 1] > 0.999


def test_white_foreground_with_transparency_is_composited_on_black():
    alpha = IMAGE.convert("L")
    image = Image.new("RGB", IMAGE.size, "white")
    image.putalpha(alpha)
    assert np.abs(decode_image(encode_image(image, "PNG"))[..., 0].astype(int) - alpha).max() <= 1


@given(st.sampled_from([JPEG, encode_image(IMAGE, "PNG")]), st.floats(0.01, 0.97))
def test_truncated_image_is_rejected(content, fraction):
    with pytest.raises(UnreadableImageError):
        decode_image(content[: int(fraction * len(content))])


def test_memory_error_is_raised_and_not_stored_as_reason(monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr(Image, "open", raise_memory_error)
    with pytest.raises(MemoryError):
        decode_image(ENCODED_IMAGES["cmyk"])


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_host_pixel_limit_is_ignored_and_restored(image_format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert (decode_image(encode_image(IMAGE, image_format)) == IMAGE_ARRAY).all()
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not a picture"),
        (JPEG[:3000], "damaged"),
        (encode_image(IMAGE.resize((1, 1)), "PNG"), "under 16"),
        (make_decompression_bomb(17_000), "megapixels"),
        (make_decompression_bomb(60_000), "megapixels"),
    ],
    ids=range(6),
)
def test_unreadable_image_error_gives_reason(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_image(content)


@pytest.mark.integration
def test_large_image_is_subsampled_and_oriented():
    large_image = IMAGE.resize((7360, 5152), Image.Resampling.NEAREST).transpose(Image.Transpose.ROTATE_90)
    decoded = decode_image(encode_image(large_image, "PNG", exif=make_exif(6), compress_level=1))
    assert np.abs(decoded[::2, ::2].astype(int) - IMAGE_ARRAY).mean() < 2


def test_letterbox_keeps_image_and_blurs_padding():
    noise = np.random.default_rng(0).integers(0, 256, (100, 224, 3), np.uint8)
    square = letterbox_image(noise, 224)
    assert (square[62:162] == noise).all()
    assert np.abs(np.diff(square[:60].astype(int), axis=1)).mean() < 4


def test_remove_padding_keeps_cropped_square():
    assert remove_padding(IMAGE_ARRAY[:200, :200], 1.5).shape == (200, 200, 3)


def test_every_file_is_listed_or_counted_as_skipped(tmp_path):
    pillow_heif.from_pillow(IMAGE).save(tmp_path / "a.HIF")
    hidden_names = ["#recycle/d.jpg", "$RECYCLE.BIN/e.jpg", "#snapshot/f.jpg", ".g.jpg"]
    for name in ("b.mpo", "download", "c.jpg?w=300", *hidden_names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(JPEG)
    (tmp_path / "h.jxl").write_bytes(ENCODED_IMAGES["JPEG XL"])
    for name in ("LICENSE", "a.CR2", "b.cr2", "_SUCCESS"):
        (tmp_path / name).write_text("text")
    (tmp_path / "self").symlink_to("self")

    image_index = read_image_index(tmp_path)

    assert read_reasons(image_index) == dict.fromkeys(["a.HIF", "b.mpo", "download", "c.jpg?w=300", "h.jxl"])
    expected = {".cr2": 2, "no extension": 1, "hidden": 1, "recycle bin or system directory": 3, "inaccessible": 1}
    assert image_index.attrs["skipped"] == expected


def test_listing_warns_and_continues_after_inaccessible_subdirectory(tmp_path, monkeypatch):
    def scan_as_unprivileged_user(path, scan_directory=os.scandir):  # the tests may run as root
        if path.endswith("lost+found"):
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    for name in ("lost+found", "z"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    monkeypatch.setattr(os, "scandir", scan_as_unprivileged_user)
    image_index = read_image_index(tmp_path)
    assert image_index.source.tolist() == [str(tmp_path / "z" / "a.jpg")]
    assert "lost+found" in image_index.attrs["warnings"][0]


def test_listing_handles_unusual_names_special_files_and_symlinks(tmp_path):
    directory = tmp_path / "images" / "nested"
    directory.mkdir(parents=True)
    for name in ("_a.JPG", "b: [1].jpeg", os.fsdecode(b"latin-\xe9.jpg"), "._a.JPG", "Thumbs.db"):
        (directory / name).write_bytes(JPEG)
    os.mkfifo(directory / "pipe.jpg")
    (directory / "missing.jpg").symlink_to("nonexistent")
    (directory / "loop").symlink_to(directory.parent)

    assert read_reasons(read_image_index(directory.parent)) == {
        **dict.fromkeys(["_a.JPG", "b: [1].jpeg", r"latin-\xe9.jpg"]),
        "pipe.jpg": "not a regular file",
        "missing.jpg": "the file is missing",
    }


def test_oversized_file_is_rejected_without_being_read(tmp_path):
    with open(tmp_path / "huge.jpg", "wb") as sparse_file:
        sparse_file.truncate(2**40)
    assert [record.reason for record in read_image_records(read_image_index(tmp_path))] == ["over 256 MB"]


def test_overlapping_inputs_list_each_image_once(dataset_directory):
    image_directory = dataset_directory / "images"
    paths = [image_directory / "vehicle-0001.jpg", image_directory, f"{image_directory}/", dataset_directory]
    assert find_inputs(paths, InputSettings()).image_count == 4


@pytest.mark.parametrize("layout", ["img2dataset", "datasets", "configured"])
def test_parquet_rows_are_read_across_row_groups(tmp_path, layout):
    contents = [encode_image(IMAGE.resize((20 + index, 20)), "PNG") for index in range(200)]
    contents[4] = None
    keys = [f"k{index}" for index in range(200)]
    structs = [{"bytes": content, "path": key} for content, key in zip(contents, keys, strict=True)]
    columns, settings = {
        "img2dataset": ({"key": keys, "jpg": contents}, {}),
        "datasets": ({"image": structs}, {}),
        "configured": ({"n": keys, "a": contents, "b": contents[::-1]}, {"image_column": "a", "key_column": "n"}),
    }[layout]
    pq.write_table(pa.table(columns | {"status": ["valid"] * 200}), tmp_path / "x.parquet", row_group_size=90)

    image_index = read_image_index(tmp_path / "x.parquet", **settings)
    records = list(read_image_records(image_index.iloc[[199, 3, 4, 70, 90]]))

    assert (image_index.input_status == "valid").all()
    assert image_index.id.is_unique
    widths = {record.index_row.source: record.reason or record.image.shape[1] for record in records}
    assert widths == {"k3": 23, "k4": "the row has no picture", "k70": 90, "k90": 110, "k199": 219}


def test_ambiguous_image_column_error_names_setting(tmp_path):
    pq.write_table(pa.table({"a": [b""], "b": [b""]}), tmp_path / "x.parquet")
    with pytest.raises(UserError, match=r"input\.image_column"):
        read_image_index(tmp_path)


def test_img2dataset_output_is_read_without_padding(original_images):
    image_index = read_image_index(TOOL_OUTPUT_DIRECTORY / "img2dataset").sort_values("source")
    *records, failed_record = sorted(read_image_records(image_index), key=lambda record: record.index_row.source)
    assert failed_record.reason == "the row has no picture"
    assert "404" in image_index.error_message.iloc[-1]
    for record, original_image in zip(records, original_images, strict=True):
        assert record.image.shape[1] / record.image.shape[0] == pytest.approx(320 / 224, abs=0.02)
        resized_image = np.asarray(Image.fromarray(record.image).resize((320, 224)), int)
        assert np.abs(resized_image - original_image).mean() < 5


@pytest.mark.parametrize("file_name", ["hub.parquet", "to_parquet.parquet"])
def test_hugging_face_datasets_output_is_read(dataset_directory, original_images, file_name, tmp_path):
    shutil.copytree(dataset_directory / "images", tmp_path / "images")
    image_index = read_image_index(shutil.copy(TOOL_OUTPUT_DIRECTORY / "datasets" / file_name, tmp_path))
    assert image_index.label.tolist() == [0, 1, 1, 0]
    assert image_index.source[3].endswith("vehicle-0003.jpg")
    for record, original_image in zip(read_image_records(image_index), original_images, strict=True):
        assert np.abs(record.image.astype(int) - original_image).mean() < 1


def test_path_in_parquet_is_followed_only_to_local_image(tmp_path):
    cells = [{"bytes": None, "path": path} for path in ("http://127.0.0.1:9/a.jpg", __file__, "missing.jpg")]
    data_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"image": pa.array(cells, data_type)}), tmp_path / "x.parquet")
    reasons = [record.reason for record in read_image_records(read_image_index(tmp_path))]
    assert reasons == ["the row has no picture", "the row has no picture", "the file is missing"]


def test_parquet_beside_image_directory_is_listed_once_and_checked_for_changes(dataset_directory, tmp_path):
    shutil.copytree(dataset_directory / "images", tmp_path / "images")
    shutil.copytree(TOOL_OUTPUT_DIRECTORY / "img2dataset", tmp_path / "shards")
    assert find_inputs(tmp_path, InputSettings()).image_count == 9
    inputs = find_inputs([tmp_path, tmp_path / "shards"], InputSettings())
    assert inputs.image_count == 9

    inputs.require_unchanged_tables()
    shutil.copy(TOOL_OUTPUT_DIRECTORY / "datasets" / "hub.parquet", tmp_path / "shards" / "00000.parquet")
    with pytest.raises(UserError, match="changed during the job"):
        inputs.require_unchanged_tables()


def test_s3_listing_follows_continuation_tokens(monkeypatch):
    def make_entry(name):
        return {"Key": f"images/{name}", "Size": 1, "ETag": '"1"'}

    filesystem = Mock()
    filesystem.call_s3.side_effect = [
        {"Contents": [make_entry("a.jpg"), make_entry(".b.jpg")], "IsTruncated": True, "NextContinuationToken": "2"},
        {"Contents": [make_entry("c.jpg")], "IsTruncated": False},
    ]
    monkeypatch.setattr(files, "get_s3_filesystem", lambda: filesystem)
    monkeypatch.setattr(files, "get_path_type", lambda _: "directory")
    notes = InputNotes()

    paths = [file.path for file in files.walk_files("s3a://bucket/images", notes)]

    assert paths == ["s3a://bucket/images/a.jpg", "s3a://bucket/images/c.jpg"]
    assert notes.skipped == {"hidden": 1}
    assert [call.kwargs.get("ContinuationToken") for call in filesystem.call_s3.call_args_list] == [None, "2"]
