"""Selects an object's pixels from its box, the depth and the semantic mask, regardless of other detections."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.adjacent_surfaces import BooleanMask, find_occluder
from depthfuse.inference.geometry.depth_clusters import select_object_samples
from depthfuse.inference.geometry.surface_samples import estimate_pixel_angle
from depthfuse.structures import Bitmap, Box, DepthMap, Mask, get_box_slices

_MAX_SAMPLES_PER_SIDE = 48  # of a box
_MARGIN_FRACTION = 0.15  # of the box's side: the width of the surroundings
_MIN_CLASS_FRACTION = 0.1  # of the box that has the object's class, for the semantic mask to be used
_HOLE_KERNEL = np.ones((9, 9), np.uint8)


@dataclass(frozen=True)
class Segment:
    """An object's pixels. The defaults describe a given mask."""

    mask: Bitmap | None  # without empty margins; None if nothing identifies the pixels
    is_measurable: bool = True  # False if too few of a box's pixels have valid depth
    is_from_box: bool = False
    in_mask: bool = False  # whether a box's pixels are restricted to its class in the semantic mask
    valid_share: float | None = None  # of a box


@dataclass(frozen=True)
class _Patch:
    """A regular subsampling of a box and its surroundings."""

    rows: slice  # of the image
    columns: slice
    box: tuple[slice, slice]  # the box's rows and columns in the patch

    @classmethod
    def from_window(cls, window: tuple[slice, slice]) -> Self:
        """Return the patch around a box, whose rows and columns in the image are `window`."""
        image_rows, image_columns = window
        rows, box_rows = _subsample_axis(image_rows)
        columns, box_columns = _subsample_axis(image_columns)
        return cls(rows, columns, (box_rows, box_columns))

    def extract_values(self, image: NDArray) -> NDArray:
        """Return the patch's pixels of the (H, W) array `image`."""
        return image[self.rows, self.columns]

    def upsample_box(self, pixels: BooleanMask, shape: tuple[int, ...]) -> BooleanMask:
        """Return the box's part of the patch's `pixels`, resized to the box's `shape` in the image."""
        box_pixels = pixels[self.box].view(np.uint8)
        return cv2.resize(box_pixels, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def segment_box(
    box: Box,
    depth_m: DepthMap | None,
    mask: Mask | None = None,
    mask_class: int | None = None,
    is_assigned: BooleanMask | None = None,
) -> Segment:
    """Return the pixels of the object in `box`, which is xyxy in pixels and lies inside the image.

    `mask_class` is the index of the object's class in the semantic `mask`, or None if the mask has no such class.
    `is_assigned` marks the (H, W) pixels that belong to other objects.
    """
    x1, y1, x2, y2 = box
    # A box without area would still overlap the pixel that contains its fractional coordinate.
    window = get_box_slices(box if x1 < x2 and y1 < y2 else (0, 0, 0, 0))
    top, left = (axis.start for axis in window)
    eligible_pixels = _find_class_pixels(window, mask, mask_class)  # None stands for all pixels of the box
    in_mask = eligible_pixels is not None
    if is_assigned is not None:
        eligible_pixels = ~is_assigned[window] if eligible_pixels is None else eligible_pixels & ~is_assigned[window]
    class_mask = Bitmap(eligible_pixels, left, top) if in_mask and eligible_pixels is not None else None
    create_segment = partial(Segment, is_from_box=True, in_mask=in_mask)
    if depth_m is None:
        return create_segment(_trim_mask(class_mask), is_measurable=False)

    patch = _Patch.from_window(window)
    patch_depth_m = np.ascontiguousarray(patch.extract_values(depth_m))
    candidates = np.ones(patch_depth_m.shape, bool) if is_assigned is None else ~patch.extract_values(is_assigned)
    if in_mask and mask is not None:
        candidates &= patch.extract_values(mask) == mask_class
    region = np.zeros_like(candidates)
    region[patch.box] = candidates[patch.box]
    if not patch_depth_m[region].any():
        return create_segment(_trim_mask(class_mask), is_measurable=False, valid_share=0.0)

    samples = select_object_samples(patch_depth_m, region, patch.box, in_mask)
    object_depth_m = patch_depth_m[samples.valid]
    # Any invalid pixel of the region may belong to the object. Only the pixels of other surfaces are known not to.
    invalid_count = int(np.count_nonzero(patch_depth_m[region] == 0))
    valid_fraction = object_depth_m.size / max(object_depth_m.size + invalid_count, 1)
    if valid_fraction < samples.min_valid_fraction:
        return create_segment(_trim_mask(class_mask), is_measurable=False, valid_share=valid_fraction)

    near_m = object_depth_m.min()
    far_m = object_depth_m.max()
    pixels = _select_range(depth_m[window], near_m, far_m)
    cluster = candidates & _select_range(patch_depth_m, near_m, far_m)
    sample_angle = max(patch.rows.step, patch.columns.step) * estimate_pixel_angle(max(depth_m.shape))
    occluder = find_occluder(patch_depth_m, cluster, patch.box, sample_angle)
    if occluder is not None:
        pixels &= patch.upsample_box(~occluder, pixels.shape)
    if invalid_count:
        pixels |= _select_invalid_pixels(depth_m[window], pixels, samples.includes_invalid)
    if eligible_pixels is not None:
        pixels &= eligible_pixels
    return create_segment(_trim_mask(Bitmap(pixels, left, top)), valid_share=valid_fraction)


def _trim_mask(mask: Bitmap | None) -> Bitmap | None:
    """Return `mask` without its empty margins, or None if it has no pixel."""
    return mask.trim_margins() if mask is not None and mask.pixels.any() else None


def _select_range(depth_m: DepthMap, near_m: float, far_m: float) -> BooleanMask:
    """Return where `depth_m` is from `near_m` to `far_m`, inclusive."""
    is_in_range = near_m <= depth_m
    is_in_range &= depth_m <= far_m
    return is_in_range


def _select_invalid_pixels(depth_m: DepthMap, valid_pixels: BooleanMask, includes_all: bool) -> BooleanMask:
    """Return the invalid pixels of a box's `depth_m`: all of them, or only the small holes in `valid_pixels`."""
    is_invalid = depth_m == 0
    if includes_all:
        return is_invalid
    closed_pixels = cv2.morphologyEx(valid_pixels.view(np.uint8), cv2.MORPH_CLOSE, _HOLE_KERNEL, borderValue=(0,))
    return is_invalid & closed_pixels.view(bool)


def _subsample_axis(box_range: slice) -> tuple[slice, slice]:
    """Return a strided slice of an image axis that covers `box_range` and its margins, and the box's range in it."""
    length = box_range.stop - box_range.start
    stride = length // _MAX_SAMPLES_PER_SIDE + 1
    first_pixel = box_range.start + (length - 1) % stride // 2
    sample_count = (length + stride - 1) // stride
    margin = max(2, round(_MARGIN_FRACTION * sample_count))
    leading_margin = min(margin, first_pixel // stride)
    image_range = slice(first_pixel - leading_margin * stride, first_pixel + (sample_count + margin) * stride, stride)
    return image_range, slice(leading_margin, leading_margin + sample_count)


def _find_class_pixels(window: tuple[slice, slice], mask: Mask | None, mask_class: int | None) -> BooleanMask | None:
    """Return which pixels of `window` have the class `mask_class`, or None if too few do."""
    if mask is None or mask_class is None:
        return None
    class_pixels = mask[window] == mask_class
    return class_pixels if np.count_nonzero(class_pixels) > _MIN_CLASS_FRACTION * class_pixels.size else None
