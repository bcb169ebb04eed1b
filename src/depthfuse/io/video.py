"""Decodes color and 16-bit depth videos, and encodes the overlay video."""

import re
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from depthfuse.errors import FileError
from depthfuse.io.files import require_file
from depthfuse.io.images import DecodedImage, require_valid_size
from depthfuse.io.unsupported_formats import require_supported_format

# Without these, FFmpeg would follow a playlist that has a video's suffix to other files and to the network.
_INPUT_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi,mpegts,mpeg,nut,asf"}
# The keys are the signs of the upper left 2x2 block of a display matrix, in row-major order.
_ORIENTATION_BY_MATRIX: dict[tuple[int, ...], int] = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_DURATION_TAG_PATTERN = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)")  # Matroska's HH:MM:SS.fraction
_DEFAULT_FRAME_RATE = 30
_DURATION_TOLERANCE_S = 0.5
_TICKS_PER_SECOND = 90_000
_BT601_COLORSPACE = 6
_PARTIAL_RESULT_NOTE = "The frames up to that time were processed."


class DepthFrame(NamedTuple):
    """One frame of a depth stream."""

    time_s: float  # since the first frame
    values: NDArray  # (H, W) uint16, as stored
    orientation: int  # the display matrix, as an EXIF orientation


class VideoStreamReader:
    """Reads a file's first color stream, or with `is_depth` its first 16-bit grayscale stream."""

    def __init__(self, path: Path, is_depth: bool = False) -> None:
        require_file(path)
        self.path = path
        self._is_depth = is_depth
        try:
            self._container = av.open(f"file:{path}", options=_INPUT_OPTIONS)
        except av.FFmpegError as error:
            require_supported_format(path, "Convert it to MP4 or MKV, or to a directory of images.")
            raise FileError(path, f"is truncated, or is not a video ({error.strerror}).", "Copy it again.") from None
        streams = [stream for stream in self._container.streams.video if stream.cctx and stream.cctx.format]
        self.has_depth = any(map(_is_depth_stream, streams))
        try:
            self._stream = self._select_stream(streams)
        except FileError:
            self.close()
            raise
        self._stream.cctx.thread_count = 1
        self.frame_rate = float(self._stream.average_rate or self._stream.guessed_rate or _DEFAULT_FRAME_RATE)
        self.start_s = float((self._stream.start_time or 0) * (self._stream.time_base or 0))
        self._is_avi = self._container.format.name == "avi"
        self.duration_s = self._get_duration_s()

    @property
    def nominal_frame_count(self) -> int | None:
        """The number of frames in an AVI's header, which includes dropped frames. It is None for other containers."""
        return round(self.duration_s * self.frame_rate) if self._is_avi and self.duration_s else None

    def count_frames(self) -> int:
        """Return the number of frames, by counting packets without decoding them."""
        with closing(VideoStreamReader(self.path, self._is_depth)) as reader:
            packets = reader._container.demux(reader._stream)
            return sum(1 for packet in packets if packet.size and not packet.is_discard)

    def read_recorded_duration_s(self) -> float | None:
        """Return the stream's duration in seconds before any truncation, or None for an unfinished recording."""
        if self.duration_s or self._is_avi or not self._container.duration:
            return self.duration_s
        with closing(VideoStreamReader(self.path, self._is_depth)) as reader:
            packets = reader._container.demux(reader._stream)
            times_s = [float(packet.pts * packet.time_base) for packet in packets if packet.pts is not None]
        return max(times_s) - min(times_s) + 1 / self.frame_rate if times_s else None

    def read_images(self) -> Iterator[tuple[float, DecodedImage]]:
        """Yield (seconds since the first frame, image) for a color stream."""
        reformatter = av.video.reformatter.VideoReformatter()
        for time_s, frame in self._decode_frames():
            pixels: Any = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield time_s, DecodedImage(pixels, pixels.shape[:2], _get_orientation(frame))

    def read_depth_frames(self) -> Iterator[DepthFrame]:
        """Yield the frames of a depth stream."""
        for time_s, frame in self._decode_frames():
            yield DepthFrame(time_s, frame.to_ndarray(), _get_orientation(frame))

    def close(self) -> None:
        """Close the file."""
        self._container.close()

    def _select_stream(self, streams: list[av.VideoStream]) -> av.VideoStream:
        """Return the first color stream, or with `is_depth` the first depth stream. Raise FileError if none exists."""
        for stream in streams:
            if _is_depth_stream(stream) == self._is_depth:
                require_valid_size(self.path, stream.cctx.width, stream.cctx.height)
                return stream
        if self._is_depth:
            fix = "Lossy or 8-bit video contains no distances. Record depth as FFV1 in gray16le, or as 16-bit PNGs."
            raise FileError(self.path, "has no 16-bit grayscale stream.", fix)
        raise FileError(self.path, "has no color stream.", "Give the color video here, and the depth with --depth.")

    def _get_duration_s(self) -> float | None:
        """Return the stream's duration in seconds according to the metadata, or None if it is unknown."""
        stream = self._stream
        if self._is_avi:  # FFmpeg reduces the duration of a truncated AVI, but not the frame count in its header
            return float(stream.frames * (stream.time_base or 0)) or None
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        if match := _DURATION_TAG_PATTERN.fullmatch(stream.metadata.get("DURATION", "")):
            hours, minutes, seconds = map(float, match.groups())
            return 3600 * hours + 60 * minutes + seconds - self.start_s
        # The container's duration is that of its longest stream, which may be audio.
        if len(self._container.streams) == 1 and self._container.duration:
            return self._container.duration / av.time_base - self.start_s
        return None

    def _get_timestamp_s(self, frame: av.VideoFrame) -> float | None:
        """Return a frame's time on the file's clock, or None if it is unknown."""
        if not self._is_avi:
            return frame.time
        # AVI has only decoding timestamps, which skip dropped frames. A frame has that of the packet that released it
        # from the decoder, so they are in display order.
        return None if frame.dts is None else float(frame.dts * (self._stream.time_base or 0))

    def _decode_frames(self) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield (seconds since the first frame, frame), and then raise FileError if the stream has ended early."""
        period_s = 1 / self.frame_rate
        time_s = -period_s
        try:
            packets = self._container.demux(self._stream)
            first_packet = next(packets)
            # Frames that an AVI has dropped before its first packet are part of its duration.
            first_time_s = (first_packet.dts or 0) * float(self._stream.time_base or 0) if self._is_avi else 0
            frames = chain.from_iterable(packet.decode() for packet in chain([first_packet], packets))
            for index, frame in enumerate(frames):
                timestamp_s = self._get_timestamp_s(frame)
                if index == 0 and timestamp_s is not None:
                    self.start_s = timestamp_s - first_time_s
                previous_time_s = time_s
                time_s = previous_time_s + period_s if timestamp_s is None else timestamp_s - self.start_s
                if time_s < previous_time_s:
                    problem = f"has timestamps that decrease after {previous_time_s:.1f} s."
                    raise FileError(self.path, problem, _PARTIAL_RESULT_NOTE)
                frame_duration_s = float(frame.duration * frame.time_base) if frame.duration and frame.time_base else 0
                yield time_s, frame
        except av.FFmpegError as error:
            problem = f"is corrupt after {max(time_s, 0):.1f} s ({error.strerror})."
            raise FileError(self.path, problem, _PARTIAL_RESULT_NOTE) from None
        if time_s < 0:
            raise FileError(self.path, "has no frames.", "Copy it again.")
        end_s = time_s + max(frame_duration_s, period_s)
        if self.duration_s and end_s + _DURATION_TOLERANCE_S < self.duration_s:
            raise FileError(
                self.path, f"is truncated at {time_s:.1f} of {self.duration_s:.1f} s.", _PARTIAL_RESULT_NOTE
            )


def _get_orientation(frame: av.VideoFrame) -> int:
    """Return the EXIF orientation that equals a frame's display matrix, which may rotate and mirror it."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)
    return _ORIENTATION_BY_MATRIX.get(tuple(np.sign(matrix[:2, :2]).ravel().tolist()), 1)


