"""Calibration file formats, and the intrinsics and depth scale that they give."""

import json
from dataclasses import astuple

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_file, write_images

from depthfuse import Camera, DepthfuseError
from depthfuse.io.calibration import parse_calibration, read_calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions, read_frame

IMAGE = np.zeros((480, 640, 3), np.uint8)
DEPTH = np.full((480, 640), 4000, np.uint16)
MATRIX = [600, 0, 318.5, 0, 601, 242.5, 0, 0, 1]
REALSENSE = {"width": 640, "height": 480, "fx": 600, "fy": 601, "ppx": 318.5, "ppy": 242.5, "coeffs": [0] * 5}
OPEN3D = {"width": 640, "height": 480, "intrinsic_matrix": [600, 0, 0, 0, 601, 0, 318.5, 242.5, 1]}
ROS = f"""image_width: 640
image_height: 480
camera_name: caméra
camera_matrix:
  rows: 3
  cols: 3
  data: {MATRIX}
"""
NATIVE = {"fx": 600, "fy": 601, "cx": 318.5, "cy": 242.5, "width": 640, "height": 480}
BOP_ENTRY = {"cam_K": MATRIX, "depth_scale": 0.1}
REALSENSE_METADATA = (
    "Frame Info: \nType,Color\nFormat,RGB8\nResolution x,640\nResolution y,480\n\n"
    "Intrinsic:,\nFx,600.0\nFy,601.0\nPPx,318.5\nPPy,242.5\nDistorsion,Inverse Brown Conrady\n"
)
CAMERA_INFO = {"width": 640, "height": 480, "K": [430, 0, 319.5, 0, 430, 239.5, 0, 0, 1]}
DISTORTION = [-0.3, 0.1, 0, 0, 0]
PROJECTION = [380, 0, 322, 0, 0, 390, 238, 0, 0, 0, 1, 0]
ROI = {"x_offset": 320, "y_offset": 240, "width": 320, "height": 240}
CALIBRATION_FILES = {
    "scene_camera.json": {"0": BOP_ENTRY, "1": {**BOP_ENTRY, "cam_t_w2c": [1, 2, 3]}},
    "0_Color_metadata.csv": REALSENSE_METADATA,
    "native.json": NATIVE,
    "half size.json": {"fx": 300, "fy": 300.5, "cx": 159, "cy": 121, "width": 320, "height": 240},
    "realsense.json": REALSENSE,
    "realsense streams.json": {"depth_intrinsics": {**REALSENSE, "fx": 380}, "color_intrinsics": REALSENSE},
    "open3d.json": OPEN3D,
    "open3d view.json": {"class_name": "PinholeCameraParameters", "extrinsic": [0] * 16, "intrinsic": OPEN3D},
    "rows.json": json.dumps(np.reshape(MATRIX, (3, 3)).tolist()),
    "ros.yaml": ROS,
    "topic.txt": f"header:\n  frame_id: camera\nheight: 480\nwidth: 640\nD: []\nK: {MATRIX}\n---\nheader:\n",
    "opencv.yml": "%YAML:1.0\n---\n" + ROS.replace("camera_matrix:", "camera_matrix: !!opencv-matrix"),
    "matrix.txt": "# K: by rows\n600 0 318.5\n0 601 242.5\n0 0 1\n",
    "numpy.txt": "[[6.000e+02, 0., 318.5],\n [0., 601., 242.5],\n [0., 0., 1.]]",
    "4x4.txt": "600 0 318.5 0\n0 601 242.5 0\n0 0 1 0\n0 0 0 1",
}


def read_camera(source):
    """Return the intrinsics that `source` gives for a 640x480 image."""
    return read_frame(IMAGE, options=FrameReadOptions(camera=source)).camera


@pytest.mark.parametrize("has_bom_and_crlf", [False, True])
@pytest.mark.parametrize("name", CALIBRATION_FILES)
def test_each_calibration_format_gives_the_same_camera(name, has_bom_and_crlf):
    path = write_file(name, CALIBRATION_FILES[name])
    if has_bom_and_crlf:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert read_camera(path) == Camera(600, 601, 318.5, 242.5, 640, 480)


@pytest.mark.parametrize(("fov", "fy"), [(90, 320), ("90", 320), ("90deg", 320), ("90x90", 240), ("fov.json", 320)])
def test_first_field_of_view_is_horizontal(fov, fy):
    write_file("fov.json", {"fov": 90})
    assert astuple(read_camera(fov))[:6] == pytest.approx((320, fy, 319.5, 239.5, 640, 480))


