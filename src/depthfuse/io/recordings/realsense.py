"""Reads the calibration, the depth unit and the timestamps that the RealSense SDK records in topics of its own.

Its .bag files have ROS messages. Its .db3 files have the same values as strings of the form "key=value;key=value".
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.calibration import parse_calibration
from depthfuse.io.calibration_fields import translate_parse_errors
from depthfuse.io.depth_units import normalize_depth_unit
from depthfuse.io.extrinsics import MAX_BASELINE_M, parse_pose
from depthfuse.io.recordings.recording import Recording
from depthfuse.io.recordings.topics import ImageTopic
from depthfuse.structures import Camera

_STREAM_PATTERN = re.compile(r"(?P<stream>(?P<sensor>/device_\d+/sensor_\d+)/[^/]+)/image/data")
_STRING_TYPE = "std_msgs/msg/String"
_CAMERA_FIX = "Give --camera a calibration file."


def is_sdk_topic(topic: ImageTopic) -> bool:
    """Return whether the RealSense SDK recorded `topic`."""
    return _STREAM_PATTERN.fullmatch(topic.base_name) is not None


def read_sdk_camera(recording: Recording, topic: ImageTopic) -> Camera | None:
    """Return the intrinsics of a stream, or None if they are missing or zero."""
    name, message = _read_first_match(recording, f"{_get_prefix(topic, 'stream')}(/info)?/camera_info")
    if message is None:
        return None
    with translate_parse_errors(name, _CAMERA_FIX):
        if hasattr(message, "data"):
            text = _parse_string(message)
            fields: dict[str, Any] = {key: float(text[key]) for key in ("width", "height", "fx", "fy", "ppx", "ppy")}
            fields |= {"model": text["model"], "coeffs": _parse_numbers(text["coeffs"])}
        else:
            fx, _, ppx, _, fy, ppy = message.K[:6].tolist()
            fields = {"width": message.width, "height": message.height, "fx": fx, "fy": fy, "ppx": ppx, "ppy": ppy}
            fields |= {"model": message.distortion_model, "coeffs": message.D.tolist()}
    return parse_calibration(fields, name).color_camera if fields["fx"] else None


def read_sdk_extrinsics(recording: Recording, depth: ImageTopic, color: ImageTopic) -> NDArray | None:
    """Return the 4x4 transform from the depth camera to the color camera, or None if it was not recorded."""
    matrices = {}
    for topic in (depth, color):
        name, message = _read_first_match(recording, rf"{_get_prefix(topic, 'stream')}/tf/(ref_)?\d+")
        if message is None:
            return None
        with translate_parse_errors(name, _CAMERA_FIX):
            matrices[topic] = (name.rpartition("/")[2], _parse_transform(message))
    # Each maps from a reference stream, whose number ends the topic's name, to its own stream.
    depth_reference, reference_to_depth = matrices[depth]
    color_reference, reference_to_color = matrices[color]
    return reference_to_color @ np.linalg.inv(reference_to_depth) if depth_reference == color_reference else None


def read_sdk_depth_unit(recording: Recording, depth: ImageTopic) -> str | None:
    """Return the unit of a depth stream's values, or None if it was not recorded."""
    name, message = _read_first_match(recording, f"{_get_prefix(depth, 'sensor')}/option/Depth[ _]Units/value")
    if message is None:
        return None
    with translate_parse_errors(name, "Give --depth-unit."):
        step_m = float(f"{float(message.data):.6g}")  # it is a float32
        if not 1e-6 <= step_m <= 1:
            raise ValueError(f"its depth unit is {step_m} m")
    return normalize_depth_unit(step_m)


def read_sdk_stamps(recording: Recording, topic: ImageTopic) -> dict[int, int]:
    """Return the camera's timestamps by log time, for a .db3 file. Its headers have the log times instead."""
    name = topic.base_name.removesuffix("data") + "metadata"
    metadata_topics = [item for item in recording.list_topics([_STRING_TYPE]) if item.name == name]
    return {
        message.log_time_ns: int(match[1]) * 1_000_000 + int(match[2].ljust(6, "0"))
        for message in recording.read_messages(metadata_topics)
        if (match := re.search(r"(?:^|;)timestamp=(\d{1,13})\.(\d{1,6})", message.fields.data))  # in milliseconds
    }


def _get_prefix(topic: ImageTopic, level: str) -> str:
    """Return a pattern for the namespace of a topic's "stream" or "sensor"."""
    match = _STREAM_PATTERN.fullmatch(topic.base_name)
    assert match is not None
    return re.escape(match[level])


def _read_first_match(recording: Recording, pattern: str) -> tuple[str, Any | None]:
    """Return a subject for errors and the first message of the topic whose name matches `pattern`."""
    for topic in recording.message_counts:
        if re.fullmatch(pattern, topic.name):
            return f"{recording.path}, topic {topic.name}", recording.read_first_message(topic)
    return "", None


def _parse_transform(message: Any) -> NDArray:
    """Return the 4x4 matrix in a geometry_msgs/Transform or in a string, whose rotation is column-major."""
    if hasattr(message, "data"):
        text = _parse_string(message)
        rotation: Any = np.reshape(_parse_numbers(text["rotation"]), (3, 3)).T.tolist()
        translation = _parse_numbers(text["translation"])
    else:
        rotation = {axis: getattr(message.rotation, axis) for axis in "xyzw"}
        translation = [getattr(message.translation, axis) for axis in "xyz"]
    pose = parse_pose({"rotation": rotation, "translation": translation}, MAX_BASELINE_M)
    return np.vstack([np.column_stack([pose.rotation, pose.translation_m]), [0, 0, 0, 1]])


def _parse_string(message: Any) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in message.data.split(";"))


def _parse_numbers(text: str) -> list[float]:
    return [float(cell) for cell in text.split(",")]
