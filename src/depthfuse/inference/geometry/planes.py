"""Fits planes to points: the largest face of an object, and the floor."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.class_names import get_class_key
from depthfuse.io.extrinsics import Pose
from depthfuse.structures import Camera, DepthMap, Mask

_HYPOTHESIS_COUNT = 48
# The three points of each hypothesis, as fractions of the point count. The sequence is Roberts' R3, so that a fit is
# deterministic.
_HYPOTHESIS_FRACTIONS = np.outer([0.819173, 0.671044, 0.549700], np.arange(1, _HYPOTHESIS_COUNT + 1)) % 1
_MAX_SCORED_POINT_COUNT = 128
_MIN_FACE_FRACTION = 0.3  # of the points; the largest of a cuboid's three visible faces has at least a third
_INLIER_RATIO = 3.0  # an inlier's maximum residual, over the residual that `_MIN_FACE_FRACTION` of the points have
_MIN_RESIDUAL_M = 1e-4  # exceeds the rounding errors of float32
_MIN_CROSS_PRODUCT = 1e-12

_FLOOR_CLASS_KEYS = ("floor", "ground", "road")
_FLOOR_SAMPLES_PER_SIDE = 64  # of the image's longer side
_MIN_FLOOR_SAMPLE_COUNT = 40
_FLOOR_TOLERANCE = 0.015  # relative to a point's depth
_MIN_FLOOR_INLIER_FRACTION = 0.7
_MIN_FLOOR_WIDTH = 0.04  # the inliers' standard deviation across their longest direction, relative to their depth


def fit_dominant_planes(points_m: NDArray) -> tuple[NDArray, NDArray]:
    """Return (N, 3) points and unit normals, toward the camera, of the largest plane in each of (N, 3, S) point sets.

    The hypothesis with the lowest quantile of residuals is refined by least squares, which requires no threshold.
    """
    set_count, _, point_count = points_m.shape
    corners_m = points_m.take((_HYPOTHESIS_FRACTIONS * point_count).astype(np.intp), axis=2)  # (N, 3, 3, K)
    first_m, second_m, third_m = corners_m.transpose(2, 0, 3, 1)  # each (N, K, 3)
    normals = np.cross(second_m - first_m, third_m - first_m)
    lengths = np.linalg.vector_norm(normals, axis=2)
    normals /= np.maximum(lengths, _MIN_CROSS_PRODUCT)[..., None]
    offsets_m = np.vecdot(normals, first_m)[..., None]
    scored_m = np.ascontiguousarray(points_m[..., :: math.ceil(point_count / _MAX_SCORED_POINT_COUNT)])
    residuals_m = np.sort(np.abs(normals @ scored_m - offsets_m))  # (N, K, S)
    quantiles_m = residuals_m[..., int(_MIN_FACE_FRACTION * scored_m.shape[2])]
    quantiles_m[lengths < _MIN_CROSS_PRODUCT] = np.inf  # the three points are collinear
    best = (np.arange(set_count), quantiles_m.argmin(axis=1))

    max_residuals_m = _INLIER_RATIO * quantiles_m[best] + _MIN_RESIDUAL_M
    is_inlier = np.abs(normals[best][:, None] @ points_m - offsets_m[best][:, None]) <= max_residuals_m[:, None, None]
    centers_m = (points_m * is_inlier).sum(axis=2) / is_inlier.sum(axis=2, dtype=np.float32)
    centered_m = (points_m - centers_m[..., None]) * is_inlier
    normals = np.linalg.eigh((centered_m @ centered_m.mT).astype(float)).eigenvectors[..., 0]
    normals[np.vecdot(normals, centers_m) > 0] *= -1
    return centers_m, normals


def find_up_direction(
    to_robot: Pose | None,
    mask: Mask | None,
    class_names: Sequence[str],
    depth_m: DepthMap | None,
    camera: Camera | None,
) -> NDArray | None:
    """Return the unit vertical in the camera frame: the robot frame's z axis, or else the floor's normal."""
    if to_robot is not None:
        z_axis = to_robot.rotation[2]
        return z_axis / np.linalg.norm(z_axis)
    if mask is None or depth_m is None or camera is None:
        return None
    return find_floor_normal(mask, class_names, depth_m, camera)


def find_floor_normal(mask: Mask, class_names: Sequence[str], depth_m: DepthMap, camera: Camera) -> NDArray | None:
    """Return the floor's upward unit normal in the camera frame, or None unless `mask` has a planar, wide floor."""
    is_floor_class = np.array([get_class_key(name) in _FLOOR_CLASS_KEYS for name in class_names])
    if not is_floor_class.any():
        return None
    stride = math.ceil(max(mask.shape) / _FLOOR_SAMPLES_PER_SIDE)
    sample_depth_m = depth_m[::stride, ::stride]
    rows, columns = np.nonzero(is_floor_class[mask[::stride, ::stride]] & (sample_depth_m > 0))
    points_m = camera.unproject(rows * stride, columns * stride, sample_depth_m[rows, columns])
    points_m = points_m[~np.isnan(points_m[:, 0])].T
    if points_m.shape[1] < _MIN_FLOOR_SAMPLE_COUNT:
        return None
    (center_m,), (normal,) = fit_dominant_planes(points_m[None])
    is_inlier = np.abs(normal @ points_m - normal @ center_m) < _FLOOR_TOLERANCE * points_m[2]
    if is_inlier.mean() < _MIN_FLOOR_INLIER_FRACTION:
        return None
    # The inliers of the whole floor give a more accurate normal than its flattest part does.
    variances, directions = np.linalg.eigh(np.cov(points_m[:, is_inlier]))
    if variances[1] < (_MIN_FLOOR_WIDTH * center_m[2]) ** 2:
        return None
    return directions[:, 0] * np.sign(directions[:, 0] @ normal)
