"""Unprojection with lens distortion, against OpenCV's projection."""

from itertools import product

import cv2
import numpy as np
import pytest

from depthfuse import Camera, DepthfuseError
from depthfuse.io.orientation import orient_camera

INTRINSICS = {"fx": 525, "fy": 500, "cx": 310, "cy": 250, "width": 640, "height": 480}
MATRIX = np.array([[525, 0, 310], [0, 500, 250], [0, 0, 1]], float)
POINTS_M = np.array([[x, y, 3.0] for x in (-1.9, 0, 0.7, 2) for y in (-1.4, 0.3, 1.3)])
CAMERAS = {
    "barrel": Camera(**INTRINSICS, distortion=(-0.35, 0.14, 0.004, -0.007, 0)),
    "thin prism": Camera(
        **INTRINSICS, distortion=(0.5, -0.2, 0.003, 0.001, 0.1, 0.6, -0.1, 0.05, 0.01, -0.002, -0.02, 0.004)
    ),
    "fisheye": Camera(**INTRINSICS, distortion=(0.05, -0.02, 0.01, 0.003), is_fisheye=True),
}

with_each_lens = pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)


def project_points(camera):
    """Return the rows and the columns of POINTS_M according to OpenCV."""
    project = cv2.fisheye.projectPoints if camera.is_fisheye else cv2.projectPoints
    pixels_xy = project(POINTS_M[:, None], np.zeros(3), np.zeros(3), MATRIX, np.array(camera.distortion))[0]
    return pixels_xy[:, 0, 1], pixels_xy[:, 0, 0]


@with_each_lens
def test_unprojection_inverts_the_projection(camera):
    assert camera.unproject(*project_points(camera), POINTS_M[:, 2]) == pytest.approx(POINTS_M, abs=1e-4)


@with_each_lens
def test_distortion_survives_scaling(camera):
    rows, columns = project_points(camera)
    points_m = camera.scale_to(1280, 960).unproject(2 * rows + 0.5, 2 * columns + 0.5, POINTS_M[:, 2])
    assert points_m == pytest.approx(POINTS_M, abs=1e-4)


@with_each_lens
@pytest.mark.parametrize(("is_transposed", "is_flipped_x", "is_flipped_y"), list(product([False, True], repeat=3)))
def test_distortion_survives_orientation(camera, is_transposed, is_flipped_x, is_flipped_y):
    rows, columns = project_points(camera)
    height, width = 480, 640
    expected_m = POINTS_M
    if is_transposed:
        rows, columns = columns, rows
        height, width = width, height
        expected_m = expected_m[:, [1, 0, 2]]
    if is_flipped_x:
        columns = width - 1 - columns
        expected_m = expected_m * (-1, 1, 1)
    if is_flipped_y:
        rows = height - 1 - rows
        expected_m = expected_m * (1, -1, 1)
    oriented_camera = orient_camera(camera, is_transposed, is_flipped_x, is_flipped_y)
    assert oriented_camera.unproject(rows, columns, POINTS_M[:, 2]) == pytest.approx(expected_m, abs=1e-4)


@pytest.mark.parametrize("lens", [{"distortion": (-0.5, 0, 0, 0)}, {"is_fisheye": True}])
def test_pixel_without_a_viewing_ray_has_no_position(lens):
    camera = Camera(180, 180, 319.5, 239.5, 640, 480, **lens)
    assert np.isnan(camera.unproject(np.zeros(1), np.zeros(1), np.ones(1))[0, :2]).all()


def test_scaling_to_an_empty_size_is_rejected():
    with pytest.raises(DepthfuseError, match="at least 1"):
        Camera(**INTRINSICS).scale_to(0, 480)


def test_arrays_of_different_shapes_are_rejected():
    with pytest.raises(DepthfuseError, match=r"\(2,\), \(3,\) and \(3,\)"):
        Camera(**INTRINSICS).unproject(np.zeros(2), np.zeros(3), np.ones(3))