def test_ros_projection_matrix_gives_focal_length_and_baseline():
    write_file("right.yaml", ROS + "projection_matrix:\n  data: [590, 0, 320, -70.8, 0, 590, 240, 0, 0, 0, 1, 0]\n")
    calibration = read_calibration("right.yaml")
    assert calibration.color_camera.fx == pytest.approx(590)
    assert calibration.baseline_m == pytest.approx(0.12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fx": 500}', "has no fy"),
        ('{"fx": 0, "fy": 1, "cx": 1, "cy": 1, "width": 8, "height": 6}', "positive"),
        ('{"fx": 0.9, "fy": 1.2, "cx": 0.5, "cy": 0.5, "width": 640, "height": 480}', "normalized"),
        ('{"fx": 500,', "Expecting"),
        ('{"fov": 1.2}', "degrees"),
        ('{"rectified.0.fx": 957}', "stereo pair"),
        ("600,0 0,0 318,5\n0,0 601,0 242,5\n0,0 0,0 1,0", "18 numbers"),
        ("1380 0 960 0 1380 540 0 0 1", "no image size"),
        ({**NATIVE, "fx": 3.6, "fy": 3.6}, "millimeters"),
        ("35 0 319.5 0 35 239.5 0 0 1", "millimeters"),
        ({**NATIVE, "cx": 959.5, "cy": 539.5}, "1920x1080, but its size is 640x480"),
        ({**NATIVE, "cx": 423.5, "cy": 239.5}, "848x480"),
        ({**NATIVE, "width": 1280, "height": 960}, "its size is 1280x960"),
        ({**NATIVE, "baseline_m": float("nan")}, "baseline_m is nan"),
        ({**NATIVE, "aligned": "maybe"}, "aligned must be true or false"),
        ({**NATIVE, "aligned": False}, "no depth camera"),
        ({**NATIVE, "distortion": [0.1, 0.2, 0.3]}, "3 coefficients"),
        ({**NATIVE, "distortion": [0.1] * 4, "distortion_model": "double_sphere"}, "not supported"),
        ({**NATIVE, "RadialDistortion": [0.1, 0.2]}, "one list"),
        ({**CAMERA_INFO, "D": DISTORTION, "P": PROJECTION}, "rectified: true"),
        ({**CAMERA_INFO, "K": [0] * 9}, "uncalibrated"),
        ({**CAMERA_INFO, "roi": {**ROI, "width": 640}}, "not inside the image"),
        ({"0": BOP_ENTRY, "1": {**BOP_ENTRY, "depth_scale": 1}}, "2 different cameras"),
        ("[LEFT_CAM_HD]\nfx=700\nfy=700\n", "ZED.*not supported.*rectified left image"),
        ({"CalibrationInformation": {"Cameras": []}}, "Azure Kinect.*normalized.*not supported"),
    ],
)
def test_invalid_calibration_error_names_the_file_and_the_cause(text, message):
    with pytest.raises(DepthfuseError, match=rf"camera\.json.*{message}"):
        read_camera(write_file("camera.json", text))


@pytest.mark.parametrize(("old", "new", "message"), [("Color", "Depth", "depth stream"), ("318.5", "318,5", "decimal")])
def test_unusable_realsense_metadata_is_rejected(old, new, message):
    with pytest.raises(DepthfuseError, match=message):
        read_camera(write_file("metadata.csv", REALSENSE_METADATA.replace(old, new)))


def test_dict_may_contain_arrays():
    camera = read_camera({"K": np.reshape(MATRIX, (3, 3)), "dist": np.array([DISTORTION]), "P": np.zeros(12)})
    assert camera == Camera(600, 601, 318.5, 242.5, 640, 480, distortion=DISTORTION)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"roi": ROI}, Camera(430, 430, -0.5, -0.5, 320, 240)),
        ({"roi": dict.fromkeys(ROI, 0), "binning_x": 0, "P": [0] * 12}, Camera(430, 430, 319.5, 239.5, 640, 480)),
        ({"binning_x": 2, "binning_y": 1}, Camera(215, 430, 159.5, 239.5, 320, 480)),
        ({"roi": ROI, "binning_x": 2, "binning_y": 2}, Camera(215, 215, -0.5, -0.5, 160, 120)),
        ({"P": PROJECTION, "D": [0] * 5}, Camera(380, 390, 322, 238, 640, 480)),
        ({"P": PROJECTION, "D": DISTORTION, "rectified": True}, Camera(380, 390, 322, 238, 640, 480)),
        ({"P": PROJECTION, "D": DISTORTION, "rectified": False}, Camera(430, 430, 319.5, 239.5, 640, 480, DISTORTION)),
        (
            {"P": [430, 0, 319.5, 0, 0, 430, 239.5, 0, 0, 0, 1, 0], "D": DISTORTION},
            Camera(430, 430, 319.5, 239.5, 640, 480, DISTORTION),
        ),
    ],
)
def test_ros_camera_info_describes_the_published_images(fields, expected):
    assert read_calibration(CAMERA_INFO | fields).color_camera == expected


@pytest.mark.parametrize(
    ("fields", "distortion", "is_fisheye"),
    [
        ({"k1": 0.1, "p2": 0.01, "camera_model": "OPENCV"}, (0.1, 0, 0, 0.01, 0, 0, 0, 0), False),
        ({"k1": 0.1, "k4": 0.01, "camera_model": "OPENCV_FISHEYE"}, (0.1, 0, 0, 0.01), True),
        ({"D": [0] * 4, "distortion_model": "equidistant"}, (), True),
        ({"coeffs": [0.1, 0, 0, 0.01, 0], "model": "distortion.kannala_brandt4"}, (0.1, 0, 0, 0.01), True),
        ({"coeffs": DISTORTION, "model": "D455"}, DISTORTION, False),
    ],
)
def test_lens_model_is_read(fields, distortion, is_fisheye):
    assert read_camera(NATIVE | fields) == Camera(**NATIVE, distortion=distortion, is_fisheye=is_fisheye)


