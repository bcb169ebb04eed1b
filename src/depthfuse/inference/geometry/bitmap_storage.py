"""The `MaskStorage` of `predict`: separate bitmaps, which may overlap."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Bitmap, DepthMap


class BitmapStorage:
    """`valid_pixels` has, for each of `masks`, those of its pixels that have depth: at least one."""

    def __init__(self, masks: Sequence[Bitmap], valid_pixels: Sequence[NDArray[np.bool_]], depth_m: DepthMap) -> None:
        self.areas = np.array([[np.count_nonzero(mask.pixels)] for mask in masks], np.float32)
        self.valid_counts = np.array([[np.count_nonzero(pixels)] for pixels in valid_pixels], np.float32)
        self.image_side = max(depth_m.shape)
        self._masks = masks
        self._valid_pixels = valid_pixels
        self._depth_m = depth_m
        windows = np.array([(mask.top, mask.left, *mask.pixels.shape) for mask in masks])
        self._tops, self._lefts, self._heights, self._widths = windows.T[:, :, None]  # each (N, 1)

    def find_valid_pixels(self, ranks: NDArray) -> tuple[NDArray, NDArray]:
        indices = np.array(list(map(_find_true_values, self._valid_pixels, ranks, strict=True)))
        rows = indices // self._widths
        return rows + self._tops, indices - rows * self._widths + self._lefts

    def contains_pixels(self, rows: NDArray, columns: NDArray) -> NDArray[np.bool_]:
        rows = rows - self._tops
        columns = columns - self._lefts
        is_in_window = (rows >= 0) & (rows < self._heights) & (columns >= 0) & (columns < self._widths)
        indices = rows * self._widths + columns
        values = [mask.pixels.take(indices[:, index], mode="clip") for index, mask in enumerate(self._masks)]
        return is_in_window & np.stack(values, axis=1)

    def read_depth(self, rows: NDArray, columns: NDArray) -> NDArray[np.float32]:
        return self._depth_m[rows, columns]


def _find_true_values(pixels: NDArray[np.bool_], ranks: NDArray) -> NDArray:
    """Return `np.flatnonzero(pixels)[ranks]`. Of a large mask, only the rows that contain these values are listed."""
    height, width = pixels.shape
    if height <= len(ranks):
        return np.flatnonzero(pixels)[ranks]
    row_counts = cv2.reduce(pixels.view(np.uint8), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    row_ends = row_counts.cumsum()
    rows = row_ends.searchsorted(ranks, "right")
    ranks_in_rows = row_counts[rows].cumsum() - (row_ends[rows] - ranks)
    return rows * width + np.flatnonzero(pixels[rows])[ranks_in_rows] % width
