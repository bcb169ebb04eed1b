"""Compares the throughput of `depthfuse predict` on a large directory and on a long video with that of the model only.

Run it on an idle machine.
"""

import argparse
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from inputs import ArrayPair, PathPair, build_predict_arguments, list_path_pairs, read_pair
from PIL import Image
from tables import print_header, print_row
from timing import CommandResult, measure_duration_s, run_command

import depthfuse

FRAME_COUNTS = (50, 500)  # the throughput is measured on the last; peak memory on both
MODEL_FRAME_COUNT = 50  # approximate
WARMUP_FRAME_COUNT = 5
FRAME_RATE = 30


class VideoFormat(NamedTuple):
    """The encoder settings of one video file."""

    codec: str
    array_format: str  # FFmpeg's pixel format of the input arrays
    stream_format: str  # FFmpeg's pixel format in the file
    codec_options: dict[str, str]


RGB_FORMAT = VideoFormat("h264", "rgb24", "yuv420p", {"preset": "superfast"})
DEPTH_FORMAT = VideoFormat("ffv1", "gray16le", "gray16le", {})


def write_directories(path_pairs: Sequence[PathPair], output_directory: Path) -> PathPair:
    """Write numbered symbolic links to `path_pairs`, and return the directories of the images and the depth maps."""
    directories = (output_directory / "rgb", output_directory / "depth")
    for directory, paths in zip(directories, zip(*path_pairs, strict=True), strict=True):
        directory.mkdir()
        for frame_index, path in enumerate(paths):
            (directory / f"{frame_index:05d}{path.suffix}").symlink_to(path.resolve())
    return directories


def write_video(frame_paths: Sequence[Path], output_path: Path, video_format: VideoFormat) -> None:
    """Encode the 640x480 image files `frame_paths` as one video."""
    with av.open(output_path, "w") as container:
        stream: Any = container.add_stream(video_format.codec, FRAME_RATE, video_format.codec_options)
        stream.cctx.width = 640
        stream.cctx.height = 480
        stream.cctx.pix_fmt = video_format.stream_format
        for frame_index, path in enumerate(frame_paths):
            frame = av.VideoFrame.from_ndarray(np.asarray(Image.open(path)), video_format.array_format)
            frame.pts = frame_index
            frame.time_base = Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_videos(path_pairs: Sequence[PathPair], output_directory: Path) -> PathPair:
    """Write a color video and a depth video, and return their paths.

    Consecutive frames show different scenes, which is the worst case for both codecs.
    """
    image_paths, depth_paths = zip(*path_pairs, strict=True)
    rgb_video_path = output_directory / "rgb.mp4"
    depth_video_path = output_directory / "depth.mkv"
    write_video(image_paths, rgb_video_path, RGB_FORMAT)
    write_video(depth_paths, depth_video_path, DEPTH_FORMAT)
    return rgb_video_path, depth_video_path


def measure_model_latency_s(model: depthfuse.Model, array_pairs: Sequence[ArrayPair]) -> float:
    """Return the mean duration of `model.predict` on decoded frames."""

    def predict_all_frames() -> None:
        for rgb, depth_mm in array_pairs:
            model.predict(rgb, depth_mm, depth_unit="mm")

    return measure_duration_s(predict_all_frames) / len(array_pairs)


def run_with_temporary_output(arguments: Sequence[object]) -> CommandResult:
    """Run `depthfuse ARGUMENTS`, and delete its outputs."""
    with tempfile.TemporaryDirectory() as directory:
        return run_command(*arguments, "--out", directory)


def print_throughput_header(frame_counts: Sequence[int]) -> None:
    """Print the header for the rows of `print_throughput_row`."""
    memory_titles = [f"Peak memory, {frame_count} frames" for frame_count in frame_counts]
    print_header("Input", "Model only, frames/s", "Command, frames/s", "Ratio", *memory_titles)


def print_throughput_row(
    label: str, model: depthfuse.Model, array_pairs: Sequence[ArrayPair], argument_lists: Sequence[Sequence[object]]
) -> None:
    """Run `depthfuse` with each of `argument_lists`, and compare the last one's rate with that of `model`."""
    measure_model_latency_s(model, array_pairs[:WARMUP_FRAME_COUNT])
    # The model is measured before and after the commands, to cancel a drift in the machine's speed.
    latency_before_s = measure_model_latency_s(model, array_pairs)
    results = [run_with_temporary_output(arguments) for arguments in argument_lists]
    latency_after_s = measure_model_latency_s(model, array_pairs)

    model_rate = 2 / (latency_before_s + latency_after_s)
    command_rate = results[-1].report["frames"] / results[-1].duration_s
    rate_cells = [f"{model_rate:.1f}", f"{command_rate:.1f}", f"{command_rate / model_rate:.0%}"]
    print_row(label, *rate_cells, *(f"{result.peak_memory_mb:.0f} MB" for result in results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--frames", type=int, nargs=2, default=FRAME_COUNTS, help="the rate is that of the second")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    path_pairs = list_path_pairs(options.nyuv2, "test")
    model = depthfuse.load("indoor", threads=options.threads)
    array_pairs = [read_pair(paths) for paths in path_pairs[:: len(path_pairs) // MODEL_FRAME_COUNT]]

    print_throughput_header(options.frames)
    for label, write_source in (("Directory", write_directories), ("Video", write_videos)):
        with tempfile.TemporaryDirectory() as directory:
            argument_lists = []
            for frame_count in options.frames:
                source_directory = Path(tempfile.mkdtemp(dir=directory))
                source = write_source(list(islice(cycle(path_pairs), frame_count)), source_directory)
                argument_lists.append(build_predict_arguments(source, options.threads))
            print_throughput_row(label, model, array_pairs, argument_lists)


if __name__ == "__main__":
    main()
