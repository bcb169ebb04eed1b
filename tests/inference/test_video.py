"""`predict` on videos and webcams, and the overlay video."""

import json
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from scenes import generate_scene, load_image, save_image

import depthfuse
from depthfuse import DepthfuseError

SCENES = [generate_scene(1000 + index) for index in range(8)]
RGB_FRAMES = [scene.rgb for scene in SCENES]
# The sensor skips frame 3, and has no valid pixel in frame 4.
DROPOUT_INDICES = (3, 4)
DEPTH_FRAMES_WITH_DROPOUT = [
    *(scene.depth_mm for scene in SCENES[:3]),
    None,
    np.zeros((84, 112), np.uint16),
    *(scene.depth_mm for scene in SCENES[5:]),
]
# The value of each map is BASE_DEPTH_MM plus its index.
BASE_DEPTH_MM = 4000
INDEXED_DEPTH_FRAMES = [np.full((84, 112), BASE_DEPTH_MM + index, np.uint16) for index in range(24)]


def write_video(path, frames, frame_rate=10):
    """Write RGB images or 16-bit depth maps losslessly. A frame that is None leaves a gap in the timestamps."""
    is_depth = frames[0].ndim == 2
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", frame_rate)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = "gray16le" if is_depth else "bgr0"
        for index, pixels in enumerate(frames):
            if pixels is not None:
                frame = av.VideoFrame.from_ndarray(pixels, "gray16le" if is_depth else "rgb24")
                frame.pts = index
                frame.time_base = Fraction(1, frame_rate)
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def write_numbered_depth_files(count):
    """Write the first `count` of INDEXED_DEPTH_FRAMES, numbered from 1, and return their directory."""
    for index in range(count):
        save_image(Path(f"numbered/depth_{index + 1}.png"), INDEXED_DEPTH_FRAMES[index])
    return Path("numbered")


def read_overlay_video(report):
    """Return the timestamps in seconds and the RGB frames of a run's overlay video."""
    with av.open(Path(report["out"], "overlay.mp4")) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def read_json_lines(report):
    return [json.loads(line) for line in Path(report["out"], "frames.jsonl").read_text().splitlines()]


@pytest.fixture
def rgb_video():
    return write_video("rgb.mkv", RGB_FRAMES)


@pytest.fixture
def get_paired_indices(trained_model_directory):
    """Return a function that predicts on a video, and returns each frame's index in INDEXED_DEPTH_FRAMES."""

    def get_indices(video, depth):
        report = depthfuse.predict_files(video, depth, model=trained_model_directory, depth_unit="mm", only="depth")
        depth_paths = [Path(report["out"], result["files"]["depth"]) for result in report["results"]]
        return [int(load_image(path).max()) - BASE_DEPTH_MM for path in depth_paths]

    return get_indices


