"""OpenCV's standard and fisheye lens models, on normalized image coordinates: x / z and y / z."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from depthfuse.errors import ArgumentError

_COEFFICIENT_COUNT = 12  # k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4
_FISHEYE_COEFFICIENT_COUNT = 4
_MAX_ITERATIONS = 200  # OpenCV's default of 5 leaves errors of several pixels for a wide-angle lens
_TARGET_ERROR = 1e-7
_MAX_REPROJECTION_ERROR = 1e-3  # half a pixel at a focal length of 500


def normalize_coordinates(pixels: Any, focal_length: Any, principal_point: Any) -> Any:
    """Return a pinhole camera's x / z or y / z for pixel coordinates. The arguments may be arrays of any library."""
    return (pixels - principal_point) / focal_length


def parse_coefficients(distortion: ArrayLike, is_fisheye: bool) -> tuple[float, ...]:
    """Return a model's coefficients as a tuple, which is empty if all are 0. Raise ArgumentError for invalid ones."""
    try:
        coefficients = np.array(distortion, np.float64).ravel()
    except TypeError, ValueError:
        raise ArgumentError("`distortion` must be a list of numbers.") from None
    if not coefficients.any():
        return ()
    if not np.isfinite(coefficients).all():
        raise ArgumentError("`distortion` must be a list of finite numbers.")
    # librealsense appends a 0 to the fisheye coefficients, and OpenCV's last two coefficients are a sensor's tilt.
    valid_sizes = (4, 5) if is_fisheye else (4, 5, 8, 12, 14)
    max_count = _FISHEYE_COEFFICIENT_COUNT if is_fisheye else _COEFFICIENT_COUNT
    if coefficients.size not in valid_sizes or coefficients[max_count:].any():
        expected = "the fisheye model's k1, k2, k3, k4" if is_fisheye else "OpenCV's 4, 5, 8 or 12: k1, k2, p1, p2, ..."
        raise ArgumentError(f"`distortion` has {coefficients.size} coefficients, not {expected}")
    return tuple(coefficients[:max_count].tolist())


def distort_points(x: NDArray, y: NDArray, distortion: Sequence[float], is_fisheye: bool) -> tuple[NDArray, NDArray]:
    """Return the coordinates at which the lens shows the rays (`x`, `y`, 1)."""
    # cv2.projectPoints is unsuitable, because it also allocates a Jacobian of 30 numbers or more per point.
    r2 = x * x + y * y
    if is_fisheye:
        k1, k2, k3, k4 = _pad_coefficients(distortion, _FISHEYE_COEFFICIENT_COUNT)
        radius = np.maximum(np.sqrt(r2), 1e-12)
        angle = np.arctan(radius)
        a2 = angle * angle
        scale = angle * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4)))) / radius
        return x * scale, y * scale
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4 = _pad_coefficients(distortion, _COEFFICIENT_COUNT)
    # OpenCV's formula is factored and omits zero terms, because reprojection evaluates it for each depth pixel.
    scale = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    if k4 or k5 or k6:
        scale /= 1 + r2 * (k4 + r2 * (k5 + r2 * k6))
    scale += 2 * p1 * y + 2 * p2 * x
    factor_x = p2 + s1 + r2 * s2 if s2 else p2 + s1
    factor_y = p1 + s3 + r2 * s4 if s4 else p1 + s3
    return x * scale + r2 * factor_x, y * scale + r2 * factor_y


def undistort_points(x: NDArray, y: NDArray, distortion: Sequence[float], is_fisheye: bool) -> tuple[NDArray, NDArray]:
    """Return the inverse of `distort_points` for (N,) coordinates, with NaN where it has no solution."""
    import cv2

    if not np.size(x):
        return x, y
    points = np.column_stack([x, y]).astype(np.float64)[:, None]
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, _MAX_ITERATIONS, _TARGET_ERROR)
    if is_fisheye:
        coefficients = np.array(_pad_coefficients(distortion, _FISHEYE_COEFFICIENT_COUNT))
        rays = cv2.fisheye.undistortPoints(points, np.eye(3), coefficients, criteria=criteria)
    else:
        coefficients = np.array(_pad_coefficients(distortion, _COEFFICIENT_COUNT))
        rays = cv2.undistortPoints(points, np.eye(3), coefficients, criteria=criteria)
    ray_x, ray_y = rays.reshape(-1, 2).T
    # OpenCV returns its last iterate even if the iteration diverges.
    with np.errstate(all="ignore"):
        reprojected_x, reprojected_y = distort_points(ray_x, ray_y, distortion, is_fisheye)
        is_solved = np.hypot(reprojected_x - x, reprojected_y - y) < _MAX_REPROJECTION_ERROR
    return np.where(is_solved, ray_x, np.nan), np.where(is_solved, ray_y, np.nan)


def orient_distortion(
    distortion: tuple[float, ...], is_transposed: bool, is_flipped_x: bool, is_flipped_y: bool
) -> tuple[float, ...]:
    """Return the standard model's coefficients for images that are transposed, and then flipped."""
    coefficients = np.array(_pad_coefficients(distortion, _COEFFICIENT_COUNT))
    x_indices = [3, 8, 9]  # p2, s1 and s2
    y_indices = [2, 10, 11]  # p1, s3 and s4
    if is_transposed:
        coefficients[x_indices + y_indices] = coefficients[y_indices + x_indices]
    if is_flipped_x:
        coefficients[x_indices] *= -1
    if is_flipped_y:
        coefficients[y_indices] *= -1
    return tuple(coefficients[: len(distortion)].tolist())


def _pad_coefficients(distortion: Sequence[float], count: int) -> list[float]:
    """Return `distortion` with zeros appended, as `count` coefficients."""
    return [*map(float, distortion), *[0.0] * count][:count]