def test_off_center_crop_is_accepted_with_the_cropped_key():
    assert read_camera({**NATIVE, "cx": 639.5, "cy": 479.5, "cropped": True}).cx == 639.5


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (BOP_ENTRY, "0.1mm"),
        ({**BOP_ENTRY, "depth_scale": 1.0}, "mm"),
        ({**REALSENSE, "depth_scale": 0.000250000012}, "0.25mm"),
        ({**REALSENSE, "depth_units": 0.0001}, "0.1mm"),
        ({**OPEN3D, "depth_scale": 5000}, "1/5000m"),
        ({**NATIVE, "depth_unit": "cm"}, "cm"),
        ({**NATIVE, "depth_unit": 0.001}, "0.001"),
        ({**NATIVE, "depth_scale": 1}, None),
        ({**REALSENSE, "depth_units": 100}, None),
        (NATIVE, None),
    ],
)
def test_depth_unit_is_set_only_if_it_is_unambiguous(fields, expected):
    assert parse_calibration(fields, "camera.json").depth_unit == expected


@pytest.mark.parametrize("fields", [NATIVE, {"fov": 69}])
def test_aligned_key_is_read_with_one_camera(fields):
    assert read_calibration({**fields, "aligned": True}).is_aligned is True


def test_each_sequence_uses_the_nearest_calibration_file():
    write_images("data", "{split}/rgb/{index}.png", "{split}/depth/{index}.png", frames=[("a", 0), ("b", 1)])
    write_file("data/camera.json", {"fov": 90})
    write_file("data/b/intrinsics.txt", "70 0 55 0 70 41 0 0 1")
    assert [frame.camera.fx for frame in ValidatedDataset("data").read_frames()] == pytest.approx([56, 70])


def test_ambiguous_depth_scale_is_rejected_without_a_unit():
    path = write_file("camera.json", {**REALSENSE, "depth_scale": 0.1})
    with pytest.raises(DepthfuseError, match=r"camera\.json has a depth scale"):
        read_frame(IMAGE, DEPTH, FrameReadOptions(camera=path))


def test_unusual_depth_scale_is_accepted_with_a_unit():
    path = write_file("camera.json", {**REALSENSE, "depth_scale": 0.00025})
    frame = read_frame(IMAGE, DEPTH, FrameReadOptions(camera=path, depth_format=DepthFormat("0.25mm")))
    assert frame.depth_m[0, 0] == 1


def test_millimeter_depth_scale_with_rounding_error_is_accepted():
    path = write_file("camera.json", {**REALSENSE, "depth_scale": 0.00100000005})
    assert read_frame(IMAGE, DEPTH, FrameReadOptions(camera=path)).depth_m[0, 0] == 4


@pytest.mark.parametrize("unit", [1000, "1000"])
def test_depth_unit_that_may_be_steps_per_meter_is_rejected(unit):
    with pytest.raises(DepthfuseError, match="1000 is ambiguous"):
        read_frame(IMAGE, DEPTH, FrameReadOptions(NATIVE | {"depth_unit": unit}))


def test_calibration_with_only_aligned_suggests_the_field_of_view():
    with pytest.raises(DepthfuseError, match='"fov": 69, "aligned": true'):
        read_calibration({"aligned": True})


@pytest.mark.parametrize("key", ["distCoef", "dist_coef", "distortion_matrix", "kc"])
def test_other_names_for_the_opencv_coefficients_are_read(key):
    camera = read_calibration(NATIVE | {key: [-0.3, 0.1, 0, 0, 0]}).color_camera
    assert camera.distortion[:2] == (-0.3, 0.1)


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"lens_distortion": [-0.3, 0.1, 0, 0, 0]}, "lens_distortion"),
        ({"radial": [-0.3, 0.1], "p1": 0.01}, "radial"),
        ({"distortion": {"radial": [-0.3, 0.1]}}, "radial"),
        ({"distortion": [0] * 5, "dist_coeffs": [-0.3, 0.1, 0, 0, 0]}, "dist_coeffs"),
    ],
)
def test_unread_nonzero_distortion_is_an_error(fields, key):
    with pytest.raises(DepthfuseError, match=f'lens distortion in "{key}"'):
        read_calibration(NATIVE | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"radial": [0, 0]},
        {"radial": [-0.3, 0.1], "rectified": True},
        {"distortion_model": 2, "depth_distortion": [0.1, 0, 0, 0], "max_distance": 5, "has_distortion": 1},
    ],
)
def test_keys_without_distortion_of_the_images_are_ignored(fields):
    assert not read_calibration(NATIVE | fields).color_camera.is_distorted
