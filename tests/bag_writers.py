"""Writes recordings with the writers of rosbags, for tests and benchmarks."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rosbags import rosbag1, rosbag2
from rosbags.typesys.base import Nodetype
from scipy.spatial.transform import Rotation

from depthfuse import Camera
from depthfuse.io.recordings.recording import get_standard_typestore

COLOR_TOPIC = "/camera/color/image_raw"
DEPTH_TOPIC = "/camera/depth/image_rect_raw"
ALIGNED_DEPTH_TOPIC = "/camera/aligned_depth_to_color/image_raw"
COLOR_FRAME = "camera_color_optical_frame"
DEPTH_FRAME = "camera_depth_optical_frame"
START_NS = 1_700_000_000_000_000_000
PERIOD_NS = 100_000_000

_ENCODINGS = {("uint8", 3): "rgb8", ("uint8", 2): "mono8", ("uint16", 2): "16UC1", ("float32", 2): "32FC1"}


class Entry(NamedTuple):
    """A message for ROS 1 or ROS 2. `fields` are nested dicts with lowercase keys, and omitted fields are zero."""

    topic: str
    message_type: str
    log_time_ns: int
    fields: dict[str, Any]


def create_header(stamp_ns: int, frame_id: str) -> dict[str, Any]:
    return {"stamp": {"sec": stamp_ns // 10**9, "nanosec": stamp_ns % 10**9}, "frame_id": frame_id}


def create_image(topic: str, pixels: NDArray, stamp_ns: int, frame_id: str = COLOR_FRAME, **overrides: Any) -> Entry:
    """Return an Image whose encoding follows from the dtype and the shape of `pixels`."""
    data = np.frombuffer(pixels.tobytes(), np.uint8)
    height, width = pixels.shape[:2]
    fields = {"header": create_header(stamp_ns, frame_id), "height": height, "width": width, "data": data}
    fields |= {"encoding": _ENCODINGS[pixels.dtype.name, pixels.ndim], "step": data.size // height}
    return Entry(topic, "sensor_msgs/msg/Image", stamp_ns, fields | overrides)


def create_compressed_image(
    topic: str, content: bytes, image_format: str, stamp_ns: int, frame_id: str = COLOR_FRAME
) -> Entry:
    data = np.frombuffer(content, np.uint8)
    fields = {"header": create_header(stamp_ns, frame_id), "format": image_format, "data": data}
    return Entry(topic, "sensor_msgs/msg/CompressedImage", stamp_ns, fields)


def create_camera_info(
    image_topic: str, camera: Camera, stamp_ns: int = START_NS, frame_id: str = COLOR_FRAME, **overrides: Any
) -> Entry:
    """Return the CameraInfo in the namespace of `image_topic`."""
    matrix = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]], float)
    fields = {"header": create_header(stamp_ns, frame_id), "width": camera.width, "height": camera.height}
    fields |= {"k": matrix.ravel(), "p": (matrix @ np.eye(3, 4)).ravel(), "r": np.eye(3).ravel()}
    fields |= {"distortion_model": "plumb_bob", "d": np.array(camera.distortion or [0.0] * 5)}
    topic = f"{image_topic.rpartition('/')[0]}/camera_info"
    return Entry(topic, "sensor_msgs/msg/CameraInfo", stamp_ns, fields | overrides)


def create_transform(topic: str, parent: str, child: str, child_to_parent: NDArray, stamp_ns: int = START_NS) -> Entry:
    """Return a TFMessage with one 4x4 matrix."""
    transform = {
        "translation": dict(zip("xyz", child_to_parent[:3, 3], strict=True)),
        "rotation": dict(zip("xyzw", Rotation.from_matrix(child_to_parent[:3, :3]).as_quat(), strict=True)),
    }
    stamped = {"header": create_header(stamp_ns, parent), "child_frame_id": child, "transform": transform}
    return Entry(topic, "tf2_msgs/msg/TFMessage", stamp_ns, {"transforms": [stamped]})


def create_rgbd_entries(
    frames: Iterable[tuple[NDArray, NDArray | None]],
    camera: Camera | None = None,
    *,
    depth_camera: Camera | None = None,
    depth_to_color: NDArray | None = None,
    poses: Sequence[NDArray] = (),
    period_ns: int = PERIOD_NS,
) -> Iterator[Entry]:
    """Yield the messages of realsense-ros for pairs of RGB and depth, which is uint16 mm, float32 meters or None.

    Depth is aligned, unless `depth_camera` is given. `depth_to_color` and `poses`, which map the color camera to the
    frame `map`, are 4x4 matrices.
    """
    depth_topic, depth_frame = (DEPTH_TOPIC, DEPTH_FRAME) if depth_camera else (ALIGNED_DEPTH_TOPIC, COLOR_FRAME)
    if depth_to_color is not None:
        yield create_transform("/tf_static", COLOR_FRAME, DEPTH_FRAME, depth_to_color)
    for index, (rgb, depth) in enumerate(frames):
        stamp_ns = START_NS + index * period_ns
        if index < len(poses):
            yield create_transform("/tf", "map", COLOR_FRAME, poses[index], stamp_ns)
        if camera is not None:
            yield create_camera_info(COLOR_TOPIC, camera, stamp_ns)
            yield create_camera_info(depth_topic, depth_camera or camera, stamp_ns, depth_frame)
        yield create_image(COLOR_TOPIC, rgb, stamp_ns)
        if depth is not None:
            yield create_image(depth_topic, depth, stamp_ns, depth_frame)


def write_rgbd_recording(
    path: Path, frames: Iterable[tuple[NDArray, NDArray | None]], camera: Camera | None = None, **options: Any
) -> Path:
    """Write a recording at 10 frames a second. See `create_rgbd_entries` for `options`, and `write_bag` for `path`."""
    return write_bag(path, create_rgbd_entries(frames, camera, **options))


def write_bag(path: Path, entries: Iterable[Entry], compression: str | None = None) -> Path:
    """Write a .bag, .db3 or .mcap file or, for a `path` without a suffix, a ROS 2 bag directory. Return `path`.

    `compression` is BZ2 or LZ4 for ROS 1, and FILE, MESSAGE or STORAGE for ROS 2.
    """
    is_ros1 = path.suffix == ".bag"
    directory = path.with_name(f"{path.stem}_directory") if path.suffix else path
    writer: Any
    if is_ros1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if path.suffix == ".mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(directory, version=9, storage_plugin=plugin)
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    typestore = get_standard_typestore(is_ros1)
    connections = {}
    with writer:
        for entry in entries:
            if entry.topic not in connections:
                connections[entry.topic] = writer.add_connection(entry.topic, entry.message_type, typestore=typestore)
            writer.write(connections[entry.topic], entry.log_time_ns, serialize_entry(entry, is_ros1))
    if path.suffix and not is_ros1:
        (directory / "metadata.yaml").unlink()
        next(directory.iterdir()).rename(path)
        directory.rmdir()
    return path


def serialize_entry(entry: Entry, is_ros1: bool) -> bytes:
    typestore = get_standard_typestore(is_ros1)
    serialize = typestore.serialize_ros1 if is_ros1 else typestore.serialize_cdr
    return bytes(serialize(_build_message(typestore, entry.message_type, entry.fields), entry.message_type))


def _build_message(typestore: Any, message_type: str, fields: dict[str, Any]) -> Any:
    values = {}
    for name, (node_type, details) in typestore.fielddefs[message_type][1]:
        value = fields.get(name.lower())
        if node_type == Nodetype.NAME:
            value = _build_message(typestore, details, value or {})
        elif node_type == Nodetype.BASE and value is None:
            value = "" if details[0] == "string" else 0
        elif isinstance(value, list):
            value = [_build_message(typestore, details[0][1], item) for item in value]
        values[name] = value
    return typestore.types[message_type](**values)
