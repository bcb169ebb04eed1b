"""Anchors: points in the world frame on and around an object, at which later depth maps show whether it has moved.

They lie on a grid over the object's box. The outer ring is just outside the box, and the next ring just inside.
"""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.tracking.records import ANCHOR_GRID_SIZE, Measurements
from depthfuse.inference.tracking.view import View
from depthfuse.io.projection import project_points
from depthfuse.structures import DepthMap

MIN_VISIBLE_COUNT = 4  # of the anchors on an object's surface, for a test


def _create_grid(steps: NDArray) -> NDArray:
    return np.reshape(np.meshgrid(steps, steps), (2, -1))


_GRID_FRACTIONS = _create_grid(np.pad(np.linspace(0, 1, ANCHOR_GRID_SIZE - 2), 1, "edge"))  # of the box
_GRID_MARGINS = _create_grid(np.array([-1, 1, *[0] * (ANCHOR_GRID_SIZE - 4), -1, 1]))
_IS_INSIDE = np.pad(np.ones((ANCHOR_GRID_SIZE - 2,) * 2, bool), 1).ravel()
_CENTER_INDEX = ANCHOR_GRID_SIZE**2 // 2
# The midpoints of the outer ring, as [[left, top], [right, bottom]].
_SIDE_INDICES = _CENTER_INDEX + ANCHOR_GRID_SIZE // 2 * np.outer((-1, 1), (1, ANCHOR_GRID_SIZE))
_NEIGHBOR_OFFSETS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
_SIDE_AXES = np.array([0, 1])
_SIDE_SIGNS = np.array([[-1], [1]])
# The neighbors that an object need not reach to enter an anchor. In the outer ring, the outward one suffices.
_IS_OPTIONAL = ~_IS_INSIDE & (_NEIGHBOR_OFFSETS @ (_GRID_FRACTIONS - 0.5) < 0.5)[:, None]

# These three are fractions of the distance, and so of the focal length in the image.
_MARGIN = 0.0075  # between a ring and the box, and between an anchor and the neighbors that it is compared with
_DEPTH_TOLERANCE = 0.015
_MAX_DRIFT = 0.05
_DRIFT_FRACTION = 0.15  # of the camera's motion, with which the errors of the pose and of the calibration grow
_BOX_NOISE = 0.05  # of the box's side
_MAX_VACATED_FRACTION = 0.35
_MIN_CHANGED_COUNT = 5


def sample_anchors(
    tracks: NDArray, measurements: Measurements, indices: NDArray, depth_m: DepthMap, view: View
) -> None:
    """Replace the anchors of the `tracks` at `indices`."""
    top_left, bottom_right = measurements.corners[indices, ..., None].swapaxes(0, 1)
    pixels_xy = top_left + _GRID_FRACTIONS * (bottom_right - top_left) + _GRID_MARGINS * (_MARGIN * view.camera.fx)
    columns, rows = pixels_xy.astype(np.intp).swapaxes(0, 1)
    surface_depth_m = depth_m.take(np.ravel_multi_index((rows, columns), depth_m.shape, mode="clip"))
    min_depth_m, max_depth_m = measurements.depth_range_m[indices].T[..., None]
    is_surface = _IS_INSIDE & (surface_depth_m >= min_depth_m) & (surface_depth_m <= max_depth_m)
    distance_m = measurements.distance_m[indices, None]
    anchor_depth_m = np.where(is_surface, surface_depth_m, distance_m)
    anchor_depth_m[:, _SIDE_INDICES] = np.where(measurements.is_truncated[indices], np.nan, distance_m[..., None])
    points_m = view.unproject_pixels(pixels_xy, anchor_depth_m[:, None])
    tracks["anchors_m"][indices] = view.transform_to_world(points_m)
    tracks["anchor_center_m"][indices] = points_m[..., _CENTER_INDEX]
    tracks["is_surface_anchor"][indices] = is_surface
    tracks["is_free_anchor"][indices] = surface_depth_m > (1 + _DEPTH_TOLERANCE + _MAX_DRIFT) * max_depth_m


