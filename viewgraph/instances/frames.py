"""Decoding of a video or a still image into upright, timestamped RGB frames."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import av
import cv2
import numpy as np
from botocore.exceptions import BotoCoreError
from PIL import Image

from viewgraph.images.codecs import apply_display_matrix, is_image
from viewgraph.images.decoding import (
    MAX_FILE_BYTES,
    REASON_TOO_LARGE,
    WORKING_IMAGE_SIZE,
    UnreadableImageError,
    decode_image_with_pixel_count,
    resize_image,
)
from viewgraph.images.files import IMAGE_SUFFIXES, has_image_suffix, is_image_file, open_file, read_file
from viewgraph.storage.s3 import get_s3_response

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".webm", ".mkv", ".avi"),
    *(".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".ogv", ".flv"),
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
# An allowlist, because a playlist format would make FFmpeg open other files and URLs.
ALLOWED_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,ogg,flv"
WORKING_PIXEL_COUNT = 720 * 576  # larger frames are downscaled to this area
MAX_PIXEL_COUNT = 8192 * 4608
MIN_FRAME_SIZE = 64  # pixels on the shorter side
TIMESTAMP_TOLERANCE_SECONDS = 0.003  # the rounding error of a frame's timestamp
MAX_FRAME_RATE = 36  # frames per second; frames above this rate are dropped
DEFAULT_FRAME_RATE = 30  # frames per second, for a stream that declares no rate
MAX_BACKWARD_STEP_SECONDS = 0.5  # a larger timestamp step starts a new recording, as in concatenated files
UNSPECIFIED_COLOR = 2  # for the matrix, the primaries and the transfer function (ITU-T H.273)
SKIPPED_PACKETS_MESSAGE = "packets were skipped"


class TransientReadError(UnreadableImageError):
    """A read failure that the file's content did not cause, so a retry may succeed."""


@dataclass(frozen=True)
class Frame:
    time: float  # seconds from the first frame
    image: np.ndarray  # (height, width, 3) uint8 RGB, at the working size

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.image.shape[1], self.image.shape[0]


def create_frame(image: np.ndarray, time: float = 0) -> Frame:
    """Return the (height, width, 3) RGB `image` as a frame at the working size, at `time` seconds."""
    return Frame(time, resize_image(image, *_compute_working_size(image.shape[1], image.shape[0])))


def read_frames(source: str | bytes | Image.Image) -> Iterator[Frame]:
    """Yield the frames of `source`: a path, a file's bytes or a Pillow image.

    A damaged file raises `UnreadableImageError`, after all of its decodable frames have been yielded.
    """
    try:
        if (still_image := _read_still_image(source)) is not None:
            image, _ = decode_image_with_pixel_count(still_image, max_size=2 * WORKING_IMAGE_SIZE)
            yield create_frame(image)
        else:
            with open_file(source) if isinstance(source, str) else io.BytesIO(source) as file:  # type: ignore[arg-type]
                yield from _read_video(file)
    except MemoryError:
        raise TransientReadError("cannot be read: out of memory") from None
    except av.FFmpegError as error:
        raise UnreadableImageError(f"damaged, or not a video in a known format: {error.strerror}") from None
    except (OSError, BotoCoreError) as error:
        cause = getattr(error, "strerror", None) or get_s3_response(error)[1] or type(error).__name__
        raise TransientReadError(f"cannot be read: {cause}") from None


def _read_still_image(source: str | bytes | Image.Image) -> bytes | Image.Image | None:
    """Return the content of `source`, or None if it is not a still image."""
    if not isinstance(source, str):
        return source if isinstance(source, Image.Image) or is_image(io.BytesIO(source)) else None
    if not has_image_suffix(source) and (source.lower().endswith(VIDEO_SUFFIXES) or not is_image_file(source)):
        return None
    if (content := read_file(source, MAX_FILE_BYTES)) is None:
        raise UnreadableImageError(REASON_TOO_LARGE)
    return content


