"""Looks up transforms in the tf topics of a recording, which it reads only as far as each lookup requires."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.recordings.recording import TF_TYPES, Recording
from depthfuse.io.recordings.storage import Topic
from depthfuse.io.ros.messages import get_stamp_ns
from depthfuse.io.ros.transforms import TransformBuffer
from depthfuse.progress import log

_LOOKAHEAD_NS = 3_000_000_000  # a transform may be recorded this long after the image that it applies to
_SAMPLE_INTERVAL_NS = 500_000_000
# REP 103: an optical frame has z forward and y down, and a body frame has x forward and z up.
_OPTICAL_TO_BODY = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], float)
_MIN_UP_COSINE = 0.5


class TransformReader:
    """The transforms of the robot that published `image_topic`. Lookups must be in order of log time."""

    def __init__(self, recording: Recording, image_topic: str) -> None:
        topics = _select_tf_topics(recording, image_topic)
        static_topics = [topic for topic in topics if topic.name.endswith("tf_static")]
        self._buffer = TransformBuffer()
        for message in recording.read_messages(static_topics):
            self._buffer.add_message(message.fields, is_static=True)
        self._messages = recording.read_messages([topic for topic in topics if topic not in static_topics])
        self._log_time_ns = 0  # of the last message that was read

    def find_transform(self, target_frame: str, source_frame: str, stamp_ns: int, log_time_ns: int) -> NDArray | None:
        """Return the 4x4 matrix from `source_frame` to `target_frame` at an image's times, or None if it is unknown."""
        while self._log_time_ns <= log_time_ns + _LOOKAHEAD_NS and (message := next(self._messages, None)):
            self._buffer.add_message(message.fields, is_static=False)
            self._log_time_ns = message.log_time_ns
        return self._buffer.get_transform(target_frame, source_frame, stamp_ns)

    def sample_transforms(self, target_frame: str, source_frame: str) -> Iterator[NDArray]:
        """Yield the 4x4 matrix from `source_frame` to `target_frame` twice a second, or once if it is static."""
        if (matrix := self._buffer.get_transform(target_frame, source_frame, 0)) is not None:
            yield matrix
            return
        next_log_time_ns = 0
        for message in self._messages:
            self._buffer.add_message(message.fields, is_static=False)
            if not message.fields.transforms or message.log_time_ns < next_log_time_ns:
                continue
            # Links that different nodes publish overlap only some time before the latest message.
            stamp_ns = get_stamp_ns(message.fields.transforms[0])
            for age_ns in (0, _LOOKAHEAD_NS // 10, _LOOKAHEAD_NS):
                if (matrix := self._buffer.get_transform(target_frame, source_frame, stamp_ns - age_ns)) is not None:
                    yield matrix
                    next_log_time_ns = message.log_time_ns + _SAMPLE_INTERVAL_NS
                    break

    def find_optical_transform(self, frame: str) -> NDArray:
        """Return the 4x4 matrix from a camera's optical axes to `frame`, which is the frame_id of its images.

        It is the identity, unless the static transforms show that `frame` is a body frame, as is common in Gazebo.
        """
        if "optical" in frame.lower() or not any(self._shows_body_frame(other, frame) for other in self.list_frames()):
            return np.eye(4)
        log.info("The frame %s has z up, so it is not an optical frame. The camera faces along its x axis.", frame)
        return _OPTICAL_TO_BODY

    def list_frames(self) -> list[str]:
        """Return the names of the coordinate frames that have been read."""
        return self._buffer.list_frames()

    def _shows_body_frame(self, reference_frame: str, frame: str) -> bool:
        """Return whether the pose of an optical frame or of the robot's base shows that `frame` is a body frame."""
        matrix = self._buffer.get_transform(frame, reference_frame, 0)
        if matrix is None:
            return False
        if "optical" in reference_frame.lower():
            return np.allclose(matrix[:3, :3], _OPTICAL_TO_BODY[:3, :3], atol=0.05)
        return reference_frame.endswith(("base_link", "base_footprint")) and matrix[2, 2] > _MIN_UP_COSINE


def _select_tf_topics(recording: Recording, image_topic: str) -> list[Topic]:
    """Return the tf topics without those of other robots, which have the same frame names in another namespace."""
    namespaces = {topic: topic.name.lstrip("/").rpartition("/")[0] for topic in recording.list_topics(TF_TYPES)}
    own_namespaces = {name for name in namespaces.values() if image_topic.lstrip("/").startswith(f"{name}/")}
    return [topic for topic, name in namespaces.items() if not own_namespaces or name in {"", *own_namespaces}]
