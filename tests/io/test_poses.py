"""Reading 4x4 pose files and TUM trajectories."""

from pathlib import Path

import numpy as np
import pytest

from depthfuse import DepthfuseError
from depthfuse.io.poses import read_camera_pose, read_trajectory

# It turns by 90 degrees about z in its first interval, and has a gap after its fourth pose.
TRAJECTORY = """# timestamp tx ty tz qx qy qz qw
10.0 500000 0 0 0 0 0 1
10.1 500001 2 0 0 0 -0.7071068 -0.7071068
10.2 500002 2 0 0 0 0 1
10.3 500003 2 0 0 0 0 1
15.0 500004 2 0 0 0 0 1
"""


def write_file(text):
    path = Path("poses.txt")
    path.write_text(text)
    return path


def test_matrix_keeps_millimeters_in_utm_coordinates():
    pose = read_camera_pose(write_file("1 0 0 512345.678\n0 1 0 5412345.679\n0 0 1 300\n0 0 0 1\n"))
    assert pose.translation_m.tolist() == [512345.678, 5412345.679, 300]


@pytest.mark.parametrize("value", ["-inf", "nan", "-1.#INF"])
def test_lost_pose_is_none(value):
    assert read_camera_pose(write_file(f"{value} " * 16)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 0 inf 0 1 0 0 0 0 1 0 0 0 0 1", "not a finite number"),
        ("1 0 0 0 0 1 0 0 0 0 1 0 5 0 0 1", "last row"),
        ("2 0 0 0 0 2 0 0 0 0 2 0 0 0 0 1", "not orthonormal"),
    ],
)
def test_invalid_matrix_is_an_error(text, message):
    with pytest.raises(DepthfuseError, match=f"poses.txt .*{message}"):
        read_camera_pose(write_file(text))


def test_interpolation_takes_the_shorter_arc():
    pose = read_trajectory(write_file(TRAJECTORY)).interpolate_pose(10.05)
    expected_m = [500000.5 + 0.5**0.5, 1 + 0.5**0.5, 0]
    np.testing.assert_allclose(pose.transform_points([1, 0, 0]), expected_m, rtol=0, atol=1e-6)


@pytest.mark.parametrize("time_s", [9.9, 12, 15.1])
def test_time_outside_or_in_a_gap_has_no_pose(time_s):
    assert read_trajectory(write_file(TRAJECTORY)).interpolate_pose(time_s) is None


@pytest.mark.parametrize(("time_s", "expected_x_m"), [(9.99, 500000), (10.31, 500003), (15.0, 500004)])
def test_time_next_to_a_pose_has_that_pose(time_s, expected_x_m):
    assert read_trajectory(write_file(TRAJECTORY)).interpolate_pose(time_s).translation_m[0] == expected_x_m


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "has no poses"),
        ("1 0 0 0 0 1 0 0 0 0 1 0\n", "line 1 .*12 values, not 8"),
        ("2 0 0 0 0 0 0 1\n1 0 0 0 0 0 0 1\n", "line 2 .*precedes"),
        ("1 0 0 0 0 0 0 2\n", "length 1"),
        ("1 nan 0 0 0 0 0 1\n", "translation"),
        ("1403636579763555584 0 0 0 0 0 0 1\n", "not in seconds"),
        ("# t x y z qw qx qy qz\n1 0 0 0 1 0 0 0\n", "order wxyz"),
    ],
)
def test_invalid_trajectory_is_an_error(text, message):
    with pytest.raises(DepthfuseError, match=message):
        read_trajectory(write_file(text))
