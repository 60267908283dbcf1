"""Video decoding of files as phones and cameras write them, and frame selection."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from viewgraph.images.decoding import UnreadableImageError
from viewgraph.instances.frames import Frame, read_frames
from viewgraph.instances.motion import KeyframeSelector, select_view_indices
from viewgraph.instances.sift import extract_sift_features, normalize_local_contrast
from viewgraph.instances.tracks import KeypointTracker

# Red at the top left and green at the top right, so that every rotation and flip is distinct.
IMAGE = np.zeros((96, 128, 3), np.uint8)
IMAGE[:48, :64] = (255, 0, 0)
IMAGE[:48, 64:] = (0, 255, 0)
MAX_CODEC_ERROR = 6  # mean absolute difference, in gray levels
ENCODER_OPTIONS = {"libx264": {"preset": "ultrafast"}, "libx265": {"x265-params": "log-level=none"}, "libvpx-vp9": {}}


def encode_video(
    path,
    images,
    times=None,
    codec="libx264",
    pixel_format="yuv420p",
    display_rotation=None,
    encoder_options=None,
    container_options=None,
):
    """Write the RGB `images` at `times` in seconds, by default 30 per second, and return `path` as a string."""
    if times is None:
        times = np.arange(len(images)) / 30
    with av.open(path, "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, 30, options=ENCODER_OPTIONS[codec] | (encoder_options or {}))
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.time_base = Fraction(1, 600)
        if display_rotation:
            stream.set_display_rotation(**display_rotation)
        for image, time in zip(images, times, strict=True):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = round(600 * time)
            frame.time_base = Fraction(1, 600)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def concatenate_files(*paths):
    return b"".join(Path(path).read_bytes() for path in paths)


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize(
    ("file_name", "codec", "pixel_format"),
    [("a.MOV", "libx265", "yuv420p10le"), ("_b: [1].webm", "libvpx-vp9", "yuv420p"), ("c.ts", "libx264", "yuv420p")],
)
def test_read_frames_keeps_variable_frame_times(tmp_path, file_name, codec, pixel_format):
    times = [0, 0.05, 0.1, 0.6, 0.65, 2]
    frames = list(read_frames(encode_video(tmp_path / file_name, [IMAGE] * 6, times, codec, pixel_format)))
    assert [frame.time for frame in frames] == pytest.approx(times, abs=0.002)
    assert compute_mean_error(frames[-1].image, IMAGE) < MAX_CODEC_ERROR


@pytest.mark.parametrize(("degrees", "is_flipped"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_read_frames_applies_display_rotation(tmp_path, degrees, is_flipped):
    path = encode_video(tmp_path / "a.mp4", [IMAGE], display_rotation={"degrees": degrees, "hflip": is_flipped})
    (frame,) = read_frames(path)
    rotated = np.rot90(IMAGE, degrees // 90)
    expected = rotated[:, ::-1] if is_flipped else rotated
    assert compute_mean_error(frame.image, expected) < MAX_CODEC_ERROR


def test_read_frames_downscales_4k_video(tmp_path):
    (frame,) = read_frames(encode_video(tmp_path / "a.mp4", [cv2.resize(IMAGE, (3840, 2160))]))
    assert frame.size == (859, 483)


def test_read_frames_subsamples_high_frame_rate_video(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [IMAGE] * 120, np.arange(120) / 120)
    assert len(list(read_frames(path))) == 30


@pytest.mark.parametrize(("file_name", "container_options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_read_frames_yields_frames_of_truncated_video_then_raises(tmp_path, file_name, container_options):
    path = tmp_path / file_name
    noise = np.random.default_rng(0).integers(0, 255, (60, 96, 128, 3), np.uint8)
    encode_video(path, noise, container_options=container_options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(UnreadableImageError, match=r"cut short|damaged"):
        frames.extend(read_frames(str(path)))
    assert 10 < len(frames) < 40


def test_read_frames_orders_times_of_b_frames_in_avi(tmp_path):
    path = tmp_path / "a.avi"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 60, options={"bf": "3", "x264-params": "b-adapt=0"})
        stream.cctx.height, stream.cctx.width = IMAGE.shape[:2]
        for _ in range(120):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(IMAGE)))
        container.mux(stream.encode())
    assert [frame.time for frame in read_frames(str(path))] == pytest.approx(np.arange(60) / 30, abs=0.002)


def test_concatenated_recordings_keep_their_resolutions_and_frame_rate(tmp_path):
    portrait_image = np.ascontiguousarray(IMAGE.swapaxes(0, 1))
    times = np.arange(30) / 10
    content = concatenate_files(
        encode_video(tmp_path / "landscape.ts", [IMAGE] * 30, times),
        encode_video(tmp_path / "portrait.ts", [portrait_image] * 30, times),
    )
    frames = list(read_frames(content))
    assert compute_mean_error(frames[0].image, IMAGE) < MAX_CODEC_ERROR
    assert compute_mean_error(frames[-1].image, portrait_image) < MAX_CODEC_ERROR
    assert frames[-1].time == pytest.approx(5.9, abs=0.1)
    features = {index: extract_sift_features(normalize_local_contrast(frames[index].image)) for index in (29, 30)}
    assert len(KeypointTracker().track_frames(enumerate(frames), features)) == 2


def test_read_frames_skips_tiny_frames_and_follows_pixel_aspect_ratio(tmp_path):
    content = concatenate_files(
        encode_video(tmp_path / "tiny.ts", [IMAGE[:16, :16]] * 9),
        encode_video(tmp_path / "square-pixels.ts", [IMAGE] * 20),
        encode_video(tmp_path / "wide-pixels.ts", [IMAGE] * 20, encoder_options={"x264-params": "sar=2/1"}),
    )
    frames = list(read_frames(content))
    assert frames[0].size == (128, 96)
    assert frames[-1].size == (256, 96)


def test_read_frames_continues_after_corrupt_packet_then_raises(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [IMAGE] * 30, encoder_options={"g": "10"})
    content = bytearray(Path(path).read_bytes())
    with av.open(path) as container:
        packet = list(container.demux())[1]
        content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    frames = []
    with pytest.raises(UnreadableImageError, match="1 of its packets"):
        frames.extend(read_frames(bytes(content)))
    assert len(frames) >= 20
    assert frames[-1].time == pytest.approx(29 / 30, abs=0.002)


def test_read_frames_decodes_color_matrix_that_swscale_lacks(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [IMAGE] * 3, encoder_options={"x264-params": "colormatrix=YCgCo"})
    frames = list(read_frames(path))
    assert len(frames) == 3
    assert compute_mean_error(frames[-1].image, IMAGE) < MAX_CODEC_ERROR


def test_read_frames_rejects_playlist(tmp_path):
    encode_video(tmp_path / "private.mp4", [IMAGE])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(UnreadableImageError, match="known format"):
        next(read_frames(str(tmp_path / "list.mp4")))


@pytest.mark.integration
@given(st.sampled_from([12, 24, 25, 29.97, 30]), st.floats(0, 2), st.booleans())
def test_keyframe_selector_bounds_interval_and_count(frame_rate, window_start, has_random_frames):
    selector = KeyframeSelector()
    rng = np.random.default_rng(0)
    keyframe_times = []
    for time in np.arange(int(3 * frame_rate)) / frame_rate:
        image = cv2.resize(rng.integers(0, 255, (6, 8, 3), np.uint8), (128, 96)) if has_random_frames else IMAGE
        if selector.accept_frame(Frame(time, image)):
            keyframe_times.append(time)
    assert any(window_start <= time <= window_start + 1 / 3 + 0.003 for time in keyframe_times)
    assert len(keyframe_times) <= (15 if has_random_frames else 11)


def test_keyframe_selector_accepts_new_object_immediately_and_ignores_panning():
    scene = cv2.resize(np.random.default_rng(0).integers(0, 255, (20, 40, 3), np.uint8), (800, 400))
    images = [scene[:, 3 * index :][:, :500].copy() for index in range(9)]
    for image in images[6:]:
        image[100:300, 150:330] = 255
    selector = KeyframeSelector()
    assert [index for index, image in enumerate(images) if selector.accept_frame(Frame(index / 30, image))] == [0, 6]


def test_view_selection_takes_sharpest_frames_and_ignores_stationary_camera():
    motion = np.array([1, *[0.5] * 4, *[0] * 50])
    sharpness = np.zeros(55)
    sharpness[[1, 30]] = 1
    assert select_view_indices(motion, sharpness, 80).tolist() == [0, 1, 30]


@pytest.mark.parametrize("frame_count", [80, 500])
def test_view_selection_returns_max_count_views_of_moving_camera(frame_count):
    assert len(select_view_indices(np.ones(frame_count), np.zeros(frame_count), 80)) == 80
