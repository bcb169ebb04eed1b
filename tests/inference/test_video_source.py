"""The pairing of a video's frames with their depth, and the names that open a webcam."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from depthfuse.errors import FileError
from depthfuse.inference.sources.video import is_stream, open_stream
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions, read_frame

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
INDICES_WITH_GAP = [*range(5), *range(11, 20)]


def write_indexed_video(name, indices, codec="ffv1", options=None, container_options=None, has_audio=False):
    """Write a 10 Hz video. A depth frame has the value of its index, and a color frame ten times that, at the top."""
    is_depth = name.startswith("depth")
    with av.open(name, "w", options=container_options) as container:
        stream = container.add_stream(codec, 10, options)
        stream.cctx.height, stream.cctx.width = NOISE.shape
        stream.cctx.pix_fmt = "gray16le" if is_depth else "yuv420p"
        if has_audio:
            audio_stream = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 80), np.int16), "s16", "mono")
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux(audio_stream.encode(silence))
        for index in indices:
            pixels = NOISE.astype(np.uint16 if is_depth else np.uint8)
            pixels[:32] = index if is_depth else 10 * index
            frame = av.VideoFrame.from_ndarray(pixels, "gray16le" if is_depth else "gray")
            frame.pts = index
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def read_inputs(video, depth):
    with open_stream(video, depth, use_depth=True) as source:
        return list(source.frames)


def get_index_pairs(inputs):
    """Return the (color index, depth index) of each input, as `write_indexed_video` has stored them."""
    return [(round(frame.image.pixels[0, 0, 1] / 10), int(frame.depth[0, 0])) for frame in inputs]


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("ffv1", None),
        ("h264", {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}),
        ("mpeg4", {"bf": "2", "qmin": "1", "qmax": "1"}),
    ],
)
def test_avi_with_dropped_frames_is_paired_by_time(codec, options):
    video = write_indexed_video("rgb.avi", INDICES_WITH_GAP, codec, options)
    inputs = read_inputs(video, write_indexed_video("depth.mkv", range(20)))
    assert get_index_pairs(inputs) == [(index, index) for index in INDICES_WITH_GAP]


def test_avi_with_dropped_first_frames_is_paired_by_time():
    with av.open(write_indexed_video("source.avi", range(6, 10), "mjpeg", {"strict": "-1"})) as source:
        stream = source.streams.video[0]
        payloads = [bytes(packet) for packet in source.demux() if packet.size]
        with av.open("rgb.avi", "w") as container:
            output_stream = container.add_stream_from_template(stream)
            output_stream.time_base = Fraction(1, 10)
            for index, payload in enumerate([b""] * 6 + payloads):  # a dropped frame is an empty chunk
                packet = av.Packet(payload)
                packet.stream = output_stream
                packet.time_base = Fraction(1, 10)
                packet.dts = packet.pts = index
                container.mux(packet)
    inputs = read_inputs(Path("rgb.avi"), write_indexed_video("depth.mkv", range(10)))
    assert get_index_pairs(inputs) == [(index, index) for index in range(6, 10)]


def test_depth_avi_with_dropped_frames_has_dropouts():
    inputs = read_inputs(write_indexed_video("rgb.mkv", range(20)), write_indexed_video("depth.avi", INDICES_WITH_GAP))
    assert [frame.frame_index for frame in inputs if frame.depth is not None] == INDICES_WITH_GAP


@pytest.mark.parametrize(("file_count", "expected"), [(20, INDICES_WITH_GAP), (14, list(range(14)))])
def test_depth_files_of_an_avi_may_count_its_dropped_frames(file_count, expected):
    Path("depth").mkdir()
    for index in range(file_count):
        cv2.imwrite(f"depth/{index}.png", np.ones((3, 4), np.uint16))
    inputs = read_inputs(write_indexed_video("rgb.avi", INDICES_WITH_GAP), Path("depth"))
    assert [int(frame.depth.stem) for frame in inputs] == expected


@pytest.mark.parametrize("depth_count", [23, 27])
@pytest.mark.parametrize("has_audio", [False, True])
def test_videos_of_different_durations_are_rejected(depth_count, has_audio):
    video = write_indexed_video("rgb.mkv", [0, 1, 24], has_audio=has_audio)
    with pytest.raises(FileError, match=r"depth\.mkv lasts .* rgb\.mkv lasts 2\.50 s"):
        read_inputs(video, write_indexed_video("depth.mkv", range(depth_count)))


def test_depth_video_may_lack_the_last_frame():
    inputs = read_inputs(write_indexed_video("rgb.mkv", range(4)), write_indexed_video("depth.mkv", range(3)))
    assert [frame.depth is None for frame in inputs] == [False, False, False, True]
    assert inputs[-1].error_message is None


@pytest.mark.parametrize("truncated_name", ["rgb.mkv", "depth.mkv", "rgb.avi", "depth.avi"])
def test_truncated_video_yields_the_paired_frames_and_then_an_error(truncated_name):
    suffix = Path(truncated_name).suffix
    video = write_indexed_video(f"rgb{suffix}", range(25))
    depth = write_indexed_video(f"depth{suffix}", range(25))
    truncate_file(Path(truncated_name))
    *inputs, error_input = read_inputs(video, depth)
    assert get_index_pairs(inputs[:10]) == [(index, index) for index in range(10)]
    assert truncated_name in error_input.error_message


def test_unfinished_depth_recording_ends_with_an_error():
    depth = write_indexed_video("depth.mkv", range(10), container_options={"live": "1"})
    *inputs, error_input = read_inputs(write_indexed_video("rgb.mkv", range(20)), depth)
    assert get_index_pairs(inputs[:10]) == [(index, index) for index in range(10)]
    assert "depth.mkv ends after 1.00 s" in error_input.error_message


def write_oriented_video(name, pixels, degrees, is_mirrored):
    """Write one frame that is displayed rotated counterclockwise by `degrees`, and then mirrored."""
    pixel_format = "gray16be" if pixels.ndim == 2 else "rgb24"
    with av.open(name, "w") as container:
        stream = container.add_stream("png", 10)
        stream.cctx.height, stream.cctx.width = pixels.shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)))
        container.mux(stream.encode())
    return Path(name)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("depth_matrix", ["none", "same", "other"])
def test_display_matrix_is_applied_to_color_and_depth(degrees, is_mirrored, depth_matrix):
    displayed = np.rot90(NOISE, degrees // 90)
    if is_mirrored:
        displayed = np.fliplr(displayed)
    video = write_oriented_video("rgb.mov", np.dstack([NOISE] * 3), degrees, is_mirrored)
    depth_arguments = {
        "none": (NOISE.astype(np.uint16), 0, False),
        "same": (NOISE.astype(np.uint16), degrees, is_mirrored),
        "other": (np.fliplr(displayed).astype(np.uint16), 0, True),
    }
    (frame_input,) = read_inputs(video, write_oriented_video("depth.mov", *depth_arguments[depth_matrix]))
    frame = read_frame(frame_input.image, frame_input.depth, FrameReadOptions(depth_format=DepthFormat("cm")))
    np.testing.assert_array_equal(frame.rgb[..., 0], displayed)
    np.testing.assert_allclose(frame.depth_m, displayed / 100, rtol=1e-6)


@pytest.mark.parametrize("name", ["0", "00", "webcam", "webcam1", "webcam:", "/dev/video"])
def test_missing_path_is_not_a_webcam(name):
    assert not is_stream(Path(name))


@pytest.mark.parametrize(("name", "expected_index"), [("webcam:0", 0), ("/dev/video912", 912)])
def test_webcam_name_selects_the_device_index(monkeypatch, name, expected_index):
    def raise_index(index):
        raise LookupError(index)

    monkeypatch.setattr(cv2, "VideoCapture", raise_index)
    with pytest.raises(LookupError, match=f"^{expected_index}$"):
        read_inputs(Path(name), None)


@pytest.mark.parametrize(("name", "depth_name"), [("rgb.mkv", "depth.mkv"), ("hall.mkv", "hall_depth.mkv")])
def test_depth_video_beside_a_video_is_named_and_not_read(name, depth_name, caplog):
    write_indexed_video(depth_name, range(3))
    assert read_inputs(write_indexed_video(name, range(3), "h264"), None)[0].depth is None
    assert f"{depth_name} is not read" in caplog.text
