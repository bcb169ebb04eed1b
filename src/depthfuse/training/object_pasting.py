"""Copy-paste augmentation in depth order, which turns simple scenes into cluttered ones.

A pasted object stands on the surface at its destination, near the frame's own objects. Its depth is scaled so that it
touches that surface, and it is drawn behind the objects that are nearer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import IGNORE_INDEX, Bitmap, BoxAnnotations, DepthMap, Frame, Mask, RgbImage
from depthfuse.training.instance_maps import NO_INSTANCE, render_instance_map

_MAX_PASTED_COUNT = 10
_SCALE_RANGE = (0.45, 1.1)
_MAX_STRETCH = 1.3
_ANGLE_STD_DEG = 15
_OFFSET_STD = 0.7  # of the destination from an object's base, as a multiple of that object's size
_BASE_FRACTION = 0.15  # of an object's rows, from the bottom, that give the depth at which it stands
_MIN_VISIBLE_FRACTION = 0.15  # of an object's pixels; with fewer, it becomes an ignored region


@dataclass(frozen=True)
class _Cutout:
    """One object's pixels. All arrays have the (h, w) shape of `pixels`."""

    pixels: NDArray[np.bool_]
    rgb: RgbImage
    depth_m: DepthMap
    mask: Mask
    class_index: int


@dataclass
class _Canvas:
    """A writable copy of a frame. Absent depth is 0, and an absent semantic mask is IGNORE_INDEX."""

    rgb: RgbImage
    depth_m: DepthMap
    mask: Mask
    instance_map: NDArray[np.int16]
    class_indices: list[int]
    full_masks: list[Bitmap]  # before any occlusion by pasted objects


def paste_objects(frame: Frame, sources: Sequence[Frame], rng: np.random.Generator) -> Frame:
    """Return `frame` with random objects of `sources`. A frame with a crowd or without all its masks is unchanged."""
    boxes = frame.boxes
    cutouts = [(source, index) for source in sources for index in _list_masked_objects(source)]
    if boxes is None or not cutouts or not 0 < len(_list_masked_objects(frame)) == len(boxes.class_indices):
        return frame
    depth_m, semantic_mask = _get_maps(frame)
    canvas = _Canvas(
        frame.rgb.copy(),
        depth_m.copy(),
        semantic_mask.copy(),
        render_instance_map(boxes, frame.rgb.shape),
        boxes.class_indices.tolist(),
        [mask for mask in boxes.masks or () if mask is not None],
    )
    for choice in rng.integers(len(cutouts), size=rng.integers(1, _MAX_PASTED_COUNT + 1)):
        source, index = cutouts[choice]
        relative_size = math.sqrt(frame.rgb.size / source.rgb.size)
        _paste_cutout(canvas, _cut_random_variant(source, index, relative_size, rng), rng)
    return replace(
        frame,
        rgb=canvas.rgb,
        depth_m=None if frame.depth_m is None else canvas.depth_m,
        mask=None if frame.mask is None else canvas.mask,
        boxes=_build_visible_annotations(canvas),
    )


def _list_masked_objects(frame: Frame) -> list[int]:
    """Return the indices of the frame's boxes that have a mask and are not crowds."""
    boxes = frame.boxes
    if boxes is None or boxes.masks is None:
        return []
    return [index for index, mask in enumerate(boxes.masks) if mask is not None and not boxes.is_crowd[index]]


def _get_maps(frame: Frame) -> tuple[DepthMap, Mask]:
    """Return the frame's depth and semantic mask, or read-only constants in place of absent ones."""
    shape = frame.rgb.shape[:2]
    depth_m = np.broadcast_to(np.float32(0), shape) if frame.depth_m is None else frame.depth_m
    return depth_m, np.broadcast_to(np.int16(IGNORE_INDEX), shape) if frame.mask is None else frame.mask


def _cut_random_variant(source: Frame, index: int, relative_size: float, rng: np.random.Generator) -> _Cutout:
    """Return the object `index` of `source` with a random scale, stretch, flip, rotation and color."""
    assert source.boxes is not None
    assert source.boxes.masks is not None
    bitmap = source.boxes.masks[index]
    assert bitmap is not None
    scale = relative_size * math.exp(rng.uniform(*np.log(_SCALE_RANGE)))
    stretch = _MAX_STRETCH ** rng.uniform(-1, 1)
    rotation = cv2.getRotationMatrix2D((0, 0), rng.normal(0, _ANGLE_STD_DEG), scale)[:, :2]
    linear_map = rotation * (stretch * rng.choice([-1, 1]), 1 / stretch)
    source_size = np.array(bitmap.pixels.shape[::-1])
    size = np.ceil(np.abs(linear_map) @ source_size).astype(int)
    matrix = np.column_stack([linear_map, (size - 1) / 2 - linear_map @ (source_size - 1) / 2])

    def warp_array(values: NDArray, interpolation: int = cv2.INTER_NEAREST) -> NDArray:
        return cv2.warpAffine(values, matrix, size.tolist(), flags=interpolation, borderMode=cv2.BORDER_REPLICATE)

    pixels = cv2.warpAffine(bitmap.pixels.astype(np.float32), matrix, size.tolist()) > 0.5
    depth_m, mask = (warp_array(np.array(values[bitmap.window])) for values in _get_maps(source))
    rgb = warp_array(source.rgb[bitmap.window], cv2.INTER_LINEAR)
    return _Cutout(pixels, _recolor_image(rgb, rng), depth_m, mask, int(source.boxes.class_indices[index]))


