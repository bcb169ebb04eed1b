"""Draws surface normals into an image, so that a model for RGB images sees the edges that only depth has."""

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.label_images import find_nearest_pixels
from depthfuse.structures import Box, DepthMap, RgbImage, get_box_slices

_MIN_VALID_FRACTION = 0.6
# The median deviation of a normal from its neighbors' mean. A table top at 1 m has 0.13, and depth in 4 cm steps 0.3.
_MAX_ROUGHNESS = 0.22


class DepthShading:
    """The normals of a depth map that has at least one valid pixel. `focal_length` is in its pixels."""

    def __init__(self, depth_m: DepthMap, focal_length: float) -> None:
        self._is_valid = depth_m > 0
        filled_depth_m = depth_m[find_nearest_pixels(self._is_valid)]
        log_depth = cv2.bilateralFilter(np.log(filled_depth_m), 7, sigmaColor=0.015, sigmaSpace=3)
        slope_x = cv2.Sobel(log_depth, -1, 1, 0, scale=focal_length / 8)
        slope_y = cv2.Sobel(log_depth, -1, 0, 1, scale=focal_length / 8)
        normals = np.dstack([slope_x, slope_y, np.ones_like(slope_x)])
        self._normals: NDArray = normals / np.linalg.norm(normals, axis=2, keepdims=True)
        self._roughness = np.linalg.norm(self._normals - cv2.GaussianBlur(self._normals, (0, 0), 4), axis=2)

    def is_reliable(self, box: Box) -> bool:
        """Return whether the depth in `box` shows a shape. Glass, sparse depth and distant, noisy depth do not."""
        window = get_box_slices(box)
        is_valid = self._is_valid[window]
        if not is_valid.size or is_valid.mean() < _MIN_VALID_FRACTION:
            return False
        return bool(np.median(self._roughness[window][is_valid]) < _MAX_ROUGHNESS)

    def blend_with(self, rgb: NDArray) -> RgbImage:
        """Return the mean of `rgb` and the normals as colors, which are black where depth is invalid."""
        colors = (self._normals + 1) * 127.5 * self._is_valid[..., None]
        return ((rgb + colors) / 2).astype(np.uint8)
