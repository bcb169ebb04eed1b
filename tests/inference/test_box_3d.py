"""Oriented 3D boxes of ray-cast cuboids with a known pose and size."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import depthfuse
from depthfuse import Camera, Prediction
from depthfuse.inference.object_measurement import create_objects
from depthfuse.structures import Bitmap, Category, Detections, Frame

CAMERA = Camera(260, 260, 159.5, 119.5, 320, 240)
DISTORTED_CAMERA = replace(CAMERA, distortion=(-0.3, 0.1, 0, 0, 0))
EXTENT_M = np.array([0.5, 0.3, 0.4])
CENTER_M = np.array([1.4, -0.4, 0.2])  # in the robot frame, whose plane z = 0 is the floor


def create_pose(height_m=1.0, pitch_degrees=30):
    """Return the 4x4 pose in the robot frame of a camera that looks along x, pitched down and rolled by 5 degrees."""
    pose = np.eye(4)
    pitch_and_roll = Rotation.from_euler("YX", [pitch_degrees, 5], degrees=True).as_matrix()
    pose[:3, :3] = pitch_and_roll @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
    pose[2, 3] = height_m
    return pose


POSE = create_pose()


@cache
def compute_rays(camera):
    """Return the (H, W, 3) viewing rays with z = 1."""
    pixels = np.mgrid[:240, :320][::-1].reshape(2, -1).T.astype(np.float32)
    matrix = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    rays = cv2.undistortPoints(pixels[:, None], matrix, np.array(camera.distortion or [0.0] * 4))
    return np.dstack([rays.reshape(240, 320, 2), np.ones((240, 320))])


def render_cuboid(rotation, camera=CAMERA, pose=POSE):
    """Return the depth, with 1 mm of noise, of a cuboid and the floor, and the cuboid's pixels."""
    rays = compute_rays(camera) @ pose[:3, :3].T
    floor_m = np.where(rays[..., 2] < -0.1, -pose[2, 3] / rays[..., 2], 0)
    origin_m = (pose[:3, 3] - CENTER_M) @ rotation
    first_m, second_m = ((sign * EXTENT_M / 2 - origin_m) / (rays @ rotation) for sign in (-1, 1))
    entry_m = np.minimum(first_m, second_m).max(axis=2)
    pixels = entry_m < np.maximum(first_m, second_m).min(axis=2)
    depth_m = np.where(pixels, entry_m, floor_m)
    depth_m += (depth_m > 0) * np.random.default_rng(0).normal(0, 0.001, depth_m.shape)
    return depth_m.astype(np.float32), pixels


def create_yaw(degrees):
    return Rotation.from_euler("z", degrees, degrees=True).as_matrix()


def measure_cuboid(depth_m, pixels, **options):
    return depthfuse.measure_objects([pixels], depth_m, **{"camera": CAMERA} | options)[0]


def measure_with_floor(depth_m, pixels, is_floor, floor_name="floor", camera=CAMERA):
    """Return the 3D box of `pixels`, for a semantic mask that has the class `floor_name` in `is_floor`."""
    prediction = Prediction(is_floor.astype(np.int32), ["other", floor_name], None, ["box"], depth_m, "measured")
    masks = (Bitmap(pixels).trim_margins(),)
    detections = Detections(np.float32([[0, 0, 1, 1]]), np.int64([0]), np.float32([1]), masks)
    frame = Frame(np.empty((240, 320, 3), np.uint8), depth_m, camera)
    return create_objects(detections, [Category(1, "box")], prediction, frame, None)[0].box_3d


def compute_axis_errors_degrees(rotation, expected_rotation):
    """Return the angle between each expected axis and the nearest axis of `rotation`, regardless of their signs."""
    return np.degrees(np.arccos(np.abs(expected_rotation.T @ rotation).max(axis=1).clip(max=1)))


@pytest.mark.parametrize("camera", [CAMERA, DISTORTED_CAMERA], ids=["pinhole", "distorted"])
@pytest.mark.parametrize("yaw_degrees", [0, 25, 70, 130])
def test_robot_box_has_the_pose_and_the_size_of_the_cuboid(camera, yaw_degrees):
    rotation = create_yaw(yaw_degrees)
    box = measure_cuboid(*render_cuboid(rotation, camera), camera=camera, to_robot=POSE).robot_box_3d
    assert box.is_upright
    # One pixel covers 2 cm at the far edge of the top face.
    assert box.center_m == pytest.approx(tuple(CENTER_M), abs=0.025)
    assert box.extent_m == pytest.approx(tuple(EXTENT_M), abs=0.05)
    assert compute_axis_errors_degrees(box.rotation, rotation).max() < 2
    assert np.array(box.rotation)[:, 2] == pytest.approx([0, 0, 1])


