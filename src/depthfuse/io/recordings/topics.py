"""Selects the color topic and the depth topic of a recording, by the encodings and the names of its image topics."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from depthfuse.errors import FileError
from depthfuse.io.recordings.recording import Recording
from depthfuse.io.recordings.storage import Topic
from depthfuse.io.ros.messages import ImageKind, classify_image

_RAW_TYPE = "sensor_msgs/msg/Image"
_COMPRESSED_TYPE = "sensor_msgs/msg/CompressedImage"
_TRANSPORT_PATTERN = re.compile(r"/(compressed(Depth)?|zstd)$")
_MAX_LISTED_TOPICS = 20

# These are words of topic names.
_INFRARED_WORDS = {"ir", "infra", "infrared", "thermal"}
_NON_DEPTH_WORDS = _INFRARED_WORDS | {"confidence", "disparity", "amplitude", "intensity", "mask", "label", "labels"}
_SECONDARY_WORDS = {"right", "stereo", "preview", "colorized", "debug", "overlay", "annotated", "gray", "disparity"}
# Topics whose names differ only in these words are versions of one camera's images.
_VERSION_WORDS = {
    *("image", "raw", "rect", "color", "rgb", "left"),
    *("depth", "aligned", "to", "registered", "hw", "sw"),
}
_ALIGNED_PATTERN = re.compile(r"(?i)depth_to_(colou?r|rgb)|depth_registered")


@dataclass(frozen=True)
class ImageTopic:
    """A topic of images, with the properties of its first message."""

    topic: Topic
    message_count: int
    kind: ImageKind
    frame_id: str  # without a leading slash
    is_mono16: bool

    @property
    def name(self) -> str:
        return self.topic.name

    @property
    def base_name(self) -> str:
        """The name without the suffix of a compressed transport."""
        return _TRANSPORT_PATTERN.sub("", self.name)

    @property
    def words(self) -> set[str]:
        """The lowercase words of `base_name`, without digits."""
        return _split_words(self.base_name)

    @property
    def is_rectified(self) -> bool:
        # realsense-ros gives this name to the color of a D405, which has the distortion in its camera_info.
        return bool(self.words & {"rect", "rectified"}) and not self.base_name.endswith("color/image_rect_raw")

    def is_aligned_with(self, color: ImageTopic) -> bool:
        """Return whether this depth topic's coordinate frame or its name states that it is in the color's view."""
        if self.frame_id and self.frame_id == color.frame_id and not self.frame_id.isdigit():  # the SDK writes numbers
            return True
        is_same_camera = _get_camera_key(self) == _get_camera_key(color) and "to" not in color.words  # as rgb_to_depth
        return is_same_camera and bool(_ALIGNED_PATTERN.search(self.name))


def select_topics(
    recording: Recording, color_name: str | None, depth_name: str | None, use_depth: bool
) -> tuple[ImageTopic, ImageTopic | None]:
    """Return the color topic and the depth topic, if any. Raise FileError if a choice is impossible or ambiguous."""
    topics = _list_image_topics(recording)
    depth = None if depth_name is None else _find_named_topic(recording, topics, depth_name, "--depth-topic")
    if color_name is None:
        color = _select_color_topic(recording, topics, depth)
    else:
        color = _find_named_topic(recording, topics, color_name, "--color-topic")
    if color.kind == "depth" and not color.is_mono16:
        raise FileError(recording.path, f"has depth on {color.name}.", "Give --color-topic a topic of color images.")
    if depth is not None and depth.kind != "depth":
        problem = f"has {depth.kind} images on {depth.name}, which contain no distances."
        raise FileError(recording.path, problem, "Give --depth-topic a topic with the encoding 16UC1 or 32FC1.")
    if not use_depth:
        return color, None
    return color, depth or _select_depth_topic(recording, topics, color)


def _count_common_segments(name: str, other_name: str) -> int:
    """Return the number of leading namespaces that two topic names share."""
    pairs = zip(name.strip("/").split("/"), other_name.strip("/").split("/"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _list_image_topics(recording: Recording) -> list[ImageTopic]:
    topics = []
    for topic in recording.list_topics([_RAW_TYPE, _COMPRESSED_TYPE]):
        if (image := recording.read_first_message(topic)) is not None:
            encoding = image.encoding if topic.message_type == _RAW_TYPE else image.format
            frame_id = image.header.frame_id.lstrip("/")
            message_count = recording.message_counts[topic]
            topics.append(ImageTopic(topic, message_count, classify_image(image), frame_id, "mono16" in encoding))
    return topics


def _find_named_topic(recording: Recording, topics: list[ImageTopic], name: str, flag: str) -> ImageTopic:
    """Return the topic `name`, or its compressed version if only that was recorded."""
    matches = [topic for topic in topics if name.strip("/") == topic.name.strip("/")]
    matches = matches or [topic for topic in topics if name.strip("/") == topic.base_name.strip("/")]
    if not matches:
        fix = f"Give {flag} one of: {_format_topics(topics)}." if topics else "It has no image topics."
        raise FileError(recording.path, f"has no images on {name}.", fix)
    return _select_transport(matches)


def _select_color_topic(recording: Recording, topics: list[ImageTopic], depth: ImageTopic | None) -> ImageTopic:
    candidates = [topic for topic in topics if topic.kind == "color" and not topic.words & _INFRARED_WORDS]
    if not candidates:
        raise _create_missing_color_error(recording, topics)
    if depth is not None:
        candidates = _keep_best(candidates, lambda topic: _count_common_segments(topic.name, depth.name))
    # A word that a depth topic has too names a camera, as in /camera/wrist_right/color.
    secondary_words = _SECONDARY_WORDS.difference(*(topic.words & {"right"} for topic in topics if _is_depth(topic)))
    candidates = _keep_best(candidates, lambda topic: not _get_stream_words(topic) & secondary_words)
    _require_one_camera(recording, candidates, "color", "--color-topic")
    # The Azure Kinect's rgb_to_depth has holes. image_proc's image_color is the demosaiced image_raw.
    candidates = _keep_best(
        candidates,
        lambda topic: ("depth" not in topic.words, topic.is_rectified, "rgb" in topic.words, "color" in topic.words),
    )
    return _select_transport(candidates)


def _select_depth_topic(recording: Recording, topics: list[ImageTopic], color: ImageTopic) -> ImageTopic | None:
    candidates = [topic for topic in topics if _is_depth(topic) and topic != color]
    if not candidates:
        return None
    candidates = _keep_best(
        candidates, lambda topic: (_count_common_segments(topic.name, color.name), topic.is_aligned_with(color))
    )
    _require_one_camera(recording, candidates, "depth", "--depth-topic")
    return _select_transport(_keep_best(candidates, lambda topic: topic.is_rectified == color.is_rectified))


def _is_depth(topic: ImageTopic) -> bool:
    has_depth_encoding = topic.kind == "depth" and ("depth" in topic.words or not topic.is_mono16)
    return has_depth_encoding and not topic.words & _NON_DEPTH_WORDS


def _select_transport(versions: list[ImageTopic]) -> ImageTopic:
    """Return the lossless version of a camera's images, unless it was recorded at a much lower rate."""
    max_count = max(topic.message_count for topic in versions)
    return max(
        versions,
        key=lambda topic: (
            2 * topic.message_count >= max_count,
            topic.topic.message_type == _RAW_TYPE,
            topic.name.endswith("compressedDepth") == (topic.kind == "depth"),
        ),
    )


