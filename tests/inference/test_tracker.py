"""`Tracker`, on rectangles whose positions are known."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from depthfuse import Camera, DepthfuseError, DetectedObject, Prediction, Tracker

CAMERA = Camera(fx=130, fy=130, cx=79.5, cy=59.5, width=160, height=120)
UTM_ORIGIN_M = np.array([512_345.678, 5_412_345.678, 300.0])
UNKNOWN_POSE = np.full((4, 4), np.nan)
TIMES_S = np.arange(30) / 10
FIXED_POSES = [np.eye(4)] * 30
NO_METERS = {"distance_m": None, "position_m": None, "depth_range_m": None}


def create_pose(x_m=0.0, yaw_degrees=0.0, origin_m=0.0):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("y", yaw_degrees, degrees=True).as_matrix()
    pose[:3, 3] = np.array([x_m, 0, 0]) + origin_m
    return pose


def observe_rectangles(*centers_m, pose=None, size_m=(0.5, 0.5), background_m=9.0, **fields):
    """Return the prediction for rectangles that face the camera, measured by their parts within the image."""
    pose = np.eye(4) if pose is None else pose
    depth_m = np.full((120, 160), background_m, np.float32)
    objects = []
    for center_m in centers_m:
        x_m, y_m, z_m = (np.array(center_m) - pose[:3, 3]) @ pose[:3, :3]
        corners = (np.array([x_m, y_m]) + np.outer((-0.5, 0.5), size_m)) * 130 / z_m + (80, 60)
        x1, y1, x2, y2 = corners.clip(0, (160, 120)).ravel().tolist()
        if x2 - x1 < 1:
            continue
        depth_m[round(y1) : round(y2), round(x1) : round(x2)] = z_m
        position_m = (((x1 + x2) / 2 - 80) * z_m / 130, ((y1 + y2) / 2 - 60) * z_m / 130, z_m)
        meters = {"distance_m": z_m, "position_m": position_m, "depth_range_m": (z_m - 0.01, z_m + 0.01)}
        item = DetectedObject("box", 0, 0.9, (x1, y1, x2, y2), depth_source="measured", **meters)
        objects.append(replace(item, **fields))
    return Prediction(None, None, objects, ["box"], depth_m, fields.get("depth_source", "measured"), camera=CAMERA)


def track_objects(predictions, times_s=TIMES_S, poses=None):
    """Return the tracked objects of all frames in one list."""
    tracker = Tracker()
    frames = zip(predictions, times_s, poses or [None] * len(times_s), strict=True)
    return [item for frame in frames for item in tracker.update(*frame).objects]


def get_ids(objects):
    return [item.track_id for item in objects]


def observe_motion(time_s, **fields):
    return observe_rectangles((-1 + 0.6 * time_s, 0, 3), **fields)


def test_velocity_uses_uneven_time_steps():
    times_s = 1.7e9 + np.cumsum(np.random.default_rng(0).uniform(0.01, 0.2, 25))
    objects = track_objects([observe_motion(time_s - 1.7e9) for time_s in times_s], times_s)
    assert objects[-1].velocity_mps == pytest.approx((0.6, 0, 0), abs=0.01)


def test_first_detection_has_no_velocity():
    assert Tracker().update(observe_motion(0), 0).objects[0].velocity_mps is None


def test_position_m_remains_the_measurement():
    predictions = [observe_motion(time_s) for time_s in TIMES_S]
    assert track_objects(predictions)[5].position_m == predictions[5].objects[0].position_m


def test_smoothing_reduces_the_noise():
    depths_m = np.random.default_rng(0).normal(3, 0.05, 90)
    objects = track_objects([observe_rectangles((0, 0, depth_m)) for depth_m in depths_m], np.arange(90) / 30)
    assert np.std([item.track_position_m[2] for item in objects[10:]]) < 0.03


@pytest.mark.parametrize("has_camera", [True, False])
def test_depth_separates_objects_that_meet_and_reverse(has_camera):
    predictions = []
    for time_s in TIMES_S:
        offset = 0.1 * abs(time_s - 1.5)
        near = observe_rectangles((-2 * offset, 0, 2))
        far = observe_rectangles((4 * offset, 0, 4), size_m=(1, 1))  # its box has the same size
        objects = [item if has_camera else replace(item, position_m=None) for item in near.objects + far.objects]
        predictions.append(replace(near, objects=objects, camera=CAMERA if has_camera else None))
    assert get_ids(track_objects(predictions)) == [1, 2] * 30


DISTURBANCES = {
    "missed": lambda time_s: observe_rectangles(),
    "other_class": lambda time_s: observe_motion(time_s, label="bag"),
    "no_depth": lambda time_s: observe_motion(time_s, **NO_METERS),
    "estimate": lambda time_s: observe_motion(time_s, depth_source="estimated", distance_m=4, position_m=(0, 0, 4)),
}


@pytest.fixture(params=DISTURBANCES)
def disturbed_objects(request):
    disturb = DISTURBANCES[request.param]
    return track_objects([disturb(time_s) if 1 < time_s < 2 else observe_motion(time_s) for time_s in TIMES_S])


def test_id_survives_a_disturbance(disturbed_objects):
    assert set(get_ids(disturbed_objects)) == {1}


def test_distance_is_unaffected_by_a_disturbance(disturbed_objects):
    np.testing.assert_allclose([item.track_position_m[2] for item in disturbed_objects], 3, atol=0.01)


def test_depth_outlier_is_ignored():
    predictions = [observe_motion(time_s) for time_s in TIMES_S]
    predictions[20] = observe_motion(2.0, distance_m=9, position_m=(0.6, 0, 9))
    assert track_objects(predictions)[20].track_position_m == pytest.approx((0.2, 0, 3), abs=0.01)


def test_position_expires_without_depth():
    objects = track_objects([observe_motion(time_s, **(NO_METERS if time_s > 0.5 else {})) for time_s in TIMES_S])
    assert objects[-1].track_position_m is None


def test_measured_depth_replaces_an_estimate_without_a_velocity():
    estimate = observe_rectangles((0, 0, 4), size_m=(0.67, 0.67), depth_source="estimated")
    objects = track_objects([estimate if time_s < 2.7 else observe_rectangles((0, 0, 3)) for time_s in TIMES_S])
    assert objects[-1].velocity_mps == pytest.approx((0, 0, 0), abs=0.01)


def test_objects_without_any_depth_have_only_ids():
    objects = track_objects([replace(observe_motion(time_s, **NO_METERS), camera=None) for time_s in TIMES_S])
    assert {(item.track_id, item.track_position_m, item.velocity_mps) for item in objects} == {(1, None, None)}


@pytest.mark.parametrize(("times_s", "expected_ids"), [([0, 1, 2], [1, 1, 1]), ([0, 0, 3], [1, 1, 2])])
def test_id_lasts_until_the_timeout(times_s, expected_ids):
    assert get_ids(track_objects([observe_motion(0)] * 3, times_s)) == expected_ids


def test_older_id_outlives_a_duplicate():
    part = observe_rectangles((0, -0.25, 3))
    full_view = observe_rectangles((0, 0, 3), size_m=(0.5, 1))
    both = replace(part, objects=part.objects + full_view.objects)
    assert track_objects([part] * 10 + [both] * 10 + [full_view] * 10)[-1].track_id == 1


def test_memory_is_bounded():
    tracker = Tracker(timeout_s=0.5)
    sizes = []
    for index in range(200):
        tracker.update(observe_rectangles((index % 5 - 2, index % 3 - 1, 5), label=str(index)), index / 10)
        sizes.append(len(pickle.dumps(tracker._tracks)))
    assert max(sizes[100:]) <= max(sizes[:100])


def test_partly_visible_object_keeps_its_position_in_utm_coordinates():
    poses = [create_pose(x_m=0.5 * time_s, origin_m=UTM_ORIGIN_M) for time_s in TIMES_S]
    center_m = np.add(UTM_ORIGIN_M, (2, 0, 2))
    objects = track_objects([observe_rectangles(center_m, pose=pose, size_m=(3, 1)) for pose in poses], poses=poses)
    expected_m = np.add(UTM_ORIGIN_M, ((0.5 + 80 * 2 / 130) / 2, 0, 2))  # the center of the first view
    np.testing.assert_allclose([item.track_position_m for item in objects], [expected_m] * 30, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("velocity_mps", "background_m"),
    [((0.5, 0, 0), 9), ((0.5, 0, 0), 0), ((0.5, 0, 0), 3), ((0.12, 0, 0), 9), ((0, 0, -0.4), 9), ((0, 0, 0.4), 9)],
)
def test_moving_object_is_followed_from_a_moving_camera(velocity_mps, background_m):
    poses = [create_pose(x_m=0.2 * time_s, origin_m=UTM_ORIGIN_M) for time_s in TIMES_S]
    centers_m = UTM_ORIGIN_M + np.array([0, 0, 3]) + np.outer(TIMES_S, velocity_mps)
    frames = zip(centers_m, poses, strict=True)
    predictions = [observe_rectangles(center_m, pose=pose, background_m=background_m) for center_m, pose in frames]
    item = track_objects(predictions, poses=poses)[-1]
    expected = [centers_m[-1], velocity_mps]
    np.testing.assert_allclose([item.track_position_m, item.velocity_mps], expected, rtol=0, atol=0.02)


def observe_late_start(center_m, velocity_mps, **options):
    """Return the predictions for a rectangle that rests for 1.5 s, and then moves."""
    offsets_m = np.outer(np.maximum(TIMES_S - 1.5, 0), velocity_mps)
    return [observe_rectangles(center_m + offset_m, **options) for offset_m in offsets_m]


@pytest.mark.parametrize(
    ("velocity_mps", "background_m"), [((0.05, 0, 0), 9), ((0.05, 0, 0), 2), ((0, 0, 0.05), 9), ((0, 0, -0.05), 9)]
)
def test_slow_motion_is_reported(velocity_mps, background_m):
    predictions = observe_late_start((0, 0, 2), velocity_mps, size_m=(0.3, 0.3), background_m=background_m)
    assert track_objects(predictions, poses=FIXED_POSES)[-1].velocity_mps == pytest.approx(velocity_mps, abs=0.01)


@pytest.mark.parametrize("poses", [None, FIXED_POSES])
@pytest.mark.parametrize("speed_mps", [0.3, -0.3])
def test_truncated_object_has_the_velocity_of_its_visible_end(speed_mps, poses):
    predictions = observe_late_start((-2, 0, 2), (speed_mps, 0, 0), size_m=(4, 0.3))
    assert track_objects(predictions, poses=poses)[-1].velocity_mps == pytest.approx((speed_mps, 0, 0), abs=0.02)


def test_object_that_moved_while_occluded_is_not_reported_at_rest():
    predictions = [observe_rectangles((0, 0, 2))] * 20 + [observe_rectangles()] * 9 + [observe_rectangles((0.1, 0, 2))]
    assert track_objects(predictions, poses=FIXED_POSES)[-1].velocity_mps is None


@pytest.mark.parametrize("distortion", [(), (0.01, 0, 0, 0)])
def test_error_in_one_side_of_a_box_is_no_motion(distortion):
    full_view = replace(observe_rectangles((0, 0, 2)), camera=replace(CAMERA, distortion=distortion))
    part = replace(full_view, objects=observe_rectangles((0.1, 0, 2), size_m=(0.3, 0.5)).objects)
    assert track_objects([full_view] * 20 + [part] * 10, poses=FIXED_POSES)[-1].velocity_mps == (0, 0, 0)


def test_stationary_position_is_the_mean_of_its_measurements():
    predictions = [observe_rectangles((0, 0, depth_m)) for depth_m in [3.01, 2.99] * 15]
    assert track_objects(predictions, poses=FIXED_POSES)[-1].track_position_m == pytest.approx((0, 0, 3), abs=1e-6)


def test_stationary_position_expires_without_depth():
    predictions = [observe_motion(0, **(NO_METERS if time_s > 0.5 else {})) for time_s in TIMES_S]
    assert track_objects(predictions, poses=FIXED_POSES)[-1].track_position_m is None


def test_object_is_followed_along_the_image_border():
    predictions = [observe_rectangles((0.3 * time_s, 1.25, 3), size_m=(0.4, 0.2)) for time_s in TIMES_S]
    item = track_objects(predictions, poses=FIXED_POSES)[-1]
    assert item.track_position_m == pytest.approx((0.87, 1.25, 3), abs=0.02)


def test_pose_compensates_rotation_for_objects_without_depth():
    poses = [create_pose(yaw_degrees=(0, 11, -11)[index % 3]) for index in range(30)]  # 11 degrees is their spacing
    predictions = [observe_rectangles((0, 0, 5), (1, 0, 5), pose=pose, **NO_METERS) for pose in poses]
    assert get_ids(track_objects(predictions, poses=poses)) == [1, 2] * 30


def test_stationary_object_keeps_its_id_out_of_view():
    poses = [create_pose(yaw_degrees=80 if 5 < index < 25 else 0) for index in range(30)]
    objects = track_objects([observe_rectangles((0, 0, 3), pose=pose) for pose in poses], 4 * TIMES_S, poses)
    assert get_ids(objects) == [1] * 11


def test_misclassified_last_detection_does_not_give_the_id_to_that_class():
    table = observe_rectangles((0, 0, 3), size_m=(2, 1), label="table")
    misclassified = observe_rectangles((0, 0, 3), size_m=(2, 1), label="chair")
    chair = observe_rectangles((0.8, 0, 3.3), label="chair")  # within the table's bounds
    objects = track_objects(
        [table] * 5 + [misclassified, chair, table], [0, 0.1, 0.2, 0.3, 0.4, 0.5, 6, 12], FIXED_POSES[:8]
    )
    assert get_ids(objects) == [1, 1, 1, 1, 1, 1, 2, 1]


def test_persistent_class_replaces_the_earlier_one():
    labels = ["box"] * 15 + ["monitor"] * 12
    predictions = [observe_rectangles((0, 0, 3), label=label) for label in labels]
    assert track_objects([*predictions, predictions[-1]], [*TIMES_S[:27], 20], FIXED_POSES[:28])[-1].track_id == 1


def track_entering_object(distance_m):
    """Track an object that enters at the image border, after an object at 2 m on its ray is no longer detected."""
    predictions = [observe_rectangles((0.8, 0, 2), size_m=(0.8, 0.8))] * 5
    predictions += [
        observe_rectangles((distance_m * (0.64 - 0.008 * index), 0, distance_m), size_m=(0.15 * distance_m,) * 2)
        for index in range(15)
    ]
    return track_objects(predictions, [*TIMES_S[:5], *(5 + TIMES_S[:15])], FIXED_POSES[:20])[5:]


def test_object_behind_a_stationary_track_gets_its_own_id():
    assert track_entering_object(distance_m=5)[-1].track_id == 2


def test_object_behind_a_stationary_track_never_has_its_position():
    positions_m = [item.track_position_m for item in track_entering_object(distance_m=5) if item.track_position_m]
    np.testing.assert_allclose(np.array(positions_m)[:, 2], 5)


def test_part_that_appears_while_the_known_surface_is_out_of_view_is_no_motion():
    first_view = observe_rectangles((0, 0, 3), size_m=(2, 1))
    first_view.depth[:, 70:] = 9  # the sensor misses the right part
    pose = create_pose(x_m=1.7)
    second_view = observe_rectangles((0.6, 0, 3), pose=pose, size_m=(2, 1))
    objects = track_objects([first_view] * 25 + [second_view] * 5, poses=[np.eye(4)] * 25 + [pose] * 5)
    assert objects[-1].velocity_mps == (0, 0, 0)


def test_part_at_the_image_border_keeps_the_id_of_a_stationary_track():
    assert set(get_ids(track_entering_object(distance_m=2))) == {1}


@pytest.mark.parametrize("unknown_pose", [UNKNOWN_POSE, np.full((4, 4), -np.inf), None])
def test_frame_with_an_unknown_pose_has_ids_but_no_positions(unknown_pose):
    objects = track_objects([observe_motion(0)] * 3, [0, 0.1, 0.2], [np.eye(4), unknown_pose, np.eye(4)])
    assert [(item.track_id, item.track_position_m is None) for item in objects] == [(1, False), (1, True), (1, False)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((observe_motion(0), 0.5), r"`time_s` runs backward, from 1 to 0\.5"),
        ((observe_motion(0), np.inf), "`time_s` is inf"),
        ((observe_motion(0), None), "`time_s` cannot be None"),
        ((observe_motion(0), 2, np.eye(4)), "the first frame had none"),
        ((replace(observe_motion(0), camera=None), 2, np.eye(4)), "requires a prediction with a camera"),
        ((replace(observe_motion(0), objects=None), 2), "no objects to track"),
    ],
)
def test_invalid_update_is_an_error(arguments, message):
    tracker = Tracker()
    tracker.update(observe_motion(0), 1)
    with pytest.raises(DepthfuseError, match=message):
        tracker.update(*arguments)
