"""Splits the pixels of one semantic class into objects, at depth edges.

Consecutive valid pixels of a row or a column are linked if their depth is continuous, regardless of the holes between
them. The connected components of these links are surfaces. A large surface is an object. The others are mostly
background, onto which a coarse mask extends. The lengths below are in pixels of a grid of about `GRID_PIXEL_COUNT`.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.label_images import find_nearest_pixels, merge_labels
from depthfuse.structures import DepthMap

GRID_PIXEL_COUNT = 320 * 240

_MIN_AREA_FRACTION = 0.001  # of the image, for a region and for the interior of a surface
_INTERIOR_KERNEL = np.ones((7, 7), np.uint8)
_SLOPE_BASELINE = 4  # the number of valid pixels over which a slope is measured
_MAX_SLOPE_ERROR = 0.25  # relative to the step that the slope has to explain
_MAX_FRAGMENT_STEP = 0.15  # the relative depth difference between an object and a small surface that belongs to it
_MAX_OCCLUDER_WIDTH = 16

Labels = NDArray[np.int32]  # (H, W), 0 for the background


@dataclass(frozen=True)
class _Links:
    """Pairs of consecutive pixels in a row that have continuous depth, as indices into the flattened image."""

    starts: NDArray[np.intp]
    ends: NDArray[np.intp]

    @classmethod
    def from_pixels(cls, pixels: NDArray[np.bool_], depth_m: DepthMap, max_step: float) -> Self:
        """Return the links between `pixels`, all of which have valid depth."""
        indices = np.flatnonzero(pixels)
        inverse_depth = 1 / depth_m[pixels].astype(float)  # linear in the image coordinates on a plane

        def compute_slopes(first: NDArray, last: NDArray) -> NDArray:
            first = first.clip(min=0)
            last = last.clip(max=len(indices) - 1)
            return (inverse_depth[last] - inverse_depth[first]) / (indices[last] - indices[first]).clip(min=1)

        steps = np.diff(inverse_depth)
        tolerances = max_step * inverse_depth[1:]
        is_linked = np.abs(steps) <= tolerances
        # A larger step is still continuous if the slopes on both of its sides predict it.
        pairs = np.flatnonzero(~is_linked)
        left_slopes = compute_slopes(pairs - _SLOPE_BASELINE, pairs)
        right_slopes = compute_slopes(pairs + 1, pairs + 1 + _SLOPE_BASELINE)
        errors = np.abs(steps[pairs] - np.diff(indices)[pairs] * [left_slopes, right_slopes]).max(axis=0)
        is_linked[pairs] = errors <= _MAX_SLOPE_ERROR * np.abs(steps[pairs])
        is_linked &= np.diff(indices // pixels.shape[1]) == 0
        return cls(indices[:-1][is_linked], indices[1:][is_linked])

    def reduce_spans(self, function: np.ufunc, image: NDArray) -> NDArray:
        """Return, for each link, `function` reduced over `image` from the link's start up to its end, exclusively."""
        return function.reduceat(image.ravel(), np.column_stack([self.starts, self.ends]).ravel())[::2]

    def get_label_pairs(self, labels: Labels, is_selected: NDArray[np.bool_]) -> NDArray:
        """Return the (2, N) `labels` at the starts and the ends of the selected links."""
        return labels.ravel()[np.stack([self.starts[is_selected], self.ends[is_selected]])]


