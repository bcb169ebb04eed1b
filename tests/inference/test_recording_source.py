"""`predict` on a recording: its outputs, its poses and its exit codes."""

import json
from pathlib import Path

import numpy as np
import pytest
from bag_writers import (
    COLOR_FRAME,
    COLOR_TOPIC,
    PERIOD_NS,
    START_NS,
    create_image,
    create_rgbd_entries,
    create_transform,
    write_bag,
    write_rgbd_recording,
)
from recording_support import CAMERA, create_frames
from scipy.spatial.transform import Rotation

import depthfuse
from depthfuse.errors import DepthfuseError
from depthfuse.inference.sources.opening import open_source
from depthfuse.inference.sources.timelines import create_stream_timeline
from depthfuse.options.groups import RecordingOptions

FRAMES = create_frames(4)


def create_pose(x_m):
    matrix = np.eye(4)
    matrix[0, 3] = x_m
    return matrix


def read_camera_positions(path, poses_path=None, world_frame=None):
    """Return each frame's x coordinate of the camera, or None without a pose."""
    with open_source(path, RecordingOptions()) as source:
        timeline = create_stream_timeline(source, poses_path, None, world_frame)
        poses = [timeline.get_pose(item, *timeline.locate_frame(item)) for item in source.frames]
    return [None if pose is None else round(pose.translation_m[0], 4) for pose in poses]


def test_poses_are_interpolated_along_a_tf_chain_that_arrives_late():
    entries = [create_transform("/tf_static", "base", COLOR_FRAME, create_pose(10)), *create_rgbd_entries(FRAMES)]
    for index in (-0.5, 0.5, 1.5, 2.5):
        entry = create_transform("/tf", "map", "base", create_pose(index), START_NS + round(index * PERIOD_NS))
        entries.append(entry._replace(log_time_ns=entry.log_time_ns + 10**9))
    assert read_camera_positions(write_bag(Path("a.bag"), entries), world_frame="map") == [10, 11, 12, None]


def test_poses_of_another_robot_are_ignored():
    entries = [create_image("/robot2/image", FRAMES[0][0], START_NS)]
    entries += [create_transform(f"/robot{index}/tf", "map", COLOR_FRAME, create_pose(index)) for index in (1, 2, 3)]
    assert read_camera_positions(write_bag(Path("a.mcap"), entries), world_frame="map") == [2]


@pytest.mark.parametrize("angles", [(0, 0, 0), (-90, 0, -90)], ids=["body frame", "optical frame"])
def test_camera_faces_forward_with_either_frame_convention(angles):
    camera_to_base = np.eye(4)
    camera_to_base[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    entries = [
        create_transform("/tf_static", "base_link", "camera_link", camera_to_base),
        create_transform("/tf", "map", "base_link", np.eye(4)),
        create_image("/image", FRAMES[0][0], START_NS, "camera_link"),
    ]
    with open_source(write_bag(Path("a.mcap"), entries), RecordingOptions()) as source:
        pose = source.open_poses("map")(next(source.frames), 0, 0)
    # The point is 1 m to the right, 2 m below and 3 m in front of the camera.
    np.testing.assert_allclose(pose.rotation @ [1, 2, 3], [3, -1, -2], atol=1e-9)


def test_trajectory_is_interpolated_at_the_stamps():
    lines = [f"{START_NS / 1e9 + index / 10 - 0.05:.2f} {index} 0 0 0 0 0 1\n" for index in range(5)]
    Path("poses.txt").write_text("".join(lines))
    path = write_rgbd_recording(Path("a.mcap"), FRAMES)
    assert read_camera_positions(path, Path("poses.txt")) == [0.5, 1.5, 2.5, 3.5]


def test_unknown_world_frame_lists_the_frames():
    path = write_rgbd_recording(Path("a.mcap"), FRAMES, poses=[np.eye(4)] * 4)
    with pytest.raises(DepthfuseError, match=f"to odom. .* Its frames are {COLOR_FRAME}, map"):
        read_camera_positions(path, world_frame="odom")


def test_results_have_the_times_and_the_stamps(model):
    results = depthfuse.predict_files(write_rgbd_recording(Path("a"), FRAMES, CAMERA), model=model)["results"]
    expected_times = [(index / 10, START_NS + index * PERIOD_NS) for index in range(4)]
    assert [(result["time_s"], result["stamp_ns"]) for result in results] == expected_times


def test_recorded_camera_serves_the_options_that_require_one(model):
    path = write_rgbd_recording(Path("a.mcap"), FRAMES, CAMERA, poses=[np.eye(4)] * 4)
    depthfuse.predict_files(path, model=model, save="ply", to_robot=np.eye(4), world_frame="map", out="out")
    assert len(list(Path("out").glob("*.ply"))) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save": "ply"}, "requires `camera`"),
        ({"to_robot": np.eye(4)}, "require `camera`"),
        ({"world_frame": "map"}, "require `camera`"),
        ({"world_frame": "map", "poses": "poses.txt"}, "Omit one of them"),
        ({"depth": "depth.mkv"}, "whose depth is a topic"),
    ],
)
def test_impossible_option_is_rejected(model, options, message):
    path = write_rgbd_recording(Path("a.mcap"), FRAMES, poses=[np.eye(4)] * 4)
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.predict_files(path, model=model, **options)


def test_corrupt_first_image_is_skipped(model):
    entries = list(create_rgbd_entries(FRAMES))
    next(entry for entry in entries if entry.topic == COLOR_TOPIC).fields["height"] = 100
    report = depthfuse.predict_files(write_bag(Path("a.mcap"), entries), model=model)
    assert (report["frames"], len(report["errors"])) == (3, 1)


def test_truncated_recording_gives_its_results_and_exit_code_2(run_command, trained_model_directory):
    path = write_rgbd_recording(Path("a.bag"), FRAMES)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    result = run_command("predict", path, "--model", trained_model_directory, "--out", "out")
    frame_indices = [json.loads(line)["frame"] for line in Path("out/frames.jsonl").read_text().splitlines()]
    assert (result.exit_code, frame_indices) == (2, [0, 1, 2])
