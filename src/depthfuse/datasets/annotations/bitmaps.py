"""Geometric operations on bitmaps, whose cost is proportional to the region and not to the image."""

from collections.abc import Sequence

import numpy as np

from depthfuse.io.orientation import ImageOrientation, resize_nearest
from depthfuse.structures import Bitmap


def clip_bitmap(bitmap: Bitmap, shape: tuple[int, int]) -> Bitmap:
    """Return the part of `bitmap` inside an image of `shape` (height, width). It may extend beyond any edge."""
    top = max(bitmap.top, 0)
    left = max(bitmap.left, 0)
    pixels = bitmap.pixels[top - bitmap.top :, left - bitmap.left :]
    return Bitmap(pixels[: max(shape[0] - top, 0), : max(shape[1] - left, 0)], left, top)


def merge_bitmaps(bitmaps: Sequence[Bitmap]) -> Bitmap:
    """Return the trimmed union of `bitmaps`."""
    parts = [bitmap for bitmap in bitmaps if bitmap.pixels.size] or [Bitmap(np.zeros((0, 0), bool))]
    if len(parts) == 1:
        return parts[0].trim_margins()
    boxes_xyxy = np.array([part.box for part in parts])
    left, top = boxes_xyxy[:, :2].min(0).tolist()
    right, bottom = boxes_xyxy[:, 2:].max(0).tolist()
    pixels = np.zeros((bottom - top, right - left), bool)
    for part in parts:
        pixels[Bitmap(part.pixels, part.left - left, part.top - top).window] |= part.pixels
    return Bitmap(pixels, left, top).trim_margins()


def orient_bitmap(bitmap: Bitmap, orientation: ImageOrientation) -> Bitmap:
    """Return a bitmap of the stored image in the displayed orientation."""
    pixels = orientation.apply(bitmap.pixels)
    left, top = (bitmap.top, bitmap.left) if orientation.is_transposed else (bitmap.left, bitmap.top)
    if orientation.is_flipped_x:
        left = orientation.shape[1] - left - pixels.shape[1]
    if orientation.is_flipped_y:
        top = orientation.shape[0] - top - pixels.shape[0]
    return Bitmap(pixels, left, top)


def resize_bitmap(bitmap: Bitmap, shape: tuple[int, int], new_shape: tuple[int, int]) -> Bitmap:
    """Return the trimmed bitmap after its image is resized from `shape` to `new_shape` by `resize_nearest`."""
    if shape == new_shape:
        return bitmap
    pixels = bitmap.pixels
    offsets = []
    for axis, window in enumerate(bitmap.window):
        indices = np.arange(shape[axis], dtype=np.int32)[None]
        source_indices = resize_nearest(indices, (1, new_shape[axis]))[0]
        start, stop = np.searchsorted(source_indices, [window.start, window.stop]).tolist()
        pixels = pixels.take(source_indices[start:stop] - window.start, axis)
        offsets.append(start)
    return Bitmap(pixels, left=offsets[1], top=offsets[0]).trim_margins()
