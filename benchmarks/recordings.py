"""Times `predict`, with and without tracking, and `extract` on a recording whose depth needs reprojection.

The recording is 640x480, with raw color and depth, and takes 1.5 MB a frame in the temporary directory. Run it on an
idle machine.
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from inputs import ArrayPair, read_pair
from scipy.spatial.transform import Rotation
from streaming import FRAME_COUNTS, FRAME_RATE, MODEL_FRAME_COUNT, print_throughput_header, print_throughput_row
from tables import print_header, print_row
from timing import measure_interfaces

import depthfuse
from depthfuse.io.calibration import DepthCamera
from depthfuse.io.depth_registration import register_depth
from depthfuse.io.orientation import resize_nearest

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from bag_writers import write_rgbd_recording

# The color camera is that of 7-Scenes, with a typical distortion, which is the slower case of reprojection.
COLOR_CAMERA = depthfuse.Camera(585, 585, 320, 240, 640, 480, distortion=(-0.055, 0.065, -0.0005, 0.0005, -0.02))
DEPTH_CAMERA = depthfuse.Camera(570, 570, 322, 238, 640, 480)
DEPTH_TO_COLOR = np.eye(4)
DEPTH_TO_COLOR[:3, :3] = Rotation.from_euler("xyz", [0.2, 0.7, 0.6], degrees=True).as_matrix()
DEPTH_TO_COLOR[:3, 3] = [0.025, 0.001, 0.001]
SELECTED_FRAME_COUNT = 10


def render_in_depth_camera(depth_mm: np.ndarray) -> np.ndarray:
    """Return aligned depth as `DEPTH_CAMERA` would measure it, so that reprojection restores the alignment."""
    color_to_depth = tuple(np.linalg.inv(DEPTH_TO_COLOR)[:3].ravel())
    rendered_mm = 1000 * register_depth(
        depth_mm / np.float32(1000), DepthCamera(COLOR_CAMERA, color_to_depth), DEPTH_CAMERA
    )
    return np.rint(resize_nearest(rendered_mm, depth_mm.shape)).astype(np.uint16)


def write_recording(array_pairs: Sequence[ArrayPair], frame_count: int, path: Path) -> Path:
    """Write a recording that repeats `array_pairs`, whose depth is aligned, with depth in another camera's view."""
    frames = [(rgb, render_in_depth_camera(depth_mm)) for rgb, depth_mm in array_pairs[:frame_count]]
    return write_rgbd_recording(
        path,
        islice(cycle(frames), frame_count),
        COLOR_CAMERA,
        depth_camera=DEPTH_CAMERA,
        depth_to_color=DEPTH_TO_COLOR,
        period_ns=10**9 // FRAME_RATE,
    )


def read_kitchen(directory: Path) -> list[ArrayPair]:
    """Return the frames of a 7-Scenes sequence, with 0 for invalid depth."""
    image_paths = sorted(directory.glob("*.color.*"))[:MODEL_FRAME_COUNT]
    pairs = [read_pair((path, directory / f"{path.name.partition('.')[0]}.depth.png")) for path in image_paths]
    return [(rgb, np.where(depth_mm == 65535, 0, depth_mm)) for rgb, depth_mm in pairs]


def print_extraction_table(path_by_frame_count: Mapping[int, Path], thread_count: int) -> None:
    """Print the duration of `extract` on each recording, for all of its frames and for a selection."""
    print_header("`extract`", "Command", "Peak memory", "Python function")
    for (frame_count, path), selected_count in product(path_by_frame_count.items(), (None, SELECTED_FRAME_COUNT)):
        flags = ["--threads", thread_count]
        if selected_count is not None:
            flags += ["--frames", selected_count]
        extract = partial(depthfuse.extract, path, frames=selected_count, threads=thread_count)
        label = f"{selected_count or 'All'} of {frame_count} frames"
        print_row(label, *measure_interfaces(["extract", path, *flags], extract))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitchen", type=Path, help="a sequence of 7-Scenes")
    parser.add_argument("--model", default="indoor")
    parser.add_argument("--format", choices=["bag", "db3", "mcap"], default="bag")
    parser.add_argument("--frames", type=int, nargs=2, default=FRAME_COUNTS, help="the rate is that of the second")
    parser.add_argument("--only", help="the outputs to write instead of the default ones")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    array_pairs = read_kitchen(options.kitchen)[: max(options.frames)]
    model = depthfuse.load(options.model, threads=options.threads)
    flags = ["--model", options.model, "--threads", options.threads]
    if options.only:
        flags += ["--only", options.only]
    with tempfile.TemporaryDirectory() as directory:
        path_by_frame_count = {
            frame_count: write_recording(array_pairs, frame_count, Path(directory, f"{frame_count}.{options.format}"))
            for frame_count in options.frames
        }
        print_throughput_header(options.frames)
        for label, tracking_flags in (("Recording", []), ("Recording, with `--track`", ["--track"])):
            argument_lists = [["predict", path, *flags, *tracking_flags] for path in path_by_frame_count.values()]
            print_throughput_row(label, model, array_pairs, argument_lists)
        print_extraction_table(path_by_frame_count, options.threads)


if __name__ == "__main__":
    main()
