"""Reads the frames of a stream, which is a video or a webcam, and pairs each with its depth."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.sources.base import FrameInput, FrameSource
from depthfuse.inference.sources.image_layout import warn_about_unread_depth
from depthfuse.io.depth_selection import select_depth_files
from depthfuse.io.exif import convert_to_image_orientation
from depthfuse.io.file_classification import list_visible_files
from depthfuse.io.file_pairing import extract_numbers, get_stem
from depthfuse.io.images import DecodedImage
from depthfuse.io.unsupported_formats import require_supported_format

if TYPE_CHECKING:
    from depthfuse.io.video import DepthFrame, VideoStreamReader

# Returns a frame's depth, given its index, time in seconds and EXIF orientation. It is called in frame order.
DepthLookup = Callable[[int, float, int], Path | NDArray | None]

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".nut", ".wmv"}
)

_WEBCAM_PATTERN = re.compile(r"(?:webcam:|/dev/video)(\d{1,3})")
_TIMESTAMP_TOLERANCE_S = 2e-3  # Matroska rounds timestamps to milliseconds


def is_stream(source: Path) -> bool:
    """Return whether `source` names a webcam or a video file."""
    return _parse_webcam_index(source) is not None or (source.suffix.lower() in VIDEO_SUFFIXES and not source.is_dir())


def is_webcam(source: Path) -> bool:
    """Return whether `source` names a webcam."""
    return _parse_webcam_index(source) is not None


def open_stream(source: Path, depth: Path | None, use_depth: bool) -> AbstractContextManager[FrameSource]:
    """Open a webcam or a video. `depth` is a video or a directory. By default, it is a stream of the video."""
    if (webcam_index := _parse_webcam_index(source)) is not None:
        if depth is not None:
            raise DepthfuseError("A webcam has no depth files. Omit --depth, or read a depth camera in Python.")
        return _open_webcam(webcam_index)
    return _open_video(source, depth, use_depth)


def _parse_webcam_index(source: Path) -> int | None:
    """Return the index of the webcam that `source` names, or None. An existing file or directory takes precedence."""
    if source.is_file() or source.is_dir():
        return None
    match = _WEBCAM_PATTERN.fullmatch(str(source))
    return int(match[1]) if match else None


@contextmanager
def _open_webcam(index: int) -> Iterator[FrameSource]:
    """Yield the frames of the webcam `index`, and release the device on exit."""
    from depthfuse.io.webcam import Webcam

    with closing(Webcam(index)) as webcam:
        frames = _iterate_frames(Path(webcam.name), webcam.read_images(), None)
        yield FrameSource(frames, webcam.frame_rate, frame_count=None, has_depth=False, is_live=True)


@contextmanager
def _open_video(path: Path, depth: Path | None, use_depth: bool) -> Iterator[FrameSource]:
    """Yield the frames of the video at `path`. With `use_depth`, each is paired with its depth, if there is any."""
    from depthfuse.io.video import VideoStreamReader

    with ExitStack() as stack:
        rgb_reader = stack.enter_context(closing(VideoStreamReader(path)))
        get_depth = None
        if use_depth and (depth is not None or rgb_reader.has_depth):
            get_depth = _open_depth(depth or path, rgb_reader, stack)
        elif use_depth:
            warn_about_unread_depth(path)
        frames = _iterate_frames(path, rgb_reader.read_images(), get_depth)
        frame_count = round(rgb_reader.duration_s * rgb_reader.frame_rate) if rgb_reader.duration_s else None
        yield FrameSource(
            frames, rgb_reader.frame_rate, frame_count, get_depth is not None, count_frames=rgb_reader.count_frames
        )


def _open_depth(depth: Path, rgb_reader: VideoStreamReader, stack: ExitStack) -> DepthLookup:
    """Return the lookup of the directory or the video `depth`, which `stack` closes."""
    from depthfuse.io.video import VideoStreamReader

    if depth.is_dir():
        return _pair_depth_by_index(depth, rgb_reader)
    if depth.is_file() and not is_stream(depth):
        fix = "Give --depth a 16-bit video, or a directory."
        require_supported_format(depth, fix)
        raise FileError(depth, f"is not a video, but {rgb_reader.path} is.", fix)
    depth_reader = stack.enter_context(closing(VideoStreamReader(depth, is_depth=True)))
    return _DepthVideoLookup(depth_reader, rgb_reader).get_depth


def _iterate_frames(
    path: Path, images: Iterator[tuple[float, DecodedImage]], get_depth: DepthLookup | None
) -> Iterator[FrameInput]:
    """Yield the input of each image. A read error becomes the last input, so that frames in progress finish first."""
    try:
        for index, (time_s, image) in enumerate(images):
            depth = None if get_depth is None else get_depth(index, time_s, image.orientation)
            yield FrameInput(path, depth, output_stem=f"{index:06d}", image=image, frame_index=index, time_s=time_s)
    except FileError as error:
        yield FrameInput(path, error_message=str(error))


class _DepthVideoLookup:
    """Finds the depth frame that is nearest in time, if that is within half a frame interval of the slower stream."""

    def __init__(self, depth_reader: VideoStreamReader, rgb_reader: VideoStreamReader) -> None:
        self._depth_reader = depth_reader
        self._rgb_reader = rgb_reader
        self._is_same_file = depth_reader.path.samefile(rgb_reader.path)
        self._period_s = 1 / min(depth_reader.frame_rate, rgb_reader.frame_rate)
        if not self._is_same_file:
            _require_equal_durations(depth_reader, rgb_reader, self._period_s)
        self._frames = depth_reader.read_depth_frames()
        self._read_error: FileError | None = None
        self._current_frame = next(self._frames)
        self._next_frame = self._read_next_frame()

    def get_depth(self, _index: int, time_s: float, image_orientation: int) -> NDArray | None:
        """Return the depth at `time_s` in the image's stored orientation, or None if the sensor has skipped it."""
        # The streams of one file share a clock. Separate files each start at their first frame.
        if self._is_same_file:
            time_s += self._rgb_reader.start_s - self._depth_reader.start_s
        while self._next_frame and abs(self._next_frame.time_s - time_s) <= abs(self._current_frame.time_s - time_s):
            self._current_frame = self._next_frame
            self._next_frame = self._read_next_frame()
        frame = self._current_frame
        if abs(frame.time_s - time_s) <= self._period_s / 2 + _TIMESTAMP_TOLERANCE_S:
            return convert_to_image_orientation(frame.values, frame.orientation, image_orientation)
        if self._next_frame is None:
            self._require_complete_depth(time_s)
        return None

    def _read_next_frame(self) -> DepthFrame | None:
        """Return the next frame, or None at the end. An error is deferred, so that the frames before it are used."""
        try:
            return next(self._frames, None)
        except FileError as error:
            self._read_error = error
            return None

    def _require_complete_depth(self, time_s: float) -> None:
        """Raise FileError if the depth stream, which has ended before `time_s`, is truncated or too short."""
        if self._read_error is not None:
            raise self._read_error
        end_s = self._current_frame.time_s + 1 / self._depth_reader.frame_rate
        if not self._is_same_file and time_s > end_s + self._period_s - _TIMESTAMP_TOLERANCE_S:
            problem = f"ends after {end_s:.2f} s, before {self._rgb_reader.path} does."
            raise FileError(self._depth_reader.path, problem, "The frames up to that time were processed.")


