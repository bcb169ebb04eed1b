"""Numbered frames for recordings, and functions that read a recording as `predict` and `extract` do."""

from pathlib import Path

import numpy as np

from depthfuse import Camera
from depthfuse.inference.sources.frame_reader import FrameReader
from depthfuse.inference.sources.opening import open_source
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions
from depthfuse.options.groups import RecordingOptions

CAMERA = Camera(60.0, 60.0, 31.5, 23.5, 64, 48)

_NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def create_frame(index):
    """Return RGB whose first pixel is `index`, and depth of 1000 + `index` mm."""
    rgb = np.roll(_NOISE, index, axis=1) + np.uint8(index % 256)
    rgb[0, 0] = index % 256
    return rgb, np.full((48, 64), 1000 + index, np.uint16)


def create_frames(count):
    return [create_frame(index) for index in range(count)]


def read_inputs(path, use_depth=True, **options):
    with open_source(Path(path), RecordingOptions(**options), use_depth=use_depth) as source:
        return list(source.frames)


def read_frames(path, use_depth=True, **options):
    """Return the valid frames, which are decoded after the recording is closed."""
    depth_format = DepthFormat.from_options(RecordingOptions(**options))
    reader = FrameReader(Path(path), FrameReadOptions(depth_format=depth_format))
    return [reader.read_frame(item) for item in read_inputs(path, use_depth, **options) if not item.error_message]


def read_index_pairs(path, **options):
    """Return the indices that `create_frame` has stored in each frame's color and depth."""
    return [
        (int(frame.rgb[0, 0, 0]), None if frame.depth_m is None else round(1000 * frame.depth_m[24, 32]) - 1000)
        for frame in read_frames(path, **options)
    ]


def list_equal_pairs(count):
    return [(index, index) for index in range(count)]
