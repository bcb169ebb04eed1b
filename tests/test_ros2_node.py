"""The logic of examples/ros2_node.py, with stubs for ROS. All that it publishes is serialized and read back."""

from dataclasses import replace

import numpy as np
import pytest
from ros_messages import (
    create_camera_info,
    create_compressed_depth,
    create_compressed_image,
    create_image,
    create_transform,
)
from ros_stubs import import_example_node
from scenes import generate_scene
from scipy.spatial.transform import RigidTransform, Rotation

import depthfuse

WIDTH = 112
HEIGHT = 84
FOCAL_LENGTH = 100
CAMERA = depthfuse.Camera(FOCAL_LENGTH, FOCAL_LENGTH, (WIDTH - 1) / 2, (HEIGHT - 1) / 2, WIDTH, HEIGHT)
CAMERA_INFO = create_camera_info(WIDTH, HEIGHT, FOCAL_LENGTH)
RGB, DEPTH_MM, *_ = generate_scene(1000)
DELETE_ALL = 3


@pytest.fixture(name="create_node")
def get_node_factory(monkeypatch, model):
    """Return a function that starts the node with the tiny model, and sends it a CameraInfo."""
    monkeypatch.setattr(depthfuse, "load", lambda name, threads: model)

    def create_node(camera_info=CAMERA_INFO, remappings=None, **parameters):
        node = import_example_node(monkeypatch, parameters, remappings).DetectorNode()
        if camera_info is not None:
            node.receive_message("camera_info", camera_info)
        return node

    return create_node


@pytest.fixture(scope="module", name="prediction")
def predict_scene(model):
    prediction = model.predict(RGB, DEPTH_MM, camera=CAMERA, depth_unit="mm")
    assert prediction.objects
    return prediction


def send_frame(node, time_s=1.0, depth_mm=DEPTH_MM):
    node.receive_message("color", create_image(RGB[..., ::-1], "bgr8", time_s=time_s))
    node.receive_message("depth", create_image(depth_mm, "16UC1", time_s=time_s))


def get_components(vector):
    return [getattr(vector, axis) for axis in "xyzw" if hasattr(vector, axis)]


def get_centers(node):
    return [get_components(detection.bbox.center.position) for detection in node.published["objects"][-1].detections]


def list_times(node, topic):
    return [message.header.stamp.sec + message.header.stamp.nanosec / 1e9 for message in node.published[topic]]


def test_mask_is_the_predicted_one(create_node, prediction):
    send_frame(node := create_node())
    (image,) = node.published["mask"]
    np.testing.assert_array_equal(image.data.reshape(image.height, image.step).view("<u2"), prediction.mask)


def test_instance_image_has_the_track_id_of_the_best_object(create_node, prediction):
    send_frame(node := create_node())
    track_ids = node.published["instances"][0].data.view("<i4").reshape(HEIGHT, WIDTH)
    expected_id = int(node.published["objects"][0].detections[0].id)
    np.testing.assert_array_equal(track_ids == expected_id, prediction.pixels(prediction.objects[0]))


def test_detections_have_the_predicted_boxes(create_node, prediction):
    send_frame(node := create_node())
    for detection, item in zip(node.published["objects"][0].detections, prediction.objects, strict=True):
        pose = detection.bbox.center
        rotation = Rotation.from_quat(get_components(pose.orientation)).as_matrix()
        np.testing.assert_allclose(rotation, item.box_3d.rotation, atol=1e-3)
        np.testing.assert_allclose(get_components(pose.position), item.box_3d.center_m)
        np.testing.assert_allclose(get_components(detection.bbox.size), item.box_3d.extent_m)
        assert detection.results[0].pose.pose == pose


def test_detections_have_the_predicted_classes(create_node, prediction):
    send_frame(node := create_node())
    hypotheses = [detection.results[0].hypothesis for detection in node.published["objects"][0].detections]
    expected = [(item.label, item.score) for item in prediction.objects]
    assert [(hypothesis.class_id, hypothesis.score) for hypothesis in hypotheses] == expected


def test_objects_keep_their_track_ids(create_node, prediction):
    node = create_node()
    send_frame(node, 1.0)
    send_frame(node, 1.1)
    track_ids = [[detection.id for detection in message.detections] for message in node.published["objects"]]
    assert track_ids == [[str(index + 1) for index in range(len(prediction.objects))]] * 2


def test_markers_replace_the_previous_ones(create_node):
    send_frame(node := create_node())
    deletion, *markers = node.published["markers"][0].markers
    assert deletion.action == DELETE_ALL
    detections = node.published["objects"][0].detections
    expected = [(ns, int(item.id), item.bbox.center) for item in detections for ns in ("boxes", "labels")]
    assert [(marker.ns, marker.id, marker.pose) for marker in markers] == expected


