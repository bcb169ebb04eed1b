"""Fits oriented 3D boxes to the points of several objects at once."""

import math

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.planes import fit_dominant_planes
from depthfuse.inference.geometry.sample_statistics import SAMPLE_FRACTIONS
from depthfuse.inference.geometry.surface_samples import SurfaceSamples
from depthfuse.io.extrinsics import Pose
from depthfuse.structures import Box3D, Camera, DepthMap

_MAX_SURFACE_SLOPE = 12.0  # depth over lateral distance between adjacent pixels: a surface at 85 degrees
_MIN_SMOOTH_FRACTION = 0.25  # of the samples; with fewer, the depth is too noisy to identify flying pixels
_OUTLIER_FRACTION = 0.004  # of the points, beyond each face of the box
_MAX_AREA_RATIO = 1.25  # relative to the minimum area, up to which rectangles are ranked by their fit
# Each stage of the search for a rectangle's angle: the offsets from the previous result, and the stride of the points.
_ANGLE_STAGES = ((np.radians(np.arange(0, 90, 6)), 4), (np.radians(np.arange(-5, 5.1, 0.625)), 2))


def unproject_surfaces(samples: SurfaceSamples, depth_m: DepthMap, camera: Camera) -> NDArray[np.float32]:
    """Return (N, 3, S) points in the camera frame: the inliers of `samples` without flying pixels, with repetitions.

    A flying pixel lies between two surfaces, so its depth is far from that of two opposite neighbors.
    """
    width = depth_m.shape[1]
    indices = samples.rows * width + samples.columns
    max_steps_m = samples.depth_m * (_MAX_SURFACE_SLOPE / camera.fx)
    neighbor_offsets = np.reshape([[-1, 1], [-width, width]], (2, 2, 1, 1))
    neighbors_m = depth_m.take(indices + neighbor_offsets, mode="clip")  # (axis, side, N, S)
    is_connected = (np.abs(neighbors_m - samples.depth_m) < max_steps_m) | (neighbors_m == 0)
    is_smooth = is_connected.any(axis=1).all(axis=0)
    is_noisy = (is_smooth & samples.is_inlier).mean(axis=1, keepdims=True) < _MIN_SMOOTH_FRACTION
    is_selected = samples.is_inlier & (is_smooth | is_noisy)

    counts = is_selected.sum(axis=1, keepdims=True)
    offsets = counts.cumsum(axis=0) - counts
    selected_indices = np.flatnonzero(is_selected).take(offsets + (SAMPLE_FRACTIONS * counts).astype(np.intp)).ravel()
    pixels = (values.take(selected_indices) for values in (samples.rows, samples.columns, samples.depth_m))
    points_m = camera.unproject(*pixels).reshape(len(counts), -1, 3)
    return np.ascontiguousarray(points_m.mT, np.float32)


def fit_oriented_boxes(points_m: NDArray[np.float32], up: NDArray | None = None) -> list[Box3D]:
    """Return the box around each object's finite points, which are (N, 3, S) in the camera frame.

    The third axis is the unit vector `up` or, without it, the normal of the object's largest face, toward the camera.
    The first axis is the longer of the other two, and points to the right of the image.
    """
    object_count, _, point_count = points_m.shape
    normals = fit_dominant_planes(points_m)[1] if up is None else np.tile(up, (object_count, 1))
    plane_axes = np.array([_create_plane_axes(*normal) for normal in normals.tolist()])  # (N, 2, 3)
    angles = _find_rectangle_angles(plane_axes.astype(np.float32) @ points_m)
    axes = np.concatenate([_create_rotations(angles) @ plane_axes, normals[:, None]], axis=1)  # one axis per row

    coordinates_m = np.sort(axes.astype(np.float32) @ points_m)
    outlier_count = int(_OUTLIER_FRACTION * point_count)
    lower_m = coordinates_m[..., outlier_count]
    upper_m = coordinates_m[..., -1 - outlier_count]
    centers_m = np.vecmat((lower_m + upper_m) / 2, axes)
    extents_m = upper_m - lower_m

    is_swapped = extents_m[:, 1] > extents_m[:, 0]
    axes[is_swapped] = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]) @ axes[is_swapped]
    extents_m[is_swapped] = extents_m[is_swapped][:, [1, 0, 2]]
    axes[axes[:, 0, 0] < 0, :2] *= -1
    return [
        _create_box(*values, is_upright=up is not None) for values in zip(centers_m, extents_m, axes.mT, strict=True)
    ]


def transform_box(box: Box3D, pose: Pose) -> Box3D:
    """Return `box` in the frame to which `pose` transforms."""
    center_m = pose.transform_points(box.center_m)
    return _create_box(center_m, np.array(box.extent_m), pose.rotation @ box.rotation, box.is_upright)


def _create_box(center_m: NDArray, extent_m: NDArray, rotation: NDArray, is_upright: bool) -> Box3D:
    first_row, second_row, third_row = map(tuple, rotation.tolist())
    return Box3D(tuple(center_m.tolist()), tuple(extent_m.tolist()), (first_row, second_row, third_row), is_upright)


def _create_plane_axes(x: float, y: float, z: float) -> list[list[float]]:
    """Return two unit vectors that form a right-handed orthonormal basis with the unit vector (`x`, `y`, `z`)."""
    # Duff et al., "Building an Orthonormal Basis, Revisited", 2017.
    sign = math.copysign(1, z)
    scale = -1 / (sign + z)
    return [[1 + sign * x * x * scale, sign * x * y * scale, -sign * x], [x * y * scale, sign + y * y * scale, -y]]


def _create_rotations(angles: NDArray) -> NDArray:
    """Return the (..., 2, 2) matrices whose rows are the axes of a plane, rotated by `angles`."""
    cosines = np.cos(angles)
    sines = np.sin(angles)
    return np.stack([cosines, sines, -sines, cosines], axis=-1).reshape(*angles.shape, 2, 2)


def _find_rectangle_angles(points_m: NDArray[np.float32]) -> NDArray:
    """Return the (N,) angles of the minimum-area rectangles around (N, 2, S) points.

    Two faces of a cuboid project to an L, around which the rectangle along the diagonal has the same area. Of the
    rectangles with nearly the minimum area, the one whose sides are nearest to the points is therefore selected.
    """
    object_count = len(points_m)
    best_angles = np.zeros(object_count)
    for offsets, stride in _ANGLE_STAGES:
        angles = best_angles[:, None] + offsets  # (N, A)
        axes = _create_rotations(angles.astype(np.float32)).reshape(object_count, -1, 2)
        coordinates_m = axes @ np.ascontiguousarray(points_m[..., ::stride])  # (N, 2A, S)
        coordinates_m -= coordinates_m.min(axis=2, keepdims=True)
        sizes_m = coordinates_m.max(axis=2, keepdims=True)
        areas = sizes_m[:, ::2, 0] * sizes_m[:, 1::2, 0]
        np.minimum(coordinates_m, sizes_m - coordinates_m, out=coordinates_m)
        costs = np.minimum(coordinates_m[:, ::2], coordinates_m[:, 1::2]).sum(axis=2)
        costs[areas > _MAX_AREA_RATIO * areas.min(axis=1, keepdims=True)] = np.inf
        best_angles += offsets[costs.argmin(axis=1)]
    return best_angles