def _keep_best(topics: list[ImageTopic], get_rank: Callable[[ImageTopic], int | tuple[int, ...]]) -> list[ImageTopic]:
    best_rank = max(map(get_rank, topics))
    return [topic for topic in topics if get_rank(topic) == best_rank]


def _get_stream_words(topic: ImageTopic) -> set[str]:
    """Return the words of a topic's name without its first namespace, which names the camera, as in /right/color."""
    return _split_words(topic.base_name.strip("/").partition("/")[2])


def _split_words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _get_camera_key(topic: ImageTopic) -> tuple[str, ...]:
    """Return the parts of a topic's name that identify its camera."""
    return tuple(word for word in re.findall("[a-z0-9]+", topic.base_name.lower()) if word not in _VERSION_WORDS)


def _require_one_camera(recording: Recording, topics: list[ImageTopic], kind: str, flag: str) -> None:
    # A name such as /left/color/image_raw may also denote a separate camera, which then has another frame.
    frame_ids = {topic.frame_id for topic in topics if "depth" not in topic.words}
    if len({_get_camera_key(topic) for topic in topics}) > 1 or len(frame_ids) > 1:
        problem = f"has several {kind} topics: {_format_topics(topics)}."
        raise FileError(recording.path, problem, f"Select one with {flag}.")


def _create_missing_color_error(recording: Recording, topics: list[ImageTopic]) -> FileError:
    problem = "has no color images." if recording.problem is None else f"{recording.problem}, and has no color images."
    if topics:
        problem += f" Its image topics are {_format_topics(topics)}."
    elif names := sorted(topic.name for topic in recording.message_counts):
        problem += f" Its topics are {format_names(names)}."
    fix = "Record the camera's color topic, as sensor_msgs/Image or CompressedImage."
    if any(topic.kind != "depth" or topic.words & _INFRARED_WORDS for topic in topics):
        fix += " To use grayscale or infrared images instead, select them with --color-topic."
    return FileError(recording.path, problem, fix)


def _format_topics(topics: Sequence[ImageTopic]) -> str:
    return format_names([topic.name for topic in topics])


def format_names(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_TOPICS])
    return text if len(names) <= _MAX_LISTED_TOPICS else f"{text} and {len(names) - _MAX_LISTED_TOPICS} more"