def _read_video(file: BinaryIO) -> Iterator[Frame]:
    if not file.read(1):
        raise UnreadableImageError("the file is empty")
    file.seek(0)
    options = {"format_whitelist": ALLOWED_CONTAINERS, "protocol_whitelist": "none"}
    with av.open(file, "r", container_options=options) as container:
        decoder = VideoDecoder(container)
        clock = FrameClock(decoder.stream)
        converter = FrameConverter(decoder.stream)
        last_time = None
        no_frames_error = UnreadableImageError("it has no frames")
        for frame in decoder.decode_frames():
            time = clock.assign_time(frame)
            if last_time is not None and time - last_time < 1 / MAX_FRAME_RATE:
                continue
            try:
                image = converter.convert_frame(frame)
            except UnreadableImageError as error:  # a recorded video call can start with frames that are too small
                no_frames_error = error
            else:
                last_time = time
                yield Frame(time, image)
        if last_time is None:
            raise no_frames_error
        declared_duration = (container.duration or 0) / av.time_base
        if decoder.end_time < 0.9 * declared_duration - 0.2:
            raise UnreadableImageError(f"cut short, after {last_time:.1f} s of {declared_duration:.1f}")
        if decoder.skipped_count:
            raise UnreadableImageError(f"damaged: {decoder.skipped_count:,} of its {SKIPPED_PACKETS_MESSAGE}")


class VideoDecoder:
    """Decodes a container's main video stream. A packet that cannot be decoded is counted and skipped."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.stream = container.streams.best("video")
        if self.stream is None or self.stream.cctx is None:
            raise UnreadableImageError("it has no picture in a known format")
        codec = self.stream.cctx
        if codec.width * codec.height > MAX_PIXEL_COUNT:
            raise UnreadableImageError("its frames are larger than 8K")
        codec.thread_type = "AUTO"
        codec.thread_count = min(cv2.getNumThreads(), 8)  # in a Spark task, OpenCV is limited to the task's cores
        codec.options = {"max_pixels": str(MAX_PIXEL_COUNT)}
        self.skipped_count = 0
        self.end_time = 0.0  # seconds: the end of the latest packet so far, in any stream

    def decode_frames(self) -> Iterator[Any]:
        for packet in self._container.demux():
            if packet.pts is not None or packet.dts is not None:
                packet_end = ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base
                self.end_time = max(self.end_time, float(packet_end))
            try:
                frames = packet.decode() if packet.stream is self.stream else []
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                self.skipped_count += 1
            else:
                yield from frames


class FrameClock:
    """Assigns times in seconds from a stream's first frame. Frame rates vary, so the index does not give the time."""

    def __init__(self, stream: Any) -> None:
        self._time_base = stream.time_base
        self._frame_duration = 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
        # AVI stores no presentation timestamps, and FFmpeg's estimates are out of order when there are B-frames.
        self._uses_dts = stream.container.format.name == "avi"
        self._time: float | None = None
        self._offset = 0.0

    def assign_time(self, frame: Any) -> float:
        """Return the time of the next `frame`. After a missing or decreasing timestamp, time advances by one frame."""
        timestamp = frame.dts if self._uses_dts else frame.best_effort_timestamp
        expected_time = 0.0 if self._time is None else self._time + self._frame_duration
        if timestamp is None:
            self._time = expected_time
            return expected_time
        seconds = float(timestamp * self._time_base)
        if self._time is None or seconds + self._offset < self._time - MAX_BACKWARD_STEP_SECONDS:
            self._offset = expected_time - seconds
        is_later = self._time is None or seconds + self._offset > self._time
        self._time = seconds + self._offset if is_later else expected_time
        return self._time


class FrameConverter:
    """Converts frames to upright RGB at the working size. Resolution and pixel aspect ratio can change mid-stream."""

    def __init__(self, stream: Any) -> None:
        self._codec = stream.cctx
        self._scaler = av.video.reformatter.VideoReformatter()
        is_overridden = stream.sample_aspect_ratio != self._codec.sample_aspect_ratio
        self._container_aspect_ratio = stream.sample_aspect_ratio if is_overridden else None

    def convert_frame(self, frame: Any) -> np.ndarray:
        aspect_ratio = float(self._container_aspect_ratio or self._codec.sample_aspect_ratio or 1)
        size = _compute_working_size(frame.width * aspect_ratio, frame.height)
        reformat = partial(self._scaler.reformat, frame, *size, "rgb24", interpolation="AREA", threads=1)
        try:
            converted = reformat()
        except av.FFmpegError:  # swscale lacks some color matrices, such as YCgCo. Luma is similar in all of them.
            frame.colorspace = frame.color_primaries = frame.color_trc = UNSPECIFIED_COLOR
            converted = reformat()
        return apply_display_matrix(converted.to_ndarray(), frame)


def _compute_working_size(width: float, height: float) -> tuple[int, int]:
    """Return `width` and `height` scaled down to at most `WORKING_PIXEL_COUNT` pixels."""
    scale = min(1, (WORKING_PIXEL_COUNT / max(width * height, 1)) ** 0.5)
    if scale * min(width, height) < MIN_FRAME_SIZE:
        raise UnreadableImageError(f"under {MIN_FRAME_SIZE} pixels on a side")
    return round(width * scale), round(height * scale)
