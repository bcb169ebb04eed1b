"""The sequences, times and poses of a source's frames, and tracking in `predict_files`."""

from pathlib import Path

import numpy as np
import pytest
from scenes import generate_scene, save_image

import depthfuse
from depthfuse import Camera, DepthfuseError
from depthfuse.inference.sources.base import FrameInput, FrameSource
from depthfuse.inference.sources.timelines import create_image_timeline, create_stream_timeline

CAMERA = Camera(fx=100, fy=100, cx=55.5, cy=41.5, width=112, height=84)
VIDEO = FrameSource(iter(()), frame_rate=10, frame_count=3, has_depth=False, count_frames=lambda: 3)


def create_timeline(stems, poses_path=None, fps=None):
    return create_image_timeline([Path(f"{stem}.png") for stem in stems], poses_path, fps)


def write_pose_files(x_m_by_name):
    directory = Path("pose")
    directory.mkdir()
    for name, x_m in x_m_by_name.items():
        (directory / name).write_text("-inf " * 16 if x_m is None else f"1 0 0 {x_m}\n0 1 0 0\n0 0 1 0\n0 0 0 1\n")
    return directory


def write_trajectory(times_s):
    """Write a trajectory whose x coordinate is the index of each pose."""
    path = Path("groundtruth.txt")
    path.write_text("".join(f"{time_s} {index} 0 0 0 0 0 1\n" for index, time_s in enumerate(times_s)))
    return path


def get_x_coordinates(timeline, times_s):
    poses = [timeline.get_pose(FrameInput(Path()), index, time_s) for index, time_s in enumerate(times_s)]
    return [pose and round(pose.translation_m[0], 3) for pose in poses]


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        (["frame-000000.color", "frame-000003.color"], [[0, 1]]),
        (["0001_640x480", "0002_640x480"], [[0, 1]]),
        (["kitchen", "office"], [[0, 1]]),
        (["a_1305031102.10", "a_1305031102.20", "b_1305031103.10", "b_1305031103.20"], [[0, 1], [2, 3]]),
        (["1_1305031102.100", "2_1305031102.101", "1_1305031102.200", "2_1305031102.201"], [[0, 2], [1, 3]]),
        (["7_1305031102.100", "8_1305031102.200", "9_1305031102.300"], [[0, 1, 2]]),
        (["seq1_0", "seq1_1", "seq2_0", "seq2_1"], [[0, 1], [2, 3]]),
        (["seq1_0", "seq1_1", "seq2_2", "seq2_3"], [[0, 1], [2, 3]]),
        (["0_cam0", "0_cam1", "1_cam0", "1_cam1"], [[0, 2], [1, 3]]),
        (["0_left", "0_right", "1_left", "1_right"], [[0, 2], [1, 3]]),
    ],
)
def test_names_determine_the_sequences(stems, expected):
    assert create_timeline(stems).sequences == expected


def test_fps_applies_to_the_frame_numbers():
    assert create_timeline(["f0", "f3", "f9"], fps=30).times_s.tolist() == [0, 0.1, 0.3]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"frame-0.pose.txt": 5, "frame-1.pose.txt": 6, "frame-2.txt": 7}, [5, 6, None]),
        ({"0.txt": 5, "1.txt": None, "2.txt": 7}, [5, None, 7]),
    ],
)
def test_pose_files_are_paired_by_name(names, expected):
    timeline = create_timeline(["frame-0.color", "frame-1.color", "frame-2.color"], write_pose_files(names))
    assert get_x_coordinates(timeline, timeline.times_s) == expected


def test_trajectory_is_interpolated_at_the_timestamps():
    trajectory_path = write_trajectory([1305031102.0, 1305031102.2])
    timeline = create_timeline(["1305031102.050000", "1305031102.500000"], trajectory_path)
    assert get_x_coordinates(timeline, timeline.times_s) == [0.25, None]


def test_trajectory_gives_the_times_of_numbered_images():
    assert create_timeline(["0", "1", "2"], write_trajectory([7, 7.1, 7.3])).times_s.tolist() == [7, 7.1, 7.3]


def test_frame_numbers_in_a_trajectory_are_not_times():
    assert not create_timeline(["0", "1", "2"], write_trajectory([1, 2, 3])).has_real_times


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        (["0", "1", "2"], "2 poses for 3 images"),
        (["1305031102.10", "1305031102.20"], "spans 5.000 s to 6.000 s"),
        (["a0", "a1", "b0", "b1"], "2 sequences"),
    ],
)
def test_trajectory_of_other_frames_is_an_error(stems, message):
    with pytest.raises(DepthfuseError, match=message):
        create_timeline(stems, write_trajectory([5, 6]))


def test_pose_files_of_a_video_may_start_at_one():
    timeline = create_stream_timeline(VIDEO, write_pose_files({"1.txt": 5, "2.txt": 6, "3.txt": 7}), None)
    assert get_x_coordinates(timeline, [0, 0.1, 0.2]) == [5, 6, 7]


def test_pose_files_beyond_a_video_are_an_error():
    with pytest.raises(DepthfuseError, match="cannot be matched to the input's 3 frames"):
        create_stream_timeline(VIDEO, write_pose_files({"0.txt": 5, "3.txt": 7}), None)


def test_trajectory_is_interpolated_at_the_times_of_a_video():
    timeline = create_stream_timeline(VIDEO, write_trajectory([0, 0.2]), None)
    assert get_x_coordinates(timeline, [0, 0.1, 0.2]) == [0, 0.5, 1]


@pytest.fixture
def predict_objects(trained_model_directory):
    """Return a function that predicts on copies of one scene, and returns each frame's first object."""

    def predict(stems, **options):
        scene = generate_scene(1005)
        for stem in stems:
            save_image(Path("rgb", f"{stem}.png"), scene.rgb)
            save_image(Path("depth", f"{stem}.png"), scene.depth_mm)
        options = {"camera": CAMERA, "depth_unit": "mm", "only": "json", "threads": 2} | options
        report = depthfuse.predict_files("rgb", "depth", model=trained_model_directory, **options)
        return [result["objects"][0] for result in report["results"]]

    return predict


def test_sequences_do_not_share_ids(predict_objects):
    ids = [
        item["track_id"]
        for item in predict_objects([f"{name}{index}" for name in "ab" for index in range(5)], track=True)
    ]
    assert np.flatnonzero(np.diff(ids)).tolist() == [4]


@pytest.mark.parametrize(("fps", "expected"), [(None, None), (30, [0, 0, 0])])
def test_velocity_requires_real_times(predict_objects, fps, expected):
    assert predict_objects(["0", "1"], track=True, fps=fps)[1]["velocity_mps"] == expected


def test_poses_give_positions_in_the_world_frame(predict_objects):
    item = predict_objects(["0", "1"], poses=write_pose_files({"0.txt": None, "1.txt": 5e6}))[1]
    assert item["track_position_m"] == pytest.approx(np.add(item["position_m"], (5e6, 0, 0)), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"camera": None, "poses": "pose"}, "require `camera`"),
        ({"fps": 30}, "Add track=True"),
        ({"poses": "pose"}, r"1\.txt is invalid"),
    ],
)
def test_invalid_options_fail_before_any_output(predict_objects, options, message):
    write_pose_files({"0.txt": 0, "1.txt": "x"})
    with pytest.raises(DepthfuseError, match=message):
        predict_objects(["0", "1"], **options)
    assert not Path("runs").exists()