def detect_motion(
    tracks: NDArray, measurements: Measurements, depth_m: DepthMap, view: View
) -> tuple[NDArray, NDArray]:
    """Return for each object whether enough of its anchors are visible, and whether they show motion."""
    points_m = view.transform_to_camera(tracks["anchors_m"])
    pixels_xy, anchor_depth_m = project_points(points_m, view.camera)
    anchor_depth_m = anchor_depth_m[:, 0]
    displacements_m = np.hypot.reduce(points_m[..., _CENTER_INDEX] - tracks["anchor_center_m"], axis=1)
    drift = np.fmin(_DRIFT_FRACTION * displacements_m / measurements.distance_m, _MAX_DRIFT)[:, None]
    radius = np.ceil((_MARGIN + drift) * view.camera.fx)
    surface_depth_m, is_in_image = _sample_neighbors(depth_m, pixels_xy, radius)

    tolerance_m = (_DEPTH_TOLERANCE + drift) * anchor_depth_m
    is_near = np.abs(surface_depth_m - anchor_depth_m) < tolerance_m
    # A surface in front of both the anchor and the object is an occluder. A hole may be a distant background.
    occluder_depth_m = np.minimum(anchor_depth_m, measurements.depth_range_m[:, :1]) - tolerance_m
    is_occluded = ((surface_depth_m > 0) & (surface_depth_m < occluder_depth_m)).any(axis=0)
    is_surface = tracks["is_surface_anchor"] & is_in_image
    is_confirmed = is_near.any(axis=0)
    confirmed_counts = (is_surface & is_confirmed).sum(axis=1)
    vacated_counts = (is_surface & ~(is_confirmed | is_occluded)).sum(axis=1)
    entered_counts = (tracks["is_free_anchor"] & is_in_image & (is_near | _IS_OPTIONAL).all(axis=0)).sum(axis=1)
    entered_counts[~is_surface.any(axis=1)] = 0  # the detection is then of another part than the anchors
    visible_counts = confirmed_counts + vacated_counts
    is_testable = visible_counts >= MIN_VISIBLE_COUNT

    # The shifts of the box's sides are (N, 2, 2) multiples of their tolerance, and NaN at the image border.
    corners = measurements.corners
    shifts = corners - pixels_xy[:, _SIDE_AXES, _SIDE_INDICES] + _SIDE_SIGNS * (_MARGIN * view.camera.fx)
    shifts[measurements.is_truncated] = np.nan
    shifts /= radius[..., None] + _BOX_NOISE * (corners[:, 1:] - corners[:, :1])
    is_shifted = np.abs(shifts) > 1
    # A box also changes with an occluder or with the detector's errors, so the depth must confirm it.
    has_moved = is_shifted.any(axis=(1, 2)) & (vacated_counts + entered_counts >= _MIN_CHANGED_COUNT)
    # A flat object that slides on a surface leaves the depth unchanged, but moves two opposite sides of its box.
    is_flat = ~tracks["is_free_anchor"].any(axis=1)
    has_moved |= is_flat & (is_shifted[:, 0] & is_shifted[:, 1] & (shifts[:, 0] * shifts[:, 1] > 0)).any(axis=1)
    has_moved |= is_testable & (vacated_counts > _MAX_VACATED_FRACTION * visible_counts)
    return is_testable | has_moved, has_moved


def _sample_neighbors(depth_m: DepthMap, pixels_xy: NDArray, radius: NDArray) -> tuple[NDArray, NDArray]:
    """Return the (5, N, K) depths at (N, 2, K) pixels and at the (N, 1) `radius` around them, and which are valid."""
    height, width = depth_m.shape
    x, y = pixels_xy.round().swapaxes(0, 1)
    is_in_image = np.minimum(np.minimum(x, width - 1 - x), np.minimum(y, height - 1 - y)) >= radius
    flat_indices = np.where(is_in_image, y * width + x, 0).astype(np.intp)
    flat_offsets = (_NEIGHBOR_OFFSETS @ (1, width))[:, None, None] * radius.astype(np.intp)
    return depth_m.take(flat_indices + flat_offsets, mode="clip"), is_in_image
