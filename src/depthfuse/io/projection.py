"""Projects points of the camera frame to pixels, for tracking and for drawing."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from depthfuse.lens_distortion import distort_points
from depthfuse.structures import Camera

_MIN_DEPTH_M = 0.01
_MAX_TANGENT = 100.0  # of a ray's angle to the optical axis, before and after distortion; it bounds the pixels
_SAMPLE_TANGENTS = np.geomspace(0.01, _MAX_TANGENT, 2000)[:, None]
_SAMPLE_DIRECTIONS = np.exp(2j * np.pi * np.arange(8) / 8)  # in the image plane


def project_points(points_m: NDArray, camera: Camera) -> tuple[NDArray, NDArray]:
    """Return the (..., 2, K) x, y in pixels and the (..., 1, K) depths of (..., 3, K) points.

    Both are NaN for a point behind the camera, or beyond the angle up to which the lens model is invertible.
    """
    xy_m, depth_m = points_m[..., :2, :], points_m[..., 2:, :]
    min_depth_m = np.hypot(xy_m[..., :1, :], xy_m[..., 1:, :]) / compute_max_tangent(camera)
    depth_m = np.where(depth_m > np.maximum(min_depth_m, _MIN_DEPTH_M), depth_m, np.nan)
    tangents = xy_m / depth_m
    if camera.is_distorted:
        x, y = np.unstack(tangents, axis=-2)
        tangents = np.stack(distort_points(x, y, camera.distortion, camera.is_fisheye), axis=-2)
    return tangents * [[camera.fx], [camera.fy]] + [[camera.cx], [camera.cy]], depth_m


@lru_cache(maxsize=8)
def compute_max_tangent(camera: Camera) -> float:
    """Return the tangent beyond which the distortion polynomial may map a ray back into the image."""
    rays = _SAMPLE_TANGENTS * _SAMPLE_DIRECTIONS
    radii = np.hypot(*distort_points(rays.real, rays.imag, camera.distortion, camera.is_fisheye))
    is_valid = ((np.diff(radii, axis=0) > 0) & (radii[1:] < _MAX_TANGENT)).all(axis=1)
    return float(_SAMPLE_TANGENTS[np.logical_and.accumulate(is_valid).sum(), 0])
