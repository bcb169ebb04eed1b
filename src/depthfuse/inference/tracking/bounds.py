"""Matches a stationary track to any part of its object, by the object's bounds in the world frame.

Without a reliable distance, the detection's ray must hit the bounds. It may then show an object behind them, so the
match is unconfirmed until a distance lies within them.
"""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.tracking.kalman import VALUE
from depthfuse.inference.tracking.records import CENTER, LOG_DISTANCE, MEASURED_DEPTH, Measurements
from depthfuse.inference.tracking.view import View

_BOUNDS_SCORE = 2.0  # of a detection within the bounds of a stationary track of its class
_BOUNDS_MARGIN = 0.25  # of the longest side of the bounds


def find_unconfirmed_tracks(tracks: NDArray) -> NDArray:
    """Return which `tracks` were matched by their bounds, and have not accepted a distance since."""
    return tracks["is_stationary"] & np.isnan(tracks["state"][:, VALUE, LOG_DISTANCE])


def intersect_bounds(tracks: NDArray, measurements: Measurements, distance_m: NDArray, view: View) -> NDArray:
    """Return for (tracks, detections) whether the box's center at `distance_m`, or its ray if NaN, is in the bounds."""
    rays = view.rotation @ view.unproject_pixels(measurements.values[:, CENTER].T, np.ones((1, len(distance_m))))
    bounds_m = tracks["bounds_m"] - view.translation_m.T
    bounds_m += _BOUNDS_MARGIN * np.diff(bounds_m, axis=1).max(axis=2, keepdims=True) * ((-1,), (1,))
    with np.errstate(divide="ignore", invalid="ignore"):  # a ray may be parallel to an axis
        low_m, high_m = bounds_m.transpose(1, 2, 0)[..., None] / rays[:, None]  # (3, tracks, detections) depths
    entry_m = np.maximum(np.minimum(low_m, high_m).max(axis=0), np.fmax(distance_m, 0))
    exit_m = np.minimum(np.maximum(low_m, high_m).min(axis=0), np.fmin(distance_m, np.inf))
    return entry_m <= exit_m


def apply_bounds(scores: NDArray, tracks: NDArray, measurements: Measurements, view: View) -> NDArray:
    """Return `scores` with a minimum for each detection in the bounds of a stationary track of its class.

    An unconfirmed track has a score of 0 for each detection that a reliable distance places outside its bounds.
    """
    is_unconfirmed = find_unconfirmed_tracks(tracks)
    if not is_unconfirmed.any() and (scores[tracks["parent_id"] == 0] > _BOUNDS_SCORE).any(axis=0).all():
        return scores
    distance_m = np.where(measurements.is_marginal, np.nan, measurements.distance_m)
    is_inside = intersect_bounds(tracks, measurements, distance_m, view)
    is_reliable = ~measurements.is_marginal & (measurements.depth_rank == MEASURED_DEPTH)
    scores = np.where(is_unconfirmed[:, None] & is_reliable & ~is_inside, 0, scores)
    is_candidate = tracks["is_stationary"][:, None] & (tracks["label_hash"][:, None] == measurements.label_hash)
    return np.fmax(scores, _BOUNDS_SCORE * (is_candidate & is_inside))