def _is_depth_stream(stream: av.VideoStream) -> bool:
    return "gray16" in getattr(stream.cctx.format, "name", "")


class VideoWriter:
    """Writes H.264 in a fragmented MP4, which is playable even if writing is interrupted."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path = path
        self._frame_rate = Fraction(frame_rate).limit_denominator(1001)
        self._container: av.container.OutputContainer | None = None
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._last_pts = -1

    def write(self, image: NDArray[np.uint8], time_s: float) -> None:
        """Append an (H, W, 3) RGB image. The first image sets the video's size, and others are letterboxed to it."""
        if self._container is None:
            options = {"movflags": "frag_keyframe+empty_moov"}
            self._container = av.open(f"file:{self._path}", "w", "mp4", options=options)
            self._add_stream(self._container, image.shape[1], image.shape[0])
        size = (self._stream.cctx.width, self._stream.cctx.height)
        if (image.shape[1], image.shape[0]) != size:
            image = np.asarray(ImageOps.pad(Image.fromarray(image), size, color="white"))
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
        frame = self._reformatter.reformat(frame, format="yuv420p", interpolation="FAST_BILINEAR", threads=1)
        self._last_pts = max(self._last_pts + 1, round(time_s * _TICKS_PER_SECOND))
        frame.pts = self._last_pts
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file. No file exists if no image was written."""
        if self._container is not None:
            with self._container:
                self._container.mux(self._stream.encode())

    def _add_stream(self, container: av.container.OutputContainer, width: int, height: int) -> None:
        """Add the H.264 stream to `container`, with `width` and `height` rounded up to even numbers."""
        self._stream = container.add_stream("h264", self._frame_rate, {"preset": "ultrafast", "crf": "26"})
        codec = self._stream.cctx
        codec.width = width + width % 2  # yuv420p requires even sizes
        codec.height = height + height % 2
        codec.pix_fmt = "yuv420p"
        codec.thread_count = 1
        codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        codec.gop_size = 30
        # The reformatter converts with BT.601, and without this tag players assume BT.709 for a large image.
        codec.colorspace = _BT601_COLORSPACE
