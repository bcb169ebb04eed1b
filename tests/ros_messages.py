"""Builds single ROS 2 messages of rosbags, with the memory layouts and the formats that ROS's publishers use."""

import struct

import cv2
import numpy as np
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

TYPESTORE = get_typestore(Stores.ROS2_LYRICAL)


def create_message(type_name, *args, **fields):
    """Return a message of a type such as "sensor_msgs/Image"."""
    return TYPESTORE.types[type_name.replace("/", "/msg/")](*args, **fields)


def create_header(time_s=0.0, frame_id="camera"):
    stamp = create_message("builtin_interfaces/Time", *divmod(round(time_s * 1e9), 10**9))
    return create_message("std_msgs/Header", stamp, frame_id)


def create_image(values, encoding, *, padding=0, is_bigendian=False, **header):
    """Return an Image whose rows are followed by `padding` bytes."""
    height, width = values.shape[:2]
    rows = values.astype(values.dtype.newbyteorder(">" if is_bigendian else "<"), order="C").reshape(height, -1)
    data = np.pad(rows.view(np.uint8), ((0, 0), (0, padding)), constant_values=171)
    fields = (height, width, encoding, int(is_bigendian), data.shape[1], data.ravel())
    return create_message("sensor_msgs/Image", create_header(**header), *fields)


def create_compressed_image(values, format_text, prefix=b"", **header):
    """Return a CompressedImage of `values`, which OpenCV encodes as they are, as image_transport does."""
    content = prefix + cv2.imencode(".jpg" if "jpeg" in format_text else ".png", values)[1].tobytes()
    data = np.frombuffer(content, np.uint8)
    return create_message("sensor_msgs/CompressedImage", create_header(**header), format_text, data)


def create_compressed_depth(depth, **header):
    """Return the compressedDepth of uint16 millimeters, or of float meters with the plugin's default quantization."""
    if depth.dtype == np.uint16:
        return create_compressed_image(depth, "16UC1; compressedDepth png", bytes(12), **header)
    scale = 100 * 101
    offset = 1 - scale / 10
    values = np.where(depth < 10, scale / depth + offset, 0).astype(np.uint16)
    prefix = struct.pack("<iff", 0, scale, offset)
    return create_compressed_image(values, "32FC1; compressedDepth png", prefix, **header)


def create_camera_info(width, height, focal_length, *, rectified_focal_length=None, distortion=(0,) * 5, **header):
    """Return a CameraInfo whose principal point is the image's center. A `focal_length` of 0 is uncalibrated."""

    def create_matrix(focal):
        matrix = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        return matrix if focal else np.zeros((3, 3))

    return create_message(
        "sensor_msgs/CameraInfo",
        create_header(**header),
        height,
        width,
        "plumb_bob",
        d=np.array(distortion, float),
        k=create_matrix(focal_length).ravel(),
        r=np.eye(3).ravel(),
        p=np.pad(create_matrix(rectified_focal_length or focal_length), ((0, 0), (0, 1))).ravel(),
        binning_x=0,
        binning_y=0,
        roi=create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False),
    )


def create_transform(parent_frame, child_frame, matrix, time_s=0.0):
    """Return a TFMessage with the 4x4 pose of `child_frame` in `parent_frame`."""
    transform = create_message(
        "geometry_msgs/Transform",
        create_message("geometry_msgs/Vector3", *matrix[:3, 3].tolist()),
        create_message("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat().tolist()),
    )
    header = create_header(time_s, parent_frame)
    stamped = create_message("geometry_msgs/TransformStamped", header, child_frame, transform)
    return create_message("tf2_msgs/TFMessage", [stamped])
