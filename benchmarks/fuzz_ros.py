"""The fuzzer's valid recordings and ROS messages, and the functions that read them."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from fuzz_samples import DEPTH_M, DEPTH_MM, HEIGHT, RGB, WIDTH, Samples

from depthfuse import Camera, DepthfuseError, decode_ros_messages
from depthfuse.inference.sources.recording import open_recording_source
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.io.ros.messages import classify_image
from depthfuse.io.ros.transforms import TransformBuffer
from depthfuse.options.groups import RecordingOptions

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import bag_writers
import ros_messages

_COLOR_MESSAGE = ros_messages.create_image(RGB, "rgb8", frame_id="")


def read_recording(path: Path) -> None:
    """Decode each frame of a recording, and look up its pose."""
    with open_recording_source(path, RecordingOptions(), use_depth=True) as source:
        get_pose = source.open_poses("map")
        for index, frame_input in enumerate(source.frames):
            if frame_input.error_message is not None:
                raise DepthfuseError(frame_input.error_message)
            get_pose(frame_input, index, frame_input.time_s)
            frame_input.recorded.decode(FrameReadOptions(), path.name)


def read_message(path: Path) -> None:
    """Decode a serialized message, whose type is the start of the file's name."""
    type_name = path.stem.partition("-")[0]
    package = "tf2_msgs" if type_name == "TFMessage" else "sensor_msgs"
    try:
        message = ros_messages.TYPESTORE.deserialize_cdr(path.read_bytes(), f"{package}/msg/{type_name}")
    except Exception as error:  # a decoder never receives such a message
        raise DepthfuseError(str(error)) from None
    if type_name == "TFMessage":
        buffer = TransformBuffer()
        buffer.add_message(message, is_static=False)
        buffer.get_transform("base", "map", 50_000_000)
    elif type_name == "CameraInfo":
        for is_rectified in (None, True):
            with suppress(DepthfuseError):
                decode_ros_messages(_COLOR_MESSAGE, None, message, rectified=is_rectified)
        camera = decode_ros_messages(_COLOR_MESSAGE, None, message, rectified=False)["camera"]
        read_frame(RGB, None, FrameReadOptions(camera=camera))
    elif classify_image(message) == "depth":
        decode_ros_messages(_COLOR_MESSAGE, message)
    else:
        decode_ros_messages(message)


def _write_recordings(compression_by_name: dict[str, str | None]) -> Samples:
    """Return recordings of two frames with poses, whose depth has to be reprojected."""
    camera = Camera(14, 14, 7.5, 5.5, WIDTH, HEIGHT)
    options = {"depth_camera": camera, "depth_to_color": np.eye(4), "poses": [np.eye(4)] * 2}
    entries = list(bag_writers.create_rgbd_entries([(RGB, DEPTH_MM)] * 2, camera, **options))
    with tempfile.TemporaryDirectory() as directory:
        return {
            name: bag_writers.write_bag(Path(directory, name), entries, compression).read_bytes()
            for name, compression in compression_by_name.items()
        }


def _serialize_messages() -> Samples:
    transforms = ros_messages.create_transform("map", "base", np.eye(4))
    transforms.transforms += ros_messages.create_transform("map", "base", np.diag([-1.0, -1, 1, 1]), 0.1).transforms
    messages = [
        ros_messages.create_image(RGB[:2, :4], "bgr8", padding=2),
        ros_messages.create_image(RGB[:2, :4, :2], "yuyv"),
        ros_messages.create_image(DEPTH_MM[:4, :4], "bayer_rggb16", is_bigendian=True),
        ros_messages.create_image(DEPTH_M[:2, :4], "32FC1"),
        ros_messages.create_compressed_image(RGB, "rgb8; jpeg compressed bgr8"),
        ros_messages.create_compressed_image(RGB[:4, :4, 0], "bayer_rggb8; png compressed "),
        ros_messages.create_compressed_depth(DEPTH_MM),
        ros_messages.create_compressed_depth(DEPTH_M),
        ros_messages.create_camera_info(WIDTH, HEIGHT, 14, rectified_focal_length=13, distortion=(0.1, 0, 0, 0, 0)),
        transforms,
    ]
    return {
        f"{message.__msgtype__.rpartition('/')[2]}-{index}.cdr": bytes(
            ros_messages.TYPESTORE.serialize_cdr(message, message.__msgtype__)
        )
        for index, message in enumerate(messages)
    }


BAGS = _write_recordings({"a.bag": None, "lz4.bag": "LZ4"})
DATABASES = _write_recordings({"a.db3": None})
MCAP_FILES = _write_recordings({"a.mcap": None, "zstd.mcap": "STORAGE"})
MESSAGES = _serialize_messages()
