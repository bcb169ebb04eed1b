"""Computes N objects' distances from S samples of each one's depth, without the background that a mask includes.

These functions use only the array API standard, and no shape depends on a value. `predict` calls them with NumPy
arrays, and `export` with ndonnx's, which record the operations as ONNX nodes.
"""

import math
from typing import Any

import numpy as np

type Array = Any  # of any library that implements the array API standard

SAMPLE_COUNT = 512
# One sample in each stratum, at an offset from the golden ratio's sequence, which does not alias with a mask's width.
SAMPLE_FRACTIONS = np.array([(index + index * 0.618034 % 1) / SAMPLE_COUNT for index in range(SAMPLE_COUNT)], "f4")

_OUTLINE_FRACTION = 0.05  # of the square root of a mask's area: the width of the band that may be background
_MIN_OUTLINE_WIDTH = 2
_MIN_INTERIOR_FRACTION = 0.2  # of the samples; a thinner mask has no interior that represents it
_MAX_OUTLINE_SLOPE = 3.0  # depth over lateral distance, by which the outline may exceed the interior's depth range
_MAX_GAP_RATIO = 0.5  # a larger gap in depth, relative to the object's lateral size, separates another surface
_MIN_RELATIVE_GAP = 0.03
_OUTLIER_FRACTION = 0.01  # of the interior's samples, at each end of their depth range
_GAP_SAMPLE_COUNT = 20  # background samples that may lie within a gap behind the object
_MAX_BACKGROUND_FRACTION = 0.2  # of the interior that such a gap may remove; more would shift the median


def compute_outline_widths(areas: Array) -> Array:
    """Return the widths of the masks' outlines, as whole float32 numbers. They and `areas` are in pixels."""
    xp = areas.__array_namespace__()
    return xp.maximum(xp.round(_OUTLINE_FRACTION * xp.sqrt(areas)), _MIN_OUTLINE_WIDTH)


def find_inliers(depth_m: Array, is_interior: Array, areas: Array, pixel_angle: Array) -> Array:
    """Return (N, S) whether each sample's depth is consistent with that of its mask's interior.

    Args:
        depth_m: (N, S) float32, with each row sorted.
        is_interior: (N, S) whether a sample is at least `compute_outline_widths` away from its mask's outline.
        areas: (N, 1) float32, the masks' pixel counts.
        pixel_angle: The angle in radians between adjacent pixels.
    """
    xp = depth_m.__array_namespace__()
    is_thin = _count_true(is_interior) < math.ceil(_MIN_INTERIOR_FRACTION * SAMPLE_COUNT)
    max_ratios = 1 + xp.maximum(_MAX_GAP_RATIO * xp.sqrt(areas) * pixel_angle, _MIN_RELATIVE_GAP)
    near_m, far_m = find_surface_ranges(depth_m, is_interior | is_thin, max_ratios)
    tolerances = 1 + _MAX_OUTLINE_SLOPE * pixel_angle * compute_outline_widths(areas)
    return (near_m / tolerances <= depth_m) & (depth_m <= far_m * tolerances)


def find_surface_ranges(depth_m: Array, is_selected: Array, max_ratios: Array) -> tuple[Array, Array]:
    """Return the (N, 1) near and far bounds of the surface that contains the median of the selected (N, S) depths.

    A gap, across which the depth grows by more than the (N, 1) factors `max_ratios`, ends the surface. In the farthest
    fifth, a gap may contain some samples, because a floor that is visible through an object adjoins it in depth.
    """
    xp = depth_m.__array_namespace__()
    sorted_m = xp.sort(xp.where(is_selected, depth_m, math.inf))
    counts = xp.astype(_count_true(is_selected), xp.float32)
    indices = xp.arange(SAMPLE_COUNT, dtype=xp.float32)

    def get_depths(float_indices: Array) -> Array:
        return xp.take_along_axis(sorted_m, xp.astype(float_indices, xp.int64), axis=1)

    def find_gap_starts(span: int, min_indices: Array) -> Array:
        """Return the first index from `min_indices` on with a gap in the next `span` samples, else the last index."""
        starts = indices[:-span]
        is_gap = (sorted_m[:, span:] > sorted_m[:, :-span] * max_ratios) & (starts < counts - span)
        return _find_minima(xp.where(is_gap & (starts >= min_indices), starts, counts - 1))

    median_indices = xp.floor((counts - 1) / 2)
    outlier_counts = xp.floor(_OUTLIER_FRACTION * counts)
    follows_near_gap = (sorted_m[:, 1:] > sorted_m[:, :-1] * max_ratios) & (indices[1:] <= median_indices)
    first_indices = -_find_minima(-xp.where(follows_near_gap, indices[1:], outlier_counts))
    last_indices = xp.minimum(find_gap_starts(1, median_indices), counts - 1 - outlier_counts)

    # Such a gap is detected up to _GAP_SAMPLE_COUNT samples early. Those remain if they are at least half as dense as
    # the samples before them.
    sparse_starts = find_gap_starts(_GAP_SAMPLE_COUNT, (1 - _MAX_BACKGROUND_FRACTION) * counts)
    limits_m = 3 * get_depths(sparse_starts) - 2 * get_depths(sparse_starts - _GAP_SAMPLE_COUNT)
    return get_depths(first_indices), xp.minimum(get_depths(last_indices), limits_m)


def compute_medians(depth_m: Array, weights: Array) -> Array:
    """Return the (N,) medians of the sorted rows of `depth_m`, with the (N, S) float32 `weights`."""
    xp = depth_m.__array_namespace__()
    cumulative_weights = xp.cumulative_sum(weights, axis=1)
    # The lower median, because the mean of the two middle values can lie in a gap between two surfaces.
    indices = _count_true(cumulative_weights < cumulative_weights[:, -1:] / 2)
    return xp.take_along_axis(depth_m, indices, axis=1)[:, 0]


def compute_depth_ranges(depth_m: Array, is_inlier: Array) -> Array:
    """Return the (N, 2) minimum and maximum of the inliers among the sorted rows of `depth_m`."""
    xp = depth_m.__array_namespace__()
    first_indices = xp.argmax(xp.astype(is_inlier, xp.float32), axis=1, keepdims=True)
    last_indices = first_indices + _count_true(is_inlier) - 1
    return xp.take_along_axis(depth_m, xp.concat([first_indices, last_indices], axis=1), axis=1)


def _find_minima(values: Array) -> Array:
    """Return the (N, 1) minimum of each row. ndonnx's `min` would add control flow to the graph."""
    xp = values.__array_namespace__()
    return xp.take_along_axis(values, xp.argmin(values, axis=1, keepdims=True), axis=1)


def _count_true(flags: Array) -> Array:
    """Return the (N, 1) int64 number of true values in each row."""
    return flags.__array_namespace__().count_nonzero(flags, axis=1, keepdims=True)