def _recolor_image(rgb: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Return `rgb` with a random saturation and brightness. Its hue remains, because it may define the class."""
    saturation, brightness = rng.uniform(0.7, 1.25, 2)
    color_matrix = brightness * (saturation * np.eye(3) + (1 - saturation) / 3)
    return np.asarray(cv2.transform(rgb, color_matrix), np.uint8)


def _paste_cutout(canvas: _Canvas, cutout: _Cutout, rng: np.random.Generator) -> None:
    """Draw `cutout` with the center of its bottom edge at a random point near an object of `canvas`."""
    image_height, image_width = canvas.instance_map.shape
    neighbor = canvas.full_masks[rng.integers(len(canvas.full_masks))]
    neighbor_height, neighbor_width = neighbor.pixels.shape
    offset_x, offset_y = rng.normal(0, _OFFSET_STD * math.sqrt(neighbor.pixels.size), 2)
    base_x = int(np.clip(neighbor.left + neighbor_width / 2 + offset_x, 0, image_width - 1))
    base_y = int(np.clip(neighbor.top + 0.75 * neighbor_height + 0.7 * offset_y, 0, image_height - 1))

    height, width = cutout.pixels.shape
    top = base_y + 1 - height
    left = base_x - width // 2
    inside = np.s_[max(-top, 0) :, max(-left, 0) : image_width - left]
    bitmap = Bitmap(cutout.pixels[inside], max(left, 0), max(top, 0))
    if not bitmap.pixels.any():
        return
    window = bitmap.window
    depth_m = cutout.depth_m[inside] * _compute_depth_scale(canvas, cutout, base_x, base_y)
    is_drawn = _find_unoccluded_pixels(canvas, bitmap, depth_m, base_x, base_y)
    np.copyto(canvas.rgb[window], cutout.rgb[inside], where=is_drawn[..., None])
    np.copyto(canvas.depth_m[window], depth_m, where=is_drawn)
    np.copyto(canvas.mask[window], cutout.mask[inside], where=is_drawn)
    canvas.instance_map[window][is_drawn] = len(canvas.full_masks)
    canvas.class_indices.append(cutout.class_index)
    canvas.full_masks.append(bitmap)


def _compute_depth_scale(canvas: _Canvas, cutout: _Cutout, base_x: int, base_y: int) -> float:
    """Return the factor that moves the base of `cutout` to the canvas's depth there, or 0 if either has none."""
    support_window = np.s_[max(base_y - 3, 0) : base_y + 4, max(base_x - 3, 0) : base_x + 4]
    object_depth_m = cutout.depth_m * cutout.pixels
    first_base_row = int((1 - _BASE_FRACTION) * len(object_depth_m))
    base_depth_m = _compute_valid_median(object_depth_m[first_base_row:]) or _compute_valid_median(object_depth_m)
    return _compute_valid_median(canvas.depth_m[support_window]) / base_depth_m if base_depth_m else 0.0


def _find_unoccluded_pixels(
    canvas: _Canvas, bitmap: Bitmap, depth_m: DepthMap, base_x: int, base_y: int
) -> NDArray[np.bool_]:
    """Return the pixels of `bitmap` that no nearer object covers. The object on which it stands never does."""
    instance_map = canvas.instance_map[bitmap.window]
    is_visible = bitmap.pixels.copy()
    for index in set(np.unique(instance_map[bitmap.pixels])) - {NO_INSTANCE, canvas.instance_map[base_y, base_x]}:
        overlap = bitmap.pixels & (instance_map == index)
        other_depth_m = _compute_valid_median(canvas.depth_m[bitmap.window][overlap])
        own_depth_m = _compute_valid_median(depth_m[overlap])
        if other_depth_m and own_depth_m:
            is_behind = other_depth_m < own_depth_m
        else:  # an object that stands lower in the image is usually nearer
            is_behind = canvas.full_masks[index].box[3] > base_y
        if is_behind:
            is_visible &= ~overlap
    return is_visible


def _compute_valid_median(depth_m: DepthMap) -> float:
    """Return the median of the valid values of `depth_m`, or 0 if there is none."""
    values = depth_m[depth_m > 0]
    return float(np.median(values)) if values.size else 0.0


def _build_visible_annotations(canvas: _Canvas) -> BoxAnnotations:
    """Return the visible part of each object, with its bounding box. A hidden object is omitted."""
    masks = []
    class_indices = []
    is_ignored = []
    for index, full_mask in enumerate(canvas.full_masks):
        mask = replace(full_mask, pixels=canvas.instance_map[full_mask.window] == index).trim_margins()
        if mask.pixels.size:
            masks.append(mask)
            class_indices.append(canvas.class_indices[index])
            is_ignored.append(mask.pixels.sum() < _MIN_VISIBLE_FRACTION * full_mask.pixels.sum())
    boxes_xyxy = [mask.box for mask in masks]
    return BoxAnnotations(np.array(boxes_xyxy, np.float32), np.array(class_indices), np.array(is_ignored), tuple(masks))
