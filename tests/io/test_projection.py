"""The projection of points, compared with OpenCV's."""

import cv2
import numpy as np
import pytest

from depthfuse import Camera
from depthfuse.io.projection import project_points

MATRIX = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]])
POINTS_M = np.random.default_rng(0).uniform((-1, -1, 2), (1, 1, 4), (20, 3))


def create_camera(distortion=(), is_fisheye=False):
    return Camera(500, 510, 320, 240, 640, 480, distortion, is_fisheye)


@pytest.mark.parametrize("is_fisheye", [False, True])
@pytest.mark.parametrize("distortion", [(0, 0, 0, 0), (-0.2, 0.05, 0.001, 0.002)])
def test_pixels_match_opencv(distortion, is_fisheye):
    project = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    expected, _ = project(POINTS_M[None], np.zeros(3), np.zeros(3), MATRIX, np.array(distortion, float))
    pixels_xy, _ = project_points(POINTS_M.T, create_camera(distortion, is_fisheye))
    np.testing.assert_allclose(pixels_xy.T, expected.reshape(-1, 2))


def test_point_behind_the_camera_has_no_pixel():
    assert np.isnan(project_points(np.array([[0.0], [0], [-1]]), create_camera())[0]).all()


def test_point_beyond_the_turning_point_of_the_polynomial_has_no_pixel():
    # r * (1 - r^2 / 3) has its maximum at r = 1, and is back at the image center at r = 1.73.
    points_m = np.array([[0.95, 1.05, 1.73], [0, 0, 0], [1, 1, 1]])
    pixels_xy, _ = project_points(points_m, create_camera((-1 / 3, 0, 0, 0)))
    assert np.isnan(pixels_xy[0]).tolist() == [False, True, True]
