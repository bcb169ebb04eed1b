"""Corrects a model's proposed objects with SAM.

A model that is trained on few frames often finds only a part of an object, or splits it in two. SAM therefore gets
points on the object as well as its box, and may extend the mask beyond that box.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.labeling.box_segmenter import BoxSegmenter, Prompt
from depthfuse.labeling.coco_records import LabeledObject
from depthfuse.labeling.mask_logits import MIN_NESTED_FRACTION, MaskLogits, resolve_overlaps
from depthfuse.metrics.overlap import compute_box_overlaps, compute_mask_overlaps
from depthfuse.structures import Bitmap, Box, Frame

_POINT_COUNT = 4
_WINDOW_MARGIN = 0.75  # on each side, relative to the box's size
_MIN_BOX_IOU = 0.4  # with a lower IoU, SAM has segmented something else, such as the mug of a proposed handle
_MAX_MASK_IOU = 0.5  # of two objects of one class


def refine_objects(
    segmenter: BoxSegmenter, frame: Frame, objects: list[LabeledObject]
) -> tuple[list[LabeledObject], float]:
    """Return `objects` with SAM's masks and without duplicates, and the lowest estimated IoU of those masks.

    `objects` are sorted by descending score. One that SAM does not confirm is unchanged, and its IoU counts as 0.
    """
    prompts = [list(_create_prompts(item)) for item in objects]
    candidates = iter(segmenter.predict_logits(frame, list(chain.from_iterable(prompts))))
    logits_by_index: dict[int, MaskLogits] = {}
    mask_by_index: dict[int, Bitmap] = {}
    for index, (item, own_prompts) in enumerate(zip(objects, prompts, strict=True)):
        for logits in sorted(islice(candidates, len(own_prompts)), key=lambda logits: -logits.score):
            mask = logits.to_bitmap().trim_margins()
            if _matches_box(mask, item.box):
                logits_by_index[index] = logits
                mask_by_index[index] = mask
                break

    duplicate_indices = _find_duplicates(objects, mask_by_index)
    logits_by_index = {index: item for index, item in logits_by_index.items() if index not in duplicate_indices}
    results = dict(zip(logits_by_index, resolve_overlaps(list(logits_by_index.values())), strict=True))
    pairs = [(item, results.get(index)) for index, item in enumerate(objects) if index not in duplicate_indices]
    refined = [replace(item, box=result.mask.box, mask=result.mask) if result else item for item, result in pairs]
    return refined, min((result.score if result else 0 for _, result in pairs), default=1)


def _create_prompts(item: LabeledObject) -> Iterator[Prompt]:
    x1, y1, x2, y2 = item.box
    margin_x = _WINDOW_MARGIN * (x2 - x1)
    margin_y = _WINDOW_MARGIN * (y2 - y1)
    window = (x1 - margin_x, y1 - margin_y, x2 + margin_x, y2 + margin_y)
    yield Prompt(item.box, window)
    if item.mask is not None:
        yield Prompt(item.box, window, sample_interior_points(item.mask))


def sample_interior_points(mask: Bitmap) -> NDArray:
    """Return (_POINT_COUNT, 2) xy points that are far from the outline of `mask`, and from each other."""
    distances = cv2.distanceTransform(np.pad(mask.pixels, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    is_interior = distances >= distances.max() / 2
    points_xy = np.argwhere(is_interior)[:, ::-1]
    indices = [distances[is_interior].argmax()]
    while len(indices) < _POINT_COUNT:
        indices.append(np.linalg.norm(points_xy - points_xy[indices, None], axis=2).min(axis=0).argmax())
    return points_xy[indices] + np.array([mask.left, mask.top]) + 0.5


def _matches_box(mask: Bitmap, box: Box) -> bool:
    return compute_box_overlaps(np.array([mask.box]), np.array([box])).compute_iou().item() >= _MIN_BOX_IOU


def _find_duplicates(objects: list[LabeledObject], mask_by_index: dict[int, Bitmap]) -> set[int]:
    """Return the indices of the objects whose mask is that of an earlier object of their class, or a part of it."""
    indices = list(mask_by_index)
    masks = list(mask_by_index.values())
    overlaps = compute_mask_overlaps(masks, masks)
    is_duplicate = (overlaps.compute_iou() > _MAX_MASK_IOU) | (overlaps.compute_iou(True) > MIN_NESTED_FRACTION)
    duplicate_indices: set[int] = set()
    for row, column in np.argwhere(np.tril(is_duplicate, -1)):
        is_same_class = objects[indices[row]].class_name == objects[indices[column]].class_name
        if is_same_class and indices[column] not in duplicate_indices:
            duplicate_indices.add(indices[row])
    return duplicate_indices
