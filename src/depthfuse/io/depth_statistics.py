"""Summarizes a depth map from a sample of its pixels."""

import math

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import DepthMap, Frame

MAX_SAMPLE_COUNT = 2_000_000  # a `sample_count` that selects every pixel of an image up to this size
_MIN_VALID_FRACTION = 0.001  # a projected 16-beam lidar has several times as many valid pixels


def has_depth_readings(frame: Frame) -> bool:
    """Return whether the sensor has delivered depth: more than a few valid pixels, before any limit."""
    depth_m = frame.sensor_depth_m
    if depth_m is None:
        return False
    min_pixel_count = _MIN_VALID_FRACTION * depth_m.size
    # A few rows decide it for dense depth.
    return any(np.count_nonzero(rows) > min_pixel_count for rows in (depth_m[::64], depth_m))


def sample_valid_depth(depth_m: DepthMap, sample_count: int) -> NDArray[np.float32]:
    """Return the sorted valid values among about `sample_count` pixels on a regular grid."""
    stride = math.isqrt(depth_m.size // sample_count) | 1
    sample = depth_m[::stride, ::stride]
    valid_m = sample[sample > 0]
    if valid_m.size < sample.size / 20:  # the grid can miss very sparse depth
        valid_m = depth_m[depth_m > 0]
    valid_m.sort()
    return valid_m


def compute_median_depth(depth_m: DepthMap, sample_count: int = 10_000) -> float | None:
    """Return the median in meters of `sample_valid_depth`, or None if no pixel is valid."""
    valid_m = sample_valid_depth(depth_m, sample_count)
    return float(valid_m[valid_m.size // 2]) if valid_m.size else None