def _require_equal_durations(depth_reader: VideoStreamReader, rgb_reader: VideoStreamReader, period_s: float) -> None:
    """Raise FileError if two videos differ only in their frame rates, or by more than `period_s` in their durations."""
    depth_duration_s = depth_reader.read_recorded_duration_s()
    rgb_duration_s = rgb_reader.read_recorded_duration_s()
    if not (depth_duration_s and rgb_duration_s):
        return
    difference_s = abs(depth_duration_s - rgb_duration_s)
    drift_frames = abs(depth_reader.frame_rate - rgb_reader.frame_rate) * rgb_duration_s
    if drift_frames > 0.5 and depth_reader.count_frames() == rgb_reader.count_frames():
        raise FileError(
            depth_reader.path,
            f"has as many frames as {rgb_reader.path}, but a frame rate of {depth_reader.frame_rate:g} instead of "
            f"{rgb_reader.frame_rate:g}.",
            "Frames are paired by timestamp: write both files at the same frame rate.",
        )
    if difference_s > period_s + _TIMESTAMP_TOLERANCE_S:
        raise FileError(
            depth_reader.path,
            f"lasts {depth_duration_s:.2f} s and {rgb_reader.path} lasts {rgb_duration_s:.2f} s, so it is unknown "
            "which frames belong together.",
            "Trim both to the same start and end, or store both streams in one MKV file.",
        )


def _pair_depth_by_index(directory: Path, rgb_reader: VideoStreamReader) -> DepthLookup:
    """Return a lookup of the depth files in `directory` by the last number in their names, which starts at 0 or 1."""
    names = select_depth_files(directory, list_visible_files(directory))
    path_by_number = {numbers[-1]: directory / name for name in names if (numbers := extract_numbers(get_stem(name)))}
    first_number = 0 if 0 in path_by_number else 1
    # The files of an AVI with dropped frames may be numbered with the dropped frames included.
    numbered_count = max(path_by_number, default=0) - first_number + 1
    includes_dropped = numbered_count == rgb_reader.nominal_frame_count
    frame_count = numbered_count if includes_dropped else rgb_reader.count_frames()
    has_unique_numbers = bool(names) and len(path_by_number) == len(names)
    # Without a file 0, only the last frame's number shows that the numbering starts at 1.
    is_start_known = first_number == 0 or frame_count in path_by_number
    if not (has_unique_numbers and is_start_known and max(path_by_number) < frame_count + first_number):
        raise FileError(
            directory,
            f"has file names that cannot be matched to the {frame_count} frames of {rgb_reader.path}.",
            f"Number the depth files from 0 to {frame_count - 1}, or from 1 to {frame_count}.",
        )

    def get_depth(index: int, time_s: float, _image_orientation: int) -> Path | None:
        number = round(time_s * rgb_reader.frame_rate) if includes_dropped else index
        return path_by_number.get(number + first_number)

    return get_depth
