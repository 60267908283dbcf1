"""In-process recognition, with no JVM, of a file or of a live stream of frames."""

import numpy as np

from viewgraph.core.errors import UserError
from viewgraph.images.decoding import UnreadableImageError
from viewgraph.images.files import make_printable
from viewgraph.images.reading import ImageSource, normalize_image_source
from viewgraph.instances.frames import DEFAULT_FRAME_RATE, Frame, create_frame, read_frames
from viewgraph.instances.gallery import Gallery, to_gallery
from viewgraph.instances.methods import METHODS, RecognitionMethod, resolve_method_name
from viewgraph.instances.results import Recognition, ScoreAggregator, Sighting
from viewgraph.storage.paths import StoragePath, to_storage_path


class Recognizer:
    """Recognizes the objects of `gallery` with `method`, whose models are loaded once. It is thread-safe."""

    def __init__(self, gallery: Gallery | str | StoragePath, method: str = "auto") -> None:
        create_method = METHODS[resolve_method_name(method)]
        gallery = to_gallery(gallery)
        self.object_names = gallery.names
        self.method = create_method(gallery)

    def stream(self) -> RecognitionStream:
        """Return a new stream, which holds the state of one clip or camera."""
        return RecognitionStream(self.method, self.object_names)

    def recognize(self, clip: ImageSource) -> Recognition:
        """Recognize `clip`: a path, a file's bytes, a binary stream, a Pillow image or an RGB array.

        If the clip cannot be read completely, the result has an `error` and covers the frames that were decoded.
        """
        source = normalize_image_source(clip)
        stream = self.stream()
        error_message = None
        try:
            if isinstance(source, str):
                source = str(to_storage_path(source))
            for frame in read_frames(source):
                stream.process_frame(frame)
        except (UnreadableImageError, UserError) as error:
            error_message = str(error)
        return stream.finish(make_printable(source) if isinstance(source, str) else "", error_message)


class RecognitionStream:
    """Incremental recognition of one clip or camera."""

    def __init__(self, method: RecognitionMethod, object_names: list[str]) -> None:
        self._processor = method.create_processor()
        self._aggregator = ScoreAggregator(object_names, method.score_reducer)
        self._previous_time: float | None = None
        self._current_sightings: list[Sighting] = []

    def feed(self, pixels: np.ndarray, time: float | None = None) -> list[Sighting]:
        """Add the (height, width, 3) uint8 RGB frame `pixels`, and return the objects now in view, best score first.

        `time` is in seconds and must not decrease. The default assumes 30 frames per second.
        """
        _check_frame_array(pixels)
        if time is None:
            time = 0 if self._previous_time is None else self._previous_time + 1 / DEFAULT_FRAME_RATE
        if not np.isfinite(time):
            raise UserError(f"`time` must be a finite number of seconds, but is {time}.")
        if self._previous_time is not None and time < self._previous_time:
            raise UserError(f"`time` must not decrease, but is {time} after a frame at {self._previous_time}.")
        try:
            return self.process_frame(create_frame(pixels, time))
        except UnreadableImageError as error:
            raise UserError(f"`pixels` has shape {pixels.shape}, and the frame is {error}.") from None

    def process_frame(self, frame: Frame) -> list[Sighting]:
        """Add a `frame` that is already at the working size, and return the objects now in view."""
        self._previous_time = frame.time
        if (matches := self._processor.process_frame(frame)) is not None:
            self._current_sightings = self._aggregator.add_matches(matches)
        return list(self._current_sightings)

    def finish(self, clip: str = "", error: str | None = None) -> Recognition:
        """Return the result for all frames so far, with `clip` and `error` as its fields of those names."""
        if (matches := self._processor.finish()) is not None:
            self._current_sightings = self._aggregator.add_matches(matches)
        return self._aggregator.build_recognition(clip, error)


def _check_frame_array(pixels: object) -> None:
    if not isinstance(pixels, np.ndarray):
        actual = f"a {type(pixels).__name__}"
    elif pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        actual = f"{pixels.dtype} with shape {pixels.shape}"
    else:
        return
    raise UserError(f"`pixels` must be an RGB array of uint8 with shape (height, width, 3), but is {actual}.")
