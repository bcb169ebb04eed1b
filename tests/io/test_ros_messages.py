"""Images and CameraInfo messages decode to the values that they were built from."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from ros_messages import create_camera_info, create_compressed_depth, create_compressed_image, create_image
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import depthfuse
from depthfuse import Camera, DepthfuseError
from depthfuse.io.images import encode_image
from depthfuse.io.ros.messages import (
    classify_image,
    decode_color_image,
    decode_depth_image,
    get_stamp_ns,
    parse_camera_info,
)

RGB = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
BGR = RGB[..., ::-1]
GRAY_RGB = RGB[..., [0, 0, 0]]
ORANGE = np.full((12, 16, 3), (200, 100, 50), np.uint8)
ORANGE_Y, ORANGE_U, ORANGE_V = 123, 91, 175  # BT.601 with limited range
DEPTH_MM = np.random.default_rng(0).integers(500, 5000, (12, 16), np.uint16)
DEPTH_M = DEPTH_MM / np.float32(1000)
DISTORTION = (0.2, -0.1, 0.0, 0.0, 0.01)

LAYOUTS = pytest.mark.parametrize(
    "layout", [{}, {"padding": 3}, {"is_bigendian": True}, {"padding": 8, "is_bigendian": True}], ids=str
)


def add_alpha(values):
    return np.dstack([values, values[..., 1]])


def create_mosaic(pattern):
    """Return ORANGE behind a Bayer filter, whose `pattern` lists the top-left 2x2 pixels by row."""
    return np.tile(ORANGE[0, 0, ["rgb".index(letter) for letter in pattern]].reshape(2, 2), (6, 8))


def test_stamp_keeps_every_nanosecond():
    message = create_image(RGB, "rgb8")
    message.header.stamp = SimpleNamespace(sec=1_800_000_000, nanosec=123_456_789)
    assert get_stamp_ns(message) == 1_800_000_000_123_456_789


@LAYOUTS
@pytest.mark.parametrize(
    ("encoding", "values", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", BGR, RGB),
        ("8UC3", BGR, RGB),
        ("rgba8", add_alpha(RGB), RGB),
        ("bgra8", add_alpha(BGR), RGB),
        ("mono8", RGB[..., 0], GRAY_RGB),
        ("rgb16", RGB * np.uint16(257), RGB),
        ("bgra16", add_alpha(BGR) * np.uint16(257), RGB),
        ("bgr16", np.rint(BGR * (4095 / 255)).astype(np.uint16), RGB),
        ("mono16", RGB[..., 0] * np.uint16(257), GRAY_RGB),
        *[(f"bayer_{pattern}8", create_mosaic(pattern), ORANGE) for pattern in ("rggb", "bggr", "gbrg", "grbg")],
        ("bayer_grbg16", create_mosaic("grbg") * np.uint16(257), ORANGE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_color_encoding_gives_rgb(encoding, values, expected, layout):
    np.testing.assert_array_equal(decode_color_image(create_image(values, encoding, **layout), "color"), expected)


@pytest.mark.parametrize(
    ("encoding", "pixel_pair"),
    [
        *[(name, [[ORANGE_U, ORANGE_Y], [ORANGE_V, ORANGE_Y]]) for name in ("yuv422", "uyvy")],
        *[(name, [[ORANGE_Y, ORANGE_U], [ORANGE_Y, ORANGE_V]]) for name in ("yuv422_yuy2", "yuyv")],
    ],
)
def test_packed_yuv_gives_rgb(encoding, pixel_pair):
    message = create_image(np.tile(np.uint8(pixel_pair), (12, 8, 1)), encoding, padding=4)
    np.testing.assert_allclose(decode_color_image(message, "color"), ORANGE.astype(int), atol=1)


@pytest.mark.parametrize(("encoding", "chroma"), [("nv12", [ORANGE_U, ORANGE_V]), ("nv21", [ORANGE_V, ORANGE_U])])
def test_semi_planar_yuv_gives_rgb(encoding, chroma):
    planes = np.vstack([np.full((12, 16), ORANGE_Y), np.tile(chroma, (6, 8))]).astype(np.uint8)
    message = replace(create_image(planes, encoding, padding=4), height=12)
    np.testing.assert_allclose(decode_color_image(message, "color"), ORANGE.astype(int), atol=1)


@LAYOUTS
@pytest.mark.parametrize(
    ("encoding", "values", "unit"),
    [("16UC1", DEPTH_MM, "mm"), ("mono16", DEPTH_MM, "mm"), ("32FC1", np.float32([[1.5, np.nan, np.inf]] * 2), "m")],
)
def test_depth_keeps_its_values(encoding, values, unit, layout):
    np.testing.assert_equal(decode_depth_image(create_image(values, encoding, **layout), "depth"), (values, unit))


@pytest.mark.parametrize("container", [bytes, lambda data: array("B", data)], ids=["rospy", "rclpy"])
@pytest.mark.parametrize("message", [create_image(RGB, "rgb8"), create_compressed_image(BGR, "png")])
def test_data_may_be_any_buffer(message, container):
    message = replace(message, data=container(message.data.tobytes()))
    np.testing.assert_array_equal(decode_color_image(message, "color"), RGB)


def test_rgb_without_padding_is_not_copied():
    message = create_image(RGB, "rgb8")
    assert np.shares_memory(decode_color_image(message, "color"), message.data)


@pytest.mark.parametrize("step", [0, 16])
def test_a_wrong_step_is_ignored_if_the_rows_have_no_padding(step):
    np.testing.assert_array_equal(decode_color_image(replace(create_image(RGB, "rgb8"), step=step), "color"), RGB)


@pytest.mark.parametrize(
    ("format_text", "values", "expected"),
    [
        ("png", BGR, RGB),
        ("rgb8; png compressed bgr8", BGR, RGB),
        ("bgr8; png compressed rgb8", RGB, RGB),
        ("bgra8; png compressed bgra8", add_alpha(BGR), RGB),
        ("rgb16; png compressed bgr16", BGR * np.uint16(257), RGB),
        ("mono8; png compressed ", RGB[..., 0], GRAY_RGB),
        ("bayer_gbrg8; png compressed ", create_mosaic("gbrg"), ORANGE),
        ("jpeg", ORANGE[..., ::-1], ORANGE),
        ("rgb8; jpeg compressed bgr8", ORANGE[..., ::-1], ORANGE),
    ],
)
def test_compressed_color_gives_rgb(format_text, values, expected):
    rgb = decode_color_image(create_compressed_image(values, format_text), "color")
    np.testing.assert_allclose(rgb, expected.astype(int), atol=1 if "jpeg" in format_text else 0)


@pytest.mark.parametrize(
    "message",
    [
        create_compressed_depth(DEPTH_MM),
        create_compressed_image(DEPTH_MM, "16UC1; compressedDepth", bytes(12)),
        create_compressed_image(DEPTH_MM, "16UC1; png compressed "),
        create_compressed_image(DEPTH_MM, "png"),
    ],
    ids=lambda message: message.format,
)
def test_compressed_integer_depth_is_lossless(message):
    np.testing.assert_equal(decode_depth_image(message, "depth"), (DEPTH_MM, "mm"))


def test_depth_png_with_a_transparent_value_has_one_channel():
    data = np.frombuffer(encode_image(DEPTH_MM, "PNG", transparency=0), np.uint8)
    message = replace(create_compressed_image(DEPTH_MM, "png"), data=data)
    np.testing.assert_equal(decode_depth_image(message, "depth"), (DEPTH_MM, "mm"))


def test_quantized_inverse_depth_gives_meters():
    depth_m, _ = decode_depth_image(create_compressed_depth(np.float32([[0.5, 2, 5, np.nan, 12]])), "depth")
    np.testing.assert_allclose(depth_m, [[0.5, 2, 5, 0, 0]], rtol=5e-4)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (create_image(RGB, "bgr8"), "color"),
        (create_image(RGB[..., 0], "bayer_rggb8"), "color"),
        (create_image(RGB[..., 0], "mono8"), "grayscale"),
        (create_image(DEPTH_M, "32FC1"), "depth"),
        (create_compressed_image(RGB, "jpeg"), "color"),
        (create_compressed_image(RGB[..., 0], "mono8; jpeg compressed "), "grayscale"),
        (create_compressed_image(DEPTH_MM, "png"), "depth"),
        (create_compressed_depth(DEPTH_M), "depth"),
    ],
)
def test_image_is_classified(message, expected):
    assert classify_image(message) == expected


def truncate_data(message):
    return replace(message, data=message.data[:-30])


@pytest.mark.parametrize(
    ("decode", "message", "problem"),
    [
        (decode_color_image, truncate_data(create_image(RGB, "rgb8")), "has 546 bytes"),
        (decode_color_image, truncate_data(create_compressed_image(RGB, "jpeg")), "truncated"),
        (decode_color_image, truncate_data(create_compressed_image(RGB, "png")), "truncated"),
        (decode_color_image, replace(create_image(RGB, "rgb8"), width=2**31), "over the limit"),
        (decode_color_image, replace(create_image(RGB, "rgb8"), height=0), "no pixels"),
        (decode_color_image, create_image(RGB, "nv24"), "'nv24', which is not supported"),
        (decode_color_image, create_image(RGB[:, :3, :2], "yuyv"), "odd width"),
        (decode_color_image, create_image(DEPTH_MM, "16UC1"), "depth encoding 16UC1"),
        (decode_color_image, create_compressed_image(RGB, "h264", b"\0\0\1"), "neither JPEG nor PNG"),
        (decode_depth_image, create_image(RGB, "rgb8"), "no distances"),
        (decode_depth_image, truncate_data(create_compressed_depth(DEPTH_MM)), "truncated"),
        (decode_depth_image, create_compressed_image(DEPTH_MM, "16UC1; compressedDepth rvl"), "rvl.*format png"),
        (decode_depth_image, create_compressed_image(RGB[..., 0], "16UC1; jpeg compressed "), "not supported"),
        (decode_depth_image, create_compressed_image(RGB[..., 0], "16UC1; png compressed "), "not a 16-bit"),
        (decode_depth_image, create_compressed_image(DEPTH_MM, "32FC1; png compressed "), "not supported"),
    ],
)
def test_invalid_image_names_its_topic_and_the_problem(decode, message, problem):
    with pytest.raises(DepthfuseError, match=f"^/topic .*{problem}"):
        decode(message, "/topic")


def test_compressed_recording_decodes_to_the_pixels_of_its_raw_original(real_data):
    def decode_images(name):
        path = real_data / "formats/realsense_bag" / name
        with AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as reader:
            connections = [connection for connection in reader.connections if connection.msgtype.endswith("Image")]
            messages = [reader.deserialize(data, source.msgtype) for source, _, data in reader.messages(connections)]
        decoders = {"color": decode_color_image, "depth": decode_depth_image}
        return [decoders[classify_image(message)](message, name) for message in messages]

    np.testing.assert_equal(decode_images("recording.db3"), decode_images("recording.bag"))


@pytest.mark.parametrize(
    ("is_rectified", "expected"),
    [(True, Camera(450, 450, 319.5, 239.5, 640, 480)), (False, Camera(500, 500, 319.5, 239.5, 640, 480, DISTORTION))],
)
@pytest.mark.parametrize("spell_matrix", [str.lower, str.upper], ids=["ros2", "ros1"])
def test_rectified_images_use_p_and_raw_images_use_k(is_rectified, expected, spell_matrix):
    fields = vars(create_camera_info(640, 480, 500, rectified_focal_length=450, distortion=DISTORTION))
    message = SimpleNamespace(**{spell_matrix(key) if len(key) == 1 else key: value for key, value in fields.items()})
    assert parse_camera_info(message, is_rectified, "info") == expected


def test_camera_info_of_rclpy_has_its_distortion_in_an_array():
    message = replace(create_camera_info(640, 480, 500), d=array("d", DISTORTION))
    assert parse_camera_info(message, False, "info").distortion == DISTORTION


def test_ambiguous_camera_info_asks_whether_the_images_are_rectified():
    message = create_camera_info(640, 480, 500, rectified_focal_length=450, distortion=DISTORTION)
    with pytest.raises(DepthfuseError, match="Give `rectified`"):
        parse_camera_info(message, None, "info")


def test_projection_matrix_with_a_tiny_focal_length_is_rejected():
    with pytest.raises(DepthfuseError, match="at least 1 pixel"):
        parse_camera_info(create_camera_info(640, 480, 500, rectified_focal_length=1e-320), True, "info")


def test_uncalibrated_camera_is_none():
    assert parse_camera_info(create_camera_info(640, 480, 0), False, "info") is None


def test_roi_and_binning_give_the_camera_of_the_published_image():
    message = replace(create_camera_info(640, 480, 500), binning_x=2, binning_y=2)
    message.roi = replace(message.roi, x_offset=100, y_offset=40, width=400, height=300)
    assert parse_camera_info(message, False, "info") == Camera(250, 250, 109.5, 99.5, 200, 150)


def test_raw_camera_unprojects_the_points_that_opencv_projects():
    message = create_camera_info(640, 480, 500, distortion=DISTORTION)
    points = np.array([[0.5, -0.4, 1.2], [-1.0, 0.3, 2.0]])
    pixels = cv2.projectPoints(points, np.zeros(3), np.zeros(3), message.k.reshape(3, 3), message.d)[0].reshape(-1, 2)
    camera = parse_camera_info(message, False, "info")
    np.testing.assert_allclose(camera.unproject(pixels[:, 1], pixels[:, 0], points[:, 2]), points, atol=1e-5)


def test_messages_become_the_arguments_of_predict():
    arguments = depthfuse.decode_ros_messages(
        create_image(BGR, "bgr8"), create_image(DEPTH_M, "32FC1", frame_id="/camera"), create_camera_info(16, 12, 14)
    )
    expected = {"rgb": RGB, "depth": DEPTH_M, "depth_unit": "m", "camera": Camera(14, 14, 7.5, 5.5, 16, 12)}
    np.testing.assert_equal(arguments, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("depth", create_image(DEPTH_MM, "16UC1", frame_id="depth_camera")),
        ("camera_info", create_camera_info(16, 12, 14, frame_id="depth_camera")),
    ],
)
def test_message_of_another_camera_is_rejected(name, message):
    with pytest.raises(DepthfuseError, match=f"`{name}` has the frame_id 'depth_camera'"):
        depthfuse.decode_ros_messages(create_image(RGB, "rgb8"), **{name: message})
