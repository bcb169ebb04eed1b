"""Tests whether objects are at rest in the world frame, and holds the positions of those that are.

The measured position is the center of an object's visible part, which shifts with the view: by a meter along a table.
Motion is therefore tested on the depth map, at the anchors that each track stores.
"""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.tracking.anchors import MIN_VISIBLE_COUNT, detect_motion, sample_anchors
from depthfuse.inference.tracking.records import LOG_DISTANCE, LOG_SIZE, Measurements
from depthfuse.inference.tracking.view import View
from depthfuse.structures import DepthMap

MIN_SETTLING_TIME_S = 1.0  # for which the anchors of an object that has moved must hold

_MAX_AREA_GROWTH = 2.0
_MIN_VIOLATION_COUNT = 2  # consecutive frames
_MAX_SETTLING_TIME_S = 20.0
_MAX_REFINEMENT = 0.015  # of the distance: a measurement farther from the rest position is of another part


def update_stationarity(
    tracks: NDArray, measurements: Measurements, is_valid: NDArray, depth_m: DepthMap, view: View, time_s: float
) -> None:
    """Update the stationarity fields of the `tracks` of `measurements`. `is_valid` marks the reliable distances."""
    is_testable, is_violated = detect_motion(tracks, measurements, depth_m, view)
    is_testable &= is_valid
    violation_count = np.where(is_testable, (tracks["violation_count"] + 1) * is_violated, tracks["violation_count"])
    has_moved = violation_count >= _MIN_VIOLATION_COUNT
    tracks["violation_count"] = violation_count * ~has_moved

    # A slow object violates its anchors rarely, and must not count as stationary in between.
    anchor_age_s = time_s - tracks["anchor_time_s"]
    settling_time_s = np.minimum(np.maximum(2 * anchor_age_s, MIN_SETTLING_TIME_S), _MAX_SETTLING_TIME_S)
    np.copyto(tracks["settling_time_s"], settling_time_s, where=has_moved)
    is_new = is_valid & np.isnan(anchor_age_s)
    has_settled = is_testable & ~is_violated & (anchor_age_s >= tracks["settling_time_s"])
    starts_rest = is_new | (has_settled & ~tracks["is_stationary"])
    tracks["is_stationary"] = (tracks["is_stationary"] | starts_rest) & ~has_moved
    positions_m = view.transform_to_world(measurements.position_m.T).T
    tracks["rest_position_m"][starts_rest] = positions_m[starts_rest]
    tracks["rest_sample_count"][starts_rest] = 0
    _refine_rest_positions(tracks, positions_m, measurements.distance_m)

    # The anchors are replaced if they cannot be tested, or if they cover only a small part of what is now visible.
    log_areas = measurements.values[:, LOG_SIZE].sum(axis=1) + 2 * measurements.values[:, LOG_DISTANCE]
    has_grown = ~is_violated & (log_areas > tracks["anchor_log_area"] + np.log(_MAX_AREA_GROWTH))
    indices = (has_moved | (is_valid & (has_grown | ~is_testable))).nonzero()[0]
    if indices.size:
        tracks["bounds_m"][has_moved | is_new] = np.nan
        tracks["anchor_time_s"][indices] = time_s
        tracks["anchor_log_area"][indices] = log_areas[indices]
        sample_anchors(tracks, measurements, indices, depth_m, view)
        _extend_bounds(tracks, indices)
        # With too few anchors, motion would go unnoticed.
        tracks["is_stationary"][indices] &= tracks["is_surface_anchor"][indices].sum(axis=1) >= MIN_VISIBLE_COUNT


def _extend_bounds(tracks: NDArray, indices: NDArray) -> None:
    """Extend the bounds of the tracks at `indices` to their anchors, which may be on newly visible parts."""
    anchors_m = np.where(tracks["is_surface_anchor"][indices, None], tracks["anchors_m"][indices], np.nan)
    bounds_m = tracks["bounds_m"]
    bounds_m[indices, 0] = np.fmin(bounds_m[indices, 0], np.fmin.reduce(anchors_m, axis=2))
    bounds_m[indices, 1] = np.fmax(bounds_m[indices, 1], np.fmax.reduce(anchors_m, axis=2))


def _refine_rest_positions(tracks: NDArray, positions_m: NDArray, distances_m: NDArray) -> None:
    """Average the measurements that are near the rest position, which reduces their noise."""
    offsets_m = positions_m - tracks["rest_position_m"]
    is_near = np.abs(offsets_m).max(axis=1) < _MAX_REFINEMENT * distances_m
    tracks["rest_sample_count"] += is_near
    steps_m = offsets_m / np.maximum(tracks["rest_sample_count"], 1)[:, None]
    tracks["rest_position_m"] += np.where(is_near[:, None], steps_m, 0)