@pytest.fixture(scope="module", params=[1, 3], ids="{} threads".format)
def dropout_report(request, trained_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dropout")
    return depthfuse.predict_files(
        write_video(directory / "rgb.mkv", RGB_FRAMES),
        write_video(directory / "depth.mkv", DEPTH_FRAMES_WITH_DROPOUT),
        model=trained_model_directory,
        threads=request.param,
        out=directory / "results",
    )


def test_video_results_are_in_frame_order(dropout_report):
    assert dropout_report["frames"] == 8
    assert [result["frame"] for result in dropout_report["results"]] == list(range(8))
    assert [result["time_s"] for result in dropout_report["results"]] == [index / 10 for index in range(8)]


def test_video_distances_match_those_of_single_frames(dropout_report, model):
    for result, rgb, depth_mm in zip(dropout_report["results"], RGB_FRAMES, DEPTH_FRAMES_WITH_DROPOUT, strict=True):
        expected_m = [detection.distance_m for detection in model.predict(rgb, depth_mm).objects]
        assert [detection["distance_m"] for detection in result["objects"]] == pytest.approx(expected_m, abs=1e-3)


def test_frames_without_valid_depth_are_dropouts(dropout_report):
    assert dropout_report["sensor_dropouts"] == 2
    for index, result in enumerate(dropout_report["results"]):
        assert result["sensor_dropout"] is (index in DROPOUT_INDICES)


def test_objects_in_dropout_frames_have_estimated_depth(dropout_report):
    for index, result in enumerate(dropout_report["results"]):
        for detection in result["objects"]:
            assert detection["depth_source"] == ("estimated" if index in DROPOUT_INDICES else "measured")


def test_default_outputs_of_a_video_are_jsonl_and_mp4(dropout_report):
    assert sorted(path.name for path in Path(dropout_report["out"]).iterdir()) == ["frames.jsonl", "overlay.mp4"]


def test_overlay_video_keeps_the_timestamps(dropout_report):
    timestamps_s, _ = read_overlay_video(dropout_report)
    assert timestamps_s == pytest.approx(np.arange(8) / 10)


@pytest.mark.parametrize("threads", [1, 3])
def test_command_prints_the_results_and_logs_a_dropout(run_command, trained_model_directory, rgb_video, threads):
    depth_video = write_video("depth.mkv", DEPTH_FRAMES_WITH_DROPOUT)
    exit_code, stdout, stderr = run_command(
        "predict", rgb_video, "--depth", depth_video, "--model", trained_model_directory, "--threads", threads, "--json"
    )
    assert exit_code == 0
    report = json.loads(stdout)
    assert report["results"] == read_json_lines(report)
    assert "frame 3: no depth from the sensor" in stderr
    assert "frame 5: depth from the sensor has resumed" in stderr


def test_depth_video_is_paired_by_timestamp(get_paired_indices, rgb_video):
    depth_video = write_video("depth.mkv", INDEXED_DEPTH_FRAMES, frame_rate=30)
    assert get_paired_indices(rgb_video, depth_video) == list(range(0, 24, 3))


def test_depth_files_are_paired_by_number(get_paired_indices, rgb_video):
    assert get_paired_indices(rgb_video, write_numbered_depth_files(8)) == list(range(8))


def test_depth_files_with_an_ambiguous_first_number_are_rejected(get_paired_indices, rgb_video):
    with pytest.raises(DepthfuseError, match="from 0 to 7, or from 1 to 8"):
        get_paired_indices(rgb_video, write_numbered_depth_files(7))


def test_equal_frame_counts_at_different_rates_are_rejected(get_paired_indices, rgb_video):
    depth_video = write_video("depth.mkv", INDEXED_DEPTH_FRAMES[:8], frame_rate=11)
    with pytest.raises(DepthfuseError, match="at the same frame rate"):
        get_paired_indices(rgb_video, depth_video)


def test_rgb_video_is_rejected_as_depth(get_paired_indices, rgb_video):
    with pytest.raises(DepthfuseError, match="16-bit grayscale"):
        get_paired_indices(rgb_video, rgb_video)


@pytest.mark.parametrize("file_name", ["rgb.avi", "rgb.mp4"])
def test_b_frames_are_paired_in_display_order(get_paired_indices, file_name):
    with av.open(file_name, "w") as container:
        stream = container.add_stream("h264", 10, {"x264-params": "bframes=2:b-adapt=0:scenecut=0"})
        stream.cctx.width, stream.cctx.height = 112, 84
        for rgb in RGB_FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode())
    assert get_paired_indices(file_name, write_video("depth.mkv", INDEXED_DEPTH_FRAMES[:8])) == list(range(8))


@pytest.fixture(scope="module")
def depth_panels(trained_model_directory, tmp_path_factory):
    """Return the (3, H, W, 3) depth panels of the overlay video of images 2, 10 and 11.

    The top half of each depth map is at 2 m. The bottom halves are at 3 m, 9 m and 1.2 m.
    """
    directory = tmp_path_factory.mktemp("sequence")
    for number, bottom_mm in ((2, 3000), (10, 9000), (11, 1200)):
        depth_mm = np.full((84, 112), bottom_mm, np.uint16)
        depth_mm[:42] = 2000
        save_image(directory / f"inputs/{number}_rgb.png", SCENES[0].rgb)
        save_image(directory / f"inputs/{number}_depth.png", depth_mm)
    report = depthfuse.predict_files(
        directory / "inputs", model=trained_model_directory, depth_unit="mm", only="video", out=directory / "results"
    )
    _, frames = read_overlay_video(report)
    return np.array(frames, int)[:, :360, 480:]


def test_depth_colors_are_constant_in_an_overlay_video(depth_panels):
    top_colors = depth_panels[:, 90, 240]
    assert np.ptp(top_colors, axis=0).max() < 10


def test_overlay_video_has_images_in_numeric_order(depth_panels):
    color_at_3_m, color_at_9_m, color_at_1_2_m = depth_panels[:, 270, 240]
    assert color_at_9_m.sum() < color_at_3_m.sum() - 50  # the far end of the colormap is dark
    assert color_at_1_2_m.argmax() == 0  # the near end is red


