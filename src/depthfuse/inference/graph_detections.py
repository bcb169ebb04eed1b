"""Converts a graph's object outputs to `Detections`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.architecture import MAX_DETECTIONS, MIN_SCORE
from depthfuse.inference.duplicates import suppress_duplicates, suppress_unmasked_duplicates
from depthfuse.metrics.overlap import compute_box_overlaps
from depthfuse.structures import Bitmap, Detections

_MAX_ALTERNATIVE_IOU = 0.4  # with any other box of its class


def read_detections(graph_outputs: Mapping[str, NDArray], is_box_only: Sequence[bool]) -> Detections:
    """Return the detections. With the output `instances`, each has its mask, and one without any pixel is omitted.

    `is_box_only` marks the classes whose detections have no mask.
    """
    detections = Detections(graph_outputs["corners"], graph_outputs["classes"], graph_outputs["scores"])
    if "instances" not in graph_outputs:
        return detections
    class_indices = detections.class_indices.tolist()
    bitmaps = split_instance_map(graph_outputs["instances"], len(class_indices))
    masks = tuple(None if is_box_only[index] else mask for index, mask in zip(class_indices, bitmaps, strict=True))
    # A mask's bounds are more precise than the regressed box, but stray or missing pixels displace them.
    pairs = zip(detections.boxes_xyxy, masks, strict=True)
    boxes = [box if mask is None else (box + mask.box) / 2 for box, mask in pairs]
    detections = replace(detections, boxes_xyxy=np.array(boxes, np.float32).reshape(-1, 4), masks=masks)
    detections = detections.select([index for index, mask in enumerate(masks) if mask is None or mask.pixels.size])
    return suppress_unmasked_duplicates(detections)


def add_alternatives(detections: Detections, top_boxes: NDArray) -> Detections:
    """Return an instance model's `detections` with the alternatives that a detector without masks would list.

    These are the second-best classes and the boxes with low scores. They have no masks. `top_boxes` is the graph output
    of that name: (N, 6) xyxy, class index and score, before any suppression.
    """
    top_boxes = top_boxes[top_boxes[:, 5] >= MIN_SCORE]
    candidates = Detections(top_boxes[:, :4], top_boxes[:, 4].astype(np.int64), top_boxes[:, 5])
    iou = compute_box_overlaps(candidates.boxes_xyxy, detections.boxes_xyxy).compute_iou()
    is_duplicate = (iou > _MAX_ALTERNATIVE_IOU) & (candidates.class_indices[:, None] == detections.class_indices)
    candidates = candidates.select(np.flatnonzero(~is_duplicate.any(axis=1)).tolist())
    alternatives = suppress_duplicates(candidates, _MAX_ALTERNATIVE_IOU, any_class_iou=1)
    alternative_count = min(len(alternatives.scores), MAX_DETECTIONS - len(detections.scores))
    return Detections.merge([detections, alternatives.select(list(range(alternative_count)))])


def split_instance_map(instance_map: NDArray, object_count: int) -> tuple[Bitmap, ...]:
    """Return the mask of each object index in the (H, W) `instance_map`, where -1 is no object."""
    width = instance_map.shape[1]
    # The first and the last pixel of each horizontal run give the bounds, so only those windows are compared.
    is_run_start = np.ones(instance_map.shape, bool)
    np.not_equal(instance_map[:, 1:], instance_map[:, :-1], out=is_run_start[:, 1:])
    starts = np.flatnonzero(is_run_start)
    rows, columns = np.divmod(starts, width)
    object_indices = instance_map.take(starts)
    # -1 selects the additional last entry. An object without any pixel keeps an empty window.
    top, left = np.full((2, object_count + 1), instance_map.size)
    bottom, right = np.zeros((2, object_count + 1), int)
    np.minimum.at(top, object_indices, rows)
    np.minimum.at(left, object_indices, columns)
    np.maximum.at(bottom, object_indices, rows + 1)
    np.maximum.at(right, object_indices, columns + np.diff(starts, append=instance_map.size))
    bounds = np.stack([np.minimum(left, right), np.minimum(top, bottom), right, bottom], axis=1)[:-1].tolist()
    return tuple(Bitmap(instance_map[y1:y2, x1:x2] == index, x1, y1) for index, (x1, y1, x2, y2) in enumerate(bounds))
