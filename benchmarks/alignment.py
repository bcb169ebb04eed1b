"""Measures how often `find_misalignment` reports aligned depth, and depth with a wider field of view.

Each argument is a dataset whose depth is aligned and in millimeters. Its frames are tested singly and in groups of
five, both unchanged and degraded.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from tables import format_milliseconds, print_header, print_row

from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.io.depth_alignment import find_misalignment
from depthfuse.io.depth_units import DepthFormat
from depthfuse.structures import Frame

D435_FOCAL_LENGTH_RATIO = 613 / 390  # of its color camera to its depth camera, at 640x480
D435_SHIFT = 0.01  # as a fraction of the width: the parallax at 1.5 m
GROUP_SIZE = 5


def narrow_field_of_view(frame: Frame) -> Frame:
    """Return `frame` with the image that a D435's color camera would see beside its raw depth."""
    height, width = frame.rgb.shape[:2]
    scale = D435_FOCAL_LENGTH_RATIO
    matrix = np.array([[scale, 0, ((1 - scale) / 2 + D435_SHIFT) * width], [0, scale, (1 - scale) / 2 * height]])
    return replace(frame, rgb=cv2.warpAffine(frame.rgb, matrix, (width, height)).astype(np.uint8))


def darken_image(frame: Frame) -> Frame:
    """Return `frame` with a twentieth of its brightness, and with sensor noise."""
    noise = np.random.default_rng(0).integers(0, 8, frame.rgb.shape, np.uint8)
    return replace(frame, rgb=frame.rgb // 20 + noise)


def blur_image(frame: Frame) -> Frame:
    """Return `frame` with an image that has neither texture nor sharp edges."""
    return replace(frame, rgb=cv2.blur(frame.rgb, (41, 41)).astype(np.uint8))


def keep_scan_lines(frame: Frame) -> Frame:
    """Return `frame` with depth in 4% of its pixels, on lines like those of a lidar."""
    assert frame.depth_m is not None
    depth_m = np.zeros_like(frame.depth_m)
    depth_m[::8, ::3] = frame.depth_m[::8, ::3]
    return replace(frame, depth_m=depth_m)


CONDITIONS: dict[str, Callable[[Frame], Frame]] = {
    "aligned": lambda frame: frame,
    "aligned, dark": darken_image,
    "aligned, blurred": blur_image,
    "aligned, sparse": keep_scan_lines,
    "unaligned, as a D435": narrow_field_of_view,
}


def format_report_count(is_reported: Sequence[bool]) -> str:
    """Return how many of the results are true, out of how many."""
    return f"{sum(is_reported)} of {len(is_reported)}"


def measure_dataset(directory: Path, splits: Sequence[str], stride: int) -> None:
    """Print one row for each condition, for every `stride`-th frame of `splits`, or of a dataset without them."""
    dataset = open_dataset(directory, DatasetReadOptions(depth_format=DepthFormat("mm")), Diagnostics())
    samples = [sample for sample in dataset.samples if sample.split in splits] or dataset.samples
    frame_results: dict[str, list[bool]] = {name: [] for name in CONDITIONS}
    group_results: dict[str, list[bool]] = {name: [] for name in CONDITIONS}
    duration_s = 0.0
    for group in batched(map(dataset.read, samples[::stride]), GROUP_SIZE, strict=False):
        for name, change_frame in CONDITIONS.items():
            frames = [change_frame(frame) for frame in group]
            start_s = time.process_time()
            frame_results[name] += [find_misalignment([frame]) is not None for frame in frames]
            duration_s += time.process_time() - start_s
            group_results[name].append(find_misalignment(frames) is not None)
    frame_time = format_milliseconds(duration_s / sum(map(len, frame_results.values())), decimals=1)
    for name in CONDITIONS:
        counts = map(format_report_count, (frame_results[name], group_results[name]))
        print_row(directory.name, name, *counts, frame_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--splits", nargs="+", default=["test"])
    parser.add_argument("--stride", type=int, default=1)
    options = parser.parse_args()
    print_header("Dataset", "Depth", "Frames reported", f"Groups of {GROUP_SIZE} reported", "CPU time per frame")
    for directory in options.datasets:
        measure_dataset(directory, options.splits, options.stride)


if __name__ == "__main__":
    main()
