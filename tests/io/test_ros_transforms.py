"""`TransformBuffer` agrees with SciPy's composition and interpolation of rigid transforms."""

import numpy as np
import pytest
from ros_messages import create_transform
from scipy.spatial.transform import RigidTransform, Rotation, Slerp

from depthfuse.io.ros.transforms import TransformBuffer

SECOND_NS = 10**9


def generate_pose(seed):
    rng = np.random.default_rng(seed)
    return RigidTransform.from_components(rng.normal(size=3), Rotation.random(rng=rng))


def create_static_buffer(*frame_pairs):
    """Return a buffer in which the pose of each (parent, child) pair is generated from its index."""
    buffer = TransformBuffer()
    for index, frames in enumerate(frame_pairs):
        buffer.add_message(create_transform(*frames, generate_pose(index).as_matrix()), is_static=True)
    return buffer


def create_moving_buffer(times_s, **options):
    """Return a buffer in which "base" moves along the x axis of "map" at 1 m/s."""
    buffer = TransformBuffer(**options)
    for time_s in times_s:
        pose = RigidTransform.from_translation([time_s, 0, 0])
        buffer.add_message(create_transform("map", "base", pose.as_matrix(), time_s), is_static=False)
    return buffer


@pytest.mark.parametrize(
    ("target_frame", "source_frame", "expected"),
    [
        ("map", "camera", generate_pose(0) * generate_pose(1)),
        ("/camera", "/map", (generate_pose(0) * generate_pose(1)).inv()),
        ("laser", "camera", generate_pose(2).inv() * generate_pose(1)),
        ("base", "base", RigidTransform.identity()),
    ],
)
def test_static_transforms_are_chained_at_any_time(target_frame, source_frame, expected):
    buffer = create_static_buffer(("/map", "base"), ("base", "/camera"), ("base", "laser"))
    matrix = buffer.get_transform(target_frame, source_frame, 1000 * SECOND_NS)
    np.testing.assert_allclose(matrix, expected.as_matrix(), atol=1e-12)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_poses_are_interpolated_in_any_order_of_arrival(order):
    poses = RigidTransform.concatenate([generate_pose(0), generate_pose(1)])
    buffer = TransformBuffer()
    for index in order:
        buffer.add_message(create_transform("map", "base", poses[index].as_matrix(), 5 + index / 10), is_static=False)
    expected = RigidTransform.from_components([0.7, 0.3] @ poses.translation, Slerp([0, 1], poses.rotation)(0.3))
    np.testing.assert_allclose(buffer.get_transform("map", "base", 5_030_000_000), expected.as_matrix(), atol=1e-12)


@pytest.mark.parametrize("stamp_ns", [SECOND_NS - 1, 3 * SECOND_NS, 5 * SECOND_NS + 1], ids=["before", "gap", "after"])
def test_no_pose_is_extrapolated(stamp_ns):
    assert create_moving_buffer([1, 1.1, 1.2, 4.9, 5]).get_transform("map", "base", stamp_ns) is None


@pytest.mark.parametrize("time_s", [1, 2.5, 4])
def test_slow_publisher_has_poses_from_its_first_message_to_its_last(time_s):
    matrix = create_moving_buffer([1, 2, 2, 3, 4]).get_transform("map", "base", round(time_s * SECOND_NS))
    assert matrix[0, 3] == pytest.approx(time_s)


def test_frames_above_the_common_ancestor_need_no_pose():
    buffer = create_moving_buffer([1])
    buffer.add_message(create_transform("base", "camera", np.eye(4)), is_static=True)
    np.testing.assert_array_equal(buffer.get_transform("base", "camera", 9 * SECOND_NS), np.eye(4))


def test_only_the_history_is_kept():
    buffer = create_moving_buffer(range(10), history_s=3)
    known_times_s = [
        time_s for time_s in range(10) if buffer.get_transform("map", "base", time_s * SECOND_NS) is not None
    ]
    assert known_times_s == [6, 7, 8, 9]


def test_stamp_far_in_the_future_does_not_block_later_poses():
    assert create_moving_buffer([1, 10**9, 2, 3]).get_transform("map", "base", 2 * SECOND_NS)[0, 3] == 2


@pytest.mark.parametrize("source_frame", ["marker", "unknown", "a"])
def test_unconnected_frames_have_no_transform(source_frame):
    buffer = create_static_buffer(("map", "base"), ("board", "marker"), ("a", "b"), ("b", "a"))
    assert buffer.get_transform("map", source_frame, 0) is None


@pytest.mark.parametrize(("field", "value"), [("rotation", 5.0), ("rotation", np.nan), ("translation", 1e308)])
def test_invalid_transform_is_ignored(field, value):
    buffer = create_static_buffer(("map", "base"))
    message = create_transform("map", "base", np.eye(4))
    getattr(message.transforms[0].transform, field).x = value
    buffer.add_message(message, is_static=True)
    np.testing.assert_allclose(buffer.get_transform("map", "base", 0), generate_pose(0).as_matrix())


def test_frames_are_listed_without_slashes():
    assert create_static_buffer(("/map", "base"), ("/base", "camera")).list_frames() == ["base", "camera", "map"]
