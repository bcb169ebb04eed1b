"""Removes from the filter's residuals what is not an object's motion: the camera's, and changes of the visible part."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.tracking.association import align_partial_boxes
from depthfuse.inference.tracking.records import CENTER, LOG_DISTANCE, LOG_SIZE, POSITION
from depthfuse.inference.tracking.view import View
from depthfuse.io.projection import project_points
from depthfuse.structures import Camera

_PARTIAL_LOG_SIZE_STD = 0.7
_UNKNOWN_LOG_DISTANCE = 10.0  # at 22 km, only the camera's rotation moves a box


def compensate_camera_motion(values: NDArray, tracks: NDArray, view: View) -> None:
    """Move the boxes and distances in the (N, C) `values` from the last poses of `tracks` to `view`, in place."""
    distances_m = np.exp(np.fmin(values[:, LOG_DISTANCE], _UNKNOWN_LOG_DISTANCE))
    points_m = view.unproject_pixels(values[:, CENTER].T, distances_m[None])
    world_points_m = np.matvec(tracks["rotation"], points_m.T) + tracks["translation_m"]
    centers_xy, depths_m = project_points(view.transform_to_camera(world_points_m.T), view.camera)
    has_pose = np.isfinite(world_points_m[:, :1])
    log_ratios = np.where(has_pose, np.log(depths_m / distances_m).T, 0)
    np.copyto(values[:, CENTER], centers_xy.T, where=has_pose)
    values[:, LOG_SIZE] -= log_ratios
    values[:, LOG_DISTANCE, None] += log_ratios


def compensate_visibility(
    predicted: NDArray,
    measured: NDArray,
    variances: NDArray,
    is_truncated: NDArray,
    camera: Camera | None,
    view: View | None,
) -> None:
    """Shift the (N, C) `predicted` or `measured` values in place, so that a change of the visible part is no motion.

    A larger box replaces the track's, as does one that the image border truncates. A smaller one is completed by it.
    """
    size_changes = np.exp(measured[:, LOG_SIZE]) - np.exp(predicted[:, LOG_SIZE])
    is_partial, offsets = map(np.transpose, align_partial_boxes(predicted.T, measured.T))
    border_signs = np.subtract(is_truncated[:, 1], is_truncated[:, 0], dtype=float)
    is_at_border = (border_signs != 0) & np.isfinite(size_changes)
    offsets = np.where(is_at_border, border_signs * size_changes / 2, offsets)
    is_replaced = is_at_border | (is_partial & (size_changes > 0))
    variances[:, LOG_SIZE][is_partial & ~is_replaced] = _PARTIAL_LOG_SIZE_STD**2
    predicted[:, LOG_SIZE][is_replaced] = np.nan
    track_offsets = offsets * is_replaced
    detection_offsets = offsets - track_offsets
    predicted[:, CENTER] += track_offsets
    measured[:, CENTER] -= detection_offsets
    if camera is not None:
        pixel_sizes_m = np.fmax(np.exp(predicted[:, LOG_DISTANCE, None]), 0) / (camera.fx, camera.fy)
        image_axes = np.eye(2, 3) if view is None else view.rotation.T[:2]
        predicted[:, POSITION] += (track_offsets * pixel_sizes_m) @ image_axes
        measured[:, POSITION][:, :2] -= detection_offsets * pixel_sizes_m