@pytest.mark.parametrize(
    ("color_topic", "focal_lengths"),
    [("/direct/image_raw", (FOCAL_LENGTH, 70)), ("/rgb/image_rect_color", (70, FOCAL_LENGTH))],
)
def test_topic_name_selects_k_or_p(create_node, prediction, color_topic, focal_lengths):
    camera_info = create_camera_info(WIDTH, HEIGHT, focal_lengths[0], rectified_focal_length=focal_lengths[1])
    send_frame(node := create_node(camera_info, {"color": color_topic}))
    np.testing.assert_allclose(get_centers(node), [item.box_3d.center_m for item in prediction.objects])


def test_compressed_topics_give_the_same_objects(create_node, prediction):
    node = create_node(remappings={"color": "/color/compressed", "depth": "/depth/compressedDepth"})
    node.receive_message("depth", create_compressed_depth(DEPTH_MM))
    node.receive_message("color", create_compressed_image(RGB[..., ::-1], "rgb8; png compressed bgr8"))
    np.testing.assert_allclose(get_centers(node), [item.box_3d.center_m for item in prediction.objects])


@pytest.mark.parametrize("camera_info", [None, create_camera_info(WIDTH, HEIGHT, 0)], ids=["missing", "zeros"])
@pytest.mark.parametrize("world_frame", ["", "odom"])
def test_uncalibrated_camera_gives_masks_and_objects_follow_its_calibration(create_node, camera_info, world_frame):
    node = create_node(camera_info, world_frame=world_frame)
    send_frame(node, 1)
    node.receive_message("camera_info", CAMERA_INFO)
    send_frame(node, 2)
    assert list_times(node, "mask") == [1, 2]
    assert list_times(node, "objects") == [2]


def test_empty_depth_deletes_the_markers_and_publishes_no_objects(create_node):
    node = create_node()
    send_frame(node, 1)
    send_frame(node, 2, np.zeros_like(DEPTH_MM))
    assert list_times(node, "objects") == [1]
    assert [marker.action for marker in node.published["markers"][1].markers] == [DELETE_ALL]


def test_black_image_without_objects_publishes_no_objects_message(create_node, prediction):
    node = create_node()
    node.publish_objects(replace(prediction, objects=[], color_dropout=True), create_image(RGB, "rgb8").header)
    assert list_times(node, "objects") == []


def test_silent_depth_topic_is_a_dropout_until_it_resumes(create_node):
    node = create_node()
    for time_s in range(1, 13):
        node.receive_message("color", create_image(RGB, "rgb8", time_s=time_s))
    send_frame(node, 13)
    assert list_times(node, "mask") == [10, 13]
    assert node.log_lines == ["No objects: no valid depth image has a stamp within 0.02 s of the color image's."]


def test_delayed_depth_is_paired_with_the_color_of_its_time(create_node):
    node = create_node()
    for time_s in range(1, 6):
        node.receive_message("color", create_image(RGB, "rgb8", time_s=time_s))
        node.receive_message("depth", create_image(DEPTH_MM, "16UC1", time_s=time_s - 2.01))
    assert list_times(node, "objects") == [1, 2, 3]


def test_looping_bag_is_processed_again(create_node):
    node = create_node()
    send_frame(node, 50)
    for time_s in range(51, 70):  # they fill the queue with stamps that are later than the next loop's
        node.receive_message("depth", create_image(DEPTH_MM, "16UC1", time_s=time_s))
    send_frame(node, 1)
    assert list_times(node, "objects") == [50, 1]


@pytest.mark.parametrize(
    ("depth", "problem"),
    [
        (replace(create_image(DEPTH_MM, "16UC1"), height=5), "bytes of data"),
        (create_image(DEPTH_MM, "16UC1", frame_id="depth_camera"), "registered"),
        (create_image(DEPTH_MM[:20], "16UC1"), "aspect ratio"),
    ],
)
def test_invalid_message_skips_only_its_frame(create_node, depth, problem):
    node = create_node()
    node.receive_message("color", create_image(RGB, "rgb8"))
    node.receive_message("depth", depth)
    send_frame(node, 1)
    assert problem in node.log_lines[0]
    assert list_times(node, "objects") == [1]


def test_tracker_receives_the_pose_in_tf_or_nan(create_node, monkeypatch):
    poses = []
    update = depthfuse.Tracker.update

    def record_pose(tracker, prediction, time_s, pose):
        poses.append(pose)
        return update(tracker, prediction, time_s, pose)

    monkeypatch.setattr(depthfuse.Tracker, "update", record_pose)
    node = create_node(world_frame="odom")
    pose = RigidTransform.from_components([1, 2, 3], Rotation.from_rotvec([0.1, 0.2, 0.3])).as_matrix()
    node.tf_buffer.add_message(create_transform("odom", "camera", pose, 2), is_static=False)
    send_frame(node, 1)
    send_frame(node, 2)
    np.testing.assert_allclose(poses, [np.full((4, 4), np.nan), pose])
