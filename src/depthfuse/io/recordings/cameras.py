"""Builds the Calibration of a recording's color and depth topics."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration, DepthCamera
from depthfuse.io.calibration_fields import translate_parse_errors
from depthfuse.io.extrinsics import MAX_BASELINE_M, parse_pose
from depthfuse.io.intrinsics import are_cameras_equivalent
from depthfuse.io.recordings.poses import TransformReader
from depthfuse.io.recordings.realsense import is_sdk_topic, read_sdk_camera, read_sdk_extrinsics
from depthfuse.io.recordings.recording import EXTRINSICS_TYPES, Recording
from depthfuse.io.recordings.storage import Topic
from depthfuse.io.recordings.topics import ImageTopic
from depthfuse.io.ros.messages import parse_camera_info
from depthfuse.structures import Camera

_CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
_MAX_EXTRINSICS_CHANGE = 0.01  # in meters and in radians
_MIN_AXIS_COSINE = 0.5  # of the angle between two cameras whose views overlap
_REPROJECTION_FIX = (
    'Give --camera a file with both cameras and "depth_to_color", or with "aligned": true if the depth is aligned '
    "already. To ignore this depth, use --depth-source estimated."
)


def build_calibration(
    recording: Recording, color: ImageTopic, depth: ImageTopic | None, override: Calibration | None
) -> Calibration | None:
    """Return the recorded calibration with the values of `override`, or None without the color camera's intrinsics.

    Raise FileError if depth is in another camera's view, and cannot be reprojected.
    """
    calibration = override
    unaligned_depth = None if depth is None or depth.is_aligned_with(color) else depth
    if calibration is None and (color_camera := _read_camera(recording, color, unaligned_depth)) is not None:
        calibration = Calibration(str(recording.path), color_camera)
    if depth is None or (override is not None and override.is_aligned):
        return calibration
    if override is not None and override.depth_camera is not None and override.depth_camera.depth_to_color is not None:
        is_aligned = override.is_aligned is None and depth.is_aligned_with(color)
        return replace(override, is_aligned=is_aligned)
    if depth.is_aligned_with(color) and (override is None or override.is_aligned is None):
        return _build_aligned_calibration(recording, color, depth, override, calibration)

    depth_camera = override.depth_camera.camera if override and override.depth_camera else None
    depth_camera = depth_camera or _read_camera(recording, depth, color)
    has_frames = bool(color.frame_id and depth.frame_id) or is_sdk_topic(depth)
    if not has_frames and not _differs(depth_camera, calibration):
        return calibration  # nothing states the alignment, so it is validated on the images, as for files
    depth_to_color = _read_extrinsics(recording, color, depth)
    if calibration is None or depth_camera is None or depth_to_color is None:
        missing = f"the transform from {depth.frame_id or 'depth'} to {color.frame_id or 'color'} in /tf_static"
        if calibration is None or depth_camera is None:
            missing = f"a calibrated camera_info for {(color if calibration is None else depth).name}"
        problem = f"has depth on {depth.name} that is not aligned with {color.name}, and lacks {missing}."
        raise FileError(recording.path, problem, recording.add_split_fix(_REPROJECTION_FIX))
    return _add_depth_camera(calibration, depth_camera, depth_to_color)


def _build_aligned_calibration(
    recording: Recording,
    color: ImageTopic,
    depth: ImageTopic,
    override: Calibration | None,
    calibration: Calibration | None,
) -> Calibration | None:
    """Return the calibration for depth in the color camera's coordinate frame, whose intrinsics may still differ."""
    if override is not None:
        return replace(override, is_aligned=True)
    depth_camera = _read_camera(recording, depth)
    if calibration is None:
        is_same_view = depth_camera is not None and depth.is_rectified == color.is_rectified
        return Calibration(str(recording.path), depth_camera, is_aligned=True) if is_same_view else None
    if depth_camera is None or calibration.color_camera is None:
        return replace(calibration, is_aligned=True)
    # depthai-ros, Orbbec and ZED align depth with the undistorted image, which its camera_info states by a D of zero.
    if _differs(depth_camera, calibration):
        return _add_depth_camera(calibration, depth_camera, np.eye(4))
    return replace(calibration, is_aligned=True)


def _differs(depth_camera: Camera | None, calibration: Calibration | None) -> bool:
    """Return whether both cameras are known, and have different views."""
    if depth_camera is None or calibration is None:
        return False
    color_camera = calibration.get_camera((depth_camera.height, depth_camera.width))
    return not are_cameras_equivalent(color_camera, depth_camera)


