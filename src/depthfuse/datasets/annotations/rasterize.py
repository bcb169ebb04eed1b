"""Conversion of one image's annotations to a semantic mask, or to a mask for each object."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from depthfuse.datasets.annotations.base import (
    IGNORE_VALUE,
    Annotation,
    ImageAnnotations,
    Segmentation,
    convert_box_to_polygon,
    is_background,
)
from depthfuse.datasets.annotations.bitmaps import clip_bitmap, merge_bitmaps
from depthfuse.datasets.annotations.rle import clip_polygon, rasterize_polygon
from depthfuse.structures import Bitmap, Mask

MAX_TOTAL_PERIMETER_PX = 5_000_000  # of the polygons of one image
MAX_TOTAL_MASK_AREA_PX = 500_000_000  # of the boxes around one image's instance masks, at one byte for each pixel


def rasterize_mask(
    image_annotations: ImageAnnotations, shape: tuple[int, int], class_ids: Mapping[str, int]
) -> Mask | None:
    """Return a uint16 mask of class ids with `shape` (height, width), or None if the objects have only boxes.

    `IGNORE_VALUE` marks crowds, classes whose id in `class_ids` is absent or negative, and the box of an object
    without a segmentation, because those pixels are not known to be background. Raise FileError if the polygons
    are longer than `MAX_TOTAL_PERIMETER_PX`.
    """
    annotations = [item for item in image_annotations.annotations if item.box or item.segmentation]
    if annotations and not any(item.segmentation for item in annotations):
        return None

    background_id = next((class_id for name, class_id in class_ids.items() if is_background(name)), -1)
    mask = np.full(shape, background_id if background_id >= 0 else IGNORE_VALUE, np.uint16)
    rasterizer = _Rasterizer(image_annotations, shape)
    annotations.sort(key=partial(_get_drawing_order, is_z_ordered=image_annotations.is_z_ordered))
    for annotation in annotations:
        class_id = background_id if is_background(annotation.class_name) else class_ids.get(annotation.class_name, -1)
        value = class_id if class_id >= 0 and _is_segmented_object(annotation) else IGNORE_VALUE
        segmentation = annotation.segmentation or [convert_box_to_polygon(annotation.box or (0, 0, 0, 0))]
        for bitmap in rasterizer.rasterize_parts(segmentation):
            np.copyto(mask[bitmap.window], value, where=bitmap.pixels)
    return mask


def rasterize_instances(
    image_annotations: ImageAnnotations, shape: tuple[int, int], indices: Sequence[int], area_scale: float = 1
) -> list[Bitmap]:
    """Return the trimmed mask, in an image of `shape`, of each annotation at `indices`. It may be empty.

    A mask includes the other parts of its group. With `is_z_ordered`, it excludes what later shapes cover, unless it
    is a crowd's. Raise FileError if the masks, times `area_scale`, are larger than `MAX_TOTAL_MASK_AREA_PX`.
    """
    annotations = image_annotations.annotations
    rasterizer = _Rasterizer(image_annotations, shape)
    is_uncovered = np.ones(shape, bool) if image_annotations.is_z_ordered else None
    keys = [index if item.group_key is None else item.group_key for index, item in enumerate(annotations)]
    parts_by_key: defaultdict[Hashable, list[Bitmap]] = defaultdict(list)
    selected_keys = {keys[index] for index in indices}
    for annotation, key in zip(reversed(annotations), reversed(keys), strict=True):
        if is_uncovered is None and key not in selected_keys:
            continue
        for part in rasterizer.rasterize_parts(annotation.segmentation):
            visible_part = part
            if is_uncovered is not None and not annotation.is_crowd:
                visible_part = Bitmap(part.pixels & is_uncovered[part.window], part.left, part.top)
                is_uncovered[part.window] ^= visible_part.pixels
            rasterizer.add_mask_area(part.pixels.size * area_scale)
            parts_by_key[key].append(visible_part)

    masks = []
    for index in indices:
        parts = parts_by_key[keys[index]]
        masks.append(merge_bitmaps(parts))
        rasterizer.add_mask_area((masks[-1].pixels.size - sum(part.pixels.size for part in parts)) * area_scale)
    return masks


def decode_segmentations(image_annotations: ImageAnnotations, shape: tuple[int, int]) -> ImageAnnotations:
    """Return the annotations with each part rasterized for an image of `shape`, so that reading it again is free.

    Raise FileError if the parts are larger than `MAX_TOTAL_MASK_AREA_PX`.
    """
    rasterizer = _Rasterizer(image_annotations, shape)
    annotations = []
    for annotation in image_annotations.annotations:
        parts = []
        for bitmap in rasterizer.rasterize_parts(annotation.segmentation):
            rasterizer.add_mask_area(bitmap.pixels.size)
            pixels = bitmap.pixels.copy()  # a view would keep the array from before clipping alive
            parts.append(partial(Bitmap, pixels, bitmap.left, bitmap.top))
        annotations.append(replace(annotation, segmentation=parts))
    return replace(image_annotations, annotations=annotations)


class _Rasterizer:
    """Converts the segmentations of one image to bitmaps, and enforces the limits on their total size."""

    def __init__(self, image_annotations: ImageAnnotations, shape: tuple[int, int]) -> None:
        self._image_annotations = image_annotations
        self._shape = shape
        self._total_perimeter_px = 0.0
        self._total_mask_area_px = 0.0

    def rasterize_parts(self, segmentation: Segmentation) -> Iterator[Bitmap]:
        """Yield a bitmap inside the image for each polygon or encoded mask in `segmentation`."""
        height, width = self._shape
        scale_xy = (width, height) if self._image_annotations.is_normalized else (1, 1)
        for part in segmentation:
            if callable(part):
                yield clip_bitmap(part(), self._shape)
                continue
            points = clip_polygon(np.reshape(part, (-1, 2)) * scale_xy, height, width)
            self._total_perimeter_px += cv2.arcLength(points.astype(np.float32), closed=True)
            if self._total_perimeter_px > MAX_TOTAL_PERIMETER_PX:
                problem = f"polygons whose total perimeter is over the limit of {MAX_TOTAL_PERIMETER_PX:,} pixels"
                raise self._image_annotations.create_error(problem, "Check their vertices, or export them as masks.")
            yield rasterize_polygon(points, height, width)

    def add_mask_area(self, area_px: float) -> None:
        """Count `area_px` toward `MAX_TOTAL_MASK_AREA_PX`. Raise FileError if the total exceeds it."""
        self._total_mask_area_px += area_px
        if self._total_mask_area_px > MAX_TOTAL_MASK_AREA_PX:
            problem = f"instance masks whose boxes total over the limit of {MAX_TOTAL_MASK_AREA_PX // 10**6} megapixels"
            fix = "Downscale the image, split it into tiles, or name the other tasks with --task."
            raise self._image_annotations.create_error(problem, fix)


def _is_segmented_object(annotation: Annotation) -> bool:
    """Return whether `annotation` has a segmentation and is not a crowd, so that its pixels get its class id."""
    return bool(annotation.segmentation) and not annotation.is_crowd


def _get_drawing_order(annotation: Annotation, is_z_ordered: bool) -> tuple[bool, float]:
    """Return a sort key: ignored regions first, and then objects by descending area unless `is_z_ordered`."""
    area = 0.0
    if annotation.box is not None and not is_z_ordered:
        x1, y1, x2, y2 = annotation.box
        area = abs((x2 - x1) * (y2 - y1))
    return _is_segmented_object(annotation), -area