def label_objects(is_class: NDArray[np.bool_], depth_m: DepthMap | None, max_step: float) -> Labels:
    """Return a label for each object among the (H, W) pixels `is_class`. Without depth, each region is one object.

    `max_step` is the relative depth difference that neighbors on one surface may have, unless its slope explains more.
    """
    min_area = _MIN_AREA_FRACTION * is_class.size
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_class.astype(np.uint8), connectivity=4)
    labels = np.zeros(is_class.shape, np.int32)
    label_count = 0
    for region in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= min_area) + 1:
        left, top, width, height, _ = statistics[region]
        window = np.s_[top : top + height, left : left + width]
        in_region = regions[window] == region
        parts = in_region.astype(np.int32)
        if depth_m is not None:
            parts = _split_region(in_region, depth_m[window], max_step, min_area)
        np.copyto(labels[window], parts + label_count, where=parts > 0)
        label_count += int(parts.max())
    if depth_m is None or label_count < 2:
        return labels
    row_pairs = _find_occluded_pairs(labels, depth_m, max_step)
    column_pairs = _find_occluded_pairs(labels.T, depth_m.T, max_step)
    return merge_labels(labels, row_pairs, column_pairs)


def _split_region(in_region: NDArray[np.bool_], depth_m: DepthMap, max_step: float, min_area: float) -> Labels:
    """Return the objects of one connected region. It is one object if none of its surfaces is large."""
    is_valid = in_region & (depth_m > 0)
    if not is_valid.any():
        return in_region.astype(np.int32)
    pixel_ids = np.cumsum(is_valid, dtype=np.int32).reshape(is_valid.shape) * is_valid
    row_pairs = _find_surface_pairs(pixel_ids, in_region, depth_m, max_step)
    column_pairs = _find_surface_pairs(pixel_ids.T, in_region.T, depth_m.T, max_step)
    surfaces = merge_labels(pixel_ids, row_pairs, column_pairs)
    if (is_valid != in_region).any():
        nearest_valid = find_nearest_pixels(is_valid)
        surfaces = surfaces[nearest_valid] * in_region
        depth_m = depth_m[nearest_valid]

    is_large = _compute_interior_areas(surfaces) >= min_area
    is_large[0] = False
    if not is_large.any():
        return in_region.astype(np.int32)
    object_labels = np.cumsum(is_large, dtype=np.int32)
    nearest_object = find_nearest_pixels(is_large[surfaces])
    is_attached = np.abs(depth_m - depth_m[nearest_object]) <= _MAX_FRAGMENT_STEP * depth_m[nearest_object]
    return object_labels[surfaces[nearest_object]] * (in_region & is_attached)


def _find_surface_pairs(pixel_ids: Labels, in_region: NDArray[np.bool_], depth_m: DepthMap, max_step: float) -> NDArray:
    """Return the (2, N) ids of the valid pixels that are linked along a row without leaving the region."""
    links = _Links.from_pixels(pixel_ids > 0, depth_m, max_step)
    return links.get_label_pairs(pixel_ids, links.reduce_spans(np.logical_and, in_region))


def _find_occluded_pairs(labels: Labels, depth_m: DepthMap, max_step: float) -> NDArray:
    """Return the (2, N) labels of the objects that continue each other along a row, behind a thin occluder."""
    is_valid = depth_m > 0
    links = _Links.from_pixels(is_valid & (labels > 0), depth_m, max_step)
    end_depths_m = depth_m.ravel()[np.stack([links.starts, links.ends])]
    min_depth_m = links.reduce_spans(np.minimum, np.where(is_valid, depth_m, np.inf))
    max_depth_m = links.reduce_spans(np.maximum, depth_m)
    has_occluder = min_depth_m < (1 - max_step) * end_depths_m.min(axis=0)
    has_background = max_depth_m > (1 + max_step) * end_depths_m.max(axis=0)
    is_thin = links.ends - links.starts - 1 <= _MAX_OCCLUDER_WIDTH
    return links.get_label_pairs(labels, has_occluder & is_thin & ~has_background)


def _compute_interior_areas(labels: Labels) -> NDArray[np.intp]:
    """Return the number of pixels of each label whose whole neighborhood has that label."""
    values = labels.astype(np.float32)  # OpenCV has no morphology for int32
    gradient = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, _INTERIOR_KERNEL, borderValue=0)
    return np.bincount(labels[gradient == 0], minlength=labels.max() + 1)
