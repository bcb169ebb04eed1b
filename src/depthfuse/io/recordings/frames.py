"""Reads the color and depth images of a recording as a sequence of frames, which are decoded on demand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import median_low

from depthfuse.io.calibration import Calibration
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.io.recordings.pairing import MAX_REORDER_NS, StampedImage, pair_images
from depthfuse.io.recordings.realsense import is_sdk_topic, read_sdk_stamps
from depthfuse.io.recordings.recording import Message, Recording
from depthfuse.io.recordings.topics import ImageTopic
from depthfuse.io.ros.messages import decode_color_image, decode_depth_image, get_stamp_ns
from depthfuse.progress import log
from depthfuse.structures import Frame

_SAMPLE_COUNT = 12  # the first images of each topic, which determine its period and its clock
_DEFAULT_PERIOD_NS = 1_000_000_000 // 30
_MIN_PERIOD_NS = 1_000_000
_MAX_INTERVAL_NS = 1_000_000_000_000  # a longer one is a change of the clock
# Above a half, so that unsynchronized sensors match despite jitter. Below 1, so that a dropped image has no substitute.
_TOLERANCE_PERIODS = 0.75
_MAX_TOLERANCE_NS = 150_000_000
_MAX_CLOCK_OFFSET_NS = 5_000_000_000


@dataclass(frozen=True)
class RecordedFrame:
    """The messages of one frame, and what the recording states about them. It outlives the recording."""

    color: StampedImage
    depth: StampedImage | None
    calibration: Calibration | None
    depth_unit: str | None  # None if it is that of the encoding
    is_aligned: bool  # whether the recording states that depth is in the color camera's view

    def decode(self, options: FrameReadOptions, name: str) -> Frame:
        """Return the frame with aligned depth. `calibration` already has the values of the camera in `options`."""
        rgb = decode_color_image(self.color.fields, name)
        options = replace(options, camera=self.calibration)
        if self.depth is None:
            return read_frame(rgb, None, options, name=name)
        depth_name = f"The depth of {name}"
        values, encoding_unit = decode_depth_image(self.depth.fields, depth_name)
        depth_format = replace(options.depth_format, is_aligned=self.is_aligned)
        if depth_format.unit is None and (self.calibration is None or self.calibration.depth_unit is None):
            depth_format = replace(depth_format, unit=self.depth_unit or encoding_unit)
        return read_frame(rgb, values, replace(options, depth_format=depth_format), name=name, depth_name=depth_name)


class ImagePairs:
    """The color images of a recording, each with its depth image."""

    def __init__(self, recording: Recording, color: ImageTopic, depth: ImageTopic | None) -> None:
        self._recording = recording
        self._color = color
        self._topics = [color] if depth is None else [color, depth]
        self._sdk_stamps = {item.topic: read_sdk_stamps(recording, item) for item in self._topics if is_sdk_topic(item)}
        self._uses_log_times = False
        samples = self._read_samples()
        if reason := _find_clock_problem(samples):
            log.warning("%s: %s, so the times at which they were recorded are used.", recording.path, reason)
            self._uses_log_times = True
            samples = self._read_samples()
        periods_ns = [_estimate_period_ns(sample) for sample in samples]
        longest_period_ns = max(filter(None, periods_ns), default=None)
        self.period_ns = periods_ns[0] or longest_period_ns or _DEFAULT_PERIOD_NS
        self.start_stamp_ns = samples[0][-1].stamp_ns - (len(samples[0]) - 1) * self.period_ns
        self.tolerance_ns = None
        if depth is not None:
            self.tolerance_ns = min(
                round(_TOLERANCE_PERIODS * (longest_period_ns or self.period_ns)), _MAX_TOLERANCE_NS
            )

    def __iter__(self) -> Iterator[tuple[float, StampedImage, StampedImage | None]]:
        """Yield each pair after its time in seconds, which starts at 0 and never decreases, even if the clock jumps."""
        messages = self._recording.read_messages([item.topic for item in self._topics])
        time_ns = 0
        origin_ns = None
        for color, depth in pair_images(map(self._stamp_message, messages), self.tolerance_ns):
            if origin_ns is None:
                origin_ns = color.stamp_ns
            elif not -MAX_REORDER_NS <= color.stamp_ns - origin_ns - time_ns <= _MAX_INTERVAL_NS:
                origin_ns = color.stamp_ns - time_ns - self.period_ns
            time_ns = max(time_ns, color.stamp_ns - origin_ns)
            yield time_ns / 1e9, color, depth

    def _read_samples(self) -> list[list[StampedImage]]:
        """Return the times of the first images of each topic."""
        return [
            [replace(self._stamp_message(message), fields=None) for message in islice(messages, _SAMPLE_COUNT)]
            for messages in (self._recording.read_messages([item.topic]) for item in self._topics)
        ]

    def _stamp_message(self, message: Message) -> StampedImage:
        stamp_ns = message.log_time_ns
        if not self._uses_log_times:
            stamp_ns = self._sdk_stamps.get(message.topic, {}).get(message.log_time_ns, get_stamp_ns(message.fields))
        return StampedImage(message.topic != self._color.topic, stamp_ns, message.log_time_ns, message.fields)


def _find_clock_problem(samples: list[list[StampedImage]]) -> str | None:
    """Return the reason why the stamps in the headers are unusable, or None."""
    if any(len(sample) > 1 and len({image.stamp_ns for image in sample}) == 1 for sample in samples):
        return "the timestamps of its images do not advance"
    color = samples[0][-1]
    depth = samples[-1][-1]
    stamp_offset_ns = color.stamp_ns - depth.stamp_ns
    log_offset_ns = color.log_time_ns - depth.log_time_ns
    if abs(stamp_offset_ns) - abs(log_offset_ns) > _MAX_CLOCK_OFFSET_NS:
        return "its color and depth images have timestamps from different clocks"
    return None


def _estimate_period_ns(sample: list[StampedImage]) -> int | None:
    """Return the median interval of the images, or None for a single one."""
    intervals_ns = [end - start for start, end in pairwise(sorted({image.stamp_ns for image in sample}))]
    intervals_ns = [interval_ns for interval_ns in intervals_ns if interval_ns <= _MAX_INTERVAL_NS]
    return max(median_low(intervals_ns), _MIN_PERIOD_NS) if intervals_ns else None
