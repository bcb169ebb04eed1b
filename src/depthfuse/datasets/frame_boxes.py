"""Converts an image's annotations to the boxes and instance masks of its frame."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from depthfuse.datasets.annotations.base import ImageAnnotations
from depthfuse.datasets.annotations.bitmaps import orient_bitmap, resize_bitmap
from depthfuse.datasets.annotations.rasterize import rasterize_instances
from depthfuse.io.orientation import ImageOrientation
from depthfuse.structures import Bitmap, BoxAnnotations

# As a fraction of the image's width or height. Rounding does not explain a box that extends further beyond an edge.
_MAX_BOX_OVERHANG = 0.05


@dataclass(frozen=True)
class FrameBoxes:
    """A frame's valid boxes, and the numbers of those that had to be dropped or clipped."""

    boxes: BoxAnnotations
    dropped_count: int  # boxes without an area inside the image, or of a class that has no index
    out_of_bounds_count: int  # boxes that extend more than _MAX_BOX_OVERHANG beyond the image
    annotation_indices: Sequence[int] = ()  # for each box, into the image's annotations


def convert_to_frame_boxes(
    annotations: ImageAnnotations,
    orientation: ImageOrientation,
    index_by_name: Mapping[str, int],
    *,
    void_names: Collection[str],
    needs_orienting: bool,
    includes_masks: bool,
) -> FrameBoxes:
    """Return the boxes as xyxy in pixels of the oriented image, clipped to it, except for those of `void_names`."""
    items = annotations.annotations
    all_indices = [index for index, item in enumerate(items) if item.box and item.class_name not in void_names]
    indices = [index for index in all_indices if items[index].class_name in index_by_name]
    objects = [items[index] for index in indices]

    # (N, 2, 2): the top-left and bottom-right corners, whichever order the file has them in
    corners = np.sort(np.array([annotation.box for annotation in objects], float).reshape(-1, 2, 2), axis=1)
    if not annotations.is_normalized:
        corners /= (annotations.image_shape or orientation.shape)[::-1]
    normalized_boxes = corners.reshape(-1, 4)
    if needs_orienting:
        normalized_boxes = orientation.apply_to_boxes(normalized_boxes)

    clipped_boxes = normalized_boxes.clip(0, 1)
    has_area = (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1)
    is_out_of_bounds = (np.abs(normalized_boxes - clipped_boxes) > _MAX_BOX_OVERHANG).any(1)
    height, width = orientation.shape
    class_indices = np.array([index_by_name[annotation.class_name] for annotation in objects], np.int64)
    boxes = BoxAnnotations(
        boxes_xyxy=(clipped_boxes[has_area] * (width, height, width, height)).astype(np.float32),
        class_indices=class_indices[has_area],
        is_crowd=np.array([annotation.is_crowd for annotation in objects], bool)[has_area],
    )
    kept_indices = list(compress(indices, has_area))
    if includes_masks:
        masks = _read_masks(annotations, kept_indices, orientation, needs_orienting)
        boxes = replace(boxes, masks=masks)
    return FrameBoxes(
        boxes, len(all_indices) - len(kept_indices), int(np.count_nonzero(is_out_of_bounds)), kept_indices
    )


def _read_masks(
    annotations: ImageAnnotations, indices: Sequence[int], orientation: ImageOrientation, needs_orienting: bool
) -> tuple[Bitmap | None, ...]:
    """Return the mask in the oriented image of each annotation at `indices`, or None if it covers no pixel."""
    shape = annotations.image_shape or orientation.shape
    area_scale = max(math.prod(orientation.shape) / math.prod(shape), 1)
    masks = rasterize_instances(annotations, shape, indices, area_scale)
    if needs_orienting:
        annotation_orientation = replace(orientation, stored_shape=shape)
        masks = [orient_bitmap(mask, annotation_orientation) if mask.pixels.size else mask for mask in masks]
        shape = annotation_orientation.shape
    masks = [resize_bitmap(mask, shape, orientation.shape) for mask in masks]
    return tuple(mask if mask.pixels.size else None for mask in masks)
