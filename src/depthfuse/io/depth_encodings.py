"""Recognizes stored depth values that are not distances along the optical axis in the given unit."""

from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthUnitError, FileError
from depthfuse.io.name_patterns import RADIAL_DEPTH_PATTERN
from depthfuse.structures import Camera, DepthMap

_MAX_NORMALIZED_MINIMUM = 0.03  # no camera measures this few meters in a frame that also reaches 1 m
_MIN_DEPTH_BUFFER_VALUE = 0.8  # a depth buffer exceeds it beyond five times the near plane
_MAX_DEPTH_M = 10_000.0
# A frame's largest value marks pixels without a reading if it is this far, and many pixels have exactly that value.
_MIN_SENTINEL_M = 30.0
_MIN_ISOLATED_SENTINEL_M = 10.0  # if all other values are at most a third as large
_MIN_SENTINEL_PIXEL_COUNT = 100
_MIN_SENTINEL_FRACTION = 0.001


def reject_nonlinear_values(values: DepthMap, source: object, *, is_unit_assumed: bool) -> None:
    """Raise an error if `values`, which are read as meters and are 0 where invalid, are confined to 0..1 by design."""
    maximum = values.max()
    if not 0 < maximum <= 1:
        return
    minimum = values.min(where=values > 0, initial=1)
    if maximum == 1 and minimum < _MAX_NORMALIZED_MINIMUM:
        raise FileError(
            source,
            "has values from 0 to exactly 1, so it is min-max normalized and contains no distances.",
            "Export the depth without normalization. If all frames are divided by one range, such as 10 m, give that "
            "as --depth-unit 10m.",
        )
    if is_unit_assumed and _MIN_DEPTH_BUFFER_VALUE < minimum < maximum:
        raise DepthUnitError(
            source,
            f"has values that all lie just below 1 ({minimum:.3f} to {maximum:.3f}), as in the nonlinear depth buffer "
            "of OpenGL.",
            "Linearize it with the near and far planes. If the values are meters, give --depth-unit m.",
        )


def remove_sentinel_values(depth_m: DepthMap) -> None:
    """Set a renderer's far plane, or a sensor's value for no reading, to 0 in place."""
    maximum_m = depth_m.max()
    if maximum_m < _MIN_ISOLATED_SENTINEL_M:
        return
    if maximum_m > _MAX_DEPTH_M:
        is_too_far = depth_m > _MAX_DEPTH_M
        # If no pixel is nearer and the values vary, the unit is wrong, and the caller reports the median.
        if depth_m[~is_too_far].any() or depth_m.min(where=is_too_far, initial=np.inf) == maximum_m:
            depth_m[is_too_far] = 0
        return
    is_maximum = depth_m == maximum_m
    min_pixel_count = max(_MIN_SENTINEL_PIXEL_COUNT, _MIN_SENTINEL_FRACTION * depth_m.size)
    if not min_pixel_count <= np.count_nonzero(is_maximum) < np.count_nonzero(depth_m):
        return
    if maximum_m >= _MIN_SENTINEL_M or depth_m.max(where=~is_maximum, initial=0) <= maximum_m / 3:
        depth_m[is_maximum] = 0


def is_radial_name(name: str) -> bool:
    """Return whether the name of a depth file or of its directory says that it holds radial distances."""
    return any(RADIAL_DEPTH_PATTERN.search(part) for part in PurePath(name).parts[-2:])


def convert_radial_depth(distance_m: DepthMap, camera: Camera) -> DepthMap:
    """Convert (H, W) distances from the center of `camera` to depth along its optical axis."""
    height, width = distance_m.shape
    rows, columns = np.indices((height, width)).reshape(2, -1)
    rays: NDArray = camera.scale_to(width, height).unproject(rows, columns, np.ones(rows.size))
    return (distance_m / np.linalg.norm(rays, axis=1).reshape(height, width)).astype(np.float32)