def _add_depth_camera(calibration: Calibration, camera: Camera, depth_to_color: NDArray) -> Calibration:
    depth_camera = DepthCamera(camera, tuple(depth_to_color[:3].ravel().tolist()))
    return replace(calibration, depth_camera=depth_camera, is_aligned=False)


def _read_camera(recording: Recording, image: ImageTopic, other_image: ImageTopic | None = None) -> Camera | None:
    """Return the intrinsics in the camera_info beside an image topic, or else in the only one with its frame.

    A camera_info with the frame of `other_image`, which is in another view, is ignored.
    """
    if is_sdk_topic(image):
        return read_sdk_camera(recording, image)
    topics = {topic.name: topic for topic in recording.list_topics([_CAMERA_INFO_TYPE])}
    namespace = image.base_name[: image.base_name.rfind("/") + 1]
    names = [name for name in (f"{image.base_name}/camera_info", f"{namespace}camera_info") if name in topics]
    cameras = set()
    for name in names[:1] or topics:
        message = recording.read_first_message(topics[name])
        if message is None:
            continue
        frame_id = message.header.frame_id.lstrip("/")
        is_foreign = bool(frame_id) and other_image is not None and frame_id == other_image.frame_id
        if (frame_id and frame_id == image.frame_id) or (names and not is_foreign):
            cameras.add(_parse_constant_camera(recording, topics[name], image.is_rectified))
    return cameras.pop() if len(cameras) == 1 else None


def _parse_constant_camera(recording: Recording, topic: Topic, is_rectified: bool) -> Camera | None:
    """Return the camera in the first message of `topic`. Raise FileError if a later file starts with another one."""
    name = f"{recording.path}, topic {topic.name}"
    messages = recording.read_first_messages(topic)
    try:
        camera, *later_cameras = (parse_camera_info(message, is_rectified, name) for message in messages)
    except FileError as error:
        raise FileError(name, error.problem, "Give --camera a calibration file, which replaces it.") from None
    if camera and not all(are_cameras_equivalent(camera, other) for other in later_cameras if other):
        raise FileError(name, "has intrinsics that differ between the files.", "Give one file at a time.")
    return camera


def _read_tf_extrinsics(recording: Recording, color: ImageTopic, depth: ImageTopic) -> NDArray | None:
    """Return the 4x4 transform between the optical frames in tf, or None. Raise FileError unless they are one rig."""
    reader = TransformReader(recording, color.name)
    color_axes, depth_axes = (reader.find_optical_transform(topic.frame_id) for topic in (color, depth))
    samples = (color_axes.T @ item @ depth_axes for item in reader.sample_transforms(color.frame_id, depth.frame_id))
    if (matrix := next(samples, None)) is None:
        return None
    if matrix[2, 2] < _MIN_AXIS_COSINE or np.linalg.norm(matrix[:3, 3]) > MAX_BASELINE_M:
        reason = f"faces in another direction than the color camera, or is more than {MAX_BASELINE_M:g} m from it"
    elif not all(np.allclose(sample, matrix, rtol=0, atol=_MAX_EXTRINSICS_CHANGE) for sample in samples):
        reason = "moves relative to the color camera"
    else:
        return matrix
    problem = f"has depth on {depth.name}, whose frame {depth.frame_id} {reason}."
    fix = f"Give --depth-topic the depth of {color.name}, if it was recorded. {_REPROJECTION_FIX}"
    raise FileError(recording.path, problem, fix)


def _read_extrinsics(recording: Recording, color: ImageTopic, depth: ImageTopic) -> NDArray | None:
    """Return the 4x4 transform from the depth camera to the color camera, or None if it was not recorded."""
    if is_sdk_topic(depth) and is_sdk_topic(color):
        return read_sdk_extrinsics(recording, depth, color)
    if color.frame_id and depth.frame_id and (matrix := _read_tf_extrinsics(recording, color, depth)) is not None:
        return matrix
    for topic in recording.list_topics(EXTRINSICS_TYPES):  # of realsense-ros
        namespace = topic.name.removesuffix("extrinsics/depth_to_color")
        is_for_topics = color.name.startswith(f"{namespace}color/") and depth.name.startswith(f"{namespace}depth/")
        if is_for_topics and (message := recording.read_first_message(topic)) is not None:
            matrix = np.column_stack([message.rotation.reshape(3, 3).T, message.translation])
            with translate_parse_errors(f"{recording.path}, topic {topic.name}", _REPROJECTION_FIX):
                parse_pose(matrix, MAX_BASELINE_M)
            return matrix
    return None