@pytest.mark.parametrize("yaw_degrees", [10, 30, 45, 115])
def test_two_side_faces_give_the_yaw(yaw_degrees):
    pose = create_pose(height_m=0.3, pitch_degrees=0)  # below the top face
    rotation = create_yaw(yaw_degrees)
    box = measure_cuboid(*render_cuboid(rotation, pose=pose), to_robot=pose).robot_box_3d
    assert compute_axis_errors_degrees(box.rotation, rotation).max() < 2


@pytest.mark.parametrize("angles_degrees", [(20, 0, 0), (35, 15, 10), (120, -10, 15), (30, 95, -10), (200, 10, 80)])
def test_points_alone_give_the_orientation(angles_degrees):
    rotation = Rotation.from_euler("ZYX", angles_degrees, degrees=True).as_matrix()
    box = measure_cuboid(*render_cuboid(rotation)).box_3d
    assert not box.is_upright
    assert compute_axis_errors_degrees(POSE[:3, :3] @ box.rotation, rotation).max() < 3
    assert sorted(box.extent_m) == pytest.approx(sorted(EXTENT_M), abs=0.04)


@pytest.mark.parametrize("to_robot", [None, POSE], ids=["free", "upright"])
@pytest.mark.parametrize("yaw_degrees", [20, 110, 160])
def test_axes_follow_the_documented_convention(to_robot, yaw_degrees):
    box = measure_cuboid(*render_cuboid(create_yaw(yaw_degrees)), to_robot=to_robot).box_3d
    rotation = np.array(box.rotation)
    assert rotation @ rotation.T == pytest.approx(np.eye(3))
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert rotation[0, 0] > 0
    assert box.extent_m[0] >= box.extent_m[1]


def test_background_at_the_outline_does_not_enlarge_the_box():
    depth_m, pixels = render_cuboid(create_yaw(25))
    dilated_pixels = cv2.dilate(pixels.view(np.uint8), np.ones((5, 5), np.uint8))
    depth_m[~pixels] = 3
    assert measure_cuboid(depth_m, dilated_pixels, to_robot=POSE).box_3d.extent_m == pytest.approx(
        tuple(EXTENT_M), abs=0.03
    )


def test_flying_pixels_do_not_enlarge_the_box():
    depth_m, pixels = render_cuboid(create_yaw(25))
    depth_m[pixels & (np.random.default_rng(0).random(pixels.shape) < 0.03)] -= 0.12
    assert measure_cuboid(depth_m, pixels, to_robot=POSE).box_3d.extent_m == pytest.approx(tuple(EXTENT_M), abs=0.03)


@pytest.mark.parametrize("camera", [CAMERA, DISTORTED_CAMERA], ids=["pinhole", "distorted"])
@pytest.mark.parametrize("floor_name", ["floor", "Road"])
def test_floor_gives_the_vertical(floor_name, camera):
    depth_m, pixels = render_cuboid(create_yaw(25), camera)
    is_floor = ~pixels
    is_floor[:, :200] = True  # a part of the cuboid is misclassified
    box = measure_with_floor(depth_m, pixels, is_floor, floor_name, camera)
    assert box.is_upright
    assert np.array(box.rotation)[:, 2] == pytest.approx(POSE[2, :3], abs=0.01)


def test_plane_of_another_class_is_not_the_floor():
    depth_m, pixels = render_cuboid(create_yaw(25))
    assert not measure_with_floor(depth_m, pixels, ~pixels, "wall").is_upright


def test_floor_that_is_not_planar_gives_no_vertical():
    depth_m, pixels = render_cuboid(create_yaw(25))
    depth_m[:, :160] *= 0.7
    assert not measure_with_floor(depth_m, pixels, ~pixels).is_upright


def test_narrow_floor_gives_no_vertical():
    depth_m, pixels = render_cuboid(create_yaw(25))
    is_floor = np.zeros_like(pixels)
    is_floor[228:238] = True
    assert not measure_with_floor(depth_m, pixels, is_floor).is_upright
