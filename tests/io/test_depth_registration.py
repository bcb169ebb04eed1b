"""Reprojection of depth from a separate depth camera into the color camera's view."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from depthfuse import DepthfuseError
from depthfuse.io.calibration import read_calibration
from depthfuse.io.depth_registration import needs_registration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions, read_frame

COLOR_CAMERA = {"fx": 900, "fy": 900, "cx": 959.5, "cy": 539.5, "width": 1920, "height": 1080}
DEPTH_CAMERA = {"fx": 500, "fy": 500, "ppx": 319.5, "ppy": 287.5, "width": 640, "height": 576}
COLOR_MATRIX = np.array([[900, 0, 959.5], [0, 900, 539.5], [0, 0, 1]])
DEPTH_MATRIX = np.array([[500, 0, 319.5], [0, 500, 287.5], [0, 0, 1]])
VGA_CAMERA = {"fx": 600, "fy": 601, "ppx": 318.5, "ppy": 242.5, "width": 640, "height": 480, "coeffs": [0] * 5}
IMAGE = np.zeros((1080, 1920, 3), np.uint8)
VGA_IMAGE = np.zeros((480, 640, 3), np.uint8)

ROTATION = cv2.Rodrigues(np.array([0.1, 0.02, 0]))[0]
TRANSLATION = np.array([0.05, 0.0, 0.01])
TRANSFORMS = {
    "rows": {"rotation": ROTATION.tolist(), "translation": TRANSLATION.tolist()},
    "column-major": {"rotation": ROTATION.T.ravel().tolist(), "translation": TRANSLATION.tolist()},
    "4x4": np.vstack([np.column_stack([ROTATION, TRANSLATION]), [0, 0, 0, 1]]).tolist(),
}
POINT = np.array([0.3, -0.25, 1.0])  # in the depth camera's frame


def write_calibration(directory=Path(), **fields):
    path = directory / "cameras.json"
    path.write_text(json.dumps(fields))
    return path


def build_translation(x):
    return {"rotation": np.eye(3).tolist(), "translation": [x, 0, 0]}


def project_point(matrix, rotation, translation, distortion):
    """Return the (x, y) pixel of POINT according to OpenCV."""
    rotation_vector = cv2.Rodrigues(rotation)[0]
    return cv2.projectPoints(POINT[None], rotation_vector, translation, matrix, np.array(distortion, float))[0].ravel()


@pytest.fixture(scope="module", params=[[0] * 5, [0.15, -0.05, 0.002, 0, 0]], ids=["pinhole", "distorted"])
def distortion(request):
    return request.param


@pytest.fixture(scope="module", params=TRANSFORMS)
def depth_m(request, distortion, tmp_path_factory):
    """Return the registered depth of a wall at 4 m with a small square around POINT."""
    x, y = np.rint(project_point(DEPTH_MATRIX, np.eye(3), np.zeros(3), distortion)).astype(int)
    depth_mm = np.full((576, 640), 4000, np.uint16)
    depth_mm[y - 10 : y + 11, x - 10 : x + 11] = 1000
    path = write_calibration(
        tmp_path_factory.mktemp("calibration"),
        color={**COLOR_CAMERA, "distortion": distortion},
        depth={**DEPTH_CAMERA, "coeffs": distortion},
        depth_to_color=TRANSFORMS[request.param],
    )
    return read_frame(IMAGE, depth_mm, FrameReadOptions(camera=path)).depth_m


def test_point_is_registered_where_opencv_projects_it(depth_m, distortion):
    centroid_xy = np.argwhere((depth_m > 0) & (depth_m < 2)).mean(0)[::-1]
    assert centroid_xy == pytest.approx(project_point(COLOR_MATRIX, ROTATION, TRANSLATION, distortion), abs=2)


def test_registered_depth_is_along_the_color_camera_axis(depth_m):
    median_m = np.median(depth_m[(depth_m > 0) & (depth_m < 2)])
    assert median_m == pytest.approx((ROTATION @ POINT + TRANSLATION)[2], abs=0.003)


def test_registered_depth_has_no_gaps(depth_m):
    assert (depth_m[300:800, 600:1100] > 0).mean() > 0.99


def test_pixels_outside_the_depth_camera_view_are_invalid(depth_m):
    assert not depth_m[:, :200].any()


def test_two_cameras_of_one_size_require_the_aligned_key():
    path = write_calibration(color=VGA_CAMERA, depth=VGA_CAMERA, depth_to_color=build_translation(0.1))
    with pytest.raises(DepthfuseError, match='"aligned"'):
        read_frame(VGA_IMAGE, np.ones((480, 640), np.float32), FrameReadOptions(camera=path))


@pytest.mark.parametrize(("is_aligned", "invalid_count"), [(True, 0), (False, 60)])
def test_aligned_key_decides_whether_depth_is_registered(is_aligned, invalid_count):
    transform = build_translation(0.1)  # a shift of 600 * 0.1 / 1 pixels
    path = write_calibration(color=VGA_CAMERA, depth=VGA_CAMERA, depth_to_color=transform, aligned=is_aligned)
    frame = read_frame(VGA_IMAGE, np.ones((480, 640), np.float32), FrameReadOptions(camera=path))
    assert (frame.depth_m[240] == 0).sum() == pytest.approx(invalid_count, abs=1)


@pytest.mark.parametrize(
    "fields",
    [{"extrinsics": {"depth_to_color": build_translation(0.1)}}, {"color_to_depth": build_translation(-0.1)}],
)
def test_nested_or_inverse_transform_is_applied(fields):
    path = write_calibration(color=VGA_CAMERA, depth=VGA_CAMERA, aligned=False, **fields)
    frame = read_frame(VGA_IMAGE, np.ones((480, 640), np.float32), FrameReadOptions(camera=path))
    assert (frame.depth_m[240] > 0).argmax() == pytest.approx(60, abs=1)


@pytest.mark.parametrize("alignment", [{}, {"aligned": False}])
@pytest.mark.parametrize("fields", [{}, {"extrinsics": build_translation(0.1)}])
def test_second_camera_without_a_directed_transform_is_rejected(fields, alignment):
    path = write_calibration(color=COLOR_CAMERA, depth=DEPTH_CAMERA, **fields, **alignment)
    with pytest.raises(DepthfuseError, match='no "depth_to_color" transform'):
        needs_registration((576, 640), IMAGE.shape, read_calibration(path))


def test_unaligned_depth_of_another_aspect_ratio_is_rejected():
    path = write_calibration(color=COLOR_CAMERA, depth=DEPTH_CAMERA, depth_to_color=build_translation(0), aligned=False)
    with pytest.raises(DepthfuseError, match="depth map is 1920x1080"):
        needs_registration((1080, 1920), IMAGE.shape, read_calibration(path))


def test_translation_in_millimeters_is_rejected():
    path = write_calibration(color=VGA_CAMERA, depth=VGA_CAMERA, depth_to_color=build_translation(15))
    with pytest.raises(DepthfuseError, match="in meters"):
        read_calibration(path)


def test_disparity_is_in_pixels_of_the_depth_camera():
    transform = build_translation(0)
    path = write_calibration(color=COLOR_CAMERA, depth=DEPTH_CAMERA, depth_to_color=transform, baseline_m=0.1)
    disparity = np.full((576, 640), 500 * 0.1 / 2, np.float32)
    frame = read_frame(IMAGE, disparity, FrameReadOptions(camera=path, depth_format=DepthFormat("disparity")))
    assert frame.depth_m[540, 960] == pytest.approx(2)