def test_truncated_video_fails_but_keeps_the_earlier_results(run_command, trained_model_directory):
    path = write_video("long.mkv", RGB_FRAMES * 3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    exit_code, stdout, stderr = run_command("predict", path, "--model", trained_model_directory, "--json")
    assert exit_code == 2
    assert "long.mkv is truncated" in stderr
    report = json.loads(stdout)
    assert 0 < report["frames"] < 9
    assert len(read_overlay_video(report)[1]) == report["frames"]


def test_playlist_with_a_video_suffix_is_rejected(trained_model_directory, rgb_video):
    Path("playlist.mp4").write_text(f"ffconcat version 1.0\nfile {rgb_video}\n")
    with pytest.raises(DepthfuseError, match="not a video"):
        depthfuse.predict_files("playlist.mp4", model=trained_model_directory)


def test_display_rotation_of_a_video_is_applied(trained_model_directory, model):
    rgb = SCENES[0].rgb
    with av.open("phone.mov", "w") as container:
        stream = container.add_stream("png", 10)
        stream.cctx.width, stream.cctx.height = 84, 112
        stream.cctx.pix_fmt = "rgb24"
        stream.set_display_rotation(-90)  # clockwise
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.rot90(rgb).copy(), "rgb24")))
        container.mux(stream.encode())
    report = depthfuse.predict_files("phone.mov", model=trained_model_directory, only="mask")
    np.testing.assert_array_equal(load_image(Path(report["out"], "000000_mask.png")), model.predict(rgb).mask)


class FakeVideoCapture:
    """A replacement for cv2.VideoCapture that repeats the first scene."""

    def __init__(self):
        self.remaining_frame_count = 10**6
        self.is_released = False

    def isOpened(self):
        return True

    def get(self, property_id):
        return 1

    def read(self):
        time.sleep(0.001)
        self.remaining_frame_count -= 1
        return self.remaining_frame_count > 0, cv2.cvtColor(SCENES[0].rgb, cv2.COLOR_RGB2BGR)

    def release(self):
        self.is_released = True


@pytest.fixture
def webcam(monkeypatch):
    capture = FakeVideoCapture()
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: capture)
    return capture


def test_keyboard_interrupt_ends_a_webcam_run_cleanly(trained_model_directory, webcam):
    def interrupt_third_frame(result):
        if result["frame"] == 2:
            raise KeyboardInterrupt

    report = depthfuse.predict_files("webcam:0", model=trained_model_directory, on_result=interrupt_third_frame)
    assert len(read_overlay_video(report)[1]) == 3
    assert len(read_json_lines(report)) == 3
    assert webcam.is_released


@pytest.mark.usefixtures("webcam")
def test_webcam_frames_are_converted_to_rgb(trained_model_directory, model):
    (result,) = depthfuse.predict_files("webcam:0", model=trained_model_directory, frames=1)["results"]
    expected_labels = [detection.label for detection in model.predict(SCENES[0].rgb).objects]
    assert [detection["label"] for detection in result["objects"]] == expected_labels


@pytest.mark.usefixtures("webcam")
def test_webcam_objects_keep_their_track_ids(trained_model_directory):
    report = depthfuse.predict_files("webcam:0", model=trained_model_directory, frames=4, track=True)
    assert [result["objects"][0]["track_id"] for result in report["results"]] == [1, 1, 1, 1]


def test_video_is_tracked_with_a_trajectory(trained_model_directory):
    Path("poses.txt").write_text("0 0 0 0 0 0 0 1\n0.2 0 0 0 0 0 0 1\n")
    rgb_path = write_video("rgb.mkv", [SCENES[0].rgb] * 4)
    depth_path = write_video("depth.mkv", [SCENES[0].depth_mm] * 4)
    options = {"camera": 60, "depth_unit": "mm", "poses": "poses.txt"}
    report = depthfuse.predict_files(rgb_path, depth_path, model=trained_model_directory, **options)
    has_position = [result["objects"][0]["track_position_m"] is not None for result in read_json_lines(report)]
    assert has_position == [True, True, True, False]


@pytest.mark.usefixtures("webcam")
def test_webcam_run_ends_at_the_frame_limit(trained_model_directory):
    assert depthfuse.predict_files("webcam:0", model=trained_model_directory, frames=2)["frames"] == 2


def test_disconnected_webcam_is_reported_as_an_error(trained_model_directory, webcam):
    webcam.remaining_frame_count = 5
    report = depthfuse.predict_files("webcam:0", model=trained_model_directory)
    assert "stopped sending" in report["errors"][0]["error"]
