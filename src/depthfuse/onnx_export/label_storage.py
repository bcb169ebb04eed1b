"""The `MaskStorage` of an exported file: one label image, in an ONNX graph.

No shape depends on a value, and no tensor holds a full image for each object.
"""

import ndonnx as xp
import numpy as np
from spox.opset.ai.onnx import v21 as operators

from depthfuse.inference.geometry.sample_statistics import Array

_BLOCKS_PER_ROW = 16  # an object's valid pixels are counted in each such part of an image row
_SEARCH_STEP_COUNT = 20  # enough for 65,536 rows


class LabelStorage:
    """One mask for each of the `label_count` values of the (H, W) int32 `labels`. That of 0 is meaningless."""

    def __init__(self, labels: Array, label_count: Array, depth_m: Array) -> None:
        height, width = labels.dynamic_shape[0], labels.dynamic_shape[1]
        self._labels = labels
        self._own_labels = xp.astype(xp.arange(label_count), xp.int32)[:, None]
        self._depth_m = depth_m
        # A key is twice the label, plus 1 for valid depth.
        self._blocks = _split_rows(labels + labels + xp.astype(depth_m > 0, xp.int32))
        block_count = height * _BLOCKS_PER_ROW
        key_counts = _count_values(self._blocks, 2 * label_count, xp.arange(block_count)[:, None], block_count)
        self._block_counts = key_counts[1::2, :]  # (N, blocks) of valid pixels
        pixel_counts = key_counts[::2, :] + self._block_counts
        row_counts = xp.sum(xp.reshape(pixel_counts, xp.stack([label_count, height, xp.asarray(-1)])), axis=2)
        top, bottom = _find_bounds(row_counts)
        left, right = _find_bounds(_count_values(labels, label_count, xp.arange(width), width))

        self.areas = xp.sum(row_counts, axis=1, keepdims=True)
        self.valid_counts = xp.sum(self._block_counts, axis=1, keepdims=True)
        self.image_side = xp.astype(xp.maximum(height, width), xp.float32)
        self.bounds_xyxy = xp.stack([left, top, right, bottom], axis=1)  # (N, 4) float32

    def find_valid_pixels(self, ranks: Array) -> tuple[Array, Array]:
        # A binary search in the counts finds each pixel's block, and a cumulative sum finds its column.
        block_count, block_length = self._blocks.dynamic_shape[0], self._blocks.dynamic_shape[1]
        # The sums are integers, because float32 is exact only up to 16 megapixels.
        preceding_counts = xp.cumulative_sum(xp.astype(self._block_counts, xp.int64), axis=1, include_initial=True)
        block_indices = xp.zeros_like(ranks)
        for step in 2 ** np.arange(_SEARCH_STEP_COUNT)[::-1]:
            candidates = xp.minimum(block_indices + int(step), block_count - 1)
            is_reached = xp.take_along_axis(preceding_counts, candidates, axis=1) <= ranks
            block_indices = xp.where(is_reached, candidates, block_indices)

        ranks_in_block = ranks - xp.take_along_axis(preceding_counts, block_indices, axis=1)
        valid_keys = self._own_labels + self._own_labels + 1
        is_own = _take(self._blocks, block_indices) == valid_keys[:, :, None]  # (N, S, block_length)
        own_counts = xp.cumulative_sum(xp.astype(is_own, xp.float32), axis=2)
        is_before = own_counts <= xp.astype(ranks_in_block, xp.float32)[:, :, None]
        offsets = xp.astype(xp.sum(xp.astype(is_before, xp.float32), axis=2), xp.int64)
        rows = _divide(block_indices, _BLOCKS_PER_ROW)
        return rows, (block_indices - rows * _BLOCKS_PER_ROW) * block_length + offsets

    def contains_pixels(self, rows: Array, columns: Array) -> Array:
        height, width = self._labels.dynamic_shape[0], self._labels.dynamic_shape[1]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return is_inside & (_read_pixels(self._labels, rows, columns) == self._own_labels)

    def read_depth(self, rows: Array, columns: Array) -> Array:
        return _read_pixels(self._depth_m, rows, columns)


def _split_rows(keys: Array) -> Array:
    """Return the (H, W) `keys` as (H * _BLOCKS_PER_ROW, length) blocks. The rows are padded with 0."""
    height, width = keys.dynamic_shape[0], keys.dynamic_shape[1]
    length = _divide(width + _BLOCKS_PER_ROW - 1, _BLOCKS_PER_ROW)
    padding = xp.broadcast_to(xp.asarray(0, dtype=xp.int32), xp.stack([height, length * _BLOCKS_PER_ROW - width]))
    return xp.reshape(xp.concat([keys, padding], axis=1), xp.stack([height * _BLOCKS_PER_ROW, length]))


def _count_values(values: Array, value_count: Array, bins: Array, bin_count: Array) -> Array:
    """Return the (value_count, bin_count) float32 histogram of `values` and `bins`."""
    indices = xp.reshape(values * xp.astype(bin_count, xp.int32) + xp.astype(bins, xp.int32), (-1,))
    zeros = xp.broadcast_to(xp.asarray(0, dtype=xp.float32), (value_count * bin_count)[None])
    arguments = (zeros, indices, xp.ones_like(indices, dtype=xp.float32))
    counts = operators.scatter_elements(*(array.unwrap_spox() for array in arguments), reduction="add")
    return xp.reshape(xp.asarray(counts), xp.stack([value_count, bin_count]))


def _find_bounds(counts: Array) -> tuple[Array, Array]:
    """Return the (N,) start and stop of the positive entries in each row of `counts`."""
    length = counts.dynamic_shape[1]
    is_occupied = xp.minimum(counts, 1)
    start = xp.argmax(is_occupied, axis=1)
    stop = length - xp.argmax(xp.flip(is_occupied, axis=1), axis=1)
    return xp.astype(start, xp.float32), xp.astype(stop, xp.float32)


def _read_pixels(image: Array, rows: Array, columns: Array) -> Array:
    """Return `image[rows, columns]`. A position outside of the image gives the value of another pixel."""
    height, width = image.dynamic_shape[0], image.dynamic_shape[1]
    return _take(xp.reshape(image, (-1,)), xp.minimum(xp.maximum(rows * width + columns, 0), height * width - 1))


def _take(values: Array, indices: Array) -> Array:
    """Return `values[indices]`. The standard's `take` accepts only one-dimensional indices."""
    return xp.asarray(operators.gather(values.unwrap_spox(), indices.unwrap_spox()))


def _divide(dividend: Array, divisor: int) -> Array:
    """Return the quotient of non-negative integers, in one node."""
    return xp.asarray(operators.div(dividend.unwrap_spox(), xp.asarray(divisor).unwrap_spox()))
