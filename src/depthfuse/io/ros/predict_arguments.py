"""`decode_ros_messages`: converts the messages of one camera frame to the arguments of `Model.predict`."""

from typing import Any

from depthfuse.errors import FileError
from depthfuse.io.ros.messages import decode_color_image, decode_depth_image, parse_camera_info
from depthfuse.io.ros.transforms import normalize_frame
from depthfuse.options.commands import RosMessageOptions
from depthfuse.options.declaration import expand_options


@expand_options(RosMessageOptions)
def decode_ros_messages(options: RosMessageOptions) -> dict[str, Any]:
    """Decode a camera's [ROS messages](ros.md#messages-in-python), from rclpy or rosbags, without cv_bridge.

    Returns:
        The keyword arguments `rgb`, `depth`, `depth_unit` and `camera` of `Model.predict`. The last three are None
        without their messages, and `camera` is also None for an uncalibrated camera.
    """
    rgb = decode_color_image(options.color, "`color`")
    depth = depth_unit = camera = None
    if options.depth is not None:
        depth, depth_unit = decode_depth_image(options.depth, "`depth`")
    if options.camera_info is not None:
        camera = parse_camera_info(options.camera_info, options.rectified, "`camera_info`")
    if options.require_same_frame:
        _require_color_frame(options.depth, options.color, "`depth`", "depth that is registered to the color image")
        _require_color_frame(options.camera_info, options.color, "`camera_info`", "the color camera's CameraInfo")
    return {"rgb": rgb, "depth": depth, "depth_unit": depth_unit, "camera": camera}


def _require_color_frame(message: Any, color: Any, name: str, expected_description: str) -> None:
    """Raise FileError if `message` and `color` name different coordinate frames."""
    frame = "" if message is None else normalize_frame(message.header.frame_id)
    color_frame = normalize_frame(color.header.frame_id)
    if frame and color_frame and frame != color_frame:
        raise FileError(
            name,
            f"has the frame_id {frame!r}, but `color` has {color_frame!r}.",
            f"Give {expected_description}. If both frames have the same pose, set `require_same_frame` to false.",
        )
