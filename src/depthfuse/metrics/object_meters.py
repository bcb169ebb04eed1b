"""The errors of objects' distances, positions and sizes.

The true values come from annotations and measured depth alone. This module shares no code with `predict`, whose
measurements it evaluates.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Bitmap, Camera, DepthMap, DetectedObject, Point

_QUANTITIES = ("distance", "position", "size")
_PIXEL_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (-0.5, 0.5), (0.5, 0.5)])


class TrueMeters(NamedTuple):
    """The true values of the fields of `DetectedObject` with the same names."""

    distance_m: float
    position_m: Point | None = None
    size_m: tuple[float, float] | None = None


class _Error(NamedTuple):
    """The error of one value. It is infinite if the prediction lacks the value."""

    absolute_m: float = math.inf
    relative: float = math.inf


def compute_true_meters(mask: Bitmap, depth_m: DepthMap, camera: Camera | None) -> TrueMeters | None:
    """Return the meters of the object with the true `mask`, or None if none of its pixels has valid depth."""
    object_depth_m = depth_m[mask.window][mask.pixels]
    valid_depth_m = object_depth_m[object_depth_m > 0]
    if not valid_depth_m.size:
        return None
    distance_m = float(np.sort(valid_depth_m)[(valid_depth_m.size - 1) // 2])  # faster than `np.quantile`
    if camera is None:
        return TrueMeters(distance_m)
    columns, rows = _find_outline(mask).T
    points_m = camera.unproject(rows, columns, np.full(len(rows), distance_m))
    left, top, _ = points_m.min(axis=0).tolist()
    right, bottom, _ = points_m.max(axis=0).tolist()
    if math.isnan(left):  # the object is outside the valid range of the lens model
        return TrueMeters(distance_m)
    return TrueMeters(distance_m, ((left + right) / 2, (top + bottom) / 2, distance_m), (right - left, bottom - top))


class ObjectMeterMetrics:
    """Accumulates the errors of the objects that match an annotated one."""

    def __init__(self) -> None:
        self._errors: dict[str, list[_Error]] = {quantity: [] for quantity in _QUANTITIES}

    def update(self, item: DetectedObject, true_meters: TrueMeters) -> None:
        """Add the errors of those quantities that have a true value."""
        self._errors["distance"].append(_compute_scalar_error(item.distance_m, true_meters.distance_m))
        if true_meters.position_m is not None:
            self._errors["position"].append(_compute_position_error(item.position_m, true_meters.position_m))
        if true_meters.size_m is not None:
            self._errors["size"].append(_compute_size_error(item.size_m, true_meters.size_m))

    def merge(self, other: ObjectMeterMetrics) -> None:
        """Add the objects of `other`."""
        for quantity, errors in self._errors.items():
            errors.extend(other._errors[quantity])

    def compute(self) -> dict[str, dict[str, Any]]:
        """Return the statistics of each quantity that at least one object has a true value for."""
        return {quantity: _summarize_errors(errors) for quantity, errors in self._errors.items() if errors}


def _find_outline(mask: Bitmap) -> NDArray:
    """Return the (N, 2) x and y of the corners of the boundary pixels of `mask`, in the image."""
    contours, _ = cv2.findContours(mask.pixels.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    centers = np.concatenate(contours) + np.array([mask.left, mask.top])  # (boundary pixels, 1, 2)
    return (centers + _PIXEL_CORNERS).reshape(-1, 2)


def _compute_scalar_error(predicted_m: float | None, true_m: float) -> _Error:
    if predicted_m is None:
        return _Error()
    error_m = abs(predicted_m - true_m)
    return _Error(error_m, error_m / true_m)


def _compute_position_error(predicted_m: Point | None, true_m: Point) -> _Error:
    """Return the Euclidean error, which is relative to the true position's range from the camera."""
    if predicted_m is None:
        return _Error()
    error_m = math.dist(predicted_m, true_m)
    return _Error(error_m, error_m / math.hypot(*true_m))


def _compute_size_error(predicted_m: tuple[float, float] | None, true_m: tuple[float, float]) -> _Error:
    """Return the error of the width or of the height, whichever has the larger relative error."""
    if predicted_m is None:
        return _Error()
    return max(map(_compute_scalar_error, predicted_m, true_m, strict=True), key=lambda error: error.relative)


def _summarize_errors(errors: Sequence[_Error]) -> dict[str, Any]:
    """Return one quantity's statistics. A missing value is outside both tolerances, and excluded from the medians."""
    absolute_m, relative = np.array(errors).T
    has_value = np.isfinite(relative)
    return {
        "objects": len(errors),
        "with_value": float(has_value.mean()),
        "median_error_m": float(np.median(absolute_m[has_value])) if has_value.any() else None,
        "median_relative_error": float(np.median(relative[has_value])) if has_value.any() else None,
        "within_2_percent": float(np.mean(relative <= 0.02)),
        "within_5_percent": float(np.mean(relative <= 0.05)),
    }
